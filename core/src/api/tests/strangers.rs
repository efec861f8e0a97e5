//! A peer that has the token but speaks the frames badly. It must cost its own connection, and nothing else.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use super::fake_gpu::process;
use super::*;
use crate::control::tests::{blocking, tcp_setting};
use crate::control::{Control, Grant, Handler, Hello, Outbound, Welcome};
use crate::proto::wire::Address;
use crate::proto::wire::frame::{Frame, FrameKind};
use crate::proto::wire::key::Key;
use crate::proto::wire::share::Handles;
use crate::runtime::exports::proof_of;
use crate::{Error, Identity, Result, Status};

/// A session whose data stream the test writes by hand.
fn raw_session(from: &Context, to: &Context) -> (Outbound, TcpStream) {
    raw_session_with(from, to, 2)
}

pub(super) fn raw_session_with(from: &Context, to: &Context, channels: u32) -> (Outbound, TcpStream) {
    let (address, mut outbound) = (Address::from_bytes(&to.address()).unwrap(), None);
    let hello = || Hello { path: Path::Tcp, channels, extra: Vec::new() };
    eventually(|| from.control().connect(&address, hello(), false).map(|(opened, _)| outbound = Some(opened)).is_ok());
    let outbound = outbound.unwrap();
    let stream = blocking(outbound.open_data_stream().unwrap());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    (outbound, stream)
}

pub(super) fn reply(stream: &mut TcpStream) -> Option<Frame> {
    let mut bytes = [0; Frame::LEN];
    match stream.read_exact(&mut bytes) {
        Ok(()) => Some(Frame::decode(bytes).unwrap()),
        Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn the_target_checks_every_request_again() {
    let (a, b) = pair(Path::Tcp);
    let (region, other) = (b.alloc(64).unwrap(), b.alloc(64).unwrap());
    let [key, unshown] = [&region, &other].map(|region| Key::decode(&region.key().unwrap()).unwrap());
    let good = Frame { kind: FrameKind::Value, channel: 0, region: key.region, position: 56, size: 8, value: 5 };
    let refused = [
        Frame { position: 57, ..good },
        Frame { position: u64::MAX - 3, ..good },
        Frame { kind: FrameKind::Get, size: 9, ..good },
        Frame { kind: FrameKind::Add, position: 4, ..good },
        Frame { region: key.region ^ 1 << 20, ..good },
        Frame { region: unshown.region, ..good },
    ];
    for (bad, round) in refused.into_iter().zip(1..) {
        let (outbound, mut stream) = raw_session(&a, &b);
        outbound.import(key.region, proof_of(&key.encode())).unwrap();
        let elsewhere = Frame { channel: 1, kind: FrameKind::FetchAdd, position: 0, value: 1, ..good };
        stream
            .write_all(
                [Frame { position: 8, value: round, ..good }, bad, good, elsewhere]
                    .map(|frame| frame.encode())
                    .as_flattened(),
            )
            .unwrap();
        let mut answers = std::iter::from_fn(|| reply(&mut stream)).filter(|frame| frame.kind != FrameKind::Done);
        assert_eq!(answers.next(), Some(Frame::reply(FrameKind::Refused, 2)), "{bad:?}");
        assert_eq!(region.signal_read(8), Ok(round));
        assert_eq!(answers.next().map(|frame| (frame.kind, frame.value)), Some((FrameKind::Old, round - 1)));
        assert_eq!((region.signal_read(56), other.signal_read(56)), (Ok(0), Ok(0)));
    }
}

#[test]
fn garbage_an_oversized_frame_or_a_stall_costs_only_that_connection() {
    let (a, b) = pair(Path::Tcp);
    let (peer, region) = (a.connect(&b.address()).unwrap(), b.alloc(1 << 20).unwrap());
    let (remote, key) = (peer.import(&region.key().unwrap()).unwrap(), Key::decode(&region.key().unwrap()).unwrap());
    let put = Frame { kind: FrameKind::Put, channel: 0, region: key.region, position: 64, size: 4096, value: 0 };
    let fatal = [
        *b"GET / HTTP/1.1\r\nHost: peal.test\n",
        Frame { size: 1 << 40, ..put }.encode(),
        Frame { channel: 2, ..put }.encode(),
        Frame::reply(FrameKind::Done, 1).encode(),
    ];
    for bytes in fatal {
        let (_outbound, mut stream) = raw_session(&a, &b);
        stream.write_all(&bytes).unwrap();
        assert_eq!(reply(&mut stream), None);
    }

    // One stops in the middle of a payload, and one asks for far more than any buffer holds and never reads.
    let mut stalled = [raw_session(&a, &b), raw_session(&a, &b)];
    stalled.iter().for_each(|(outbound, _)| drop(outbound.import(key.region, proof_of(&key.encode())).unwrap()));
    stalled[0].1.write_all(&[&put.encode()[..], &[7; 100]].concat()).unwrap();
    stalled[1].1.write_all(&Frame { kind: FrameKind::Get, size: 16 << 10, ..put }.encode().repeat(2000)).unwrap();
    eventually(|| region.signal_read(64) != Ok(0));
    let back = a.alloc(1 << 20).unwrap();
    for round in 0..20 {
        back.get(0, &remote, 0, 1 << 20, 0, PROMPT).unwrap();
        assert_eq!(
            (remote.fetch_add(0, 1, 0), peer.flush(0, PATIENCE), back.signal_read(0)),
            (Ok(round), Ok(()), Ok(round))
        );
    }
}

#[test]
fn a_sender_that_stalls_in_a_payload_is_cut_off_when_the_region_ends() {
    let (a, b) = pair(Path::Tcp);
    let region = registered(&b, 4096);
    let (key, memory) = (Key::decode(&region.key().unwrap()).unwrap(), region.as_ptr());
    let (outbound, mut stream) = raw_session(&a, &b);
    outbound.import(key.region, proof_of(&key.encode())).unwrap();
    let put = Frame { kind: FrameKind::Put, channel: 1, region: key.region, position: 0, size: 4096, value: 0 };
    stream.write_all(&[&put.encode()[..], &[7; 96]].concat()).unwrap();
    eventually(|| region.signal_read(88) != Ok(0));
    assert_eq!(region.destroy(), Ok(()));
    assert_eq!(reply(&mut stream), Some(Frame { channel: 1, ..Frame::reply(FrameKind::Refused, 1) }));
    stream
        .write_all(&[&[7; 4000][..], &Frame { kind: FrameKind::Value, channel: 0, size: 8, ..put }.encode()].concat())
        .unwrap();
    assert_eq!(reply(&mut stream), Some(Frame::reply(FrameKind::Refused, 2)));
    // SAFETY: the memory is leaked, and its region has ended.
    assert_eq!(unsafe { std::slice::from_raw_parts(memory, 4096) }[96..], [0; 4000]);
}

#[test]
fn the_target_refuses_writes_to_read_only_memory() {
    let (a, b) = pair(Path::Tcp);
    let region = super::read_only::file_mapping(&b);
    let key = Key::decode(&region.key().unwrap()).unwrap();
    for kind in
        [FrameKind::Put, FrameKind::Value, FrameKind::Set, FrameKind::Add, FrameKind::FetchAdd, FrameKind::CompareSwap]
    {
        let (outbound, mut stream) = raw_session(&a, &b);
        outbound.import(key.region, proof_of(&key.encode())).unwrap();
        let write = Frame { kind, channel: 0, region: key.region, position: 0, size: 8, value: 0 };
        stream.write_all(&[&write.encode()[..], &vec![0; write.payload_len()]].concat()).unwrap();
        assert_eq!(reply(&mut stream), Some(Frame::reply(FrameKind::Refused, 1)), "{kind:?}");
    }
}

/// Grants everything, and keeps its data stream open.
#[derive(Default)]
struct Impostor(OnceLock<TcpStream>);

impl Handler for Impostor {
    fn accept(&self, _: Identity, _: Hello) -> Result<Welcome> {
        Ok(Welcome { slot: 0, extra: Vec::new() })
    }
    fn import(&self, _: u32, _: u32, _: u128) -> Result<Grant<Arc<OwnedFd>>> {
        Ok(Grant { rkeys: Vec::new(), fds: Vec::new() })
    }
    fn data_stream(&self, _: u32, stream: OwnedFd) {
        _ = self.0.set(blocking(stream));
    }
    fn release(&self, _: u32, _: u32) {}
    fn revoke_acknowledged(&self, _: u32, _: u32) {}
    fn inbound_closed(&self, _: u32) {}
    fn revoked(&self, _: u64, _: u32) {}
    fn outbound_lost(&self, _: u64, _: Error) {}
}

/// Starts one that offers `mapped` and `tcp`, and gives its address.
fn impostor(identity: Identity, handler: Arc<Impostor>) -> (Control, Address) {
    let config = config(Path::Tcp);
    let control = Control::start(identity, &config, tcp_setting(&config), handler).unwrap();
    let mut address = control.address();
    [Path::Mapped, Path::Tcp].into_iter().for_each(|path| address.paths.insert(path));
    (control, address)
}

#[test]
fn a_peer_that_only_claims_to_be_in_this_process_cannot_name_its_memory() {
    let settings = Config { loopback: Mode::No, ..config(Path::Mapped) };
    let (context, identity) = (Context::new(&settings).unwrap(), Identity::new_context().unwrap());
    let (_impostor, address) = impostor(identity, Arc::new(Impostor::default()));
    let (peer, ours) = (context.connect(&address.to_bytes()).unwrap(), context.alloc(64).unwrap());
    let key = Key { owner: identity, ..Key::decode(&ours.key().unwrap()).unwrap() };
    let error = peer.import(&key.encode()).unwrap_err();
    assert!(error.status() == Status::BadKey && error.to_string().contains("not in it"), "{error}");
}

#[test]
fn the_text_in_a_peers_key_is_escaped() {
    let context = Context::new(&config(Path::Mapped)).unwrap();
    let identity = Identity { process: 2, ..context.runtime().identity };
    let (_impostor, address) = impostor(identity, Arc::new(Impostor::default()));
    let peer = context.connect(address.to_string().as_bytes()).unwrap();
    let mut key = Key { owner: identity, ..Key::decode(&context.alloc(8).unwrap().key().unwrap()).unwrap() };
    key.share.handles = Handles::None { why: "\"}\npeal ERROR: \x1b[2J".into() };
    let remote = peer.import(&key.encode()).unwrap();
    assert!(remote.why_not_mapped().unwrap().ends_with(r#"\"}\npeal ERROR: \x1b[2J"#), "{:?}", remote.why_not_mapped());
}

#[test]
fn a_reply_that_passes_over_a_get_loses_the_peer() {
    let context = Context::new(&config(Path::Tcp)).unwrap();
    let identity = Identity { process: 2, ..context.runtime().identity };
    let get_dest = context.alloc(64).unwrap();
    let key = Key { owner: identity, ..Key::decode(&get_dest.key().unwrap()).unwrap() };
    let refused_elsewhere = Frame { channel: 1, ..Frame::reply(FrameKind::Refused, 1) };
    for answer in [
        Frame::reply(FrameKind::Done, 1),
        Frame::reply(FrameKind::Done, 2),
        Frame::reply(FrameKind::Accepted, 2),
        refused_elsewhere,
    ] {
        let handler = Arc::new(Impostor::default());
        let (_impostor, address) = impostor(identity, handler.clone());
        let peer = context.connect(&address.to_bytes()).unwrap();
        let remote = peer.import(&key.encode()).unwrap();
        get_dest.get(0, &remote, 0, 64, 0, PROMPT).and_then(|()| remote.signal_add(0, 1, 0, PROMPT)).unwrap();
        let mut stream = handler.0.wait();
        stream.set_nonblocking(false).and_then(|()| stream.read_exact(&mut [0; 2 * Frame::LEN])).unwrap();
        stream.write_all(&answer.encode()).unwrap();
        assert_eq!(peer.flush(0, PATIENCE).unwrap_err().status(), Status::PeerLost, "{answer:?}");
    }
}

#[test]
fn replies_that_come_after_the_end_of_the_control_connection_still_count() {
    let context = Context::new(&config(Path::Tcp)).unwrap();
    let identity = Identity { process: 2, ..context.runtime().identity };
    let key = Key { owner: identity, ..Key::decode(&context.alloc(8).unwrap().key().unwrap()).unwrap() };
    for (answer, flushed) in
        [(Some(FrameKind::Done), Ok(())), (Some(FrameKind::Accepted), Ok(())), (None, Err(Status::PeerLost))]
    {
        let handler = Arc::new(Impostor::default());
        let (impostor, address) = impostor(identity, handler.clone());
        let peer = context.connect(&address.to_bytes()).unwrap();
        let remote = peer.import(&key.encode()).unwrap();
        (0..2).for_each(|channel| remote.signal_add(0, 1, channel, PROMPT).unwrap());
        let mut stream = handler.0.wait();
        // The later request stays unread, so closing resets the connection.
        let mut first = [0; Frame::LEN];
        stream.read_exact(&mut first).unwrap();
        let channel = u32::from(Frame::decode(first).unwrap().channel);
        stream.peek(&mut [0]).unwrap();
        drop(impostor);
        eventually(|| peer.session.outbound.check().is_err());
        if let Some(kind) = answer {
            stream.write_all(&Frame::reply(kind, 1).encode()).unwrap();
            drop(handler);
        }
        assert_eq!(peer.flush(channel, PATIENCE).map_err(|error| error.status()), flushed, "{answer:?}");
        assert_eq!(peer.flush(1 - channel, PATIENCE).unwrap_err().status(), Status::PeerLost);
    }
}

#[test]
fn peers_that_stop_reading_one_after_another_leave_reply_buffers_for_a_healthy_one() {
    const LEN: usize = 1 << 20;
    let (_machine, process) = process();
    for device in [Device::Cpu, Device::Gpu(0)] {
        // The pool has 16 buffers.
        let roomy = Config { peers: 32, gdrcopy: Mode::No, ..config(Path::Tcp) };
        let a = Context::new(&roomy).unwrap();
        let b = Context::with_driver(&Config { device, ..roomy }, process.clone()).unwrap();
        let (peer, region) = (a.connect(&b.address()).unwrap(), b.alloc(LEN as u64).unwrap());
        let (remote, key) =
            (peer.import(&region.key().unwrap()).unwrap(), Key::decode(&region.key().unwrap()).unwrap());
        let get = Frame { kind: FrameKind::Get, channel: 0, region: key.region, position: 0, size: 16 << 10, value: 0 };
        let (get_dest, mut landed) = (a.alloc(LEN as u64).unwrap(), vec![0; LEN]);
        let stall_one = |round| {
            let (outbound, mut stream) = raw_session(&a, &b);
            outbound.import(key.region, proof_of(&key.encode())).unwrap();
            // This is more than the kernel buffers, and the target serves it while it serves the healthy get.
            stream.write_all(&get.encode().repeat(1000)).unwrap();
            region.write(0, &pattern(LEN, round)).unwrap();
            get_dest.get(0, &remote, 0, LEN as u64, 0, PROMPT).and_then(|()| peer.flush(0, PATIENCE)).unwrap();
            get_dest.read(0, &mut landed).unwrap();
            assert!(landed == pattern(LEN, round) && remote.fetch_add(0, 0, 1).is_ok(), "{round} on {device:?}");
            (outbound, stream)
        };
        let _stalled: Vec<_> = (0..24).map(stall_one).collect();
        assert_eq!(remote.path(), Path::Tcp);
    }
}

#[test]
fn a_gets_answer_has_the_bytes_of_when_it_was_served_however_late_it_is_read() {
    const PIECE: usize = 16 << 10;
    let (a, b) = (Context::new(&config(Path::Tcp)).unwrap(), Config { inbox: 64 << 20, ..config(Path::Tcp) });
    let b = Context::new(&b).unwrap();
    let region = b.alloc(PIECE as u64 + 8).unwrap();
    let key = Key::decode(&region.key().unwrap()).unwrap();
    let (outbound, mut stream) = raw_session(&a, &b);
    outbound.import(key.region, proof_of(&key.encode())).unwrap();
    region.write(0, &pattern(PIECE, 1)).unwrap();
    // Together the answers are more than the kernel buffers. The value shows that all have been served.
    let get = Frame { kind: FrameKind::Get, channel: 0, region: key.region, position: 0, size: PIECE as u64, value: 0 };
    let value = Frame { kind: FrameKind::Value, position: PIECE as u64, size: 8, value: 1, ..get };
    let overwrite = Frame { kind: FrameKind::FetchAdd, size: 0, value: 1, ..get };
    stream.write_all(&[get.encode().repeat(800), overwrite.encode().into(), value.encode().into()].concat()).unwrap();
    eventually(|| region.signal_read(PIECE as u64) == Ok(1));
    region.write(0, &pattern(PIECE, 2)).unwrap();
    drop(region);
    let (mut answer, wanted) = (vec![0; PIECE], pattern(PIECE, 1));
    for nth in 0..800 {
        let mut answers = std::iter::from_fn(|| reply(&mut stream)).filter(|frame| frame.kind != FrameKind::Done);
        assert_eq!(answers.next().map(|frame| frame.kind), Some(FrameKind::Data));
        stream.read_exact(&mut answer).unwrap();
        assert!(answer == wanted, "answer {nth}");
    }
}

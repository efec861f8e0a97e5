//! Connections that break the protocol, or never begin it.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;

use super::*;
use crate::proto::wire::control::{Preamble, VERSION};

fn raw(rank: &Rank, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(rank.address().endpoints()[0]).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn preamble(rank: &Rank) -> Vec<u8> {
    Preamble { version: VERSION, token: rank.address().token }.encode()
}

pub(super) fn opening(rank: &Rank) -> Vec<u8> {
    [preamble(rank), Message::Hello { from: rank.address().identity, name: "a".into(), hello: hello() }.encode()]
        .concat()
}

pub(super) fn read_message(stream: &mut TcpStream) -> Message {
    let mut header = [0; 4];
    stream.read_exact(&mut header).unwrap();
    let mut body = vec![0; Message::body_len(header).unwrap()];
    stream.read_exact(&mut body).unwrap();
    Message::decode(&body).unwrap()
}

/// All that comes before the other side closes.
fn last_words(mut stream: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    bytes
}

#[test]
fn bad_openings_get_nothing_and_cost_only_themselves() {
    let rank = Rank::new(&[]);
    let (outbound, _) = rank.connect(&rank.tcp_address());
    rank.events.recv().unwrap();
    let mut wrong_token = opening(&rank);
    wrong_token[Preamble::LEN - 1] ^= 1;
    let after_preamble = |bytes: &[u8]| [&preamble(&rank), bytes].concat();
    for bytes in [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
        vec![0xff; 4096],
        wrong_token,
        Preamble { version: 9, token: Token([0; 16]) }.encode(),
        after_preamble(b"\xff\xff\xff\x7f"),
        after_preamble(b"\x01\0\0\0\x63"),
        after_preamble(&Message::Release { region: 1 }.encode()),
    ] {
        assert_eq!(last_words(raw(&rank, &bytes)), b"", "{bytes:?}");
    }
    outbound.import(0, SECRET).unwrap();
    assert_eq!(rank.events.try_recv().ok(), None);
}

#[test]
fn a_wrong_token_or_version_is_named_to_the_initiator() {
    let rank = Rank::new(&[]);
    for mut address in rank.both_addresses() {
        address.token.0[0] ^= 1;
        assert_fails(rank.control.connect(&address, hello(), false), Status::BadAddress, "token was not accepted");
    }
    let reply = read_message(&mut raw(&rank, &Preamble { version: 9, token: rank.address().token }.encode()));
    assert!(matches!(reply, Message::Refused { error, .. } if error.status() == Status::VersionMismatch));
}

#[test]
fn real_peers_connect_past_idlers_and_the_oldest_idlers_go() {
    let rank = Rank::new(&[("pending_connections", "8"), ("connect_timeout", "10 min")]);
    let opening = opening(&rank);
    let mut idlers: Vec<_> = (0..40).map(|sent| raw(&rank, &opening[..sent])).collect();
    for address in rank.both_addresses() {
        rank.connect(&address).0.import(0, SECRET).unwrap();
    }
    // A slow peer that is still among the newest finishes a byte at a time.
    let mut slow = idlers.pop().unwrap();
    slow.set_nodelay(true).unwrap();
    opening[39..].chunks(1).for_each(|byte| slow.write_all(byte).unwrap());
    assert!(matches!(read_message(&mut slow), Message::Welcome { .. }));
    idlers.drain(..32).for_each(|idler| assert_eq!(last_words(idler), Message::Crowded.encode()));
}

#[test]
fn an_idler_is_closed_at_its_deadline() {
    let rank = Rank::new(&[("connect_timeout", "50 ms")]);
    assert_eq!(last_words(raw(&rank, b"PL")), Message::Crowded.encode());
}

#[test]
fn a_peer_that_never_reads_is_no_longer_read() {
    let rank = Rank::new(&[("peer_timeout", "1 h")]);
    let mut deaf = raw(&rank, &opening(&rank));
    rustix::net::sockopt::set_socket_send_buffer_size(&deaf, 4096).unwrap();
    deaf.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let requests = Message::Import { request: 1, region: 0, secret: Token([0; 16]) }.encode().repeat(1000);
    // The kernel's buffers hold a few MiB at most.
    let stop = (0..1500).find_map(|_| deaf.write_all(&requests).err()).expect("50 MB of requests were taken");
    assert_eq!(stop.kind(), ErrorKind::WouldBlock);
    rank.connect(&rank.tcp_address()).0.import(0, SECRET).unwrap();
}

#[test]
fn garbage_in_a_session_ends_that_session() {
    let rank = Rank::new(&[]);
    for (slot, garbage) in (0..).zip([b"\xff\xff\xff\xff".to_vec(), Message::Revoke { region: 0 }.encode()]) {
        let _stream = raw(&rank, &[opening(&rank), garbage].concat());
        assert_eq!(rank.event(), Event::Closed(slot));
    }
}

#[test]
fn a_data_stream_needs_a_live_nonce_and_loses_no_early_byte() {
    let rank = Rank::new(&[]);
    let mut session = raw(&rank, &opening(&rank));
    let Message::Welcome { nonce, .. } = read_message(&mut session) else { panic!("no welcome") };
    let attach = |nonce| raw(&rank, &[preamble(&rank), Message::Attach { nonce }.encode(), b"early".into()].concat());

    assert!(matches!(read_message(&mut attach(Token([0; 16]))), Message::Refused { .. }));
    assert_eq!(read_message(&mut attach(nonce)), Message::Attached);
    assert_eq!(last_words(rank.streams.recv_timeout(PATIENCE).unwrap().1), b"early");

    drop(session);
    assert_eq!(rank.event(), Event::Closed(0));
    assert!(matches!(read_message(&mut attach(nonce)), Message::Refused { .. }));
}

#[test]
fn an_initiator_comes_again_when_crowded_out_and_passes_over_a_wrong_endpoint() {
    let (a, b) = (Rank::new(&[]), Rank::new(&[]));
    let wrong = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = rerouted(&b.address(), &[wrong.local_addr().unwrap(), b.address().endpoints()[0]]);
    let server = thread::spawn(move || {
        for reply in [Message::Crowded.encode(), Message::Crowded.encode(), b"HTTP/1.1 400 Bad Request\r\n".into()] {
            let (mut stream, _) = wrong.accept().unwrap();
            stream.write_all(&reply).unwrap();
            last_words(stream);
        }
        wrong
    });
    let (outbound, _) = a.connect(&address);
    let _still_bound = server.join().unwrap();
    blocking(outbound.open_data_stream().unwrap());
}

#[test]
fn a_listener_that_never_answers_times_out() {
    let rank = Rank::new(&[("connect_timeout", "100 ms")]);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = rerouted(&rank.address(), &[mute.local_addr().unwrap()]);
    assert_fails(rank.control.connect(&address, hello(), false), Status::TimedOut, "PEAL_CONNECT_TIMEOUT");
}

#[test]
fn an_initiator_that_is_crowded_out_to_the_end_is_told_the_setting() {
    let rank = Rank::new(&[("connect_timeout", "2 s")]);
    let crowded = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = rerouted(&rank.address(), &[crowded.local_addr().unwrap()]);
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut stream, _) = crowded.accept().unwrap();
            stream.write_all(&Message::Crowded.encode()).unwrap();
            last_words(stream);
        });
        assert_fails(rank.control.connect(&address, hello(), false), Status::TimedOut, "PEAL_PENDING_CONNECTIONS");
    });
}

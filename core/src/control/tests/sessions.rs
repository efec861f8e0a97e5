//! Sessions between well-behaved contexts of one process.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Barrier;

use rustix::io::{FdFlags, fcntl_getfd};

use super::*;

#[test]
fn a_session_runs_its_course_on_either_transport() {
    let (a, b) = (Rank::new(&[]), Rank::new(&[]));
    for (address, by_unix) in b.both_addresses().iter().zip([true, false]) {
        let hello = Hello { extra: (0..MAX_EXTRA).map(|i| (i % 251) as u8).collect(), ..hello() };
        let (outbound, Welcome { slot, extra }) = a.control.connect(address, hello.clone(), false).unwrap();
        assert!(extra.iter().rev().eq(&hello.extra));
        assert_eq!(b.events.try_recv(), Ok(Event::Accepted(a.address().identity, hello)));
        assert_eq!(outbound.why_no_fds().is_none(), by_unix);
        let Grant { rkeys, fds } = outbound.import(2, SECRET).unwrap();
        assert_eq!((rkeys, fds.len()), (RKEYS.into(), if by_unix { 2 } else { 0 }));
        assert_fails(outbound.import(2, SECRET ^ 1 << 127), Status::BadKey, "wrong secret");
        b.control.revoke(slot, 2);
        assert_eq!(a.event(), Event::Revoked(outbound.id(), 2));
        outbound.acknowledge_revoke(2);
        outbound.release(2);
        assert_eq!([b.event(), b.event()], [Event::Acknowledged(slot, 2), Event::Released(slot, 2)]);
        drop(outbound);
        assert_eq!(b.event(), Event::Closed(slot));
    }
    drop(a.control);
    assert_eq!(a.events.recv().ok(), None, "a dropped session is not a lost one");
}

#[test]
fn a_context_connects_to_itself_and_its_handler_sends() {
    let rank = Rank::new(&[]);
    let (outbound, _) = rank.connect(&rank.address());
    outbound.import(FLEETING, SECRET).unwrap();
    assert_eq!(rank.event(), Event::Revoked(outbound.id(), FLEETING));
}

#[test]
fn a_refusal_arrives_with_its_status_and_escaped_text() {
    let rank = Rank::new(&[]);
    for address in rank.both_addresses() {
        let refused = rank.control.connect(&address, Hello { channels: 0, ..hello() }, false);
        assert_fails(refused, Status::LimitReached, r"the peer refused: full\n\x1b[31m");
    }
    let too_long = Hello { extra: vec![0; MAX_EXTRA + 1], ..hello() };
    assert_fails(rank.control.connect(&rank.address(), too_long, false), Status::LimitReached, "65537 bytes");
}

/// Lets a test hold more descriptors than the usual soft limit.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

#[test]
fn many_threads_each_get_their_own_descriptors_in_order() {
    raise_descriptor_limit();
    let rank = Rank::new(&[]);
    let (outbound, slot) = rank.connect(&rank.address());
    let import = |count: u32| {
        let descriptors = outbound.import(count, SECRET).unwrap().fds;
        assert_eq!(descriptors.len(), count as usize);
        for (fd, path) in descriptors.iter().zip(FILES.iter().cycle()) {
            assert_eq!(std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).unwrap().as_os_str(), *path);
            assert_eq!(fcntl_getfd(fd), Ok(FdFlags::CLOEXEC));
        }
    };
    thread::scope(|scope| {
        for count in [0, 1, 7, 253, 254, 900] {
            scope.spawn(move || (0..10).for_each(|_| import(count)));
        }
    });
    assert_fails(outbound.import(65537, SECRET), Status::LimitReached, "65536 can be sent");
    assert_eq!(rank.event(), Event::Released(slot, 65537));
}

#[test]
fn a_late_import_is_released() {
    let (a, b) = (Rank::new(&[("connect_timeout", "2 s")]), Rank::new(&[]));
    let (outbound, slot) = a.connect(&b.address());
    assert_fails(outbound.import(SLOW, SECRET), Status::TimedOut, "PEAL_CONNECT_TIMEOUT");
    b.gate.send(()).unwrap();
    assert_eq!(b.event(), Event::Released(slot, SLOW));
    assert_eq!(outbound.import(1, SECRET).unwrap().fds.len(), 1);
}

#[test]
fn one_way_sends_do_not_wait_for_a_stalled_peer_and_keep_their_order() {
    let (a, b) = (Rank::new(&[]), Rank::new(&[]));
    let (outbound, slot) = a.connect(&b.address());
    let (stall, _) = a.connect(&b.address());
    thread::scope(|scope| {
        scope.spawn(|| stall.import(SLOW, SECRET).unwrap());
        (0..50_000).for_each(|region| outbound.release(region));
        b.gate.send(()).unwrap();
    });
    (0..50_000).for_each(|region| assert_eq!(b.event(), Event::Released(slot, region)));
}

#[test]
fn a_data_stream_is_handed_over_whole() {
    let (a, b) = (Rank::new(&[]), Rank::new(&[]));
    let sessions = b.both_addresses().map(|address| a.connect(&address));
    for (outbound, slot) in &sessions {
        let mut ours = blocking(outbound.open_data_stream().unwrap());
        let (their_slot, mut theirs) = b.streams.recv_timeout(PATIENCE).unwrap();
        assert_eq!((their_slot, ours.nodelay().unwrap(), theirs.nodelay().unwrap()), (*slot, true, true));
        let mut bytes = [0; 4];
        ours.write_all(b"ping").and_then(|()| theirs.read_exact(&mut bytes)).unwrap();
        assert_eq!(&bytes, b"ping");
        theirs.write_all(b"pong").and_then(|()| ours.read_exact(&mut bytes)).unwrap();
        assert_eq!(&bytes, b"pong");
    }
}

#[test]
fn the_initiator_learns_of_each_kind_of_end() {
    let (a, b) = (Rank::new(&[]), Rank::new(&[]));
    let (panicked, slot) = a.connect(&b.address());
    let (last, _) = a.connect(&b.tcp_address());
    assert_fails(panicked.import(PANICS, SECRET), Status::PeerLost, "closed");
    a.assert_loses(&panicked);
    assert_eq!(b.event(), Event::Closed(slot));
    last.import(0, SECRET).unwrap();
    drop(b.control);
    a.assert_loses(&last);
    assert_eq!(b.events.recv().ok(), None, "no handler is called after the drop");
}

#[test]
fn a_crowd_of_peers_all_connect_at_once() {
    raise_descriptor_limit();
    let (a, b) = (Rank::new(&[]), Rank::new(&[("pending_connections", "4")]));
    for address in b.both_addresses() {
        let (start, control) = (Barrier::new(256), &a.control);
        let connect = || {
            start.wait();
            control.connect(&address, hello(), false).unwrap()
        };
        let sessions: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = (0..256).map(|_| scope.spawn(connect)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let slots: std::collections::HashSet<_> = sessions.iter().map(|(_, welcome)| welcome.slot).collect();
        assert_eq!(slots.len(), 256);
        sessions.iter().for_each(|(outbound, _)| drop(outbound.import(0, SECRET).unwrap()));
    }
}

#[test]
fn the_settings_decide_where_tcp_listens() {
    let default = Rank::new(&[]).address();
    assert!(matches!(default.endpoints(), [only] if only.ip().is_loopback()));

    let named = Rank::new(&[("listen", "lo")]);
    let before = named.address();
    named.control.listen_on_all_interfaces().unwrap();
    assert_eq!(named.address(), before);
    for &endpoint in before.endpoints().iter().filter(|endpoint| endpoint.ip().is_loopback()) {
        assert!(named.connect(&rerouted(&before, &[endpoint])).0.why_no_fds().is_some());
    }
    let taken = before.endpoints()[0].to_string();
    assert_fails(Rank::start(before.identity, &[("listen", &taken)]), Status::System, "PEAL_LISTEN: listening on");
    assert_fails(Rank::start(before.identity, &[("listen", "nosuch0")]), Status::BadSetting, "lo");

    let none = Rank::new(&[("tcp", "no")]);
    assert_eq!(none.address().endpoints(), []);
    assert_fails(none.control.listen_on_all_interfaces(), Status::Unsupported, "PEAL_TCP is no");
    assert_fails(none.connect(&none.address()).0.open_data_stream(), Status::Unreachable, "PEAL_TCP");
}

#[test]
fn the_loopback_of_another_host_is_never_tried() {
    let (a, b) = (Rank::new(&[]), Rank::new(&[]));
    let mut address = b.address();
    address.identity.host ^= 1;
    assert_fails(a.control.connect(&address, hello(), false), Status::Unreachable, "PEAL_LISTEN");
}

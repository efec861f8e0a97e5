//! Sessions that have nothing to do are left out of the proxy's passes, and must still miss nothing.

use peal_device::Thread;

use super::*;
use crate::{Compare, Status};

fn fall_quiet(contexts: [&Context; 2]) {
    eventually(|| contexts.iter().all(|context| context.runtime().proxy.wakeup(0).active_tasks() == 0));
}

#[test]
fn a_post_with_no_wake_up_reaches_any_of_many_quiet_peers() {
    for path in [Path::Loopback, Path::Tcp] {
        let [a, b] = [(); 2].map(|()| Context::new(&Config { peers: 40, imports: 40, ..config(path) }).unwrap());
        let signal = b.alloc(8).unwrap();
        let mut peers: Vec<_> = (0..40).map(|_| a.connect(&b.address()).unwrap()).collect();
        let mut imports: Vec<_> = peers.iter().map(|peer| peer.import(&signal.key().unwrap()).unwrap()).collect();
        // Removing a peer must leave the scanner's readings of the others' doorbell records intact.
        imports[39].signal_set(0, 0, 1, PROMPT).unwrap();
        peers[39].flush(1, PATIENCE).unwrap();
        drop((imports.remove(3), peers.remove(3)));
        for (count, nth) in (1..).zip([38, 0, 17, 17, 32, 38]) {
            fall_quiet([&a, &b]);
            assert_eq!(imports[nth].path(), path);
            // SAFETY: the import and its context outlive the call.
            unsafe { peal_device::signal_add(Thread, imports[nth].handle(), 0, 1, count % 2, 0) }.unwrap();
            assert_eq!(signal.wait_signal(0, Compare::Ge, count.into(), PATIENCE), Ok(count.into()));
        }
    }
}

#[test]
fn the_last_message_of_a_ping_pong_is_acknowledged_with_no_further_call() {
    const ROUNDS: u64 = 2000;
    let (a, b) = pair(Path::Tcp);
    let (to_b, to_a) = (a.connect(&b.address()).unwrap(), b.connect(&a.address()).unwrap());
    let (at_a, at_b) = (a.alloc(8).unwrap(), b.alloc(8).unwrap());
    let (ping, pong) = (to_b.import(&at_b.key().unwrap()).unwrap(), to_a.import(&at_a.key().unwrap()).unwrap());
    assert_eq!((ping.path(), pong.path()), (Path::Tcp, Path::Tcp));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in 1..=ROUNDS {
                ping.signal_add(0, 1, 0, PROMPT).unwrap();
                assert_eq!(at_a.wait_signal(0, Compare::Ge, round, PATIENCE), Ok(round));
            }
        });
        for round in 1..=ROUNDS {
            assert_eq!(at_b.wait_signal(0, Compare::Ge, round, PATIENCE), Ok(round));
            pong.signal_add(0, 1, 0, PROMPT).unwrap();
        }
        assert_eq!(to_a.flush(0, PATIENCE), Ok(()));
    });
}

#[test]
fn a_proxy_sleeps_long_only_while_every_post_would_wake_it() {
    let (a, b) = pair(Path::Tcp);
    let (peer, signal) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap());
    let remote = peer.import(&signal.key().unwrap()).unwrap();
    let sleeps_long = |context: &Context| context.runtime().proxy.wakeup(0).is_in_long_sleep();
    for count in 1..=3 {
        eventually(|| sleeps_long(&a) && sleeps_long(&b));
        remote.signal_add(0, 1, 0, PROMPT).unwrap();
        eventually(|| signal.signal_read(0) == Ok(count));
    }
    remote.handle();
    eventually(|| !sleeps_long(&a));
    std::thread::sleep(Duration::from_millis(30));
    assert!(!sleeps_long(&a), "a post through the handle would be late");
}

#[test]
fn ending_an_unused_region_leaves_the_proxy_asleep() {
    let (a, b) = pair(Path::Loopback);
    let _peer = a.connect(&b.address()).unwrap();
    let sleeps_long = || a.runtime().proxy.wakeup(0).is_in_long_sleep();
    eventually(|| sleeps_long() && a.alloc(8).unwrap().deregister().is_ok() && sleeps_long());
}

#[test]
fn a_quiet_link_that_is_cut_is_reported() {
    let (a, b) = pair(Path::Loopback);
    let peer = a.connect(&b.address()).unwrap();
    fall_quiet([&a, &b]);
    peer.faults().unwrap().cut();
    eventually(|| peer.failure().unwrap().is_some_and(|failure| failure.status == Status::PeerLost));
    fall_quiet([&a, &b]);
}

//! Sessions that have nothing to do are left out of the proxy's passes, and must still miss nothing.

use peal_device::Thread;

use super::*;
use crate::{Compare, Status};

fn fall_quiet(contexts: [&Context; 2]) {
    eventually(|| contexts.iter().all(|context| context.shared().proxy.busy_sessions() == 0));
}

#[test]
fn a_post_that_rings_no_bell_reaches_any_of_many_quiet_peers() {
    for path in [Path::Loopback, Path::Tcp] {
        let [a, b] = [(); 2].map(|()| Context::new(&Config { peers: 40, imports: 40, ..config(path) }).unwrap());
        let signal = b.alloc(8).unwrap();
        let mut peers: Vec<_> = (0..40).map(|_| a.connect(&b.address()).unwrap()).collect();
        let mut imports: Vec<_> = peers.iter().map(|peer| peer.import(&signal.key().unwrap()).unwrap()).collect();
        // Those that stay must keep their own readings.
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
fn a_quiet_link_that_is_cut_is_reported() {
    let (a, b) = pair(Path::Loopback);
    let peer = a.connect(&b.address()).unwrap();
    fall_quiet([&a, &b]);
    peer.faults().unwrap().cut();
    eventually(|| peer.failure().unwrap().is_some_and(|failure| failure.status == Status::PeerLost));
    fall_quiet([&a, &b]);
}

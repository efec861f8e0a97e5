//! Keys, revocation, limits, and things that end in an awkward order.

use super::*;
use crate::{Compare, Status};

#[test]
fn a_bad_key_says_what_is_wrong_and_holds_nothing() {
    let (a, b) = pair(Path::Mapped);
    let (peer, mut region, mut gone) = (a.connect(&b.address()).unwrap(), b.alloc(64).unwrap(), b.alloc(64).unwrap());
    let (key, revoked) = (region.key().unwrap(), gone.key().unwrap());
    gone.deregister().unwrap();
    let mut corrupt = key.clone();
    corrupt[key.len() / 2] ^= 1;
    let forge = |change: fn(&mut crate::proto::wire::key::Key)| {
        let mut forged = crate::proto::wire::key::Key::decode(&key).unwrap();
        change(&mut forged);
        forged.encode()
    };
    let cases = [
        (key[..key.len() - 1].to_vec(), Status::BadKey, "truncated"),
        (corrupt, Status::BadKey, "corrupt"),
        (a.alloc(64).unwrap().key().unwrap(), Status::BadKey, "foreign"),
        (revoked, Status::Revoked, "revoked"),
        (forge(|key| key.secret ^= 1), Status::BadKey, "does not recognise"),
        (forge(|key| key.length -= 1), Status::BadKey, "edited"),
        (forge(|key| (key.address, key.length) = (key.address + 8, 8)), Status::BadKey, "edited"),
        (forge(|key| key.flags ^= crate::proto::wire::key::KeyFlags::OWNER_HAS_GPU), Status::BadKey, "edited"),
    ];
    // More rounds than the context has imports.
    for (bytes, status, word) in cases.iter().cycle().take(20 * cases.len()) {
        let error = peer.import(bytes).unwrap_err();
        assert!(error.status() == *status && error.to_string().contains(word), "{word}: {error}");
    }
    peer.import(&key).unwrap().release().unwrap();
    region.deregister().unwrap();
}

#[test]
fn deregistering_is_busy_until_the_import_is_released() {
    for path in PATHS {
        let (a, b) = pair(path);
        let (peer, mut region) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap());
        let remote = peer.import(&region.key().unwrap()).unwrap();
        assert_eq!(remote.path(), path);
        assert_eq!(region.deregister().unwrap_err().status(), Status::Busy);
        assert_eq!(remote.put_value(0, 1, 8, 0, PROMPT).unwrap_err().status(), Status::StaleHandle);
        assert_eq!((peer.flush(0, PATIENCE), region.signal_read(0)), (Ok(()), Ok(0)));
        remote.release().unwrap();
        region.deregister().unwrap();
        assert_eq!(region.signal_read(0).unwrap_err().status(), Status::StaleHandle);
    }
}

#[test]
fn a_dropped_region_is_finished_when_its_importer_lets_go() {
    let (a, b) = pair(Path::Mapped);
    let peer = a.connect(&b.address()).unwrap();
    let remotes: Vec<_> =
        (0..16).map(|_| b.alloc(8).map(|region| peer.import(&region.key()?)).unwrap().unwrap()).collect();
    let full = b.alloc(8).unwrap_err();
    assert!(full.status() == Status::LimitReached && full.to_string().contains("PEAL_REGIONS"), "{full}");
    drop(remotes);
    eventually(|| (0..16).map(|_| b.alloc(8)).collect::<crate::Result<Vec<_>>>().is_ok());
}

#[test]
fn what_was_posted_arrives_although_the_sender_ends_at_once() {
    for path in PATHS {
        let (a, b) = pair(path);
        let region = b.alloc(8).unwrap();
        let peer = a.connect(&b.address()).unwrap();
        let remote = peer.import(&region.key().unwrap()).unwrap();
        (0..200).for_each(|_| remote.signal_add(0, 1, 0, PROMPT).unwrap());
        drop((remote, peer, a));
        assert_eq!(region.wait_signal(0, Compare::Ge, 200, PATIENCE), Ok(200), "{path}");
    }
}

#[test]
fn peers_come_and_go_many_times_over_the_capacity() {
    for path in PATHS {
        let (a, b) = pair(path);
        let region = b.alloc(8).unwrap();
        for _ in 0..20 {
            assert_eq!(a.connect(&b.address()).unwrap().import(&region.key().unwrap()).unwrap().len(), 8);
            a.connect(&a.address()).unwrap();
        }
        let held = [(); 4].map(|()| a.connect(&b.address()).unwrap());
        assert!(a.connect(&b.address()).unwrap_err().to_string().contains("PEAL_PEERS"));
        let adds = held.iter().map(|peer| peer.import(&region.key().unwrap()).unwrap().fetch_add(0, 1, 1).unwrap());
        assert!(adds.eq(0..4));
    }
}

#[test]
fn a_peer_that_reconnects_at_once_finds_the_only_slot_free() {
    for path in PATHS {
        let [a, b] = [(); 2].map(|()| Context::new(&Config { peers: 1, imports: 64, ..config(path) }).unwrap());
        for round in 0..100 {
            let (peer, region) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap());
            // Their releases are ahead of the connection's end, and the revocation crosses it.
            let imports: Vec<_> = (0..round % 64).map(|_| peer.import(&region.key().unwrap()).unwrap()).collect();
            drop((imports, region, peer));
        }
    }
}

#[test]
fn the_first_flush_that_fails_names_the_cause() {
    for path in [Path::Loopback, Path::Tcp] {
        let (a, b) = pair(path);
        for _ in 0..30 {
            let (peer, doomed) = (a.connect(&b.address()).unwrap(), registered(&b, 8));
            let remote = peer.import(&doomed.key().unwrap()).unwrap();
            remote.put_value(0, 1, 8, 0, Flags::DEFER).unwrap();
            doomed.destroy().unwrap();
            let first = peer.flush(0, PATIENCE).unwrap_err();
            a.runtime().work_queue.drain(PATIENCE);
            assert_eq!((first.status(), &first), (Status::RemoteAccess, &peer.flush(0, PATIENCE).unwrap_err()));
        }
    }
}

#[test]
fn a_peer_that_ends_is_named_as_lost() {
    for path in PATHS {
        let (a, b) = pair(path);
        let peer = a.connect(&b.address()).unwrap();
        assert_eq!(peer.failure(), Ok(None));
        drop(b);
        eventually(|| peer.flush(1, PATIENCE).is_err());
        let (error, failure) = (peer.flush(1, PATIENCE).unwrap_err(), peer.failure().unwrap().unwrap());
        assert_eq!((error.status(), failure.status), (Status::PeerLost, Status::PeerLost));
        assert!(error.to_string().contains(&format!("channel 1 to peer {:?}", peer.peer_name())), "{error}");
    }
}

#[test]
fn yes_fails_where_try_falls_back_and_says_why() {
    let (b, _) = pair(Path::Loopback);
    let region = b.alloc(8).unwrap();
    let import = |mapped| {
        Context::new(&Config { mapped, ..config(Path::Mapped) })?.connect(&b.address())?.import(&region.key()?)
    };
    assert_eq!(import(Mode::Try).unwrap().why_not_mapped(), Some("the peer's PEAL_MAPPED is no"));
    assert!(import(Mode::Yes).unwrap_err().to_string().contains("the peer's PEAL_MAPPED is no"));

    let (tcp_only, _) = pair(Path::Tcp);
    let connect = |loopback| Context::new(&Config { loopback, ..config(Path::Loopback) })?.connect(&tcp_only.address());
    assert_eq!(connect(Mode::Try).unwrap().path(), Path::Tcp);
    assert!(connect(Mode::Yes).unwrap_err().to_string().contains("loopback is not offered"));
}

#[test]
fn a_dropped_source_is_finished_however_long_its_put_is_held_up() {
    let (a, b) = (Context::new(&Config { regions: 1, ..config(Path::Loopback) }).unwrap(), pair(Path::Loopback).0);
    let (peer, source, target) = (a.connect(&b.address()).unwrap(), a.alloc(4096).unwrap(), b.alloc(4096).unwrap());
    let remote = peer.import(&target.key().unwrap()).unwrap();
    source.write(0, &[7; 4096]).unwrap();
    peer.faults().unwrap().pause();
    remote.put(0, &source, 0, 4096, 0, PROMPT).unwrap();
    // A waiting thread makes the proxy's passes, so after this the put is in flight.
    (0..20).for_each(|_| assert!(peer.flush(0, Duration::from_millis(10)).is_err()));
    drop(source);
    // Longer than one attempt at deregistering waits.
    std::thread::sleep(Duration::from_millis(2500));
    assert_eq!(a.alloc(8).unwrap_err().status(), Status::LimitReached);
    peer.faults().unwrap().resume();
    assert_eq!((peer.flush(0, PATIENCE), target.signal_read(4088)), (Ok(()), Ok(u64::from_le_bytes([7; 8]))));
    eventually(|| a.alloc(8).is_ok());
}

#[test]
fn a_deregistered_region_stays_stale_when_its_descriptor_has_its_generation_again() {
    let (a, b) = pair(Path::Mapped);
    let (peer, target, mut old) = (a.connect(&b.address()).unwrap(), b.alloc(8).unwrap(), a.alloc(8).unwrap());
    let (to, successor) = (peer.import(&target.key().unwrap()).unwrap(), a.alloc(8).unwrap());
    old.deregister().unwrap();
    // This is what 2^24 reuses of its descriptor would come to.
    old.handles = successor.handles;
    for outcome in [to.put(0, &old, 0, 8, 0, PROMPT), old.get(0, &to, 0, 8, 0, PROMPT), old.signal_reset(0)] {
        assert_eq!(outcome.unwrap_err().status(), Status::StaleHandle);
    }
}

#[test]
fn a_peer_that_does_not_answer_and_holds_nothing_keeps_no_region_busy() {
    for path in PATHS {
        let (a, b) = pair(path);
        let (peer, regions) = (a.connect(&b.address()).unwrap(), [(); 5].map(|()| registered(&b, 8)));
        regions.iter().for_each(|region| drop(peer.import(&region.key().unwrap()).unwrap()));
        // The owner answers an import only after it has handled the releases before it.
        let last = b.alloc(8).unwrap();
        let _last = peer.import(&last.key().unwrap()).unwrap();
        // Revocations are answered by jobs on the work queue.
        let (resume, resumed) = std::sync::mpsc::channel::<()>();
        a.runtime().work_queue.run(move || {
            _ = resumed.recv();
            Ok(())
        });
        assert_eq!(regions.map(|mut region| region.deregister()), [const { Ok(()) }; 5], "{path}");
        drop(resume);
    }
}

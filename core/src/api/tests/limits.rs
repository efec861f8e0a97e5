//! What is past a limit is refused, and the message names the setting. Lists and groups have theirs with their tests.

use std::fmt::Debug;

use super::*;
use crate::proto::wire::key::Key;
use crate::{Result, Status};

#[track_caller]
fn assert_refused(outcome: Result<impl Debug>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.status() == Status::LimitReached && error.to_string().contains(words), "{error}");
}

#[test]
fn each_capacity_is_usable_to_the_last_and_then_named() {
    // A refusal that came only at a deadline would not come within the test.
    let day = Duration::from_secs(24 * 60 * 60);
    let small = Config { peers: 2, regions: 3, imports: 4, timeout: day, connect_timeout: day, ..config(Path::Tcp) };
    let [near, far, third] = [(); 3].map(|()| Context::new(&small).unwrap());

    let peers = [(); 2].map(|()| near.connect(&far.address()).unwrap());
    assert_refused(near.connect(&third.address()), "all 2 are in use; release one, or raise PEAL_PEERS");
    assert_refused(third.connect(&far.address()), "2 peers are connected to it already; raise its PEAL_PEERS");

    let regions = [(); 3].map(|()| far.alloc(8).unwrap());
    assert_refused(far.alloc(8), "all 3 are in use; release one, or raise PEAL_REGIONS");

    let key = regions[2].key().unwrap();
    let imports = [0, 1, 0, 1].map(|peer| peers[peer].import(&key).unwrap());
    assert_refused(peers[0].import(&key), "all 4 are in use; release one, or raise PEAL_IMPORTS");
    assert_eq!(imports.map(|import| import.fetch_add(0, 1, 0).unwrap()), [0, 1, 2, 3]);
}

#[test]
fn a_key_that_claims_too_much_is_refused_by_its_first_bytes() {
    let error = Key::decode(b"PLKY\x01\0\xff\xff\xff\x7f").unwrap_err();
    assert_eq!(error.to_string(), "the key is corrupt: it claims a length of 2147483647 bytes, not from 14 to 5832730");
}

#[test]
fn an_address_offers_the_paths_that_are_on() {
    let offered = |config| {
        let paths = crate::proto::wire::Address::from_bytes(&Context::new(&config).unwrap().address()).unwrap().paths;
        PATHS.map(|path| paths.contains(path))
    };
    assert_eq!(offered(config(Path::Mapped)), [true; 3]);
    assert_eq!(offered(Config { tcp: Mode::No, ..config(Path::Loopback) }), [false, true, false]);
}

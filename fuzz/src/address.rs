//! An address, in bytes or as text.

use peal::internals::Identity;
use peal::internals::wire::{Address, Token};
use peal::{Path, Status};

use crate::{accepted, assert_read_exactly, resealed};

pub fn check(input: &[u8]) -> bool {
    resealed(input).iter().for_each(|bytes| _ = check_as_it_is(bytes));
    check_as_it_is(input)
}

fn check_as_it_is(input: &[u8]) -> bool {
    let Some(address) = accepted(Address::from_either(input), &[Status::BadAddress, Status::VersionMismatch]) else {
        return false;
    };
    let (bytes, text) = (address.to_bytes(), address.to_string());
    assert!(bytes.len() <= Address::MAX_LEN && address.endpoints().len() <= Address::MAX_ENDPOINTS);
    if Address::from_bytes(input).is_ok() {
        assert_read_exactly(input, &bytes);
    }
    let (head, tail) = text.split_at(text.len() / 2);
    let pasted = format!("rank 0: '{}\r\n {tail}'\r\n", head.to_uppercase());
    assert_eq!(Address::from_either(pasted.as_bytes()), Ok(address));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (identity, paths) = (Identity { host: 1, process: 2, context: 3 }, Path::ALL.iter().copied().collect());
    let endpoints = ["192.0.2.1:7000", "[fd00::2]:7001"].map(|endpoint| endpoint.parse().unwrap()).repeat(8);
    let both_forms = |count: usize| {
        let address = Address::new(identity, Token([7; 16]), paths, b"peal-0123", &endpoints[..count]).unwrap();
        [address.to_bytes(), address.to_string().into_bytes()]
    };
    [0, 2, 16].map(both_forms).concat()
}

//! What must hold of each of peal's parsers, whatever it is given.

mod address;
mod control;
mod frame;
mod key;
mod settings;
#[cfg(test)]
mod tests;

use peal::{Error, Status};

/// One parser.
#[derive(Clone, Copy)]
pub struct Target {
    /// What `cargo xtask fuzz` calls it.
    pub name: &'static str,
    /// Panics if the parser breaks a rule on this input. Returns whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Good inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every parser.
pub const TARGETS: [Target; 5] = [
    Target { name: "address", check: address::check, seeds: address::seeds },
    Target { name: "key", check: key::check, seeds: key::seeds },
    Target { name: "frame", check: frame::check, seeds: frame::seeds },
    Target { name: "control", check: control::check, seeds: control::seeds },
    Target { name: "settings", check: settings::check, seeds: settings::seeds },
];

/// One line of printable ASCII, which holds at most 1,024 escaped bytes of the input.
fn assert_fit_for_a_log(error: &Error) {
    let message = error.to_string();
    assert!(message.len() < 4 * 1024 + 256 && message.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{message:?}");
}

/// Whether it was accepted. A refusal must have one of these statuses, and a message that can be logged.
fn accepted<T>(outcome: Result<T, Error>, statuses: &[Status]) -> Option<T> {
    let refused = |error: &Error| {
        assert!(statuses.contains(&error.status()), "{error:?}");
        assert_fit_for_a_log(error);
    };
    outcome.inspect_err(refused).ok()
}

/// The input with the length and checksum of an envelope put right, which no fuzzer would guess.
fn resealed(input: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = input.get(..input.len().checked_sub(4)?)?.to_vec();
    bytes.get_mut(6..10)?.copy_from_slice(&(input.len() as u32).to_le_bytes());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Some(bytes)
}

/// No two encodings mean the same, but for zeros at the end.
fn assert_read_exactly(input: &[u8], written_back: &[u8]) {
    let padding = input.strip_prefix(written_back).expect("it is written back as other bytes");
    assert!(padding.iter().all(|&byte| byte == 0), "bytes after it were ignored");
}

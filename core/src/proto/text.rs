//! Text from outside, made fit for a message or a log.

use core::fmt::{self, Write};

/// The most bytes in a context's name.
pub const MAX_NAME: usize = 255;

/// Whether it may name a context: one line, of UTF-8 that is not empty or too long.
pub(crate) fn is_name(text: &str) -> bool {
    (1..=MAX_NAME).contains(&text.len()) && !text.contains(char::is_control)
}

/// Shows untrusted bytes as one line of printable ASCII, of bounded length.
pub(crate) struct Escaped<'a>(&'a [u8]);

impl<'a> Escaped<'a> {
    const LIMIT: usize = 1024;

    pub(crate) fn new(text: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self(text.as_ref())
    }
}

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &byte in self.0.iter().take(Self::LIMIT) {
            match byte {
                b'\'' => f.write_char('\'')?,
                _ => byte.escape_ascii().fmt(f)?,
            }
        }
        if self.0.len() > Self::LIMIT { f.write_str("...") } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_quotes_and_length_are_tamed() {
        assert_eq!(Escaped::new(b"it's\n\x1b[2J\"\\\xff").to_string(), r#"it's\n\x1b[2J\"\\\xff"#);
        assert_eq!(Escaped::new(&[b'a'; 5000]).to_string(), "a".repeat(1024) + "...");
    }
}

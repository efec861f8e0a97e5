//! A secret that admits its holder.

use core::fmt;

use subtle::ConstantTimeEq;

/// 128 random bits. It compares in constant time, and `Debug` does not show it.
#[derive(Clone, Copy, Eq)]
pub struct Token(pub [u8; Self::LEN]);

impl Token {
    /// Its length in bytes.
    pub const LEN: usize = 16;

    /// Draws one from the operating system.
    #[cfg(feature = "std")]
    pub fn random() -> crate::Result<Self> {
        let mut bytes = [0; Self::LEN];
        getrandom::fill(&mut bytes)
            .map_err(|error| crate::Error::new(crate::Status::System, error).during("drawing random bytes"))?;
        Ok(Self(bytes))
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

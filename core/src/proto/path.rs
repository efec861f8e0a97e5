//! The ways in which bytes reach a peer.

use core::ffi::CStr;
use core::fmt;
use core::str::FromStr;

use crate::proto::text::Escaped;
use crate::{Error, Result, Status};

/// A way to reach a peer. The numbers never change, and later releases may add more.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The calling threads load and store the peer's memory.
    Mapped = 0,
    /// The proxy hands queued requests to a context of the same process.
    Loopback = 1,
    /// The proxy sends queued requests over TCP.
    Tcp = 2,
    /// The proxy posts queued requests to an RDMA NIC.
    Verbs = 3,
    /// The calling threads post to a ConnectX NIC.
    Mlx5 = 4,
}

impl Path {
    /// Every path, in the order of their numbers.
    pub const ALL: &[Self] = &[Self::Mapped, Self::Loopback, Self::Tcp, Self::Verbs, Self::Mlx5];

    /// The name, in lower case.
    pub const fn name(self) -> &'static str {
        match self.c_name().to_str() {
            Ok(name) => name,
            Err(_) => unreachable!(),
        }
    }

    pub(crate) const fn c_name(self) -> &'static CStr {
        match self {
            Self::Mapped => c"mapped",
            Self::Loopback => c"loopback",
            Self::Tcp => c"tcp",
            Self::Verbs => c"verbs",
            Self::Mlx5 => c"mlx5",
        }
    }

    /// Whether a NIC carries out its requests, and makes its atomics.
    #[cfg(all(feature = "std", not(loom)))]
    pub(crate) fn is_by_nic(self) -> bool {
        matches!(self, Self::Verbs | Self::Mlx5)
    }

    /// The path with this number.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Path {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|path| path.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let names = Self::ALL.iter().map(|path| path.name()).collect::<alloc::vec::Vec<_>>().join(", ");
            Error::new(
                Status::InvalidArgument,
                format_args!("no path is named \"{}\"; the paths are {names}", Escaped::new(text)),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_names_are_fixed() {
        for (code, name) in (0..).zip(["mapped", "loopback", "tcp", "verbs", "mlx5"]) {
            let path = Path::from_code(code).unwrap();
            assert_eq!((path as u32, path.name()), (code, name));
        }
        assert_eq!(Path::from_code(5), None);
        assert_eq!(" TCP\r\n".parse(), Ok(Path::Tcp));
        assert!("udp".parse::<Path>().unwrap_err().to_string().contains("mapped, loopback, tcp, verbs, mlx5"));
    }
}

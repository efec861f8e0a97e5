//! The ways in which bytes reach a peer.

use core::ffi::CStr;
use core::fmt;
use core::str::FromStr;

use crate::proto::text::Escaped;
use crate::{Error, Result, Status};

/// Gives the enum its list of variants and their names, so that a path is one row of it.
macro_rules! with_names {
    ($(#[$attribute:meta])+ pub enum Path { $($(#[$doc:meta])+ $variant:ident = $code:literal,)+ }) => {
        $(#[$attribute])+
        pub enum Path { $($(#[$doc])+ $variant = $code,)+ }

        impl Path {
            /// Every path, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        /// A path's name for C.
        pub const fn c_name(path: Path) -> &'static CStr {
            let name: &[u8] = match path {
                $(Path::$variant => &const { lower_case::<{ stringify!($variant).len() + 1 }>(stringify!($variant)) },)+
            };
            match CStr::from_bytes_with_nul(name) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}

/// The name in lower case, and then zeros.
const fn lower_case<const LEN: usize>(name: &str) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    bytes.split_at_mut(name.len()).0.copy_from_slice(name.as_bytes());
    bytes.make_ascii_lowercase();
    bytes
}

with_names! {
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
}

impl Path {
    /// The name, in lower case.
    pub const fn name(self) -> &'static str {
        match c_name(self).to_str() {
            Ok(name) => name,
            Err(_) => unreachable!(),
        }
    }

    /// The variable of its setting, such as `PEAL_TCP`.
    #[cfg(all(feature = "std", not(loom)))]
    pub(crate) fn variable(self) -> String {
        format!("PEAL_{}", self.name().to_ascii_uppercase())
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
        assert_eq!(Path::from_code(Path::ALL.len() as u32), None);
        assert_eq!(" TCP\r\n".parse(), Ok(Path::Tcp));
        assert!("udp".parse::<Path>().unwrap_err().to_string().contains("mapped, loopback, tcp, verbs, mlx5"));
    }
}

//! What a context hands out so that others can connect to it.
//!
//! The body of its envelope, little-endian:
//!
//! | Bytes | Field |
//! |---|---|
//! | 40 | identity: host, process, context |
//! | 16 | token |
//! | 4 | paths offered, a bit for each path's number |
//! | 1 + n | the Unix socket's name, after its length |
//! | 1 | the number of TCP endpoints |
//! | 7 or 19 each | 4 or 6, the IP address in network order, the port |

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::net::{IpAddr, SocketAddr};
use core::str::FromStr;

use data_encoding::BASE32_NOPAD;

use super::Token;
use super::cursor::{Cursor, put_identity};
use super::envelope::Envelope;
use crate::{Error, Identity, Path, Result, Status};

const ENVELOPE: Envelope =
    Envelope { noun: "address", magic: *b"PLad", version: 2, status: Status::BadAddress, max_len: 1 << 16 };
const TEXT_PREFIX: &str = "peal:";

/// A set of paths. It keeps the bits of paths that only later releases know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathSet(u32);

impl PathSet {
    /// Whether `path` is in the set.
    pub fn contains(self, path: Path) -> bool {
        self.0 & (1 << path as u8) != 0
    }

    /// Adds `path`.
    pub fn insert(&mut self, path: Path) {
        self.0 |= 1 << path as u8;
    }
}

impl FromIterator<Path> for PathSet {
    fn from_iter<I: IntoIterator<Item = Path>>(paths: I) -> Self {
        let mut set = Self::default();
        paths.into_iter().for_each(|path| set.insert(path));
        set
    }
}

/// Where a context listens, and the token that admits a peer. `Display` and `FromStr` give the one-line text form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// The context.
    pub identity: Identity,
    /// What a connection must show first.
    pub token: Token,
    /// The paths that the context offers.
    pub paths: PathSet,
    socket_name: Vec<u8>,
    endpoints: Vec<SocketAddr>,
}

impl Address {
    /// No address of this version is longer, in bytes.
    pub const MAX_LEN: usize = 512;
    /// No address has room for more TCP endpoints.
    pub const MAX_ENDPOINTS: usize = (Self::MAX_LEN - Self::BARE_LEN) / 7;
    /// The length of one with no socket name and no endpoint.
    const BARE_LEN: usize = 76;
    /// The longest name of an abstract socket that Linux takes.
    const MAX_SOCKET_NAME: usize = 107;

    /// An address, unless the name or the list of endpoints is too long for one.
    pub fn new(
        identity: Identity,
        token: Token,
        paths: PathSet,
        socket_name: &[u8],
        endpoints: &[SocketAddr],
    ) -> Option<Self> {
        let mut address = Self { identity, token, paths, socket_name: socket_name.into(), endpoints: Vec::new() };
        address.add_endpoints(endpoints.iter().copied());
        (socket_name.len() <= Self::MAX_SOCKET_NAME && address.endpoints.len() == endpoints.len()).then_some(address)
    }

    /// The name of the abstract Unix socket, without its leading zero byte.
    pub fn socket_name(&self) -> &[u8] {
        &self.socket_name
    }

    /// The TCP endpoints, best first.
    pub fn endpoints(&self) -> &[SocketAddr] {
        &self.endpoints
    }

    /// Adds endpoints after the present ones, for as long as there is room.
    pub fn add_endpoints(&mut self, endpoints: impl IntoIterator<Item = SocketAddr>) {
        let len_of = |endpoint: &SocketAddr| if endpoint.is_ipv4() { 7 } else { 19 };
        let mut len = Self::BARE_LEN + self.socket_name.len() + self.endpoints.iter().map(len_of).sum::<usize>();
        self.endpoints.extend(endpoints.into_iter().take_while(|endpoint| {
            len += len_of(endpoint);
            len <= Self::MAX_LEN
        }));
    }

    /// The binary form.
    pub fn to_bytes(&self) -> Vec<u8> {
        ENVELOPE.seal(|out| {
            put_identity(out, self.identity);
            out.extend(self.token.0);
            out.extend(self.paths.0.to_le_bytes());
            out.push(self.socket_name.len() as u8);
            out.extend(&self.socket_name);
            out.push(self.endpoints.len() as u8);
            for endpoint in &self.endpoints {
                match endpoint.ip() {
                    IpAddr::V4(ip) => out.extend([4].iter().chain(&ip.octets())),
                    IpAddr::V6(ip) => out.extend([6].iter().chain(&ip.octets())),
                }
                out.extend(endpoint.port().to_le_bytes());
            }
        })
    }

    /// Reads the binary form, which zeros may follow.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        ENVELOPE.open(bytes)?.whole(Self::read).ok_or_else(|| ENVELOPE.corrupt("its fields are malformed"))
    }

    /// Reads whichever form this is. Zeros may follow both.
    pub fn from_either(bytes: &[u8]) -> Result<Self> {
        match str::from_utf8(bytes) {
            Ok(text) if !ENVELOPE.begins(bytes) => text.parse(),
            _ => Self::from_bytes(bytes),
        }
    }

    fn read(body: &mut Cursor<'_>) -> Option<Self> {
        let (identity, token, paths) = (body.identity()?, Token(body.array()?), PathSet(body.u32()?));
        let name_len = body.u8()?;
        let socket_name = body.take(name_len.into())?;
        let endpoints = (0..body.u8()?).map(|_| read_endpoint(body)).collect::<Option<Vec<_>>>()?;
        Self::new(identity, token, paths, socket_name, &endpoints)
    }
}

fn read_endpoint(body: &mut Cursor<'_>) -> Option<SocketAddr> {
    let ip = match body.u8()? {
        4 => IpAddr::from(body.array::<4>()?),
        6 => IpAddr::from(body.array::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, body.u16()?))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TEXT_PREFIX}{}", BASE32_NOPAD.encode(&self.to_bytes()).to_ascii_lowercase())
    }
}

/// Takes any letter case, line breaks and spaces anywhere, quotes around it, and a label before it or no prefix at all.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.rsplit(':').next().unwrap_or(text).trim_matches(|c: char| !c.is_alphanumeric());
        let mut digits: String = text.chars().filter(|c| !c.is_whitespace()).map(|c| c.to_ascii_uppercase()).collect();
        if let Some(stray) = digits.chars().find(|c| !matches!(c, 'A'..='Z' | '2'..='7')) {
            return Err(ENVELOPE.corrupt(format_args!("it holds the character '{}'", stray.escape_default())));
        }
        // Pad to whole base32 groups, which always decode, so that the envelope is what reports truncated text.
        let len = digits.len() * 5 / 8;
        digits.extend(core::iter::repeat_n('A', digits.len().next_multiple_of(8) - digits.len()));
        let bytes = BASE32_NOPAD.decode(digits.as_bytes()).map_err(|error| ENVELOPE.corrupt(error))?;
        Self::from_bytes(&bytes[..len])
    }
}

#[cfg(test)]
mod tests;

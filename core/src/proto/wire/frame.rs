//! The active messages of the `tcp` and `loopback` paths.
//!
//! A session's initiator sends requests, and its responder replies. The two never share a direction, so a reply never
//! waits behind a request, and two full proxies cannot deadlock.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, Result, Status};

const VERSION: u8 = 2;
/// The longest payload of a put.
pub const MAX_PUT_BYTES: u64 = 1 << 20;
/// The most that one get asks for.
pub const MAX_GET_BYTES: u64 = 16 << 10;

/// What a frame asks or answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// Write the payload, which has `size` bytes.
    Put = 1,
    /// Write the low `size` bytes of `value`.
    Value = 2,
    /// Send back `size` bytes.
    Get = 3,
    /// Store `value` in a signal.
    Set = 4,
    /// Add `value` to a signal.
    Add = 5,
    /// Add `value`, and send back the old value.
    FetchAdd = 6,
    /// Store `value` if the word holds `size`, and send back the old value.
    CompareSwap = 7,
    /// The first `position` requests are finished.
    Done = 8,
    /// As `Done`, and the last request was a get whose `size` bytes are the payload.
    Data = 9,
    /// As `Done`, and the last request was an atomic that found `value`.
    Old = 10,
    /// As `Done`, but the last request was refused, and its `channel` takes no more.
    Refused = 11,
    /// The first `position` requests are checked, and are about to finish. It comes before a signal can be seen, since
    /// the process that sees it may end at once. If the session ends, they count as finished.
    Accepted = 12,
}

impl FrameKind {
    const ALL: [Self; 12] = {
        use FrameKind::*;
        [Put, Value, Get, Set, Add, FetchAdd, CompareSwap, Done, Data, Old, Refused, Accepted]
    };
}

/// The fixed part of a message. It names a region and an offset, never an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Gives the other fields their meaning.
    pub kind: FrameKind,
    /// The initiator's queue.
    pub channel: u16,
    /// The responder's region.
    pub region: u32,
    /// In a request, the offset from the 8-byte boundary at or before the region's first byte, so that both ends agree
    /// on what is aligned. In a reply, a count of requests.
    pub position: u64,
    /// See [`FrameKind`].
    pub size: u64,
    /// See [`FrameKind`].
    pub value: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    version: u8,
    kind: u8,
    channel: U16,
    region: U32,
    position: U64,
    size: U64,
    value: U64,
}

impl Frame {
    /// The encoded length.
    pub const LEN: usize = size_of::<Encoded>();

    /// A reply about the first `finished` requests.
    pub fn reply(kind: FrameKind, finished: u64) -> Self {
        Self { kind, channel: 0, region: 0, position: finished, size: 0, value: 0 }
    }

    /// How many bytes follow the frame.
    #[inline]
    pub fn payload_len(&self) -> usize {
        if matches!(self.kind, FrameKind::Put | FrameKind::Data) { self.size as usize } else { 0 }
    }

    /// The bytes on the wire.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Encoded {
            version: VERSION,
            kind: self.kind as u8,
            channel: self.channel.into(),
            region: self.region.into(),
            position: self.position.into(),
            size: self.size.into(),
            value: self.value.into(),
        })
    }

    /// Reads a frame whose version, kind and size are acceptable.
    #[inline]
    pub fn decode(bytes: [u8; Self::LEN]) -> Result<Self> {
        let Encoded { version, kind, channel, region, position, size, value } = zerocopy::transmute!(bytes);
        if version != VERSION {
            let why = format_args!("the peer sent a frame of version {version}, not {VERSION}");
            return Err(Error::new(Status::VersionMismatch, why));
        }
        let Some(&kind) = FrameKind::ALL.get(usize::from(kind).wrapping_sub(1)) else {
            return Err(Error::new(Status::PeerLost, format_args!("the peer sent a frame of unknown kind {kind}")));
        };
        let sizes = match kind {
            FrameKind::Put => 1..=MAX_PUT_BYTES,
            FrameKind::Get | FrameKind::Data => 1..=MAX_GET_BYTES,
            FrameKind::Value => 1..=8,
            _ => 0..=u64::MAX,
        };
        if !sizes.contains(&size.get()) {
            let why = format_args!("the peer sent a {kind:?} frame of {size} bytes, outside {sizes:?}");
            return Err(Error::new(Status::PeerLost, why));
        }
        let (position, size, value) = (position.get(), size.get(), value.get());
        Ok(Self { kind, channel: channel.get(), region: region.get(), position, size, value })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUT: [u8; 32] = *b"\x02\x01\x03\x00\x44\x33\x22\x11\x08\x07\x06\x05\x04\x03\x02\x01\
                             \x00\x1c\x00\x00\x00\x00\x00\x00\x09\x00\x00\x00\x00\x00\x00\x00";

    #[test]
    fn a_frame_has_these_bytes() {
        let put = Frame {
            kind: FrameKind::Put,
            channel: 3,
            region: 0x1122_3344,
            position: 0x0102_0304_0506_0708,
            size: 7168,
            value: 9,
        };
        assert_eq!(put.encode(), PUT);
        assert_eq!(Frame::decode(PUT), Ok(put));
    }

    #[test]
    fn kinds_keep_their_numbers() {
        let names = "Put Value Get Set Add FetchAdd CompareSwap Done Data Old Refused Accepted";
        for (name, code) in names.split(' ').zip(1..) {
            let mut bytes = PUT;
            (bytes[1], bytes[16], bytes[17]) = (code, 8, 0);
            let frame = Frame::decode(bytes).unwrap();
            assert_eq!((format!("{:?}", frame.kind).as_str(), frame.encode()), (name, bytes));
        }
    }

    #[test]
    fn a_bad_frame_says_what_is_wrong() {
        let cases = [
            (0, 1, "version 1"),
            (1, 0, "kind 0"),
            (1, 13, "kind 13"),
            (18, 0x10, "1055744 bytes"),
            (17, 0, " 0 bytes"),
        ];
        for (at, byte, complaint) in cases {
            let mut bytes = PUT;
            bytes[at] = byte;
            assert!(Frame::decode(bytes).unwrap_err().to_string().contains(complaint), "{complaint}");
        }
    }
}

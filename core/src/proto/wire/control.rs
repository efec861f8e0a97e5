//! What travels on a control connection.
//!
//! The side that connects sends a [`Preamble`]. After it both sides send messages: a 4-byte length, then that many
//! bytes, of which the first is the kind and the others are the fields in order, little-endian. Every version keeps the
//! preamble, [`Message::Refused`] and [`Message::Crowded`] as they are, so that a mismatch can be reported. Kinds 14
//! and 15 are [notices](super::notification).

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::Token;
use super::cursor::{Cursor, put_identity};
use crate::proto::text::{Escaped, MAX_NAME, is_name};
use crate::{Error, Identity, Path, Result, Status};

/// The version of the messages, and of what the paths send once a session is open.
pub const VERSION: u16 = 3;
/// The size of a message's length prefix.
pub const HEADER_LEN: usize = 4;
/// The most bytes in the `extra` of a [`Hello`] or a [`Welcome`].
pub const MAX_EXTRA: usize = 64 << 10;
/// The most bytes in a message, after its length.
pub const MAX_MESSAGE: usize = MAX_EXTRA + MAX_NAME + 64;
/// An error's text is cut to this many bytes.
const MAX_TEXT: usize = 1024;

/// The first bytes of a connection, and all that is read of one that lacks the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preamble {
    /// The sender's [`VERSION`].
    pub version: u16,
    /// The token of the listener's address.
    pub token: Token,
}

impl Preamble {
    /// Its length in bytes.
    pub const LEN: usize = 22;
    const MAGIC: [u8; 4] = *b"PLct";

    /// The magic, the version and the token.
    pub fn encode(&self) -> Vec<u8> {
        [&Self::MAGIC[..], &self.version.to_le_bytes(), &self.token.0].concat()
    }

    /// The preamble in `bytes`, if they are one.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Cursor(bytes.strip_prefix(&Self::MAGIC)?)
            .whole(|fields| Some(Self { version: fields.u16()?, token: Token(fields.array()?) }))
    }
}

/// What an initiator asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The path of its queued requests.
    pub path: Path,
    /// How many channels it has.
    pub channels: u32,
    /// Whatever else that path needs.
    pub extra: Vec<u8>,
}

/// What a responder grants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// The responder's number for the session.
    pub slot: u32,
    /// Whatever else the path needs.
    pub extra: Vec<u8>,
}

/// One control message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Message {
    /// 1, responder: `request` failed, or the opening message if it is 0. The text is escaped as it is read.
    Refused { request: u64, error: Error },
    /// 2, responder: the connection was closed before it had introduced itself, and may try again.
    Crowded,
    /// 3, initiator: opens a session. A name is a byte for its length, and then its text.
    Hello { from: Identity, name: String, hello: Hello },
    /// 4, responder: the session is open, and `nonce` attaches data streams to it.
    Welcome { nonce: Token, name: String, welcome: Welcome },
    /// 5, initiator: makes this connection a data stream of the session with that nonce.
    Attach { nonce: Token },
    /// 6, responder: the last control message on a data stream.
    Attached,
    /// 7, initiator: asks for a hold on a region.
    Import { request: u64, region: u32, secret: Token },
    /// 8, responder: carries some of the file descriptors of the next `Imported`.
    Descriptors,
    /// 9, responder: grants the hold, and says how many descriptors were sent for it. The rest of the message is the
    /// region's rkeys: one for each memory domain of the session's path.
    Imported { request: u64, region: u32, descriptors: u32, rkeys: Vec<u64> },
    /// 10, initiator: gives up one hold.
    Release { region: u32 },
    /// 11, responder: the region's key is no longer good.
    Revoke { region: u32 },
    /// 12, initiator: answers `Revoke`.
    RevokeAcknowledged { region: u32 },
    /// 13, either side: gives TCP something to acknowledge.
    Heartbeat,
    /// 16, either side: asks for `Alive`, and an initiator for `Deferred` too.
    Probe { number: u64 },
    /// 17, either side: the control thread has seen that probe.
    Alive { number: u64 },
    /// 18, initiator: its first channel with posts that were never rung, and how many those are; or a count of 0.
    Deferred { number: u64, channel: u32, count: u32 },
    /// 19, responder: it serves the session no more.
    Evicted,
}

impl Message {
    /// [`Message::Heartbeat`], encoded already, so that sending one allocates nothing.
    pub const HEARTBEAT: [u8; HEADER_LEN + 1] = [1, 0, 0, 0, 13];

    /// The message, after its length.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = alloc::vec![0; HEADER_LEN];
        let mut put = |kind: u8, fields: &[&[u8]]| {
            out.push(kind);
            fields.iter().for_each(|field| out.extend(*field));
        };
        match self {
            Self::Refused { request, error } => {
                let (status, text) = (error.status() as u32, error.to_string());
                put(1, &[&request.to_le_bytes(), &status.to_le_bytes(), &text.as_bytes()[..text.len().min(MAX_TEXT)]]);
            }
            Self::Crowded => put(2, &[]),
            Self::Hello { from, name, hello } => {
                let mut identity = Vec::new();
                put_identity(&mut identity, *from);
                let (name, channels) = (name.as_bytes(), hello.channels.to_le_bytes());
                put(3, &[&identity, &[name.len() as u8], name, &[hello.path as u8], &channels, &hello.extra]);
            }
            Self::Welcome { nonce, name, welcome } => {
                put(4, &[&nonce.0, &[name.len() as u8], name.as_bytes(), &welcome.slot.to_le_bytes(), &welcome.extra]);
            }
            Self::Attach { nonce } => put(5, &[&nonce.0]),
            Self::Attached => put(6, &[]),
            Self::Import { request, region, secret } => {
                put(7, &[&request.to_le_bytes(), &region.to_le_bytes(), &secret.0]);
            }
            Self::Descriptors => put(8, &[]),
            Self::Imported { request, region, descriptors, rkeys } => {
                let rkeys: Vec<_> = rkeys.iter().flat_map(|rkey| rkey.to_le_bytes()).collect();
                put(9, &[&request.to_le_bytes(), &region.to_le_bytes(), &descriptors.to_le_bytes(), &rkeys]);
            }
            Self::Release { region } => put(10, &[&region.to_le_bytes()]),
            Self::Revoke { region } => put(11, &[&region.to_le_bytes()]),
            Self::RevokeAcknowledged { region } => put(12, &[&region.to_le_bytes()]),
            Self::Heartbeat => return Self::HEARTBEAT.into(),
            Self::Probe { number } => put(16, &[&number.to_le_bytes()]),
            Self::Alive { number } => put(17, &[&number.to_le_bytes()]),
            Self::Deferred { number, channel, count } => {
                put(18, &[&number.to_le_bytes(), &channel.to_le_bytes(), &count.to_le_bytes()]);
            }
            Self::Evicted => put(19, &[]),
        }
        let len = (out.len() - HEADER_LEN) as u32;
        out[..HEADER_LEN].copy_from_slice(&len.to_le_bytes());
        out
    }

    /// How many bytes follow this header.
    pub fn body_len(header: [u8; HEADER_LEN]) -> Result<usize> {
        match u32::from_le_bytes(header) as usize {
            len @ 1..=MAX_MESSAGE => Ok(len),
            len => Err(Error::new(
                Status::PeerLost,
                format_args!("the peer announced a control message of {len} bytes; they have 1 to {MAX_MESSAGE}"),
            )),
        }
    }

    /// Reads the bytes that follow a header.
    pub fn decode(body: &[u8]) -> Result<Self> {
        Cursor(body).whole(Self::read).ok_or_else(|| {
            let (kind, len) = (body.first().unwrap_or(&0), body.len());
            let message = format_args!("the peer sent a malformed control message (kind {kind}, {len} bytes)");
            Error::new(Status::PeerLost, message)
        })
    }

    fn read(body: &mut Cursor<'_>) -> Option<Self> {
        let extra = |body: &mut Cursor<'_>| (body.0.len() <= MAX_EXTRA).then(|| body.rest().to_vec());
        let name = |body: &mut Cursor<'_>| {
            let len = body.u8()?;
            str::from_utf8(body.0.split_off(..usize::from(len))?).ok().filter(|name| is_name(name)).map(String::from)
        };
        Some(match body.u8()? {
            1 => {
                let (request, code) = (body.u64()?, body.u32().filter(|&code| code != Status::Ok as u32)?);
                Self::Refused { request, error: Error::new(Status::from_code(code), Escaped::new(body.rest())) }
            }
            2 => Self::Crowded,
            3 => Self::Hello {
                from: body.identity()?,
                name: name(body)?,
                hello: Hello { path: Path::from_code(body.u8()?.into())?, channels: body.u32()?, extra: extra(body)? },
            },
            4 => Self::Welcome {
                nonce: Token(body.array()?),
                name: name(body)?,
                welcome: Welcome { slot: body.u32()?, extra: extra(body)? },
            },
            5 => Self::Attach { nonce: Token(body.array()?) },
            6 => Self::Attached,
            7 => Self::Import { request: body.u64()?, region: body.u32()?, secret: Token(body.array()?) },
            8 => Self::Descriptors,
            9 => Self::Imported {
                request: body.u64()?,
                region: body.u32()?,
                descriptors: body.u32()?,
                rkeys: (0..body.0.len() / 8).map(|_| body.u64()).collect::<Option<_>>()?,
            },
            10 => Self::Release { region: body.u32()? },
            11 => Self::Revoke { region: body.u32()? },
            12 => Self::RevokeAcknowledged { region: body.u32()? },
            13 => Self::Heartbeat,
            16 => Self::Probe { number: body.u64()? },
            17 => Self::Alive { number: body.u64()? },
            18 => Self::Deferred { number: body.u64()?, channel: body.u32()?, count: body.u32()? },
            19 => Self::Evicted,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests;

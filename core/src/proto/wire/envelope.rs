//! The wrapping of bytes that users carry between ranks.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | magic |
//! | 2 | version |
//! | 4 | length of the whole |
//! | any | body |
//! | 4 | CRC-32 of all before it |
//!
//! Every version keeps this layout, so that corrupt bytes can be told apart from those of another release.

use alloc::vec::Vec;
use core::fmt::Display;

use super::cursor::Cursor;
use crate::{Error, Result, Status};

const HEADER: usize = 10;
const CHECKSUM: usize = 4;

pub(crate) struct Envelope {
    /// What the bytes are called in messages.
    pub noun: &'static str,
    pub magic: [u8; 4],
    pub version: u16,
    /// The status of truncated or corrupt bytes.
    pub status: Status,
    pub max_len: usize,
}

impl Envelope {
    pub(crate) fn seal(&self, write_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut out = [&self.magic[..], &self.version.to_le_bytes(), &[0; 4]].concat();
        write_body(&mut out);
        let len = (out.len() + CHECKSUM) as u32;
        out[HEADER - 4..HEADER].copy_from_slice(&len.to_le_bytes());
        out.extend(crc32fast::hash(&out).to_le_bytes());
        out
    }

    /// Whether the bytes agree with the magic, as far as they go.
    pub(crate) fn begins(&self, bytes: &[u8]) -> bool {
        bytes.iter().zip(self.magic).all(|(&byte, magic)| byte == magic)
    }

    /// Checks the wrapping and gives the body. Zeros may follow, as they do in an all-gather's fixed-size slot.
    pub(crate) fn open<'a>(&self, bytes: &'a [u8]) -> Result<Cursor<'a>> {
        if !self.begins(bytes) {
            return Err(self.corrupt(format_args!("it does not start as a peal {} does", self.noun)));
        }
        let mut header = Cursor(bytes);
        let (Some(_), Some(version), Some(len)) = (header.take(4), header.u16(), header.u32()) else {
            return Err(self.truncated(format_args!("it has only {} bytes", bytes.len())));
        };
        let len = len as usize;
        let (least, most) = (HEADER + CHECKSUM, self.max_len);
        if !(least..=most).contains(&len) {
            return Err(self.corrupt(format_args!("it claims a length of {len} bytes, not from {least} to {most}")));
        }
        let Some((whole, padding)) = bytes.split_at_checked(len) else {
            return Err(self.truncated(format_args!("it has {} of its {len} bytes", bytes.len())));
        };
        let (covered, checksum) = whole.split_at(len - CHECKSUM);
        if crc32fast::hash(covered).to_le_bytes() != checksum {
            return Err(self.corrupt("its checksum is wrong"));
        }
        if padding.iter().any(|&byte| byte != 0) {
            return Err(self.corrupt("other bytes follow it"));
        }
        if version != self.version {
            let (noun, ours) = (self.noun, self.version);
            let message = format_args!("the {noun} is of another version of peal: format {version}, not {ours}");
            return Err(Error::new(Status::VersionMismatch, message));
        }
        Ok(Cursor(&covered[HEADER..]))
    }

    pub(crate) fn corrupt(&self, why: impl Display) -> Error {
        Error::new(self.status, format_args!("the {} is corrupt: {why}", self.noun))
    }

    fn truncated(&self, why: impl Display) -> Error {
        Error::new(self.status, format_args!("the {} is truncated: {why}", self.noun))
    }
}

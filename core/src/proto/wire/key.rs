//! The bytes that give a peer access to a region.
//!
//! The body of its envelope is the fields of [`Key`] in order, little-endian.

use alloc::vec::Vec;
use core::fmt;

use super::cursor::{Cursor, put_identity};
use super::envelope::Envelope;
use super::share::{self, Share};
use crate::{Identity, Result, Status};

const ENVELOPE: Envelope =
    Envelope { noun: "key", magic: *b"PLKY", version: 2, status: Status::BadKey, max_len: Key::MAX_LEN };

bitflags::bitflags! {
    /// What a key says of its region's owner.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct KeyFlags: u32 {
        /// The owner has a GPU, whose threads make all atomics on the region.
        const OWNER_HAS_GPU = 1;
        /// The owner's NIC could not register the region.
        const NO_MR = 2;
    }
}

/// Names a region, and says how to reach it.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// The context that registered it.
    pub owner: Identity,
    /// Its number in that context.
    pub region: u32,
    /// Random, and drawn anew for each region. It proves to the owner that it made this key, for this region.
    pub secret: u128,
    /// Its length in bytes.
    pub length: u64,
    /// Where it starts in the owner's address space.
    pub address: u64,
    /// What an importer must know before it asks the owner.
    pub flags: KeyFlags,
    /// How to map it.
    pub share: Share,
}

impl Key {
    /// The most bytes that a key takes. Only VMM memory with many handles takes more than about a thousand.
    pub const MAX_LEN: usize = 94 + share::MAX_LEN;

    /// The key as bytes.
    pub fn encode(&self) -> Vec<u8> {
        ENVELOPE.seal(|out| {
            put_identity(out, self.owner);
            out.extend(self.region.to_le_bytes());
            out.extend(self.secret.to_le_bytes());
            out.extend(self.length.to_le_bytes());
            out.extend(self.address.to_le_bytes());
            out.extend(self.flags.bits().to_le_bytes());
            self.share.write(out);
        })
    }

    /// Reads and checks a key. Zeros may follow it.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let key =
            ENVELOPE.open(bytes)?.whole(Self::read).ok_or_else(|| ENVELOPE.corrupt("its fields are malformed"))?;
        key.check()?;
        Ok(key)
    }

    /// Fails unless the fields agree with each other, and the region lies inside the allocations that it names.
    pub fn check(&self) -> Result<()> {
        let end = self.address.checked_add(self.length).filter(|_| self.length > 0);
        let end = end.ok_or_else(|| ENVELOPE.corrupt("the region is empty, or passes the end of the address space"))?;
        self.share.check(self.address, end).map_err(|why| ENVELOPE.corrupt(why))
    }

    fn read(bytes: &mut Cursor<'_>) -> Option<Self> {
        Some(Self {
            owner: bytes.identity()?,
            region: bytes.u32()?,
            secret: bytes.u128()?,
            length: bytes.u64()?,
            address: bytes.u64()?,
            flags: KeyFlags::from_bits_retain(bytes.u32()?),
            share: Share::read(bytes)?,
        })
    }
}

/// Leaves out what gives access, so that a key can be logged.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key")
            .field("owner", &self.owner)
            .field("region", &self.region)
            .field("length", &self.length)
            .field("kind", &self.share.kind)
            .field("method", &self.share.handles.method())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;

//! Checked little-endian reads.

use alloc::vec::Vec;

use crate::Identity;

/// The bytes still to be read. Each read gives `None` if too few are left.
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub(crate) fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub(crate) fn rest(&mut self) -> &'a [u8] {
        core::mem::take(&mut self.0)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn u128(&mut self) -> Option<u128> {
        self.array().map(u128::from_le_bytes)
    }

    pub(crate) fn identity(&mut self) -> Option<Identity> {
        Some(Identity { host: self.u128()?, process: self.u128()?, context: self.u64()? })
    }

    /// Reads one value that must use up every byte.
    pub(crate) fn whole<T>(mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        read(&mut self).filter(|_| self.0.is_empty())
    }
}

/// Appends what [`Cursor::identity`] reads.
pub(crate) fn put_identity(out: &mut Vec<u8>, identity: Identity) {
    out.extend(identity.host.to_le_bytes());
    out.extend(identity.process.to_le_bytes());
    out.extend(identity.context.to_le_bytes());
}

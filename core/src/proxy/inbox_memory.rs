//! The pinned memory of a GPU's inbox: its control words, its entries, and each shard's ring of payloads.

use std::sync::Arc;

use peal_device::internals::inbox::{Inbox, InboxControl, InboxEntry};

use crate::memory::MemoryBlock;
use crate::proto::layout::LayoutBuilder;
use crate::sys::cuda::{Attribute, Gpu};
use crate::{Config, Result};

/// How many entries each of the inbox's three rings holds.
pub(super) const ENTRIES: u32 = 8192;

pub(crate) struct InboxMemory {
    /// Holds what the addresses below point to.
    _block: MemoryBlock,
    pub(super) control: u64,
    pub(super) entries: u64,
    pub(super) payloads: u64,
    /// The length of one shard's ring.
    pub(super) payload_bytes: u64,
    pub(super) has_host_atomics: bool,
}

impl InboxMemory {
    pub fn new(gpu: &Arc<Gpu>, config: &Config) -> Result<Self> {
        let (mut builder, payload_bytes) = (LayoutBuilder::EMPTY, config.inbox);
        let (control, entries) =
            (builder.array::<InboxControl>(1), builder.array::<InboxEntry>(3 * u64::from(ENTRIES)));
        let payloads = builder.array::<u8>(payload_bytes * u64::from(config.proxy_threads));
        let block = MemoryBlock::pinned(gpu, builder.len)?;
        let base = block.addr();
        let (control, entries, payloads) = (control.at(base, 0_u32), entries.at(base, 0_u32), payloads.at(base, 0_u32));
        let has_host_atomics = gpu.supports(Attribute::HostNativeAtomics).unwrap_or(false);
        Ok(Self { _block: block, control, entries, payloads, payload_bytes, has_host_atomics })
    }

    /// The device-side view of this inbox.
    ///
    /// # Safety
    /// `self` outlives every use of the result.
    pub unsafe fn inbox(&self) -> Inbox {
        // SAFETY: the rings were laid out for this capacity, and the caller keeps them.
        unsafe { Inbox::new(self.control as _, self.entries as _, ENTRIES) }
    }

    pub(crate) fn control(&self) -> &InboxControl {
        // SAFETY: in the block, which starts as zeros.
        unsafe { &*(self.control as *const InboxControl) }
    }
}

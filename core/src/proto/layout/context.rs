//! What all the posting threads of a context share: the device context, staging, and descriptors.

use core::mem::offset_of;

use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags};
use peal_device::internals::failure_log::{FAILURE_RECORDS, FailureLog, FailureRecord};
use peal_device::internals::inbox::Inbox;
use peal_device::internals::staging::{CHUNK_BYTES, CHUNKS_PER_WORD, FreeWord, StagingPool};
use peal_device::internals::sys::{IdleHook, Word32, Word64, join, split};
use peal_device::internals::wait::{Abort, DeviceContext};
use peal_device::{LocalHandle, RemoteHandle};

use super::blocks::{Blocks, HostLayout, LocalLayout, PeerHostLayout, PeerLocalLayout, QueueSizes};
use super::store::{Store, write_all};

/// One use of one descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id {
    /// The descriptor's index in its table.
    pub index: u32,
    /// Counts its uses, from 1.
    pub generation: u32,
}

/// The most that one of `peers` may hold of a pool. If they all stall, a share is left for one more.
pub fn peer_share(pool: usize, peers: usize) -> usize {
    (pool / (peers + 1).max(4)).max(1)
}

/// The context's blocks for one kind of posting thread.
pub struct ContextMemory {
    pub(super) sizes: QueueSizes,
    pub(super) encoder: HandleEncoder,
    at: Blocks,
    local: LocalLayout,
    host: HostLayout,
    pub(super) peer_local: PeerLocalLayout,
    pub(super) peer_host: PeerHostLayout,
}

impl ContextMemory {
    /// A layout for a GPU's threads or the host's. `context` tells a process's contexts apart. It needs
    /// [`ContextMemory::start`] before any handle is used.
    ///
    /// # Safety
    /// The blocks are zeroed, start on 128 bytes, have the lengths of [`QueueSizes::context_bytes`], and outlast this
    /// value and its handles. Each [`Store`] that it is given writes the local blocks' kind of memory.
    pub unsafe fn new(sizes: QueueSizes, at: Blocks, on_gpu: bool, context: u16) -> Self {
        Self {
            sizes,
            encoder: HandleEncoder { on_gpu, channels: sizes.channels, context },
            at,
            local: LocalLayout::new(&sizes),
            host: HostLayout::new(&sizes),
            peer_local: PeerLocalLayout::new(&sizes),
            peer_host: PeerHostLayout::new(&sizes),
        }
    }

    /// Its capacities.
    pub fn sizes(&self) -> &QueueSizes {
        &self.sizes
    }

    /// Writes the device context. `idle` is what a host thread calls while it waits, with its argument.
    ///
    /// # Safety
    /// No handle is in use yet. The inbox's memory and the hook's argument outlast every handle.
    pub unsafe fn start<S: Store>(
        &self,
        store: &S,
        timeout_ns: u64,
        inbox: Option<Inbox>,
        idle: Option<(IdleHook, *const ())>,
    ) -> Result<(), S::Error> {
        let (Blocks { local, host }, words) = (self.at, self.sizes.staging_words);
        let free_words = self.local.free_words.ptr(local, 0_u32);
        let context = DeviceContext {
            timeout_ns,
            heartbeat: if self.encoder.on_gpu { self.heartbeat() } else { core::ptr::null() },
            inbox: if inbox.is_some() { self.inbox() } else { core::ptr::null() },
            abort: Abort::new(self.abort_switch()),
            idle_hook: idle.map(|(hook, _)| hook),
            idle_argument: idle.map_or(core::ptr::null(), |(_, argument)| argument),
            staging: StagingPool {
                chunks: self.host.chunks.at(host, 0_u32),
                free_words,
                returned: self.returned_chunks().as_ptr(),
                words,
                cap: Word32::new(self.staging_share(0)),
                next_ticket: Word32::new(0),
            },
            failures: FailureLog::new(self.failure_records().as_ptr()),
        };
        let all_free = (0..words).map(|_| FreeWord { free: Word64::new(u64::MAX), ..FreeWord::default() });
        // SAFETY: these are arrays of the local block, which no posting thread reads yet.
        unsafe {
            write_all::<_, _, 64>(store, free_words, all_free)?;
            store.write(self.inbox(), inbox.as_slice())?;
            store.write(self.device_context(), &[context])
        }
    }

    /// Where posting threads find what they share.
    pub fn device_context(&self) -> *const DeviceContext {
        self.local.context.ptr(self.at.local, 0_u32)
    }

    /// Where posting threads find their inbox.
    pub fn inbox(&self) -> *const Inbox {
        self.local.inbox.ptr(self.at.local, 0_u32)
    }

    /// The counter by which kernels tell that this process is running. The proxy increments it.
    pub fn heartbeat(&self) -> &Word32 {
        // SAFETY: the word is in the host block, which outlasts `self`.
        unsafe { &*self.host.heartbeat.ptr(self.at.host, 0_u32) }
    }

    /// While this is not 0, every wait ends.
    pub fn abort_switch(&self) -> &Word32 {
        // SAFETY: the word is in the host block, which outlasts `self`.
        unsafe { &*self.host.abort.ptr(self.at.host, 0_u32) }
    }

    /// Where waits that fail leave their records.
    pub fn failure_records(&self) -> &[FailureRecord; FAILURE_RECORDS] {
        // SAFETY: the array is in the host block, which outlasts `self`.
        unsafe { &*self.host.failures.ptr(self.at.host, 0_u32) }
    }

    /// The bitmap in which the proxy gives staging chunks back.
    #[inline]
    pub fn returned_chunks(&self) -> &[Word64] {
        let first = self.host.returned_chunks.ptr(self.at.host, 0_u32);
        // SAFETY: the array has that length, and is in the host block, which outlasts `self`.
        unsafe { core::slice::from_raw_parts(first, self.sizes.staging_words as usize) }
    }

    /// The staging chunk that holds this range, if one does.
    #[inline]
    pub fn chunk_at(&self, address: u64, bytes: u32) -> Option<u32> {
        let offset = address.checked_sub(self.host.chunks.at(self.at.host, 0_u32))?;
        let chunk = u32::try_from(offset / u64::from(CHUNK_BYTES)).ok()?;
        let fits = offset % u64::from(CHUNK_BYTES) + u64::from(bytes) <= u64::from(CHUNK_BYTES);
        (fits && chunk < self.sizes.staging_words * CHUNKS_PER_WORD).then_some(chunk)
    }

    /// The most staging chunks that one of so many peers may hold.
    pub fn staging_share(&self, peers: usize) -> u32 {
        peer_share((self.sizes.staging_words * CHUNKS_PER_WORD) as usize, peers) as u32
    }

    /// Sets the most chunks that a peer may hold. A peer that has more keeps them.
    pub fn set_staging_share<S: Store>(&self, store: &S, chunks: u32) -> Result<(), S::Error> {
        let cap = self.device_context() as u64 + offset_of!(DeviceContext, staging.cap) as u64;
        // SAFETY: that is a word of the local block.
        unsafe { store.store_words(cap, &[chunks]) }
    }

    /// The descriptor of a local region.
    pub fn region(&self, index: u32) -> DescriptorSlot {
        DescriptorSlot(self.local.regions.at(self.at.local, index))
    }

    /// The descriptor of an import.
    pub fn import(&self, index: u32) -> DescriptorSlot {
        DescriptorSlot(self.local.imports.at(self.at.local, index))
    }

    /// The parts of the handle of a descriptor's use.
    pub fn handle_parts(&self, slot: DescriptorSlot, id: Id) -> HandleParts {
        HandleParts { descriptor: slot.0, generation: id.generation, last_channel: (self.sizes.channels - 1) as u8 }
    }

    /// Describes a local region, but for its `owner`, and gives its handle.
    pub fn describe_region<S: Store>(
        &self,
        store: &S,
        id: Id,
        flags: DescriptorFlags,
        descriptor: Descriptor,
    ) -> Result<LocalHandle, S::Error> {
        let (slot, owner) = (self.region(id.index), self.device_context() as u64);
        slot.describe(store, id, flags, Descriptor { owner, ..descriptor })?;
        Ok(self.encoder.local(slot.0, id.generation))
    }
}

/// A handle, but for its kind and its context. The default is no handle.
#[derive(Clone, Copy, Debug, Default)]
pub struct HandleParts {
    descriptor: u64,
    generation: u32,
    last_channel: u8,
}

impl HandleParts {
    /// The host's handles of an import and a local region that are known to be of one context, for use together. Their
    /// kinds and contexts are constants, so an operation that is inlined makes those checks as it is compiled.
    #[inline(always)]
    pub fn host_handles(import: Self, region: Self) -> (RemoteHandle, LocalHandle) {
        let encoder = HandleEncoder { on_gpu: false, channels: u32::from(import.last_channel) + 1, context: 0 };
        (encoder.remote(import.descriptor, import.generation), encoder.local(region.descriptor, region.generation))
    }
}

/// The address of a descriptor in a local block.
#[derive(Clone, Copy)]
pub struct DescriptorSlot(pub(super) u64);

impl DescriptorSlot {
    /// Makes the descriptor live, with the first of its `keys` as its `key`. Only stale handles can be reading it, and they fail their check at every stage of the
    /// write.
    pub(super) fn describe<S: Store>(
        self,
        store: &S,
        id: Id,
        flags: DescriptorFlags,
        descriptor: Descriptor,
    ) -> Result<(), S::Error> {
        let Descriptor {
            address, length, owner, mapped, alias, keys: [key, a, b, c], signal_keys: [d, e, f, g], ..
        } = descriptor;
        let key_and_gen_flags = join(key, gen_flags(id.generation, flags));
        let words = [
            address,
            length,
            owner,
            key_and_gen_flags,
            mapped,
            alias,
            join(key, a),
            join(b, c),
            join(d, e),
            join(f, g),
        ];
        // SAFETY: these are the fields of a descriptor in a local block, in their order.
        unsafe { store.store_words(self.0, words.map(split).as_flattened()) }
    }

    /// Where its generation and flags lie.
    pub fn gen_flags(self) -> *const u32 {
        (self.0 + offset_of!(Descriptor, gen_flags) as u64) as *const u32
    }

    /// Sets its generation and flags. With 0 its handles are stale, for running kernels too.
    pub fn set_gen_flags<S: Store>(self, store: &S, gen_flags: u32) -> Result<(), S::Error> {
        // SAFETY: that is a word of a local block.
        unsafe { store.store_words(self.gen_flags() as u64, &[gen_flags]) }
    }
}

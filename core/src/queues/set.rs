//! One side's queues, descriptors and staging.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use peal_device::RemoteHandle;
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, MAX_RAILS};
use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::{Queue, SignalFlush};
use peal_device::internals::staging::{CHUNK_BYTES, CHUNKS_PER_WORD};
use peal_device::internals::sys::{Order, split};

use crate::memory::MemoryBlock;
use crate::proto::config::PEERS_PER_BLOCK;
use crate::proto::layout::{
    Blocks, ContextMemory, CpuStore, DescriptorSlot, Id, NicQueue, OtherRails, PeerMemory, QueueSizes, Store,
};
use crate::sys::cuda::Gpu;
use crate::sys::page_size;
use crate::sys::shared_copy::copy_shared;
use crate::{Config, Error, Mode, Result, Status};

/// The three tables of descriptors.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DescriptorTable {
    Peers,
    Regions,
    Imports,
}

/// What one kind of posting thread uses.
pub(crate) struct QueueSet {
    /// The GPU whose threads post here.
    gpu: Option<Arc<Gpu>>,
    fabric: Mode,
    pub memory: ContextMemory,
    _blocks: BlockPair,
    /// One for each [`PEERS_PER_BLOCK`] slots, made when the first of them is needed.
    peer_blocks: Box<[OnceLock<PeerBlock>]>,
}

struct BlockPair {
    local: MemoryBlock,
    host: MemoryBlock,
}

impl BlockPair {
    fn new(gpu: Option<&Arc<Gpu>>, fabric: Mode, Blocks { local, host }: Blocks) -> Result<Self> {
        Ok(match gpu {
            Some(gpu) => Self {
                local: MemoryBlock::device(gpu, local, page_size(), fabric)?,
                host: MemoryBlock::pinned(gpu, host)?,
            },
            None => Self { local: MemoryBlock::host(local)?, host: MemoryBlock::host(host)? },
        })
    }

    #[inline]
    fn addresses(&self) -> Blocks {
        Blocks { local: self.local.addr(), host: self.host.addr() }
    }
}

struct PeerBlock {
    blocks: BlockPair,
    /// For each peer, whether its queues have been told that signals need a system-scope fence.
    needs_sys_fence: [AtomicBool; PEERS_PER_BLOCK as usize],
}

impl Store for QueueSet {
    type Error = Error;

    unsafe fn write<T>(&self, to: *const T, values: &[T]) -> Result<()> {
        // SAFETY: `to` has room for the values, in this side's kind of memory.
        unsafe {
            match &self.gpu {
                Some(gpu) => gpu.copy(to as u64, values.as_ptr() as u64, size_of_val(values) as u64),
                None => Ok(CpuStore.write(to, values)?),
            }
        }
    }

    unsafe fn store_words(&self, address: u64, words: &[u32]) -> Result<()> {
        // SAFETY: the words are aligned, and a copy by the driver writes each whole.
        unsafe {
            match &self.gpu {
                Some(_) => self.write(address as *const u32, words),
                None => Ok(CpuStore.store_words(address, words)?),
            }
        }
    }
}

impl QueueSet {
    /// The side of the threads of `gpu`, or else of the host's. It needs [`ContextMemory::start`].
    pub fn new(config: &Config, gpu: Option<&Arc<Gpu>>, has_staging: bool, context: u16) -> Result<Self> {
        let (Config { channels, queue_depth, regions, imports, fabric, .. }, peers) = (config, config.peers);
        let staging = if has_staging { config.staging } else { 0 };
        let sizes = QueueSizes {
            channels: *channels,
            queue_depth: *queue_depth,
            regions: *regions,
            imports: *imports,
            staging_words: staging.div_ceil(u64::from(CHUNK_BYTES * CHUNKS_PER_WORD)) as u32,
            peers_per_block: peers.min(PEERS_PER_BLOCK),
        };
        let blocks = BlockPair::new(gpu, *fabric, sizes.context_bytes())
            .map_err(|error| error.during("making room for PEAL_REGIONS, PEAL_IMPORTS and PEAL_STAGING"))?;
        let side = Self {
            gpu: gpu.cloned(),
            fabric: *fabric,
            // SAFETY: new blocks are zeroed and start on a page, and this side keeps them and is their store.
            memory: unsafe { ContextMemory::new(sizes, blocks.addresses(), gpu.is_some(), context) },
            _blocks: blocks,
            peer_blocks: (0..peers.div_ceil(PEERS_PER_BLOCK)).map(|_| OnceLock::new()).collect(),
        };
        side.make_room_for(0).map(|()| side)
    }

    /// Allocates the block that holds a peer's slot, unless it is there. It does not wait for running kernels.
    pub fn make_room_for(&self, peer: u32) -> Result<()> {
        let block = &self.peer_blocks[(peer / PEERS_PER_BLOCK) as usize];
        if block.get().is_none() {
            let blocks = BlockPair::new(self.gpu.as_ref(), self.fabric, self.memory.sizes().peer_bytes())
                .map_err(|error| error.during("making peers' queues, sized by PEAL_CHANNELS and PEAL_QUEUE_DEPTH"))?;
            _ = block.set(PeerBlock { blocks, needs_sys_fence: Default::default() });
        }
        Ok(())
    }

    #[inline]
    fn block_of(&self, peer: u32) -> &PeerBlock {
        self.peer_blocks[(peer / PEERS_PER_BLOCK) as usize]
            .get()
            .expect("a slot is handed out only once it has a block")
    }

    /// The memory of a peer's slot.
    #[inline]
    pub fn peer(&self, peer: u32) -> PeerMemory<'_> {
        // SAFETY: the blocks were made with these lengths, zeroed, and last as long as this side.
        unsafe { PeerMemory::new(&self.memory, self.block_of(peer).blocks.addresses(), peer % PEERS_PER_BLOCK) }
    }

    /// Whether its posting threads are a GPU's.
    pub fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The numbers of a peer's channels.
    pub fn channels(&self) -> std::ops::Range<u32> {
        0..self.memory.sizes().channels
    }

    /// Makes every wait end, or lets them run again. It makes no call to the driver.
    pub fn set_aborted(&self, aborted: bool) {
        self.memory.abort_switch().store(aborted.into(), Order::SysRelease);
        if !self.is_on_gpu() {
            // SAFETY: the device context of the host's side is in host memory.
            unsafe { &*self.memory.device_context() }.abort.found_off.store(0, Order::Release);
        }
    }

    /// [`PeerMemory::open_for_proxy`].
    ///
    /// # Safety
    /// As for [`PeerMemory::open_for_proxy`].
    pub unsafe fn open_for_proxy(
        &self,
        peer: u32,
        start: u32,
        peer_inbox: *const Inbox,
        results_keys: [u32; MAX_RAILS],
        other_rails: OtherRails,
    ) -> Result<()> {
        self.needs_sys_fence(peer).store(false, Ordering::Relaxed);
        // SAFETY: no thread uses the slot, its staging has been returned, and the inbox outlasts the new peer's
        // threads.
        unsafe { self.peer(peer).open_for_proxy(self, start, peer_inbox, results_keys, other_rails) }
    }

    /// [`PeerMemory::open_for_nic`].
    ///
    /// # Safety
    /// As for [`PeerMemory::open_for_nic`].
    pub unsafe fn open_for_nic(
        &self,
        peer: u32,
        start: u32,
        queues: impl Iterator<Item = NicQueue>,
        other_rails: OtherRails,
    ) -> Result<()> {
        self.needs_sys_fence(peer).store(false, Ordering::Relaxed);
        // SAFETY: no thread uses the slot, and each channel has an SQ that is set for `start` and outlasts its threads.
        unsafe { self.peer(peer).open_for_nic(self, start, queues, other_rails) }
    }

    fn descriptor(&self, table: DescriptorTable, id: Id) -> DescriptorSlot {
        match table {
            DescriptorTable::Peers => self.peer(id.index).descriptor(),
            DescriptorTable::Regions => self.memory.region(id.index),
            DescriptorTable::Imports => self.memory.import(id.index),
        }
    }

    /// Makes the descriptor's handles stale, for running kernels too.
    pub fn retire(&self, table: DescriptorTable, id: Id) -> Result<()> {
        self.descriptor(table, id).set_gen_flags(self, 0)
    }

    /// Adds a flag to a descriptor that is live. Nothing else may change the descriptor meanwhile.
    pub fn add_flag(&self, table: DescriptorTable, id: Id, flag: DescriptorFlags) -> Result<()> {
        let slot = self.descriptor(table, id);
        // SAFETY: that is a word of a local block.
        match unsafe { self.copy_of(slot.gen_flags(), 1, true) }?[0] {
            0 => Ok(()),
            gen_flags => slot.set_gen_flags(self, gen_flags | flag.bits()),
        }
    }

    /// Describes an import from `peer`, but for its `owner`. If it `may_hold_data`, and is mapped outside this GPU or has
    /// its signals go through a NIC, all of the peer's signals take a system-scope fence from now on.
    pub fn describe_import(
        &self,
        id: Id,
        peer: u32,
        flags: DescriptorFlags,
        descriptor: Descriptor,
        may_hold_data: bool,
    ) -> Result<RemoteHandle> {
        let has_nic_signals = !flags.intersects(DescriptorFlags::MAPPED_ATOMICS | DescriptorFlags::STAGED);
        if may_hold_data && descriptor.mapped != 0 && (has_nic_signals || !flags.contains(DescriptorFlags::SAME_GPU)) {
            self.require_sys_fence(peer)?;
        }
        self.peer(peer).describe_import(self, id, flags, descriptor)
    }

    /// Makes a GPU's signals to the peer take a system-scope fence from now on.
    pub fn require_sys_fence(&self, peer: u32) -> Result<()> {
        if self.is_on_gpu() && !self.needs_sys_fence(peer).load(Ordering::Acquire) {
            self.channels()
                .try_for_each(|channel| self.set_field(peer, channel, Queue::NEEDS_SYS_FENCE_OFFSET, &[1]))?;
            self.needs_sys_fence(peer).store(true, Ordering::Release);
        }
        Ok(())
    }

    fn needs_sys_fence(&self, peer: u32) -> &AtomicBool {
        &self.block_of(peer).needs_sys_fence[(peer % PEERS_PER_BLOCK) as usize]
    }

    /// Sets the field of a queue at one of the offsets that [`Queue`] publishes for the host.
    fn set_field(&self, peer: u32, channel: u32, offset: usize, words: &[u32]) -> Result<()> {
        // SAFETY: those fields are aligned words of the queue, which is in a local block.
        unsafe { self.store_words(self.peer(peer).queue(channel) as u64 + offset as u64, words) }
    }

    /// Tells the queues that a NIC consumes for a peer which signals need a flush before them.
    pub fn set_signal_flush(&self, peer: u32, flush: SignalFlush) -> Result<()> {
        self.channels()
            .try_for_each(|channel| self.set_field(peer, channel, Queue::SIGNAL_FLUSH_OFFSET, &[flush as u32]))
    }

    /// Makes each queue of the slot `fallback` the twin of that channel's queue in the slot `peer`.
    pub fn link_twins(&self, peer: u32, fallback: u32) -> Result<()> {
        self.channels().try_for_each(|channel| {
            let [by_nic, by_messages] = [peer, fallback].map(|slot| self.peer(slot).queue(channel) as u64);
            self.set_field(peer, channel, Queue::TWIN_OFFSET, &split(by_messages))?;
            self.set_field(fallback, channel, Queue::TWIN_OFFSET, &split(by_nic | Queue::IS_FALLBACK))
        })
    }

    /// Fails a channel, so that posts there fail at once, unless it has failed before.
    pub fn fail_channel(&self, peer: u32, channel: u32, cause: Status) -> Result<()> {
        if self.failures(peer)?[channel as usize].is_none() { self.mark_failed(peer, channel, cause) } else { Ok(()) }
    }

    fn mark_failed(&self, peer: u32, channel: u32, cause: Status) -> Result<()> {
        if self.is_on_gpu() {
            return self.set_field(peer, channel, Queue::FAILURE_OFFSET, &[cause as u32]);
        }
        // SAFETY: the queue is open, and in host memory.
        _ = unsafe { &*self.peer(peer).queue(channel) }.fail(cause);
        Ok(())
    }

    /// Fails those of a peer's channels that have not failed yet, so that each keeps its first cause.
    pub fn fail_peer(&self, peer: u32, cause: Status) -> Result<()> {
        let sound = (0..).zip(self.failures(peer)?).filter(|(_, failure)| failure.is_none());
        sound.map(|(channel, _)| self.mark_failed(peer, channel, cause)).fold(Ok(()), Result::and)
    }

    /// The first of a peer's channels that has failed, and why.
    pub fn first_failure(&self, peer: u32) -> Result<Option<(u32, Status)>> {
        Ok((0..).zip(self.failures(peer)?).find_map(|(channel, failure)| Some((channel, failure?))))
    }

    fn failures(&self, peer: u32) -> Result<Vec<Option<Status>>> {
        self.inspect(peer, |queue| Ok(queue.failure()))
    }

    /// A copy of values that others may be changing. They lie in the posting threads' own memory if `is_local`, and
    /// otherwise in host memory.
    ///
    /// # Safety
    /// `from` is `count` values in that memory, and any bytes make a `T`.
    pub(super) unsafe fn copy_of<T>(&self, from: *const T, count: usize, is_local: bool) -> Result<Vec<T>> {
        let (mut copy, bytes) = (Vec::<T>::with_capacity(count), count * size_of::<T>());
        // SAFETY: `from` has `count` readable values, and the copy fills the vector.
        unsafe {
            match self.gpu.as_ref().filter(|_| is_local) {
                Some(gpu) => gpu.copy(copy.as_mut_ptr() as u64, from as u64, bytes as u64)?,
                None => copy_shared(copy.as_mut_ptr().cast(), from.cast(), bytes),
            }
            copy.set_len(count);
        }
        Ok(copy)
    }

    /// Gives `read` each of a peer's open queues. They may be copies, so it must follow none of their pointers.
    pub(super) fn inspect<T>(&self, peer: u32, read: impl Fn(&Queue) -> Result<T>) -> Result<Vec<T>> {
        let (first, count) = (self.peer(peer).queue(0), self.channels().len());
        // SAFETY: the queues are open, and are adjacent in the posting threads' memory.
        unsafe {
            match self.is_on_gpu() {
                true => self.copy_of(first, count, true)?.iter().map(read).collect(),
                false => std::slice::from_raw_parts(first, count).iter().map(read).collect(),
            }
        }
    }
}

//! The memory that posting threads use: queues, descriptors and staging. It is carved out when the context is made,
//! and a connect that finds no free peer slot adds a block of them.

mod ids;
mod layout;
mod queues;
mod snapshot;

use std::mem::offset_of;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use ids::{Id, Ids};
pub(crate) use layout::LayoutBuilder;
use layout::{HostLayout, LocalLayout, PeerHostLayout, PeerLocalLayout};
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags};
use peal_device::internals::inbox::Inbox;
use peal_device::internals::staging::{CHUNK_BYTES, CHUNKS_PER_WORD, FreeWord, StagingPool};
use peal_device::internals::sys::{IdleHook, Order, Word32, Word64};
use peal_device::internals::wait::{Abort, DeviceContext};
use peal_device::{LocalHandle, PeerHandle, RemoteHandle};
pub(crate) use queues::{ConsumerEnd, NicEnd, QueueOptions};

use crate::memory::MemoryBlock;
use crate::proto::config::PEERS_PER_BLOCK;
use crate::sys::cuda::Gpu;
use crate::sys::page_size;
use crate::{Config, Mode, Result};

/// The most that one of `peers` may hold of a pool. If they all stall, a share is left for one more.
pub(crate) fn peer_share(pool: usize, peers: usize) -> usize {
    (pool / (peers + 1).max(4)).max(1)
}

/// The three tables of descriptors.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DescriptorTable {
    Peers,
    Regions,
    Imports,
}

/// What one kind of poster uses. Every context has a side for host threads, and one with a GPU a second for kernels.
pub(crate) struct QueueSet {
    /// The GPU whose threads post here.
    gpu: Option<Arc<Gpu>>,
    fabric: Mode,
    near_block: MemoryBlock,
    near: LocalLayout,
    far_block: MemoryBlock,
    far: HostLayout,
    /// One for each [`PEERS_PER_BLOCK`] slots, made when the first of them is needed.
    peer_blocks: Box<[OnceLock<PeerBlock>]>,
    peers_near: PeerLocalLayout,
    peers_far: PeerHostLayout,
    encoder: HandleEncoder,
    depth: u32,
    staging_words: u32,
}

struct PeerBlock {
    near: MemoryBlock,
    far: MemoryBlock,
    /// For each peer, whether its queues know that memory beyond the GPU is mapped.
    needs_sys_fence: [AtomicBool; PEERS_PER_BLOCK as usize],
}

/// A block in the posters' own memory and one in the host's, of these lengths.
fn allocate(gpu: Option<&Arc<Gpu>>, fabric: Mode, near: u64, far: u64) -> Result<(MemoryBlock, MemoryBlock)> {
    Ok(match gpu {
        Some(gpu) => (MemoryBlock::device(gpu, near, page_size(), fabric)?, MemoryBlock::pinned(gpu, far)?),
        None => (MemoryBlock::host(near)?, MemoryBlock::host(far)?),
    })
}

impl QueueSet {
    /// A side for the threads of `gpu`, or else of the host. It needs [`QueueSet::start`] before any handle is made.
    pub fn new(config: &Config, gpu: Option<&Arc<Gpu>>, has_staging: bool, context: u16) -> Result<Self> {
        let staging = if has_staging { config.staging } else { 0 };
        let staging_words = staging.div_ceil(u64::from(CHUNK_BYTES * CHUNKS_PER_WORD)) as u32;
        let (near, far) = (LocalLayout::new(config, staging_words), HostLayout::new(staging_words));
        let (near_block, far_block) = allocate(gpu, config.fabric, near.len, far.len)
            .map_err(|error| error.during("making room for PEAL_REGIONS, PEAL_IMPORTS and PEAL_STAGING"))?;
        let in_block = config.peers.min(PEERS_PER_BLOCK);
        let side = Self {
            gpu: gpu.cloned(),
            fabric: config.fabric,
            near_block,
            near,
            far_block,
            far,
            peer_blocks: (0..config.peers.div_ceil(PEERS_PER_BLOCK)).map(|_| OnceLock::new()).collect(),
            peers_near: PeerLocalLayout::new(config, in_block),
            peers_far: PeerHostLayout::new(config, in_block),
            encoder: HandleEncoder { on_gpu: gpu.is_some(), channels: config.channels, context },
            depth: config.queue_depth,
            staging_words,
        };
        side.make_room_for(0).map(|()| side)
    }

    /// Allocates the block that holds a peer's slot, unless it is there. It does not wait for running kernels.
    pub fn make_room_for(&self, peer: u32) -> Result<()> {
        let block = &self.peer_blocks[(peer / PEERS_PER_BLOCK) as usize];
        if block.get().is_none() {
            let (near, far) = allocate(self.gpu.as_ref(), self.fabric, self.peers_near.len, self.peers_far.len)
                .map_err(|error| error.during("making peers' queues, sized by PEAL_CHANNELS and PEAL_QUEUE_DEPTH"))?;
            _ = block.set(PeerBlock { near, far, needs_sys_fence: Default::default() });
        }
        Ok(())
    }

    /// The block that holds a peer's slot, and the slot's place in it.
    fn block_of(&self, peer: u32) -> (&PeerBlock, u32) {
        let block = self.peer_blocks[(peer / PEERS_PER_BLOCK) as usize].get();
        (block.expect("a slot is handed out only once it has a block"), peer % PEERS_PER_BLOCK)
    }

    /// Writes what all posters share. `idle` is what a host thread calls while it waits, with its argument.
    pub fn start(&self, config: &Config, inbox: Option<Inbox>, idle: Option<(IdleHook, *const ())>) -> Result<()> {
        let (near, far) = (self.near_block.addr(), self.far_block.addr());
        let free_words =
            (0..self.staging_words).map(|_| FreeWord { free: Word64::new(u64::MAX), reclaimed: Word64::new(0) });
        let rank = DeviceContext {
            timeout_ns: crate::nanoseconds(config.timeout),
            heartbeat: if self.is_on_gpu() { self.heartbeat() } else { std::ptr::null() },
            inbox: if inbox.is_some() { self.inbox() } else { std::ptr::null() },
            abort: Abort::new(self.far.abort.ptr(far, 0_u32)),
            idle_hook: idle.map(|(hook, _)| hook),
            idle_argument: idle.map_or(std::ptr::null(), |(_, argument)| argument),
            staging: StagingPool {
                chunks: self.far.chunks.at(far, 0_u32),
                free_words: self.near.free_words.ptr(near, 0_u32),
                returned: self.far.returned_chunks.ptr(far, 0_u32),
                words: self.staging_words,
                cap: Word32::new(self.staging_share(0)),
                reclaiming: Word32::new(0),
            },
        };
        // SAFETY: no handle exists yet, so no poster reads these.
        unsafe {
            self.write(self.near.free_words.ptr(near, 0_u32), &free_words.collect::<Vec<_>>())?;
            self.write(self.inbox(), inbox.as_slice())?;
            self.write(self.near.rank.ptr(near, 0_u32), &[rank])
        }
    }

    /// Whether its posters are a GPU's threads.
    pub fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The count by which kernels tell that this process is running. The proxy raises it.
    pub fn heartbeat(&self) -> &Word32 {
        // SAFETY: the word is in the far block, which is host memory and lives as long as the side.
        unsafe { &*self.far.heartbeat.ptr(self.far_block.addr(), 0_u32) }
    }

    /// Where this side's threads find their inbox.
    pub fn inbox(&self) -> *const Inbox {
        self.near.inbox.ptr(self.near_block.addr(), 0_u32)
    }

    /// # Safety
    /// `to` is that many elements of a near block, which no poster uses during the call.
    unsafe fn write<T>(&self, to: *const T, values: &[T]) -> Result<()> {
        match &self.gpu {
            // SAFETY: the caller's promise.
            Some(gpu) => unsafe { gpu.copy(to as u64, values.as_ptr() as u64, size_of_val(values) as u64) },
            None => {
                // SAFETY: the caller's promise; none of these types has a destructor.
                unsafe { to.cast_mut().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
                Ok(())
            }
        }
    }

    /// Writes words of a near block that posters may be reading.
    fn store(&self, address: u64, words: &[u32]) -> Result<()> {
        if self.is_on_gpu() {
            // SAFETY: callers name whole words of a near block, which a GPU's threads read whole.
            return unsafe { self.write(address as *const u32, words) };
        }
        for (word, &value) in (address..).step_by(4).zip(words) {
            // SAFETY: as above, and the block is in host memory.
            unsafe { AtomicU32::from_ptr(word as *mut u32) }.store(value, Ordering::Release);
        }
        Ok(())
    }

    /// Makes every wait end, or lets them run again. It makes no call to the driver.
    pub fn set_aborted(&self, aborted: bool) {
        // SAFETY: the switch is in host memory, and so is the rank of a side with no GPU.
        unsafe {
            (*self.far.abort.ptr(self.far_block.addr(), 0_u32)).store(aborted.into(), Order::SysRelease);
            if !self.is_on_gpu() {
                (*self.near.rank.ptr(self.near_block.addr(), 0_u32)).abort.found_off.store(0, Order::Release);
            }
        }
    }

    /// The most chunks of staging that one of so many peers may hold.
    pub fn staging_share(&self, peers: usize) -> u32 {
        peer_share((self.staging_words * CHUNKS_PER_WORD) as usize, peers) as u32
    }

    /// Sets the most chunks that a peer may hold. One that has more keeps them.
    pub fn set_staging_share(&self, chunks: u32) -> Result<()> {
        self.store(
            self.near.rank.at(self.near_block.addr(), 0_u32) + offset_of!(DeviceContext, staging.cap) as u64,
            &[chunks],
        )
    }

    fn descriptor(&self, table: DescriptorTable, id: Id) -> u64 {
        match table {
            DescriptorTable::Peers => {
                let (block, nth) = self.block_of(id.index);
                self.peers_near.descriptors.at(block.near.addr(), nth)
            }
            DescriptorTable::Regions => self.near.regions.at(self.near_block.addr(), id.index),
            DescriptorTable::Imports => self.near.imports.at(self.near_block.addr(), id.index),
        }
    }

    /// Brings a descriptor to life. Only stale handles can be reading it, and they refuse it at every step.
    fn describe(&self, table: DescriptorTable, id: Id, flags: DescriptorFlags, descriptor: Descriptor) -> Result<()> {
        let Descriptor { address, length, owner, key, mapped, alias, .. } = descriptor;
        let key_and_gen_flags = peal_device::internals::sys::join(key, gen_flags(id.generation, flags));
        let words = [address, length, owner, key_and_gen_flags, mapped, alias].map(peal_device::internals::sys::split);
        self.store(self.descriptor(table, id), words.as_flattened())
    }

    /// Makes the descriptor's handles stale, for running kernels too.
    pub fn retire(&self, table: DescriptorTable, id: Id) -> Result<()> {
        self.store(self.descriptor(table, id) + offset_of!(Descriptor, gen_flags) as u64, &[0])
    }

    /// Adds a flag to a descriptor that is live. Nothing else may change the descriptor meanwhile.
    pub fn add_flag(&self, table: DescriptorTable, id: Id, flag: DescriptorFlags) -> Result<()> {
        let address = self.descriptor(table, id) + offset_of!(Descriptor, gen_flags) as u64;
        // SAFETY: that is a word of a near block.
        let gen_flags = unsafe { self.copy_of(address as *const u32, 1, true) }?[0];
        if gen_flags == 0 { Ok(()) } else { self.store(address, &[gen_flags | flag.bits()]) }
    }

    /// Describes a local region, all but its `owner`.
    pub fn describe_region(&self, id: Id, flags: DescriptorFlags, descriptor: Descriptor) -> Result<LocalHandle> {
        let owner = self.near.rank.at(self.near_block.addr(), 0_u32);
        self.describe(DescriptorTable::Regions, id, flags, Descriptor { owner, ..descriptor })?;
        Ok(self.encoder.local(self.descriptor(DescriptorTable::Regions, id), id.generation))
    }

    /// Describes an import from `peer`, all but its `owner`.
    pub fn describe_import(
        &self,
        id: Id,
        peer: Id,
        flags: DescriptorFlags,
        descriptor: Descriptor,
    ) -> Result<RemoteHandle> {
        if self.is_on_gpu() && descriptor.mapped != 0 && !flags.contains(DescriptorFlags::SAME_GPU) {
            self.widen_fences(peer.index)?;
        }
        self.describe(
            DescriptorTable::Imports,
            id,
            flags,
            Descriptor { owner: self.queue(peer.index, 0) as u64, ..descriptor },
        )?;
        Ok(self.encoder.remote(self.descriptor(DescriptorTable::Imports, id), id.generation))
    }

    /// Describes a peer whose queues are open.
    pub fn describe_peer(&self, id: Id) -> Result<PeerHandle> {
        self.describe(
            DescriptorTable::Peers,
            id,
            DescriptorFlags::empty(),
            Descriptor { owner: self.queue(id.index, 0) as u64, ..Default::default() },
        )?;
        Ok(self.encoder.peer(self.descriptor(DescriptorTable::Peers, id), id.generation))
    }
}

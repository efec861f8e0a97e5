//! Memory that a context has registered.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use peal_device::LocalHandle;
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags};

use super::Context;
use crate::memory::Registration;
use crate::proto::error::Refusal;
use crate::proto::layout::{HandleParts, Id};
use crate::proto::revocation::LONG_TIMEOUT;
use crate::proto::wire::Token;
use crate::proto::wire::key::{Key, KeyFlags};
use crate::proxy::{Addresses, RegionInfo, region_number};
use crate::queues::PerSide;
use crate::runtime::Runtime;
use crate::runtime::exports::{self, Findable, Memory, Offer, proof_of};
use crate::runtime::transfer::Used;
use crate::runtime::withdrawal::{withdraw, withdraw_later};
use crate::sys::gdrcopy::{self, GpuRange, ShortCopy};
use crate::sys::profiler;
use crate::sys::shared_copy::copy_shared;
use crate::sys::sync::Mutex;
use crate::{Backing, Error, MemoryKind, Result, Status};

/// GDRCopy beats the driver up to about these sizes; its reads cross PCIe a line at a time.
const SHORT_WRITE_BYTES: u64 = 8192;
const SHORT_READ_BYTES: u64 = 256;

/// Memory that this rank's operations read and write, and that peers can import.
///
/// Dropping it [destroys](Region::destroy) it, but does not wait for peers to release their mappings.
#[repr(C)]
pub struct Region {
    secret: u128,
    id: Id,
    pub(super) handles: PerSide<LocalHandle>,
    pub(super) start: Addresses,
    address: u64,
    len: u64,
    /// `None` once it is deregistered.
    memory: Option<Arc<Memory>>,
    kind: MemoryKind,
    // What the fast path of a put reads lies together from here on, so that it takes few cache lines.
    /// See [`Region::is_ready_for`].
    is_ready: AtomicBool,
    /// Those of the host's handle.
    pub(super) parts: HandleParts,
    pub(super) context: Context,
}

fn select_short_copy(runtime: &Runtime, registration: &Registration) -> Result<Option<ShortCopy>> {
    let (Some(gpu), Some(address), None) = (&runtime.gpu, registration.gpu_addr(), registration.cpu_addr()) else {
        return Ok(None);
    };
    let kind = match registration.kind() {
        MemoryKind::Pool => gdrcopy::PinKind::StreamOrdered,
        MemoryKind::Managed => gdrcopy::PinKind::Managed,
        _ => gdrcopy::PinKind::Device,
    };
    let range = GpuRange { address, len: registration.len() as usize, allocation: registration.allocation() };
    // GDRCopy exports a dma-buf under the current context.
    let (quiet, _entered) =
        (runtime.config.quiet_registration, runtime.gdr.runtime().is_ok().then(|| gpu.enter()).transpose()?);
    // SAFETY: the range is registered GPU memory, and `Memory` releases the pin first.
    unsafe { ShortCopy::select(&runtime.gdr, kind, Some(gpu.driver_version()), &range, quiet) }.map(Some)
}

impl Region {
    /// `owner` keeps the memory allocated, if peal is to.
    pub(super) fn new(
        context: &Context,
        registration: Registration,
        owner: &mut Option<Box<dyn Send>>,
    ) -> Result<Self> {
        let (runtime, secret) = (context.runtime(), u128::from_le_bytes(Token::random()?.0));
        let start = Addresses { cpu: registration.cpu_addr().unwrap_or(0), gpu: registration.gpu_addr().unwrap_or(0) };
        let (address, len, kind) = (registration.addr(), registration.len(), registration.kind());
        let is_read_only = registration.is_read_only();
        // SAFETY: `Memory` drops the MRs first.
        let mrs = match unsafe { runtime.transports.register(&registration) } {
            Ok(mrs) => Ok(mrs),
            Err(Refusal::Skip(why)) => Err(why).inspect_err(|why| log::warn!("{why}")),
            Err(Refusal::Fatal(error)) => return Err(error),
        };
        // After the NIC, which has the better claim to the GPU's BAR.
        let short_copy = select_short_copy(runtime, &registration)?;
        let (may_be_posted, has_ended, owner) = (false.into(), Arc::default(), owner.take().map(Mutex::new));
        let memory = Arc::new(Memory { mrs, short_copy, registration, may_be_posted, has_ended, owner });
        let id = runtime.exports.insert(memory.clone())?;
        let (lkeys, gdaki_lkeys) =
            (memory.mrs().iter().map(|mr| mr.lkey()).collect(), runtime.transports.gdaki_lkeys(memory.mrs()));
        let (alias, first_rkey) = (gdaki_lkeys.map(|lkeys| lkeys[0]), memory.mrs().first().map(|mr| mr.rkey()));
        // SAFETY: the export table keeps the id and the memory until the proxy has removed the region.
        unsafe {
            runtime.proxy.regions.insert(id, RegionInfo { start, length: len, is_read_only, lkeys, first_rkey, alias })
        };

        let mut flags = DescriptorFlags::empty();
        flags.set(DescriptorFlags::CONSUMER_READS, start.cpu != 0);
        flags.set(DescriptorFlags::NIC_REFUSED, memory.mrs.is_err());
        flags.set(DescriptorFlags::READ_ONLY, is_read_only);
        let (handles, memory) = (PerSide { host: LocalHandle::default(), gpu: None }, Some(memory));
        let (is_ready, context) = (AtomicBool::new(false), context.clone());
        let host = &runtime.sides.host.memory;
        let parts = host.handle_parts(host.region(id.index), id);
        let mut region = Self { secret, id, handles, start, address, len, memory, kind, is_ready, parts, context };
        region.handles = runtime.sides.try_map(|side| {
            let (address, keys) = (start.for_threads(side.is_on_gpu()), gdaki_lkeys.unwrap_or([region_number(id); _]));
            side.memory.describe_region(
                &**side,
                id,
                flags,
                Descriptor { address, length: len, keys, ..Default::default() },
            )
        })?;
        region.set_findable(0);
        Ok(region)
    }

    /// Lets [`Context::find_region`] find it. `c_object` is the address of the object that C has for it, or 0.
    pub(super) fn set_findable(&self, c_object: usize) {
        let findable = Findable { len: self.len, handle: *self.handles.for_kernels(), c_object };
        self.context.runtime().exports.set_findable(self.address, self.id, Some(findable));
    }

    /// Keeps look-ups and prepared lists from it, and gives what its transfers use.
    fn begin_ending(&self, memory: &Memory) -> Used<'static> {
        self.context.runtime().exports.set_findable(self.address, self.id, None);
        self.context.end(|| memory.has_ended.store(true, Ordering::Relaxed));
        Used::Region(self.handles.host)
    }

    /// The handle by which the context's kernels name this region.
    pub fn handle(&self) -> LocalHandle {
        if let Some(memory) = &self.memory {
            memory.note_use();
        }
        *self.handles.for_kernels()
    }

    /// Its first byte, which may be in a GPU's memory.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// Its length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// What kind of memory it is.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// What it is made of and why, if peal allocated it.
    pub fn backing(&self) -> Option<&Backing> {
        Some(self.memory.as_ref()?.registration.block()?.backing())
    }

    /// Why the host's short copies to this GPU memory go through the CUDA driver and not GDRCopy, if they do.
    pub fn why_no_gdrcopy(&self) -> Option<&Error> {
        match self.memory.as_ref()?.short_copy.as_ref()? {
            ShortCopy::Driver { why } => Some(why),
            ShortCopy::Gdr(_) => None,
        }
    }

    /// Fails, with the cause, if the context's NIC could not register it.
    pub(super) fn check_nic_reaches(&self) -> Result<()> {
        self.memory()?.mrs.as_ref().map(drop).map_err(Clone::clone)
    }

    /// Whether it is that context's, is live host memory and is marked as used, and no profiler wants to see its puts.
    #[inline(always)]
    pub(super) fn is_ready_for(&self, context: &Context) -> bool {
        self.is_ready.load(Ordering::Relaxed) & Arc::ptr_eq(&self.context.0, &context.0)
    }

    /// For a region that has just been found live, and marked as used.
    pub(super) fn note_ready(&self) {
        if self.start.cpu != 0 && !profiler::is_attached() && !self.is_ready.load(Ordering::Relaxed) {
            self.is_ready.store(true, Ordering::Relaxed);
        }
    }

    /// Fails if it is deregistered, or inherited by a fork.
    #[inline(always)]
    pub(super) fn memory(&self) -> Result<&Memory> {
        self.context.runtime().owner.check()?;
        self.memory.as_deref().ok_or_else(|| Error::new(Status::StaleHandle, "the region is deregistered"))
    }

    /// The bytes that a peer passes to [`Connection::import`](crate::Connection::import). They let it read the region,
    /// and write it unless its memory is read-only.
    pub fn key(&self) -> Result<Vec<u8>> {
        self.memory()?;
        if self.start.cpu != 0 && self.start.gpu != 0 {
            self.context.sessions().share_host_memory()?;
        }
        self.key_for_signals()
    }

    /// The same, for a region that peers will not read.
    pub(super) fn key_for_signals(&self) -> Result<Vec<u8>> {
        let (runtime, share) = (self.context.runtime(), self.memory()?.registration.share()?);
        let mut flags = KeyFlags::empty();
        flags.set(KeyFlags::OWNER_HAS_GPU, runtime.gpu.is_some());
        flags.set(KeyFlags::NO_MR, self.memory()?.mrs.is_err());
        let key = Key {
            owner: runtime.identity,
            region: region_number(self.id),
            secret: self.secret,
            length: self.len,
            address: self.address,
            flags,
            share: share.clone(),
        };
        let (method, key) = (share.handles.method().ok(), key.encode());
        runtime.exports.offer(self.id, Offer { proof: proof_of(&key), method }).map(|()| key)
    }

    /// The address, for host threads, of a range that is inside the region.
    pub(super) fn locate(&self, offset: u64, bytes: usize) -> Result<u64> {
        self.memory()?;
        if offset.checked_add(bytes as u64).is_none_or(|end| end > self.len) {
            let why = format_args!("{bytes} bytes at offset {offset} leave the local region of {} bytes", self.len);
            return Err(Error::new(Status::OutOfRange, why));
        }
        Ok(self.start.for_threads(false) + offset)
    }

    /// The same, for a range that is to be changed.
    pub(super) fn locate_writable(&self, offset: u64, bytes: usize) -> Result<u64> {
        if self.memory()?.registration.is_read_only() {
            return Err(Error::new(Status::InvalidArgument, "the local region is read-only"));
        }
        self.locate(offset, bytes)
    }

    /// Copies bytes into the region, whatever its memory. Running kernels are not waited for: a byte that something
    /// else writes meanwhile ends up with either value.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let here = self.locate_writable(offset, bytes.len())?;
        // SAFETY: one end is checked, and the other is the caller's slice.
        unsafe { self.copy_in(here, bytes.as_ptr() as u64, bytes.len() as u64) }
    }

    /// Copies bytes out of the region, whatever its memory. Running kernels are not waited for: a byte that something
    /// else writes meanwhile is read as its old value or its new.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let here = self.locate(offset, bytes.len())?;
        // SAFETY: one end is checked, and the other is the caller's slice.
        unsafe { self.copy_out(here, bytes.as_mut_ptr() as u64, bytes.len() as u64) }
    }

    fn pinned(&self) -> Option<&gdrcopy::Pinned> {
        if let Some(ShortCopy::Gdr(pinned)) = &self.memory.as_ref()?.short_copy { Some(pinned) } else { None }
    }

    /// # Safety
    /// `here` is the host threads' address of `bytes` bytes in this region, and `from` that of as many in host memory.
    pub(super) unsafe fn copy_in(&self, here: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: `here` has `bytes` in this region, and `from` as many in host memory.
        unsafe {
            match self.pinned().filter(|_| bytes <= SHORT_WRITE_BYTES) {
                Some(pinned) => pinned
                    .write((here - self.start.gpu) as usize, std::slice::from_raw_parts(from as _, bytes as usize)),
                None => self.copy_plainly(here, from, bytes),
            }
        }
    }

    /// # Safety
    /// As for [`Region::copy_in`].
    pub(super) unsafe fn copy_out(&self, here: u64, to: u64, bytes: u64) -> Result<()> {
        // SAFETY: `here` has `bytes` in this region, and `to` as many in host memory.
        unsafe {
            match self.pinned().filter(|_| bytes <= SHORT_READ_BYTES) {
                Some(pinned) => pinned
                    .read((here - self.start.gpu) as usize, std::slice::from_raw_parts_mut(to as _, bytes as usize)),
                None => self.copy_plainly(to, here, bytes),
            }
        }
    }

    /// # Safety
    /// Both ranges are valid: one is in this region, and the other in host memory.
    unsafe fn copy_plainly(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: both ranges are valid, and the CPU can address both if it can address this region.
        unsafe {
            match self.context.gpu().filter(|_| self.start.cpu == 0) {
                Some(gpu) => return gpu.copy(to, from, bytes),
                None => copy_shared(to as _, from as _, bytes as usize),
            }
        }
        Ok(())
    }

    /// Revokes the key, makes the handles stale and releases the memory, which is freed if peal allocated it. It first
    /// delivers this rank's operations that use the region, deferred ones too.
    ///
    /// Peers' handles go stale at once, but nothing is unmapped under their kernels: until each has released its
    /// import this fails with [`Status::Busy`], and may be called again. So it does while an operation that uses the
    /// region is stalled. Freeing GPU memory, and releasing host memory on a context with a GPU, waits for running
    /// kernels.
    pub fn deregister(&mut self) -> Result<()> {
        if self.memory.is_none() {
            return Ok(());
        }
        self.context.runtime().owner.check()?;
        let _range = profiler::range("deregister");
        let withdrawn = self.revoke().and_then(|()| {
            if !self.context.transfers().settle(self.begin_ending(self.memory()?), LONG_TIMEOUT) {
                return Err(Error::new(Status::Busy, "a list that uses it waits for a peer that makes no progress"));
            }
            self.withdraw()
        });
        withdrawn.map_err(|error| error.during("deregistering a region"))
    }

    fn revoke(&self) -> Result<()> {
        let number = region_number(self.id);
        self.context.runtime().exports.holds.revoke(number, |slot| self.context.control().revoke(slot, number))
    }

    fn withdraw(&mut self) -> Result<()> {
        let runtime = self.context.runtime();
        let memory = withdraw(self.context.sessions(), self.id)?;
        (self.memory, self.is_ready) = (None, AtomicBool::new(false));
        runtime.exports.free_leftovers();
        exports::release(memory).map_err(|error| error.during("releasing its memory"))
    }

    /// Ends the region, whatever its peers do, and revokes its key. This rank's operations that use it are delivered.
    ///
    /// Memory that peal allocated is freed when its last importer has let go; on a context with a GPU, when another
    /// region or the context ends after that. So is [an owner](Context::register_owned) dropped. Other memory is the caller's again if this succeeds: peers that
    /// reach it through a queue are cut off. It fails with [`Status::Busy`] if a peer may still have it mapped after
    /// a short wait, or an operation that uses it is stalled. The memory must then outlast the context and those
    /// imports.
    pub fn destroy(mut self) -> Result<()> {
        self.end(true)
    }

    fn end(&mut self, waits_for_mappings: bool) -> Result<()> {
        let (runtime, number) = (self.context.runtime().clone(), region_number(self.id));
        let Ok(memory) = self.memory() else { return Ok(()) };
        let (is_ours, _range) = (memory.is_ours(), profiler::range("region destroy"));
        self.context.transfers().settle_or_fail(self.begin_ending(memory));
        let ended = match self.revoke() {
            Err(busy) if is_ours => Err(busy),
            _ => runtime.exports.holds.check_unmapped(number, waits_for_mappings).and_then(|()| self.withdraw()),
        };
        if self.memory.take().is_some() {
            runtime.exports.free_leftovers();
            if runtime.exports.holds.update(|holds| holds.abandon(number)) {
                withdraw_later(self.context.sessions(), number);
            }
        }
        match ended {
            Err(error) if error.status() == Status::Busy && is_ours => Ok(()),
            ended => ended.map_err(|error| error.during("destroying a region")),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Err(error) = self.end(false) {
            // `Busy` is only a warning: the contract of `register` keeps the memory valid until its imports are gone.
            log::log!(if error.status() == Status::Busy { log::Level::Warn } else { log::Level::Error }, "{error}");
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("kind", &self.kind).field("len", &self.len).finish_non_exhaustive()
    }
}

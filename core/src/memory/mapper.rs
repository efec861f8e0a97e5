//! Maps the memory that a key names, or says why it cannot.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::cache::{Allocation, Cache, Eviction, Guard, Limits, PeerCache, Stats};
use super::descriptors::Client;
use super::import::{ImportError, ImportedMemory, PoolSlot, no_descriptor};
use super::pin::Pin;
use super::{host_range, peer_access};
use crate::proto::text::Escaped;
use crate::proto::wire::key::Key;
use crate::proto::wire::share::{Chunk, Handle, Handles, MemoryKind, Method};
use crate::sys::cuda::{Attribute, Code, DriverError, DriverResult, Gpu, Opaque, Owned, PeerAttribute, Resource};
use crate::sys::sync::{Mutex, MutexGuard};
use crate::{Error, Identity, Result, Status};

/// Why a region cannot be mapped, in words. Its operations take the queued path.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct WhyNot(#[from] Error);

impl From<WhyNot> for Error {
    fn from(why: WhyNot) -> Self {
        why.0
    }
}

/// One context's view of its peers' memory.
pub struct Mapper {
    me: Identity,
    gpu: Option<Arc<Gpu>>,
    cache: Cache<ImportedMemory>,
    /// How long an owner may take to send a descriptor.
    timeout: Duration,
    peers: Mutex<HashMap<u128, Weak<CachedPeer>>>,
}

/// What is kept about one peer process while there is a connection to it.
struct CachedPeer {
    endpoint: PeerCache<ImportedMemory>,
    refusals: Mutex<Refusals>,
}

/// Failures that a retry cannot cure, by the peer's GPU and the sharing method.
type Refusals = HashMap<(Option<[u8; 16]>, Method), Error>;

/// Keeps a peer process's idle mappings cached. They close with the last connection to that process.
#[must_use]
pub struct CacheLease(Arc<CachedPeer>);

impl CacheLease {
    /// What the cache holds and has done for that process.
    pub fn stats(&self) -> Stats {
        self.0.endpoint.stats()
    }

    /// The same as dropping it, but a failure to close a mapping is returned, not logged.
    pub fn close(self) -> Result<()> {
        Arc::into_inner(self.0).map_or(Ok(()), |peer| peer.endpoint.close())
    }
}

/// A peer's region, reachable by loads and stores until this is released or dropped.
#[derive(Debug)]
pub struct Mapping {
    gpu_addr: Option<u64>,
    cpu_addr: Option<u64>,
    same_gpu: bool,
    native_atomics: bool,
    /// Waits for running kernels before `hold` is released, where the driver's unmap would not. The cache cannot do
    /// this wait, because it closes idle mappings on peal's own threads and during other imports.
    kernels: Option<Owned>,
    hold: MappingSource,
}

#[derive(Debug)]
enum MappingSource {
    /// Memory of this process. It is pinned if it is host memory and the context has a GPU.
    Direct(Option<Pin>),
    Imported(Guard<ImportedMemory>, Method),
}

impl Mapping {
    /// The address of the region's first byte in kernels. A context with a GPU always has one.
    pub fn gpu_addr(&self) -> Option<u64> {
        self.gpu_addr
    }

    /// The address of the region's first byte on the CPU, if it is host memory.
    pub fn cpu_addr(&self) -> Option<u64> {
        self.cpu_addr
    }

    /// Whether the memory lies on this context's GPU.
    pub fn same_gpu(&self) -> bool {
        self.same_gpu
    }

    /// Whether this context's atomics on the memory are known to be atomic against those made where it lies.
    pub fn native_atomics(&self) -> bool {
        self.native_atomics
    }

    /// How it was imported. Memory of this process is not.
    pub fn method(&self) -> Option<Method> {
        match self.hold {
            MappingSource::Direct(_) => None,
            MappingSource::Imported(_, method) => Some(method),
        }
    }

    /// The same as dropping it, but a failure is returned, not logged. Unmapping waits for running kernels.
    pub fn release(self) -> Result<()> {
        let waited = self.kernels.map_or(Ok(()), Owned::release).map_err(Error::from);
        waited.and(match self.hold {
            MappingSource::Direct(pin) => pin.map_or(Ok(()), Pin::release),
            MappingSource::Imported(guard, _) => guard.release(),
        })
    }
}

impl Mapper {
    /// A mapper for the context `me`, with these limits on what it caches of each peer process.
    pub fn new(me: Identity, gpu: Option<Arc<Gpu>>, limits: Limits, timeout: Duration) -> Self {
        Self { me, gpu, cache: Cache::new(limits), timeout, peers: Mutex::default() }
    }

    /// Counts a connection to a peer. With none, its memory can be mapped but is not cached.
    pub fn connect(&self, peer: Identity) -> CacheLease {
        CacheLease(super::get_or_insert(&self.peers, peer.process, || CachedPeer {
            endpoint: self.cache.connect(peer.process, self.gpu.as_ref().map(|gpu| gpu.ordinal())),
            refusals: Mutex::default(),
        }))
    }

    /// Maps the region of `key`. `fds` holds its owner's [`descriptor`](super::Registration::descriptor), if one came.
    /// Within one process, or if [`Mapper::may_import`] fails, none is needed.
    ///
    /// # Safety
    ///
    /// The key's owner has confirmed it, and keeps the region registered while the result lives.
    pub unsafe fn map(&self, key: &Key, fds: Vec<OwnedFd>) -> Result<Mapping, WhyNot> {
        key.check()?;
        let same_gpu = self.gpu.as_ref().is_some_and(|gpu| Some(gpu.uuid()) == key.share.gpu);
        let (gpu_addr, cpu_addr, hold) = if key.owner.process == self.me.process {
            // SAFETY: the owner has confirmed the key, and keeps the region registered while the mapping lives.
            unsafe { self.reach_directly(key, same_gpu) }?
        } else {
            self.import(key, self.may_import(key)?, fds.into_iter().next())?
        };
        let native_atomics = same_gpu
            || self.has_native_atomics(key).unwrap_or_else(|why| {
                log::info!("signals to a mapped region will be queued, as its atomics may not be native: {why}");
                false
            });
        let must_wait =
            matches!((&hold, key.share.kind), (MappingSource::Imported(..), MemoryKind::Vmm | MemoryKind::Pool));
        let kernels = self.gpu.as_ref().filter(|_| must_wait).map(|gpu| Owned::of(gpu, Resource::KernelUse));
        Ok(Mapping { gpu_addr, cpu_addr, same_gpu, native_atomics, kernels, hold })
    }

    /// How a key from another process would be imported, or why it cannot be, judging by the key alone.
    pub fn may_import(&self, key: &Key) -> Result<Method, WhyNot> {
        self.gpu_for(key)?;
        let method = key.share.handles.method().map_err(|why| unmappable(Escaped::new(why)))?;
        if key.owner.host != self.me.host && !method.crosses_hosts() {
            return Err(unmappable("its owner is on another host, and it has no fabric handle").into());
        }
        Ok(method)
    }

    /// Closes the cached mapping of a key that its owner revokes. Release the key's own [`Mapping`]s, call this, and
    /// then acknowledge. `Busy` then means that another region of the same allocation is mapped: its owner cannot free
    /// the allocation yet, and the mapping closes with that region's release.
    pub fn evict(&self, key: &Key) -> Result<Eviction> {
        match key.share.handles.method() {
            Ok(method) if key.owner.process != self.me.process => {
                key.check()?;
                with_allocation(key, method, |allocation| self.connect(key.owner).0.endpoint.evict(allocation))
            }
            _ => Ok(Eviction::Closed),
        }
    }

    /// This context's GPU, if the key is for GPU memory.
    fn gpu_for(&self, key: &Key) -> Result<Option<&Arc<Gpu>>> {
        match (&self.gpu, key.share.gpu) {
            (None, Some(_)) => Err(unmappable("it is GPU memory, and this context has no GPU")),
            (gpu, owner) => Ok(owner.and(gpu.as_ref())),
        }
    }

    /// Reaches a region of this process.
    ///
    /// # Safety
    /// The key's owner has confirmed it, and keeps the region registered while the result lives.
    unsafe fn reach_directly(&self, key: &Key, same_gpu: bool) -> Result<(Option<u64>, Option<u64>, MappingSource)> {
        let range = key.address..key.address + key.length;
        let (Some(gpu), Some(owner)) = (self.gpu_for(key)?, key.share.gpu) else {
            let pin = |gpu| {
                let read_only = if key.share.is_read_only { host_range::read_only_parts(&range)? } else { Vec::new() };
                // SAFETY: the owner keeps the range.
                unsafe { Pin::new(gpu, range, &read_only) }
            };
            let pin = self.gpu.as_ref().map(pin).transpose()?;
            return Ok((pin.as_ref().map(Pin::gpu_addr), Some(key.address), MappingSource::Direct(pin)));
        };
        if !same_gpu {
            if key.share.is_read_only && key.share.kind == MemoryKind::Vmm {
                return Err(unmappable("it is read-only, and another GPU would be given access to write it"));
            }
            // SAFETY: the owner keeps the range.
            unsafe { peer_access::grant(gpu, owner, key.share.kind, range) }?;
        }
        Ok((Some(key.address), None, MappingSource::Direct(None)))
    }

    fn import(
        &self,
        key: &Key,
        method: Method,
        fd: Option<OwnedFd>,
    ) -> Result<(Option<u64>, Option<u64>, MappingSource)> {
        let CacheLease(peer) = self.connect(key.owner);
        with_allocation(key, method, |allocation| {
            let import = peer.endpoint.acquire(allocation, || self.open(&peer, key, method, fd))?;
            let first_byte = |base: u64| base + (key.address - allocation.base);
            Ok((
                import.gpu_addr.map(first_byte),
                import.cpu_addr.map(first_byte),
                MappingSource::Imported(import, method),
            ))
        })
    }

    fn open(&self, peer: &CachedPeer, key: &Key, method: Method, fd: Option<OwnedFd>) -> Result<ImportedMemory> {
        let (handles, gpu) = (&key.share.handles, self.gpu.as_ref());
        if let &Handles::File { extent, offset } = handles {
            return ImportedMemory::file(gpu, fd.ok_or_else(no_descriptor)?.as_fd(), offset, extent.len);
        }
        if fd.is_none() && method.needs_descriptor() {
            return Err(no_descriptor());
        }
        let (gpu, owner) = (gpu.ok_or(Status::Internal)?, fd.map(|socket| Client::new(socket, self.timeout)));
        match (peer.open(gpu, key, method, handles, owner.as_ref()), handles) {
            // This process may lack the owner's IMEX channel. On one host, a file descriptor works instead.
            (Err(why), Handles::Vmm { chunks }) if method == Method::VmmFabric && owner.is_some() => {
                let chunks = chunks.iter().map(|&chunk| Chunk { handle: Handle::Fd, ..chunk }).collect();
                let by_fd = peer.open(gpu, key, Method::VmmFd, &Handles::Vmm { chunks }, owner.as_ref());
                by_fd.map_err(|also| Error::new(also.status(), format_args!("{why}; {also}")))
            }
            (opened, _) => opened,
        }
    }

    fn has_native_atomics(&self, key: &Key) -> Result<bool> {
        let Some(gpu) = &self.gpu else { return Ok(true) };
        let Some(owner) = key.share.gpu else { return Ok(gpu.supports(Attribute::HostNativeAtomics)?) };
        match peer_access::ordinal_of(gpu, owner)? {
            Some(owner) => Ok(gpu.driver().peer_attribute(gpu.ordinal(), owner, PeerAttribute::NativeAtomics)?),
            // Only NVLink maps memory across hosts, and its atomics are native.
            None if key.owner.host != self.me.host => Ok(true),
            None => gpu.driver().native_atomics_by_uuid(gpu.uuid(), owner),
        }
    }
}

impl CachedPeer {
    fn refusals(&self) -> MutexGuard<'_, Refusals> {
        self.refusals.lock()
    }

    /// Imports the GPU memory of `key` through these handles, unless this method has been refused before.
    fn open(
        &self,
        gpu: &Arc<Gpu>,
        key: &Key,
        method: Method,
        handles: &Handles,
        owner: Option<&Client>,
    ) -> Result<ImportedMemory> {
        if let Some(refusal) = self.refusals().get(&(key.share.gpu, method)) {
            return Err(refusal.clone());
        }
        let opened = match handles {
            Handles::Legacy { extent, handle } => {
                self.open_legacy(gpu, handle, extent.base..extent.base + extent.len)?.map_err(ImportError::Driver)
            }
            Handles::Vmm { chunks } => ImportedMemory::vmm(gpu, chunks, owner),
            Handles::Pool { pool_id, handle, pointer, .. } => {
                ImportedMemory::pool(gpu, PoolSlot::of(gpu, key.owner.process, *pool_id), handle, pointer, owner)
            }
            Handles::None { .. } | Handles::File { .. } => unreachable!("these name no GPU memory"),
        };
        opened.map_err(|failure| {
            let cause = match failure {
                ImportError::Driver(cause) => cause,
                ImportError::Descriptor(error) => return error,
            };
            let mut error = Error::from(cause).during(format_args!("importing {method}"));
            if method.crosses_hosts() && cause.code == Code::NOT_PERMITTED {
                error = unmappable(format_args!("{error}; both processes need access to one IMEX channel"));
            }
            if cause.is_refusal() {
                self.refusals().insert((key.share.gpu, method), error.clone());
            }
            error
        })
    }

    /// The driver may say that a handle is already mapped while an older one, from the same block of the peer's
    /// memory, is open. Idle mappings are closed to make way: first those that overlap, and then all.
    fn open_legacy(
        &self,
        gpu: &Arc<Gpu>,
        handle: &Opaque,
        range: std::ops::Range<u64>,
    ) -> Result<DriverResult<ImportedMemory>> {
        for in_the_way in [range, 0..u64::MAX] {
            match ImportedMemory::legacy(gpu, handle) {
                Err(DriverError { code: Code::ALREADY_MAPPED, .. }) => self.endpoint.close_idle_overlaps(in_the_way)?,
                outcome => return Ok(outcome),
            }
        }
        Ok(ImportedMemory::legacy(gpu, handle))
    }
}

/// Calls `then` with the cache's name for the memory of a checked key that has handles.
fn with_allocation<T>(key: &Key, method: Method, then: impl FnOnce(&Allocation<'_>) -> T) -> T {
    let handles = &key.share.handles;
    let buffer_ids: Vec<u64> = handles.extents().map(|extent| extent.buffer_id).collect();
    let base = handles.extents().next().map_or(0, |first| first.base);
    let len = handles.extents().map(|extent| extent.len).sum();
    then(&Allocation { base, len, kind: method as u8, buffer_ids: &buffer_ids })
}

fn unmappable(why: impl std::fmt::Display) -> Error {
    Error::new(Status::NotMapped, why)
}

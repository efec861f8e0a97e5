//! A peer's region that this rank has imported.

use std::fmt;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use peal_device::RemoteHandle;
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags};
use peal_device::internals::wqe::Wqe;

use super::host_ops::Put;
use super::{Connection, Context};
use crate::control::Grant;
use crate::memory::Mapping;
use crate::proto::layout::{HandleParts, Id};
use crate::proto::revocation::{ImporterState, SHORT_TIMEOUT};
use crate::proto::wire::key::{Key, KeyFlags};
use crate::proto::wire::share::Method;
use crate::proxy::{Addresses, Wakeup};
use crate::queues::PerSide;
use crate::runtime::drain::Drain;
use crate::runtime::exports::{Memory, proof_of};
use crate::runtime::session::Session;
use crate::runtime::transfer::Used;
use crate::runtime::work_queue::log_failure;
use crate::sys::fork::Owner;
use crate::transport::{Caps, RemoteAccess, RemoteRegion};
use crate::{Error, Mode, Path, Result, Status};

/// A peer's region that this rank can read and write. Dropping it releases it.
///
/// It must not be released while a kernel uses its handle. Its methods are the host's operations, which any number of
/// threads may call; they are ordered against kernels' operations only by a flush.
#[repr(C)]
pub struct Import {
    region: u32,
    len: u64,
    /// How far its first byte is past a 16-byte boundary.
    pub(super) skew: u64,
    pub(super) handles: PerSide<RemoteHandle>,
    /// Where it is mapped; zeros if it is not.
    pub(super) mapped: Addresses,
    /// Its address in this process, if it has one: it is mapped, or is a region of one of the process's contexts.
    pub(super) alias: Addresses,
    /// How WQEs name it.
    access: RemoteAccess,
    /// Whether the signals and atomics of the context's kernels go through the mapping.
    has_mapped_atomics: bool,
    pub(super) is_read_only: bool,
    why_not_mapped: Option<String>,
    /// Set when its release begins. Prepared lists share it.
    pub(super) has_ended: Arc<AtomicBool>,
    /// The steps that `undo` must reverse, in the order in which it does.
    id: Option<Id>,
    mapping: Option<Box<Mapping>>,
    local_peer_memory: Option<Arc<Memory>>,
    is_granted: bool,
    is_begun: bool,
    pub(super) session: Arc<Session>,
    // What the fast path of a put reads lies together from here on, so that it takes few cache lines.
    pub(super) ready_put: Put,
    /// Those of the host's handle.
    pub(super) parts: HandleParts,
    /// The context's owner and the session's wakeup, kept here to spare a put the loads.
    pub(super) owner: Owner,
    pub(super) wakeup: Arc<Wakeup>,
    pub(super) context: Context,
}

impl Import {
    pub(super) fn new(peer: &Connection, key: &[u8], why_never_mapped: Option<&str>) -> Result<Self> {
        Self::open(peer, key, why_never_mapped, true)
    }

    /// For a barrier's counters. They are written after a flush and hold no payload, so importing them turns on neither
    /// flush-before-signal nor fences of system scope. They are not the user's memory, so
    /// `PEAL_MAPPED=yes` does not require a mapping.
    pub(super) fn for_barrier(peer: &Connection, key: &[u8]) -> Result<Self> {
        Self::open(peer, key, peer.session.why_never_mapped, false).map_err(|error| error.during("importing a key"))
    }

    fn open(peer: &Connection, key: &[u8], why_never_mapped: Option<&str>, may_hold_data: bool) -> Result<Self> {
        peer.session.runtime.owner.check()?;
        let key = Key::decode(key)?;
        if key.owner != peer.session.identity {
            return Err(Error::new(Status::BadKey, "the key is foreign: it belongs to another context than this peer"));
        }
        let needs_messages = peer.session.has(Caps::ZERO_COPY) && key.flags.contains(KeyFlags::NO_MR);
        let session = &if needs_messages { peer.fallback()? } else { peer }.session;
        session.update_imports(|imports| imports.begin(key.region))?;
        // From here on, dropping it undoes whichever steps were taken.
        let mut remote = Self {
            region: key.region,
            len: key.length,
            skew: key.address % 16,
            handles: PerSide { host: RemoteHandle::default(), gpu: None },
            mapped: Addresses { cpu: 0, gpu: 0 },
            alias: Addresses { cpu: 0, gpu: 0 },
            access: RemoteAccess::default(),
            has_mapped_atomics: false,
            is_read_only: key.share.is_read_only,
            why_not_mapped: None,
            has_ended: Arc::default(),
            id: None,
            mapping: None,
            local_peer_memory: None,
            is_granted: false,
            is_begun: true,
            session: session.clone(),
            ready_put: Self::put_in_general,
            parts: HandleParts::default(),
            owner: session.runtime.owner,
            wakeup: session.wakeup.clone(),
            context: peer.context.clone(),
        };
        let id = session.runtime.import_ids.lock().take().map_err(|error| error.during("the context's imports"))?;
        remote.id = Some(id);
        let Grant { rkeys, fds } = session.outbound.import(key.region, proof_of(&key.encode()))?;
        remote.is_granted = true;
        session.update_imports(|imports| imports.granted(key.region, Box::new(key.clone())))?;
        let own_memory = remote.memory_in_process(&key)?;

        let mapped = match why_never_mapped {
            Some(why) => Err(Error::new(Status::Unsupported, why)),
            None => remote.map(&key, fds),
        };
        if let Err(why) = mapped {
            if why.status() == Status::BadKey {
                return Err(why);
            } else if may_hold_data && session.runtime.config.mapped == Mode::Yes {
                return Err(why.during("PEAL_MAPPED is yes, and it cannot be mapped"));
            }
            remote.why_not_mapped = Some(why.to_string());
        }
        if let Some(Memory { registration, .. }) = own_memory.as_deref().filter(|_| remote.mapping.is_none()) {
            let cpu = registration.cpu_addr().unwrap_or(0);
            remote.alias = Addresses { cpu, gpu: registration.gpu_addr().unwrap_or(cpu) };
        } else if own_memory.is_some() {
            (remote.alias, remote.local_peer_memory) = (remote.mapped, own_memory);
        }
        remote.has_mapped_atomics = remote.maps_atomics(&key, session.runtime.gpu.is_some());
        if may_hold_data && remote.signal_path() != remote.path() {
            log::info!("an import is mapped, but its signals and atomics go by {}", session.path);
        }
        let (number, address, is_in_gpu) = (key.region, key.address, key.share.gpu.is_some());
        let region = RemoteRegion { number, address, is_in_gpu, rkeys: &rkeys, holds_data: may_hold_data };
        remote.handles = session.admit_import(number, id, |flags| {
            remote.access = session.endpoint.import(&region)?;
            remote.describe(&key, id, flags, may_hold_data)
        })?;
        let memory = &session.runtime.sides.host.memory;
        remote.parts = memory.handle_parts(memory.import(id.index), id);
        remote.ready_put = Self::choose_ready_put(remote.mapped);
        Ok(remote)
    }

    /// The memory of a granted key whose owner is in this process.
    fn memory_in_process(&self, key: &Key) -> Result<Option<Arc<Memory>>> {
        if key.owner.process != self.session.runtime.identity.process {
            return Ok(None);
        }
        // Any peer can claim to be in this process, but only one that really is has a `LocalPeer`.
        let stranger = || Error::new(Status::BadKey, "the key names this process, and its owner is not in it");
        let local_peer = self.session.local_peer.as_ref().ok_or_else(stranger)?;
        let memory = local_peer.exports.upgrade().and_then(|exports| exports.find(key.region));
        memory.map(|(_, memory)| Some(memory)).ok_or_else(|| Error::new(Status::Revoked, "the key's region has ended"))
    }

    fn map(&mut self, key: &Key, fds: Vec<OwnedFd>) -> Result<()> {
        let Session { runtime, outbound, .. } = &*self.session;
        if let Some(why) = outbound.why_no_fds().filter(|_| key.owner.process != runtime.identity.process)
            && runtime.mapper.may_import(key).is_ok_and(Method::needs_descriptor)
        {
            return Err(Error::new(Status::NotMapped, format_args!("its file descriptors cannot come: {why}")));
        }
        // SAFETY: the owner has confirmed the key, and keeps the region until this import is released.
        let mapping = unsafe { runtime.mapper.map(key, fds) }?;
        self.mapped = Addresses { cpu: mapping.cpu_addr().unwrap_or(0), gpu: mapping.gpu_addr().unwrap_or(0) };
        self.mapping = Some(Box::new(mapping));
        Ok(())
    }

    /// Whether this side's atomics go through the mapping. A CPU's and a GPU's atomics on one word are not atomic
    /// against each other, so only threads of the owner's kind use the mapping, and the others queue their atomics for
    /// the owner. Over a NIC all atomics are queued, because the owner's other peers may be on other hosts.
    fn maps_atomics(&self, key: &Key, on_gpu: bool) -> bool {
        let is_owners_kind =
            !self.session.has(Caps::NIC_ATOMICS) && on_gpu == key.flags.contains(KeyFlags::OWNER_HAS_GPU);
        let reaches = |mapping: &Mapping| if on_gpu { mapping.native_atomics() } else { self.mapped.cpu != 0 };
        is_owners_kind && self.mapping.as_deref().is_some_and(reaches)
    }

    /// Writes its descriptors.
    fn describe(
        &self,
        key: &Key,
        id: Id,
        session_flags: DescriptorFlags,
        may_hold_data: bool,
    ) -> Result<PerSide<RemoteHandle>> {
        let has_gpu_scope =
            !self.session.runtime.config.system_scope && self.mapping.as_deref().is_some_and(Mapping::same_gpu);
        self.session.runtime.sides.try_map(|side| {
            let on_gpu = side.is_on_gpu();
            let (mapped, alias) = (self.mapped.for_threads(on_gpu), self.alias.for_threads(on_gpu));
            let flags = [
                (DescriptorFlags::MAPPED_ATOMICS, self.maps_atomics(key, on_gpu)),
                (DescriptorFlags::SAME_GPU, on_gpu && has_gpu_scope),
                (DescriptorFlags::STAGED, !self.session.has(Caps::ZERO_COPY)),
                (DescriptorFlags::HAS_ALIAS, alias != 0),
                (DescriptorFlags::READ_ONLY, self.is_read_only),
                (DescriptorFlags::RAILS, self.access.has_rails),
            ];
            let flags = flags
                .into_iter()
                .fold(session_flags, |flags, (flag, is_set)| if is_set { flags | flag } else { flags });
            let RemoteAccess { address, keys, signal_keys, .. } = self.access;
            let descriptor =
                Descriptor { address, length: key.length, keys, signal_keys, mapped, alias, ..Default::default() };
            side.describe_import(id, self.session.slot.index, flags, descriptor, may_hold_data)
        })
    }

    /// The handle by which the context's kernels name this import.
    pub fn handle(&self) -> RemoteHandle {
        self.session.runtime.proxy.expect_device_posts();
        *self.handles.for_kernels()
    }

    /// The region's length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Its first byte, if the context's kernels have it mapped. Stores through it count as puts on every channel. It is
    /// valid until the import is released.
    pub fn as_ptr(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.mapped.for_threads(self.session.runtime.gpu.is_some()) as *mut u8)
    }

    /// The path that its puts and gets take.
    pub fn path(&self) -> Path {
        if self.mapping.is_some() { Path::Mapped } else { self.session.path }
    }

    /// The path that kernels' signals and atomics on it take. A mapped import queues them where the mapping's would not
    /// be atomic against its other users'.
    pub fn signal_path(&self) -> Path {
        if self.has_mapped_atomics { Path::Mapped } else { self.session.path }
    }

    /// Why it takes the peer's queued path, if it does.
    pub fn why_not_mapped(&self) -> Option<&str> {
        self.why_not_mapped.as_deref()
    }

    /// Makes its handles stale, and lets the owner deregister the region. What was posted before still goes out,
    /// deferred or not, and the owner learns of the release only after it. This waits for that unless the peer stalls.
    /// For a list that has yet to be posted it waits as a post would, and fails its channel after the setting `timeout`.
    pub fn release(mut self) -> Result<()> {
        self.undo()
    }

    /// Attempts every step, and returns the first error.
    fn undo(&mut self) -> Result<()> {
        if self.session.runtime.owner.is_ancestor() {
            std::mem::forget((self.session.clone(), self.mapping.take(), self.local_peer_memory.take()));
            return Ok(());
        }
        if self.id.is_some() {
            self.context.end(|| self.has_ended.store(true, Ordering::Relaxed));
            self.context.transfers().settle_or_fail(Used::Import(&self.session, self.handles.host));
        }
        let retired = self.id.take().map_or(Ok(()), |id| {
            self.session.update_imports(|imports| imports.retire(self.region, id))?;
            self.session.runtime.import_ids.lock().give_back(id);
            Ok(())
        });
        let unmapped = self.mapping.take().map_or(Ok(()), |mapping| mapping.release());
        self.local_peer_memory = None;
        let ended = if std::mem::take(&mut self.is_begun) {
            let end = if self.is_granted { ImporterState::end } else { ImporterState::refused };
            self.session.update_imports(|imports| end(imports, self.region))
        } else {
            Ok(())
        };
        let released = if std::mem::take(&mut self.is_granted) { self.give_up_hold() } else { Ok(()) };
        retired.and(unmapped).and(ended).and(released)
    }

    /// Sends the owner a release, once the WQEs that name the region have completed.
    fn give_up_hold(&self) -> Result<()> {
        let (session, region) = (&self.session, self.region);
        let names_it = |request: &Wqe| self.access.has_key(request.header.remote_key);
        let mut drain = Drain::of(Some(session).filter(|session| session.is_open()), names_it)?;
        if drain.wait(&session.runtime, SHORT_TIMEOUT)? {
            session.outbound.release(region);
            return Ok(());
        }
        let later = Arc::downgrade(session);
        drain.then(&session.runtime, move |_| {
            later.upgrade().inspect(|session| session.outbound.release(region));
            Ok(true)
        });
        Ok(())
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        log_failure(self.undo());
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Import").field("len", &self.len).field("path", &self.path()).finish_non_exhaustive()
    }
}

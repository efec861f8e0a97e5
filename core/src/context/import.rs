//! A peer's region that this rank has imported.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use peal_device::RemoteHandle;
use peal_device::internals::descriptor::{Descriptor, MAPPED_ATOMICS, SAME_GPU, STAGED};

use super::errands::log_failure;
use super::exports::Memory;
use super::region::OWNER_HAS_GPU;
use super::session::Session;
use super::shared::Both;
use super::{Connection, Context};
use crate::memory::Mapping;
use crate::plane::Id;
use crate::proxy::Addresses;
use crate::verbs::IN_GPU;
use crate::wire::key::Key;
use crate::{Error, Mode, Path, Result, Status};

/// A peer's region that this rank can read and write. Dropping it releases it.
///
/// It must not be released while a kernel uses its handle. Its methods are the host's operations, which any number of
/// threads may call; they are ordered against kernels' operations only by a flush.
pub struct Import {
    region: u32,
    len: u64,
    /// How far its first byte is past an 8-byte boundary.
    pub(super) skew: u64,
    pub(super) handles: Both<RemoteHandle>,
    /// Where it is mapped; zeros if it is not.
    pub(super) mapped: Addresses,
    why_not_mapped: Option<String>,
    /// What there is to undo, in the order in which it is undone.
    id: Option<Id>,
    mapping: Option<Mapping>,
    neighbours_memory: Option<Arc<Memory>>,
    is_granted: bool,
    is_begun: bool,
    pub(super) session: Arc<Session>,
    pub(super) context: Context,
}

impl Import {
    pub(super) fn new(peer: &Connection, key: &[u8], why_never_mapped: Option<&str>) -> Result<Self> {
        Self::open(peer, key, why_never_mapped, true)
    }

    /// For a barrier's words. Those are set only after a flush and no signal vouches for them, so signals need not
    /// allow for the kind of memory that they lie in. They are not the user's, so they may always go unmapped.
    pub(super) fn for_barrier(peer: &Connection, key: &[u8]) -> Result<Self> {
        Self::open(peer, key, peer.session.why_never_mapped, false).map_err(|error| error.during("importing a key"))
    }

    fn open(peer: &Connection, key: &[u8], why_never_mapped: Option<&str>, may_hold_data: bool) -> Result<Self> {
        let (session, key) = (&peer.session, Key::decode(key)?);
        if key.owner != session.identity {
            return Err(Error::new(Status::BadKey, "the key is foreign: it belongs to another context than this peer"));
        }
        session.begin_import(&key);
        // From here on, dropping it undoes whichever steps were taken.
        let mut remote = Self {
            region: key.region,
            len: key.length,
            skew: key.address % 8,
            handles: Both { host: RemoteHandle::default(), gpu: None },
            mapped: Addresses { cpu: 0, gpu: 0 },
            why_not_mapped: None,
            id: None,
            mapping: None,
            neighbours_memory: None,
            is_granted: false,
            is_begun: true,
            session: session.clone(),
            context: peer.context.clone(),
        };
        let id = session.shared.import_ids.lock().take().map_err(|error| error.during("the context's imports"))?;
        remote.id = Some(id);
        let fds = session.outbound.import(key.region, key.secret)?;
        remote.is_granted = true;

        let mapped = match why_never_mapped {
            Some(why) => Err(Error::new(Status::Unsupported, why)),
            None => remote.map(&key, fds),
        };
        if let Err(why) = mapped {
            if why.status() == Status::BadKey {
                return Err(why);
            } else if may_hold_data && session.shared.config.mapped == Mode::Yes {
                return Err(why.during("PEAL_MAPPED is yes, and it cannot be mapped"));
            }
            remote.why_not_mapped = Some(why.to_string());
        }
        remote.handles = session.admit_import(&key, id, || remote.describe(&key, id, may_hold_data))?;
        Ok(remote)
    }

    fn map(&mut self, key: &Key, fds: Vec<OwnedFd>) -> Result<()> {
        if key.owner.process == self.session.shared.identity.process {
            // Any peer can claim to be in this process, but only one that is can have met this context.
            let stranger = || Error::new(Status::BadKey, "the key names this process, and its owner is not in it");
            let neighbour = self.session.neighbour.as_ref().ok_or_else(stranger)?;
            let memory = neighbour.shared.upgrade().and_then(|owner| owner.exports.memory(key.region));
            let memory = memory.ok_or_else(|| Error::new(Status::PeerLost, "the key's owner has ended"))?;
            // The key's address is used as it stands, so it must be the region's own, and in the same kind of memory.
            let own = &memory.registration;
            if (own.addr(), own.len(), own.cpu_addr().is_none()) != (key.address, key.length, key.share.gpu.is_some()) {
                return Err(Error::new(Status::BadKey, "the key is corrupt: it does not describe its region"));
            }
            self.neighbours_memory = Some(memory);
        }
        // SAFETY: the owner has confirmed the key, and keeps the region until this import is released.
        let mapping = unsafe { self.session.shared.mapper.map(key, fds) }?;
        self.mapped = Addresses { cpu: mapping.cpu_addr().unwrap_or(0), gpu: mapping.gpu_addr().unwrap_or(0) };
        self.mapping = Some(mapping);
        Ok(())
    }

    /// A CPU's and a GPU's atomics on one word are not atomic against each other. So only the kind of thread that the
    /// owner itself uses makes them through the mapping, and every other queues them for the owner. Over a NIC
    /// all are queued, because the owner's other peers may be on other hosts.
    fn describe(&self, key: &Key, id: Id, may_hold_data: bool) -> Result<Both<RemoteHandle>> {
        let (is_by_nic, slot) = (self.session.path.is_by_nic(), self.session.slot.index);
        if may_hold_data && let Some(link) = &mut *self.session.link.lock() {
            let tell = |pushing| self.session.shared.sides.try_each(|side| side.set_pushing(slot, pushing));
            link.ways.note_import(key.share.gpu.is_some(), tell)?;
        }
        let (address, memory_key) = match self.session.path {
            Path::Mlx5 => (key.address, key.nic_key),
            Path::Verbs => (key.address | if key.share.gpu.is_some() { IN_GPU } else { 0 }, key.nic_key),
            _ => (self.skew, key.region),
        };
        self.session.shared.sides.try_map(|side| {
            let on_gpu = side.is_on_gpu();
            let is_owners_kind = !is_by_nic && on_gpu == (key.flags & OWNER_HAS_GPU != 0);
            let flags = self.mapping.as_ref().map_or(0, |mapping| {
                let has_atomics =
                    is_owners_kind && if on_gpu { mapping.native_atomics() } else { self.mapped.cpu != 0 };
                (u32::from(has_atomics) * MAPPED_ATOMICS) | (u32::from(on_gpu && mapping.same_gpu()) * SAME_GPU)
            });
            let mapped = self.mapped.for_poster(on_gpu);
            let descriptor = Descriptor { address, length: key.length, key: memory_key, mapped, ..Default::default() };
            side.describe_import(id, self.session.slot, flags | if is_by_nic { 0 } else { STAGED }, descriptor)
        })
    }

    /// What the context's kernels name this import by.
    pub fn handle(&self) -> RemoteHandle {
        self.session.shared.proxy.alarm().expect_silent_posts();
        *self.handles.for_kernels()
    }

    /// The region's length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The path that its puts and gets take.
    pub fn path(&self) -> Path {
        if self.mapping.is_some() { Path::Mapped } else { self.session.path }
    }

    /// Why it takes the peer's queued path, if it does.
    pub fn why_not_mapped(&self) -> Option<&str> {
        self.why_not_mapped.as_deref()
    }

    /// Makes its handles stale, and lets the owner deregister the region. What was posted before still goes out.
    pub fn release(mut self) -> Result<()> {
        self.undo()
    }

    /// Attempts every step, and returns the first error.
    fn undo(&mut self) -> Result<()> {
        let retired = self.id.take().map_or(Ok(()), |id| {
            self.session.retire_import(self.region, id)?;
            self.session.shared.import_ids.lock().give_back(id);
            Ok(())
        });
        let unmapped = self.mapping.take().map_or(Ok(()), Mapping::release);
        self.neighbours_memory = None;
        let is_begun = std::mem::take(&mut self.is_begun);
        retired.and(unmapped).and(if is_begun { self.session.end_import(self.region, self.is_granted) } else { Ok(()) })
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

//! What the fake keeps track of.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use super::pages::{self, PageSpan};
use super::unique;
use crate::sys::cuda::{Code, MemAccess, Opaque, Shareable, ShareableRef, Sharing};
use crate::sys::page_size;

/// Allocations start this far into a page, as small ones do on a GPU.
const SKEW: u64 = 512;
const CAPACITY: u64 = 80 << 30;

/// Physical memory. A pool is one of length 0.
#[derive(Debug)]
pub struct FakeObject {
    pub id: u64,
    pub file: File,
    pub len: u64,
    pub process: u64,
    /// Its GPU's number in the machine, which is not an ordinal.
    pub gpu: u32,
    pub handle_types: u32,
    /// The pool that it is from, or 0.
    pub pool: u64,
    /// Legacy and pool imports that are open.
    pub importers: AtomicUsize,
}

/// What all processes see.
#[derive(Default)]
pub struct MachineState {
    objects: Vec<Weak<FakeObject>>,
    pub exports: HashMap<u64, Weak<FakeObject>>,
    pub violations: Vec<String>,
}

impl MachineState {
    pub fn bytes_in_use(&self) -> u64 {
        self.objects.iter().filter_map(Weak::upgrade).map(|object| object.len).sum()
    }

    /// New memory. Its first bytes are not zero: the driver clears nothing.
    pub fn create(
        &mut self,
        state: &ProcessState,
        device: u32,
        len: u64,
        handle_types: u32,
        pool: u64,
    ) -> Result<Arc<FakeObject>, Code> {
        self.objects.retain(|object| object.strong_count() > 0);
        if len > CAPACITY - self.bytes_in_use() {
            return Err(Code::OUT_OF_MEMORY);
        }
        let (gpu, file) = (state.gpu(device)?, pages::file(0)?);
        let dirt = vec![0xa5; (len + SKEW).min(64 << 10) as usize];
        file.set_len(len + SKEW).and_then(|()| file.write_all_at(&dirt, 0)).map_err(|_| Code::OUT_OF_MEMORY)?;
        let (id, process, importers) = (unique(), state.process, AtomicUsize::new(0));
        let object = Arc::new(FakeObject { id, file, len, process, gpu, handle_types, pool, importers });
        self.objects.push(Arc::downgrade(&object));
        Ok(object)
    }

    pub fn publish(&mut self, object: &Arc<FakeObject>) -> Opaque {
        self.exports.insert(object.id, Arc::downgrade(object));
        zerocopy::transmute!([object.id; 8])
    }

    pub fn export(&mut self, object: &Arc<FakeObject>, sharing: Sharing, imex: bool) -> Result<Shareable, Code> {
        if sharing == Sharing::None || !sharing.is_in(object.handle_types) {
            return Err(Code::INVALID_VALUE);
        }
        match sharing {
            Sharing::Fabric if !imex => Err(Code::NOT_PERMITTED),
            Sharing::Fabric => Ok(Shareable::Fabric(self.publish(object))),
            _ => {
                self.publish(object);
                Ok(Shareable::Fd(pages::file(object.id)?.into()))
            }
        }
    }

    pub fn find(&self, shareable: ShareableRef<'_>) -> Result<Arc<FakeObject>, Code> {
        let id = match shareable {
            ShareableRef::Fd(fd) => pages::token_of(fd),
            ShareableRef::Fabric(bytes) => {
                let words: [u64; 8] = zerocopy::transmute!(*bytes);
                (words == [words[0]; 8]).then_some(words[0])
            }
        };
        id.and_then(|id| self.exports.get(&id)?.upgrade()).ok_or(Code::INVALID_VALUE)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FakeMemory {
    Legacy,
    Managed,
    Pinned,
    Registered { is_read_only: bool },
    Pool { handle: u64 },
    Vmm { access: BTreeSet<u32>, is_read_only: bool },
    LegacyImport { device: u32, opens: usize },
    PoolImport { handle: u64 },
}

/// A range that the driver knows.
#[derive(Debug)]
pub struct FakeRegion {
    pub base: u64,
    pub len: u64,
    pub buffer_id: u64,
    pub kind: FakeMemory,
    pub sync_memops: bool,
    /// `None` for registered host memory.
    pub object: Option<Arc<FakeObject>>,
    span: Option<PageSpan>,
}

#[derive(Debug)]
pub struct FakePool {
    pub object: Arc<FakeObject>,
    pub imported: bool,
    pub threshold: u64,
    pub access: BTreeSet<u32>,
}

#[derive(Debug, Default)]
pub struct FakeThread {
    /// What `cudaSetDevice` chose. The pushed contexts lie on top of it.
    pub device: Option<u32>,
    pub contexts: Vec<u32>,
    pub capture_mode: u32,
}

#[derive(Default)]
pub struct FakeContext {
    pub retains: usize,
    pub flags: u32,
    pub peers: BTreeSet<u32>,
}

/// What one process sees.
#[derive(Default)]
pub struct ProcessState {
    pub process: u64,
    /// The GPU that each ordinal names.
    pub visible: Vec<u32>,
    threads: HashMap<ThreadId, FakeThread>,
    pub contexts: BTreeMap<u32, FakeContext>,
    pub regions: BTreeMap<u64, FakeRegion>,
    pub reservations: BTreeMap<u64, PageSpan>,
    /// Each with its count of references.
    pub physicals: BTreeMap<u64, (Arc<FakeObject>, usize)>,
    pub pools: BTreeMap<u64, FakePool>,
    pub streams: BTreeSet<u64>,
    pub modules: BTreeSet<u64>,
    pub functions: HashMap<u64, (u64, String)>,
    /// Freed addresses, which the next allocation of that size gets again.
    spare: Vec<PageSpan>,
}

impl ProcessState {
    pub fn new(process: u64, visible: &[u32]) -> Self {
        Self { process, visible: visible.into(), ..Self::default() }
    }

    /// The machine's number for the GPU with this ordinal.
    pub fn gpu(&self, device: u32) -> Result<u32, Code> {
        self.visible.get(device as usize).copied().ok_or(Code::INVALID_DEVICE)
    }

    /// The ordinal of an object's GPU, unless that is hidden.
    pub fn home(&self, object: &FakeObject) -> Option<u32> {
        self.visible.iter().position(|&gpu| gpu == object.gpu).map(|device| device as u32)
    }

    pub fn thread(&mut self) -> &mut FakeThread {
        self.threads.entry(thread::current().id()).or_default()
    }

    /// The device of the current context.
    pub fn device(&mut self) -> Result<u32, Code> {
        let thread = self.thread();
        thread.contexts.last().copied().or(thread.device).ok_or(Code::INVALID_CONTEXT)
    }

    pub fn context(&mut self) -> Result<&mut FakeContext, Code> {
        let device = self.device()?;
        Ok(self.contexts.entry(device).or_default())
    }

    pub fn check_stream(&mut self, stream: u64) -> Result<(), Code> {
        self.device()?;
        // 0, 1 and 2 are the default streams.
        if stream <= 2 || self.streams.contains(&stream) { Ok(()) } else { Err(Code::INVALID_HANDLE) }
    }

    pub fn region(&mut self, addr: u64) -> Result<&mut FakeRegion, Code> {
        let below = self.regions.range_mut(..=addr).next_back().map(|(_, region)| region);
        below.filter(|region| addr < region.base + region.len).ok_or(Code::INVALID_VALUE)
    }

    pub fn pool(&mut self, handle: u64) -> Result<&mut FakePool, Code> {
        self.pools.get_mut(&handle).ok_or(Code::INVALID_VALUE)
    }

    pub fn add_pool(&mut self, object: Arc<FakeObject>, imported: bool) -> u64 {
        let (handle, access) = (unique(), BTreeSet::from_iter(self.home(&object).filter(|_| !imported)));
        self.pools.insert(handle, FakePool { object, imported, threshold: 0, access });
        handle
    }

    pub fn physical(&self, handle: u64) -> Result<&Arc<FakeObject>, Code> {
        self.physicals.get(&handle).map(|(object, _)| object).ok_or(Code::INVALID_VALUE)
    }

    pub fn hold(&mut self, object: Arc<FakeObject>) -> u64 {
        let id = object.id;
        self.physicals.entry(id).or_insert((object, 0)).1 += 1;
        id
    }

    pub fn insert(
        &mut self,
        base: u64,
        len: u64,
        kind: FakeMemory,
        object: Option<Arc<FakeObject>>,
    ) -> &mut FakeRegion {
        let region = FakeRegion { base, len, buffer_id: unique(), kind, sync_memops: false, object, span: None };
        self.regions.entry(base).insert_entry(region).into_mut()
    }

    /// Gives `object` an address of its own.
    pub fn place(&mut self, object: Arc<FakeObject>, kind: FakeMemory) -> Result<u64, Code> {
        let len = (object.len + SKEW).next_multiple_of(page_size());
        let spare = self.spare.iter().rposition(|span| span.len == len).map(|index| self.spare.remove(index));
        let span = spare.map_or_else(|| PageSpan::new(len, page_size()), Ok)?;
        span.show(span.addr, len, Some(&object.file));
        if matches!(kind, FakeMemory::LegacyImport { .. } | FakeMemory::PoolImport { .. }) {
            object.importers.fetch_add(1, Ordering::Relaxed);
        }
        let base = span.addr + SKEW;
        self.insert(base, object.len, kind, Some(object)).span = Some(span);
        Ok(base)
    }

    /// Removes the region that starts at `base`, if it is of the expected kind.
    pub fn remove(
        &mut self,
        shared: &mut MachineState,
        base: u64,
        expected: fn(&FakeMemory) -> bool,
    ) -> Result<(), Code> {
        self.regions.get(&base).filter(|region| expected(&region.kind)).ok_or(Code::INVALID_VALUE)?;
        let region = self.regions.remove(&base).expect("it was just found");
        match (&region.kind, &region.object) {
            (FakeMemory::LegacyImport { .. } | FakeMemory::PoolImport { .. }, Some(object)) => {
                object.importers.fetch_sub(1, Ordering::Relaxed);
            }
            (_, Some(object)) if object.importers.load(Ordering::Relaxed) > 0 => {
                shared.violations.push("memory was freed while another process had it open".into());
            }
            _ => {}
        }
        if let Some(span) = region.span {
            span.show(span.addr, span.len, None);
            self.spare.push(span);
        }
        Ok(())
    }

    /// Whether `device` may read at `addr`.
    pub fn may_access(&mut self, device: u32, addr: u64) -> bool {
        let Ok(region) = self.region(addr) else { return false };
        let (kind, object) = (region.kind.clone(), region.object.clone());
        let home = object.and_then(|object| self.home(&object));
        match kind {
            FakeMemory::Managed | FakeMemory::Pinned | FakeMemory::Registered { .. } => true,
            FakeMemory::Legacy => home.is_some_and(|home| {
                home == device || self.contexts.get(&device).is_some_and(|context| context.peers.contains(&home))
            }),
            FakeMemory::LegacyImport { device: opener, .. } => opener == device,
            FakeMemory::Vmm { access, .. } => access.contains(&device),
            FakeMemory::Pool { handle } | FakeMemory::PoolImport { handle } => {
                self.pools.get(&handle).map_or(home == Some(device), |pool| pool.access.contains(&device))
            }
        }
    }

    pub fn access(&mut self, device: u32, addr: u64) -> MemAccess {
        if !self.may_access(device, addr) {
            return MemAccess::None;
        }
        match self.region(addr).map(|region| &region.kind) {
            Ok(FakeMemory::Registered { is_read_only: true } | FakeMemory::Vmm { is_read_only: true, .. }) => {
                MemAccess::Read
            }
            _ => MemAccess::ReadWrite,
        }
    }

    pub fn leaks(&self) -> Vec<String> {
        let mut leaks = Vec::new();
        let changed = self.threads.values().filter(|thread| !thread.contexts.is_empty() || thread.capture_mode != 0);
        leaks.extend(changed.map(|thread| format!("{thread:?}")));
        let retained = self.contexts.iter().filter(|(_, context)| context.retains > 0);
        leaks.extend(retained.map(|(device, _)| format!("context of GPU {device}")));
        leaks.extend(self.regions.values().map(|region| format!("{:?} of {} bytes", region.kind, region.len)));
        leaks.extend(self.reservations.values().map(|span| format!("reservation of {} bytes", span.len)));
        leaks.extend(self.physicals.keys().map(|_| "physical handle".into()));
        leaks.extend(self.pools.keys().map(|_| "pool".into()));
        leaks.extend(self.streams.iter().map(|_| "stream".into()));
        leaks.extend(self.modules.iter().map(|_| "module".into()));
        leaks
    }
}

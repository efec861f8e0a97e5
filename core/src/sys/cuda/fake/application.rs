//! What an application does by itself, and what a test wants to see. None of it is recorded, or can be made to fail.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::pages::PageSpan;
use super::state::FakeMemory;
use super::{GRANULE, Process};
use crate::sys::cuda::{MemAccess, RawPool, Sharing};

const ROOM: &str = "the fake has room";

/// Memory of the application's, which it frees when this is dropped.
pub struct FakeAllocation {
    process: Arc<Process>,
    /// The address of its first byte.
    pub addr: u64,
    /// Its length.
    pub len: u64,
    pool: Option<u64>,
}

impl Drop for FakeAllocation {
    fn drop(&mut self) {
        self.process.run(|state, shared| {
            for base in Vec::from_iter(state.regions.range(self.addr..self.addr + self.len).map(|(&base, _)| base)) {
                state.remove(shared, base, |_| true).expect("it was just found");
            }
            state.reservations.remove(&self.addr);
            self.pool.map(|pool| state.pools.remove(&pool));
        });
    }
}

impl Process {
    /// `cudaMalloc`
    pub fn malloc(self: &Arc<Self>, device: u32, len: u64) -> FakeAllocation {
        self.allocate(device, len, FakeMemory::Legacy)
    }

    /// `cudaMallocManaged`
    pub fn malloc_managed(self: &Arc<Self>, len: u64) -> FakeAllocation {
        self.allocate(0, len, FakeMemory::Managed)
    }

    /// `cudaMallocHost`
    pub fn malloc_pinned(self: &Arc<Self>, len: u64) -> FakeAllocation {
        self.allocate(0, len, FakeMemory::Pinned)
    }

    /// `cudaMallocFromPoolAsync` on a pool of its own. With no handles, that is like the default pool.
    pub fn malloc_async(self: &Arc<Self>, device: u32, len: u64, sharing: Sharing) -> FakeAllocation {
        self.run(|state, shared| {
            let pool = shared.create(state, device, 0, sharing as u32, 0).expect(ROOM);
            let object = shared.create(state, device, len, sharing as u32, pool.id).expect(ROOM);
            let handle = state.add_pool(pool, false);
            let addr = state.place(object, FakeMemory::Pool { handle }).expect(ROOM);
            FakeAllocation { process: self.clone(), addr, len, pool: Some(handle) }
        })
    }

    /// One reservation of VMM granules: each a handle on that device with that type, or a hole.
    pub fn map_granules(self: &Arc<Self>, granules: &[Option<(u32, Sharing)>]) -> FakeAllocation {
        self.run(|state, shared| {
            let span = PageSpan::new(granules.len() as u64 * GRANULE, GRANULE).expect(ROOM);
            let (addr, len) = (span.addr, span.len);
            for (base, granule) in (addr..).step_by(GRANULE as usize).zip(granules) {
                let Some((device, sharing)) = *granule else { continue };
                let object = shared.create(state, device, GRANULE, sharing as u32, 0).expect(ROOM);
                span.show(base, GRANULE, Some(&object.file));
                state.insert(
                    base,
                    GRANULE,
                    FakeMemory::Vmm { access: BTreeSet::from([device]), is_read_only: false },
                    Some(object),
                );
            }
            state.reservations.insert(addr, span);
            FakeAllocation { process: self.clone(), addr, len, pool: None }
        })
    }

    fn allocate(self: &Arc<Self>, device: u32, len: u64, kind: FakeMemory) -> FakeAllocation {
        self.run(|state, shared| {
            let object = shared.create(state, device, len, 0, 0).expect(ROOM);
            FakeAllocation { process: self.clone(), addr: state.place(object, kind).expect(ROOM), len, pool: None }
        })
    }

    /// `cuMemSetAccess` for GPU 0 and the VMM handle at `addr`.
    pub fn set_access(&self, addr: u64, to: MemAccess) {
        let access = BTreeSet::from_iter((to != MemAccess::None).then_some(0));
        let kind = FakeMemory::Vmm { access, is_read_only: to == MemAccess::Read };
        self.run(|state, _| state.region(addr).expect("it is mapped").kind = kind);
    }

    /// `cudaSetDevice`, for the calling thread.
    pub fn set_device(&self, device: u32) {
        self.run(|state, _| state.thread().device = Some(device));
    }

    /// Whether a kernel on `device` could write at `addr`.
    pub fn kernel_may_write(&self, device: u32, addr: u64) -> bool {
        self.run(|state, _| state.access(device, addr) == MemAccess::ReadWrite)
    }

    /// `cuDevicePrimaryCtxSetFlags`
    pub fn preset_flags(&self, device: u32, flags: u32) {
        self.run(|state, _| state.contexts.entry(device).or_default().flags = flags);
    }

    /// The flags of a device's primary context.
    pub fn flags(&self, device: u32) -> u32 {
        self.run(|state, _| state.contexts.entry(device).or_default().flags)
    }

    /// Whether the allocation at `addr` has the sync-memops attribute.
    pub fn has_sync_memops(&self, addr: u64) -> bool {
        self.run(|state, _| state.region(addr).is_ok_and(|region| region.sync_memops))
    }

    /// Whether a kernel on `device` could read at `addr`. Host memory is mapped by whole pages.
    pub fn kernel_may_access(&self, device: u32, addr: u64) -> bool {
        let page = crate::sys::page_size();
        self.run(|state, _| {
            let on_its_page = |base: u64, len: u64| (base / page..=(base + len - 1) / page).contains(&(addr / page));
            state.may_access(device, addr)
                || state
                    .regions
                    .values()
                    .any(|r| matches!(r.kind, FakeMemory::Registered { .. }) && on_its_page(r.base, r.len))
        })
    }

    /// The release threshold of a pool.
    pub fn release_threshold(&self, pool: RawPool) -> Option<u64> {
        self.run(|state, _| state.pool(pool.0).ok().map(|pool| pool.threshold))
    }
}

//! The fake's implementation of [`Driver`].

use std::collections::BTreeSet;
use std::ffi::{CStr, c_void};
use std::os::fd::OwnedFd;

use super::pages::{self, PageSpan};
use super::rules::{check_copy, h100, require, valid};
use super::state::{FakeMemory, ProcessState};
use super::{GRANULE, Process, lock, unique};
use crate::sys::cuda::{
    Attribute, Code, Driver, DriverResult, Location, MemAccess, Opaque, PeerAttribute, PhysicalProperties, PointerInfo,
    RawContext, RawFunction, RawModule, RawPhysical, RawPool, RawStream, Shareable, ShareableRef, Sharing,
};
use crate::sys::page_size;

// SAFETY: every address that it returns is of host memory that stays mapped until it is given back.
unsafe impl Driver for Process {
    fn version(&self) -> DriverResult<u32> {
        self.act("cuDriverGetVersion", |_, _| Ok(13_000))
    }

    fn device_count(&self) -> DriverResult<u32> {
        self.act("cuDeviceGetCount", |state, _| Ok(state.visible.len() as u32))
    }

    fn device_name(&self, device: u32) -> DriverResult<String> {
        self.act("cuDeviceGetName", |state, _| state.gpu(device).map(|_| "fake GPU".into()))
    }

    fn device_uuid(&self, device: u32) -> DriverResult<[u8; 16]> {
        self.act("cuDeviceGetUuid", |state, _| state.gpu(device).map(|gpu| self.machine.uuid(gpu)))
    }

    fn attribute(&self, device: u32, attribute: Attribute) -> DriverResult<i32> {
        self.act("cuDeviceGetAttribute", |state, _| {
            let gpu = state.gpu(device)?;
            let changed = self.machine.hardware.attributes.get(&attribute).copied();
            changed.unwrap_or(Some(h100(attribute, gpu))).ok_or(Code::INVALID_VALUE)
        })
    }

    fn peer_attribute(&self, device: u32, peer: u32, attribute: PeerAttribute) -> DriverResult<bool> {
        self.act("cuDeviceGetP2PAttribute", |state, _| {
            let hardware = &self.machine.hardware;
            require(state.gpu(device)? != state.gpu(peer)?, Code::INVALID_DEVICE)?;
            Ok(hardware.peer_access && (attribute == PeerAttribute::Access || hardware.native_atomics))
        })
    }

    fn native_atomics_by_uuid(&self, device: [u8; 16], peer: [u8; 16]) -> crate::Result<bool> {
        let hardware = &self.machine.hardware;
        let is_here = |uuid| (0..hardware.devices).any(|gpu| self.machine.uuid(gpu) == uuid);
        Ok(self.act("nvmlDeviceGetP2PStatus", |_, _| {
            require(is_here(device) && is_here(peer), Code::NOT_FOUND)?;
            Ok(hardware.peer_access && hardware.native_atomics)
        })?)
    }

    fn current_device(&self) -> DriverResult<Option<u32>> {
        self.act("cuCtxGetDevice", |state, _| Ok(state.device().ok()))
    }

    fn retain_primary_context(&self, device: u32) -> DriverResult<RawContext> {
        self.act("cuDevicePrimaryCtxRetain", |state, _| {
            state.gpu(device)?;
            state.contexts.entry(device).or_default().retains += 1;
            Ok(RawContext(u64::from(device) + 1))
        })
    }

    unsafe fn release_primary_context(&self, device: u32) -> DriverResult {
        self.undo("cuDevicePrimaryCtxRelease", |state, _| {
            let context = state.contexts.entry(device).or_default();
            context.retains = context.retains.checked_sub(1).ok_or(Code::INVALID_CONTEXT)?;
            Ok(())
        })
    }

    unsafe fn push_context(&self, context: RawContext) -> DriverResult {
        self.act("cuCtxPushCurrent", |state, _| {
            let device = context.0 as u32 - 1;
            require(state.contexts.get(&device).is_some_and(|context| context.retains > 0), Code::INVALID_CONTEXT)?;
            state.thread().contexts.push(device);
            Ok(())
        })
    }

    fn pop_context(&self) -> DriverResult {
        self.undo("cuCtxPopCurrent", |state, _| state.thread().contexts.pop().map(drop).ok_or(Code::INVALID_CONTEXT))
    }

    fn context_flags(&self) -> DriverResult<u32> {
        self.act("cuCtxGetFlags", |state, _| Ok(state.context()?.flags))
    }

    fn set_context_flags(&self, flags: u32) -> DriverResult {
        self.act("cuCtxSetFlags", |state, _| state.context().map(|context| context.flags = flags))
    }

    unsafe fn enable_peer_access(&self, peer: RawContext) -> DriverResult {
        self.act("cuCtxEnablePeerAccess", |state, _| {
            let (device, peer) = (state.device()?, peer.0 as u32 - 1);
            self.check_reach(state, device, state.gpu(peer)?)?;
            require(state.context()?.peers.insert(peer), Code::PEER_ACCESS_ALREADY_ENABLED)
        })
    }

    fn exchange_capture_mode(&self, mode: u32) -> DriverResult<u32> {
        let call = "cuThreadExchangeStreamCaptureMode";
        let exchange =
            |state: &mut ProcessState, _: &mut _| Ok(std::mem::replace(&mut state.thread().capture_mode, mode));
        if mode == 0 { self.undo(call, exchange) } else { self.act(call, exchange) }
    }

    fn create_stream(&self, _: i32) -> DriverResult<RawStream> {
        self.act("cuStreamCreate", |state, _| {
            state.device()?;
            let stream = unique();
            state.streams.insert(stream);
            Ok(RawStream(stream))
        })
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult {
        self.undo("cuStreamDestroy", |state, _| require(state.streams.remove(&stream.0), Code::INVALID_HANDLE))
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        self.act("cuStreamSynchronize", |state, _| state.check_stream(stream.0))
    }

    unsafe fn copy_async(&self, dst: u64, src: u64, len: u64, stream: RawStream) -> DriverResult {
        self.act("cuMemcpyAsync", |state, _| {
            state.check_stream(stream.0).and(check_copy(state, dst, len)).and(check_copy(state, src, len))
        })?;
        // SAFETY: `Driver` requires both ranges to be valid, and the fake's device memory is host memory.
        unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, len as usize) };
        Ok(())
    }

    unsafe fn load_module(&self, image: &[u8], log: &mut String) -> DriverResult<RawModule> {
        self.act("cuModuleLoadDataEx", |state, _| {
            state.device()?;
            if !image.starts_with(b"\x7fELF") && !String::from_utf8_lossy(image).contains(".version") {
                *log = "fatal: missing .version directive".into();
                return Err(Code::INVALID_PTX);
            }
            let module = unique();
            state.modules.insert(module);
            Ok(RawModule(module))
        })
    }

    unsafe fn unload_module(&self, module: RawModule) -> DriverResult {
        self.undo("cuModuleUnload", |state, _| require(state.modules.remove(&module.0), Code::INVALID_HANDLE))
    }

    unsafe fn load_function(&self, module: RawModule, name: &CStr) -> DriverResult<RawFunction> {
        let name = name.to_string_lossy().into_owned();
        let defined = lock(&self.script).kernels.contains_key(&name);
        self.act("cuModuleGetFunction", |state, _| {
            require(state.modules.contains(&module.0), Code::INVALID_HANDLE).and(require(defined, Code::NOT_FOUND))?;
            let function = unique();
            state.functions.insert(function, (module.0, name));
            Ok(RawFunction(function))
        })
    }

    unsafe fn launch(
        &self,
        function: RawFunction,
        stream: RawStream,
        grid: u32,
        block: u32,
        arguments: &mut [*mut c_void],
    ) -> DriverResult {
        let name = self.act("cuLaunchKernel", |state, _| {
            state.check_stream(stream.0).and(valid(grid > 0 && (1..=1024).contains(&block)))?;
            let loaded = state.functions.get(&function.0).filter(|(module, _)| state.modules.contains(module));
            loaded.map(|(_, name)| name.clone()).ok_or(Code::INVALID_HANDLE)
        })?;
        let kernel = lock(&self.script).kernels[&name].clone();
        kernel(arguments);
        Ok(())
    }

    fn alloc(&self, len: u64) -> DriverResult<u64> {
        self.allocate_as("cuMemAlloc", len, FakeMemory::Legacy)
    }

    unsafe fn free(&self, addr: u64) -> DriverResult {
        let freeable = |kind: &FakeMemory| {
            matches!(kind, FakeMemory::Legacy | FakeMemory::Pool { .. } | FakeMemory::PoolImport { .. })
        };
        self.undo("cuMemFree", |state, shared| state.remove(shared, addr, freeable))
    }

    fn alloc_pinned(&self, len: u64) -> DriverResult<u64> {
        self.allocate_as("cuMemHostAlloc", len, FakeMemory::Pinned)
    }

    unsafe fn free_pinned(&self, addr: u64) -> DriverResult {
        self.undo("cuMemFreeHost", |state, shared| state.remove(shared, addr, |kind| *kind == FakeMemory::Pinned))
    }

    unsafe fn register_host(&self, addr: u64, len: u64) -> DriverResult {
        self.register_as(addr, len, false)
    }

    unsafe fn register_read_only(&self, addr: u64, len: u64) -> DriverResult {
        self.register_as(addr, len, true)
    }

    unsafe fn register_io(&self, addr: u64, len: u64) -> DriverResult {
        self.register_as(addr, len, false)
    }

    unsafe fn unregister_host(&self, addr: u64) -> DriverResult {
        self.undo("cuMemHostUnregister", |state, shared| {
            state.remove(shared, addr, |kind| matches!(kind, FakeMemory::Registered { .. }))
        })
    }

    fn pointer_info(&self, addr: u64) -> DriverResult<Option<PointerInfo>> {
        self.act("cuPointerGetAttributes", |state, _| {
            let reservation = state.reservations.values().find(|span| span.holds(addr, 1)).map(|s| (s.addr, s.len));
            let Ok(base) = state.region(addr).map(|region| region.base) else { return Ok(None) };
            let region = &state.regions[&base];
            let on_gpu = region.object.as_ref().filter(|_| region.kind != FakeMemory::Pinned);
            let hidden = if self.machine.hardware.drops_fabric_bit { Sharing::Fabric as u32 } else { 0 };
            Ok(Some(PointerInfo {
                location: on_gpu.map_or(Location::Host, |object| Location::Device(state.home(object).unwrap_or(0))),
                managed: region.kind == FakeMemory::Managed,
                pool: match region.kind {
                    FakeMemory::Pool { handle } | FakeMemory::PoolImport { handle } => Some(RawPool(handle)),
                    _ => None,
                },
                buffer_id: region.buffer_id,
                legacy_ipc: region.kind == FakeMemory::Legacy,
                handle_types: on_gpu.map_or(0, |object| object.handle_types) & !hidden,
                device_pointer: addr,
                range: reservation.unwrap_or((region.base, region.len)),
            }))
        })
    }

    fn pointer_access(&self, addr: u64) -> DriverResult<MemAccess> {
        self.act("cuPointerGetAttribute", |state, _| state.device().map(|device| state.access(device, addr)))
    }

    fn address_range(&self, addr: u64) -> DriverResult<(u64, u64)> {
        self.act("cuMemGetAddressRange", |state, _| {
            state.device()?;
            state.region(addr).map(|region| (region.base, region.len)).or(Err(Code::NOT_FOUND))
        })
    }

    fn set_sync_memops(&self, addr: u64) -> DriverResult {
        self.act("cuPointerSetAttribute", |state, _| {
            let region = state.region(addr)?;
            require(!matches!(region.kind, FakeMemory::Vmm { .. }), Code::NOT_SUPPORTED)
                .map(|()| region.sync_memops = true)
        })
    }

    fn export_dma_buf(&self, addr: u64, len: u64, over_pcie: bool) -> DriverResult<OwnedFd> {
        self.act("cuMemGetHandleForAddressRange", |state, shared| {
            state.device().and(valid(len > 0 && (addr | len).is_multiple_of(page_size())))?;
            let (_, region) = state.regions.range(..addr + len).next_back().ok_or(Code::INVALID_VALUE)?;
            if region.kind == FakeMemory::Managed {
                shared.violations.push("dma-buf export of managed memory".into());
            }
            let exportable =
                matches!(region.kind, FakeMemory::Legacy | FakeMemory::Vmm { .. }) && region.base + region.len > addr;
            let object = region.object.as_ref().filter(|_| exportable).ok_or(Code::INVALID_VALUE)?;
            shared.publish(object);
            // The model NIC and the fake one read what was exported from the file.
            let (mut file, range) = (pages::file(object.id)?, [addr, len, over_pcie.into()].map(u64::to_ne_bytes));
            std::io::Write::write_all(&mut file, range.as_flattened()).map_err(|_| Code::OPERATING_SYSTEM)?;
            Ok(file.into())
        })
    }

    fn export_legacy(&self, base: u64) -> DriverResult<Opaque> {
        self.act("cuIpcGetMemHandle", |state, shared| {
            state.device()?;
            let region = state.regions.get(&base).filter(|region| region.kind == FakeMemory::Legacy);
            Ok(shared.publish(region.and_then(|region| region.object.as_ref()).ok_or(Code::INVALID_VALUE)?))
        })
    }

    fn open_legacy(&self, handle: &Opaque) -> DriverResult<u64> {
        self.act("cuIpcOpenMemHandle", |state, shared| {
            let (device, object) = (state.device()?, shared.find(ShareableRef::Fabric(handle))?);
            require(object.process != self.id, Code::INVALID_CONTEXT)
                .and(self.check_reach(state, device, object.gpu))?;
            for region in state.regions.values_mut().filter(|r| r.object.as_ref().is_some_and(|o| o.id == object.id)) {
                if let FakeMemory::LegacyImport { device: opener, opens } = &mut region.kind
                    && *opener == device
                {
                    *opens += 1;
                    return Ok(region.base);
                }
            }
            state.place(object, FakeMemory::LegacyImport { device, opens: 1 })
        })
    }

    unsafe fn close_legacy(&self, base: u64) -> DriverResult {
        self.undo("cuIpcCloseMemHandle", |state, shared| {
            if let FakeMemory::LegacyImport { opens: opens @ 2.., .. } = &mut state.region(base)?.kind {
                *opens -= 1;
                return Ok(());
            }
            state.remove(shared, base, |kind| matches!(kind, FakeMemory::LegacyImport { .. }))
        })
    }

    fn granularity(&self, properties: PhysicalProperties) -> DriverResult<u64> {
        self.act("cuMemGetAllocationGranularity", |state, _| state.gpu(properties.device).map(|_| GRANULE))
    }

    fn create_physical(&self, len: u64, properties: PhysicalProperties) -> DriverResult<RawPhysical> {
        self.act("cuMemCreate", |state, shared| {
            let hardware = &self.machine.hardware;
            valid(len > 0 && len.is_multiple_of(GRANULE))?;
            valid(!properties.rdma || hardware.attributes.get(&Attribute::RdmaWithVmm).is_none_or(|&v| v == Some(1)))?;
            require(!Sharing::Fabric.is_in(properties.handle_types) || hardware.imex, Code::NOT_PERMITTED)?;
            let object = shared.create(state, properties.device, len, properties.handle_types, 0)?;
            Ok(RawPhysical(state.hold(object)))
        })
    }

    fn retain_physical(&self, addr: u64) -> DriverResult<RawPhysical> {
        self.act("cuMemRetainAllocationHandle", |state, _| {
            let region = state.region(addr)?;
            let object = region.object.clone().filter(|_| matches!(region.kind, FakeMemory::Vmm { .. }));
            Ok(RawPhysical(state.hold(object.ok_or(Code::INVALID_VALUE)?)))
        })
    }

    unsafe fn release_physical(&self, physical: RawPhysical) -> DriverResult {
        self.undo("cuMemRelease", |state, _| {
            state.physicals.get_mut(&physical.0).ok_or(Code::INVALID_VALUE)?.1 -= 1;
            state.physicals.retain(|_, (_, references)| *references > 0);
            Ok(())
        })
    }

    unsafe fn describe_physical(&self, physical: RawPhysical) -> DriverResult<(Location, u32)> {
        self.act("cuMemGetAllocationPropertiesFromHandle", |state, _| {
            state
                .physical(physical.0)
                .map(|object| (Location::Device(state.home(object).unwrap_or(0)), object.handle_types))
        })
    }

    unsafe fn export_physical(&self, physical: RawPhysical, sharing: Sharing) -> DriverResult<Shareable> {
        self.act("cuMemExportToShareableHandle", |state, shared| {
            shared.export(state.physical(physical.0)?, sharing, self.machine.hardware.imex)
        })
    }

    fn import_physical(&self, shareable: ShareableRef<'_>) -> DriverResult<RawPhysical> {
        self.act("cuMemImportFromShareableHandle", |state, shared| Ok(RawPhysical(state.hold(shared.find(shareable)?))))
    }

    fn reserve(&self, len: u64, align: u64) -> DriverResult<u64> {
        self.act("cuMemAddressReserve", |state, _| {
            valid(len > 0 && len.is_multiple_of(GRANULE) && (align == 0 || align.is_power_of_two()))?;
            let span = PageSpan::new(len, align.max(GRANULE))?;
            Ok(state.reservations.entry(span.addr).or_insert(span).addr)
        })
    }

    unsafe fn unreserve(&self, addr: u64, len: u64) -> DriverResult {
        self.undo("cuMemAddressFree", |state, _| {
            valid(state.reservations.get(&addr).is_some_and(|span| span.len == len))?;
            valid(state.regions.range(addr..addr + len).next().is_none())?;
            state.reservations.remove(&addr);
            Ok(())
        })
    }

    unsafe fn map(&self, addr: u64, len: u64, physical: RawPhysical) -> DriverResult {
        self.act("cuMemMap", |state, _| {
            let object = state.physical(physical.0)?.clone();
            valid(len == object.len && addr.is_multiple_of(GRANULE))?;
            valid(state.region(addr).is_err() && state.regions.range(addr..addr + len).next().is_none())?;
            let span = state.reservations.values().find(|span| span.holds(addr, len)).ok_or(Code::INVALID_VALUE)?;
            span.show(addr, len, Some(&object.file));
            state.insert(addr, len, FakeMemory::Vmm { access: BTreeSet::new(), is_read_only: false }, Some(object));
            Ok(())
        })
    }

    unsafe fn unmap(&self, addr: u64, len: u64) -> DriverResult {
        self.undo("cuMemUnmap", |state, shared| {
            valid(state.region(addr)?.len == len)?;
            state.remove(shared, addr, |kind| matches!(kind, FakeMemory::Vmm { .. }))?;
            state.reservations.values().filter(|span| span.holds(addr, len)).for_each(|s| s.show(addr, len, None));
            Ok(())
        })
    }

    fn grant_access(&self, addr: u64, len: u64, device: u32) -> DriverResult {
        self.act("cuMemSetAccess", |state, _| {
            let mut next = addr;
            while next < addr + len {
                let object = state.regions.get(&next).and_then(|region| region.object.as_ref());
                self.check_reach(state, device, object.ok_or(Code::INVALID_VALUE)?.gpu)?;
                let region = state.region(next)?;
                let FakeMemory::Vmm { access, .. } = &mut region.kind else { return Err(Code::INVALID_VALUE) };
                access.insert(device);
                next += region.len;
            }
            valid(next == addr + len)
        })
    }

    fn access(&self, addr: u64, device: u32) -> DriverResult<MemAccess> {
        self.act("cuMemGetAccess", |state, _| Ok(state.access(device, addr)))
    }

    fn create_pool(&self, device: u32, sharing: Sharing) -> DriverResult<RawPool> {
        self.act("cuMemPoolCreate", |state, shared| {
            let object = shared.create(state, device, 0, sharing as u32, 0)?;
            Ok(RawPool(state.add_pool(object, false)))
        })
    }

    unsafe fn destroy_pool(&self, pool: RawPool) -> DriverResult {
        self.undo("cuMemPoolDestroy", |state, shared| {
            if state.regions.values().any(|region| region.kind == FakeMemory::PoolImport { handle: pool.0 }) {
                shared.violations.push("an imported pool was destroyed before its allocations".into());
            }
            state.pools.remove(&pool.0).map(drop).ok_or(Code::INVALID_VALUE)
        })
    }

    unsafe fn set_release_threshold(&self, pool: RawPool, bytes: u64) -> DriverResult {
        self.act("cuMemPoolSetAttribute", |state, _| state.pool(pool.0).map(|pool| pool.threshold = bytes))
    }

    unsafe fn set_pool_access(&self, pool: RawPool, device: u32, allowed: bool) -> DriverResult {
        self.act("cuMemPoolSetAccess", |state, _| {
            let home = state.pool(pool.0)?.object.gpu;
            self.check_reach(state, device, home)?;
            require(allowed || state.gpu(device)? != home, Code::INVALID_DEVICE)?;
            let pool = state.pool(pool.0)?;
            pool.access.retain(|&other| other != device);
            pool.access.extend(allowed.then_some(device));
            Ok(())
        })
    }

    unsafe fn alloc_async(&self, handle: RawPool, len: u64, stream: RawStream) -> DriverResult<u64> {
        self.act("cuMemAllocFromPoolAsync", |state, shared| {
            state.check_stream(stream.0).and(valid(len > 0 && !state.pool(handle.0)?.imported))?;
            let pool = state.pool(handle.0)?.object.clone();
            let device = state.home(&pool).ok_or(Code::INVALID_DEVICE)?;
            let object = shared.create(state, device, len, pool.handle_types, pool.id)?;
            state.place(object, FakeMemory::Pool { handle: handle.0 })
        })
    }

    unsafe fn free_async(&self, addr: u64, stream: RawStream) -> DriverResult {
        self.undo("cuMemFreeAsync", |state, shared| {
            state.check_stream(stream.0)?;
            state.remove(shared, addr, |kind| matches!(kind, FakeMemory::Pool { .. } | FakeMemory::PoolImport { .. }))
        })
    }

    unsafe fn export_pool(&self, pool: RawPool, sharing: Sharing) -> DriverResult<Shareable> {
        self.act("cuMemPoolExportToShareableHandle", |state, shared| {
            shared.export(&state.pool(pool.0)?.object, sharing, self.machine.hardware.imex)
        })
    }

    fn import_pool(&self, shareable: ShareableRef<'_>) -> DriverResult<RawPool> {
        self.act("cuMemPoolImportFromShareableHandle", |state, shared| {
            Ok(RawPool(state.add_pool(shared.find(shareable)?, true)))
        })
    }

    fn export_pool_pointer(&self, base: u64) -> DriverResult<Opaque> {
        self.act("cuMemPoolExportPointer", |state, shared| {
            let object = state.regions.get(&base).and_then(|region| region.object.as_ref());
            let of_a_shared_pool = object.filter(|object| shared.exports.contains_key(&object.pool));
            Ok(shared.publish(of_a_shared_pool.ok_or(Code::INVALID_VALUE)?))
        })
    }

    unsafe fn import_pool_pointer(&self, pool: RawPool, pointer: &Opaque) -> DriverResult<u64> {
        self.act("cuMemPoolImportPointer", |state, shared| {
            let object = shared.find(ShareableRef::Fabric(pointer))?;
            valid(state.pool(pool.0)?.object.id == object.pool)?;
            state.place(object, FakeMemory::PoolImport { handle: pool.0 })
        })
    }
}

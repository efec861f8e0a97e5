//! The suite's kernels on the GPUs, which are named by ordinal.
//!
//! Loading and freeing wait for running kernels, so all is loaded before a GPU's first context, and nothing is freed.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, JoinHandle};

use peal::internals::cuda::{self, Gpu, Module, RawFunction, Stream};
use peal::internals::memory::MemoryBlock;
use peal::{Error, Mode, Result, Status};
use peal_device::internals::sys::Order;
use peal_test_kernels::{Job, Level, Mailbox, Report, Shape, Step};

use super::running::job;
use crate::protocol::Obstacle;

const SLOT_BYTES: u64 = 4 << 20;
const IDLE_KERNEL: &str = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }\n";

static GPUS: Mutex<BTreeMap<u32, Result<Arc<Gpu>>>> = Mutex::new(BTreeMap::new());
static KERNELS: Mutex<BTreeMap<u32, Result<[RawFunction; 3]>>> = Mutex::new(BTreeMap::new());
static IDLE_SLOTS: Mutex<Vec<Slot>> = Mutex::new(Vec::new());

pub fn open(ordinal: u32) -> Result<Arc<Gpu>> {
    GPUS.lock().unwrap().entry(ordinal).or_insert_with(|| Gpu::open(cuda::load()?, ordinal, Mode::No)).clone()
}

/// The first GPU's name, the GPUs that ranks take in turn, and those of them that can map each other's memory.
pub fn find() -> Result<(String, Vec<u32>, Vec<u32>)> {
    let gpu = open(0)?;
    let for_ranks = |must_map| cuda::gpus_for_ranks(&**gpu.driver(), must_map);
    Ok((gpu.name().into(), for_ranks(false)?, for_ranks(true)?))
}

/// A function of the driver that peal has no use for.
///
/// # Safety
/// `F` is its type.
pub unsafe fn driver_function<F: Copy>(name: &str) -> F {
    // SAFETY: peal has loaded this library already.
    static DRIVER: LazyLock<libloading::Library> =
        LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1").unwrap() });
    // SAFETY: the caller's promise; the library is never closed.
    *unsafe { DRIVER.get::<F>(name) }.unwrap()
}

pub fn check(call: &str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::new(Status::Driver, format_args!("{call} gave {code}"))) }
}

pub fn free_bytes(ordinal: u32) -> Result<u64> {
    let (gpu, mut free, mut total) = (open(ordinal)?, 0, 0);
    let _entered = gpu.enter()?;
    // SAFETY: this is the function's type, and both outputs are live.
    let code = unsafe {
        driver_function::<unsafe extern "C" fn(&mut u64, &mut u64) -> u32>("cuMemGetInfo_v2")(&mut free, &mut total)
    };
    check("cuMemGetInfo", code).map(|()| free)
}

/// The suite's kernels on that GPU, which the first call loads.
pub fn prepare(ordinal: u32) -> Result<[RawFunction; 3]> {
    KERNELS.lock().unwrap().entry(ordinal).or_insert_with(|| load_kernels(&open(ordinal)?)).clone()
}

fn load_kernels(gpu: &Arc<Gpu>) -> Result<[RawFunction; 3]> {
    let folder = std::env::var_os("PEAL_TEST_PTX_DIR").map_or("target/ptx".into(), PathBuf::from);
    let path = folder.join("conformance.ptx");
    let remedy = format!("reading {}, which `cargo xtask ptx conformance` builds", path.display());
    let ptx = std::fs::read(&path).map_err(|error| Error::from(error).during(remedy))?;
    let (_entered, driver, mut log) = (gpu.enter()?, gpu.driver(), String::new());
    // A bundle has them assembled for one architecture, which saves the driver many seconds.
    let cubin = std::fs::read(path.with_extension("sm_90.cubin")).ok();
    // SAFETY: the cubin is as ptxas wrote it, any PTX text will do, and the module is never unloaded.
    let kernels = unsafe {
        let assembled = cubin.and_then(|cubin| driver.load_module(&cubin, &mut String::new()).ok());
        let module = assembled.map_or_else(|| driver.load_module(&ptx, &mut log), Ok);
        let module = module.map_err(|error| Error::from(error).during(&log))?;
        let load = |name| driver.load_function(module, name);
        [load(c"run_threads")?, load(c"run_warps")?, load(c"run_blocks")?]
    };
    // A kernel's first launch may have to grow the stacks, which waits for running kernels too.
    let shape = Shape { level: Level::Block, teams: 1, block: [32, 1, 1], absent_lanes: 0, absent_warps: 0 };
    let slots = kernels.repeat(3).into_iter().map(|kernel| Slot::launch_kernel(gpu, kernel, shape, &[], &[0, 0]));
    let slots: Vec<_> = slots.collect();
    slots.into_iter().try_for_each(|slot| slot?.join().map(drop))?;
    Ok(kernels)
}

/// What one launch needs. It is used again by a later one.
pub struct Slot {
    stream: Stream,
    /// The job, its steps and their starts.
    memory: MemoryBlock,
    mailbox: MemoryBlock,
}

impl Slot {
    fn take(gpu: &Arc<Gpu>) -> Result<Self> {
        let idle = IDLE_SLOTS.lock().unwrap().extract_if(.., |slot| Arc::ptr_eq(slot.stream.gpu(), gpu)).next();
        idle.map(Ok).unwrap_or_else(|| {
            let (memory, mailbox) =
                (MemoryBlock::device(gpu, SLOT_BYTES, 256, Mode::No)?, MemoryBlock::pinned(gpu, 4096)?);
            Ok(Self { stream: Stream::new(gpu)?, memory, mailbox })
        })
    }

    pub fn launch(ordinal: u32, shape: Shape, steps: &[Step], starts: &[u32]) -> Result<Self> {
        let level = if shape.level == Level::Warpgroup { Level::Block } else { shape.level };
        Self::launch_kernel(&open(ordinal)?, prepare(ordinal)?[level as usize], shape, steps, starts)
    }

    fn launch_kernel(
        gpu: &Arc<Gpu>,
        kernel: RawFunction,
        shape: Shape,
        steps: &[Step],
        starts: &[u32],
    ) -> Result<Self> {
        type Pointers = *mut *mut c_void;
        type Launch = unsafe extern "C" fn(u64, u32, u32, u32, u32, u32, u32, u32, u64, Pointers, Pointers) -> u32;

        let slot = Self::take(gpu)?;
        slot.mailbox().mark.store(0, Order::SysRelaxed);
        slot.mailbox().gate.store(0, Order::SysRelaxed);
        let mut job_at = slot.memory.addr();
        let steps_at = job_at + size_of::<Job>() as u64;
        let starts_at = steps_at + size_of_val(steps) as u64;
        assert!(starts_at + size_of_val(starts) as u64 <= job_at + SLOT_BYTES, "the programs are too long");
        let job = job(shape, steps_at, starts_at, slot.mailbox.addr());
        let (grid, [x, y, z]) = (shape.teams.div_ceil(shape.teams_and_span().0), shape.block);
        let _entered = gpu.enter()?;
        // SAFETY: the three parts fit the slot, which outlives the kernel; that takes the job's address alone.
        let code = unsafe {
            gpu.copy(job_at, &raw const job as u64, size_of::<Job>() as u64)?;
            gpu.copy(steps_at, steps.as_ptr() as u64, size_of_val(steps) as u64)?;
            gpu.copy(starts_at, starts.as_ptr() as u64, size_of_val(starts) as u64)?;
            let mut arguments = [(&raw mut job_at).cast()];
            let launch = driver_function::<Launch>("cuLaunchKernel");
            launch(kernel.0, grid, 1, 1, x, y, z, 0, slot.stream.raw().0, arguments.as_mut_ptr(), null_mut())
        };
        check("cuLaunchKernel", code).map(|()| slot)
    }

    pub fn mailbox(&self) -> &Mailbox {
        // SAFETY: the block is pinned host memory that holds nothing else.
        unsafe { &*(self.mailbox.addr() as *const Mailbox) }
    }

    pub fn join(self) -> Result<Report> {
        self.stream.synchronize()?;
        let mut report = Report::default();
        // SAFETY: a job begins with its report.
        unsafe { self.stream.gpu().copy(&raw mut report as u64, self.memory.addr(), size_of::<Report>() as u64) }?;
        IDLE_SLOTS.lock().unwrap().push(self);
        Ok(report)
    }
}

/// Starts a thread on a call that returns only when the running kernels have ended.
pub fn obstruct(ordinal: u32, obstacle: Obstacle) -> Result<JoinHandle<Result<()>>> {
    let gpu = open(ordinal)?;
    let (block, stream) = (MemoryBlock::device(&gpu, 4 << 20, 256, Mode::No)?, Stream::new(&gpu)?);
    Ok(thread::spawn(move || match obstacle {
        Obstacle::Free => block.free(),
        Obstacle::FirstLaunch => {
            // Unloading and freeing would block as well, and be taken for the launch.
            std::mem::forget(block);
            // SAFETY: any PTX text will do.
            let kernel = Box::leak(Box::new(unsafe { Module::load(&gpu, IDLE_KERNEL.as_bytes()) }?.kernel("idle")?));
            // SAFETY: the kernel takes nothing and touches nothing.
            unsafe { kernel.launch(stream.raw(), 1, 1, &mut []) }?;
            stream.synchronize()
        }
    }))
}

//! What an application does with the driver by itself.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use libloading::Library;
use peal::Sharing;
use peal::internals::cuda::{Gpu, Kernel, Module, PhysicalProperties, Stream};
use peal::internals::memory::MemoryBlock;

/// Waits up to 5 s for the first word at `gate` to be set, copies it to the second, and then writes at `target`.
const SPIN: &str = "
.version 7.0
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 gate, .param .u64 target) {
    .reg .u64 %gate, %target, %end, %now, %seen;
    .reg .pred %again;
    ld.param.u64 %gate, [gate];
    ld.param.u64 %target, [target];
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 5000000000;
AGAIN:
    ld.volatile.global.u64 %seen, [%gate];
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %again, %now, %end;
    setp.eq.and.u64 %again, %seen, 0, %again;
    @%again bra AGAIN;
    st.global.u64 [%gate + 8], %seen;
    st.global.u64 [%target], %seen;
    ret;
}";

/// Calls a function of the driver whose arguments are all words, and asserts that it succeeds.
macro_rules! call {
    ($name:literal, $($argument:expr),*) => {{
        // SAFETY: callers pass the function's arguments, each of which travels in one register.
        let code = unsafe {
            let function = DRIVER.get::<unsafe extern "C" fn($(call!(@word $argument)),*) -> u32>($name).unwrap();
            function($($argument as u64),*)
        };
        assert_eq!(code, 0, $name);
    }};
    (@word $argument:expr) => { u64 };
}

// SAFETY: peal has loaded this library already.
static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

pub fn free_bytes(gpu: &Gpu) -> u64 {
    let (_entered, mut free, mut total) = (gpu.enter().unwrap(), 0_u64, 0_u64);
    call!("cuMemGetInfo_v2", &raw mut free, &raw mut total);
    free
}

/// Captures what `work` launches on `stream`, in global mode, and gives the graph's number of nodes.
pub fn capture(stream: &Stream, work: impl FnOnce()) -> u64 {
    let (mut graph, mut nodes) = (0_u64, 0_u64);
    call!("cuStreamBeginCapture_v2", stream.raw().0, 0);
    work();
    call!("cuStreamEndCapture", stream.raw().0, &raw mut graph);
    call!("cuGraphGetNodes", graph, 0, &raw mut nodes);
    nodes
}

/// Adjacent VMM handles that can be exported by descriptor. They are left to the end of the process.
pub fn map_handles(gpu: &Gpu, count: u64, len: u64) -> u64 {
    let (driver, _entered) = (gpu.driver(), gpu.enter().unwrap());
    let properties = PhysicalProperties { device: gpu.ordinal(), handle_types: Sharing::Fd as u32, rdma: false };
    let start = driver.reserve(count * len, 0).unwrap();
    for index in 0..count {
        let physical = driver.create_physical(len, properties).unwrap();
        // SAFETY: the handle and the reservation were just made.
        unsafe { driver.map(start + index * len, len, physical).and(driver.release_physical(physical)) }.unwrap();
    }
    driver.grant_access(start, count * len, gpu.ordinal()).unwrap();
    start
}

/// A kernel that runs until the host tells it to end.
pub struct Spinner {
    kernel: Kernel,
    stream: Stream,
    gate: MemoryBlock,
}

impl Spinner {
    pub fn new(gpu: &Arc<Gpu>) -> Self {
        // SAFETY: the image is PTX.
        let kernel = unsafe { Module::load(gpu, SPIN.as_bytes()) }.unwrap().kernel("spin").unwrap();
        Self { kernel, stream: Stream::new(gpu).unwrap(), gate: MemoryBlock::pinned(gpu, 16).unwrap() }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Starts the kernel, which writes a word at `target` as it ends.
    pub fn launch(&self, mut target: u64) {
        let mut gate = self.gate.addr();
        // SAFETY: the arguments suit the kernel. A target that is gone makes it fault, which is what is tested.
        unsafe { self.kernel.launch(self.stream.raw(), 1, 1, &mut [(&raw mut gate).cast(), (&raw mut target).cast()]) }
            .unwrap();
    }

    /// Asserts that `wait` lasts as long as the running kernel, and does not hold up `meanwhile`.
    pub fn assert_is_awaited(&self, wait: impl FnOnce() + Send, meanwhile: impl FnOnce()) {
        // SAFETY: the gate is two words of host memory.
        let [gate, seen] = unsafe { &*(self.gate.addr() as *const [AtomicU64; 2]) };
        std::thread::scope(|scope| {
            let waiter = scope.spawn(wait);
            std::thread::sleep(Duration::from_millis(300));
            assert!(!waiter.is_finished(), "it did not wait for the kernel");
            meanwhile();
            gate.store(1, Ordering::Relaxed);
        });
        self.stream.synchronize().unwrap();
        assert_eq!(seen.load(Ordering::Relaxed), 1, "this thread was held up until the kernel timed out");
    }
}

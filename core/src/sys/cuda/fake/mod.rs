//! A stand-in for the CUDA driver, for tests.
//!
//! It records calls, fails those that it is told to, and accounts for everything that it hands out. "GPU memory" is
//! host memory, so tests can check bytes, and streams do their work at once. One [`Machine`] holds any number of
//! [`Process`]es, which really share one address space. Where the driver's behaviour was measured on an H100, the
//! fake does the same; elsewhere it follows `cuda.h`.

mod application;
mod calls;
#[cfg(not(loom))]
mod library;
mod pages;
mod rules;
mod state;

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Attribute, Code, DriverError, DriverResult, Gpu};
use crate::sys::sync::{Mutex, MutexGuard};
use crate::{Identity, Mode, Result};
pub use application::FakeAllocation;
#[cfg(not(loom))]
pub use library::{CopyLaunch, for_host};
use state::{MachineState, ProcessState};

/// The granularity of VMM.
pub const GRANULE: u64 = 2 << 20;

/// The calls that wait for running kernels.
const WAITS: [&str; 7] = [
    "cuMemFree",
    "cuMemFreeHost",
    "cuMemHostUnregister",
    "cuIpcCloseMemHandle",
    "cuCtxSetFlags",
    "cuModuleLoadDataEx",
    "cuModuleUnload",
];
/// The calls that invalidate a capture, unless the thread's capture mode is relaxed. `cuCtxSetFlags` does in any mode.
const BREAKS_CAPTURE: [&str; 7] = [
    "cuMemAlloc",
    "cuMemFree",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemHostRegister",
    "cuModuleUnload",
    "cuStreamSynchronize",
];

/// What a [`Machine`] has. The default is one H100 with no IMEX channel.
#[derive(Clone, Debug)]
pub struct Hardware {
    /// The number of GPUs.
    pub devices: u32,
    /// Whether fabric handles work. The attribute says that they do in either case.
    pub imex: bool,
    /// Whether the GPUs reach each other.
    pub peer_access: bool,
    /// Whether their atomics on each other's memory are native, as over NVLink and not over PCIe.
    pub native_atomics: bool,
    /// Whether host registrations collide when they share a page, and not only when they share a byte.
    pub registers_whole_pages: bool,
    /// Whether fabric memory lacks the fabric bit in its allowed handle types.
    pub drops_fabric_bit: bool,
    /// Attributes that differ from the H100's. `None` is one that the driver does not know.
    pub attributes: HashMap<Attribute, Option<i32>>,
}

impl Default for Hardware {
    fn default() -> Self {
        Self {
            devices: 1,
            imex: false,
            peer_access: true,
            native_atomics: true,
            registers_whole_pages: false,
            drops_fabric_bit: false,
            attributes: HashMap::new(),
        }
    }
}

/// One host and its GPUs.
#[derive(Clone)]
pub struct Machine {
    hardware: Arc<Hardware>,
    host: u64,
    shared: Arc<Mutex<MachineState>>,
}

impl Machine {
    /// A machine with no process yet.
    pub fn new(hardware: Hardware) -> Self {
        Self { hardware: Arc::new(hardware), host: unique(), shared: Arc::default() }
    }

    /// Another host like this one, on the same NVLink fabric.
    pub fn neighbour(&self) -> Self {
        Self { host: unique(), ..self.clone() }
    }

    /// A new process that sees every GPU.
    pub fn process(&self) -> Arc<Process> {
        self.process_seeing(&Vec::from_iter(0..self.hardware.devices))
    }

    /// A new process with these GPUs in `CUDA_VISIBLE_DEVICES`.
    pub fn process_seeing(&self, gpus: &[u32]) -> Arc<Process> {
        let (id, machine) = (unique(), self.clone());
        let state = Mutex::new(ProcessState::new(id, gpus));
        Arc::new(Process { id, machine, state, script: Mutex::default() })
    }

    fn uuid(&self, gpu: u32) -> [u8; 16] {
        zerocopy::transmute!([self.host, gpu.into()])
    }

    /// The bytes of GPU memory that any process still holds.
    pub fn bytes_in_use(&self) -> u64 {
        lock(&self.shared).bytes_in_use()
    }

    /// What has been done that a real driver would answer with undefined behaviour, or with a wait for a kernel.
    pub fn violations(&self) -> Vec<String> {
        lock(&self.shared).violations.clone()
    }

    /// The exported descriptors, and copies of them, that are still open.
    pub fn open_descriptors(&self) -> usize {
        let shared = lock(&self.shared);
        pages::open_tokens().filter(|token| shared.exports.contains_key(token)).count()
    }
}

type Hook = Arc<dyn Fn() + Send + Sync>;
type FakeKernel = Arc<dyn Fn(&[*mut c_void]) + Send + Sync>;

#[derive(Default)]
struct Script {
    calls: Vec<&'static str>,
    faults: Vec<FakeFault>,
    hooks: HashMap<&'static str, Hook>,
    kernels: HashMap<String, FakeKernel>,
    kernel_running: bool,
    capturing: bool,
    is_capture_broken: bool,
}

struct FakeFault {
    /// `None` matches any call.
    call: Option<&'static str>,
    skip: usize,
    times: usize,
    code: Code,
}

/// The driver as one process sees it. Calls are named as in `cuda.h`.
pub struct Process {
    id: u64,
    machine: Machine,
    state: Mutex<ProcessState>,
    script: Mutex<Script>,
}

impl Process {
    /// Opens a GPU.
    pub fn open(self: &Arc<Self>, ordinal: u32, fabric: Mode) -> Result<Arc<Gpu>> {
        Gpu::open(self.clone(), ordinal, fabric)
    }

    /// The identity of one of its contexts.
    pub fn identity(&self, context: u64) -> Identity {
        Identity { host: self.machine.host.into(), process: self.id.into(), context }
    }

    /// The calls made since this was last called.
    pub fn take_calls(&self) -> Vec<&'static str> {
        std::mem::take(&mut lock(&self.script).calls)
    }

    /// How often `call` has been made since [`Process::take_calls`].
    pub fn count(&self, call: &str) -> usize {
        lock(&self.script).calls.iter().filter(|&&made| made == call).count()
    }

    /// Fails `call` the next `times` times. A call that releases something still releases it, so any leak is the
    /// caller's.
    pub fn fail(&self, call: &'static str, times: usize, code: Code) {
        lock(&self.script).faults.push(FakeFault { call: Some(call), skip: 0, times, code });
    }

    /// Fails one call, whichever comes after `skip` more.
    pub fn fail_after(&self, skip: usize, code: Code) {
        lock(&self.script).faults.push(FakeFault { call: None, skip, times: 1, code });
    }

    /// Forgets the failures that are still to come, and says whether there were any.
    pub fn clear_faults(&self) -> bool {
        std::mem::take(&mut lock(&self.script).faults).iter().any(|fault| fault.times > 0)
    }

    /// Runs `hook` at the start of each such call, with no lock held.
    pub fn on_call(&self, call: &'static str, hook: impl Fn() + Send + Sync + 'static) {
        lock(&self.script).hooks.insert(call, Arc::new(hook));
    }

    /// Makes `body` the kernel of this name. A launch runs it once, on the launching thread, with the arguments.
    pub fn define_kernel(&self, name: &str, body: impl Fn(&[*mut c_void]) + Send + Sync + 'static) {
        lock(&self.script).kernels.insert(name.into(), Arc::new(body));
    }

    /// While set, a call that would wait for a running kernel is a [violation](Machine::violations).
    pub fn set_kernel_running(&self, running: bool) {
        lock(&self.script).kernel_running = running;
    }

    /// While set, another thread captures a graph in global mode, and a call that breaks that fails.
    pub fn set_capturing(&self, capturing: bool) {
        lock(&self.script).capturing = capturing;
    }

    /// Whether a call has invalidated that capture.
    pub fn is_capture_broken(&self) -> bool {
        lock(&self.script).is_capture_broken
    }

    /// The calls since [`Process::take_calls`] that came before the first one that waits for running kernels.
    pub fn calls_before_waiting(&self) -> Vec<&'static str> {
        lock(&self.script).calls.iter().copied().take_while(|call| !WAITS.contains(call)).collect()
    }

    /// Everything that has not been given back, and each thread whose context or capture mode was left changed.
    pub fn leaks(&self) -> Vec<String> {
        lock(&self.state).leaks()
    }

    /// Records a call, and gives the failure that is due, if any.
    fn begin(&self, call: &'static str) -> Option<Code> {
        let hook = lock(&self.script).hooks.get(call).cloned();
        if let Some(hook) = hook {
            hook();
        }
        let mut script = lock(&self.script);
        script.calls.push(call);
        if script.kernel_running && WAITS.contains(&call) {
            lock(&self.machine.shared).violations.push(format!("{call} waits for a running kernel"));
        }
        let is_unsafe = || BREAKS_CAPTURE.contains(&call) && lock(&self.state).thread().capture_mode == 0;
        if script.capturing && (call == "cuCtxSetFlags" || is_unsafe()) {
            script.is_capture_broken = true;
            return Some(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        let fault = script.faults.iter_mut().find(|fault| fault.times > 0 && fault.call.is_none_or(|c| c == call))?;
        if fault.skip > 0 {
            fault.skip -= 1;
            return None;
        }
        fault.times -= 1;
        Some(fault.code)
    }

    /// A call that does nothing if it fails.
    fn act<T>(
        &self,
        call: &'static str,
        body: impl FnOnce(&mut ProcessState, &mut MachineState) -> Result<T, Code>,
    ) -> DriverResult<T> {
        self.begin(call).map_or_else(|| self.run(body), Err).map_err(|code| DriverError { call, code })
    }

    /// A call that gives something back, even when it is told to report failure.
    fn undo<T>(
        &self,
        call: &'static str,
        body: impl FnOnce(&mut ProcessState, &mut MachineState) -> Result<T, Code>,
    ) -> DriverResult<T> {
        let fault = self.begin(call);
        let done = self.run(body);
        if done.is_err() {
            lock(&self.machine.shared).violations.push(format!("{call} of something that is not held"));
        }
        fault.map_or(done, Err).map_err(|code| DriverError { call, code })
    }

    fn run<T>(&self, body: impl FnOnce(&mut ProcessState, &mut MachineState) -> T) -> T {
        body(&mut lock(&self.state), &mut lock(&self.machine.shared))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock()
}

/// A number for a handle or an identity, never 0.
fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

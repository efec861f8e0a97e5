//! Loading the kernels on a GPU, and launching them.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUfunction, CUmodule, CUresult};
use peal::{Error, Result, Status};
use peal_ep_kernels::THREADS;
use peal_ep_kernels::layout::State;

use crate::Stream;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// A block of [`THREADS`] fits a multiprocessor with this many registers a thread.
const MOST_REGISTERS: usize = 65536 / THREADS as usize;

/// The kernels, in the order of [`NAMES`].
#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    DispatchSend,
    DispatchReceive,
    CombineSend,
    CombineReceive,
    Control,
}

const NAMES: [&CStr; 5] = [
    c"peal_ep_dispatch_send",
    c"peal_ep_dispatch_receive",
    c"peal_ep_combine_send",
    c"peal_ep_combine_receive",
    c"peal_ep_control",
];

fn check(call: &str, code: CUresult) -> Result<()> {
    code.result().map_err(|_| Error::new(Status::Driver, format_args!("{call} gave {code:?}")))
}

/// Calls the driver, and names the call if it fails.
macro_rules! driver {
    ($call:ident($($argument:expr),*)) => {
        check(stringify!($call), sys::$call($($argument),*))
    };
}

/// The kernels, each of which first waits for the one before it.
fn for_dependent_launch() -> String {
    PTX.replacen(".target sm_75", ".target sm_90", 1).replace("/* peal_ep.dependent_launch */", "griddepcontrol.wait;")
}

/// The kernels in a GPU's primary context, which is the one that peal uses.
pub(crate) struct Gpu {
    device: CUdevice,
    context: CUcontext,
    module: CUmodule,
    kernels: [CUfunction; NAMES.len()],
    pub multiprocessors: u32,
    /// Whether a kernel may start before the last has ended, which hides most of the time between them.
    has_dependent_launch: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}

impl Gpu {
    /// For the GPU of a context, which has loaded the driver.
    pub fn open(ordinal: u32) -> Result<Self> {
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR;
        use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as MULTIPROCESSORS;
        use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS as REGISTERS;
        let (mut device, mut context, mut count, mut major) = (0, null_mut(), 0, 0);
        // SAFETY: every output is live, the image ends with a zero, and the option's value is a number.
        unsafe {
            driver!(cuDeviceGet(&mut device, ordinal.cast_signed()))?;
            driver!(cuDeviceGetAttribute(&mut count, MULTIPROCESSORS, device))?;
            driver!(cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            let (module, kernels, multiprocessors) = (null_mut(), [null_mut(); NAMES.len()], count.cast_unsigned());
            let mut gpu = Self { device, context, module, kernels, multiprocessors, has_dependent_launch: major >= 9 };
            let ptx = if gpu.has_dependent_launch { &for_dependent_launch() } else { PTX };
            within(context, || {
                let (mut option, mut value) = (sys::CUjit_option::CU_JIT_MAX_REGISTERS, MOST_REGISTERS as *mut c_void);
                driver!(cuModuleLoadDataEx(&mut gpu.module, ptx.as_ptr().cast(), 1, &mut option, &mut value))?;
                gpu.kernels.iter_mut().zip(NAMES).try_for_each(|(kernel, name)| {
                    driver!(cuModuleGetFunction(kernel, gpu.module, name.as_ptr()))?;
                    // This loads it. Left to its first launch, that would wait for kernels that wait for this one.
                    driver!(cuFuncGetAttribute(&mut count, REGISTERS, *kernel))
                })
            })?;
            Ok(gpu)
        }
    }

    /// # Safety
    /// The operands are the kernel's, and keep its contract until it has run. The stream is live.
    pub unsafe fn launch<T>(
        &self,
        kernel: Kernel,
        blocks: u32,
        mut state: *mut State,
        operands: &T,
        stream: Stream,
    ) -> Result<()> {
        let mut arguments = [(&raw mut state).cast(), std::ptr::from_ref(operands).cast_mut().cast::<c_void>()];
        let (kernel, arguments) = (self.kernels[kernel as usize], arguments.as_mut_ptr());
        let mut dependent = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: THREADS,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream.cast(),
            attrs: &mut dependent,
            numAttrs: self.has_dependent_launch.into(),
        };
        // SAFETY: the caller upholds this function's contract.
        within(self.context, || unsafe { driver!(cuLaunchKernelEx(&config, kernel, arguments, null_mut())) })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: both are ours, and no kernel is running. They fail only once the driver has shut down.
        unsafe {
            if !self.module.is_null() {
                _ = within(self.context, || driver!(cuModuleUnload(self.module)));
            }
            _ = driver!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}

/// Runs `work` in a context, and leaves the thread's own as it was.
fn within(context: CUcontext, work: impl FnOnce() -> Result<()>) -> Result<()> {
    // SAFETY: the context is retained.
    unsafe { driver!(cuCtxPushCurrent_v2(context)) }?;
    let outcome = work();
    // SAFETY: this pops what was pushed above.
    outcome.and(unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) })
}

#[test]
fn each_kernel_waits_before_it_touches_memory() {
    let ptx = for_dependent_launch();
    assert!(ptx.contains(".target sm_90"));
    let kernels: Vec<_> = ptx.split(".entry ").skip(1).collect();
    assert_eq!(kernels.len(), NAMES.len());
    for kernel in kernels {
        let (before, _) = kernel.split_once("griddepcontrol.wait;").expect("a kernel does not wait");
        let mut words = before.split_whitespace();
        assert_eq!(words.find(|word| word.starts_with("ld.") && !word.starts_with("ld.param")), None);
    }
}

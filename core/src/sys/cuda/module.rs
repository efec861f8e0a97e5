//! Loaded GPU code.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use super::{Gpu, Owned, RawFunction, RawModule, RawStream, Resource};
use crate::{Error, Result, Status};

/// A module. It is unloaded when it and all its kernels are dropped.
#[derive(Clone, Debug)]
pub struct Module {
    raw: RawModule,
    owned: Arc<Owned>,
}

impl Module {
    /// Loads PTX text, a cubin or a fat binary. An error holds the compiler's log.
    ///
    /// # Safety
    ///
    /// A binary image is whole: the driver takes no length, and trusts the offsets in it. Any PTX text will do.
    pub unsafe fn load(gpu: &Arc<Gpu>, image: &[u8]) -> Result<Self> {
        let _entered = gpu.enter()?;
        let mut log = String::new();
        // SAFETY: the image is PTX text or a whole binary, so the driver reads nothing beyond it.
        let raw = unsafe { gpu.driver().load_module(image, &mut log) }.map_err(|error| {
            let message = format!("loading GPU code: {error}\n{log}");
            Error::new(Error::from(error).status(), message.trim_end())
        })?;
        Ok(Self { raw, owned: Arc::new(Owned::of(gpu, Resource::Module(raw))) })
    }

    /// Finds a kernel and loads it now. Left to its first launch, loading would wait for running kernels.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let gpu = self.owned.gpu();
        let symbol = CString::new(name).map_err(|error| Error::new(Status::InvalidArgument, error))?;
        let _entered = gpu.enter()?;
        // SAFETY: `self` keeps the module loaded.
        let raw = unsafe { gpu.driver().load_function(self.raw, &symbol) }
            .map_err(|error| Error::from(error).during(format_args!("loading the kernel {name}")))?;
        Ok(Kernel { raw, module: self.owned.clone() })
    }
}

/// A kernel that is ready to launch.
#[derive(Clone, Debug)]
pub struct Kernel {
    raw: RawFunction,
    module: Arc<Owned>,
}

impl Kernel {
    /// Queues `grid` blocks of `block` threads. Each of `arguments` points to the value of one parameter.
    ///
    /// # Safety
    ///
    /// The stream is live and on this GPU, the arguments match the kernel's parameters, and the memory that the kernel
    /// touches stays valid until it ends.
    pub unsafe fn launch(&self, stream: RawStream, grid: u32, block: u32, arguments: &mut [*mut c_void]) -> Result<()> {
        let gpu = self.module.gpu();
        let _entered = gpu.enter()?;
        // SAFETY: `self` keeps the module loaded, the stream is live, and the arguments match the kernel's parameters
        // and name memory that outlasts it.
        Ok(unsafe { gpu.driver().launch(self.raw, stream, grid, block, arguments) }?)
    }
}

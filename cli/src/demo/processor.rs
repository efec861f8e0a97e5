//! Runs the two kernels at once, on a GPU or the CPU.

use std::ffi::c_void;
use std::{fmt, thread};

use anyhow::Result;
use peal::internals::cuda::{Attribute, Kernel, Module, Stream};
use peal::{Config, Context, Device, Mode};
use peal_demo_kernels::{Receiver, Sender, receive, send};

const PTX: &[u8] = include_bytes!("kernels.ptx");

/// The size of a launch.
#[derive(Clone, Copy)]
pub struct Shape {
    pub blocks: u32,
    pub threads: u32,
}

pub enum Processor {
    Cpu,
    Gpu { sending: (Kernel, Stream), receiving: (Kernel, Stream) },
}

impl Processor {
    /// What a context with these settings runs on.
    pub fn choose(config: &Config) -> Result<Self> {
        let mut config = config.clone();
        config.tcp = Mode::No;
        let context = Context::new(&config)?;
        let Some(gpu) = peal::internals::gpu_of(&context) else { return Ok(Self::Cpu) };
        // SAFETY: the image is PTX text.
        let module = unsafe { Module::load(gpu, PTX) }?;
        // Both are loaded now: loading one at its launch would wait for the other, which waits for it.
        let load = |name| anyhow::Ok((module.kernel(name)?, Stream::new(gpu)?));
        Ok(Self::Gpu { sending: load("demo_send")?, receiving: load("demo_receive")? })
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Cpu => Device::Cpu,
            Self::Gpu { sending: (_, stream), .. } => Device::Gpu(stream.gpu().ordinal()),
        }
    }

    /// A launch for latency: one warp.
    pub fn narrow(&self) -> Shape {
        Shape { blocks: 1, threads: if matches!(self, Self::Cpu) { 1 } else { 32 } }
    }

    /// A launch for bandwidth. The blocks of both kernels must all run at once, and leave room for a delivery.
    pub fn wide(&self) -> Result<Shape> {
        let Self::Gpu { sending: (_, stream), .. } = self else { return Ok(self.narrow()) };
        let multiprocessors = stream.gpu().attribute(Attribute::MultiprocessorCount)?.cast_unsigned();
        Ok(Shape { blocks: (multiprocessors / 3).clamp(1, 32), threads: 256 })
    }

    /// Runs both kernels to their end.
    ///
    /// # Safety
    /// The arguments are as [`send`] and [`receive`] need them for `shape`, which came from this processor.
    pub unsafe fn run(&self, shape: Shape, mut sender: Sender, mut receiver: Receiver) -> Result<()> {
        let Self::Gpu { sending, receiving } = self else {
            // SAFETY: the caller's promise; a CPU's shape is one thread.
            thread::scope(|scope| unsafe {
                scope.spawn(move || receive(receiver, 0));
                send(sender, 0);
            });
            return Ok(());
        };
        let launch = |(kernel, stream): &(Kernel, Stream), argument: *mut c_void| {
            // SAFETY: each kernel takes its one structure, and both streams are waited for below, even on failure.
            unsafe { kernel.launch(stream.raw(), shape.blocks, shape.threads, &mut [argument]) }
        };
        let launched =
            launch(receiving, (&raw mut receiver).cast()).and_then(|()| launch(sending, (&raw mut sender).cast()));
        Ok(launched.and(sending.1.synchronize()).and(receiving.1.synchronize())?)
    }
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("the CPU"),
            Self::Gpu { sending: (_, stream), .. } => write!(f, "{:?}", stream.gpu()),
        }
    }
}

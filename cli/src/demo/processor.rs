//! Runs the two kernels at once, on a GPU or the CPU.

use std::ffi::c_void;
use std::{fmt, thread};

use anyhow::Result;
use peal::internals::cuda::{self, Attribute, Gpu, Kernel, Module, Stream};
use peal::{Config, Context, Device, Mode};
use peal_demo_kernels::demo::{Receiver, Sender, receive, send};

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
    /// What the two ranks run on with these settings. Unless they name a GPU, each has its own GPU if there are two,
    /// and with `must_map` only if those have peer access.
    pub fn choose(config: &Config, must_map: bool) -> Result<Self> {
        let mut config = config.clone();
        config.tcp = Mode::No;
        let context = Context::new(&config)?;
        let Some(first) = peal::internals::gpu_of(&context) else { return Ok(Self::Cpu) };
        let second = match cuda::gpus_for_ranks(&**first.driver(), must_map)?[..] {
            [_, second, ..] if !matches!(config.device, Device::Gpu(_)) => {
                Gpu::open(first.driver().clone(), second, Mode::No)?
            }
            _ => first.clone(),
        };
        // Load both now: loading one at its launch would wait for the other kernel, which is waiting for it.
        let load = |gpu, name| {
            // SAFETY: the image is PTX text.
            anyhow::Ok((unsafe { Module::load(gpu, PTX) }?.kernel(name)?, Stream::new(gpu)?))
        };
        Ok(Self::Gpu { sending: load(first, "demo_send")?, receiving: load(&second, "demo_receive")? })
    }

    /// The sender's, and the receiver's.
    pub fn devices(&self) -> [Device; 2] {
        match self {
            Self::Cpu => [Device::Cpu; 2],
            Self::Gpu { sending, receiving } => [sending, receiving].map(|(_, on)| Device::Gpu(on.gpu().ordinal())),
        }
    }

    /// A launch for latency: one warp.
    pub fn narrow(&self) -> Shape {
        Shape { blocks: 1, threads: if matches!(self, Self::Cpu) { 1 } else { 32 } }
    }

    /// A launch for bandwidth. The blocks of both kernels must all run at once, and leave room for a delivery.
    pub fn wide(&self) -> Result<Shape> {
        let Self::Gpu { sending, receiving } = self else { return Ok(self.narrow()) };
        let [first, second] = [sending, receiving].map(|(_, on)| on.gpu().attribute(Attribute::MultiprocessorCount));
        let multiprocessors = first?.min(second?).cast_unsigned();
        Ok(Shape { blocks: (multiprocessors / 3).clamp(1, 32), threads: 256 })
    }

    /// Runs both kernels to their end.
    ///
    /// # Safety
    /// The arguments are as [`send`] and [`receive`] need them for `shape`, which came from this processor.
    pub unsafe fn run(&self, shape: Shape, mut sender: Sender, mut receiver: Receiver) -> Result<()> {
        let Self::Gpu { sending, receiving } = self else {
            // SAFETY: the arguments suit `shape`, which on a CPU is one thread for each kernel.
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
            Self::Gpu { sending: (_, first), receiving: (_, second) } => {
                write!(f, "{:?}", first.gpu())?;
                if first.gpu().ordinal() == second.gpu().ordinal() {
                    Ok(())
                } else {
                    write!(f, " and {:?}", second.gpu())
                }
            }
        }
    }
}

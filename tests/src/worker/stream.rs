//! The steps as a stream carries them out.

use std::time::Duration;

use peal::Result;
use peal::internals::cuda::Stream;
use peal_device::{Compare, SignalOp};
use peal_test_kernels::{Op, Step};

use super::gpu::{self, check, driver_function};
use super::{Objects, lists};

/// A rank's stream, and the graph that was last captured there. Graphs are never destroyed.
pub struct RankStream {
    stream: Stream,
    graph: u64,
}

impl RankStream {
    pub fn new(ordinal: u32) -> Result<Self> {
        Ok(Self { stream: Stream::new(&gpu::open(ordinal)?)?, graph: 0 })
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    /// # Safety
    /// The steps' regions last until they have run.
    pub(super) unsafe fn enqueue(&self, objects: &Objects, steps: &[Step]) -> Result<()> {
        // SAFETY: the caller's promise.
        steps.iter().try_for_each(|step| unsafe { objects.enqueue(step, &self.stream) })
    }

    /// # Safety
    /// The steps' regions last until the last replay has run.
    pub(super) unsafe fn capture(&mut self, objects: &Objects, steps: &[Step]) -> Result<()> {
        const GLOBAL: u32 = 0;
        let (gpu, stream, mut graph) = (self.stream.gpu().clone(), self.stream.raw().0, 0);
        let _entered = gpu.enter()?;
        // SAFETY: these are the functions' types, and the caller's promise.
        unsafe {
            let begin = driver_function::<unsafe extern "C" fn(u64, u32) -> u32>("cuStreamBeginCapture_v2");
            let end = driver_function::<unsafe extern "C" fn(u64, &mut u64) -> u32>("cuStreamEndCapture");
            let make =
                driver_function::<unsafe extern "C" fn(&mut u64, u64, u64) -> u32>("cuGraphInstantiateWithFlags");
            let upload = driver_function::<unsafe extern "C" fn(u64, u64) -> u32>("cuGraphUpload");
            check("cuStreamBeginCapture", begin(stream, GLOBAL))?;
            self.enqueue(objects, steps).and(check("cuStreamEndCapture", end(stream, &mut graph)))?;
            check("cuGraphInstantiate", make(&mut self.graph, graph, 0))?;
            check("cuGraphUpload", upload(self.graph, stream))?;
        }
        self.synchronize()
    }

    pub fn replay(&self) -> Result<()> {
        let _entered = self.stream.gpu().enter()?;
        // SAFETY: this is the function's type, and the caller of `capture` keeps what the graph names.
        let code = unsafe {
            driver_function::<unsafe extern "C" fn(u64, u64) -> u32>("cuGraphLaunch")(self.graph, self.stream.raw().0)
        };
        check("cuGraphLaunch", code)
    }
}

impl Objects {
    /// # Safety
    /// The stream is the GPU's, and the step's regions last until it has run.
    unsafe fn enqueue(&self, step: &Step, on: &Stream) -> Result<()> {
        let (Step { bytes, channel, mode, .. }, stream) = (*step, on.raw());
        let [there, here, at] = [step.remote, step.local, step.signal].map(|place| place.offset.first);
        let (remote, local) = (|| self.remotes.get(step.remote.handle), || self.regions.get(step.local.handle));
        let (value, timeout) = (step.value.first, Duration::from_nanos(step.other.first));
        // SAFETY: the caller's promise. The driver's function has that type.
        unsafe {
            match step.op {
                Op::PutSignal => {
                    let (signal, op) = (self.remotes.get(step.signal.handle), SignalOp::from_code(mode)?);
                    remote().stream_put_signal(there, &local(), here, bytes, &signal, at, op, value, channel, stream)
                }
                Op::Get => local().stream_get(here, &remote(), there, bytes, channel, stream),
                Op::PutList | Op::GetList => {
                    let (lists, signal, to) =
                        (self.prepared_for(step)?, self.signal_of(step), step.window as *const u32);
                    let (from, options) = (to.wrapping_add(value as usize), lists::options(step, signal.as_deref()));
                    lists.dst.stream_transfer(to, &lists.src, from, value as u32, options, stream)
                }
                Op::SignalAdd => remote().stream_signal(there, SignalOp::Add, value, channel, stream),
                Op::Wait if step.signal.handle[0] != 0 => local().stream_wait_count(here, at, value, timeout, stream),
                Op::Wait => local().stream_wait_signal(here, Compare::from_code(mode)?, value, timeout, stream),
                Op::Flush => self.peers.get(step.remote.handle).stream_flush(channel, timeout, stream),
                Op::Barrier => self.groups.get(step.remote.handle).stream_barrier(mode, timeout, stream),
                Op::Fill if value == 0 => {
                    let _entered = on.gpu().enter()?;
                    let memset = driver_function::<unsafe extern "C" fn(u64, u8, u64, u64) -> u32>("cuMemsetD8Async");
                    check("cuMemsetD8Async", memset(step.local.base + here, 0, bytes, stream.0))
                }
                op => panic!("a stream has no {op:?}"),
            }
        }
    }
}

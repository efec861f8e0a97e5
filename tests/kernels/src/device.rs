//! The steps as a kernel carries them out.

use core::mem::transmute;

use peal_device::internals::sys::{Unit, now_ns};
use peal_device::{
    self as peal, Compare, GroupHandle, LocalHandle, PeerHandle, RemoteHandle, Signal, SignalOp, Status, Strides, Team,
};

use crate::pattern::{Difference, Stretch};
use crate::{Executor, Job, Op, Place, RawHandle, Step, divergent};

/// Executes with the device operations, as one team. Only [`Kernel::run`] makes one.
pub struct Kernel<T>(T);

impl<T: Team> Kernel<T> {
    /// Runs the program of team `number`.
    ///
    /// # Safety
    /// As for [`Job::run`]; and the program keeps the contract of `peal_device`, and its local places are valid.
    #[inline(always)]
    pub unsafe fn run(job: &Job, team: T, number: u32) {
        // SAFETY: the caller's promise.
        unsafe { job.run(team, number, &Self(team)) }
    }

    #[inline(always)]
    unsafe fn keep(&self, step: &Step, turn: u64, fetched: u64) -> u64 {
        // The last thread, since the leader is the one that surely has the value.
        if step.local.base != 0 && self.0.rank() + 1 == self.0.size() {
            // SAFETY: the caller's promise that the place is a valid word.
            unsafe { u64::store(step.local.base + step.local.offset.at(turn), fetched) };
        }
        fetched
    }
}

#[inline(always)]
fn stretch(step: &Step, turn: u64) -> Stretch {
    let address = step.local.base + step.local.offset.at(turn);
    Stretch { address, bytes: step.bytes, seed: step.value.at(turn), position: step.other.at(turn) }
}

/// Keeps an operation out of the interpreter's loop. Inlined there, together they spill, and are slow to compile.
#[inline(never)]
fn apart<R>(operation: impl FnOnce() -> Result<R, Status>) -> Result<R, Status> {
    operation()
}

impl<T: Team> Executor for Kernel<T> {
    #[inline(always)]
    fn operate(&self, step: &Step, turn: u64) -> Result<u64, Status> {
        let team = self.0;
        // SAFETY: any bits make a handle, and the caller of `run` vouches for their use.
        unsafe {
            let import = |place: &Place| transmute::<RawHandle, RemoteHandle>(place.handle);
            let (remote, there) = (import(&step.remote), step.remote.offset.at(turn));
            let (local, here) = (transmute::<RawHandle, LocalHandle>(step.local.handle), step.local.offset.at(turn));
            let (value, other) = (step.value.at(turn), step.other.at(turn));
            let Step { bytes, channel, flags, mode, .. } = *step;
            let signal = move || {
                let (remote, offset) = (import(&step.signal), step.signal.offset.at(turn));
                (step.signal.handle[0] != 0).then_some(Signal { remote, offset, op: SignalOp::Add, value: 1 })
            };
            match step.op {
                Op::Put => apart(move || peal::put(team, remote, there, local, here, bytes, channel, flags))?,
                Op::Get => apart(move || peal::get(team, local, here, remote, there, bytes, channel, flags))?,
                Op::PutSignal => apart(move || {
                    let (signal, at, op) =
                        (import(&step.signal), step.signal.offset.at(turn), SignalOp::from_code(mode)?);
                    peal::put_signal(team, remote, there, local, here, bytes, signal, at, op, value, channel, flags)
                })?,
                Op::PutList => apart(move || {
                    peal::put_list(team, (step.local.base + here) as *const _, bytes as u32, signal(), channel, flags)
                })?,
                Op::PutStrided => apart(move || {
                    let (dst_stride, src_stride) = (step.remote.offset.stride, step.local.offset.stride);
                    let strides = Strides { dst_stride, src_stride, bytes, count: other as u32 };
                    peal::put_strided(team, remote, there, local, here, strides, signal(), channel, flags)
                })?,
                Op::PutValue => {
                    apart(move || peal::put_value(team, remote, there, value, bytes as u32, channel, flags))?
                }
                Op::SignalAdd => apart(move || peal::signal_add(team, remote, there, value, channel, flags))?,
                Op::SignalSet => apart(move || peal::signal_set(team, remote, there, value, channel, flags))?,
                Op::FetchAdd => {
                    let fetched = apart(move || peal::fetch_add(team, remote, there, value, channel))?;
                    return Ok(self.keep(step, turn, fetched));
                }
                Op::CompareSwap => {
                    let fetched = apart(move || peal::compare_swap(team, remote, there, other, value, channel))?;
                    return Ok(self.keep(step, turn, fetched));
                }
                Op::Flush => {
                    let peer = transmute::<RawHandle, PeerHandle>(step.remote.handle);
                    apart(move || peal::flush(team, peer, channel, other))?;
                }
                Op::Barrier => {
                    let group = transmute::<RawHandle, GroupHandle>(step.remote.handle);
                    apart(move || peal::barrier(team, group, other))?;
                }
                Op::Wait => {
                    return apart(move || {
                        peal::wait_signal(team, local, here, Compare::from_code(mode)?, value, other)
                    });
                }
                Op::Read => return apart(move || peal::signal_read(local, here)),
                Op::Poll => {
                    let started = now_ns();
                    while apart(move || peal::signal_read(local, here))? < value {
                        if now_ns() - started > other {
                            return Err(Status::TimedOut);
                        }
                    }
                }
                Op::Reset => {
                    // Each thread calls these for itself, so none may run ahead.
                    team.sync();
                    peal::signal_reset(local, here)?;
                    team.sync();
                }
                Op::StoreThrough => u64::store(peal::peer_pointer(remote, there, 8)? as u64, value),
                Op::Diverge => return divergent::fetch_add(step, remote, there, value),
                Op::Fill => stretch(step, turn).fill(team),
                _ => return Err(Status::Internal),
            }
        }
        Ok(0)
    }

    #[inline(always)]
    fn compare(&self, step: &Step, turn: u64) -> Option<Difference> {
        // SAFETY: the caller of `run` vouches for the place.
        unsafe { stretch(step, turn).compare(self.0) }
    }
}

/// Runs the program of team `number` on the calling thread, at the job's level.
///
/// # Safety
/// As for [`Kernel::run`].
#[cfg(not(target_arch = "nvptx64"))]
pub unsafe fn run_on_cpu(job: &Job, number: u32) {
    use peal_device::{Block, Thread, Warp};

    use crate::Level;

    // SAFETY: the caller's promise.
    unsafe {
        match job.shape.level {
            Level::Block => Kernel::run(job, Block::live(), number),
            Level::Warp => Kernel::run(job, Warp::live(), number),
            _ => Kernel::run(job, Thread, number),
        }
    }
}

//! The steps as a kernel carries them out.

use core::mem::transmute;

use peal_device::internals::sys::{Unit, now_ns};
use peal_device::{
    self as peal, Compare, GroupHandle, LocalHandle, PathSet, PeerHandle, RemoteHandle, Signal, SignalOp, Status,
    Strides, Team, Thread, WindowHandle,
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
        // The set is no constant here, so that one copy of each operation serves all three.
        let paths = match step.fewer_paths {
            0 => PathSet::All,
            1 => PathSet::MappedAndNic,
            _ => PathSet::Mapped,
        };
        let (team, thread) = (self.0.with_paths(paths), Thread.with_paths(paths));
        // SAFETY: any bits make a handle, and the caller of `run` vouches for their use.
        unsafe {
            let window = move || *(step.window as *const WindowHandle);
            let import = move |place: &Place| match place.handle {
                [Place::OF_WINDOW, rank] => window().at(rank as u32),
                handle => transmute::<RawHandle, RemoteHandle>(handle),
            };
            let (remote, there) = (import(&step.remote), step.remote.offset.at(turn));
            let local = match step.local.handle {
                [Place::OF_WINDOW, _] => window().local(),
                handle => transmute::<RawHandle, LocalHandle>(handle),
            };
            let here = step.local.offset.at(turn);
            let peer = move || match step.remote.handle {
                [Place::OF_WINDOW, rank] => window().peer(rank as u32),
                handle => transmute::<RawHandle, PeerHandle>(handle),
            };
            let (value, other) = (step.value.at(turn), step.other.at(turn));
            let Step { bytes, channel, flags, mode, .. } = *step;
            let signal = move || {
                let (remote, offset) = (import(&step.signal), step.signal.offset.at(turn));
                (step.signal.handle[0] != 0).then_some(Signal { remote, offset, op: SignalOp::Add, value: 1 })
            };
            let (word, at) = (import(&step.signal), step.signal.offset.at(turn));
            match step.op {
                Op::Put if step.by_view => {
                    apart(move || remote.view().put(team, there, local.view(), here, bytes, channel, flags))?
                }
                Op::PutSignal if step.by_view => apart(move || {
                    let (dst, src, op) = (remote.view(), local.view(), SignalOp::from_code(mode)?);
                    dst.put_signal(team, there, src, here, bytes, word.view(), at, op, value, channel, flags)
                })?,
                Op::PutValueSignal if step.by_view => apart(move || {
                    let (dst, op) = (remote.view(), SignalOp::Set);
                    dst.put_value_signal(team, there, value, bytes as u32, word.view(), at, op, other, channel, flags)
                })?,
                Op::SignalAdd if step.by_view => {
                    apart(move || remote.view().signal_add(team, there, value, channel, flags))?
                }
                Op::SignalSet if step.by_view => {
                    apart(move || remote.view().signal_set(team, there, value, channel, flags))?
                }
                Op::PutValueSignal => apart(move || {
                    let signal = Signal { remote: word, offset: at, op: SignalOp::Set, value: other };
                    peal::put_value_signal(team, remote, there, value, bytes as u32, signal, channel, flags)
                })?,
                Op::PutShared => apart(move || {
                    let from = (step.signal.base + at) as *const u8;
                    remote.view().put_shared(team, there, from, local.view(), here, bytes as u32, channel, flags)
                })?,
                Op::FillInPlace => {
                    let address = remote.view().put_pointer(there, local.view(), here, bytes)? as u64;
                    Stretch { address, ..stretch(step, turn) }.fill(team);
                }
                Op::PutPacket => {
                    apart(move || remote.view().put_packet(thread, there, value, other as u32, channel, flags))?
                }
                Op::WaitPacket => return apart(move || local.view().wait_packet(thread, here, value as u32, other)),
                Op::WindowShape => return Ok(u64::from(window().rank() + 256 * window().size())),
                Op::WindowWait => {
                    return apart(move || peal::wait_signal_from_window(team, window(), 0, Compare::Ge, value, other));
                }
                Op::FlushGroup => {
                    let group = transmute::<RawHandle, GroupHandle>(step.remote.handle);
                    apart(move || peal::flush_group(team, group, other))?;
                }
                Op::WaitAny => {
                    return apart(move || {
                        peal::wait_any(team, local, here, bytes, Compare::from_code(mode)?, value, other).map(u64::from)
                    });
                }
                Op::Wait if step.by_view => {
                    return apart(move || {
                        local.view().wait_signal(team, here, Compare::from_code(mode)?, value, other)
                    });
                }
                Op::Wait if step.remote.handle[0] != 0 => {
                    let peer = peer();
                    return apart(move || {
                        peal::wait_signal_from_peer(team, local, here, Compare::from_code(mode)?, value, peer, other)
                    });
                }
                Op::Put => apart(move || peal::put(team, remote, there, local, here, bytes, channel, flags))?,
                Op::Get => apart(move || peal::get(team, local, here, remote, there, bytes, channel, flags))?,
                Op::PutSignal => apart(move || {
                    let op = SignalOp::from_code(mode)?;
                    peal::put_signal(team, remote, there, local, here, bytes, word, at, op, value, channel, flags)
                })?,
                Op::PutList => apart(move || {
                    peal::put_list(team, (step.local.base + here) as *const _, bytes as u32, signal(), channel, flags)
                })?,
                Op::GetList => apart(move || {
                    peal::get_list(team, (step.local.base + here) as *const _, bytes as u32, signal(), channel, flags)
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
                    let peer = peer();
                    apart(move || peal::flush(team, peer, channel, other))?;
                }
                Op::Barrier => {
                    let group = transmute::<RawHandle, GroupHandle>(step.remote.handle);
                    apart(move || peal::numbered_barrier(team, group, mode, other))?;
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
            level @ (Level::Block | Level::Warpgroup) => {
                Kernel::run(job, if level == Level::Block { Block::live() } else { Block::warpgroup() }, number)
            }
            Level::Warp => Kernel::run(job, Warp::live(), number),
            _ => Kernel::run(job, Thread, number),
        }
    }
}

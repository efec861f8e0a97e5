//! The steps as a thread of the host carries them out, through the safe API.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use peal::internals::context_of;
use peal::{Callback, Flags, ListOptions, Region, Result, Status, Strides};
use peal_device::{Compare, SignalOp};
use peal_test_kernels::pattern::{self, Difference};
use peal_test_kernels::{Executor, Op, Step};

use super::Objects;

fn poll<T>(timeout_ns: u64, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt()? {
            Some(found) => return Ok(found),
            None if started.elapsed() > Duration::from_nanos(timeout_ns) => return Err(Status::TimedOut.into()),
            None => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

impl Objects {
    fn try_operate(&self, step: &Step, turn: u64) -> Result<u64> {
        let (bytes, channel, flags) = (step.bytes, step.channel, Flags::from_bits_retain(step.flags));
        let (there, here) = (step.remote.offset.at(turn), step.local.offset.at(turn));
        let (value, other) = (step.value.at(turn), step.other.at(turn));
        let (remote, local) = (|| self.remotes.get(step.remote.handle), || self.regions.get(step.local.handle));
        let keep = |fetched: u64| match step.local.base {
            0 => Ok(fetched),
            _ => local().write(here, &fetched.to_ne_bytes()).map(|()| fetched),
        };
        match step.op {
            Op::Put => remote().put(there, &local(), here, bytes, channel, flags)?,
            Op::Get => local().get(here, &remote(), there, bytes, channel, flags)?,
            Op::PutSignal => {
                let (signal, at) = (self.remotes.get(step.signal.handle), step.signal.offset.at(turn));
                let op = SignalOp::from_code(step.mode)?;
                remote().put_signal(there, &local(), here, bytes, &signal, at, op, value, channel, flags)?;
            }
            Op::PutStrided => {
                static CALLBACK: LazyLock<Callback> = LazyLock::new(|| Callback::new(|_, _| {}));
                let (dst_stride, src_stride) = (step.remote.offset.stride, step.local.offset.stride);
                let strides = Strides { dst_stride, src_stride, bytes, count: other as u32 };
                let signal = self.remotes.get(step.signal.handle);
                let options = ListOptions::default().channel(channel).callback(CALLBACK.tagged(turn));
                let options = options.signal(&signal, step.signal.offset.at(turn), SignalOp::Add, 1);
                let (there, here) = (step.remote.offset.first, step.local.offset.first);
                let posted = remote().put_strided(there, &local(), here, strides, options.no_immediate_completion())?;
                posted.request.ok_or(Status::Internal)?.wait(Duration::from_secs(60))?;
                return Ok(posted.protocol as u64);
            }
            Op::PutList | Op::GetList => return self.transfer(step, turn),
            Op::Notify => self.peers.get(step.remote.handle).notify(&value.to_ne_bytes())?,
            Op::TakeNotification => {
                let (region, mut bytes) = (local(), [0; 8]);
                let taken = poll(other, || context_of(&region).take_notification(&mut bytes))?;
                return Ok(if taken.len == 8 { u64::from_ne_bytes(bytes) } else { 0 });
            }
            Op::PutValue => remote().put_value(there, value, bytes as u32, channel, flags)?,
            Op::SignalAdd => remote().signal_add(there, value, channel, flags)?,
            Op::SignalSet => remote().signal_set(there, value, channel, flags)?,
            Op::FetchAdd => return keep(remote().fetch_add(there, value, channel)?),
            Op::CompareSwap => return keep(remote().compare_swap(there, other, value, channel)?),
            Op::Flush => self.peers.get(step.remote.handle).flush(channel, Duration::from_nanos(other))?,
            Op::Barrier => self.groups.get(step.remote.handle).barrier(Duration::from_nanos(other))?,
            Op::Wait => {
                return local().wait_signal(here, Compare::from_code(step.mode)?, value, Duration::from_nanos(other));
            }
            Op::Read => return local().signal_read(here),
            Op::Reset => local().signal_reset(here)?,
            Op::Fill => {
                let mut buffer = vec![0; bytes as usize];
                pattern::fill(&mut buffer, value, other);
                Region::write(&local(), here, &buffer)?;
            }
            op => panic!("the host has no {op:?}"),
        }
        Ok(0)
    }
}

impl Executor for Objects {
    fn operate(&self, step: &Step, turn: u64) -> Result<u64, Status> {
        self.try_operate(step, turn).map_err(|error| {
            // A report has room only for the status.
            if step.statuses >> error.status() as u32 & 1 == 0 {
                eprintln!("{:?} on the host: {error}", step.op);
            }
            error.status()
        })
    }

    fn compare(&self, step: &Step, turn: u64) -> Option<Difference> {
        let mut buffer = vec![0; step.bytes as usize];
        self.regions.get(step.local.handle).read(step.local.offset.at(turn), &mut buffer).unwrap();
        pattern::compare(&buffer, step.value.at(turn), step.other.at(turn))
    }
}

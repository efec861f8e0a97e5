//! This rank's signals, as host threads read them and wait for them.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use peal_device::internals::failure_log::Awaited;
use peal_device::{Compare, Thread, WaitKind};

use super::Region;
use super::checks::check_aligned;
use crate::sys::profiler;
use crate::sys::stopwatch::nanoseconds;
use crate::{Result, Status};

impl Region {
    pub(super) fn check_signal(&self, offset: u64) -> Result<()> {
        check_aligned(self.locate(offset, 8)?, offset)
    }

    /// Reads a signal in the region. The data that came before its value is readable.
    pub fn signal_read(&self, offset: u64) -> Result<u64> {
        self.check_signal(offset)?;
        if self.start.cpu != 0 {
            // SAFETY: the handle is this region's, which keeps its context alive, and is host memory.
            return Ok(unsafe { peal_device::signal_read(self.handles.host, offset) }?);
        }
        let mut word = [0_u64];
        self.read(offset, zerocopy::IntoBytes::as_mut_bytes(&mut word[..])).map(|()| word[0])
    }

    /// Sets a signal in the region to 0. No peer may be updating it.
    pub fn signal_reset(&self, offset: u64) -> Result<()> {
        check_aligned(self.locate_writable(offset, 8)?, offset)?;
        if self.start.cpu == 0 {
            return self.write(offset, &[0; 8]);
        }
        // SAFETY: as in `signal_read`.
        Ok(unsafe { peal_device::signal_reset(self.handles.host, offset) }?)
    }

    /// Waits until a signal in the region compares as asked, and returns the value that it saw. Timing out harms
    /// nothing.
    pub fn wait_signal(&self, offset: u64, compare: Compare, value: u64, timeout: Duration) -> Result<u64> {
        self.check_signal(offset)?;
        let (runtime, started, _range) = (self.context.runtime(), Instant::now(), profiler::range("wait_signal"));
        let (timeout_ns, word) = (nanoseconds(timeout), self.start.for_threads(false) + offset);
        let awaited = |seen| Awaited { kind: WaitKind::Signal, queue: 0, word, compare, wanted: value, seen };
        if self.start.cpu != 0 {
            // SAFETY: as in `signal_read`.
            let waited =
                unsafe { peal_device::wait_signal(Thread, self.handles.host, offset, compare, value, timeout_ns) };
            return waited.or_else(|status| match self.signal_read(offset)? {
                seen if compare.holds(seen, value) => Ok(seen),
                seen => Err(self.context.explain_wait(status, awaited(seen), timeout)),
            });
        }
        loop {
            let (waited_ns, seen) = (nanoseconds(started.elapsed()), self.signal_read(offset)?);
            let status = match () {
                () if compare.holds(seen, value) => return Ok(seen),
                () if runtime.aborted.load(Ordering::Relaxed) => Status::Aborted,
                () if waited_ns >= timeout_ns => Status::TimedOut,
                () => {
                    runtime.proxy.idle(waited_ns);
                    continue;
                }
            };
            if !timeout.is_zero() {
                // SAFETY: the device context of the host's side is in host memory.
                unsafe { &*runtime.sides.host.memory.device_context() }.failures.record(status, || awaited(seen));
            }
            return Err(self.context.explain_wait(status, awaited(seen), timeout));
        }
    }
}

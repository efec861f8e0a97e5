//! Deadlines that leave out the time in which this process was stopped, as when a whole job is suspended.

use std::time::{Duration, Instant};

const LONGEST_STEP: Duration = Duration::from_millis(100);
/// A timeout has at least this many steps, so that one stop uses up no more than a quarter of it.
const FEWEST_STEPS: u32 = 8;

/// No system clock stops while a process is stopped. So the user must read this at least once in each step, and any
/// longer gap counts as at most two steps.
pub(crate) struct Stopwatch {
    timeout: Duration,
    elapsed: Duration,
    read_at: Instant,
}

impl Stopwatch {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, elapsed: Duration::ZERO, read_at: Instant::now() }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.timeout);
    }

    /// The longest that its user may wait between two readings.
    pub fn step(&self) -> Duration {
        LONGEST_STEP.min(self.timeout / FEWEST_STEPS)
    }

    /// For how long this process has run since it was made.
    pub fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.elapsed += (now - std::mem::replace(&mut self.read_at, now)).min(2 * self.step());
        self.elapsed
    }

    /// How long to wait before the next reading, or `None` once the timeout is over.
    pub fn next_wait(&mut self) -> Option<Duration> {
        let left = self.timeout.saturating_sub(self.elapsed());
        (!left.is_zero()).then(|| left.min(self.step()))
    }

    pub fn is_over(&mut self) -> bool {
        self.next_wait().is_none()
    }
}

/// A time as device code counts it. One that is too long for that never passes.
pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(peal_device::FOREVER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_gap_costs_a_quarter_and_steady_waiting_all() {
        const TIMEOUT: Duration = Duration::from_millis(80);
        let mut stopwatch = Stopwatch::new(TIMEOUT);
        std::thread::sleep(2 * TIMEOUT);
        let resumed = Instant::now();
        assert_eq!(stopwatch.elapsed(), TIMEOUT / 4);
        while let Some(wait) = stopwatch.next_wait() {
            std::thread::sleep(wait);
        }
        assert!(resumed.elapsed() >= TIMEOUT * 3 / 4);
    }
}

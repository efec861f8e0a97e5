//! Finding new WQEs in the send queues of inactive tasks. A kernel's doorbell is only a write to its doorbell record,
//! so the records are polled in turn. A pass spends only a small share of its time on that, however many there are.

use peal_device::internals::sys::{Order, Word32, now_ns};
use peal_device::internals::wqe;

use super::sq_reader::SqReader;
use super::wakeup::{SessionToken, Wakeup};
use crate::Result;

/// A pass reads this many rows at least, and otherwise one for each `PACE_NS` since the last pass.
const FEWEST_ROWS: usize = 8;
const PACE_NS: u64 = 50;
/// The pace when only host calls post. They activate their task themselves, unless a deferred post fills its queue.
const SLOW_PACE_NS: u64 = 1_000;

/// The records of one side's channels to one peer.
struct Row {
    token: SessionToken,
    records: *const [Word32],
}

// SAFETY: the records are atomic, and a row is forgotten before its channels, which keep them, are dropped.
unsafe impl Send for Row {}

pub(crate) struct DoorbellScanner {
    /// In the order of their tokens, and for one token in the order of its send queues.
    rows: Vec<Row>,
    /// For each row, what its records held when the task was deactivated. It is one array to save cache misses, since
    /// the proxy's caches are cold after a sleep.
    known: Vec<u32>,
    channels: usize,
    next: usize,
    last_look_ns: u64,
}

impl DoorbellScanner {
    pub fn new(most_rows: usize, channels: usize) -> Result<Self> {
        let (mut rows, mut known) = (Vec::new(), Vec::new());
        rows.try_reserve_exact(most_rows)?;
        known.try_reserve_exact(most_rows * channels)?;
        Ok(Self { rows, known, channels, next: 0, last_look_ns: 0 })
    }

    fn first_row(&self, token: SessionToken) -> usize {
        self.rows.partition_point(|row| row.token.0 < token.0)
    }

    /// Starts to watch an active task's queues, without allocating. It needs [`DoorbellScanner::forget`].
    pub fn watch(&mut self, token: SessionToken, channels: &[SqReader]) {
        let (at, before) = (self.first_row(token), self.rows.len());
        let sides = channels.iter().filter(|channel| channel.end.channel() == 0);
        self.rows.extend(sides.map(|first| Row { token, records: first.end.records() }));
        let added = self.rows.len() - before;
        self.rows[at..].rotate_right(added);
        self.known.resize(self.rows.len() * self.channels, 0);
        self.known[at * self.channels..].rotate_right(added * self.channels);
    }

    pub fn forget(&mut self, token: SessionToken) {
        let (first, end) = (self.first_row(token), self.first_row(SessionToken(token.0 + 1)));
        self.rows.drain(first..end);
        self.known.drain(first * self.channels..end * self.channels);
    }

    /// Notes how far a task that is being deactivated has read its queues.
    pub fn note(&mut self, token: SessionToken, channels: &[SqReader]) {
        let first = self.first_row(token) * self.channels;
        self.known[first..].iter_mut().zip(channels).for_each(|(known, channel)| *known = wqe::record(channel.next));
    }

    /// Reads the rows whose turn it is, and activates the tasks that have been posted to. Says whether there
    /// were any.
    #[inline]
    pub fn look(&mut self, wakeup: &Wakeup) -> bool {
        let (mut count, mut has_found) = (self.rows.len(), false);
        if count > FEWEST_ROWS {
            let now = now_ns();
            let since = now - std::mem::replace(&mut self.last_look_ns, now);
            let pace_ns = if wakeup.has_device_posters() { PACE_NS } else { SLOW_PACE_NS };
            count = ((since / pace_ns) as usize).clamp(FEWEST_ROWS, count);
        }
        for _ in 0..count {
            self.next = if self.next + 1 < self.rows.len() { self.next + 1 } else { 0 };
            let (Row { token, records }, known) = (&self.rows[self.next], &self.known[self.next * self.channels..]);
            // SAFETY: see `Row`.
            let records = unsafe { &**records }.iter().map(|record| record.load(Order::SysRelaxed));
            if !wakeup.is_active(*token)
                && records.zip(known).fold(0, |changes, (now, known)| changes | now ^ known) != 0
            {
                wakeup.activate(*token);
                has_found = true;
            }
        }
        has_found
    }
}

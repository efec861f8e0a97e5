//! Writing the program of one team.

use std::panic::Location;
use std::time::Duration;

use peal::Status;
use peal_device::{Compare, DEFER, PathSet, SignalOp};
use peal_test_kernels::{Level, Op, Place, RawHandle, Series, Step};

/// A number that starts at `first` and grows by `stride` with each turn of a loop.
pub fn series(first: u64, stride: u64) -> Series {
    Series { first, stride }
}

/// A step, and the line of the case that wrote it. Unless told otherwise it is prompt, on channel 0, and must succeed.
pub struct Line {
    pub step: Step,
    pub source: &'static Location<'static>,
}

impl Line {
    pub fn channel(&mut self, channel: u32) -> &mut Self {
        self.step.channel = channel;
        self
    }

    pub fn flags(&mut self, flags: u32) -> &mut Self {
        self.step.flags = flags;
        self
    }

    pub fn defer(&mut self) -> &mut Self {
        self.flags(DEFER)
    }

    pub fn by_view(&mut self, by_view: bool) -> &mut Self {
        self.step.by_view = by_view;
        self
    }

    pub fn paths(&mut self, paths: PathSet) -> &mut Self {
        self.step.fewer_paths = PathSet::All as u8 - paths as u8;
        self
    }

    /// The peer that a wait names, or that the host's list goes to.
    pub fn peer(&mut self, peer: RawHandle) -> &mut Self {
        self.step.remote.handle = peer;
        self
    }

    /// Whether the host's list goes as a transfer between prepared lists.
    pub fn prepared(&mut self, is_prepared: bool) -> &mut Self {
        self.step.mode = is_prepared.into();
        self
    }

    /// The notification of the host's list, or how many pages a stream's takes.
    pub fn value(&mut self, value: impl Into<Series>) -> &mut Self {
        self.step.value = value.into();
        self
    }

    /// The number of a barrier.
    pub fn number(&mut self, number: u32) -> &mut Self {
        self.step.mode = number;
        self
    }

    /// The timeout of a wait or a flush.
    pub fn within(&mut self, time: Duration) -> &mut Self {
        self.step.other = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).into();
        self
    }

    pub fn gives(&mut self, status: Status) -> &mut Self {
        self.step.statuses = 0;
        self.or(status)
    }

    pub fn or(&mut self, status: Status) -> &mut Self {
        self.step.statuses |= 1 << status as u32;
        self
    }

    pub fn returns(&mut self, result: impl Into<Series>) -> &mut Self {
        (self.step.result, self.step.checks_result) = (result.into(), true);
        self
    }

    /// The signal that a list or a strided put adds 1 to, or the count of a stream's wait.
    pub fn signal(&mut self, place: Place) -> &mut Self {
        self.step.signal = place;
        self
    }

    /// Where an atomic keeps what it fetched.
    pub fn keep_in(&mut self, place: Place) -> &mut Self {
        self.step.local = place;
        self
    }
}

/// The methods add the step of that name: see [`Op`].
pub struct Program {
    pub lines: Vec<Line>,
    pub patience: Duration,
    /// The address of the window's handle, for the steps from now on.
    pub window: u64,
}

impl Program {
    #[track_caller]
    fn add(&mut self, op: Op, step: Step) -> &mut Line {
        self.lines
            .push_mut(Line { step: Step { op, window: self.window, ..step }, source: Location::caller() })
            .gives(Status::Ok)
    }

    #[track_caller]
    fn add_wait(&mut self, op: Op, step: Step) -> &mut Line {
        let patience = self.patience;
        self.add(op, step).within(patience)
    }

    #[track_caller]
    pub fn put(&mut self, remote: Place, local: Place, bytes: u64) -> &mut Line {
        self.add(Op::Put, Step { remote, local, bytes, ..Step::default() })
    }

    #[track_caller]
    pub fn get(&mut self, local: Place, remote: Place, bytes: u64) -> &mut Line {
        self.add(Op::Get, Step { remote, local, bytes, ..Step::default() })
    }

    /// A put that adds 1 to its signal.
    #[track_caller]
    pub fn put_signal(&mut self, remote: Place, local: Place, bytes: u64, signal: Place) -> &mut Line {
        let (mode, value) = (SignalOp::Add as u32, 1.into());
        self.add(Op::PutSignal, Step { remote, local, bytes, signal, mode, value, ..Step::default() })
    }

    /// A put that sets its signal.
    #[track_caller]
    pub fn put_signal_set(&mut self, to: Place, from: Place, bytes: u64, signal: Place, value: Series) -> &mut Line {
        let line = self.put_signal(to, from, bytes, signal);
        (line.step.mode, line.step.value) = (SignalOp::Set as u32, value);
        line
    }

    #[track_caller]
    pub fn put_list(&mut self, list: Place, count: u64) -> &mut Line {
        self.add(Op::PutList, Step { local: list, bytes: count, ..Step::default() })
    }

    #[track_caller]
    pub fn get_list(&mut self, list: Place, count: u64) -> &mut Line {
        self.add(Op::GetList, Step { local: list, bytes: count, ..Step::default() })
    }

    #[track_caller]
    pub fn notify(&mut self, peer: RawHandle, value: impl Into<Series>) -> &mut Line {
        self.add(Op::Notify, Step { value: value.into(), ..Step::default() }).peer(peer)
    }

    #[track_caller]
    pub fn take_notification(&mut self, any_region: Place) -> &mut Line {
        self.add_wait(Op::TakeNotification, Step { local: any_region, ..Step::default() })
    }

    #[track_caller]
    pub fn put_strided(&mut self, remote: Place, local: Place, bytes: u64, count: u64) -> &mut Line {
        self.add(Op::PutStrided, Step { remote, local, bytes, other: count.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn put_value(&mut self, remote: Place, value: impl Into<Series>, bytes: u64) -> &mut Line {
        self.add(Op::PutValue, Step { remote, value: value.into(), bytes, ..Step::default() })
    }

    /// A value of `bytes`, and then a signal that is set to `set_to`.
    #[track_caller]
    pub fn put_value_signal(
        &mut self,
        to: Place,
        value: Series,
        bytes: u64,
        signal: Place,
        set_to: Series,
    ) -> &mut Line {
        self.add(Op::PutValueSignal, Step { remote: to, value, bytes, signal, other: set_to, ..Step::default() })
    }

    #[track_caller]
    pub fn put_shared(&mut self, remote: Place, from: Place, through: Place, bytes: u64) -> &mut Line {
        self.add(Op::PutShared, Step { remote, signal: from, local: through, bytes, ..Step::default() })
    }

    #[track_caller]
    pub fn fill_in_place(&mut self, remote: Place, local: Place, bytes: u64, seed: u64) -> &mut Line {
        self.add(Op::FillInPlace, Step { remote, local, bytes, value: seed.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn put_packet(&mut self, remote: Place, value: impl Into<Series>, flag: impl Into<Series>) -> &mut Line {
        self.add(Op::PutPacket, Step { remote, value: value.into(), other: flag.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn wait_packet(&mut self, local: Place, flag: impl Into<Series>) -> &mut Line {
        self.add_wait(Op::WaitPacket, Step { local, value: flag.into(), ..Step::default() })
    }

    /// Waits for one of the signals that `mask` chooses to reach `value`.
    #[track_caller]
    pub fn wait_any(&mut self, local: Place, mask: u64, value: u64) -> &mut Line {
        let (mode, value) = (Compare::Ge as u32, value.into());
        self.add_wait(Op::WaitAny, Step { local, bytes: mask, mode, value, ..Step::default() })
    }

    #[track_caller]
    pub fn window_shape(&mut self) -> &mut Line {
        self.add(Op::WindowShape, Step::default())
    }

    #[track_caller]
    pub fn window_wait(&mut self, value: u64) -> &mut Line {
        self.add_wait(Op::WindowWait, Step { value: value.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn flush_group(&mut self, group: RawHandle) -> &mut Line {
        self.add_wait(Op::FlushGroup, Step { remote: Place { handle: group, ..Place::default() }, ..Step::default() })
    }

    #[track_caller]
    fn update(&mut self, op: Op, remote: Place, value: impl Into<Series>) -> &mut Line {
        self.add(op, Step { remote, value: value.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn signal_add(&mut self, remote: Place, value: u64) -> &mut Line {
        self.update(Op::SignalAdd, remote, value)
    }

    #[track_caller]
    pub fn signal_set(&mut self, remote: Place, value: impl Into<Series>) -> &mut Line {
        self.update(Op::SignalSet, remote, value)
    }

    #[track_caller]
    pub fn fetch_add(&mut self, remote: Place, value: u64) -> &mut Line {
        self.update(Op::FetchAdd, remote, value)
    }

    #[track_caller]
    pub fn compare_swap(&mut self, remote: Place, expected: impl Into<Series>, value: impl Into<Series>) -> &mut Line {
        let line = self.update(Op::CompareSwap, remote, value);
        line.step.other = expected.into();
        line
    }

    #[track_caller]
    pub fn store_through(&mut self, remote: Place, value: u64) -> &mut Line {
        self.update(Op::StoreThrough, remote, value)
    }

    /// A fetch-add of 1 by a team of `level`, made while the first `threads` of the block are in a branch of their own.
    #[track_caller]
    pub fn diverge(&mut self, level: Level, threads: u64, local: Place, remote: Place) -> &mut Line {
        let (mode, value) = (level as u32, 1.into());
        self.add(Op::Diverge, Step { remote, local, bytes: threads, mode, value, ..Step::default() })
    }

    #[track_caller]
    pub fn flush(&mut self, peer: RawHandle) -> &mut Line {
        self.add_wait(Op::Flush, Step { remote: Place { handle: peer, ..Place::default() }, ..Step::default() })
    }

    #[track_caller]
    pub fn barrier(&mut self, group: RawHandle) -> &mut Line {
        self.add_wait(Op::Barrier, Step { remote: Place { handle: group, ..Place::default() }, ..Step::default() })
    }

    #[track_caller]
    pub fn wait_until(&mut self, local: Place, compare: Compare, value: impl Into<Series>) -> &mut Line {
        self.add_wait(Op::Wait, Step { local, mode: compare as u32, value: value.into(), ..Step::default() })
    }

    /// Waits for a signal to reach `value`.
    #[track_caller]
    pub fn wait(&mut self, local: Place, value: impl Into<Series>) -> &mut Line {
        self.wait_until(local, Compare::Ge, value)
    }

    #[track_caller]
    pub fn read(&mut self, local: Place) -> &mut Line {
        self.add(Op::Read, Step { local, ..Step::default() })
    }

    #[track_caller]
    pub fn poll(&mut self, local: Place, value: u64) -> &mut Line {
        self.add_wait(Op::Poll, Step { local, value: value.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn reset(&mut self, local: Place) -> &mut Line {
        self.add(Op::Reset, Step { local, ..Step::default() })
    }

    #[track_caller]
    pub fn fill(&mut self, local: Place, bytes: u64, seed: impl Into<Series>, position: u64) -> &mut Line {
        self.add(Op::Fill, Step { local, bytes, value: seed.into(), other: position.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn verify(&mut self, local: Place, bytes: u64, seed: impl Into<Series>, from: impl Into<Series>) -> &mut Line {
        self.add(Op::Verify, Step { local, bytes, value: seed.into(), other: from.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn arrive(&mut self) {
        self.add(Op::Arrive, Step::default());
    }

    #[track_caller]
    pub fn await_arrivals(&mut self, count: impl Into<Series>) -> &mut Line {
        self.add_wait(Op::Await, Step { value: count.into(), ..Step::default() })
    }

    #[track_caller]
    pub fn mark(&mut self, mark: u64) {
        self.add(Op::Mark, Step { value: mark.into(), ..Step::default() });
    }

    /// Shows `mark` to the case, and stays until the case opens the gate that far.
    #[track_caller]
    pub fn halt_at(&mut self, mark: u64) {
        self.mark(mark);
        // A case that fails before it opens the gate kills the worker.
        self.add(Op::Gate, Step { value: mark.into(), ..Step::default() }).within(Duration::from_secs(120));
    }

    #[track_caller]
    pub fn repeat(&mut self, turns: u64, body: impl FnOnce(&mut Self)) {
        let start = self.lines.len();
        body(self);
        assert!(turns > 0 && self.lines[start..].iter().all(|line| line.step.op != Op::Repeat));
        self.add(Op::Repeat, Step { bytes: turns, mode: (self.lines.len() - start) as u32, ..Step::default() });
    }
}

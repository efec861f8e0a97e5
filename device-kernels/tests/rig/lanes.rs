//! Threads that stand in for the lanes of a warp.

#[cfg(not(loom))]
use std::sync::{Condvar, Mutex};

#[cfg(loom)]
use loom::sync::{Condvar, Mutex};
use peal_device::Team;

#[derive(Default)]
struct BarrierRound {
    round: u64,
    arrived: u32,
    gathered: u32,
    result: u32,
}

pub struct Lanes {
    size: u32,
    current: Mutex<BarrierRound>,
    all_here: Condvar,
}

impl Lanes {
    pub fn new(size: u32) -> Self {
        Self { size, current: Mutex::default(), all_here: Condvar::new() }
    }

    pub fn lane(&self, rank: u32) -> impl Team {
        Lane { lanes: self, rank }
    }

    /// Waits for every lane, and returns the union of their bits.
    fn meet(&self, bits: u32) -> u32 {
        let mut current = self.current.lock().unwrap();
        let round = current.round;
        current.gathered |= bits;
        current.arrived += 1;
        if current.arrived == self.size {
            *current = BarrierRound { round: round + 1, result: current.gathered, ..BarrierRound::default() };
            self.all_here.notify_all();
        }
        while current.round == round {
            current = self.all_here.wait(current).unwrap();
        }
        current.result
    }
}

#[derive(Clone, Copy)]
struct Lane<'a> {
    lanes: &'a Lanes,
    rank: u32,
}

impl peal_device::internals::Sealed for Lane<'_> {}

impl Team for Lane<'_> {
    const ALONE: bool = false;

    fn rank(self) -> u32 {
        self.rank
    }

    fn size(self) -> u32 {
        self.lanes.size
    }

    fn sync(self) {
        self.lanes.meet(0);
    }

    fn any(self, vote: bool) -> bool {
        self.lanes.meet(u32::from(vote)) != 0
    }

    fn share(self, value: u32) -> u32 {
        self.lanes.meet(if self.leads() { value } else { 0 })
    }
}

//! A consumer as strict as a NIC: it reads only what the doorbell record covers, and completes only signalled WQEs.

use peal_device::internals::sys::{self, Order};
use peal_device::internals::wqe::{self, Wqe, WqeFlags};

use super::{QP_NUMBER, Rig, TIMEOUT_NS};

pub struct Consumer<'a> {
    rig: &'a Rig,
    first: u32,
    /// The remote address of each WQE so far.
    pub tags: Vec<u64>,
}

impl<'a> Consumer<'a> {
    pub fn new(rig: &'a Rig) -> Self {
        Self::after(rig, 0)
    }

    /// One that begins when `count` WQEs have been consumed.
    pub fn after(rig: &'a Rig, count: u32) -> Self {
        Self { rig, first: rig.shape.start.wrapping_add(count), tags: Vec::new() }
    }

    fn next(&self) -> u32 {
        self.first.wrapping_add(self.tags.len() as u32)
    }

    /// How many WQEs wait.
    fn waiting(&self) -> u16 {
        let Rig { memory, shape, .. } = self.rig;
        let doorbell = shape.has_doorbell.then(|| memory.doorbell.load(Order::SysAcquire));
        let head = wqe::recorded(memory.record.load(Order::SysAcquire));
        if let Some(doorbell) = doorbell {
            let rung = (u64::from_be(doorbell) >> 40) as u16;
            assert!(head.wrapping_sub(rung) as i16 >= 0, "the doorbell came before the record");
        }
        let waiting = head.wrapping_sub(self.next() as u16);
        assert!(u32::from(waiting) <= shape.depth, "the record went backwards, or past a whole ring");
        waiting
    }

    /// Polls once, and has `execute` carry out each WQE that waits.
    pub fn poll_with(&mut self, mut execute: impl FnMut(Wqe)) {
        for _ in 0..self.waiting() {
            let (memory, index) = (&self.rig.memory, self.next());
            // SAFETY: the doorbell record covers the slot.
            let wqe = unsafe { memory.slots[(index % self.rig.shape.depth) as usize].read() };
            let wqe = wqe.filter(|wqe| wqe.header.index == index & 0xffff);
            let wqe = wqe.expect("the record covers an unwritten slot");
            assert_eq!(wqe.header.qp_number, QP_NUMBER);
            execute(wqe);
            self.tags.push(wqe.header.remote_address);
            if wqe.header.flags.contains(WqeFlags::SIGNALLED) {
                memory.completion.complete(self.next());
            }
        }
    }

    pub fn poll(&mut self) {
        self.poll_with(drop);
    }

    /// Polls until `total` WQEs have come.
    pub fn serve(&mut self, total: usize, mut execute: impl FnMut(Wqe)) {
        let mut last_request = sys::now_ns();
        while self.tags.len() < total {
            let before = self.tags.len();
            self.poll_with(&mut execute);
            if self.tags.len() == before {
                let waited = sys::now_ns() - last_request;
                assert!(waited < TIMEOUT_NS / 2, "stranded: request {before} of {total} never came");
                sys::pause(waited);
            } else {
                last_request = sys::now_ns();
            }
        }
    }
}

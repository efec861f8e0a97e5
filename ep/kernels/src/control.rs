//! The small operations on the state, which take their turn in the stream like steps. One block runs them.

use peal_device::{Team, Thread};

use crate::block::Step;
use crate::kernel;
use crate::step::CHANNEL;

/// What to do.
#[repr(C, u32)]
#[derive(Clone, Copy)]
pub enum Control {
    /// Makes the views of a state that the host has just written.
    Open,
    /// Masks a rank, or with 0 takes it back.
    SetMask(u32, i32),
    /// Takes all ranks back, and goes on from a step on which all that do the same agree, however far they had come.
    Reset,
    /// Copies the masks to an array.
    ReadMasks(*mut i32),
    /// Copies the times waited to an array.
    ReadWaits(*mut u64),
    /// Waits until the sources of all puts may be written again.
    Flush,
}

impl Control {
    #[inline(always)]
    unsafe fn run(&self, on: Step) {
        // SAFETY: each thread has ranks of its own, and an array has an element for each rank.
        unsafe {
            let state = on.state;
            for rank in on.each(on.ranks) {
                let (peer, mask) = (on.peer(rank), on.mask_of(rank));
                match *self {
                    Control::Open => (*peer).view = (*peer).window.view(),
                    Control::SetMask(which, is_masked) if which == rank => *mask = is_masked,
                    Control::SetMask(..) => {}
                    Control::Reset => *mask = 0,
                    Control::ReadMasks(to) => *to.add(rank as usize) = *mask,
                    Control::ReadWaits(to) => {
                        *to.add(rank as usize) = *(&raw const (*state).waited_ns).cast::<u64>().add(rank as usize);
                    }
                    Control::Flush => {
                        if (*mask == 0) & !on.is_mapped(rank)
                            && let Err(status) =
                                peal_device::flush(Thread, (*peer).connection, CHANNEL, (*state).head.timeout_ns / 2)
                        {
                            on.mask(rank, status);
                        }
                    }
                }
            }
            if on.block.leads() {
                match *self {
                    Control::Open => {
                        ((*state).head.view, (*state).head.owes_credit) = ((*state).head.window.handle.view(), 1)
                    }
                    // A rank that was masked has had no signals.
                    Control::SetMask(..) => (*state).head.owes_credit = 1,
                    Control::Reset => {
                        let step = (((*state).head.sent >> 40) + 1) << 40;
                        ((*state).head.sent, (*state).head.received, (*state).head.owes_credit) = (step, step, 1);
                    }
                    _ => {}
                }
            }
        }
    }
}

kernel!("Carries out an operation.", Control::run as peal_ep_control);

//! The region behind a group's handle: a [`BarrierState`], and then a [`Member`] for each rank.

use crate::sys::{Word32, Word64};
use crate::{LocalHandle, PeerHandle, RemoteHandle};

/// This rank's state in a group.
#[repr(C)]
pub struct BarrierState {
    /// Twice the number of barriers that this rank has finished, plus one once it has signalled its arrival at the next
    /// to every rank.
    pub steps: Word64,
    /// Not 0 while a team of this rank is in the barrier.
    pub is_entered: Word32,
    /// A signal for each rank: the last barrier that it has reached.
    pub arrivals: LocalHandle,
    /// This rank's number.
    pub rank: u32,
    /// How many ranks there are.
    pub size: u32,
}

/// One rank of a group, this one included.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Member {
    /// The connection to it.
    pub peer: PeerHandle,
    /// Its [`BarrierState::arrivals`].
    pub arrivals: RemoteHandle,
}

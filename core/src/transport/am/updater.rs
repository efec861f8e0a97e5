//! Who makes one session's atomics: this rank's CPU or GPU, or its NIC if other peers of its group reach it by that.

use peal_device::internals::inbox::{AtomicOp, Mark};
use peal_device::internals::sys;

use crate::Error;
use crate::proxy::{NicAtomic, NicAtomics, RegionAddr, ShardState};

/// An atomic that is the NIC's to make. Its region is pinned.
struct Handover {
    place: RegionAddr,
    /// What the inbox must reach before the session's earlier requests are in place.
    mark: Mark,
    is_started: bool,
}

pub(super) struct Updater {
    nic: Option<Box<dyn NicAtomics>>,
    handover: Option<Handover>,
    /// Once it is set the session must end, and updates that are left are dropped.
    pub failure: Option<Error>,
}

impl Updater {
    pub fn new(nic: Option<Box<dyn NicAtomics>>) -> Self {
        Self { nic, handover: None, failure: None }
    }

    /// The word of the update that has begun and not finished, if there is one.
    pub fn unfinished(&self) -> Option<RegionAddr> {
        self.handover.as_ref().map(|handover| handover.place)
    }

    /// As [`ShardState::update`]. After it has returned false, the next call must be for the same update.
    #[inline]
    pub fn update(
        &mut self,
        shard: &mut ShardState,
        place: RegionAddr,
        op: AtomicOp,
        [operand, compare]: [u64; 2],
        result: u64,
    ) -> bool {
        // No NIC makes atomics on a region that it could not register.
        let rkey = || shard.regions.first_rkey(place.region);
        let Some((nic, rkey)) = self.nic.as_mut().filter(|_| op != AtomicOp::Set).and_then(|nic| Some((nic, rkey()?)))
        else {
            return self.failure.is_some() || shard.update(place, op, operand, compare, result);
        };
        let handover = self.handover.get_or_insert_with(|| {
            shard.regions.pin(place.region);
            Handover { place, mark: shard.written(), is_started: false }
        });
        let polled = if handover.is_started {
            nic.poll()
        } else if shard.applied() >= handover.mark {
            // Pairs with the NIC's read of the word, and by way of it with the acquire of whoever waits on that.
            sys::fence(true);
            handover.is_started = true;
            let (address, is_in_gpu) = (place.at.for_threads(false), place.at.is_gpu_only());
            nic.start(NicAtomic { op, address, is_in_gpu, rkey, operand, compare }).map(|()| None)
        } else {
            Ok(None)
        };
        match polled {
            Ok(None) => return false,
            Ok(Some(old)) if result != 0 => {
                // SAFETY: `result` is a reply buffer that the caller holds, which is aligned and has room for a word.
                unsafe { (result as *mut u64).write(old) };
            }
            Ok(Some(_)) => {}
            Err(error) => (self.nic, self.failure) = (None, Some(error)),
        }
        self.handover = None;
        shard.regions.unpin(place.region);
        self.failure.is_none()
    }

    /// Stops the NIC's part, for a session that has ended and has no signal left.
    pub fn close(&mut self, shard: &mut ShardState) {
        self.nic = None;
        if let Some(handover) = self.handover.take() {
            shard.regions.unpin(handover.place.region);
        }
    }
}

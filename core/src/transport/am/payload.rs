//! Receiving a frame's payload into a region: at once where the CPU can write it, and otherwise through the inbox.

use crate::Result;
use crate::proxy::{RegionAddr, ShardState};
use crate::transport::link::{Link, Sink};

/// A payload that is part-way in. Its region is pinned until [`Payload::end`].
pub(super) struct Payload {
    /// `None` if it is being skipped.
    place: Option<RegionAddr>,
    left: usize,
}

impl Payload {
    /// Starts to receive a payload at a checked address, or with `None` to skip it.
    pub fn begin(place: Option<RegionAddr>, bytes: usize, shard: &mut ShardState) -> Self {
        if let Some(place) = place {
            shard.regions.pin(place.region);
        }
        Self { place, left: bytes }
    }

    /// Receives what has come of it. Returns whether that was anything, and whether it is now whole.
    pub fn receive(&mut self, link: &mut dyn Link, shard: &mut ShardState) -> Result<(bool, bool)> {
        let wanted = self.left;
        while self.left != 0 {
            // SAFETY: `place` has `left` checked bytes after it, in a pinned region; the inbox reserved what it is
            // given.
            let taken = unsafe {
                match (self.place, &mut shard.inbox) {
                    (Some(RegionAddr { region, at }), Some(inbox)) if at.cpu == 0 => {
                        let (spot, room) = inbox.reserve(at.gpu, self.left);
                        let taken = if room == 0 { 0 } else { link.receive_payload(Sink::Streamed(spot as _), room)? };
                        inbox.commit(at.gpu, spot, taken);
                        shard.regions.touch(region, inbox.written());
                        taken
                    }
                    (Some(RegionAddr { at, .. }), _) => link.receive_payload(Sink::Cached(at.cpu as _), self.left)?,
                    (None, _) => link.receive_payload(Sink::Discard, self.left)?,
                }
            };
            if taken == 0 {
                break;
            }
            self.left -= taken;
            if let Some(place) = &mut self.place {
                place.at = place.at.plus(taken as u64);
            }
        }
        Ok((self.left != wanted, self.left == 0))
    }

    /// Skips the rest if its region has begun to end, and says whether it did.
    pub fn cut_off(&mut self, shard: &mut ShardState) -> bool {
        let is_closed = self.place.is_some_and(|place| shard.regions.is_closed(place.region));
        if is_closed {
            self.end(shard);
        }
        is_closed
    }

    /// Unpins its region, whether or not it is whole.
    pub fn end(&mut self, shard: &mut ShardState) {
        if let Some(place) = self.place.take() {
            shard.regions.unpin(place.region);
        }
    }
}

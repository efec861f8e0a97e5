//! Posting a list's elements one after another, for as long as that needs no wait.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use peal_device::internals::feed::{Direction, try_post_piece};
use peal_device::internals::sys::now_ns;
use peal_device::{ListElement, Thread};

use super::copier::Advance;
use super::host_team::{CopyKind, HostTeam};
use super::list_memory::Lease;
use super::session::Session;
use crate::{Error, Result, Status};

/// One step makes no more posts than this, and copies about this many bytes.
const POSTS_PER_STEP: u32 = 1024;
pub(crate) const BYTES_PER_STEP: u64 = 256 << 10;

/// Which ends of an element only a GPU can address. An import that is not mapped counts as host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuEnds {
    Neither,
    One,
    Both,
}

/// A checked element that is not empty, with the host's handles. For a get too, `dst` is the import.
#[derive(Clone, Copy)]
pub(crate) struct FeedElement {
    pub element: ListElement,
    pub gpu_ends: GpuEnds,
    pub is_mapped: bool,
}

pub(crate) enum FeedElements {
    /// An array of [`FeedElement`].
    Listed(Lease),
    /// The first, and the distances from each element to the next: in the import, and in the local region.
    Strided(FeedElement, [u64; 2]),
}

pub(crate) struct Feed {
    elements: FeedElements,
    count: u32,
    direction: Direction,
    /// The doorbell is rung after so many posts.
    batch: u32,
    /// The element that is being posted, and how many of its bytes have been.
    next: u32,
    offset: u64,
}

impl Feed {
    /// # Safety
    /// There are `count` elements. Their regions and imports are not released before the feed has ended.
    pub unsafe fn new(elements: FeedElements, count: u32, direction: Direction, batch: u32) -> Self {
        Self { elements, count, direction, batch, next: 0, offset: 0 }
    }

    fn element(&self, nth: u32) -> FeedElement {
        match self.elements {
            // SAFETY: callers stay below the count.
            FeedElements::Listed(ref lease) => unsafe { *lease.as_ptr::<FeedElement>().add(nth as usize) },
            FeedElements::Strided(mut first, strides) => {
                first.element.dst_offset += u64::from(nth) * strides[0];
                first.element.src_offset += u64::from(nth) * strides[1];
                first
            }
        }
    }

    /// Whether an element that has yet to be posted is wanted.
    pub fn has_left(&self, is_wanted: impl Fn(&ListElement) -> bool) -> bool {
        let looked_at = if matches!(self.elements, FeedElements::Listed(_)) { usize::MAX } else { 1 };
        (self.next..self.count).take(looked_at).any(|nth| is_wanted(&self.element(nth).element))
    }

    /// Posts some more of the list.
    pub fn advance(&mut self, session: &Session, channel: u32) -> Result<Advance> {
        let (mut posts, mut copied, mut unrung) = (0, 0, 0);
        while self.next < self.count {
            if posts == POSTS_PER_STEP || copied >= BYTES_PER_STEP {
                session.ring_for_lists(channel)?;
                return Ok(Advance::Worked);
            }
            let FeedElement { element: mut rest, gpu_ends, is_mapped } = self.element(self.next);
            (rest.dst_offset, rest.src_offset) = (rest.dst_offset + self.offset, rest.src_offset + self.offset);
            rest.bytes -= self.offset;
            let bytes = self.post(session, rest, gpu_ends, channel)?;
            if bytes == 0 {
                let advance = if posts == 0 { Advance::Waiting } else { Advance::Worked };
                return session.ring_after(advance, channel);
            }
            (self.next, self.offset) =
                if bytes == rest.bytes { (self.next + 1, 0) } else { (self.next, self.offset + bytes) };
            (posts, unrung) = (posts + 1, unrung + 1);
            if is_mapped && !self.direction.is_queued {
                copied += bytes;
            } else if unrung >= self.batch {
                session.ring_for_lists(channel)?;
                unrung = 0;
            }
        }
        Ok(Advance::Finished)
    }

    #[inline(always)]
    fn post(&self, session: &Session, element: ListElement, gpu_ends: GpuEnds, channel: u32) -> Result<u64> {
        let (runtime, error) = (&session.runtime, Cell::new(None));
        // SAFETY: the device crate passes checked ranges, which are the GPU's own addresses if both ends are in a GPU.
        let copy = |kind, to, from, bytes| unsafe {
            match (kind, gpu_ends) {
                (CopyKind::Mapped, GpuEnds::Both) => runtime.copier()?.copy(to, from, bytes),
                _ => runtime.gpu.as_ref().ok_or(Status::Internal)?.copy(to, from, bytes),
            }
        };
        // SAFETY: the handles are the host's own, and their objects outlast the feed.
        let posted = unsafe {
            match gpu_ends {
                GpuEnds::Neither => try_post_piece(Thread, element, self.direction, channel),
                _ => try_post_piece(HostTeam::new(&copy, &error), element, self.direction, channel),
            }
        };
        posted.map_err(|status| error.take().unwrap_or_else(|| unposted(status)))
    }
}

/// The error of a list that was valid when it began.
pub(super) fn unposted(status: Status) -> Error {
    match status {
        Status::StaleHandle => Error::new(Status::RemoteAccess, "a region was revoked before all of a list was posted"),
        status => status.into(),
    }
}

impl Session {
    /// Rings the doorbells of a channel's queues for what is deferred there.
    pub(super) fn ring_for_lists(&self, channel: u32) -> Result<()> {
        let ring = |session: &Self| {
            if session.host_queue(channel).has_backlog() {
                session.host_queue(channel).publish()?;
            }
            // A post that found the queue full has rung by itself.
            if session.host_queue(channel).unfinished().is_some() {
                session.wakeup.wake_for(session.slot.index);
            }
            Ok(())
        };
        ring(self).and_then(|()| self.twin().as_deref().map_or(Ok(()), ring))
    }

    /// Rings after a step of a list, and passes its outcome on. Each wake-up makes the proxy spin, so steps that find
    /// the channel as it was ring only eight times a second.
    pub(super) fn ring_after(&self, advance: Advance, channel: u32) -> Result<Advance> {
        let reserved = |session: &Self| session.host_queue(channel).reserved();
        let posted = reserved(self).wrapping_add(self.twin().as_deref().map_or(0, reserved));
        let state = now_ns() >> 27 << 32 | u64::from(posted);
        if self.lists(channel).last_rung.swap(state, Ordering::Relaxed) != state || advance != Advance::Waiting {
            self.ring_for_lists(channel)?;
        }
        Ok(advance)
    }
}

//! What carries a session's frames.

use std::os::fd::BorrowedFd;

use crate::Result;
use crate::proto::wire::frame::Frame;
use crate::proxy::SessionWaker;

/// The most frames that are handled as one run.
pub(crate) const RUN: usize = 64;

/// Where a payload's next bytes go.
#[derive(Clone, Copy)]
pub(crate) enum Sink {
    /// To memory that this CPU may read soon.
    Cached(*mut u8),
    /// To memory that only a GPU will read.
    Streamed(*mut u8),
    /// Nowhere.
    Discard,
}

/// One end of an ordered, reliable stream of frames. No call waits or allocates, and an error is final.
pub(crate) trait Link: Send {
    /// How many more frames [`Link::send`] takes.
    fn room(&self) -> usize;

    /// Queues a frame.
    ///
    /// # Safety
    /// The frame's payload is at `payload` until [`Link::flush`] has counted the frame, or the link is dropped.
    unsafe fn send(&mut self, frame: &Frame, payload: *const u8);

    /// Queues frames that have no payload.
    fn send_all(&mut self, frames: &[Frame]);

    /// Sends what it can, and returns the total count of frames that it is done with.
    fn flush(&mut self) -> Result<u64>;

    /// Whether a frame that [`Link::flush`] has counted may still wait in a buffer on its way to the peer.
    fn has_send_buffer(&self) -> bool {
        false
    }

    /// Whether it has [`Link::move_payload`].
    fn can_move_payloads(&self) -> bool {
        false
    }

    /// Copies what it has yet to send of its `nth` frame's payload, counting from 1, and goes on from the copy.
    ///
    /// # Safety
    /// [`Link::flush`] has not counted the frame. `to` has room for its payload, and lasts as that had to.
    unsafe fn move_payload(&mut self, _nth: u64, _to: *mut u8) {
        unreachable!("this link cannot move a payload");
    }

    /// Hands over what it can, and says whether all frames will now reach the peer even if this end or its process
    /// goes away. None of them may have a payload. It is cheaper than [`Link::flush`], until which they may be held
    /// back.
    fn commit(&mut self) -> Result<bool>;

    /// A count that rises when the peer makes room in the link.
    fn progress(&self) -> u64;

    /// The next frames, if any has come. The last payload must have been taken.
    fn arrived(&mut self) -> Result<&[Frame]>;

    /// Takes the first `count` of those, of which only the last may have a payload.
    fn take(&mut self, count: usize);

    /// Takes what has come of the next `bytes` of payload, and returns how much that was.
    ///
    /// # Safety
    /// The sink takes `bytes`, which is no more than is left of the payload.
    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize>;

    /// Ends a run of receiving. Only then may another thread, or a GPU, be told of what was received.
    fn end_receive(&mut self) {}

    /// Whether it holds nothing in either direction. The proxy then skips it until its socket is ready, or it calls its
    /// waker.
    fn is_idle(&self) -> bool;

    /// Gives it what to call when a frame comes or it breaks, if it has no socket to say so.
    fn set_waker(&mut self, _waker: SessionWaker) {}

    /// The socket that the proxy should watch for it.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Says that the socket may be ready again.
    fn socket_ready(&mut self) {}
}

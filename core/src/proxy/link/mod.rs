//! What carries a session's frames.

mod loopback;
mod tcp;

pub use loopback::Faults;
pub(crate) use loopback::LoopbackLink;
pub(crate) use tcp::TcpLink;

use crate::Result;
use crate::wire::frame::Frame;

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

    /// Sends what it can, and returns how many frames it is done with, ever.
    fn flush(&mut self) -> Result<u64>;

    /// The next frame, if it has come. The last one's payload must have been taken.
    fn receive(&mut self) -> Result<Option<Frame>>;

    /// Takes what has come of the next `bytes` of payload, and returns how much that was.
    ///
    /// # Safety
    /// The sink takes `bytes`, which is no more than is left of the payload.
    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize>;

    /// Ends a run of receiving. Only then may another thread, or a GPU, be told of what was received.
    fn rest(&mut self) {}

    /// Says that the link's socket, if it has one, may be ready again.
    fn wake(&mut self) {}
}

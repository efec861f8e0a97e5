//! A toy path, to show what a new one takes: this folder, and one row in each of three tables. `cargo xtask test
//! toy-path` adds it to a copy of the core, and runs the conformance suite over it.
//!
//! It carries active messages within a process, through a queue behind a lock. Unlike a real link, it allocates.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use crate::proto::error::Attempt;
use crate::proto::wire::frame::Frame;
use crate::proxy::{Proxy, SessionWaker};
use crate::sys::rendezvous::{OfferGuard, Rendezvous};
use crate::sys::shared_copy::copy_shared;
use crate::sys::sync::Mutex;
use crate::transport::am;
use crate::transport::interface::{Caps, Connecting, Endpoint, Inbound, Lack, Opening, Provider, Transport};
use crate::transport::link::{Link, Sink};
use crate::{Error, Path, Result, Status};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Toy,
    caps: Caps::ACTIVE_MESSAGES.union(Caps::SAME_PROCESS),
    mode: |config| config.toy,
    open: |env| Ok(Box::new(ToyTransport(env.queues.proxy.clone()))),
    probe: |config, connect_to_self| connect_to_self(config).map_err(|why| Lack::new(why, "report this")),
};

/// The most frames that one direction holds.
const CAPACITY: usize = 64;

static RESPONDER_ENDS: Rendezvous<ToyLink> = Rendezvous::new();

struct ToyTransport(Arc<Proxy>);

impl Transport for ToyTransport {
    unsafe fn connect(&self, _slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        let [there, back] = [(); 2].map(|()| Arc::<Mutex<Direction>>::default());
        let offer = RESPONDER_ENDS.offer(ToyLink::new(back.clone(), there.clone()))?;
        Ok((offer.token.into(), Box::new(ToyConnecting { link: ToyLink::new(there, back), _offer: offer })))
    }

    fn accept(&self, slot: u32, channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        let link = RESPONDER_ENDS.take(hello).ok_or(Status::Unreachable)?;
        Ok((Vec::new(), Box::new(am::serve(link, &self.0, slot, channels))))
    }
}

impl fmt::Display for ToyTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a queue behind a lock")
    }
}

struct ToyConnecting {
    link: ToyLink,
    _offer: OfferGuard<ToyLink>,
}

impl Connecting for ToyConnecting {
    fn finish(self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>> {
        Ok(am::connect(self.link, opening)?)
    }
}

#[derive(Default)]
struct Direction {
    /// Each with a copy of its payload.
    frames: VecDeque<(Frame, Vec<u8>)>,
    taken: u64,
    is_closed: bool,
    receiver: Option<SessionWaker>,
}

impl Direction {
    fn wake_receiver(&self) {
        // Pairs with the fence in `Wakeup::deactivate`.
        fence(Ordering::SeqCst);
        if let Some(receiver) = &self.receiver {
            receiver.wake();
        }
    }
}

struct ToyLink {
    outward: Arc<Mutex<Direction>>,
    inward: Arc<Mutex<Direction>>,
    sent: u64,
    next: Option<Frame>,
    /// The payload of the last frame that was taken, and how much of it has been received.
    payload: (Vec<u8>, usize),
}

impl ToyLink {
    fn new(outward: Arc<Mutex<Direction>>, inward: Arc<Mutex<Direction>>) -> Self {
        Self { outward, inward, sent: 0, next: None, payload: (Vec::new(), 0) }
    }

    fn push(&mut self, frame: Frame, payload: Vec<u8>) {
        let mut outward = self.outward.lock();
        outward.frames.push_back((frame, payload));
        outward.wake_receiver();
        self.sent += 1;
    }
}

impl Link for ToyLink {
    fn room(&self) -> usize {
        CAPACITY - self.outward.lock().frames.len()
    }

    unsafe fn send(&mut self, frame: &Frame, payload: *const u8) {
        let mut copy = vec![0; frame.payload_len()];
        if !copy.is_empty() {
            // SAFETY: the frame's payload is at `payload`, and the copy is as long.
            unsafe { copy_shared(copy.as_mut_ptr(), payload, copy.len()) };
        }
        self.push(*frame, copy);
    }

    fn send_all(&mut self, frames: &[Frame]) {
        frames.iter().for_each(|frame| self.push(*frame, Vec::new()));
    }

    fn flush(&mut self) -> Result<u64> {
        match self.inward.lock().is_closed {
            true => Err(Error::new(Status::PeerLost, "the toy link is closed")),
            false => Ok(self.sent),
        }
    }

    fn commit(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn progress(&self) -> u64 {
        self.outward.lock().taken
    }

    fn arrived(&mut self) -> Result<&[Frame]> {
        self.next = self.inward.lock().frames.front().map(|(frame, _)| *frame);
        Ok(self.next.as_slice())
    }

    fn take(&mut self, _one: usize) {
        let mut inward = self.inward.lock();
        inward.taken += 1;
        self.payload = (inward.frames.pop_front().expect("a frame has arrived").1, 0);
    }

    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize> {
        let (payload, received) = &mut self.payload;
        if let Sink::Cached(to) | Sink::Streamed(to) = sink {
            // SAFETY: the sink takes `bytes`, and the slice has them.
            unsafe { copy_shared(to, payload[*received..][..bytes].as_ptr(), bytes) };
        }
        *received += bytes;
        Ok(bytes)
    }

    fn is_idle(&self) -> bool {
        let inward = self.inward.lock();
        inward.frames.is_empty() && !inward.is_closed
    }

    fn set_waker(&mut self, waker: SessionWaker) {
        self.inward.lock().receiver = Some(waker);
    }
}

impl Drop for ToyLink {
    fn drop(&mut self) {
        let mut outward = self.outward.lock();
        outward.is_closed = true;
        outward.wake_receiver();
    }
}

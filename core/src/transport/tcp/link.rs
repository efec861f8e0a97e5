//! Frames over a TCP connection, many to a system call.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{getpeername, getsockname, sockopt};

use crate::proto::wire::frame::Frame;
use crate::sys::shared_copy::copy_shared;
use crate::transport::link::{Link, RUN, Sink};
use crate::{Error, Result, Status};

/// Payloads up to this size are copied beside their frames; longer ones are sent from where they lie.
const COPIED_BYTES: usize = 96;
/// The frames that may wait to be sent.
const CAPACITY: usize = 1024;
/// The most pieces that one call sends.
const GATHER: usize = 256;
const RECEIVE_BUFFER: usize = 64 << 10;
/// A payload with this much left is received straight into its sink.
const DIRECT_BYTES: usize = 16 << 10;

/// A run of bytes to send, and the total count of frames sent once it is.
struct IoPiece {
    address: usize,
    len: usize,
    frames: u64,
    /// Whether it is one frame's payload, where its sender keeps it. Other pieces follow each other in `headers`.
    is_payload: bool,
}

/// One end of a connection.
pub(super) struct TcpLink {
    socket: OwnedFd,
    /// False between containers of one host that share no network, where it is a Unix socket.
    is_tcp: bool,
    /// Never grows past its capacity, so the pieces' addresses hold. It is emptied when all of them are gone.
    headers: Vec<u8>,
    pieces: VecDeque<IoPiece>,
    queued: u64,
    gone: u64,
    received: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// The frames decoded from `received`, up to the first with a payload, and how many of them are taken.
    decoded: heapless::Vec<Frame, RUN>,
    taken: usize,
    /// Cleared when a call would block, and set again by [`Link::socket_ready`].
    readable: bool,
    writable: bool,
    /// Whether the last write found the socket full, and how often one has succeeded after that.
    was_full: bool,
    resumptions: u64,
    /// Whether the kernel may hold back the last bytes written.
    is_corked: bool,
}

fn lost(error: impl std::fmt::Display) -> Error {
    Error::new(Status::PeerLost, format_args!("the TCP connection broke: {error}"))
}

/// The count that a system call returned, or `None` if it would have blocked.
fn outcome(mut call: impl FnMut() -> isize) -> Result<Option<usize>> {
    loop {
        if let Ok(count) = usize::try_from(call()) {
            return Ok(Some(count));
        }
        match io::Error::last_os_error() {
            error if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            error if error.kind() == ErrorKind::Interrupted => {}
            error => return Err(lost(error)),
        }
    }
}

/// The two ends of a socket, if it is a TCP socket that is still connected.
fn endpoints(socket: &OwnedFd) -> Option<(SocketAddr, SocketAddr)> {
    Some((getsockname(socket).ok()?.try_into().ok()?, getpeername(socket).ok()??.try_into().ok()?))
}

impl TcpLink {
    /// Takes a non-blocking stream socket.
    pub fn new(socket: OwnedFd) -> Self {
        let endpoints = endpoints(&socket);
        if endpoints.is_some_and(|(ours, theirs)| ours.ip() == theirs.ip() || theirs.ip().to_canonical().is_loopback())
        {
            // Within a host there is no congestion, and a pacing algorithm such as BBR costs a timer for each burst.
            // Every kernel has Reno. Where it is not allowed, the default costs only a tenth of the bandwidth.
            _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        Self {
            socket,
            is_tcp: endpoints.is_some(),
            headers: Vec::with_capacity(CAPACITY * (Frame::LEN + COPIED_BYTES)),
            pieces: VecDeque::with_capacity(2 * CAPACITY),
            queued: 0,
            gone: 0,
            received: vec![0; RECEIVE_BUFFER].into(),
            unread: 0..0,
            decoded: heapless::Vec::new(),
            taken: 0,
            readable: true,
            writable: true,
            was_full: false,
            resumptions: 0,
            is_corked: false,
        }
    }

    /// Queues the end of `headers`, from `start` on.
    fn queue_headers(&mut self, start: usize, frames: u64) {
        let (address, len) = (self.headers.as_ptr() as usize + start, self.headers.len() - start);
        match self.pieces.back_mut() {
            Some(last) if !last.is_payload => (last.len, last.frames) = (last.len + len, frames),
            _ => self.pieces.push_back(IoPiece { address, len, frames, is_payload: false }),
        }
    }

    /// Writes as many pieces as the socket takes.
    fn write(&mut self, flags: libc::c_int) -> Result<()> {
        while self.writable && !self.pieces.is_empty() {
            let sent = self.write_once(flags | libc::MSG_NOSIGNAL)?;
            self.writable = sent.is_some();
            let was_full = std::mem::replace(&mut self.was_full, sent.is_none());
            let Some(mut sent) = sent else { break };
            self.resumptions += u64::from(was_full);
            self.is_corked = self.is_tcp && flags & libc::MSG_MORE != 0;
            while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len <= sent) {
                (sent, self.gone) = (sent - piece.len, piece.frames);
            }
            match self.pieces.front_mut() {
                Some(piece) => (piece.address, piece.len) = (piece.address + sent, piece.len - sent),
                None => self.headers.clear(),
            }
        }
        Ok(())
    }

    fn write_once(&self, flags: libc::c_int) -> Result<Option<usize>> {
        let socket = self.socket.as_raw_fd();
        // Fast path: with one piece, `send` saves the kernel from copying in an iovec.
        if let (Some(only), 1) = (self.pieces.front(), self.pieces.len()) {
            // SAFETY: a piece is in `headers`, or a payload that its sender keeps.
            return outcome(|| unsafe { libc::send(socket, only.address as _, only.len, flags) });
        }
        let mut parts = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; GATHER];
        for (part, piece) in parts.iter_mut().zip(&self.pieces) {
            *part = libc::iovec { iov_base: piece.address as *mut _, iov_len: piece.len };
        }
        // SAFETY: all zeros is an empty message.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), self.pieces.len().min(GATHER) as _);
        // SAFETY: each piece is in `headers`, or a payload that its sender keeps.
        outcome(|| unsafe { libc::sendmsg(socket, &message, flags) })
    }

    /// Receives up to `bytes` at `to`, and what follows them into the buffer. Returns how many went to `to`.
    ///
    /// # Safety
    /// `to` takes `bytes`. If that is not 0, the buffer holds nothing unread.
    unsafe fn fill(&mut self, to: *mut u8, bytes: usize) -> Result<usize> {
        if !self.readable {
            return Ok(0);
        }
        self.received.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        // After a long payload the next is likely long too, so take little more than its frame.
        let spare = &mut self.received[self.unread.end..if bytes == 0 { RECEIVE_BUFFER } else { 1024 }];
        let parts = [
            libc::iovec { iov_base: to.cast(), iov_len: bytes },
            libc::iovec { iov_base: spare.as_mut_ptr().cast(), iov_len: spare.len() },
        ];
        let socket = self.socket.as_raw_fd();
        // SAFETY: both parts are writable.
        let count = outcome(|| unsafe {
            match bytes {
                // Fast path: unlike `readv`, `recv` bypasses the kernel's file layer.
                0 => libc::recv(socket, parts[1].iov_base, parts[1].iov_len, 0),
                _ => libc::readv(socket, parts.as_ptr(), 2),
            }
        })?;
        if count == Some(0) {
            return Err(lost("the peer closed it"));
        }
        // A short read emptied the socket, and the next arrival wakes the link.
        let count = count.unwrap_or(0);
        self.readable = count == bytes + parts[1].iov_len;
        self.unread.end += count.saturating_sub(bytes);
        Ok(count.min(bytes))
    }

    fn decode(&mut self) -> Result<()> {
        if self.unread.len() < Frame::LEN {
            // SAFETY: no bytes go to the null pointer.
            unsafe { self.fill(std::ptr::null_mut(), 0) }?;
        }
        for &bytes in self.received[self.unread.clone()].as_chunks().0.iter().take(RUN) {
            let frame = match Frame::decode(bytes) {
                Ok(frame) => frame,
                // Deliver the valid frames before the bad one first.
                Err(error) => return if self.decoded.is_empty() { Err(error) } else { Ok(()) },
            };
            self.unread.start += Frame::LEN;
            self.decoded.push(frame).expect("it was empty, and takes a whole run");
            if frame.payload_len() != 0 {
                break;
            }
        }
        Ok(())
    }
}

impl Link for TcpLink {
    fn room(&self) -> usize {
        let by_headers = (self.headers.capacity() - self.headers.len()) / (Frame::LEN + COPIED_BYTES);
        by_headers.min((2 * CAPACITY - self.pieces.len()) / 2)
    }

    unsafe fn send(&mut self, frame: &Frame, payload: *const u8) {
        assert!(self.room() > 0, "the link is full");
        let (start, len) = (self.headers.len(), frame.payload_len());
        self.headers.extend_from_slice(&frame.encode());
        if (1..=COPIED_BYTES).contains(&len) {
            // SAFETY: the payload has `len` bytes, and `room` has checked the space for them.
            unsafe {
                copy_shared(self.headers.as_mut_ptr().add(start + Frame::LEN), payload, len);
                self.headers.set_len(start + Frame::LEN + len);
            }
        }
        self.queued += 1;
        self.queue_headers(start, self.queued - u64::from(len > COPIED_BYTES));
        if len > COPIED_BYTES {
            self.pieces.push_back(IoPiece { address: payload as usize, len, frames: self.queued, is_payload: true });
        }
    }

    fn send_all(&mut self, frames: &[Frame]) {
        assert!(self.room() >= frames.len(), "the link is full");
        let start = self.headers.len();
        frames.iter().for_each(|frame| self.headers.extend_from_slice(&frame.encode()));
        self.queued += frames.len() as u64;
        self.queue_headers(start, self.queued);
    }

    fn flush(&mut self) -> Result<u64> {
        self.write(0)?;
        if std::mem::take(&mut self.is_corked) {
            // Setting this again sends what the kernel has held back.
            sockopt::set_tcp_nodelay(&self.socket, true).map_err(lost)?;
        }
        Ok(self.gone)
    }

    fn has_send_buffer(&self) -> bool {
        true
    }

    fn can_move_payloads(&self) -> bool {
        true
    }

    unsafe fn move_payload(&mut self, nth: u64, to: *mut u8) {
        let place = self.pieces.partition_point(|piece| piece.frames < nth);
        // A short payload is in `headers` already.
        if let Some(piece) = self.pieces.get_mut(place).filter(|piece| piece.is_payload) {
            // SAFETY: the piece is what is left of the payload, for all of which `to` has room.
            unsafe { copy_shared(to, piece.address as *const u8, piece.len) };
            piece.address = to as usize;
        }
    }

    fn commit(&mut self) -> Result<bool> {
        // The kernel sends these bytes when the socket closes, and queuing them costs a tenth of sending them.
        self.write(libc::MSG_MORE)?;
        Ok(self.pieces.is_empty())
    }

    fn progress(&self) -> u64 {
        self.resumptions
    }

    fn arrived(&mut self) -> Result<&[Frame]> {
        if self.taken == self.decoded.len() {
            self.taken = 0;
            self.decoded.clear();
            self.decode()?;
        }
        Ok(&self.decoded[self.taken..])
    }

    fn take(&mut self, count: usize) {
        self.taken += count;
    }

    unsafe fn receive_payload(&mut self, sink: Sink, bytes: usize) -> Result<usize> {
        let to = match sink {
            Sink::Cached(to) | Sink::Streamed(to) => Some(to),
            Sink::Discard => None,
        };
        if self.unread.is_empty() {
            match to {
                // SAFETY: the sink takes `bytes`, and the buffer holds nothing unread.
                Some(to) if bytes >= DIRECT_BYTES => return unsafe { self.fill(to, bytes) },
                // SAFETY: no bytes go to the null pointer.
                _ => unsafe { self.fill(std::ptr::null_mut(), 0) }?,
            };
        }
        let taken = bytes.min(self.unread.len());
        if let Some(to) = to {
            // SAFETY: the sink takes `bytes`, and the buffer holds `taken` unread bytes.
            unsafe { copy_shared(to, self.received.as_ptr().add(self.unread.start), taken) };
        }
        self.unread.start += taken;
        Ok(taken)
    }

    fn is_idle(&self) -> bool {
        self.pieces.is_empty() && !self.readable && self.unread.len() < Frame::LEN && self.taken == self.decoded.len()
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn socket_ready(&mut self) {
        (self.readable, self.writable) = (true, true);
    }
}

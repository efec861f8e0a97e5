//! The sending half of a control socket, which any thread may use and none waits on.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, sockopt};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::sync::Mutex;
use crate::wire::control::Message;
use crate::{Error, Status};

/// The most descriptors that Linux takes in one call.
pub(super) const DESCRIPTOR_BATCH: usize = 253;
/// Room for a release of every import that a context can have.
const MAX_QUEUED: usize = 64 << 20;
/// Above this, the peer's requests are left unread until it reads our answers.
const CONGESTED: usize = 16 << 10;
const SILENT_BEATS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    Unix,
    Tcp,
}

#[derive(Default)]
struct Output {
    bytes: VecDeque<u8>,
    /// The stream position of the first queued byte.
    sent: u64,
    /// Descriptors, and the position of the byte that each batch goes with.
    batches: VecDeque<(u64, Vec<Arc<OwnedFd>>)>,
    /// The position that the peer had acknowledged at the last heartbeat, and for how many it has stood there.
    acknowledged: u64,
    silent_beats: u32,
    failure: Option<Error>,
}

pub(super) struct Link {
    pub socket: OwnedFd,
    pub transport: Transport,
    output: Mutex<Output>,
}

impl Link {
    pub fn new(socket: OwnedFd, transport: Transport) -> Self {
        Self { socket, transport, output: Mutex::new(Output::default()) }
    }

    /// Sends what the socket takes now, and leaves the rest to the control thread. A failure ends the link.
    pub fn send(&self, message: &Message) {
        self.send_encoded(&message.encode());
    }

    fn send_encoded(&self, message: &[u8]) {
        let mut output = self.output.lock();
        if output.failure.is_some() {
            return;
        }
        let was_idle = output.bytes.is_empty();
        output.bytes.extend(message);
        if output.bytes.len() > MAX_QUEUED {
            self.end(&mut output, Error::new(Status::PeerLost, "the peer has stopped reading its control connection"));
        } else if was_idle {
            self.write(&mut output);
        }
    }

    /// Queues a message behind its descriptors. For the control thread, which then calls [`Link::flush`].
    pub fn queue_with(&self, descriptors: &[Arc<OwnedFd>], message: &Message) {
        let mut output = self.output.lock();
        if output.failure.is_none() {
            for batch in descriptors.chunks(DESCRIPTOR_BATCH) {
                let position = output.sent + output.bytes.len() as u64;
                output.batches.push_back((position, batch.to_vec()));
                output.bytes.extend(Message::Descriptors.encode());
            }
            output.bytes.extend(message.encode());
        }
    }

    /// Sends what the socket takes. True if something is left that no readiness event will announce room for.
    pub fn flush(&self) -> bool {
        self.write(&mut self.output.lock())
    }

    pub fn is_congested(&self) -> bool {
        let output = self.output.lock();
        output.bytes.len() > CONGESTED || !output.batches.is_empty()
    }

    /// Whether the peer will send no more.
    pub fn is_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
    }

    /// Ends the link, and gives the first reason for that. The control thread reads what has arrived, then the end.
    pub fn fail(&self, error: Error) -> Error {
        self.end(&mut self.output.lock(), error)
    }

    fn end(&self, output: &mut Output, error: Error) -> Error {
        // Closing would not do: a forked child may hold the socket too.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        let first = output.failure.take().unwrap_or(error);
        *output = Output { failure: Some(first.clone()), ..Output::default() };
        first
    }

    fn write(&self, output: &mut Output) -> bool {
        while !output.bytes.is_empty() {
            let attached = output.batches.front().filter(|(position, _)| *position == output.sent);
            let next_batch = output.batches.get(usize::from(attached.is_some()));
            let (bytes, _) = output.bytes.as_slices();
            let len =
                next_batch.map_or(bytes.len(), |(position, _)| bytes.len().min((position - output.sent) as usize));
            match send(self.socket.as_fd(), &bytes[..len], attached.map_or(&[], |(_, batch)| batch)) {
                Ok(sent) => {
                    output.batches.pop_front_if(|(position, _)| *position == output.sent);
                    output.bytes.drain(..sent);
                    output.sent += sent as u64;
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return false,
                // The user has too many descriptors in flight, on any of its sockets.
                Err(Errno::TOOMANYREFS) => return true,
                Err(errno) => drop(self.end(output, broken(errno))),
            }
        }
        false
    }

    /// Sends a heartbeat on a TCP link, or ends the link if nothing has been acknowledged for the last few. It is the
    /// peer's kernel that acknowledges, so a peer that is merely stopped or busy stays.
    pub fn beat(&self) {
        let mut output = self.output.lock();
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the request writes one int.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        let acknowledged = output.sent.wrapping_sub(unacknowledged as u64);
        let is_stuck = unacknowledged > 0 && acknowledged == output.acknowledged;
        output.silent_beats = if is_stuck { output.silent_beats + 1 } else { 0 };
        output.acknowledged = acknowledged;
        if output.silent_beats >= SILENT_BEATS {
            self.end(&mut output, broken(Errno::TIMEDOUT));
        }
        drop(output);
        self.send_encoded(&Message::HEARTBEAT);
    }

    /// Backs up [`Link::beat`] on kernels that do not count unacknowledged bytes. Alone, it can be late by half again.
    pub fn expire_when_silent(&self, peer_timeout: Duration) -> io::Result<()> {
        if self.transport == Transport::Tcp {
            sockopt::set_tcp_user_timeout(&self.socket, peer_timeout.as_millis() as u32)?;
        }
        Ok(())
    }

    /// A descriptor that becomes readable when the peer's process ends, if it is another one that this one can see.
    /// The socket alone does not show that while a child that the peer forked lives on.
    pub fn peer_process(&self) -> Option<OwnedFd> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (socket, mut len) = (self.socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the option writes at most `len` bytes. rustix's wrapper cannot hold the pid 0 of another namespace.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len) };
        let is_other = self.transport == Transport::Unix && peer.pid > 0 && peer.pid as u32 != std::process::id();
        pidfd_open(Pid::from_raw(is_other.then_some(peer.pid)?)?, PidfdFlags::empty()).ok()
    }
}

/// A cut comes up to one period before the first heartbeat that it swallows; one more is left for lateness.
pub(crate) fn heartbeat_period(peer_timeout: Duration) -> Duration {
    peer_timeout / (SILENT_BEATS + 2)
}

/// Why a session ended, given what its socket reported.
pub(super) fn broken(errno: Errno) -> Error {
    let why = match errno {
        Errno::PIPE | Errno::CONNRESET => "the peer ended, or closed the connection".into(),
        Errno::TIMEDOUT => "the link to the peer was silent for PEAL_PEER_TIMEOUT".into(),
        _ => format!("the link to the peer broke: {errno}"),
    };
    Error::new(Status::PeerLost, why)
}

fn send(socket: BorrowedFd<'_>, bytes: &[u8], descriptors: &[Arc<OwnedFd>]) -> Result<usize, Errno> {
    let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTOR_BATCH))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(&descriptors)) {
        return Err(Errno::MSGSIZE);
    }
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
}

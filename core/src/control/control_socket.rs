//! The sending half of a control socket. Any thread may use it, and no call blocks.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, sockopt};
use zerocopy::FromZeros;

use super::probe::ProbeState;
use crate::proto::config::NIC_TIMEOUT_FACTOR;
use crate::proto::wire::control::Message;
use crate::proto::wire::notification::Notice;
use crate::sys::sync::Mutex;
use crate::{Error, Status};

/// The most descriptors that Linux takes in one call.
pub(super) const DESCRIPTOR_BATCH: usize = 253;
/// Room for a release of every import that a context can have.
const MAX_QUEUED: usize = 64 << 20;
/// Above this, the peer's requests are left unread until it reads our answers.
const CONGESTED: usize = 16 << 10;
const SILENT_BEATS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SocketKind {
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
    /// The stream position that the peer had acknowledged at the last heartbeat, and for how many heartbeats it has not
    /// moved.
    acknowledged: u64,
    silent_beats: u32,
    /// How many more than [`SILENT_BEATS`] it may be.
    extra_beats: u32,
    failure: Option<Error>,
}

pub(super) struct ControlSocket {
    pub socket: OwnedFd,
    pub transport: SocketKind,
    output: Mutex<Output>,
    pub probe: Mutex<ProbeState>,
}

impl ControlSocket {
    pub fn new(socket: OwnedFd, transport: SocketKind) -> Self {
        Self { socket, transport, output: Mutex::new(Output::default()), probe: Mutex::default() }
    }

    /// Sends what the socket takes now, and leaves the rest to the control thread. A failure ends the link.
    pub fn send(&self, message: &Message) {
        self.send_encoded(&[&message.encode()]);
    }

    /// The same, which allocates nothing while the queue stays within [`ControlSocket::reserve`].
    pub fn send_notice(&self, notice: Notice) {
        let (head, tail) = notice.encode();
        self.send_encoded(&[&head, tail]);
    }

    /// Makes room in the queue for so many bytes.
    pub fn reserve(&self, bytes: usize) -> crate::Result<()> {
        Ok(self.output.lock().bytes.try_reserve(bytes)?)
    }

    fn send_encoded(&self, parts: &[&[u8]]) {
        let mut output = self.output.lock();
        if output.failure.is_some() {
            return;
        }
        let was_idle = output.bytes.is_empty();
        parts.iter().for_each(|&part| output.bytes.extend(part));
        if output.bytes.len() > MAX_QUEUED {
            self.end(&mut output, Error::new(Status::PeerLost, "the peer has stopped reading its control connection"));
        } else if was_idle {
            self.write(&mut output);
        }
    }

    /// Queues a message behind its descriptors. For the control thread, which then calls [`ControlSocket::flush`].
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

    /// Sends what the socket takes. Returns true if the rest needs a timed retry, because no readiness event will come.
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

    /// Shuts the socket down, and returns the first error that did so. The control thread still reads what has arrived.
    pub fn fail(&self, error: Error) -> Error {
        self.end(&mut self.output.lock(), error)
    }

    fn end(&self, output: &mut Output, error: Error) -> Error {
        // Other threads may be using the descriptor, so it stays open.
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
    /// peer's kernel that acknowledges, so a peer that is merely stopped or busy stays, even once its socket is full.
    pub fn tick(&self) {
        let mut output = self.output.lock();
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the request writes one int.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        let acknowledged = output.sent.wrapping_sub(unacknowledged as u64);
        // Linux answers at most one window probe in half a second, so one may go unanswered.
        let is_only_full = || self.tcp_info().is_some_and(|info| info.snd_wnd == 0 && info.probes <= 1);
        let is_stuck = unacknowledged > 0 && acknowledged == output.acknowledged && !is_only_full();
        output.silent_beats = if is_stuck { output.silent_beats + 1 } else { 0 };
        output.acknowledged = acknowledged;
        if output.silent_beats >= SILENT_BEATS + output.extra_beats {
            self.end(&mut output, broken(Errno::TIMEDOUT));
        }
        drop(output);
        self.send_encoded(&[&Message::HEARTBEAT]);
    }

    /// Leaves detecting a silent link to [`ControlSocket::tick`], if the kernel has the `TCP_INFO` fields for that.
    /// `TCP_USER_TIMEOUT` can be 50% late, runs while this process is stopped, and mistakes a full socket for a cut.
    pub fn expire_when_silent(&self, peer_timeout: Duration) -> io::Result<()> {
        if self.transport == SocketKind::Tcp {
            let millis = if self.tcp_info().is_some() { i32::MAX as u32 } else { peer_timeout.as_millis() as u32 };
            sockopt::set_tcp_user_timeout(&self.socket, millis)?;
        }
        Ok(())
    }

    /// Lets the link outlast any silence that the session's NIC does, since it may take the same cable. TCP doubles its
    /// pause after each loss, so it may resume twice as late as the cable.
    pub fn outlast_nic(&self, peer_timeout: Duration) -> io::Result<()> {
        const FACTOR: u32 = 2 * NIC_TIMEOUT_FACTOR;
        self.output.lock().extra_beats = (FACTOR - 1) * (SILENT_BEATS + 2);
        self.expire_when_silent(peer_timeout * FACTOR)
    }

    /// `None` before Linux 5.4, and in sandboxes that emulate an older one.
    fn tcp_info(&self) -> Option<TcpInfo> {
        let (mut info, mut len) = (TcpInfo::new_zeroed(), size_of::<TcpInfo>() as libc::socklen_t);
        let socket = self.socket.as_raw_fd();
        // SAFETY: the option writes at most `len` bytes.
        let code =
            unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) };
        (code == 0 && len as usize == size_of::<TcpInfo>()).then_some(info)
    }
}

/// The start of `struct tcp_info`, of which the C library declares too little.
#[derive(FromZeros)]
#[repr(C)]
struct TcpInfo {
    _states: [u8; 3],
    /// Probes of the peer's window that have had no answer.
    probes: u8,
    _counters: [u32; 56],
    /// How many bytes the peer has room for.
    snd_wnd: u32,
}

/// The timeout covers `SILENT_BEATS` periods, one from a cut to the first lost heartbeat, and one of slack.
pub(crate) fn heartbeat_period(peer_timeout: Duration) -> Duration {
    peer_timeout / (SILENT_BEATS + 2)
}

/// Whether a session ended because its link went silent. The data path will then bring no more replies either.
pub(crate) fn is_silence(cause: &Error) -> bool {
    *cause == broken(Errno::TIMEDOUT)
}

/// What an initiator is told when its responder evicts it.
pub(crate) fn evicted() -> Error {
    Error::new(Status::PeerLost, "the peer has evicted this context")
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

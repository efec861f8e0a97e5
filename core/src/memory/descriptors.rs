//! Passes the descriptors of GPU memory to an importer one at a time, so that neither process holds many.
//!
//! The control connection carries one end of a socket pair with each import. The importer sends the index of a handle
//! on it, in 4 bytes. A thread of the owner exports that handle, and answers with its descriptor or with the text of an
//! error. The thread ends with the import. It is a thread of its own because the driver may make it wait.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};

use crate::proto::text::Escaped;
use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

/// An empty message would read as the end of the stream.
const GRANTED: &[u8] = b"+";
const MAX_ANSWER: usize = 512;

/// `None` once the server has been dropped.
type ExportFn = RwLock<Option<Box<dyn Fn(usize) -> Result<OwnedFd> + Send + Sync>>>;

/// The owner's side. Dropping it waits for the exports that are under way, and allows no more.
pub(super) struct Server {
    export: Arc<ExportFn>,
    sockets: Mutex<Vec<Weak<OwnedFd>>>,
}

impl Server {
    /// `export` gives a new descriptor for the handle with an index. The index comes from the importer, unchecked.
    pub(super) fn new(export: impl Fn(usize) -> Result<OwnedFd> + Send + Sync + 'static) -> Self {
        Self { export: Arc::new(RwLock::new(Some(Box::new(export)))), sockets: Mutex::default() }
    }

    /// The socket for one importer. This neither waits nor calls the driver.
    pub(super) fn open(&self) -> Result<OwnedFd> {
        let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .map_err(io::Error::from)?;
        let (socket, export) = (Arc::new(ours), self.export.clone());
        let mut sockets = self.sockets.lock();
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(&socket));
        crate::sys::thread::spawn("peal-export", move || serve(&socket, &export))?;
        Ok(theirs)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        *self.export.write().unwrap_or_else(PoisonError::into_inner) = None;
        let sockets = self.sockets.lock();
        sockets.iter().filter_map(Weak::upgrade).for_each(|socket| _ = net::shutdown(&socket, Shutdown::Both));
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

fn serve(socket: &OwnedFd, export: &ExportFn) {
    let mut index = [0; 4];
    while let Ok((4, _)) = retry_on_intr(|| net::recv(socket, &mut index, RecvFlags::empty())) {
        let exported = match &*export.read().unwrap_or_else(PoisonError::into_inner) {
            Some(export) => export(u32::from_le_bytes(index) as usize),
            None => return,
        };
        let sent = exported.and_then(|fd| Ok(send(socket, GRANTED, Some(&fd))?));
        if sent.or_else(|error| send(socket, error.to_string().as_bytes(), None)).is_err() {
            return;
        }
    }
}

fn send(socket: &OwnedFd, bytes: &[u8], fd: Option<&OwnedFd>) -> io::Result<()> {
    let (mut space, fds) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], fd.map(AsFd::as_fd));
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if fds.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(fds.as_slice()));
    }
    retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// The importer's side.
pub(super) struct Client {
    socket: OwnedFd,
    timeout: Duration,
}

impl Client {
    /// `socket` is from the owner's [`Server::open`], and `timeout` is for each answer.
    pub(super) fn new(socket: OwnedFd, timeout: Duration) -> Self {
        Self { socket, timeout }
    }

    /// The descriptor of the handle with this index.
    pub(super) fn fetch(&self, index: usize) -> Result<OwnedFd> {
        self.ask(index as u32).map_err(|error| error.during("getting a file descriptor from its owner"))
    }

    fn ask(&self, index: u32) -> Result<OwnedFd> {
        sockopt::set_socket_timeout(&self.socket, Timeout::Recv, Some(self.timeout)).map_err(io::Error::from)?;
        send(&self.socket, &index.to_le_bytes(), None)?;
        let (mut text, mut space) = ([0; MAX_ANSWER], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        // Suspending this process interrupts the call, and the retry restarts the timeout.
        let answer = retry_on_intr(|| {
            net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut text)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        });
        let fd = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        fd.ok_or_else(|| match answer {
            Err(Errno::AGAIN) => {
                Error::new(Status::TimedOut, format_args!("no answer within PEAL_CONNECT_TIMEOUT ({:?})", self.timeout))
            }
            Err(errno) => io::Error::from(errno).into(),
            // The kernel drops a descriptor for which this process has no room.
            Ok(answer) if answer.flags.contains(ReturnFlags::CTRUNC) => io::Error::from(Errno::MFILE).into(),
            Ok(answer) if answer.bytes == 0 => Error::new(Status::PeerLost, "the owner, or its region, has ended"),
            Ok(answer) => {
                Error::new(Status::NotMapped, format_args!("at the owner: {}", Escaped::new(&text[..answer.bytes])))
            }
        })
    }
}

impl Drop for Client {
    /// Closing would not end the owner's thread if a forked child holds the socket too.
    fn drop(&mut self) {
        _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

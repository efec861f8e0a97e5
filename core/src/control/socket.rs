//! Opening sockets that a forked child does not keep open.
//!
//! A peer learns of this process's death when its sockets close, which they would not while a child held them. So a
//! forked child replaces each of them with an unconnected socket.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::sys::sync::{Mutex, MutexGuard};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The inode of the last socket opened at each descriptor number, which tells whether the number still names it.
type Sockets = BTreeMap<RawFd, Inode>;
type Inode = (libc::dev_t, libc::ino_t);

/// Locked while a socket is opened and across a fork, so that no child has a socket which is not listed.
static SOCKETS: Mutex<Sockets> = Mutex::new(BTreeMap::new());

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Sockets>>>> = const { Cell::new(None) };
}

/// A new non-blocking stream socket.
pub(super) fn stream_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    listed(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

/// The next connection of a non-blocking listener.
pub(super) fn accept(listener: &OwnedFd) -> Result<OwnedFd, Errno> {
    listed(|| net::accept_with(listener, FLAGS))
}

fn listed(open: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    // Two threads may both register the handlers, which is harmless. A lock could be inherited locked by a fork.
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.load(Ordering::Acquire) {
        // SAFETY: the child's handler makes only system calls and unlocks a lock that its own thread holds.
        if unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } != 0 {
            return Err(Errno::NOMEM);
        }
        REGISTERED.store(true, Ordering::Release);
    }
    let mut sockets = SOCKETS.lock();
    let socket = open()?;
    sockets.insert(socket.as_raw_fd(), inode(socket.as_raw_fd()).ok_or(Errno::NOMEM)?);
    Ok(socket)
}

fn inode(fd: RawFd) -> Option<Inode> {
    // SAFETY: all zeros is a `stat`, and the call writes one. It takes a descriptor that may be closed.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &raw mut status) == 0).then_some((status.st_dev, status.st_ino))
    }
}

extern "C" fn before_fork() {
    FORKING.set(FORKING.take().or_else(|| Some(ManuallyDrop::new(SOCKETS.lock()))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(sockets) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for (&fd, _) in sockets.iter().filter(|&(&fd, &known)| inode(fd) == Some(known)) {
        // SAFETY: the descriptor is peal's, and no other thread is left to use it. Its number stays taken, so that its
        // owner can reach no other file by it. Closing it first leaves room for the new socket under `ulimit -n`.
        unsafe {
            libc::close(fd);
            let blank =
                net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).map(IntoRawFd::into_raw_fd);
            if let Some(blank) = blank.ok().filter(|&blank| blank != fd) {
                libc::dup3(blank, fd, libc::O_CLOEXEC);
                libc::close(blank);
            }
        }
    }
}

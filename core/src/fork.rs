//! Telling that an object was made by an ancestor of this process. A forked child has its copy of the object but none of
//! its threads, and shares its queues and sockets with the parent, so it must leave the object alone.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result, Status};

/// How many forks lie between the first process that used peal and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);

/// The process in which an object was made. Unlike a process id, checking it takes no system call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(u64);

impl Owner {
    pub fn this_process() -> Result<Self> {
        extern "C" fn in_child() {
            DEPTH.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTERED: OnceLock<libc::c_int> = OnceLock::new();
        // SAFETY: the handler makes one atomic add, which a forked child may do.
        match *REGISTERED.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(in_child)) }) {
            0 => Ok(Self(DEPTH.load(Ordering::Relaxed))),
            code => Err(std::io::Error::from_raw_os_error(code).into()),
        }
    }

    #[inline]
    pub fn is_ancestor(self) -> bool {
        DEPTH.load(Ordering::Relaxed) != self.0
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_ancestor() {
            let why = "this object was inherited by a fork, and works only in the process that made it";
            return Err(Error::new(Status::StaleHandle, why));
        }
        Ok(())
    }
}

//! Telling that an object was made by an ancestor of this process. A forked child has its copy of the object but none
//! of its threads, and shares its queues and sockets with the parent, so it must leave the object alone.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::{Error, Result, Status};

/// Grows with each fork between the first process that used peal and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);

/// The process in which an object was made. Unlike a process id, checking it takes no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(u64);

impl Owner {
    pub fn this_process() -> Result<Self> {
        extern "C" fn in_child() {
            DEPTH.fetch_add(1, Ordering::Relaxed);
        }
        // Two threads may both register the handler, which is harmless. A lock could be inherited locked by a fork.
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        // SAFETY: the handler makes one atomic add, which a forked child may do.
        if !REGISTERED.load(Ordering::Relaxed) && unsafe { libc::pthread_atfork(None, None, Some(in_child)) } != 0 {
            return Err(Error::new(Status::OutOfMemory, "no memory for a fork handler"));
        }
        REGISTERED.store(true, Ordering::Relaxed);
        Ok(Self(DEPTH.load(Ordering::Relaxed)))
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

//! Starting peal's threads.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

use crate::{Error, Result};

/// A fault raises these in the thread that caused it. Blocked, they would bypass the application's crash handler.
const SYNCHRONOUS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Starts a thread that takes none of the application's signals. It inherits its mask, so none can slip in at its start.
pub(crate) fn spawn<T: Send + 'static>(name: &str, run: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises one set and `pthread_sigmask` the other.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        SYNCHRONOUS.into_iter().for_each(|signal| _ = libc::sigdelset(blocked.as_mut_ptr(), signal));
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    let spawned = Builder::new().name(name.into()).spawn(run);
    // SAFETY: this is the mask that was saved above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned.map_err(|error| Error::from(error).during(format_args!("starting the thread {name} (see `ulimit -u`)")))
}

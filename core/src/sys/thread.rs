//! Starting peal's threads.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Builder, JoinHandle};

use super::fork::Owner;
use crate::{Error, Result};

/// A fault raises these in the thread that caused it. Blocked, they would bypass the application's crash handler.
const SYNCHRONOUS: [libc::c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// Starts a thread that takes none of the application's signals. It inherits the blocked mask, so no signal reaches it
/// while it starts.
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

/// Tells a [`Worker`]'s thread to return.
#[derive(Clone, Default)]
pub(crate) struct StopFlag(Arc<AtomicBool>);

impl StopFlag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// A thread that is stopped and joined when this is dropped.
pub(crate) struct Worker {
    stop: StopFlag,
    wake: Box<dyn Fn() + Send + Sync>,
    thread: Option<JoinHandle<()>>,
    owner: Owner,
}

impl Worker {
    /// Starts `run`, which must return soon after its flag is set. `wake` ends whatever it sleeps in, besides `park`.
    pub fn spawn(
        name: &str,
        wake: impl Fn() + Send + Sync + 'static,
        run: impl FnOnce(StopFlag) + Send + 'static,
    ) -> Result<Self> {
        let (stop, owner) = (StopFlag::default(), Owner::this_process()?);
        let flag = stop.clone();
        Ok(Self { stop, wake: Box::new(wake), thread: Some(spawn(name, move || run(flag))?), owner })
    }

    pub fn unpark(&self) {
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.owner.is_ancestor() {
            // A forked child does not have the thread.
            return std::mem::forget(self.thread.take());
        }
        self.stop.0.store(true, Ordering::Relaxed);
        (self.wake)();
        self.unpark();
        // The thread itself may drop the last owner, and it cannot join itself.
        if let Some(thread) = self.thread.take().filter(|it| it.thread().id() != thread::current().id()) {
            _ = thread.join();
        }
    }
}

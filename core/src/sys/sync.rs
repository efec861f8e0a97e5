//! Locks that become loom's under `--cfg loom`, so that the models check the code that ships.
//!
//! Poisoning is ignored: users keep their state whole across every call that can panic.

use std::sync::PoisonError;

#[cfg(loom)]
use loom::sync as imp;
#[cfg(not(loom))]
use std::sync as imp;

pub(crate) use imp::MutexGuard;

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    #[cfg(loom)]
    pub(crate) fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    #[cfg(not(loom))]
    pub(crate) const fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    /// `None` if it is held, and for good once a holder has panicked.
    #[cfg(not(loom))]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Condvar(imp::Condvar);

impl Condvar {
    #[cfg(loom)]
    pub(crate) fn new() -> Self {
        Self(imp::Condvar::new())
    }

    #[cfg(not(loom))]
    pub(crate) const fn new() -> Self {
        Self(imp::Condvar::new())
    }

    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    /// Under loom the time never runs out.
    pub(crate) fn wait_timeout<'a, T>(&self, guard: MutexGuard<'a, T>, time: std::time::Duration) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, time).unwrap_or_else(PoisonError::into_inner).0
    }

    #[cfg_attr(loom, track_caller)]
    pub(crate) fn notify_all(&self) {
        #[cfg(loom)]
        if peal_device::internals::sys::model::fault_here().is_some() {
            return;
        }
        self.0.notify_all();
    }
}

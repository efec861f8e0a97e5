//! Writing to memory that may be a GPU's.

use core::convert::Infallible;
use core::sync::atomic::{AtomicU32, Ordering};

/// How the CPU writes the posting threads' own memory.
pub trait Store {
    /// Why a write can fail.
    type Error;

    /// Copies values that have no destructor.
    ///
    /// # Safety
    /// `to` has room for them in that memory, and nothing else uses it during the call.
    unsafe fn write<T>(&self, to: *const T, values: &[T]) -> Result<(), Self::Error>;

    /// Writes words that posting threads may be reading. Each is seen whole.
    ///
    /// # Safety
    /// `address` is aligned, and has room for them in that memory.
    unsafe fn store_words(&self, address: u64, words: &[u32]) -> Result<(), Self::Error>;
}

/// For memory that the CPU addresses.
pub struct CpuStore;

impl Store for CpuStore {
    type Error = Infallible;

    unsafe fn write<T>(&self, to: *const T, values: &[T]) -> Result<(), Infallible> {
        // SAFETY: the caller has the room to itself, and the values have no destructor that would run twice.
        unsafe { to.cast_mut().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(())
    }

    unsafe fn store_words(&self, address: u64, words: &[u32]) -> Result<(), Infallible> {
        for (word, &value) in (address..).step_by(4).zip(words) {
            // SAFETY: `address` is aligned, and has room for all the words.
            unsafe { AtomicU32::from_ptr(word as *mut u32) }.store(value, Ordering::Release);
        }
        Ok(())
    }
}

/// Writes an array `BATCH` values at a time, since each write to a GPU is a call of the driver.
///
/// # Safety
/// As for [`Store::write`].
pub(super) unsafe fn write_all<S: Store, T, const BATCH: usize>(
    store: &S,
    mut to: *const T,
    mut values: impl Iterator<Item = T>,
) -> Result<(), S::Error> {
    loop {
        let batch: heapless::Vec<T, BATCH> = values.by_ref().take(BATCH).collect();
        if batch.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller has room for all the values, and `to` is where this batch belongs.
        unsafe { store.write(to, &batch) }?;
        to = to.wrapping_add(batch.len());
    }
}

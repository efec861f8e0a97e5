//! Buffers that are set aside whole, so that using them never allocates, but take memory only as they are used.
//!
//! They come from the kernel, since the allocator writes a header beside each buffer, and so commits a page for it. A
//! peer has many, and may never use some of them.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use crate::Result;

/// Room for values, on pages of its own. It neither reads nor drops them.
pub(crate) struct ReservedPages<T> {
    first: NonNull<T>,
    bytes: usize,
}

// SAFETY: it owns its memory, as a box does.
unsafe impl<T: Send> Send for ReservedPages<T> {}

impl<T> ReservedPages<T> {
    /// Room for `count` values, which is not 0.
    pub fn try_new(count: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096 && !std::mem::needs_drop::<T>()) };
        let bytes = count.saturating_mul(size_of::<T>());
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks an address that nothing uses.
        let address = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, -1, 0) };
        let first = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED);
        Ok(Self { first: first.ok_or_else(std::io::Error::last_os_error)?, bytes })
    }

    /// The same, which fails as a collection of `std` does.
    pub fn new(count: usize) -> Self {
        let layout = Layout::array::<T>(count).expect("a buffer fits in the address space");
        Self::try_new(count).unwrap_or_else(|_| handle_alloc_error(layout))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.first.as_ptr()
    }
}

impl<T> Drop for ReservedPages<T> {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and this is its last use.
        if unsafe { libc::munmap(self.as_ptr().cast(), self.bytes) } != 0 {
            log::warn!("unmapping a buffer: {}", std::io::Error::last_os_error());
        }
    }
}

/// A first-in, first-out queue with a fixed capacity, whose values are one slice.
///
/// A ring goes through all its memory, however little it holds at a time. This moves its values back to the start once
/// they fit before themselves, so it stays within twice the most that it has held, and copies at most one value for
/// each that is taken.
pub(crate) struct Fifo<T> {
    /// Twice the capacity. The `len` values from `head` on are initialised.
    pages: ReservedPages<T>,
    head: usize,
    len: usize,
    capacity: usize,
}

impl<T> Fifo<T> {
    pub fn try_new(capacity: usize) -> Result<Self> {
        Ok(Self { pages: ReservedPages::try_new(capacity.saturating_mul(2))?, head: 0, len: 0, capacity })
    }

    /// The same, which fails as a collection of `std` does.
    pub fn new(capacity: usize) -> Self {
        Self { pages: ReservedPages::new(capacity.saturating_mul(2)), head: 0, len: 0, capacity }
    }

    /// Where `count` more values go. It panics unless they are within the capacity.
    #[inline]
    fn room_for(&mut self, count: usize) -> *mut T {
        assert!(count <= self.capacity - self.len, "the queue is full");
        let start = self.pages.as_ptr();
        // SAFETY: the values move only to memory that lies before them. Afterwards `head` is at most `len`, so the new
        // ones end within twice the capacity.
        unsafe {
            if self.len == 0 {
                self.head = 0;
            } else if self.head >= self.len {
                start.copy_from_nonoverlapping(start.add(std::mem::take(&mut self.head)), self.len);
            }
            start.add(self.head + self.len)
        }
    }

    #[inline]
    pub fn push(&mut self, value: T) {
        // SAFETY: there is room for it.
        unsafe { self.room_for(1).write(value) };
        self.len += 1;
    }

    pub fn extend_from_slice(&mut self, values: &[T])
    where
        T: Copy,
    {
        // SAFETY: there is room for them, and they are not in this queue, which is borrowed exclusively.
        unsafe { self.room_for(values.len()).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        self.len += values.len();
    }

    /// Takes the oldest value.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }

    /// Takes the oldest value, if it is due.
    #[inline]
    pub fn pop_if(&mut self, is_due: impl FnOnce(&T) -> bool) -> Option<T> {
        // SAFETY: the queue forgets the value next, so it keeps one owner.
        let value = unsafe { std::ptr::read(self.first().filter(|first| is_due(first))?) };
        self.discard(1);
        Some(value)
    }

    /// Forgets the oldest `count` values.
    #[inline]
    pub fn discard(&mut self, count: usize) {
        assert!(count <= self.len, "the queue has fewer values");
        (self.head, self.len) = (self.head + count, self.len - count);
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: those values are initialised, and lie inside the pages.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr().add(self.head), self.len) }
    }
}

impl<T> DerefMut for Fifo<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: those values are initialised, lie inside the pages, and are borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.pages.as_ptr().add(self.head), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::Status;

    proptest! {
        #[test]
        fn a_queue_keeps_its_order_within_twice_the_most_that_it_has_held(
            capacity in 1_usize..40,
            steps in prop::collection::vec((0_u8..4, 0_usize..40), 0..200),
        ) {
            let (mut queue, mut model, mut most) = (Fifo::new(capacity), VecDeque::new(), 0);
            for (nth, (step, count)) in steps.into_iter().enumerate() {
                let values = Vec::from_iter((0..count.min(capacity - model.len())).map(|index| (nth, index)));
                match step {
                    0 => values.iter().for_each(|&value| queue.push(value)),
                    1 => queue.extend_from_slice(&values),
                    2 => prop_assert_eq!(queue.pop_if(|_| count % 4 != 0), model.pop_front_if(|_| count % 4 != 0)),
                    _ => queue.discard(model.drain(..count.min(model.len())).len()),
                }
                model.extend(values.into_iter().filter(|_| step < 2));
                most = most.max(model.len());
                prop_assert_eq!(&model, &&*queue);
                prop_assert!(queue.head + queue.len <= 2 * most);
            }
        }
    }

    #[test]
    #[should_panic = "the queue is full"]
    fn a_queue_takes_no_more_than_its_capacity() {
        Fifo::new(2).extend_from_slice(&[1, 2, 3]);
    }

    #[test]
    fn room_that_the_kernel_refuses_is_an_error() {
        assert_eq!(Fifo::<u64>::try_new(usize::MAX).err().map(|error| error.status()), Some(Status::OutOfMemory));
    }
}

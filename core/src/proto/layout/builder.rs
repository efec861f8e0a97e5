//! Placing arrays in one block of memory.

use core::marker::PhantomData;

/// Every array starts on a cache line of its own.
const LINE: u64 = 128;

/// An array in a block, by its offset.
pub struct Array<T> {
    offset: u64,
    len: u64,
    element: PhantomData<fn() -> T>,
}

impl<T> Array<T> {
    /// The address of an element, in the block that starts at `base`.
    pub fn at(&self, base: u64, index: impl Into<u64>) -> u64 {
        let index = index.into();
        assert!(index <= self.len, "index {index} is outside an array of {}", self.len);
        base + self.offset + index * size_of::<T>() as u64
    }

    /// The address and the length in bytes of the whole array.
    pub fn span(&self, base: u64) -> (u64, u64) {
        (base + self.offset, self.len * size_of::<T>() as u64)
    }

    /// The address of an element, as a pointer.
    pub fn ptr(&self, base: u64, index: impl Into<u64>) -> *const T {
        self.at(base, index) as *const T
    }
}

/// Hands out the arrays of one block, which starts on a cache line.
pub struct LayoutBuilder {
    /// The bytes that the arrays so far take.
    pub len: u64,
}

impl LayoutBuilder {
    /// A block with no arrays.
    pub const EMPTY: Self = Self { len: 0 };

    /// Adds an array of `len` elements.
    pub const fn array<T>(&mut self, len: u64) -> Array<T> {
        let offset = self.len.next_multiple_of(LINE);
        self.len = offset + len * size_of::<T>() as u64;
        Array { offset, len, element: PhantomData }
    }
}

/// How many words of eight bytes fill whole cache lines and hold `words`.
pub(super) const fn whole_lines(words: u32) -> u32 {
    words.next_multiple_of(LINE as u32 / 8)
}

//! The three kinds of inbox entry.

use super::TILE;
use crate::Team;
use crate::copy::{self, CopyShare};
use crate::sys::{self, Order, Quad, Word64, join, split};

/// Four words, whose meaning depends on the ring.
#[repr(C, align(32))]
#[derive(Default)]
pub struct InboxEntry([Quad; 2]);

/// What to do to a 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AtomicOp {
    Set = 0,
    Add = 1,
    CompareSwap = 2,
}

impl AtomicOp {
    /// Applies the operation to `word`, with relaxed ordering. Returns the old value, or 0 for a set.
    #[inline(always)]
    pub fn apply(self, word: &Word64, operand: u64, compare: u64) -> u64 {
        self.apply_in(Order::SysRelaxed, word, operand, compare)
    }

    #[inline(always)]
    fn apply_in(self, scope: Order, word: &Word64, operand: u64, compare: u64) -> u64 {
        match self {
            Self::Set => {
                word.store(operand, Order::SysRelaxed);
                0
            }
            Self::Add => word.fetch_add(operand, scope),
            Self::CompareSwap => word.compare_swap(compare, operand, scope),
        }
    }
}

/// An atomic operation that is applied after every entry before it.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    /// The word's address. Its low bit holds [`Self::WITHIN_GPU`].
    target: u64,
    operand: u64,
    compare: u64,
    /// The address that takes the old value, or 0. Its low bits hold the operation and [`Self::IN_HOST_MEMORY`].
    result: u64,
}

impl Atomic {
    pub(super) const NONE: Self = Self { target: 0, operand: 0, compare: 0, result: 0 };
    const OP: u64 = 3;
    const IN_HOST_MEMORY: u64 = 4;
    const WITHIN_GPU: u64 = 1;

    /// `target` and `result` are 8-byte aligned; `result` may be 0.
    pub fn new(op: AtomicOp, target: u64, in_host_memory: bool, operand: u64, compare: u64, result: u64) -> Self {
        let place = if in_host_memory { Self::IN_HOST_MEMORY } else { 0 };
        Self { target, operand, compare, result: result | place | op as u64 }
    }

    #[inline(always)]
    pub(super) fn from_words([target, operand, compare, result]: [u64; 4]) -> Self {
        Self { target, operand, compare, result }
    }

    /// Narrows the operation to GPU scope. CUDA allows no wider scope on host memory unless the GPU has host-native
    /// atomics.
    pub fn within_gpu(self) -> Self {
        Self { target: self.target | Self::WITHIN_GPU, ..self }
    }

    /// # Safety
    /// The addresses are valid for the caller.
    #[inline(always)]
    pub unsafe fn apply(self) {
        let op = match self.result & Self::OP {
            0 => AtomicOp::Set,
            1 => AtomicOp::Add,
            _ => AtomicOp::CompareSwap,
        };
        // Pairs with the acquire of whoever waits on the word: what arrived before it is in place.
        sys::fence(self.result & Self::IN_HOST_MEMORY != 0);
        // SAFETY: the caller upholds this function's contract.
        let word = unsafe { &*((self.target & !Self::WITHIN_GPU) as *const Word64) };
        let old = if self.target & Self::WITHIN_GPU == 0 {
            op.apply(word, self.operand, self.compare)
        } else {
            op.apply_in(Order::Relaxed, word, self.operand, self.compare)
        };
        // SAFETY: the result address is 0 or valid, by this function's contract.
        if let Some(result) = unsafe { ((self.result & !7) as *const Word64).as_ref() } {
            result.store(old, Order::SysRelaxed);
        }
    }
}

#[cfg(not(target_arch = "nvptx64"))]
impl Atomic {
    pub(super) fn words(self) -> [u64; 4] {
        [self.target, self.operand, self.compare, self.result]
    }

    /// Whether it has only a target and an operand.
    pub(super) fn is_signal(self) -> bool {
        self.compare == 0 && self.result & !7 == 0
    }
}

impl InboxEntry {
    /// # Safety
    /// No reader uses the entry.
    #[inline(always)]
    pub unsafe fn write(&self, words: [u64; 4]) {
        let [[a, b], [c, d], [e, f], [g, h]] = [split(words[0]), split(words[1]), split(words[2]), split(words[3])];
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            self.0[0].write([a, b, c, d]);
            self.0[1].write([e, f, g, h]);
        }
    }

    /// # Safety
    /// The proxy has published the entry, and does not reuse it during the call.
    #[inline(always)]
    unsafe fn read(&self) -> [u64; 4] {
        // SAFETY: the entry is published, by this function's contract.
        let ([a, b, c, d], [e, f, g, h]) = unsafe { (self.0[0].read(), self.0[1].read()) };
        [join(a, b), join(c, d), join(e, f), join(g, h)]
    }

    /// Decodes an entry of the value ring: `[to, value, bytes, _]`.
    ///
    /// # Safety
    /// As for [`InboxEntry::read`].
    #[inline(always)]
    pub(super) unsafe fn value(&self) -> (u64, u64, u32) {
        // SAFETY: the entry is published, by this function's contract.
        let [to, value, bytes, _] = unsafe { self.read() };
        (to, value, bytes as u32)
    }

    /// Copies the caller's share of an entry of the copy ring: `[to, from, bytes, _]`. The proxy has placed its buffer
    /// so that the two addresses are equal modulo 16.
    ///
    /// # Safety
    /// As for [`InboxEntry::read`], and both ranges are valid for the caller.
    #[inline(always)]
    pub(super) unsafe fn apply_copy<T: Team>(&self, share: CopyShare) {
        // SAFETY: the entry is published, and its ranges valid, by this function's contract.
        unsafe {
            let [to, from, bytes, _] = self.read();
            if !T::IS_BLOCK {
                return copy::copy_congruent(share, T::LOADS_IN_FLIGHT, to, from, bytes as u32);
            }
            // Each load crosses PCIe, so a block keeps the most in flight. With a constant stride they share one
            // address, which saves registers. In a block of less than a tile, each thread does several threads' parts.
            let mut rank = share.rank;
            while rank < TILE {
                copy::copy_congruent(
                    CopyShare { rank, size: TILE },
                    copy::MOST_LOADS_IN_FLIGHT,
                    to,
                    from,
                    bytes as u32,
                );
                rank += share.size;
            }
        }
    }

    /// # Safety
    /// As for [`InboxEntry::read`].
    #[inline(always)]
    pub(super) unsafe fn atomic(&self) -> Atomic {
        // SAFETY: the entry is published, by this function's contract.
        Atomic::from_words(unsafe { self.read() })
    }
}

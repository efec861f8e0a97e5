//! A copy of a small batch in words that carry their own flag. A waiter reads it beside the count of filled entries,
//! which saves a second trip over PCIe for the entries.
//!
//! The batch is one signal, and at most one value before it. The proxy writes a copy only when all earlier batches have
//! been applied, and the flag alternates from copy to copy. So a reader that holds the lock can meet the words of only
//! two copies, and has one whole if all the flags agree.

use super::{Atomic, Counts};
use crate::copy::write_value;
use crate::sys::{self, Word64};

const FLAG: u64 = 1 << 63;
/// The first word holds the batch's start, and then these.
const START: u64 = (1 << 48) - 1;
const BYTES_SHIFT: u32 = 48;
const KIND_SHIFT: u32 = 52;
/// The top bits of the value and the operand, whose own words need that bit for the flag.
const VALUE_TOP: u64 = 1 << 55;
const OPERAND_TOP: u64 = 1 << 56;
const IS_VALID: u64 = 1 << 57;

/// The words `[start, end]`, `[to, value]` and `[target, operand]`.
#[repr(C)]
#[derive(Default)]
pub struct FlaggedEntry([Sector; 3]);

/// Two words with 32 bytes to themselves. Loads from one sector of host memory cross PCIe one after another.
#[repr(C, align(32))]
#[derive(Default)]
struct Sector([Word64; 2]);

/// One reading of a [`FlaggedEntry`], which may be stale or torn.
#[derive(Clone, Copy)]
pub(super) struct FlaggedBatch([[u64; 2]; 3]);

impl FlaggedEntry {
    #[inline(always)]
    pub(super) fn load(&self) -> FlaggedBatch {
        FlaggedBatch([sys::load_pair(&self.0[0].0), sys::load_pair(&self.0[1].0), sys::load_pair(&self.0[2].0)])
    }
}

#[cfg(not(target_arch = "nvptx64"))]
impl FlaggedEntry {
    /// Writes the copy of a batch. `flag` differs from that of the last copy, and is set for the first.
    pub(super) fn store(&self, flag: bool, [start, end]: [Counts; 2], value: (u64, u64, u32), signal: Atomic) {
        let ((to, value, bytes), [target, operand, _, kind]) = (value, signal.words());
        let tops = ((value >> 63) * VALUE_TOP) | ((operand >> 63) * OPERAND_TOP);
        let first = start.0 | u64::from(bytes) << BYTES_SHIFT | kind << KIND_SHIFT | tops | IS_VALID;
        for (words, pair) in self.0.iter().zip([[first, end.0], [to, value], [target, operand]]) {
            sys::store_pair(&words.0, pair.map(|word| word & !FLAG | (u64::from(flag) * FLAG)));
        }
    }

    /// Withdraws the copy. Counts wrap, so otherwise a later batch would have the same start.
    pub(super) fn clear(&self) {
        self.0[0].0[0].store(0, sys::Order::SysRelaxed);
    }
}

impl FlaggedBatch {
    /// Whether this is the whole of the batch that starts at `applied`.
    #[inline(always)]
    pub(super) fn follows(self, applied: Counts) -> bool {
        let [[first, end], [to, value], [target, operand]] = self.0;
        let differences = (first ^ end) | (first ^ to) | (first ^ value) | (first ^ target) | (first ^ operand);
        (differences & FLAG == 0) & (first & (START | IS_VALID) == applied.0 | IS_VALID)
    }

    /// Applies the batch, and returns its end.
    ///
    /// # Safety
    /// The caller holds the inbox's lock, and this [follows](Self::follows) what has been applied.
    #[inline(always)]
    pub(super) unsafe fn apply(self) -> Counts {
        let [[first, end], [to, value], [target, operand]] = self.0;
        let whole = |word: u64, top: u64| if first & top != 0 { word | FLAG } else { word & !FLAG };
        // SAFETY: the proxy has checked the addresses, and keeps their regions until the batch is acknowledged.
        unsafe {
            write_value(to & !FLAG, whole(value, VALUE_TOP), (first >> BYTES_SHIFT) as u32 & 15);
            Atomic::from_words([target & !FLAG, whole(operand, OPERAND_TOP), 0, first >> KIND_SHIFT & 7]).apply();
        }
        Counts(end & !FLAG)
    }
}

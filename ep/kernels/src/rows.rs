//! A warp's loads and stores of a row.

use crate::sys::{self, LANES};

/// The 16-byte loads that a lane keeps in flight.
pub(crate) const LOADS: usize = 7;

/// Loads a warp's next vectors of a row that has `count`, from `first` on. Those past its end are zeros.
///
/// # Safety
/// The row is aligned and readable.
#[inline(always)]
pub(crate) unsafe fn load_row<const N: usize>(row: u64, first: u32, count: u32) -> [[u32; 4]; N] {
    let (mut loaded, start) = ([[0; 4]; N], row + u64::from(first) * 16);
    for i in 0..N {
        if first + i as u32 * LANES < count {
            // SAFETY: the vector is in the row.
            loaded[i] = unsafe { sys::load_vector(start + i as u64 * u64::from(LANES) * 16) };
        }
    }
    loaded
}

/// Stores what [`load_row`] gave.
///
/// # Safety
/// The row is aligned and writable.
#[inline(always)]
pub(crate) unsafe fn store_row<const N: usize, const IS_BULK: bool>(
    row: u64,
    first: u32,
    count: u32,
    vectors: &[[u32; 4]; N],
) {
    let start = row + u64::from(first) * 16;
    for i in 0..N {
        if first + i as u32 * LANES < count {
            // SAFETY: the vector is in the row.
            unsafe { sys::store_vector::<IS_BULK>(start + i as u64 * u64::from(LANES) * 16, vectors[i]) };
        }
    }
}

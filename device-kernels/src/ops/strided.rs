//! The strided put: equal elements at equal distances, such as a column of a matrix.

use core::num::NonZero;

use super::check_flags;
use super::spread::{LANE_BYTES, Signal, conclude, settle, spread};
use crate::copy::{CopyShare, VECTOR};
use crate::descriptor::DescriptorFlags;
use crate::sys::{self, Unit};
use crate::wqe::Opcode;
use crate::{ListElement, LocalHandle, RemoteHandle, Status, Team};

const LOADS_IN_FLIGHT: usize = 4;
/// [`copy_rows`] counts the bytes of an element in 32 bits.
const MOST_ROW_BYTES: u64 = 1 << 30;

/// The shape of a strided put. All but the count are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strides {
    /// From the start of one element to the start of the next, at the peer. No less than `bytes`, if there are two.
    pub dst_stride: u64,
    /// The same distance in the local region, where elements may overlap.
    pub src_stride: u64,
    /// The length of each element.
    pub bytes: u64,
    /// How many elements there are.
    pub count: u32,
}

impl Strides {
    /// From the first byte to the end of the last element: at the peer, and in the local region.
    #[doc(hidden)]
    #[inline(always)]
    pub fn extents(&self) -> Result<(u64, u64), Status> {
        if self.count == 0 || self.bytes == 0 {
            return Ok((0, 0));
        }
        if self.count > 1 && self.dst_stride < self.bytes {
            return Err(Status::InvalidArgument);
        }
        let extent = |stride: u64| stride.checked_mul(u64::from(self.count - 1))?.checked_add(self.bytes);
        extent(self.dst_stride).zip(extent(self.src_stride)).ok_or(Status::OutOfRange)
    }

    /// Whether any element's destination overlaps any element's source, when the first destination lies `distance` past
    /// the first source in the same memory. Copying each element onto itself is no overlap. The extents must have been
    /// checked against regions.
    #[doc(hidden)]
    #[inline(always)]
    pub fn overlap(&self, distance: u64) -> bool {
        let (Self { dst_stride, src_stride, bytes, count }, gap) = (*self, (distance as i64).unsigned_abs());
        let (is_even, last) = (count == 1 || dst_stride == src_stride, u64::from(count).wrapping_sub(1));
        let first_extent =
            last.wrapping_mul(if (distance as i64) < 0 { dst_stride } else { src_stride }).wrapping_add(bytes);
        if count == 0 || bytes == 0 || gap >= first_extent || is_even && distance == 0 {
            return false;
        } else if is_even {
            // A halo that a rank sends to itself interleaves with its source, so this case must not take a loop.
            return count == 1
                || gap.checked_rem(src_stride).is_none_or(|past| past < bytes || src_stride - past < bytes);
        }
        let (mut ahead, mut dst_left, mut src_left) = (distance as i64, count, count);
        while dst_left != 0 && src_left != 0 {
            if ahead.unsigned_abs() < bytes {
                return true;
            } else if ahead < 0 {
                (ahead, dst_left) = (ahead.wrapping_add_unsigned(dst_stride), dst_left - 1);
            } else {
                (ahead, src_left) = (ahead.wrapping_sub_unsigned(src_stride), src_left - 1);
            }
        }
        false
    }

    /// Merges the elements into one if there are no gaps between them. The extents must have been checked.
    #[doc(hidden)]
    #[inline(always)]
    #[must_use]
    pub fn merged(self) -> Self {
        let is_empty = self.bytes == 0 || self.count == 0;
        let has_gaps = !is_empty && (self.dst_stride != self.bytes || self.src_stride != self.bytes);
        if has_gaps { self } else { Self { bytes: self.bytes * u64::from(self.count), count: 1, ..self } }
    }
}

/// Copies the caller's share of aligned elements of `vectors` each, as if they lay end to end: neighbouring threads take
/// neighbouring vectors.
///
/// # Safety
/// Both extents are valid, and both addresses and both strides are multiples of 16.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
unsafe fn copy_rows(share: CopyShare, to: u64, from: u64, strides: Strides, vectors: NonZero<u32>) {
    let step = (share.size / vectors, share.size % vectors);
    let after = |(row, column): (u32, u32)| {
        let wraps = column + step.1 >= vectors.get();
        (row.saturating_add(step.0 + u32::from(wraps)), column + step.1 - if wraps { vectors.get() } else { 0 })
    };
    let offset = |(row, column): (u32, u32), stride: u64| u64::from(row) * stride + u64::from(column * VECTOR);
    let mut next = (share.rank / vectors, share.rank % vectors);
    while next.0 < strides.count {
        let (mut loaded, mut ahead) = ([[0; 4]; LOADS_IN_FLIGHT], next);
        for i in 0..LOADS_IN_FLIGHT {
            if ahead.0 < strides.count {
                // SAFETY: the vector is inside an element, and the caller has checked the extents. Likewise below.
                loaded[i] = unsafe { sys::load_vector(from + offset(ahead, strides.src_stride)) };
            }
            ahead = after(ahead);
        }
        for i in 0..LOADS_IN_FLIGHT {
            if next.0 < strides.count {
                // SAFETY: as above.
                unsafe { sys::store_vector(to + offset(next, strides.dst_stride), loaded[i]) };
            }
            next = after(next);
        }
    }
}

/// Copies the caller's share of short elements, a thread each, in the widest unit that suits them all.
///
/// # Safety
/// Both extents are valid, and an element has from 1 to [`LANE_BYTES`] bytes.
#[inline(always)]
unsafe fn copy_short(share: CopyShare, to: u64, from: u64, strides: Strides) {
    let alignment = to | from | strides.dst_stride | strides.src_stride | strides.bytes;
    // SAFETY: the extents are valid, and each unit divides the addresses, strides and length.
    unsafe {
        if alignment.is_multiple_of(8) {
            copy_units::<u64>(share, to, from, strides);
        } else if alignment.is_multiple_of(4) {
            copy_units::<u32>(share, to, from, strides);
        } else {
            copy_units::<u8>(share, to, from, strides);
        }
    }
}

/// # Safety
/// As for [`copy_short`], and the size of `U` divides both addresses, both strides and the element's length.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
unsafe fn copy_units<U: Unit>(share: CopyShare, to: u64, from: u64, strides: Strides) {
    let (mut first, mut within) = (share.rank, 0);
    while first < strides.count {
        let is_there = |i: usize| i as u32 * share.size < strides.count - first;
        let offset = |i: usize, stride: u64| u64::from(first + i as u32 * share.size) * stride + u64::from(within);
        let mut loaded = [0; LOADS_IN_FLIGHT];
        for i in 0..LOADS_IN_FLIGHT {
            if is_there(i) {
                // SAFETY: the unit is inside an element, and the caller has checked the extents. Likewise below.
                loaded[i] = unsafe { U::load(from + offset(i, strides.src_stride)) };
            }
        }
        for i in 0..LOADS_IN_FLIGHT {
            if is_there(i) {
                // SAFETY: as above.
                unsafe { U::store(to + offset(i, strides.dst_stride), loaded[i]) };
            }
        }
        within += size_of::<U>() as u32;
        if within == strides.bytes as u32 {
            (first, within) = (first.saturating_add(LOADS_IN_FLIGHT as u32 * share.size), 0);
        }
    }
}

/// Puts equal elements at equal distances, in no order, and then updates the signal if there is one. The bytes between
/// them are not touched. The source may be reused after a [`flush`](crate::flush).
///
/// On a mapped import, a team shares elements that are aligned to 16 bytes as it does one put's bytes. It shares others
/// as it does [a list's](crate::put_list).
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn put_strided<T: Team>(
    team: T,
    dst: RemoteHandle,
    dst_offset: u64,
    src: LocalHandle,
    src_offset: u64,
    strides: Strides,
    signal: Option<Signal>,
    channel: u32,
    flags: u32,
) -> Result<(), Status> {
    team.sync();
    dst.check_kind().and(src.check_kind()).and(check_flags(flags))?;
    let (dst_extent, src_extent) = strides.extents()?;
    // SAFETY: the crate's contract covers the handles; the rest acts on checked spans, with the team synchronised.
    unsafe {
        let (remote, local) = (dst.read().within(team.paths()), src.read());
        let mut checked = remote
            .check_same_context(&local)
            .and(remote.check_write(dst_offset, dst_extent))
            .and(local.check_read(src_offset, src_extent))
            .and(remote.check_channel(channel))
            .and(remote.check_data_path());
        if let Some(signal) = signal {
            checked = checked.and(signal.check(&remote));
        }
        team.agree(checked)?;
        if remote.has(DescriptorFlags::HAS_ALIAS) && strides.overlap(remote.distance(dst_offset, &local, src_offset)) {
            return Err(Status::InvalidArgument);
        }
        let (there, here) = (remote.span(dst_offset), local.span(src_offset));
        let strides @ Strides { dst_stride, src_stride, bytes, count } = strides.merged();
        let is_direct = T::ADDRESSES_MEMORY && there.is_mapped();
        let is_aligned = (there.mapped | here.address | dst_stride | src_stride | bytes).is_multiple_of(VECTOR.into());
        let sent = if is_direct
            && is_aligned
            && bytes <= MOST_ROW_BYTES
            && let Some(vectors) = NonZero::new(bytes as u32 / VECTOR)
        {
            copy_rows(CopyShare::of(team), there.mapped, here.address, strides, vectors);
            Ok(())
        } else if is_direct && (1..=LANE_BYTES).contains(&bytes) {
            copy_short(CopyShare::of(team), there.mapped, here.address, strides);
            Ok(())
        } else {
            spread(
                team,
                count,
                bytes <= LANE_BYTES,
                (Opcode::Write, channel),
                #[inline(always)]
                |nth| ListElement {
                    dst,
                    dst_offset: dst_offset + u64::from(nth) * dst_stride,
                    src,
                    src_offset: src_offset + u64::from(nth) * src_stride,
                    bytes,
                },
            )
        };
        settle(team, sent)?;
        conclude(team, dst, signal, channel, flags)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_overlap_is_found_exactly_when_a_byte_is_both_read_and_written() {
        let range = |n: u64| 0..n;
        for (dst_stride, src_stride, bytes) in range(7 * 7 * 4).map(|n| (n % 7, n / 7 % 7, n / 49)) {
            for (count, to) in (0..4).flat_map(|count| range(60).map(move |to| (count, to))) {
                let (strides, from) = (Strides { dst_stride, src_stride, bytes, count }, 30);
                let touched = |first, stride| {
                    range(count.into()).flat_map(move |n| range(bytes).map(move |i| first + n * stride + i))
                };
                let is_shared =
                    touched(to, dst_stride).any(|byte| touched(from, src_stride).any(|other| byte == other));
                let is_in_place = touched(to, dst_stride).eq(touched(from, src_stride));
                if strides.extents().is_ok() {
                    assert_eq!(
                        strides.overlap(to.wrapping_sub(from)),
                        is_shared && !is_in_place,
                        "{strides:?} to {to}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_shares_of_any_team_add_up_to_an_exact_copy() {
        #[repr(align(16))]
        struct Aligned([u64; 2048]);
        let source: &[u64; 2048] =
            &Aligned(core::array::from_fn(|i| (i as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))).0;
        let source_byte = |at: u64| source[at as usize / 8].to_ne_bytes()[at as usize % 8];
        for (bytes, dst_stride, src_stride) in
            [(4, 12, 4), (8, 8, 16), (3, 5, 0), (24, 32, 40), (4, 6, 4), (16, 32, 16), (48, 64, 80), (80, 80, 0)]
        {
            for (size, count) in [(1, 5), (7, 28), (7, 29), (32, 3), (32, 200)] {
                let (target, strides) = (&mut Aligned([0; 2048]).0, Strides { dst_stride, src_stride, bytes, count });
                for rank in 0..size {
                    let (to, from) = (target.as_mut_ptr() as u64, source.as_ptr() as u64);
                    // SAFETY: both extents are inside their buffers.
                    unsafe {
                        match NonZero::new(bytes as u32 / VECTOR).filter(|_| bytes % 16 == 0) {
                            Some(vectors) => copy_rows(CopyShare { rank, size }, to, from, strides, vectors),
                            None => copy_short(CopyShare { rank, size }, to, from, strides),
                        }
                    }
                }
                for (at, found) in (0..).zip(target.iter().flat_map(|word| word.to_ne_bytes())) {
                    let (nth, within) = (at / dst_stride, at % dst_stride);
                    let is_element = nth < count.into() && within < bytes;
                    let wanted = if is_element { source_byte(nth * src_stride + within) } else { 0 };
                    assert_eq!(found, wanted, "byte {at} of {strides:?} among {size}");
                }
            }
        }
    }
}

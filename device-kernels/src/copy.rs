//! Copies of any length and alignment, shared among threads. None touches a byte outside its two ranges.

use crate::Team;
use crate::sys::{self, Unit};

/// The bytes of the widest access.
pub const VECTOR: u32 = 16;
/// The most 16-byte loads that a thread keeps in flight. Each holds four registers.
pub const MOST_LOADS_IN_FLIGHT: usize = 7;
/// Longer copies go in rounds, so that the loops count in 32 bits.
pub const ROUND_BYTES: u64 = 1 << 30;

/// One thread's part in a copy.
#[derive(Clone, Copy, Debug)]
pub struct CopyShare {
    /// Which part, from 0.
    pub rank: u32,
    /// How many parts there are.
    pub size: u32,
}

impl CopyShare {
    /// The caller's part in its team's copy.
    #[inline(always)]
    pub fn of(team: impl Team) -> Self {
        Self { rank: team.rank(), size: team.size() }
    }
}

/// Copies the caller's share of `bytes`.
///
/// # Safety
/// Both ranges are valid, and do not overlap.
#[inline(always)]
pub unsafe fn copy(share: CopyShare, loads_in_flight: usize, mut to: u64, mut from: u64, mut bytes: u64) {
    loop {
        let round = bytes.min(ROUND_BYTES);
        let skew = from.wrapping_sub(to) as u32 % VECTOR;
        let (head, vectors) = plan(to, round as u32, skew);
        let (body_to, body_from) = (to + u64::from(head), from + u64::from(head));
        // SAFETY: `plan` keeps every vector inside both ranges.
        unsafe {
            // The edges go first, so that the main loop has the registers to itself.
            copy_edges(share, to, from, head, vectors * VECTOR, round as u32);
            if skew == 0 {
                copy_vectors(share, loads_in_flight, body_to, body_from, vectors);
            } else {
                copy_skewed_vectors(share, loads_in_flight.div_ceil(2), body_to, body_from, vectors);
            }
        }
        bytes -= round;
        if bytes == 0 {
            return;
        }
        to += round;
        from += round;
    }
}

/// Like [`copy`]. With `is_aligned`, it has no code for edges or a skewed source.
///
/// # Safety
/// As for [`copy`]. With `is_aligned`, both addresses and `bytes` are multiples of 16.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
pub unsafe fn copy_as(is_aligned: bool, share: CopyShare, in_flight: usize, to: u64, from: u64, bytes: u64) {
    if !is_aligned {
        // SAFETY: the caller upholds this function's contract.
        return unsafe { copy(share, in_flight, to, from, bytes) };
    }
    let (step, first) = (u64::from(share.size * VECTOR), u64::from(share.rank * VECTOR));
    let (mut to, mut from, mut left) = (to + first, from + first, bytes as i64 - first as i64);
    while left > 0 {
        // In 32 bits the comparisons are shorter.
        let near = left.min(ROUND_BYTES as i64) as u32;
        let mut loaded = [[0; 4]; MOST_LOADS_IN_FLIGHT];
        for i in 0..in_flight {
            if near > i as u32 * step as u32 {
                // SAFETY: the vector is aligned, and inside the range. Likewise below.
                loaded[i] = unsafe { sys::load_vector(from + i as u64 * step) };
            }
        }
        for i in 0..in_flight {
            if near > i as u32 * step as u32 {
                // SAFETY: as above.
                unsafe { sys::store_vector(to + i as u64 * step, loaded[i]) };
            }
        }
        // Otherwise LLVM keeps the two bases and an offset, and adds them up for each access.
        let advance = |address: u64| sys::not_before_wide(address + in_flight as u64 * step);
        (to, from, left) = (advance(to), advance(from), left - in_flight as i64 * step as i64);
    }
}

/// What 32 threads copy at a time in [`copy_by_warps`].
const WARP_PIECE_BYTES: u32 = 2048;

/// Copies an aligned range in few instructions. Each 32 of `size` threads take whole pieces, so the distance between a
/// thread's loads is a constant, and a short copy leaves most warps idle.
///
/// # Safety
/// As for [`copy`]. Both addresses and `bytes` are multiples of 16, `bytes` is at most 2^30, and `size` is a multiple of
/// 32.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
pub unsafe fn copy_by_warps(CopyShare { rank, size }: CopyShare, to: u64, from: u64, bytes: u32) {
    const STEP: u32 = 32 * VECTOR;
    let mut at = rank / 32 * WARP_PIECE_BYTES + rank % 32 * VECTOR;
    while at < bytes {
        let (to, from, left) = (to + u64::from(at), from + u64::from(at), bytes - at);
        let mut loaded = [[0; 4]; (WARP_PIECE_BYTES / STEP) as usize];
        for i in 0..loaded.len() {
            if left > i as u32 * STEP {
                // SAFETY: the vector is aligned, and inside the range. Likewise below.
                loaded[i] = unsafe { sys::load_vector(from + i as u64 * u64::from(STEP)) };
            }
        }
        for i in 0..loaded.len() {
            if left > i as u32 * STEP {
                // SAFETY: as above.
                unsafe { sys::store_vector(to + i as u64 * u64::from(STEP), loaded[i]) };
            }
        }
        at += size / 32 * WARP_PIECE_BYTES;
    }
}

/// Like [`copy`], in less code, for ranges that have the same offset from a 16-byte boundary.
///
/// # Safety
/// As for [`copy`], and `to` and `from` are equal modulo 16.
#[inline(always)]
pub unsafe fn copy_congruent(share: CopyShare, loads_in_flight: usize, to: u64, from: u64, bytes: u32) {
    let (head, vectors) = plan(to, bytes, 0);
    // SAFETY: `plan` keeps every vector inside both ranges.
    unsafe {
        copy_edges(share, to, from, head, vectors * VECTOR, bytes);
        copy_vectors(share, loads_in_flight, to + u64::from(head), from + u64::from(head), vectors);
    }
}

/// Writes the low `bytes` of `value`; an aligned four or eight in one store.
///
/// # Safety
/// The range is valid.
#[inline(always)]
pub unsafe fn write_value(mut to: u64, mut value: u64, bytes: u32) {
    // SAFETY: each store is aligned, and inside the range.
    unsafe {
        if bytes == 8 && to.is_multiple_of(8) {
            return u64::store(to, value);
        }
        if bytes == 4 && to.is_multiple_of(4) {
            return u32::store(to, value);
        }
        let end = to + u64::from(bytes);
        while to != end {
            u8::store(to, value);
            to += 1;
            value >>= 8;
        }
    }
}

/// Returns how many bytes go before the first aligned store, and how many vectors follow. A skewed vector is cut from
/// two aligned loads, so it needs `skew` bytes of the source before it and the rest of a vector after it.
#[inline(always)]
fn plan(to: u64, bytes: u32, skew: u32) -> (u32, u32) {
    let to_boundary = (to as u32).wrapping_neg() % VECTOR;
    let head = (to_boundary + if to_boundary < skew { VECTOR } else { 0 }).min(bytes);
    (head, (bytes - head).saturating_sub(skew.wrapping_neg() % VECTOR) / VECTOR)
}

/// # Safety
/// `to` and `from` are 16-byte aligned, and each is valid for `vectors` vectors.
#[inline(always)]
unsafe fn copy_vectors(share: CopyShare, in_flight: usize, to: u64, from: u64, vectors: u32) {
    // SAFETY: `vectors` aligned vectors lie at `from`, by this function's contract.
    let load = |at| unsafe { sys::load_vector(at) };
    // SAFETY: `vectors` aligned vectors lie at `to`, by this function's contract.
    unsafe { stream(share, in_flight, to, from, vectors, [0; 4], load, |vector| vector) }
}

/// # Safety
/// `to` is 16-byte aligned and valid for `vectors` vectors. Every aligned vector that overlaps as many bytes at `from`
/// is readable.
#[inline(always)]
unsafe fn copy_skewed_vectors(share: CopyShare, in_flight: usize, to: u64, from: u64, vectors: u32) {
    let skew = from as u32 % VECTOR;
    let load = |low| {
        // SAFETY: the aligned vectors around each skewed one are inside the source, by this function's contract.
        unsafe { [sys::load_vector(low), sys::load_vector(low + u64::from(VECTOR))] }
    };
    // SAFETY: `vectors` aligned vectors lie at `to`, by this function's contract.
    unsafe {
        stream(share, in_flight, to, from - u64::from(skew), vectors, [[0; 4]; 2], load, |pair| realign(pair, skew))
    }
}

/// Issues `in_flight` loads before the first store, since memory latency is what limits one thread.
///
/// # Safety
/// `to` is 16-byte aligned and valid for `vectors` vectors, and `load` accepts as many addresses from `from` on.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the array in registers")]
unsafe fn stream<L: Copy>(
    share: CopyShare,
    in_flight: usize,
    to: u64,
    from: u64,
    vectors: u32,
    nothing: L,
    load: impl Fn(u64) -> L,
    finish: impl Fn(L) -> [u32; 4],
) {
    let step = share.size * VECTOR;
    let first = share.rank * VECTOR;
    let (mut to, mut from) = (to + u64::from(first), from + u64::from(first));
    // A round has at most 2^30 bytes.
    let mut left = (vectors * VECTOR) as i32 - first as i32;
    while left > 0 {
        let mut loaded = [nothing; MOST_LOADS_IN_FLIGHT];
        for i in 0..in_flight {
            if i == 0 || left > (i as u32 * step) as i32 {
                loaded[i] = load(from);
            }
            from += u64::from(step);
        }
        for i in 0..in_flight {
            if i == 0 || left > 0 {
                // SAFETY: `vectors` aligned vectors lie at `to`, by this function's contract.
                unsafe { sys::store_vector(to, finish(loaded[i])) };
            }
            to += u64::from(step);
            left -= step as i32;
        }
    }
}

/// The sixteen bytes that start `skew` bytes into the pair. It uses selects, because indexing would need a stack frame.
#[inline(always)]
fn realign([[a, b, c, d], [e, f, g, h]]: [[u32; 4]; 2], skew: u32) -> [u32; 4] {
    let (a, b, c, d, e, f) = if skew & 8 == 0 { (a, b, c, d, e, f) } else { (c, d, e, f, g, h) };
    let (a, b, c, d, e) = if skew & 4 == 0 { (a, b, c, d, e) } else { (b, c, d, e, f) };
    let shift = |low, high| sys::funnel_shift(low, high, skew % 4 * 8);
    [shift(a, b), shift(b, c), shift(c, d), shift(d, e)]
}

/// Copies what lies before and after the `body`, in the widest unit that suits both ends.
///
/// # Safety
/// Both ranges are valid for `bytes`, and `head` and `body` come from [`plan`].
#[inline(always)]
unsafe fn copy_edges(share: CopyShare, to: u64, from: u64, head: u32, body: u32, bytes: u32) {
    let alignment = to as u32 | from as u32 | bytes;
    // SAFETY: the ranges are valid, and each unit divides their addresses and length.
    unsafe {
        if alignment.is_multiple_of(8) {
            copy_edge_units::<u64>(share, to, from, head, body, bytes);
        } else if alignment.is_multiple_of(4) {
            copy_edge_units::<u32>(share, to, from, head, body, bytes);
        } else {
            copy_edge_units::<u8>(share, to, from, head, body, bytes);
        }
    }
}

/// # Safety
/// As for [`copy_edges`], and the size of `U` divides both addresses and `bytes`.
#[inline(always)]
unsafe fn copy_edge_units<U: Unit>(share: CopyShare, to: u64, from: u64, head: u32, body: u32, bytes: u32) {
    let unit = size_of::<U>() as u32;
    let mut at = share.rank * unit;
    while at < bytes - body {
        let offset = u64::from(if at < head { at } else { at + body });
        // SAFETY: `offset` is a multiple of the unit, and below `bytes`.
        unsafe { U::store(to + offset, U::load(from + offset)) };
        at += share.size * unit;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::vec::Vec;

    use super::*;

    /// The largest that Linux has on x86-64 or Arm.
    const PAGE: usize = 64 << 10;

    unsafe extern "C" {
        fn mmap(hint: usize, bytes: usize, protection: i32, flags: i32, fd: i32, offset: i64) -> *mut u8;
        fn mprotect(address: *mut u8, bytes: usize, protection: i32) -> i32;
    }

    /// Returns a page with a guard page on each side, so that a stray read ends the test.
    fn fenced_page() -> &'static mut [u8] {
        const PRIVATE_ANONYMOUS: i32 = 0x22;
        const READ_WRITE: i32 = 3;
        // SAFETY: a fresh mapping, which is never unmapped.
        unsafe {
            let pages = mmap(0, 3 * PAGE, 0, PRIVATE_ANONYMOUS, -1, 0).add(PAGE);
            assert_eq!(mprotect(pages, PAGE, READ_WRITE), 0);
            core::slice::from_raw_parts_mut(pages, PAGE)
        }
    }

    #[test]
    fn warps_copy_an_aligned_range_exactly() {
        let (source, target) = (fenced_page(), fenced_page());
        source.iter_mut().enumerate().for_each(|(i, byte)| *byte = (i % 251) as u8);
        for (size, bytes) in
            [32, 96, 1024].into_iter().flat_map(|size| [0, 16, 528, 2048, 2064, 8176].map(|it| (size, it)))
        {
            target.fill(0xff);
            let from = &source[source.len() - bytes..];
            for rank in 0..size {
                // SAFETY: both ranges are aligned, and inside their buffers.
                unsafe {
                    copy_by_warps(
                        CopyShare { rank, size },
                        target.as_mut_ptr() as u64,
                        from.as_ptr() as u64,
                        bytes as u32,
                    )
                };
            }
            assert_eq!(target[..bytes], *from, "{bytes} by {size}");
            assert!(target[bytes..].iter().all(|&byte| byte == 0xff));
        }
    }

    #[test]
    fn the_shares_of_any_team_add_up_to_an_exact_copy() {
        let source = fenced_page();
        source.iter_mut().enumerate().for_each(|(i, byte)| *byte = (i % 251) as u8);
        let target = &mut fenced_page()[..8192];
        for bytes in [0, 1, 3, 8, 15, 16, 17, 31, 32, 36, 47, 48, 4097, 7408, 7409] {
            let starts: Vec<usize> = (0..16).chain(source.len() - bytes - 15..=source.len() - bytes).collect();
            for (size, in_flight) in [(1, 4), (5, 7), (32, 7), (100, 4)] {
                for (&from, to) in starts.iter().flat_map(|from| (16..32).map(move |to| (from, to))) {
                    target.fill(0xff);
                    let is_aligned = (to | from | bytes).is_multiple_of(16);
                    for rank in 0..size {
                        let (to, from) = (target[to..].as_mut_ptr() as u64, source[from..].as_ptr() as u64);
                        // SAFETY: both ranges are inside their buffers.
                        unsafe { copy_as(is_aligned, CopyShare { rank, size }, in_flight, to, from, bytes as u64) };
                    }
                    assert_eq!(target[to..to + bytes], source[from..from + bytes], "{bytes} from {from} to {to}");
                    assert!(target[..to].iter().chain(&target[to + bytes..][..64]).all(|&byte| byte == 0xff));
                }
            }
        }
    }
}

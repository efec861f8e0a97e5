//! The operations that need no queue: on this rank's own signals, and on pointers into mapped peers.

use core::cell::Cell;

use crate::descriptor::require;
use crate::failure_log::{Awaited, WaitKind};
use crate::sys::{self, Order, Word64};
use crate::wait::{DeviceContext, apply_unserved, wait_for_arrival};
use crate::{LocalHandle, RemoteHandle, Status, Team, Thread};

/// How a wait compares a signal, on the left, with its value. Both are unsigned.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// Equal.
    Eq = 0,
    /// Not equal.
    Ne = 1,
    /// Greater.
    Gt = 2,
    /// Greater or equal.
    Ge = 3,
    /// Less.
    Lt = 4,
    /// Less or equal.
    Le = 5,
}

impl Compare {
    /// The comparison with this number, which may come from C.
    #[inline(always)]
    pub const fn from_code(code: u32) -> Result<Self, Status> {
        if code > Self::Le as u32 {
            return Err(Status::InvalidArgument);
        }
        // SAFETY: the variants are numbered from 0 to `Le` without a gap.
        Ok(unsafe { core::mem::transmute::<u32, Self>(code) })
    }

    /// Whether a signal that holds `seen` ends a wait for `value`.
    #[inline(always)]
    pub const fn holds(self, seen: u64, value: u64) -> bool {
        // Each variant is one comparison or its opposite, so a constant leaves only that. A `match` would be a jump table.
        let bit = 1 << self as u32;
        let (is_equality, is_strict, is_opposite) = (bit & 0b00_0011 != 0, bit & 0b10_0100 != 0, bit & 0b11_0010 != 0);
        let is_order = !is_equality;
        (is_equality & (seen == value)
            | is_order & is_strict & (seen > value)
            | is_order & !is_strict & (seen >= value))
            != is_opposite
    }
}

/// # Safety
/// See [the crate's contract](crate#safety). The references are used only while the region is registered.
#[inline(always)]
pub(super) unsafe fn check<'a>(
    team: impl Team,
    signal: LocalHandle,
    offset: u64,
    is_written: bool,
) -> Result<(&'a Word64, &'a DeviceContext), Status> {
    signal.check_kind()?;
    // SAFETY: the crate's contract covers the handle; `check_word` finds it live, and the word aligned and inside it.
    unsafe {
        let region = signal.read();
        team.agree(region.check_word(offset, is_written))?;
        Ok((&*(region.span(offset).address as *const Word64), region.context()))
    }
}

/// Reads one of this rank's signals. What came before the value that it returns is readable.
///
/// Polling with it makes progress, since it applies received data that no other thread is applying. [`wait_signal`] is
/// faster.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn signal_read(signal: LocalHandle, offset: u64) -> Result<u64, Status> {
    // SAFETY: the caller upholds this function's contract.
    let (word, context) = unsafe { check(Thread, signal, offset, false) }?;
    apply_unserved(context);
    // Pairs with the fence before each update of a signal.
    Ok(word.load(Order::SysAcquire))
}

/// Sets one of this rank's signals to 0. No peer may be updating it.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn signal_reset(signal: LocalHandle, offset: u64) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { check(Thread, signal, offset, true) }.map(|(word, _)| word.store(0, Order::SysRelaxed))
}

/// Waits until one of this rank's signals compares as asked, and returns the value that it saw. The data that came
/// before that value is then readable. Timing out harms nothing.
///
/// Waiters apply what arrives through a proxy, so a rank that receives much should wait as a [`Block`](crate::Block).
///
/// Read what a peer writes through raw pointers, never through a `&[T]`: the compiler takes that memory for constant,
/// and may drop the load after a second wait. The comparison is unsigned, and does not wrap.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn wait_signal(
    team: impl Team,
    signal: LocalHandle,
    offset: u64,
    compare: Compare,
    value: u64,
    timeout_ns: u64,
) -> Result<u64, Status> {
    team.enter();
    // SAFETY: the caller upholds this function's contract.
    let (word, context) = unsafe { check(team, signal, offset, false) }?;
    let seen = Cell::new(0);
    wait_for_arrival(
        team,
        context,
        timeout_ns,
        #[inline(always)]
        |_| {
            // Pairs with the fence before each update of a signal.
            seen.set(word.load(Order::SysAcquire));
            compare.holds(seen.get(), value).then_some(Status::Ok)
        },
        #[inline(always)]
        || Awaited::signal(word, compare, value, seen.get()),
    )?;
    Ok(team.share_wide(seen.get()))
}

/// Waits until any of several neighbouring signals compares as asked, and returns the first such one's index. Bit *i*
/// of `mask` chooses the signal at `offset + 8 * i`. It is otherwise like [`wait_signal`].
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn wait_any(
    team: impl Team,
    signals: LocalHandle,
    offset: u64,
    mask: u64,
    compare: Compare,
    value: u64,
    timeout_ns: u64,
) -> Result<u32, Status> {
    team.enter();
    require(mask != 0, Status::InvalidArgument)?;
    let last = match sys::split(mask) {
        [low, 0] => 31 - low.leading_zeros(),
        [_, high] => 63 - high.leading_zeros(),
    };
    // SAFETY: the caller upholds this function's contract.
    let (last_word, context) = unsafe { check(team, signals, offset.saturating_add(u64::from(last) * 8), false) }?;
    let mut index = 0;
    wait_for_arrival(
        team,
        context,
        timeout_ns,
        #[inline(always)]
        |_| {
            let mut left = mask;
            while left != 0 {
                index = sys::trailing_zeros(left);
                let word = core::ptr::from_ref(last_word) as u64 - u64::from(last - index) * 8;
                // SAFETY: the word lies between the region's start and the checked last one. The load pairs with the
                // fence before each update of a signal.
                if compare.holds(unsafe { &*(word as *const Word64) }.load(Order::SysAcquire), value) {
                    return Some(Status::Ok);
                }
                left &= left - 1;
            }
            None
        },
        #[inline(always)]
        || {
            let seen = last_word.load(Order::SysRelaxed);
            Awaited { kind: WaitKind::AnySignal, ..Awaited::signal(last_word, compare, value, seen) }
        },
    )?;
    Ok(team.share(index))
}

/// A pointer to `bytes` of a peer's region, if it is mapped. Stores through it count as puts on every channel. It is
/// valid until the import is released.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn peer_pointer(remote: RemoteHandle, offset: u64, bytes: u64) -> Result<*mut u8, Status> {
    remote.check_kind()?;
    // SAFETY: the caller upholds this function's contract.
    let remote = unsafe { remote.read() };
    remote.check_read(offset, bytes)?;
    match remote.span(offset).mapped {
        0 => Err(Status::NotMapped),
        mapped => Ok(mapped as *mut u8),
    }
}

#[cfg(test)]
mod tests {
    use super::Compare::*;

    #[test]
    fn each_comparison_accepts_what_its_name_says() {
        let table = [(Eq, "-x-"), (Ne, "x-x"), (Gt, "--x"), (Ge, "-xx"), (Lt, "x--"), (Le, "xx-")];
        for (compare, accepts) in table {
            for (seen, mark) in [0, 7, u64::MAX].into_iter().zip(accepts.chars()) {
                assert_eq!(compare.holds(seen, 7), mark == 'x', "{seen} {compare:?} 7");
            }
        }
    }
}

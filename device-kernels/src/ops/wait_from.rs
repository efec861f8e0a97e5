//! Waits for a signal that name its senders, and so end when one of those is lost.

use super::local::check;
use crate::descriptor::{have_same_context, require};
use crate::failure_log::Awaited;
use crate::group::Members;
use crate::sys::Order;
use crate::wait::wait_for_arrival;
use crate::{Compare, LocalHandle, PeerHandle, Status, Team, WindowHandle};

/// Fails if the peer is lost or disconnected, or all its channels have failed.
///
/// # Safety
/// The handle has passed `check_kind`, and its context is alive.
#[inline(always)]
unsafe fn check_connected(peer: PeerHandle) -> Result<(), Status> {
    // SAFETY: the caller upholds this function's contract.
    let (peer, mut channel) = (unsafe { peer.read() }, 0);
    peer.check_live()?;
    loop {
        // SAFETY: the peer was found live, and has this channel.
        match unsafe { peer.queue(channel) }.check_after_acquire(true) {
            // A channel keeps its first failure, which would hide a later loss.
            Err(status) if status != Status::PeerLost && channel + 1 < peer.channels() => channel += 1,
            outcome => return outcome,
        }
    }
}

/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
unsafe fn wait_while(
    team: impl Team,
    (signal, offset): (LocalHandle, u64),
    (compare, value): (Compare, u64),
    timeout_ns: u64,
    check_senders: impl Fn() -> Result<(), Status>,
    suspect: impl FnOnce() -> PeerHandle,
) -> Result<u64, Status> {
    // SAFETY: the caller upholds this function's contract.
    let (word, context) = unsafe { check(team, signal, offset, false) }?;
    let mut seen = 0;
    wait_for_arrival(
        team,
        context,
        timeout_ns,
        #[inline(always)]
        |looks_for_loss| {
            // The loss is read before the signal: a sender that has left in order had its signal delivered first.
            let senders = if looks_for_loss { check_senders() } else { Ok(()) };
            // Pairs with the fence before each update of a signal.
            seen = word.load(Order::SysAcquire);
            if compare.holds(seen, value) { Some(Status::Ok) } else { senders.err() }
        },
        #[inline(always)]
        || {
            // SAFETY: the caller upholds this function's contract.
            unsafe { Awaited::signal(word, compare, value, word.load(Order::SysRelaxed)).naming_peer(suspect()) }
        },
    )?;
    Ok(team.share_wide(seen))
}

/// A [`wait_signal`](crate::wait_signal) that ends with [`Status::PeerLost`] once `peer` is lost, unless the signal has
/// come.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn wait_signal_from_peer(
    team: impl Team,
    signal: LocalHandle,
    offset: u64,
    compare: Compare,
    value: u64,
    peer: PeerHandle,
    timeout_ns: u64,
) -> Result<u64, Status> {
    team.sync();
    peer.check_kind().and(require(have_same_context(signal.tag, peer.tag), Status::InvalidArgument))?;
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        wait_while(
            team,
            (signal, offset),
            (compare, value),
            timeout_ns,
            #[inline(always)]
            || check_connected(peer),
            || peer,
        )
    }
}

/// A [`wait_signal`](crate::wait_signal) in this rank's part of a window. It ends with [`Status::PeerLost`] once any of
/// the window's ranks is lost or has left, unless the signal has come.
///
/// # Safety
/// See [the crate's contract](crate#safety).
#[inline(always)]
pub unsafe fn wait_signal_from_window(
    team: impl Team,
    window: WindowHandle,
    offset: u64,
    compare: Compare,
    value: u64,
    timeout_ns: u64,
) -> Result<u64, Status> {
    team.sync();
    // SAFETY: the caller upholds this function's contract, and a member's peer is a handle of the window's context.
    unsafe {
        wait_while(
            team,
            (window.local(), offset),
            (compare, value),
            timeout_ns,
            #[inline(always)]
            || {
                let (members, mut rank) = (Members::of_window(window)?, 0);
                while rank < members.size {
                    check_connected(members.at(rank).peer)?;
                    rank += 1;
                }
                Ok(())
            },
            // The host knows which ranks are lost.
            PeerHandle::default,
        )
    }
}

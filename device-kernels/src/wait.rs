//! The one loop behind every wait. It has a deadline, and it applies the inbox, so a waiting thread always gets its
//! data.

use crate::failure_log::{Awaited, FailureLog};
use crate::inbox::{Arrival, Counts, Inbox};
use crate::staging::StagingPool;
use crate::sys::{self, IdleHook, Order, Word32};
use crate::team::posting;
use crate::{PathSet, Status, Team, Thread};

/// A wait polls for this long before it checks the inbox: that check crosses PCIe, and would delay mapped signals.
const INBOX_DELAY_NS: u64 = if cfg!(loom) { 0 } else { 3_000 };
/// A wait for a signal spins for this much longer while the inbox is quiet, since the signal is then likely to come
/// through a mapping.
const SPIN_NS: u64 = 30_000;
/// A waiting team applies a peer's inbox only when no thread has locked it for a whole period, since the peer's own
/// teams or its delivery kernel are likely to have far more threads. The period is 2^18 ns.
const PEER_POLL_PERIOD_LOG2: u32 = if cfg!(loom) { 0 } else { 18 };

/// What all the posting threads of one rank share.
#[repr(C, align(128))]
pub struct DeviceContext {
    /// How long a post waits for a peer that makes no progress.
    pub timeout_ns: u64,
    /// A count in host memory that rises while the process runs. Null for host threads, which stop when it does.
    pub heartbeat: *const Word32,
    /// This rank's inbox, or null if the proxy writes received data itself.
    pub inbox: *const Inbox,
    /// While it is on, every wait ends.
    pub abort: Abort,
    /// What a CPU thread does between polls.
    pub idle_hook: Option<IdleHook>,
    /// The hook's argument.
    pub idle_argument: *const (),
    /// The staging pool, which is needed if any queue is staged.
    pub staging: StagingPool,
    /// Where waits that fail leave their records.
    pub failures: FailureLog,
}

/// The flag with which the host aborts every wait. It is in host memory, since a driver copy can stall behind the very
/// kernel that it is to end. Polling it from every waiting thread would saturate PCIe, so one thread reads it in each
/// period.
#[repr(C)]
pub struct Abort {
    /// Not 0 while waits are aborted. It may be null.
    pub switch: *const Word32,
    /// The period, an odd number, in which the switch was last found off; or 0, which makes every waiter read it.
    pub found_off: Word32,
}

impl Abort {
    /// A period is twice 2^17 ns.
    const PERIOD_LOG2: u32 = 17;

    /// For the switch at that address, or for none.
    pub fn new(switch: *const Word32) -> Self {
        Self { switch, found_off: Word32::new(1) }
    }

    #[inline(always)]
    fn is_on(&self, now_ns: u64) -> bool {
        let (period, found_off) = ((now_ns >> Self::PERIOD_LOG2) as u32 | 1, self.found_off.load(Order::Relaxed));
        // Another thread may have begun the next period since this one read the clock.
        if found_off.wrapping_sub(period) <= 2 {
            return false;
        }
        if found_off != 0 && self.found_off.compare_swap(found_off, period, Order::Relaxed) != found_off {
            return false;
        }
        // SAFETY: a context's switch lives as long as the context.
        let is_on = unsafe { self.switch.as_ref() }.is_some_and(|switch| switch.load(Order::SysRelaxed) != 0);
        if is_on != (found_off == 0) {
            self.found_off.store(if is_on { 0 } else { period }, Order::Relaxed);
        }
        is_on
    }
}

/// The leader broadcasts either a status, or one of these bits with the end of a slice in the inbox that it has locked.
const OWN_BATCH: u64 = 1 << 62;
const PEER_BATCH: u64 = 1 << 63;

/// The spin phase, which a leader runs before [`wait`]. While the inbox is quiet it polls only `is_met`, and takes that
/// time off `timeout_ns`, but for its last nanosecond. Returns whether `is_met` became true.
#[inline(always)]
pub fn spin(context: &DeviceContext, timeout_ns: &mut u64, mut is_met: impl FnMut() -> bool) -> bool {
    // Loom models skip the spin phase.
    if cfg!(loom) {
        return false;
    } else if is_met() {
        return true;
    }
    let started = sys::now_ns();
    // SAFETY: a context's inbox lives as long as the context.
    let is_quiet = unsafe { context.inbox.as_ref() }.is_some_and(|inbox| inbox.is_quiet(started));
    let allowed_ns = if is_quiet { SPIN_NS.min(timeout_ns.saturating_sub(1)) } else { 0 };
    *timeout_ns -= allowed_ns;
    while sys::now_ns() - started < allowed_ns {
        if is_met() {
            return true;
        }
    }
    false
}

/// Applies one slice of the inbox entries that no other thread is applying. A thread that polls outside [`wait`] calls
/// this, since its kernel may be keeping the delivery kernel from starting.
#[inline(always)]
pub fn apply_unserved(context: &DeviceContext) {
    // SAFETY: a context's inbox lives as long as the context.
    let Some(inbox) = (unsafe { context.inbox.as_ref() }).filter(|inbox| inbox.lock_if_unserved()) else { return };
    // SAFETY: this thread holds the lock.
    unsafe {
        if let Some(slice) = inbox.pending(1) {
            inbox.apply(posting(Thread), slice);
        }
        inbox.unlock();
    }
}

/// Waits until the leader's `poll` gives a status, and returns it to the whole team, synchronised.
///
/// However short the timeout, it checks the inbox once. A team with fewer paths than all leaves inboxes alone.
#[inline(always)]
pub fn wait(
    team: impl Team,
    context: &DeviceContext,
    peer_inbox: &*const Inbox,
    timeout_ns: u64,
    poll: impl FnMut() -> Option<Status>,
) -> Status {
    wait_since(sys::now_ns(), team, context, peer_inbox, timeout_ns, poll)
}

/// A [`wait`] that began at `started`.
#[inline(always)]
pub(crate) fn wait_since(
    started: u64,
    team: impl Team,
    context: &DeviceContext,
    peer_inbox: &*const Inbox,
    timeout_ns: u64,
    mut poll: impl FnMut() -> Option<Status>,
) -> Status {
    let mut expired = false;
    let mut peer_poller = PeerInboxPoller::NEW;
    loop {
        let mut event = 0;
        if team.leads() {
            event = watch(context, (peer_inbox, peer_poller), team, started, timeout_ns, &mut expired, &mut poll);
        }
        // Passes the leader's acquires on to the team.
        if !team.sync_any(event != Status::Ok as u64) {
            return Status::Ok;
        } else if team.paths() != PathSet::All {
            return Status::from_code(team.share(event as u32));
        }
        event = team.share_wide(event);
        if event & (OWN_BATCH | PEER_BATCH) == 0 {
            return Status::from_code(event as u32);
        }
        // SAFETY: `watch` names only an inbox that exists, and whose lock the leader now holds.
        unsafe {
            let inbox = &*if event & OWN_BATCH != 0 { context.inbox } else { *peer_inbox };
            let slice = Counts(event & !(OWN_BATCH | PEER_BATCH));
            inbox.apply(team, slice);
            peer_poller = PeerInboxPoller::NEW;
            if team.leads() {
                let seq = inbox.unlock();
                // Keep applying the peer's inbox to the end of this batch, unless another thread takes the lock. Then
                // back off, so that the delivery kernel can run.
                if event & PEER_BATCH != 0 && slice.is_partway() {
                    peer_poller.seq = seq;
                }
            }
        }
    }
}

/// Waits until the leader finds what a peer has written to this rank's memory, and returns with the team synchronised.
/// `poll` is told whether it may take its time, and then should also look for a reason to give up. If the wait
/// fails, and was more than a single poll, the leader records what `describe` gives.
#[inline(always)]
pub(crate) fn wait_for_arrival(
    team: impl Team,
    context: &DeviceContext,
    mut timeout_ns: u64,
    mut poll: impl FnMut(bool) -> Option<Status>,
    describe: impl FnOnce() -> Awaited,
) -> Result<(), Status> {
    /// The host fails a lost peer's queues with a driver copy, which may have to wait for this very kernel. So looking
    /// for a loss reads the queues' CQEs, which is slow.
    const POLLS_PER_LOOK: u32 = if cfg!(loom) { 1 } else { 32 };
    // The spin phase only holds off the inbox.
    let spins = team.paths() == PathSet::All;
    // Passes the leader's acquire on to the team.
    if spins && team.sync_any(team.leads() && spin(context, &mut timeout_ns, || poll(false).is_some())) {
        return Ok(());
    }
    let mut polls = 0_u32;
    let status = wait(
        team,
        context,
        &core::ptr::null(),
        timeout_ns,
        #[inline(always)]
        || {
            polls = polls.wrapping_add(1);
            poll(polls.is_multiple_of(POLLS_PER_LOOK))
        },
    );
    if (status != Status::Ok) & (timeout_ns != 0) & team.leads() {
        context.failures.record(status, describe);
    }
    status.into_result()
}

/// The leader's loop: polls until the wait is over or there is a slice to apply. It keeps an empty inbox locked while
/// it polls, which shows the proxy that no delivery kernel is needed.
#[inline(always)]
fn watch<T: Team>(
    context: &DeviceContext,
    (peer_inbox, mut peer_poller): (&*const Inbox, PeerInboxPoller),
    team: T,
    started: u64,
    timeout_ns: u64,
    expired: &mut bool,
    poll: &mut impl FnMut() -> Option<Status>,
) -> u64 {
    let (mut held, size, has_inboxes) = (None, team.size(), team.paths() == PathSet::All);
    let event = loop {
        if let Some(status) = poll() {
            break status as u64;
        }
        if *expired {
            break Status::TimedOut as u64;
        }
        let now = sys::now_ns();
        let waited = now - started;
        *expired = waited >= timeout_ns;
        #[cfg_attr(loom, allow(clippy::absurd_extreme_comparisons, reason = "the delay is 0 under loom"))]
        if waited >= INBOX_DELAY_NS || *expired {
            if context.abort.is_on(now) {
                break Status::Aborted as u64;
            }
            if held.is_none() && has_inboxes {
                // SAFETY: a context's inbox lives as long as the context.
                held = unsafe { context.inbox.as_ref() }.filter(|inbox| inbox.try_lock(inbox.seq()));
            }
            let arrival = match held {
                // SAFETY: this thread holds the lock.
                Some(inbox) if T::LOADS_IN_FLIGHT > 2 => unsafe { inbox.poll(size) },
                // A wait inside a post has no registers for a flagged entry.
                _ => held.and_then(|inbox| inbox.pending(size)).map_or(Arrival::None, Arrival::Slice),
            };
            match arrival {
                Arrival::Slice(end) => return OWN_BATCH | end.0,
                Arrival::Applied => continue,
                Arrival::None => {}
            }
            if has_inboxes
                // SAFETY: a context keeps its peers' inboxes alive.
                && let Some(inbox) = unsafe { peer_inbox.as_ref() }
                && let Some(filled) = peer_poller.try_take_over(inbox, size, waited)
            {
                break PEER_BATCH | filled.0;
            }
        }
        // SAFETY: the host set the hook and its argument together.
        if !unsafe { sys::call_idle_hook(&context.idle_hook, &context.idle_argument, waited) } {
            sys::pause(waited);
        }
    };
    if let Some(inbox) = held {
        // SAFETY: this thread holds the lock.
        unsafe { inbox.unlock() };
    }
    event
}

/// Watches the inbox of a peer on the same GPU, whose delivery kernel may be unable to start while this kernel runs.
#[derive(Clone, Copy)]
struct PeerInboxPoller {
    period: u32,
    seq: u32,
}

impl PeerInboxPoller {
    /// `try_lock` always fails for an odd sequence number.
    const NEW: Self = Self { period: 0, seq: 1 };

    /// Locks the inbox and returns its next slice, if entries are pending and no thread has locked it since the last
    /// period.
    #[inline(always)]
    fn try_take_over(&mut self, inbox: &Inbox, size: u32, waited_ns: u64) -> Option<Counts> {
        let period = (waited_ns >> PEER_POLL_PERIOD_LOG2) as u32;
        if period == self.period {
            return None;
        }
        self.period = period;
        if inbox.try_lock(self.seq) {
            if let Some(filled) = inbox.pending(size) {
                return Some(filled);
            }
            // SAFETY: this thread holds the lock.
            unsafe { inbox.unlock() };
        }
        self.seq = inbox.seq();
        None
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_switch_is_read_once_a_period_until_it_is_found_on() {
        const PERIOD_NS: u64 = 2 << Abort::PERIOD_LOG2;
        let switch = Word32::new(0);
        let abort = Abort::new(&switch);
        assert!(!abort.is_on(10 * PERIOD_NS));
        switch.store(1, Order::Relaxed);
        assert!(!abort.is_on(11 * PERIOD_NS - 1) && !abort.is_on(10 * PERIOD_NS - 1), "it was read again");
        assert!(abort.is_on(11 * PERIOD_NS) && abort.is_on(11 * PERIOD_NS), "not every waiter is told");
        switch.store(0, Order::Relaxed);
        assert!(!abort.is_on(11 * PERIOD_NS), "resuming is not seen at once");
        switch.store(1, Order::Relaxed);
        assert!(!abort.is_on(11 * PERIOD_NS), "every waiter still reads it");
    }
}

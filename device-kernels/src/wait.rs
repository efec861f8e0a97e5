//! The one loop behind every wait. It has a deadline, and it applies arrivals, so a waiter always gets its data.

use crate::inbox::{Counts, Inbox};
use crate::staging::StagingPool;
use crate::sys::{self, IdleHook, Order, Word32};
use crate::team::Posting;
use crate::{Status, Team, Thread};

/// A wait polls for this long before it serves: a look at the inbox crosses PCIe, and would slow mapped signals.
const INBOX_DELAY_NS: u64 = if cfg!(loom) { 0 } else { 3_000 };
/// A wait for a signal polls for this much longer while the inbox is quiet, so that the signal is likely to be mapped.
const SPIN_NS: u64 = 30_000;
/// A peer's inbox is applied from here only when nobody has served it for a whole period, since its own waiters or
/// the delivery kernel are likely to be far wider than this team. The period is 2^18 ns.
const HELP_PERIOD_LOG2: u32 = if cfg!(loom) { 0 } else { 18 };

/// What all the posting threads of one rank share.
#[repr(C, align(128))]
pub struct DeviceContext {
    /// How long a post waits for a peer that makes no progress.
    pub timeout_ns: u64,
    /// A count in host memory that rises while the process runs. Null for host threads, which stop when it does.
    pub heartbeat: *const Word32,
    /// Null if the proxy applies arrivals itself.
    pub inbox: *const Inbox,
    /// While it is on, every wait ends.
    pub abort: Abort,
    /// What a CPU thread does between polls.
    pub idle_hook: Option<IdleHook>,
    /// The hook's argument.
    pub idle_argument: *const (),
    /// Needed if any queue is staged.
    pub staging: StagingPool,
}

/// The host's switch that ends every wait. It is in host memory, since a driver's copy can stall behind the very kernel
/// that it is to end. Polling it from every waiter would swamp PCIe, so one of them looks in each period.
#[repr(C)]
pub struct Abort {
    /// Not 0 while waits are aborted. It may be null.
    pub switch: *const Word32,
    /// The period, an odd number, in which the switch was last found off; or 0, which makes every waiter look.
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
        // SAFETY: a rank's switch lives as long as the rank.
        let is_on = unsafe { self.switch.as_ref() }.is_some_and(|switch| switch.load(Order::SysRelaxed) != 0);
        if is_on != (found_off == 0) {
            self.found_off.store(if is_on { 0 } else { period }, Order::Relaxed);
        }
        is_on
    }
}

/// What the leader tells its team: a status, or one of these above the end of a slice whose lock it holds.
const OWN_BATCH: u64 = 1 << 62;
const PEER_BATCH: u64 = 1 << 63;

/// For a leader, before [`wait`]: polls and does nothing else while that is the best bet, and takes that time off
/// `timeout_ns`. Returns whether `is_met` said so.
#[inline(always)]
pub fn spin(rank: &DeviceContext, timeout_ns: &mut u64, mut is_met: impl FnMut() -> bool) -> bool {
    // A model has no patience.
    if cfg!(loom) {
        return false;
    } else if is_met() {
        return true;
    }
    let started = sys::now_ns();
    // SAFETY: a rank's inbox lives as long as the rank.
    let is_quiet = unsafe { rank.inbox.as_ref() }.is_some_and(|inbox| inbox.is_quiet(started));
    let allowed_ns = if is_quiet { SPIN_NS.min(*timeout_ns) } else { 0 };
    *timeout_ns -= allowed_ns;
    while sys::now_ns() - started < allowed_ns {
        if is_met() {
            return true;
        }
    }
    false
}

/// For a thread that polls outside [`wait`], and so may be keeping the delivery kernel from starting: applies a slice of
/// the arrivals that nobody else has.
#[inline(always)]
pub fn apply_unserved(rank: &DeviceContext) {
    // SAFETY: a rank's inbox lives as long as the rank.
    let Some(inbox) = (unsafe { rank.inbox.as_ref() }).filter(|inbox| inbox.lock_if_unserved()) else { return };
    // SAFETY: this thread holds the lock.
    unsafe {
        if let Some(slice) = inbox.pending(1) {
            inbox.apply(Posting(Thread), slice);
        }
        inbox.unlock();
    }
}

/// Waits until the leader's `poll` gives a status, and returns it to the whole team, synchronised.
///
/// However short the timeout, it looks at the inbox once.
#[inline(always)]
pub fn wait(
    team: impl Team,
    rank: &DeviceContext,
    peer_inbox: &*const Inbox,
    timeout_ns: u64,
    mut poll: impl FnMut() -> Option<Status>,
) -> Status {
    let started = sys::now_ns();
    let mut expired = false;
    let mut peer_poller = PeerInboxPoller::NEW;
    loop {
        let mut event = 0;
        if team.leads() {
            event = watch(rank, (peer_inbox, peer_poller), team.size(), started, timeout_ns, &mut expired, &mut poll);
        }
        // Passes the leader's acquires on to the team.
        team.sync();
        event = team.share_wide(event);
        if event & (OWN_BATCH | PEER_BATCH) == 0 {
            return Status::from_code(event as u32);
        }
        // SAFETY: `watch` names only an inbox that exists, and whose lock the leader now holds.
        unsafe {
            let inbox = &*if event & OWN_BATCH != 0 { rank.inbox } else { *peer_inbox };
            let slice = Counts(event & !(OWN_BATCH | PEER_BATCH));
            inbox.apply(team, slice);
            peer_poller = PeerInboxPoller::NEW;
            if team.leads() {
                let seq = inbox.unlock();
                // A helper sees a batch through, unless another comes to serve, and then lets the delivery kernel try.
                if event & PEER_BATCH != 0 && slice.is_partway() {
                    peer_poller.seq = seq;
                }
            }
        }
    }
}

/// The leader's part: polls until the wait is over or there is a slice. It keeps the lock of an empty inbox while it
/// polls, which shows the proxy that no delivery kernel is needed.
#[inline(always)]
fn watch(
    rank: &DeviceContext,
    (peer_inbox, mut peer_poller): (&*const Inbox, PeerInboxPoller),
    size: u32,
    started: u64,
    timeout_ns: u64,
    expired: &mut bool,
    poll: &mut impl FnMut() -> Option<Status>,
) -> u64 {
    let mut held = None;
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
        #[cfg_attr(loom, allow(clippy::absurd_extreme_comparisons, reason = "a model has no patience"))]
        if waited >= INBOX_DELAY_NS || *expired {
            if rank.abort.is_on(now) {
                break Status::Aborted as u64;
            }
            if held.is_none() {
                // SAFETY: a rank's inbox lives as long as the rank.
                held = unsafe { rank.inbox.as_ref() }.filter(|inbox| inbox.try_lock(inbox.seq()));
            }
            if let Some(filled) = held.and_then(|inbox| inbox.pending(size)) {
                return OWN_BATCH | filled.0;
            }
            // SAFETY: a context keeps its peers' inboxes alive.
            if let Some(filled) =
                unsafe { peer_inbox.as_ref() }.and_then(|inbox| peer_poller.try_take_over(inbox, size, waited))
            {
                break PEER_BATCH | filled.0;
            }
        }
        // SAFETY: the host set the hook and its argument together.
        if !unsafe { sys::call_idle_hook(&rank.idle_hook, &rank.idle_argument, waited) } {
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
    /// An odd turn takes no lock.
    const NEW: Self = Self { period: 0, seq: 1 };

    /// A slice, with the inbox locked, if nobody has served it since the last period.
    #[inline(always)]
    fn try_take_over(&mut self, inbox: &Inbox, size: u32, waited_ns: u64) -> Option<Counts> {
        let period = (waited_ns >> HELP_PERIOD_LOG2) as u32;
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
        assert!(!abort.is_on(11 * PERIOD_NS - 1) && !abort.is_on(10 * PERIOD_NS - 1), "it looked again");
        assert!(abort.is_on(11 * PERIOD_NS) && abort.is_on(11 * PERIOD_NS), "not every waiter is told");
        switch.store(0, Order::Relaxed);
        assert!(!abort.is_on(11 * PERIOD_NS), "resuming is not seen at once");
        switch.store(1, Order::Relaxed);
        assert!(!abort.is_on(11 * PERIOD_NS), "every waiter still looks");
    }
}

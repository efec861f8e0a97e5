//! The one loop behind every wait. It has a deadline, and it applies arrivals, so a waiter always gets its data.

use core::mem::offset_of;

use crate::inbox::{Counts, Inbox};
use crate::staging::Pool;
use crate::sys::{self, IdleHook, Order, Word32};
use crate::{Status, Team};

/// A wait polls for this long before it serves: a look at the inbox crosses PCIe, and would slow mapped signals.
const PATIENCE_NS: u64 = if cfg!(loom) { 0 } else { 3_000 };
/// A peer's inbox is applied from here only when nobody has served it for a whole period, since its own waiters or
/// the delivery kernel are likely to be far wider than this team. The period is 2^18 ns.
const HELP_PERIOD_LOG2: u32 = if cfg!(loom) { 0 } else { 18 };

/// What all the posting threads of one rank share.
#[repr(C, align(128))]
pub struct Rank {
    /// How long a post waits for room.
    pub timeout_ns: u64,
    /// Null if the proxy applies arrivals itself.
    pub inbox: *const Inbox,
    /// While this is not 0, every wait ends at once.
    pub aborted: Word32,
    /// What a CPU thread does between polls.
    pub idle_hook: Option<IdleHook>,
    /// The hook's argument.
    pub idle_argument: *const (),
    /// Needed if any queue is staged.
    pub staging: Pool,
}

impl Rank {
    /// Where `aborted` lies, for a host that cannot address the rank.
    pub const ABORTED_OFFSET: usize = offset_of!(Self, aborted);
}

/// What the leader tells its team: a status, or one of these above the counts of a batch whose lock it holds.
const OWN_BATCH: u64 = 1 << 62;
const PEER_BATCH: u64 = 1 << 63;

/// Waits until the leader's `poll` gives a status, and returns it to the whole team, synchronised.
///
/// However short the timeout, it looks at the inbox once.
#[inline(always)]
pub fn wait(
    team: impl Team,
    rank: &Rank,
    peer_inbox: &*const Inbox,
    timeout_ns: u64,
    mut poll: impl FnMut() -> Option<Status>,
) -> Status {
    let started = sys::now_ns();
    let mut expired = false;
    loop {
        let mut event = 0;
        if team.leads() {
            event = watch(rank, peer_inbox, started, timeout_ns, &mut expired, &mut poll);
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
            inbox.apply(team, Counts(event & !(OWN_BATCH | PEER_BATCH)));
            if team.leads() {
                inbox.unlock();
            }
        }
    }
}

/// The leader's part: polls until the wait is over or there is a batch. It keeps the lock of an empty inbox while it
/// polls, which shows the proxy that no delivery kernel is needed.
#[inline(always)]
fn watch(
    rank: &Rank,
    peer_inbox: &*const Inbox,
    started: u64,
    timeout_ns: u64,
    expired: &mut bool,
    poll: &mut impl FnMut() -> Option<Status>,
) -> u64 {
    let mut held = None;
    let mut helper = Helper { period: 0, turn: 1 };
    let event = loop {
        if let Some(status) = poll() {
            break status as u64;
        }
        if *expired {
            break Status::TimedOut as u64;
        }
        let waited = sys::now_ns() - started;
        *expired = waited >= timeout_ns;
        #[cfg_attr(loom, allow(clippy::absurd_extreme_comparisons, reason = "a model has no patience"))]
        if waited >= PATIENCE_NS || *expired {
            if rank.aborted.load(Order::Relaxed) != 0 {
                break Status::Aborted as u64;
            }
            if held.is_none() {
                // SAFETY: a rank's inbox lives as long as the rank.
                held = unsafe { rank.inbox.as_ref() }.filter(|inbox| inbox.try_lock(inbox.turn()));
            }
            if let Some(filled) = held.and_then(Inbox::pending) {
                return OWN_BATCH | filled.0;
            }
            // SAFETY: a context keeps its peers' inboxes alive.
            if let Some(filled) = unsafe { peer_inbox.as_ref() }.and_then(|inbox| helper.step_in(inbox, waited)) {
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
struct Helper {
    period: u32,
    turn: u32,
}

impl Helper {
    /// A batch, with the inbox locked, if nobody has served it since the last period.
    #[inline(always)]
    fn step_in(&mut self, inbox: &Inbox, waited_ns: u64) -> Option<Counts> {
        let period = (waited_ns >> HELP_PERIOD_LOG2) as u32;
        if period == self.period {
            return None;
        }
        self.period = period;
        if inbox.try_lock(self.turn) {
            if let Some(filled) = inbox.pending() {
                return Some(filled);
            }
            // SAFETY: this thread holds the lock.
            unsafe { inbox.unlock() };
        }
        self.turn = inbox.turn();
        None
    }
}

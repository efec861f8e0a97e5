//! Detects a ping-pong: a host thread that goes from one wait straight to the next, as when it answers each message.
//!
//! In a ping-pong the acknowledgement is delayed until the thread's answer has gone, because its system call would
//! double the latency. Otherwise it is sent at once: the next pass might be far off, and the sender's flush waits for
//! it.

use super::wakeup::SessionToken;

/// A wait that begins within this time of the last pass continues a ping-pong.
const GAP_NS: u64 = 20_000;
/// How many waits in a row make a ping-pong. A few in a row are common just before a long computation.
const WAITS: u8 = 8;
/// One pass in this many asks the poller about the other sockets, while a ping-pong reads its partner's socket
/// directly.
const PASSES_PER_POLL: u8 = 8;

#[derive(Default)]
pub(crate) struct DelayedAck {
    passed_at_ns: u64,
    waits: u8,
    /// The inbound session that last received anything, and how often in a row.
    last_active: Option<(SessionToken, u8)>,
    passes: u8,
}

impl DelayedAck {
    /// Whether the thread whose wait began at `wait_began_ns` can be expected to make the pass after this one too.
    pub fn is_ping_pong(&mut self, wait_began_ns: u64) -> bool {
        if let Some(gap_ns) = wait_began_ns.checked_sub(self.passed_at_ns) {
            self.waits = if gap_ns <= GAP_NS { self.waits.saturating_add(1) } else { 0 };
        }
        self.waits >= WAITS
    }

    /// An inbound session has done something.
    #[inline]
    pub fn note_received(&mut self, token: SessionToken) {
        let before = self.last_active.filter(|(last, _)| last.0 == token.0).map_or(0, |(_, count)| count);
        self.last_active = Some((token, before.saturating_add(1)));
    }

    /// In a ping-pong with one peer, the session whose socket this pass reads directly. Asking the poller would add a
    /// system call to each message.
    pub fn partner(&mut self) -> Option<SessionToken> {
        self.passes = (self.passes + 1) % PASSES_PER_POLL;
        self.last_active.filter(|&(_, count)| count >= WAITS && self.passes != 0).map(|(token, _)| token)
    }

    pub fn note_pass(&mut self, ended_ns: u64) {
        self.passed_at_ns = ended_ns;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_waits_in_close_succession_make_a_ping_pong() {
        let (mut delayed_ack, mut now_ns) = (DelayedAck::default(), 0);
        let mut wait_after = |gap_ns: u64| {
            let began_ns = now_ns + gap_ns;
            now_ns = began_ns;
            let passes = [(); 20].map(|()| {
                let is_ping_pong = delayed_ack.is_ping_pong(began_ns);
                now_ns += 1000;
                delayed_ack.note_pass(now_ns);
                is_ping_pong
            });
            assert_eq!(passes, [passes[0]; 20], "the passes of one wait count once");
            passes[0]
        };
        assert_eq!([500; 9].map(&mut wait_after), [false, false, false, false, false, false, false, true, true]);
        assert_eq!([21_000, 500].map(&mut wait_after), [false; 2]);
    }
}

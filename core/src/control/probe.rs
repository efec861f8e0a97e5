//! Asking peers whether they still run, and what they hold back, for a diagnosis.

use std::sync::Arc;

use super::control_socket::ControlSocket;
use crate::proto::wire::control::Message;

/// The last question on one socket, and the answers to it.
#[derive(Clone, Copy, Default)]
pub(super) struct ProbeState {
    number: u64,
    is_alive: bool,
    deferred: Option<(u32, u32)>,
}

impl ProbeState {
    pub fn note_alive(&mut self, number: u64) {
        self.is_alive |= number == self.number;
    }

    pub fn note_deferred(&mut self, number: u64, channel: u32, count: u32) {
        if number == self.number {
            self.deferred = Some((channel, count));
        }
    }
}

/// A question to one peer.
pub struct Probe(Arc<ControlSocket>);

impl Probe {
    pub(super) fn send(link: &Arc<ControlSocket>) -> Self {
        let number = {
            let mut state = link.probe.lock();
            *state = ProbeState { number: state.number + 1, ..ProbeState::default() };
            state.number
        };
        link.send(&Message::Probe { number });
        Self(link.clone())
    }

    /// Whether the peer's control thread has answered.
    pub fn is_alive(&self) -> bool {
        self.0.probe.lock().is_alive
    }

    /// From an initiator, once it has looked: its first channel with posts that were never rung, and their count; or a
    /// count of 0.
    pub fn deferred(&self) -> Option<(u32, u32)> {
        self.0.probe.lock().deferred
    }
}

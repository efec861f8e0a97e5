//! Telling why a rank is stuck: from its failed waits, its own queues, and what its peers say.

use std::sync::Arc;
use std::time::Duration;

use super::session::{PeerLabel, Session, Sessions};
use crate::control::{Control, Probe};
use crate::sys::stopwatch::Stopwatch;
use crate::{Identity, Result};

/// How long a peer has to answer.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

impl Session {
    /// Its first channel with deferred posts that were never rung, and their count. Looking at the GPU's queues takes a
    /// copy by the driver.
    pub(crate) fn first_unrung(&self, with_gpu: bool) -> Result<Option<(u32, u32)>> {
        for side in self.runtime.sides.iter().filter(|side| with_gpu || !side.is_on_gpu()) {
            let mut queues = (0..).zip(side.snapshots(self.slot.index)?);
            if let Some((channel, queue)) = queues.find(|(_, queue)| queue.backlog != 0 && queue.failure.is_none()) {
                return Ok(Some((channel, queue.backlog)));
            }
        }
        Ok(None)
    }
}

impl Sessions {
    /// A sentence for each peer to which this rank has deferred posts that were never rung.
    pub(crate) fn describe_unrung(&self, with_gpu: bool) -> Vec<String> {
        let describe = |session: &Arc<Session>| {
            let ((channel, count), peer) = (session.first_unrung(with_gpu).ok()??, session.label());
            Some(format!("this rank has {count} deferred posts to {peer} on channel {channel} that were never rung"))
        };
        self.open().iter().filter_map(describe).collect()
    }
}

/// A context that this one is connected with, in either direction.
struct ProbedPeer {
    identity: Identity,
    label: String,
    /// Why this rank's channels to it have failed, if they have.
    failure: Option<String>,
    /// A question on each control connection, and whether the peer is its initiator, which may hold posts back.
    probes: Vec<(Probe, bool)>,
}

impl ProbedPeer {
    fn has_answered(&self) -> bool {
        self.probes.iter().all(|(probe, sends)| probe.is_alive() && (!sends || probe.deferred().is_some()))
    }

    /// What is wrong with it, if anything.
    fn finding(&self) -> Option<String> {
        let deferred = self.probes.iter().find_map(|(probe, _)| probe.deferred().filter(|&(_, count)| count != 0));
        let finding = match (&self.failure, deferred) {
            (Some(failure), _) => failure.clone(),
            _ if !self.probes.iter().any(|(probe, _)| probe.is_alive()) => {
                "does not answer: its process is stopped, or its link is down".into()
            }
            (_, Some((channel, count))) => format!(
                "has {count} deferred posts to this rank on channel {channel} that were never rung: it must post \
                 without PEAL_DEFER, or flush"
            ),
            _ if !self.has_answered() => {
                "runs, but is held up in the CUDA driver, and cannot look at its queues".into()
            }
            _ => return None,
        };
        Some(format!("{} {finding}", self.label))
    }
}

fn probe_all(sessions: &Sessions, control: &Control) -> Result<Vec<ProbedPeer>> {
    let (mut peers, mut open) = (Vec::<ProbedPeer>::new(), sessions.open());
    open.sort_by_key(|session| (session.label().0.unwrap_or(u32::MAX), session.outbound.id()));
    let mut add = |identity, label: PeerLabel, failure, probe| {
        match peers.iter_mut().find(|peer| peer.identity == identity) {
            Some(peer) => {
                peer.failure = peer.failure.take().or(failure);
                peer.probes.push(probe);
            }
            None => peers.push(ProbedPeer { identity, label: label.to_string(), failure, probes: vec![probe] }),
        };
    };
    for session in &open {
        let failure =
            session.first_failure()?.map(|it| format!("has failed on channel {}: {}", it.channel, it.message));
        add(session.identity, session.label(), failure, (session.outbound.probe(), false));
    }
    for initiator in control.initiators().iter().filter(|initiator| !initiator.is_evicted()) {
        add(initiator.identity(), PeerLabel(None, initiator.name()), None, (initiator.probe(), true));
    }
    let mut clock = Stopwatch::new(PROBE_TIMEOUT);
    while !peers.iter().all(|peer| peer.failure.is_some() || peer.has_answered()) && !clock.is_over() {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(peers)
}

/// One line for each failed wait, and then one for each finding.
pub(crate) fn diagnose(sessions: &Sessions, control: &Control) -> Result<String> {
    let (waits, peers) =
        ([false, true].map(|on_gpu| sessions.failed_waits(on_gpu)).concat(), probe_all(sessions, control)?);
    let mut lines = Vec::from_iter(waits.iter().map(ToString::to_string));
    lines.extend(sessions.describe_unrung(true));
    let mut sound = 0;
    for peer in &peers {
        let is_awaited = waits
            .iter()
            .any(|wait| wait.channel.is_none() && wait.peer.as_ref().is_some_and(|(id, _)| *id == peer.identity.id()));
        match peer.finding() {
            Some(finding) => lines.push(finding),
            None if is_awaited => {
                lines.push(format!("{} runs and holds nothing back: it had not sent what was awaited", peer.label));
            }
            None => sound += 1,
        }
    }
    let others = if sound == peers.len() { "peers" } else { "other peers" };
    lines.push(format!("{sound} {others} run and hold nothing back"));
    Ok(lines.join("\n"))
}

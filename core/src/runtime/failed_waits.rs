//! The records of failed waits, with their addresses turned into peers, channels and regions.

use std::fmt;
use std::sync::Arc;

use peal_device::internals::failure_log::Awaited;
use peal_device::{Compare, WaitKind};

use super::session::{PeerLabel, Session, Sessions};
use crate::Status;

/// A wait that has failed, in a kernel or in a host thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedWait {
    /// What it was part of.
    pub operation: WaitKind,
    /// How it failed.
    pub status: Status,
    /// The index of its block in the grid, x first, if a GPU's threads made it.
    pub block: Option<u32>,
    /// The [id](crate::Context::id) and the name of the peer that it waited for, if it named one that is still connected.
    pub peer: Option<(u64, String)>,
    /// That peer's number, if it is a group's.
    pub rank: Option<u32>,
    /// The channel of a flush or a post.
    pub channel: Option<u32>,
    /// The first byte's address in the region that it polled, if that has not ended, and the word's offset.
    pub word: Option<(u64, u64)>,
    /// How `seen` had to compare with `wanted`.
    pub compare: Compare,
    /// The value that it was given.
    pub wanted: u64,
    /// The last value that it read.
    pub seen: u64,
}

impl fmt::Display for FailedWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operation = match self.operation {
            WaitKind::AnySignal => "a wait for any of several signals",
            WaitKind::Packet => "a wait for a packet",
            WaitKind::Barrier => "a barrier",
            WaitKind::Flush => "a flush",
            WaitKind::Post => "a post",
            _ => "a wait for a signal",
        };
        write!(f, "{}: {operation}", self.status)?;
        if let Some(block) = self.block {
            write!(f, " in block {block}")?;
        }
        if let Some((_, name)) = &self.peer {
            write!(f, ", waiting for {}", PeerLabel(self.rank, name))?;
        }
        let Self { wanted, seen, .. } = *self;
        if let Some(channel) = self.channel {
            let unfinished = (wanted as u32).wrapping_sub(seen as u32);
            return write!(f, " on channel {channel}, where {unfinished} requests had not completed");
        }
        if let Some((region, offset)) = self.word.filter(|_| self.operation != WaitKind::Barrier) {
            write!(f, ", at offset {offset} of the region at {region:#x}")?;
        }
        let compare = ["==", "!=", ">", ">=", "<", "<="][self.compare as usize];
        write!(f, ", wanted {compare} {wanted} and saw {seen}")
    }
}

impl Sessions {
    /// The records of the GPU's threads or of the host's, oldest first. It makes no call to the driver.
    pub(crate) fn failed_waits(&self, on_gpu: bool) -> Vec<FailedWait> {
        let side = self.runtime.sides.iter().find(|side| side.is_on_gpu() == on_gpu);
        let records = side.into_iter().flat_map(|side| side.memory.failure_records());
        let mut records = Vec::from_iter(records.filter_map(|record| record.read()));
        records.sort_by_key(|record| record.0);
        let sessions = self.open();
        let resolve = |(_, status, block, awaited)| self.resolve(&sessions, status, on_gpu.then_some(block), awaited);
        records.into_iter().map(resolve).collect()
    }

    /// Puts names to a record. It has a block if its addresses are the GPU's.
    pub(crate) fn resolve(
        &self,
        sessions: &[Arc<Session>],
        status: Status,
        block: Option<u32>,
        awaited: Awaited,
    ) -> FailedWait {
        let Awaited { kind, queue, word, compare, wanted, seen } = awaited;
        let side = self.runtime.sides.of_threads(block.is_some());
        let found = sessions.iter().find_map(|session| {
            let channel =
                side.channels().find(|&channel| side.peer(session.slot.index).queue(channel) as u64 == queue)?;
            Some((session, channel))
        });
        FailedWait {
            operation: kind,
            status,
            block,
            peer: found.map(|(session, _)| (session.identity.id(), session.outbound.name().into())),
            rank: found.and_then(|(session, _)| session.label().0),
            channel: found.filter(|_| word == 0).map(|(_, channel)| channel),
            word: self.runtime.exports.locate_word(word, block.is_some()),
            compare,
            wanted,
            seen,
        }
    }
}

//! Groups, whose all-gather goes through the case.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use peal::{Communicator, Connection, Context, Result, Status};

/// A peer, and who ends it.
pub enum Held {
    Own(Connection),
    OfGroup(Arc<Communicator>, usize),
}

impl Deref for Held {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        match self {
            Self::Own(peer) => peer,
            Self::OfGroup(group, rank) => &group.connections()[*rank],
        }
    }
}

impl Held {
    pub fn disconnect(self) -> Result<()> {
        if let Self::Own(peer) = self { peer.disconnect() } else { Ok(()) }
    }
}

/// A thread in `Communicator::new`.
pub struct Forming {
    /// `None` when it has returned.
    parts: Receiver<Option<Vec<u8>>>,
    gathered: Sender<Vec<u8>>,
    thread: JoinHandle<Result<Communicator>>,
}

impl Forming {
    pub fn start(context: Context, rank: u32, size: u32) -> Self {
        let ((offer, parts), (gathered, answers)) = (mpsc::channel(), mpsc::channel::<Vec<u8>>());
        let ended = offer.clone();
        let all_gather = move |mine: &[u8], all: &mut [u8]| {
            offer.send(Some(mine.to_vec())).map_err(|_| Status::Internal)?;
            all.copy_from_slice(&answers.recv().map_err(|_| Status::Internal)?);
            Ok(())
        };
        let thread = thread::spawn(move || {
            let group = Communicator::new(&context, rank, size, all_gather);
            _ = ended.send(None);
            group
        });
        Self { parts, gathered, thread }
    }

    /// Its part in the next all-gather, if there is one.
    pub fn advance(&self, all: Option<Vec<u8>>) -> Option<Vec<u8>> {
        all.into_iter().for_each(|all| self.gathered.send(all).unwrap());
        self.parts.recv().unwrap()
    }

    pub fn finish(self) -> Result<Communicator> {
        self.thread.join().unwrap()
    }
}

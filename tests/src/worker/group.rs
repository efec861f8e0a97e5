//! Groups, whose all-gather goes through the case.

use std::ops::Deref;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use peal::{Communicator, Connection, Context, Result, Status, Window};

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

/// What a collective call makes.
pub enum Made {
    Group(Arc<Communicator>),
    Window(Box<Window>),
}

/// A context's collective calls, each of which runs on a thread of its own.
pub struct Collective {
    /// `None` when a call has returned.
    parts: Receiver<Option<Vec<u8>>>,
    ended: Sender<Option<Vec<u8>>>,
    gathered: Sender<Vec<u8>>,
    thread: Option<JoinHandle<Result<Made>>>,
    pub group: Weak<Communicator>,
}

impl Collective {
    /// Starts to form a group.
    pub fn new(context: Context, rank: u32, size: u32) -> Self {
        let ((offer, parts), (gathered, answers)) = (mpsc::channel(), mpsc::channel::<Vec<u8>>());
        let mut collective = Self { parts, ended: offer.clone(), gathered, thread: None, group: Weak::new() };
        let all_gather = move |mine: &[u8], all: &mut [u8]| {
            offer.send(Some(mine.to_vec())).map_err(|_| Status::Internal)?;
            all.copy_from_slice(&answers.recv().map_err(|_| Status::Internal)?);
            Ok(())
        };
        collective.start(move || Communicator::new(&context, rank, size, all_gather).map(Arc::new).map(Made::Group));
        collective
    }

    pub fn start_window(&mut self, bytes: u64) {
        let group = self.group.upgrade().expect("a group that has formed");
        self.start(move || group.alloc_window(bytes).map(Box::new).map(Made::Window));
    }

    fn start(&mut self, call: impl FnOnce() -> Result<Made> + Send + 'static) {
        let ended = self.ended.clone();
        self.thread = Some(thread::spawn(move || {
            let made = call();
            _ = ended.send(None);
            made
        }));
    }

    /// Its part in the next all-gather, if there is one.
    pub fn advance(&self, all: Option<Vec<u8>>) -> Option<Vec<u8>> {
        all.into_iter().for_each(|all| self.gathered.send(all).unwrap());
        self.parts.recv().unwrap()
    }

    pub fn finish(&mut self) -> Result<Made> {
        self.thread.take().unwrap().join().unwrap()
    }
}

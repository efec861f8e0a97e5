//! Both ends of a session's notifications: the initiator's count of what it may send, and the responder's mailbox.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::control_socket::ControlSocket;
use crate::proto::wire::notification::{Notice, OVERHEAD, WINDOW};
use crate::sys::reserved::Fifo;
use crate::sys::sync::Mutex;
use crate::{Error, Identity, Result, Status};

/// The costs of a session's notifications, as its initiator knows them.
#[derive(Default)]
pub(super) struct Flow {
    pub sent: u64,
    pub received: u64,
    taken: u64,
}

impl Flow {
    /// Sends a notification if the mailbox has room, and gives what `received` reaches when it is there.
    pub fn send(&mut self, link: &ControlSocket, bytes: &[u8]) -> Option<u64> {
        let sent = self.sent + (bytes.len() + OVERHEAD) as u64;
        (sent - self.taken <= WINDOW as u64).then(|| {
            link.send_notice(Notice::Notify(bytes));
            self.sent = sent;
            sent
        })
    }

    pub fn note_receipt(&mut self, received: u64, taken: u64) -> Result<()> {
        if !((self.received..=self.sent).contains(&received) && (self.taken..=received).contains(&taken)) {
            return Err(Error::new(Status::PeerLost, "the peer sent a receipt for notifications that it cannot have"));
        }
        (self.received, self.taken) = (received, taken);
        Ok(())
    }
}

/// A notification that has been taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notification {
    /// The [id](crate::Context::id) of the peer that sent it.
    pub sender_id: u64,
    /// That peer's name.
    pub sender: Arc<str>,
    /// How many bytes it has.
    pub len: usize,
}

struct Contents {
    /// Each notification's length, and then its bytes.
    bytes: Fifo<u8>,
    received: u64,
    taken: u64,
    /// `taken`, as of the last receipt.
    told: u64,
}

impl Contents {
    fn send_receipt(&mut self, link: &ControlSocket) {
        self.told = self.taken;
        link.send_notice(Notice::Receipt { received: self.received, taken: self.taken });
    }
}

/// What one inbound session has sent. It outlasts the session until it is empty.
pub(super) struct Mailbox {
    pub identity: Identity,
    pub name: Arc<str>,
    link: Weak<ControlSocket>,
    contents: Mutex<Contents>,
}

impl Mailbox {
    pub fn new(identity: Identity, name: &str, link: &Arc<ControlSocket>) -> Result<Arc<Self>> {
        let contents = Contents { bytes: Fifo::try_new(WINDOW)?, received: 0, taken: 0, told: 0 };
        Ok(Arc::new(Self { identity, name: name.into(), link: Arc::downgrade(link), contents: Mutex::new(contents) }))
    }
}

/// The mailboxes that are not empty, in the order of their turns. Its lock comes before any mailbox's.
pub(super) struct Mailboxes {
    filled: Mutex<VecDeque<Arc<Mailbox>>>,
    /// The most inbound sessions.
    limit: usize,
}

impl Mailboxes {
    pub fn new(limit: usize) -> Result<Self> {
        let mut filled = VecDeque::new();
        filled.try_reserve_exact(2 * limit)?;
        Ok(Self { filled: Mutex::new(filled), limit })
    }

    /// Fails if a new session would have to wait for those that have ended with notifications unread.
    pub fn check_room(&self) -> Result<()> {
        if self.filled.lock().iter().filter(|mailbox| mailbox.link.strong_count() == 0).count() < self.limit {
            return Ok(());
        }
        let why =
            format_args!("it has not taken the notifications of {} former peers, which is its PEAL_PEERS", self.limit);
        Err(Error::new(Status::LimitReached, why))
    }

    /// Keeps a notification. Its receipt goes out first, since the application may exit as soon as it has seen it.
    pub fn deliver(&self, mailbox: &Arc<Mailbox>, link: &ControlSocket, bytes: &[u8]) -> Result<()> {
        let mut filled = self.filled.lock();
        let mut contents = mailbox.contents.lock();
        if contents.bytes.len() + OVERHEAD + bytes.len() > WINDOW {
            return Err(Error::new(Status::PeerLost, "the peer sent more notifications than its mailbox holds"));
        }
        if contents.bytes.is_empty() {
            filled.push_back(mailbox.clone());
        }
        contents.bytes.extend_from_slice(&(bytes.len() as u32).to_ne_bytes());
        contents.bytes.extend_from_slice(bytes);
        contents.received += (OVERHEAD + bytes.len()) as u64;
        contents.send_receipt(link);
        Ok(())
    }

    /// Moves the next notification into `buffer`. Senders take turns.
    pub fn take(&self, buffer: &mut [u8]) -> Result<Option<Notification>> {
        let mut filled = self.filled.lock();
        let Some(mailbox) = filled.front().cloned() else { return Ok(None) };
        let mut contents = mailbox.contents.lock();
        let len = u32::from_ne_bytes(std::array::from_fn(|nth| contents.bytes[nth])) as usize;
        if len > buffer.len() {
            let why = format_args!("the buffer holds {} bytes, and the next notification has {len}", buffer.len());
            return Err(Error::new(Status::OutOfRange, why));
        }
        buffer[..len].copy_from_slice(&contents.bytes[OVERHEAD..][..len]);
        contents.bytes.discard(OVERHEAD + len);
        contents.taken += (OVERHEAD + len) as u64;
        // With less than half the window untold, the sender of an empty mailbox always has room for the longest.
        if contents.taken - contents.told >= WINDOW as u64 / 2
            && let Some(link) = mailbox.link.upgrade()
        {
            contents.send_receipt(&link);
        }
        filled.pop_front();
        if !contents.bytes.is_empty() {
            filled.push_back(mailbox.clone());
        }
        Ok(Some(Notification { sender_id: mailbox.identity.id(), sender: mailbox.name.clone(), len }))
    }
}

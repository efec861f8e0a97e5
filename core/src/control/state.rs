//! What the application's threads share with the control thread.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use super::control_socket::{ControlSocket, evicted};
use super::folder::Folder;
use super::handler::Grant;
use super::listener::Listener;
use super::mailbox::{Flow, Mailbox, Mailboxes};
use crate::proto::wire::Token;
use crate::proto::wire::control::{MAX_EXTRA, Welcome};
use crate::sys::fork::Owner;
use crate::sys::sync::Mutex;
use crate::{Error, Identity, Path, Result, Status};

pub(super) enum ReactorCommand {
    Adopt(Arc<OutboundState>),
    Listen(Listener),
    /// The outcome of a slow accept, for the connection of this number.
    Accepted(usize, Result<Welcome>),
}

/// What callers and the control thread both use.
pub(super) struct ControlState {
    pub identity: Identity,
    pub name: String,
    pub token: Token,
    pub connect_timeout: Duration,
    pub peer_timeout: Duration,
    /// The variable that turns a context's TCP listener off.
    pub tcp_variable: String,
    pub folder: Option<Arc<Folder>>,
    pub inbound: Mutex<HashMap<u32, Arc<InboundState>>>,
    /// The ids of the contexts that have been evicted. Its lock comes after that of `inbound`.
    pub evicted: Mutex<HashSet<u64>>,
    pub mailboxes: Mailboxes,
    pub commands: mpsc::Sender<ReactorCommand>,
    pub waker: Arc<mio::Waker>,
    /// A forked child has neither the sockets nor the thread, and may have copied a lock that was held.
    pub owner: Owner,
}

impl ControlState {
    pub fn check_not_evicted(&self, identity: Identity) -> Result<()> {
        if self.evicted.lock().contains(&identity.id()) { Err(evicted()) } else { Ok(()) }
    }

    pub fn command(&self, command: ReactorCommand) -> Result<()> {
        self.commands.send(command).map_err(|_| Error::new(Status::Internal, "the control thread has ended"))?;
        Ok(self.waker.wake()?)
    }
}

/// What the application's threads use of an inbound session.
pub(super) struct InboundState {
    pub link: Arc<ControlSocket>,
    pub mailbox: Arc<Mailbox>,
    pub is_evicted: AtomicBool,
}

pub(super) type ImportReply = Result<Grant<OwnedFd>>;

#[derive(Default)]
pub(super) struct PendingImports {
    pub last: u64,
    pub waiting: HashMap<u64, SyncSender<ImportReply>>,
    pub ended: Option<Error>,
}

/// What an [`Outbound`](super::Outbound) shares with the control thread.
pub(super) struct OutboundState {
    pub id: u64,
    pub path: Path,
    pub link: Arc<ControlSocket>,
    /// Whether the handler checks its data path at each heartbeat.
    pub needs_ticks: bool,
    pub requests: Mutex<PendingImports>,
    pub flow: Mutex<Flow>,
}

impl OutboundState {
    /// Hands a reply to its caller. False if the caller has given up.
    pub fn answer(&self, request: u64, reply: ImportReply) -> bool {
        // The lock is held across the send, so a caller that finds its entry gone finds the reply.
        let mut requests = self.requests.lock();
        requests.waiting.remove(&request).is_some_and(|caller| caller.send(reply).is_ok())
    }

    /// Fails every request, waiting or later. False if that was done before.
    pub fn end(&self, error: &Error) -> bool {
        let mut requests = self.requests.lock();
        for (_, caller) in requests.waiting.drain() {
            let _ = caller.send(Err(error.clone()));
        }
        let is_first = requests.ended.is_none();
        requests.ended.get_or_insert_with(|| error.clone());
        is_first
    }
}

pub(super) fn out_of_turn() -> Error {
    Error::new(Status::PeerLost, "the peer sent a control message out of turn")
}

/// `whose` is "this" for the local process, or "its" for the peer's.
pub(super) fn out_of_descriptors(whose: &str) -> Error {
    let limit = crate::sys::limits::descriptors();
    let why = format_args!("{whose} process has run out of file descriptors, of which a peer takes four; {limit}");
    Error::new(Status::LimitReached, why)
}

pub(super) fn check_extra(extra: &[u8]) -> Result<()> {
    if extra.len() > MAX_EXTRA {
        let message = format!("{} bytes of path details are more than the {MAX_EXTRA} that fit", extra.len());
        return Err(Error::new(Status::LimitReached, message));
    }
    Ok(())
}

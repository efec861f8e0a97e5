//! The initiator's end of a session.

use std::collections::HashMap;
use std::fmt;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use super::control_socket::{ControlSocket, SocketKind};
use super::dial::{Answer, DialRoute, dial};
use super::reactor::ReactorCommand;
use super::{ControlState, Hello, Welcome};
use crate::proto::wire::control::Message;
use crate::proto::wire::{Address, Token};
use crate::sys::stopwatch::Stopwatch;
use crate::sys::sync::Mutex;
use crate::{Error, Path, Result, Status};

type ImportReply = Result<Vec<OwnedFd>>;

#[derive(Default)]
struct PendingImports {
    last: u64,
    waiting: HashMap<u64, SyncSender<ImportReply>>,
    ended: Option<Error>,
}

/// What an [`Outbound`] shares with the control thread.
pub(super) struct OutboundState {
    pub id: u64,
    pub link: Arc<ControlSocket>,
    pub path: Path,
    requests: Mutex<PendingImports>,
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

/// A session that this context opened. Dropping it ends the session, and with it every hold.
pub struct Outbound {
    shared: Arc<ControlState>,
    session: Arc<OutboundState>,
    address: Address,
    route: DialRoute,
    nonce: Token,
    why_no_fds: Option<String>,
}

impl Outbound {
    pub(super) fn connect(
        shared: &Arc<ControlState>,
        id: u64,
        address: &Address,
        hello: Hello,
    ) -> Result<(Self, Welcome)> {
        let (path, opening) = (hello.path, Message::Hello { from: shared.identity, hello });
        let Answer { socket, route, message, failures } =
            dial(shared, address, &DialRoute::all(shared, address), &opening)?;
        let Message::Welcome { nonce, welcome } = message else { return Err(out_of_turn()) };
        let link = Arc::new(ControlSocket::new(socket, route.transport()));
        link.expire_when_silent(shared.peer_timeout)?;
        let session = Arc::new(OutboundState { id, link, path, requests: Mutex::new(PendingImports::default()) });
        shared.command(ReactorCommand::Adopt(session.clone()))?;
        let why_no_fds = (route.transport() == SocketKind::Tcp).then(|| explain_tcp(shared, address, &failures));
        Ok((Self { shared: shared.clone(), session, address: address.clone(), route, nonce, why_no_fds }, welcome))
    }

    /// The number by which the handler hears of this session. A context never uses one twice.
    pub fn id(&self) -> u64 {
        self.session.id
    }

    /// Why imports bring no file descriptors, which only a Unix socket carries, and the remedy.
    pub fn why_no_fds(&self) -> Option<&str> {
        self.why_no_fds.as_deref()
    }

    /// Fails, with the reason, once the session is lost.
    pub fn check(&self) -> Result<()> {
        self.session.requests.lock().ended.clone().map_or(Ok(()), Err)
    }

    /// Takes a hold on a region, waiting up to `connect_timeout`. Each success needs one [`Outbound::release`]; after a
    /// failure nothing is held.
    pub fn import(&self, region: u32, secret: u128) -> Result<Vec<OwnedFd>> {
        let (caller, reply) = mpsc::sync_channel(1);
        let request = {
            let mut requests = self.session.requests.lock();
            requests.ended.clone().map_or(Ok(()), Err)?;
            requests.last += 1;
            let request = requests.last;
            requests.waiting.insert(request, caller);
            request
        };
        self.session.link.send(&Message::Import { request, region, secret: Token(secret.to_le_bytes()) });
        let timeout = self.shared.connect_timeout;
        let mut clock = Stopwatch::new(timeout);
        std::iter::from_fn(|| clock.next_wait()).find_map(|step| reply.recv_timeout(step).ok()).unwrap_or_else(|| {
            self.session.requests.lock().waiting.remove(&request);
            reply.try_recv().unwrap_or_else(|_| {
                let why = format!("the peer did not answer an import within PEAL_CONNECT_TIMEOUT ({timeout:?})");
                Err(Error::new(Status::TimedOut, why))
            })
        })
    }

    /// Gives up one hold on a region, without waiting.
    pub fn release(&self, region: u32) {
        self.session.link.send(&Message::Release { region });
    }

    /// Answers [`Handler::revoked`](super::Handler::revoked), without waiting.
    pub fn acknowledge_revoke(&self, region: u32) {
        self.session.link.send(&Message::RevokeAcknowledged { region });
    }

    /// Opens a TCP connection to the responder's [`Handler::data_stream`](super::Handler::data_stream). It is blocking,
    /// with `TCP_NODELAY` set. It has no timeout of its own: the session's end is the sign of a cut link.
    pub fn open_data_stream(&self) -> Result<TcpStream> {
        self.check()?;
        let mut routes = DialRoute::all(&self.shared, &self.address);
        routes.retain(|route| route.transport() == SocketKind::Tcp);
        routes.sort_by_key(|&route| route != self.route);
        match dial(&self.shared, &self.address, &routes, &Message::Attach { nonce: self.nonce })? {
            Answer { socket, message: Message::Attached, .. } => {
                let stream = TcpStream::from(socket);
                stream.set_nonblocking(false)?;
                Ok(stream)
            }
            _ => Err(out_of_turn()),
        }
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        if !self.shared.owner.is_ancestor() {
            let error = Error::new(Status::PeerLost, "this context ended the session");
            self.session.end(&error);
            self.session.link.fail(error);
        }
    }
}

impl fmt::Debug for Outbound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbound").field("id", &self.id()).field("route", &self.route).finish_non_exhaustive()
    }
}

/// Why a session goes by TCP, given the failures of the routes that were tried before.
fn explain_tcp(shared: &ControlState, address: &Address, failures: &[Error]) -> String {
    if shared.identity.host != address.identity.host {
        return "the ranks are on different hosts".into();
    }
    // The folder's turn comes after the abstract socket's.
    let in_folder = failures.get(1).filter(|_| shared.folder.is_some());
    let tried = in_folder.map(|why| format!(" ({why})")).unwrap_or_default();
    format!("the ranks share no network namespace; set PEAL_SOCKET_DIR on both to a folder that they share{tried}")
}

pub(super) fn out_of_turn() -> Error {
    Error::new(Status::PeerLost, "the peer sent a control message out of turn")
}

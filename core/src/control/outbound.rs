//! The initiator's end of a session.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::control_socket::{ControlSocket, SocketKind};
use super::dial::{Answer, DialRoute, dial};
use super::handler::Grant;
use super::probe::Probe;
use super::state::{ControlState, OutboundState, ReactorCommand, out_of_turn};
use crate::proto::wire::control::{Hello, Message, Welcome};
use crate::proto::wire::notification::WINDOW;
use crate::proto::wire::{Address, Token};
use crate::sys::stopwatch::Stopwatch;
use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

/// How long an import polls for its answer before it sleeps. A peer on this host answers sooner, and waking a thread
/// would take a good part of that time.
const IMPORT_SPIN: Duration = Duration::from_micros(50);

/// A session that this context opened. Dropping it ends the session, and with it every hold.
pub struct Outbound {
    shared: Arc<ControlState>,
    session: Arc<OutboundState>,
    address: Address,
    route: DialRoute,
    nonce: Token,
    name: String,
    why_no_fds: Option<String>,
}

impl Outbound {
    pub(super) fn connect(
        shared: &Arc<ControlState>,
        id: u64,
        address: &Address,
        hello: Hello,
        needs_ticks: bool,
    ) -> Result<(Self, Welcome)> {
        let path = hello.path;
        let opening = Message::Hello { from: shared.identity, name: shared.name.clone(), hello };
        let Answer { socket, route, message, failures } =
            dial(shared, address, &DialRoute::all(shared, address), &opening)?;
        let Message::Welcome { nonce, name, welcome } = message else { return Err(out_of_turn()) };
        let link = Arc::new(ControlSocket::new(socket, route.transport()));
        link.expire_when_silent(shared.peer_timeout)?;
        // A notification takes a byte more in the socket than in the mailbox.
        link.reserve(WINDOW + WINDOW / 4)?;
        let session =
            Arc::new(OutboundState { id, path, link, needs_ticks, requests: Mutex::default(), flow: Mutex::default() });
        shared.command(ReactorCommand::Adopt(session.clone()))?;
        let why_no_fds = (route.transport() == SocketKind::Tcp).then(|| explain_tcp(shared, address, &failures));
        Ok((
            Self { shared: shared.clone(), session, address: address.clone(), route, nonce, name, why_no_fds },
            welcome,
        ))
    }

    /// The number by which the handler knows this session. A context never uses one twice.
    pub fn id(&self) -> u64 {
        self.session.id
    }

    /// The responder's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sends a notification, unless the responder's mailbox is full. Gives what the first of
    /// [`Outbound::notifications`] reaches when it is there.
    pub fn notify(&self, bytes: &[u8]) -> Option<u64> {
        self.session.flow.lock().send(&self.session.link, bytes)
    }

    /// A measure of the notifications that the responder has received, and of those that were sent.
    pub fn notifications(&self) -> (u64, u64) {
        let flow = self.session.flow.lock();
        (flow.received, flow.sent)
    }

    /// Asks whether the responder still runs.
    pub fn probe(&self) -> Probe {
        Probe::send(&self.session.link)
    }

    /// Answers [`Handler::probed`](super::Handler::probed), without waiting.
    pub fn tell_deferred(&self, number: u64, channel: u32, count: u32) {
        self.session.link.send(&Message::Deferred { number, channel, count });
    }

    /// Whether the session is lost. Unlike [`Outbound::check`], it allocates nothing.
    pub fn has_ended(&self) -> bool {
        self.session.requests.lock().ended.is_some()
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
    pub fn import(&self, region: u32, secret: u128) -> Result<Grant<OwnedFd>> {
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
        let sent = Instant::now();
        while sent.elapsed() < IMPORT_SPIN {
            if let Ok(answer) = reply.try_recv() {
                return answer;
            }
            thread::yield_now();
        }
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

    /// Opens a socket to the responder's [`Handler::data_stream`](super::Handler::data_stream). It is non-blocking,
    /// with `TCP_NODELAY` set. It has no timeout of its own: the session's end is the sign of a cut link.
    ///
    /// Contexts that meet in `PEAL_SOCKET_DIR` may have no network between them, so they get a Unix socket.
    pub fn open_data_stream(&self) -> Result<OwnedFd> {
        self.check()?;
        let mut routes = DialRoute::all(&self.shared, &self.address);
        routes.retain(|route| match self.route {
            DialRoute::Folder => *route == DialRoute::Folder,
            _ => route.transport() == SocketKind::Tcp,
        });
        routes.sort_by_key(|&route| route != self.route);
        match dial(&self.shared, &self.address, &routes, &Message::Attach { nonce: self.nonce })? {
            Answer { socket, message: Message::Attached, .. } => Ok(socket),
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
    // The folder's socket is the second route, after the abstract socket.
    let in_folder = failures.get(1).filter(|_| shared.folder.is_some());
    let tried = in_folder.map(|why| format!(" ({why})")).unwrap_or_default();
    format!("the ranks share no network namespace; set PEAL_SOCKET_DIR on both to a folder that they share{tried}")
}

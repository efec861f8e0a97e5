//! What each message means to the connection that it arrives on.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::control_socket::{ControlSocket, SocketKind, evicted};
use super::handler::{Grant, Handler, MAX_DESCRIPTORS};
use super::mailbox::Mailbox;
use super::reader::Reader;
use super::state::{ControlState, InboundState, OutboundState, check_extra, out_of_turn};
use crate::proto::wire::Token;
use crate::proto::wire::control::{Hello, Message, VERSION, Welcome};
use crate::proto::wire::notification::Notice;
use crate::{Error, Identity, Result, Status};

pub(super) enum ConnectionRole {
    /// Has yet to show the token.
    Stranger,
    /// Has shown the token, and has yet to say what it wants.
    Admitted,
    /// Its hello has yet to be answered. This has its session's state and nonce.
    Accepting(Arc<InboundState>, Token),
    Inbound {
        slot: u32,
        nonce: Token,
        state: Arc<InboundState>,
    },
    Outbound(Arc<OutboundState>),
}

impl ConnectionRole {
    fn handle_notice(&self, shared: &ControlState, notice: Notice) -> Result<()> {
        match (self, notice) {
            // With no receipt, an evicted sender takes its notification for lost.
            (Self::Inbound { state, .. }, Notice::Notify(_)) if state.is_evicted.load(Ordering::Relaxed) => Ok(()),
            (Self::Inbound { state, .. }, Notice::Notify(bytes)) => {
                shared.mailboxes.deliver(&state.mailbox, &state.link, bytes)
            }
            (Self::Outbound(session), Notice::Receipt { received, taken }) => {
                session.flow.lock().note_receipt(received, taken)
            }
            _ => Err(out_of_turn()),
        }
    }
}

/// What came of one step.
pub(super) enum Step {
    /// Nothing more can be done until the socket is ready.
    Blocked,
    Progressed,
    /// The connection showed the token.
    Admitted,
    /// The connection sent a hello that is for the acceptor.
    Accept(Identity, Hello),
    /// The connection became an inbound session.
    Opened,
    /// The connection asks to be a data stream of the session with this nonce.
    Attach(Token),
}

pub(super) struct ControlConnection {
    pub link: Arc<ControlSocket>,
    pub role: ConnectionRole,
    reader: Reader,
}

impl ControlConnection {
    pub fn accepted(link: ControlSocket) -> Self {
        Self { link: Arc::new(link), role: ConnectionRole::Stranger, reader: Reader::default() }
    }

    pub fn outbound(session: Arc<OutboundState>) -> Self {
        let link = session.link.clone();
        Self { link, role: ConnectionRole::Outbound(session), reader: Reader::taking_descriptors() }
    }

    /// Whether it is a session that needs heartbeats, because its TCP link or its NIC's link can be cut.
    pub fn needs_ticks(&self) -> bool {
        match &self.role {
            ConnectionRole::Outbound(session) if session.needs_ticks => true,
            ConnectionRole::Inbound { .. } | ConnectionRole::Outbound(_) => self.link.transport == SocketKind::Tcp,
            ConnectionRole::Stranger | ConnectionRole::Admitted | ConnectionRole::Accepting(..) => false,
        }
    }

    /// Closes a TCP link that has been silent for too long, and has the handler check the NIC's link.
    pub fn tick(&self, handler: &dyn Handler) {
        if self.link.transport == SocketKind::Tcp {
            self.link.tick();
        }
        if let ConnectionRole::Outbound(session) = &self.role {
            handler.tick(session.id);
        }
    }

    /// Handles at most one message. An error ends the connection.
    pub fn step(&mut self, shared: &ControlState, handler: &dyn Handler) -> Result<Step> {
        match self.role {
            ConnectionRole::Stranger => return self.admit(shared),
            // Backpressure cannot deadlock: an initiator always reads, so only the responder ever stops.
            ConnectionRole::Inbound { .. } if self.link.is_congested() => return Ok(Step::Blocked),
            _ => {}
        }
        let Some(body) = self.reader.body(self.link.socket.as_fd())? else { return Ok(Step::Blocked) };
        if let Some(notice) = Notice::decode(body) {
            return self.role.handle_notice(shared, notice).map(|()| Step::Progressed);
        }
        match (&self.role, Message::decode(body)?) {
            (ConnectionRole::Admitted, Message::Hello { from, name, hello }) => {
                return self.open(shared, handler, (from, &name), hello).map_err(|error| self.refuse(error));
            }
            (ConnectionRole::Admitted, Message::Attach { nonce }) => {
                return Ok(Step::Attach(nonce));
            }
            (ConnectionRole::Admitted | ConnectionRole::Accepting(..), _) => return Err(out_of_turn()),
            (role, Message::Probe { number }) => {
                self.link.send(&Message::Alive { number });
                if let ConnectionRole::Outbound(session) = role {
                    handler.probed(session.id, number);
                }
            }
            (_, Message::Alive { number }) => self.link.probe.lock().note_alive(number),
            (&ConnectionRole::Inbound { slot, .. }, message) => self.respond(handler, slot, message)?,
            (ConnectionRole::Outbound(session), message) => handle_reply(session, &mut self.reader, handler, message)?,
            _ => return Err(out_of_turn()),
        }
        Ok(Step::Progressed)
    }

    /// Tells a holder of the token why its opening message failed.
    pub fn refuse(&self, error: Error) -> Error {
        self.link.send(&Message::Refused { request: 0, error: error.clone() });
        error
    }

    fn admit(&mut self, shared: &ControlState) -> Result<Step> {
        let Some(preamble) = self.reader.preamble(self.link.socket.as_fd())? else { return Ok(Step::Blocked) };
        if preamble.token != shared.token {
            return Err(Error::new(Status::BadAddress, "its token is wrong"));
        }
        if preamble.version != VERSION {
            let why = format!("the listener speaks control version {VERSION}, not {}", preamble.version);
            return Err(self.refuse(Error::new(Status::VersionMismatch, why)));
        }
        self.role = ConnectionRole::Admitted;
        Ok(Step::Admitted)
    }

    fn open(
        &mut self,
        shared: &ControlState,
        handler: &dyn Handler,
        (from, name): (Identity, &str),
        hello: Hello,
    ) -> Result<Step> {
        self.link.expire_when_silent(shared.peer_timeout)?;
        if handler.is_by_nic(hello.path) {
            self.link.outlast_nic(shared.peer_timeout)?;
        }
        shared.check_not_evicted(from)?;
        shared.mailboxes.check_room().and_then(|()| self.reader.reserve())?;
        let mailbox = Mailbox::new(from, name, &self.link)?;
        let state = Arc::new(InboundState { link: self.link.clone(), mailbox, is_evicted: false.into() });
        self.role = ConnectionRole::Accepting(state, Token::random()?);
        if handler.is_slow_to_accept(&hello) {
            return Ok(Step::Accept(from, hello));
        }
        self.welcome(shared, handler.accept(from, hello)?).map(|()| Step::Opened)
    }

    /// Makes a connection whose hello has been accepted a session.
    pub fn welcome(&mut self, shared: &ControlState, welcome: Welcome) -> Result<()> {
        let ConnectionRole::Accepting(state, nonce) = &self.role else { return Err(out_of_turn()) };
        let (slot, nonce, state) = (welcome.slot, *nonce, state.clone());
        // From here on, closing the connection calls `inbound_closed`.
        self.role = ConnectionRole::Inbound { slot, nonce, state: state.clone() };
        check_extra(&welcome.extra)?;
        // The welcome is queued before the slot is published, so that no revoke overtakes it. It is sent afterwards, so
        // that no revoke is missed.
        self.link.queue_with(&[], &Message::Welcome { nonce, name: shared.name.clone(), welcome });
        let mut inbound = shared.inbound.lock();
        shared.check_not_evicted(state.mailbox.identity)?;
        inbound.insert(slot, state);
        Ok(())
    }

    fn respond(&self, handler: &dyn Handler, slot: u32, message: Message) -> Result<()> {
        match message {
            Message::Import { request, region, secret } => match self.grant(handler, slot, region, secret) {
                Ok(Grant { rkeys, fds }) => {
                    let descriptors = fds.len() as u32;
                    self.link.queue_with(&fds, &Message::Imported { request, region, descriptors, rkeys });
                }
                Err(error) => self.link.send(&Message::Refused { request, error }),
            },
            Message::Release { region } => handler.release(slot, region),
            Message::RevokeAcknowledged { region } => handler.revoke_acknowledged(slot, region),
            Message::Deferred { number, channel, count } => {
                self.link.probe.lock().note_deferred(number, channel, count)
            }
            Message::Heartbeat => {}
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    fn grant(&self, handler: &dyn Handler, slot: u32, region: u32, secret: Token) -> Result<Grant<Arc<OwnedFd>>> {
        let mut grant = handler.import(slot, region, u128::from_le_bytes(secret.0))?;
        if self.link.transport == SocketKind::Tcp {
            grant.fds.clear();
        }
        if grant.fds.len() > MAX_DESCRIPTORS {
            handler.release(slot, region);
            let why = format!("the region has {} file descriptors; {MAX_DESCRIPTORS} can be sent", grant.fds.len());
            return Err(Error::new(Status::LimitReached, why));
        }
        Ok(grant)
    }
}

/// Handles what a responder sent.
fn handle_reply(session: &OutboundState, reader: &mut Reader, handler: &dyn Handler, message: Message) -> Result<()> {
    match message {
        Message::Imported { request, region, descriptors, rkeys } => {
            let received = reader.take_descriptors();
            let reply = if received.len() == descriptors as usize {
                Ok(Grant { rkeys, fds: received })
            } else {
                let why = format!(
                    "only {} of {descriptors} file descriptors came; {}",
                    received.len(),
                    crate::sys::limits::descriptors()
                );
                drop(received);
                Err(Error::new(Status::LimitReached, why))
            };
            let is_whole = reply.is_ok();
            if !(session.answer(request, reply) && is_whole) {
                session.link.send(&Message::Release { region });
            }
        }
        Message::Refused { request, error } => drop(session.answer(request, Err(error))),
        Message::Revoke { region } => handler.revoked(session.id, region),
        // The socket stays open, so that the responder learns when this context has released its mappings.
        Message::Evicted if session.end(&evicted()) => handler.outbound_lost(session.id, evicted()),
        Message::Evicted | Message::Descriptors | Message::Heartbeat => {}
        _ => return Err(out_of_turn()),
    }
    Ok(())
}

//! The control thread: one poller over every listener and connection.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::acceptor::Acceptor;
use super::connection::{ConnectionRole, ControlConnection, Step};
use super::control_socket::heartbeat_period;
use super::handler::Handler;
use super::listener::Listener;
use super::state::{ControlState, ReactorCommand, out_of_descriptors};
use crate::proto::wire::Token;
use crate::proto::wire::control::{Hello, Message, Welcome};
use crate::sys::stopwatch::Stopwatch;
use crate::sys::thread::StopFlag;
use crate::{Config, Error, Identity, Result, Status};

pub(super) const WAKER: mio::Token = mio::Token(0);
/// The messages or accepts that one socket gets before the others have their turn.
const TURN: usize = 32;
/// How soon to retry after running out of descriptors. No event says when one is free again.
const RETRY: Duration = Duration::from_millis(20);

/// Listeners and connections are numbered from one counter, and no number is used twice.
pub(super) struct Reactor {
    poll: Poll,
    shared: Arc<ControlState>,
    handler: Arc<dyn Handler>,
    /// Started by the first slow accept.
    acceptor: Option<Acceptor>,
    /// The connections whose hellos are with it.
    accepting: BTreeSet<usize>,
    stop: StopFlag,
    last_id: usize,
    listeners: HashMap<usize, Listener>,
    connections: HashMap<usize, ControlConnection>,
    /// The deadlines of connections that are not yet sessions, oldest first, as `clock` counts.
    pending: BTreeMap<usize, Duration>,
    clock: Stopwatch,
    pending_limit: usize,
    /// The most inbound sessions that the handler accepts.
    session_limit: usize,
    /// Sockets with work left. The poller reports only changes.
    ready: BTreeSet<usize>,
    /// A reserved descriptor. It is closed when no other is left, so that a peer can be accepted and told so.
    spare: Option<OwnedFd>,
    starved: BTreeSet<usize>,
    retry_at: Option<Instant>,
    heartbeat_at: Option<Instant>,
}

impl Reactor {
    pub fn new(poll: Poll, shared: Arc<ControlState>, handler: Arc<dyn Handler>, config: &Config) -> Result<Self> {
        Ok(Self {
            poll,
            shared,
            handler,
            acceptor: None,
            accepting: BTreeSet::new(),
            stop: StopFlag::default(),
            last_id: WAKER.0,
            listeners: HashMap::new(),
            connections: HashMap::new(),
            pending: BTreeMap::new(),
            clock: Stopwatch::new(config.connect_timeout),
            pending_limit: config.pending_connections as usize,
            session_limit: config.peers as usize,
            ready: BTreeSet::new(),
            spare: Some(new_spare()?),
            starved: BTreeSet::new(),
            retry_at: None,
            heartbeat_at: None,
        })
    }

    pub fn run(mut self, commands: &mpsc::Receiver<ReactorCommand>, stop: StopFlag) {
        self.stop = stop;
        let mut events = Events::with_capacity(256);
        while !self.is_stopping() {
            match self.poll.poll(&mut events, self.time_to_sleep()) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    log::error!("the control thread cannot poll, and ends: {error}");
                    break;
                }
                _ => events.iter().for_each(|event| _ = self.ready.insert(event.token().0)),
            }
            commands.try_iter().for_each(|command| self.obey(command));
            // Serve each ready socket once, in place: taking the set would allocate at every heartbeat.
            let mut next = 0;
            while let Some(&id) = self.ready.range(next..).next() {
                self.ready.remove(&id);
                next = id + 1;
                if self.listeners.contains_key(&id) { self.accept(id) } else { self.serve(id) }
            }
            self.run_timers();
        }
        self.acceptor = None;
        commands.try_iter().for_each(|command| self.obey(command));
        for id in Vec::from_iter(self.connections.keys().copied()) {
            self.close(id, Error::new(Status::PeerLost, "this context has shut down"));
        }
    }

    fn is_stopping(&self) -> bool {
        self.stop.is_set()
    }

    fn time_to_sleep(&self) -> Option<Duration> {
        let now = Instant::now();
        let work = (!self.ready.is_empty()).then_some(now);
        let look = (!self.pending.is_empty()).then(|| now + self.clock.step());
        let times = [work, look, self.retry_at, self.heartbeat_at];
        times.into_iter().flatten().min().map(|time| time.saturating_duration_since(now))
    }

    fn obey(&mut self, command: ReactorCommand) {
        match command {
            ReactorCommand::Adopt(session) => {
                if self.handler.is_by_nic(session.path) {
                    // If this fails, the socket is broken, which the next read reports.
                    _ = session.link.outlast_nic(self.shared.peer_timeout);
                }
                let id = self.add_connection(ControlConnection::outbound(session));
                self.watch_peer(id);
            }
            ReactorCommand::Listen(listener) => {
                self.add_listener(listener).unwrap_or_else(|error| log::error!("cannot serve a listener: {error}"));
            }
            ReactorCommand::Accepted(id, outcome) => self.finish_accept(id, outcome),
        }
    }

    fn accept_slowly(&mut self, id: usize, from: Identity, hello: Hello) -> Result<()> {
        let acceptor =
            self.acceptor.take().map_or_else(|| Acceptor::start(self.shared.clone(), self.handler.clone()), Ok)?;
        self.acceptor.insert(acceptor).accept(id, from, hello)?;
        self.pending.remove(&id);
        self.accepting.insert(id);
        Ok(())
    }

    fn finish_accept(&mut self, id: usize, outcome: Result<Welcome>) {
        self.accepting.remove(&id);
        // Those in the queue start their timeouts again, so that none covers more than one accept.
        let waiting = self.accepting.iter().filter_map(|id| self.connections.get(id));
        waiting.for_each(|connection| connection.link.send(&Message::Heartbeat));
        let Some(connection) = self.connections.get_mut(&id) else {
            if let Some(welcome) = outcome.ok().filter(|_| !self.is_stopping()) {
                _ = guarded(|| self.handler.inbound_closed(welcome.slot));
            }
            return;
        };
        match outcome
            .and_then(|welcome| connection.welcome(&self.shared, welcome))
            .map_err(|error| connection.refuse(error))
        {
            Ok(()) => {
                self.watch_peer(id);
                // This sends the welcome.
                self.ready.insert(id);
            }
            Err(error) => self.close(id, error),
        }
    }

    fn register(&self, fd: &OwnedFd, token: usize, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&fd.as_raw_fd()), mio::Token(token), interest)
    }

    pub fn add_listener(&mut self, listener: Listener) -> Result<()> {
        self.last_id += 1;
        self.register(&listener.socket, self.last_id, Interest::READABLE)?;
        self.listeners.insert(self.last_id, listener);
        Ok(())
    }

    fn add_connection(&mut self, connection: ControlConnection) -> usize {
        self.last_id += 1;
        let id = self.last_id;
        let registered = self.register(&connection.link.socket, id, Interest::READABLE | Interest::WRITABLE);
        self.connections.insert(id, connection);
        registered.unwrap_or_else(|error| self.close(id, error.into()));
        id
    }

    /// Starts the heartbeat timer, if the new session needs it.
    fn watch_peer(&mut self, id: usize) {
        if self.connections.get(&id).is_some_and(ControlConnection::needs_ticks) {
            self.heartbeat_at.get_or_insert_with(|| Instant::now() + heartbeat_period(self.shared.peer_timeout));
        }
    }

    fn accept(&mut self, listener: usize) {
        for _ in 0..TURN {
            self.spare = self.spare.take().or_else(|| new_spare().ok());
            match self.listeners[&listener].accept() {
                Ok(link) => {
                    let id = self.add_connection(ControlConnection::accepted(link));
                    self.pending.insert(id, self.clock.elapsed() + self.shared.connect_timeout);
                    self.serve(id);
                    if self.pending.len() > self.pending_limit {
                        self.evict_oldest("PEAL_PENDING_CONNECTIONS newer ones came before it introduced itself");
                    }
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::MFILE | Errno::NFILE) if self.spare.is_some() => match self.turn_away(listener) {
                    Ok(()) => {}
                    Err(Errno::AGAIN) => return,
                    Err(_) => return self.retry_later(listener),
                },
                Err(_) => return self.retry_later(listener),
            }
        }
        self.ready.insert(listener);
    }

    /// Tells the next connection that no descriptor is left for it. It would otherwise wait out its timeout.
    fn turn_away(&mut self, listener: usize) -> Result<(), Errno> {
        self.spare = None;
        let refusal = Message::Refused { request: 0, error: out_of_descriptors("its") };
        let outcome = self.listeners[&listener].accept().map(|link| link.send(&refusal));
        self.spare = new_spare().ok();
        outcome
    }

    /// Closes the oldest pending connection, and tells it to retry in case it is a real peer that was only slow.
    fn evict_oldest(&mut self, why: &str) {
        let Some((id, _)) = self.pending.pop_first() else { return };
        if let Some(connection) = self.connections.get(&id) {
            connection.link.send(&Message::Crowded);
        }
        self.close(id, Error::new(Status::LimitReached, why));
    }

    fn retry_later(&mut self, id: usize) {
        self.starved.insert(id);
        self.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
    }

    fn serve(&mut self, id: usize) {
        for _ in 0..TURN {
            if self.is_stopping() {
                return;
            }
            let Some(connection) = self.connections.get_mut(&id) else { return };
            let starved = connection.link.flush();
            match guarded(|| connection.step(&self.shared, &*self.handler)).flatten() {
                Ok(Step::Blocked) if starved => return self.retry_later(id),
                Ok(Step::Blocked) => return,
                Ok(Step::Progressed) => {}
                Ok(Step::Admitted) => self.make_room(),
                Ok(Step::Opened) => {
                    self.pending.remove(&id);
                    self.watch_peer(id);
                }
                Ok(Step::Accept(from, hello)) => {
                    if let Err(error) = self.accept_slowly(id, from, hello) {
                        return self.close(id, error);
                    }
                }
                Ok(Step::Attach(nonce)) => return self.attach(id, nonce),
                Err(error) => return self.close(id, error),
            }
        }
        self.ready.insert(id);
    }

    /// Closes the sessions whose peers have hung up, if all slots are taken. A peer that reconnects at once must find
    /// its old slot free, even before the poller has reported the hang-up.
    fn make_room(&mut self) {
        if self.shared.inbound.lock().len() + self.accepting.len() < self.session_limit {
            return;
        }
        let has_left = |connection: &ControlConnection| {
            matches!(connection.role, ConnectionRole::Inbound { .. }) && connection.link.is_hung_up()
        };
        let left: Vec<_> =
            self.connections.iter().filter(|(_, connection)| has_left(connection)).map(|(&id, _)| id).collect();
        for id in left {
            // Serve its last messages up to the end of the stream. No more can follow them, so the loop ends.
            self.ready.insert(id);
            while self.ready.remove(&id) {
                self.serve(id);
            }
        }
    }

    fn attach(&mut self, id: usize, wanted: Token) {
        let slot = self.connections.values().find_map(|connection| match connection.role {
            ConnectionRole::Inbound { slot, nonce, .. } if nonce == wanted => Some(slot),
            _ => None,
        });
        let Some(connection) = self.remove(id) else { return };
        let Some(slot) = slot else {
            connection.link.fail(connection.refuse(Error::new(Status::PeerLost, "the session has ended")));
            return;
        };
        // A new socket has room for these few bytes, so nothing stays queued.
        connection.link.send(&Message::Attached);
        if let Some(link) = Arc::into_inner(connection.link) {
            let _ = guarded(|| self.handler.data_stream(slot, link.socket));
        }
    }

    fn remove(&mut self, id: usize) -> Option<ControlConnection> {
        self.pending.remove(&id);
        let connection = self.connections.remove(&id)?;
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.link.socket.as_raw_fd()));
        Some(connection)
    }

    fn close(&mut self, id: usize, error: Error) {
        let Some(connection) = self.remove(id) else { return };
        let error = connection.link.fail(error);
        log::debug!("closed control connection {id}: {error}");
        let _ = guarded(|| match connection.role {
            ConnectionRole::Inbound { slot, .. } => {
                self.shared.inbound.lock().remove(&slot);
                if !self.is_stopping() {
                    self.handler.inbound_closed(slot);
                }
            }
            ConnectionRole::Outbound(session) if session.end(&error) && !self.is_stopping() => {
                self.handler.outbound_lost(session.id, error);
            }
            _ => {}
        });
    }

    fn run_timers(&mut self) {
        let (now, elapsed) = (Instant::now(), self.clock.elapsed());
        while self.pending.values().next().is_some_and(|&deadline| deadline <= elapsed) {
            self.evict_oldest("it did not introduce itself within PEAL_CONNECT_TIMEOUT");
        }
        if self.retry_at.take_if(|time| *time <= now).is_some() {
            self.ready.append(&mut self.starved);
        }
        if self.heartbeat_at.take_if(|time| *time <= now).is_some() {
            for connection in self.connections.values().filter(|connection| connection.needs_ticks()) {
                let _ = guarded(|| connection.tick(&*self.handler));
                self.heartbeat_at = Some(now + heartbeat_period(self.shared.peer_timeout));
            }
        }
    }
}

fn new_spare() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

/// Contains a handler's panic, so that it closes one connection and does not kill the control thread.
pub(super) fn guarded<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| Error::new(Status::Internal, "a control handler panicked"))
}

//! The control connection: wire-up, imports with their file descriptors, revocation, notifications, and noticing a peer's end.
//!
//! A session is one-way. [`Control::connect`] makes this context its initiator; the other context's control thread
//! accepts it, given the token, and is its responder. Two contexts that send to each other have two sessions.

mod acceptor;
mod connection;
mod control_socket;
mod dial;
mod folder;
mod handler;
mod identity;
mod interfaces;
mod listener;
mod mailbox;
mod outbound;
mod probe;
mod reactor;
mod reader;
mod socket;
mod state;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

pub(crate) use control_socket::{evicted, heartbeat_period, is_silence};
pub use handler::{Grant, Handler};
pub use mailbox::Notification;
pub use outbound::Outbound;
pub use probe::Probe;

use self::folder::Folder;
use self::listener::{Listener, new_socket_name};
use self::mailbox::Mailboxes;
use self::reactor::Reactor;
use self::state::{ControlState, InboundState, ReactorCommand, check_extra};
use crate::proto::config::Listen;
use crate::proto::text::Escaped;
use crate::proto::wire::control::Message;
pub use crate::proto::wire::control::{Hello, Welcome};
use crate::proto::wire::{Address, Token};
use crate::sys::fork::Owner;
use crate::sys::sync::Mutex;
use crate::sys::thread::Worker;
use crate::{Config, Error, Identity, Mode, Result, Status};

struct Listening {
    address: Address,
    /// False once the `listen` setting or an earlier call has decided where to listen.
    may_widen: bool,
}

/// A context's listeners, and the thread that serves them and all its sessions.
pub struct Control {
    shared: Arc<ControlState>,
    listening: Mutex<Listening>,
    no_tcp: Option<Error>,
    next_outbound: AtomicU64,
    _thread: Worker,
}

impl Control {
    /// Opens the listeners and starts the thread.
    pub fn start(identity: Identity, config: &Config, tcp: TcpSetting, handler: Arc<dyn Handler>) -> Result<Self> {
        config.validate()?;
        let socket_name = new_socket_name()?;
        let unix =
            Listener::unix(&socket_name).map_err(|error| Error::from(error).during("opening the control socket"))?;
        let in_folder = config.socket_dir.as_deref().map(|path| {
            let folder = Folder::open(path, identity.host).map(Arc::new);
            folder.and_then(|folder| Ok((Listener::in_folder(&folder, &socket_name)?, folder))).map_err(|error| {
                let why = format_args!("no socket can be made in PEAL_SOCKET_DIR, \"{}\": {error}", Escaped::new(path));
                Error::new(Status::BadSetting, why)
            })
        });
        let (in_folder, folder) = in_folder.transpose()?.unzip();
        let listen = config.listen.as_deref().and_then(Listen::parse);
        let TcpSetting { mode, variable: tcp_variable } = tcp;
        let tcp = match mode {
            Mode::No => Err(Error::new(Status::Unsupported, format_args!("{tcp_variable} is no"))),
            Mode::Try if listen.is_none() => Listener::tcp(Listen::LOOPBACK),
            _ => Ok(Listener::tcp(listen.unwrap_or(Listen::LOOPBACK))?),
        };
        let no_tcp = tcp.as_ref().err().cloned();
        let (mut listeners, endpoints) = tcp.unwrap_or_default();
        listeners.extend([unix].into_iter().chain(in_folder));

        let token = Token::random()?;
        let mut address =
            Address::new(identity, token, Default::default(), socket_name.as_bytes(), &[]).ok_or(Status::Internal)?;
        address.add_endpoints(endpoints);

        let poll = mio::Poll::new()?;
        let waker = Arc::new(mio::Waker::new(poll.registry(), reactor::WAKER)?);
        let (commands, inbox) = mpsc::channel();
        let shared = Arc::new(ControlState {
            identity,
            name: config.name.clone().unwrap_or_else(|| identity::default_name(identity)),
            token,
            connect_timeout: config.connect_timeout,
            peer_timeout: config.peer_timeout,
            folder,
            inbound: Mutex::new(HashMap::new()),
            evicted: Mutex::default(),
            mailboxes: Mailboxes::new(config.peers as usize)?,
            commands,
            waker: waker.clone(),
            tcp_variable,
            owner: Owner::this_process()?,
        });
        let mut reactor = Reactor::new(poll, shared.clone(), handler, config)?;
        listeners.into_iter().try_for_each(|listener| reactor.add_listener(listener))?;
        let thread = Worker::spawn("peal-control", move || _ = waker.wake(), move |stop| reactor.run(&inbox, stop))?;
        let listening = Mutex::new(Listening { address, may_widen: listen.is_none() });
        Ok(Self { shared, listening, no_tcp, next_outbound: AtomicU64::new(1), _thread: thread })
    }

    /// What peers connect to. It offers no path: the caller adds those.
    pub fn address(&self) -> Address {
        self.listening.lock().address.clone()
    }

    /// Why there is no TCP listener, if there is none.
    pub fn why_no_tcp(&self) -> Option<&Error> {
        self.no_tcp.as_ref()
    }

    /// Listens on every interface too, unless the `listen` setting says where to listen. Addresses taken earlier stay
    /// good on this host.
    pub fn listen_on_all_interfaces(&self) -> Result<()> {
        if let Some(error) = &self.no_tcp {
            return Err(error.clone().during("listening for other hosts"));
        }
        let mut listening = self.listening.lock();
        if listening.may_widen {
            let (listeners, endpoints) = Listener::tcp(Listen::ALL)?;
            listeners.into_iter().try_for_each(|listener| self.shared.command(ReactorCommand::Listen(listener)))?;
            listening.address.add_endpoints(endpoints.into_iter().filter(|endpoint| !endpoint.ip().is_loopback()));
            listening.may_widen = false;
        }
        Ok(())
    }

    /// Opens a session with the context at `address`, within `connect_timeout`. With `needs_ticks` the handler gets
    /// a [`Handler::tick`] for it at each heartbeat, even if its socket needs none.
    pub fn connect(&self, address: &Address, hello: Hello, needs_ticks: bool) -> Result<(Outbound, Welcome)> {
        check_extra(&hello.extra)?;
        Outbound::connect(&self.shared, self.next_outbound.fetch_add(1, Ordering::Relaxed), address, hello, needs_ticks)
    }

    /// Tells the session in `slot` that a region is revoked, without waiting. If the session has ended,
    /// [`Handler::inbound_closed`] is the answer.
    pub fn revoke(&self, slot: u32, region: u32) {
        let session = self.shared.inbound.lock().get(&slot).cloned();
        if let Some(session) = session {
            session.link.send(&Message::Revoke { region });
        }
    }

    /// The context's name.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// The inbound sessions, by slot.
    pub fn initiators(&self) -> Vec<AcceptedPeer> {
        let inbound = self.shared.inbound.lock();
        let mut all = Vec::from_iter(inbound.iter().map(|(&slot, state)| AcceptedPeer { slot, state: state.clone() }));
        all.sort_by_key(|initiator| initiator.slot);
        all
    }

    /// Tells a context's sessions that they are served no more, ignores their later notifications, and refuses new ones.
    /// Says whether it has any, or was evicted before.
    pub fn evict(&self, id: u64) -> bool {
        let (inbound, mut evicted) = (self.shared.inbound.lock(), self.shared.evicted.lock());
        for state in inbound.values().filter(|state| state.mailbox.identity.id() == id) {
            evicted.insert(id);
            state.is_evicted.store(true, Ordering::Relaxed);
            state.link.send(&Message::Evicted);
        }
        evicted.contains(&id)
    }

    /// Moves the next notification into `buffer`, if there is one.
    pub fn take_notification(&self, buffer: &mut [u8]) -> Result<Option<Notification>> {
        self.shared.mailboxes.take(buffer)
    }
}

/// The peer of an inbound session.
pub struct AcceptedPeer {
    /// The session's slot, which another may have once this one has ended.
    pub slot: u32,
    state: Arc<InboundState>,
}

impl AcceptedPeer {
    /// Who it is.
    pub fn identity(&self) -> Identity {
        self.state.mailbox.identity
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.state.mailbox.name
    }

    /// Whether [`Control::evict`] was called for it.
    pub fn is_evicted(&self) -> bool {
        self.state.is_evicted.load(Ordering::Relaxed)
    }

    /// Asks whether it still runs, and what it holds back.
    pub fn probe(&self) -> Probe {
        Probe::send(&self.state.link)
    }
}

/// Whether a context listens on TCP, and the variable that says so.
#[derive(Clone)]
pub struct TcpSetting {
    pub mode: Mode,
    pub variable: String,
}

/// Fails, with the cause, if a context with these settings could not listen on TCP.
pub fn try_listening(config: &Config) -> Result<()> {
    Listener::tcp(config.listen.as_deref().and_then(Listen::parse).unwrap_or(Listen::LOOPBACK)).map(drop)
}

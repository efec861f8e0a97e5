//! The control connection: wire-up, imports with their file descriptors, revocation, and noticing a peer's end.
//!
//! A session is one-way. [`Control::connect`] makes this context its initiator; the other context's control thread
//! accepts it, given the token, and is its responder. Two contexts that send to each other have two sessions.

mod connection;
mod control_socket;
mod dial;
mod folder;
mod identity;
mod interfaces;
mod listener;
mod outbound;
mod reactor;
mod reader;
mod socket;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashMap;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(crate) use control_socket::{heartbeat_period, is_silence};
pub use outbound::Outbound;

use self::control_socket::ControlSocket;
use self::folder::Folder;
use self::listener::{Listener, new_socket_name};
use self::reactor::{Reactor, ReactorCommand};
use crate::proto::config::Listen;
use crate::proto::text::Escaped;
pub use crate::proto::wire::control::{Hello, Welcome};
use crate::proto::wire::control::{MAX_EXTRA, Message};
use crate::proto::wire::{Address, Token};
use crate::sys::fork::Owner;
use crate::sys::sync::Mutex;
use crate::{Config, Error, Identity, Mode, Path, Result, Status};

/// The most file descriptors that one import carries.
pub const MAX_DESCRIPTORS: usize = 1 << 16;

/// What a context does about its peers' messages.
///
/// Every call is made on the control thread, in the order of the session's messages and with no control lock held. A
/// call may use the one-way sends, but must not wait for a peer. None is made once the [`Control`] has been dropped,
/// not even for the sessions that this closes.
pub trait Handler: Send + Sync + 'static {
    /// A peer with the token asks for a session. The slot names it until [`Handler::inbound_closed`].
    fn accept(&self, from: Identity, hello: Hello) -> Result<Welcome>;
    /// The peer asks for a hold on a region. The descriptors go to it if the session can carry them.
    fn import(&self, slot: u32, region: u32, secret: u128) -> Result<Vec<Arc<OwnedFd>>>;
    /// The peer gives up one hold. The region is its word, and may be one that it does not hold.
    fn release(&self, slot: u32, region: u32);
    /// The peer has seen a [`Control::revoke`].
    fn revoke_acknowledged(&self, slot: u32, region: u32);
    /// The peer opened a data stream. It is blocking, with `TCP_NODELAY` set.
    fn data_stream(&self, slot: u32, stream: TcpStream);
    /// The session has ended, and its holds with it. Comes once for each accepted session, and last.
    fn inbound_closed(&self, slot: u32);
    /// The responder revoked a region. This can come while [`Outbound::import`] of that region has yet to return.
    fn revoked(&self, outbound: u64, region: u32);
    /// A heartbeat of an outbound session, for checking the link that its data takes.
    fn tick(&self, _outbound: u64) {}
    /// A session that was not dropped has ended. This can come before [`Control::connect`] has returned it: look at
    /// [`Outbound::check`] once it is recorded.
    fn outbound_lost(&self, outbound: u64, error: Error);
}

/// What callers and the control thread both use.
struct ControlState {
    identity: Identity,
    token: Token,
    connect_timeout: Duration,
    peer_timeout: Duration,
    folder: Option<Arc<Folder>>,
    inbound: Mutex<HashMap<u32, Arc<ControlSocket>>>,
    commands: mpsc::Sender<ReactorCommand>,
    waker: mio::Waker,
    stopping: AtomicBool,
    /// A forked child has neither the sockets nor the thread, and may have copied a lock that was held.
    owner: Owner,
}

impl ControlState {
    fn command(&self, command: ReactorCommand) -> Result<()> {
        self.commands.send(command).map_err(|_| Error::new(Status::Internal, "the control thread has ended"))?;
        Ok(self.waker.wake()?)
    }
}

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
    thread: Option<JoinHandle<()>>,
}

impl Control {
    /// Opens the listeners and starts the thread.
    pub fn start(identity: Identity, config: &Config, handler: Arc<dyn Handler>) -> Result<Self> {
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
        let tcp = match config.tcp {
            Mode::No => Err(Error::new(Status::Unsupported, "PEAL_TCP is no")),
            Mode::Try if listen.is_none() => Listener::tcp(Listen::LOOPBACK),
            _ => Ok(Listener::tcp(listen.unwrap_or(Listen::LOOPBACK))?),
        };
        let no_tcp = tcp.as_ref().err().cloned();
        let (mut listeners, endpoints) = tcp.unwrap_or_default();
        listeners.extend([unix].into_iter().chain(in_folder));

        let offers = [
            (Path::Mapped, config.mapped != Mode::No),
            (Path::Loopback, config.loopback != Mode::No),
            (Path::Tcp, no_tcp.is_none()),
        ];
        let paths = offers.into_iter().filter_map(|(path, offered)| offered.then_some(path)).collect();
        let token = Token::random()?;
        let mut address = Address::new(identity, token, paths, socket_name.as_bytes(), &[]).ok_or(Status::Internal)?;
        address.add_endpoints(endpoints);

        let poll = mio::Poll::new()?;
        let (commands, inbox) = mpsc::channel();
        let shared = Arc::new(ControlState {
            identity,
            token,
            connect_timeout: config.connect_timeout,
            peer_timeout: config.peer_timeout,
            folder,
            inbound: Mutex::new(HashMap::new()),
            commands,
            waker: mio::Waker::new(poll.registry(), reactor::WAKER)?,
            stopping: AtomicBool::new(false),
            owner: Owner::this_process()?,
        });
        let mut reactor = Reactor::new(poll, shared.clone(), handler, config)?;
        listeners.into_iter().try_for_each(|listener| reactor.add_listener(listener))?;
        let thread = crate::sys::thread::spawn("peal-control", move || reactor.run(&inbox))?;
        let listening = Mutex::new(Listening { address, may_widen: listen.is_none() });
        Ok(Self { shared, listening, no_tcp, next_outbound: AtomicU64::new(1), thread: Some(thread) })
    }

    /// What peers connect to. It offers `mapped`, `loopback` and `tcp` as far as the settings allow.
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

    /// Opens a session with the context at `address`, within `connect_timeout`.
    pub fn connect(&self, address: &Address, hello: Hello) -> Result<(Outbound, Welcome)> {
        check_extra(&hello.extra)?;
        Outbound::connect(&self.shared, self.next_outbound.fetch_add(1, Ordering::Relaxed), address, hello)
    }

    /// Tells the session in `slot` that a region is revoked, without waiting. If the session has ended,
    /// [`Handler::inbound_closed`] is the answer.
    pub fn revoke(&self, slot: u32, region: u32) {
        if let Some(link) = self.inbound(slot) {
            link.send(&Message::Revoke { region });
        }
    }

    /// Ends the session in `slot`; [`Handler::inbound_closed`] follows.
    pub fn close_inbound(&self, slot: u32) {
        if let Some(link) = self.inbound(slot) {
            link.fail(Error::new(Status::PeerLost, "this context ended the session"));
        }
    }

    fn inbound(&self, slot: u32) -> Option<Arc<ControlSocket>> {
        self.shared.inbound.lock().get(&slot).cloned()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.shared.owner.is_ancestor() {
            return std::mem::forget(thread);
        }
        self.shared.stopping.store(true, Ordering::Relaxed);
        // A handler may drop the last owner, and a thread cannot join itself.
        if self.shared.waker.wake().is_ok() && thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

/// For "this" process or "its".
fn out_of_descriptors(whose: &str) -> Error {
    let why =
        format_args!("{whose} process has run out of file descriptors, of which a peer takes four; raise `ulimit -n`");
    Error::new(Status::LimitReached, why)
}

fn check_extra(extra: &[u8]) -> Result<()> {
    if extra.len() > MAX_EXTRA {
        let message = format!("{} bytes of path details are more than the {MAX_EXTRA} that fit", extra.len());
        return Err(Error::new(Status::LimitReached, message));
    }
    Ok(())
}

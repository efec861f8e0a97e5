//! Connecting to a listener and making the handshake, on the caller's thread.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, sockopt};

use super::control_socket::SocketKind;
use super::interfaces::own_addresses;
use super::listener::family;
use super::reader::Reader;
use super::socket::stream_socket;
use super::state::{ControlState, out_of_descriptors};
use crate::proto::wire::Address;
use crate::proto::wire::control::{Message, Preamble, VERSION};
use crate::sys::stopwatch::Stopwatch;
use crate::{Error, Result, Status};

/// How long an endpoint has to answer before the next is tried. It doubles each time that endpoint's turn comes.
const FIRST_TIMEOUT: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DialRoute {
    Unix,
    /// The Unix socket in the folder of `PEAL_SOCKET_DIR`.
    Folder,
    Tcp(SocketAddr),
}

impl DialRoute {
    /// The routes to `address`, best first.
    pub fn all(shared: &ControlState, address: &Address) -> Vec<Self> {
        let same_host = shared.identity.host == address.identity.host;
        // If the peer is on another host, its loopback and wildcard addresses would lead back to this one.
        let is_local = |endpoint: &SocketAddr| {
            let ip = endpoint.ip().to_canonical();
            ip.is_loopback() || ip.is_unspecified()
        };
        let mut tcp: Vec<_> =
            address.endpoints().iter().copied().filter(|endpoint| same_host || !is_local(endpoint)).collect();
        if tcp.len() > 1 {
            // Try last the addresses that this host has too, such as a container bridge's: they lead back here unless
            // the two contexts share their network.
            let own = own_addresses();
            tcp.sort_by_key(|endpoint| own.contains(&endpoint.ip()));
        }
        let unix = [same_host.then_some(Self::Unix), (same_host && shared.folder.is_some()).then_some(Self::Folder)];
        unix.into_iter().flatten().chain(tcp.into_iter().map(Self::Tcp)).collect()
    }

    pub fn transport(self) -> SocketKind {
        if matches!(self, Self::Tcp(_)) { SocketKind::Tcp } else { SocketKind::Unix }
    }

    fn open(
        self,
        shared: &ControlState,
        address: &Address,
        is_ready: impl FnOnce(&OwnedFd) -> Result<(), Miss>,
    ) -> Result<OwnedFd, Miss> {
        match (self, &shared.folder) {
            (Self::Tcp(endpoint), _) => {
                let socket = stream_socket(family(endpoint))?;
                sockopt::set_tcp_nodelay(&socket, true)?;
                match net::connect(&socket, &endpoint) {
                    Err(Errno::INPROGRESS) => is_ready(&socket).and_then(|()| Ok(sockopt::socket_error(&socket)??))?,
                    connected => connected?,
                }
                Ok(socket)
            }
            (Self::Folder, Some(folder)) => Ok(folder.connect(address.socket_name())?),
            _ => {
                let socket = stream_socket(AddressFamily::UNIX)?;
                net::connect(&socket, &SocketAddrUnix::new_abstract_name(address.socket_name())?)?;
                Ok(socket)
            }
        }
    }
}

impl fmt::Display for DialRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix => f.write_str("its Unix socket"),
            Self::Folder => f.write_str("its socket in PEAL_SOCKET_DIR"),
            Self::Tcp(endpoint) => endpoint.fmt(f),
        }
    }
}

/// Why one attempt to connect failed.
enum Miss {
    /// The listener is there, and has no room yet.
    Crowded,
    /// Nothing has come back.
    Silent,
    /// This route is no good.
    Failed(Error),
    /// This process lacks what any route would need.
    Exhausted(Error),
}

impl From<Errno> for Miss {
    fn from(errno: Errno) -> Self {
        let error = io::Error::from(errno);
        match errno {
            Errno::AGAIN => Self::Crowded,
            Errno::TIMEDOUT => Self::Silent,
            Errno::MFILE | Errno::NFILE => Self::Exhausted(out_of_descriptors("this")),
            Errno::NOMEM => Self::Exhausted(error.into()),
            _ => Self::Failed(Error::new(Status::Unreachable, error)),
        }
    }
}

pub(super) struct Answer {
    pub socket: OwnedFd,
    pub route: DialRoute,
    pub message: Message,
    /// Why each of the routes before it failed.
    pub failures: Vec<Error>,
}

/// Sends `opening` by the first route that leads to the context, and gives its answer unless that is a refusal.
pub(super) fn dial(
    shared: &ControlState,
    address: &Address,
    routes: &[DialRoute],
    opening: &Message,
) -> Result<Answer> {
    let timeout = shared.connect_timeout;
    let mut clock = Stopwatch::new(timeout);
    let bytes = [Preamble { version: VERSION, token: address.token }.encode(), opening.encode()].concat();
    let mut turns: VecDeque<_> = routes.iter().map(|&route| (route, FIRST_TIMEOUT)).collect();
    let (mut failures, mut pause, mut advice) = (Vec::new(), FIRST_PAUSE, "");
    while !clock.is_over()
        && let Some((route, route_timeout)) = turns.pop_front()
    {
        let until = if turns.is_empty() { timeout } else { clock.elapsed() + route_timeout };
        let socket = route.open(shared, address, |socket| wait(socket, PollFlags::OUT, &mut clock, until));
        match socket.and_then(|socket| Ok((exchange(&socket, &bytes, &mut clock)?, socket))) {
            Ok((Message::Refused { error, .. }, _)) => return Err(error.during("the peer refused")),
            Ok((message, socket)) => return Ok(Answer { socket, route, message, failures }),
            Err(Miss::Exhausted(error)) => return Err(error),
            Err(Miss::Failed(error)) => failures.push(error.during(route)),
            Err(Miss::Silent) => turns.push_back((route, route_timeout * 2)),
            Err(Miss::Crowded) => {
                advice = "; it turned this connection away for newer ones, so raise its PEAL_PENDING_CONNECTIONS";
                std::thread::sleep(pause.min(clock.step()));
                pause = LONGEST_PAUSE.min(pause * 2);
                turns.push_front((route, route_timeout));
            }
        }
    }
    let late = |(route, _)| format!("{route}: no answer within PEAL_CONNECT_TIMEOUT ({timeout:?}){advice}");
    failures.extend(turns.into_iter().map(|turn| Error::new(Status::TimedOut, late(turn))));
    Err(summary(&failures, &shared.tcp_variable))
}

fn summary(failures: &[Error], tcp_variable: &str) -> Error {
    if failures.is_empty() {
        let why = format!(
            "the peer has no TCP endpoint that can be reached from here; see its PEAL_LISTEN and {tcp_variable}"
        );
        return Error::new(Status::Unreachable, why);
    }
    let telling = failures.iter().map(Error::status).find(|&status| status != Status::Unreachable);
    let reasons: Vec<_> = failures.iter().map(Error::to_string).collect();
    Error::new(telling.unwrap_or(Status::Unreachable), reasons.join("; ")).during("cannot reach the peer")
}

fn exchange(socket: &OwnedFd, mut bytes: &[u8], clock: &mut Stopwatch) -> Result<Message, Miss> {
    while !bytes.is_empty() {
        match net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(Errno::AGAIN | Errno::INTR) => wait(socket, PollFlags::OUT, clock, Duration::MAX)?,
            // The listener may have said why before it closed.
            Err(_) => break,
        }
    }
    let mut reader = Reader::default();
    loop {
        match reader.message(socket.as_fd()) {
            Ok(Some(Message::Crowded)) => return Err(Miss::Crowded),
            // The listener is working through the hellos before this one.
            Ok(Some(Message::Heartbeat)) => clock.restart(),
            Ok(Some(message)) => return Ok(message),
            Ok(None) => wait(socket, PollFlags::IN, clock, Duration::MAX)?,
            Err(error) => {
                let why = format!("the token was not accepted, so the address may be an ended context's ({error})");
                return Err(Miss::Failed(Error::new(Status::BadAddress, why)));
            }
        }
    }
}

/// Waits until the socket is ready, the clock shows `until`, or its timeout is over.
fn wait(socket: &OwnedFd, flags: PollFlags, clock: &mut Stopwatch, until: Duration) -> Result<(), Miss> {
    while let Some(step) = clock.next_wait().filter(|_| clock.elapsed() < until) {
        match poll(&mut [PollFd::new(socket, flags)], Timespec::try_from(step).ok().as_ref()) {
            Ok(0) | Err(Errno::INTR) => {}
            ready => return Ok(ready.map(drop)?),
        }
    }
    Err(Miss::Silent)
}

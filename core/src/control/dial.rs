//! Reaching a listener and making the opening exchange, on the caller's thread.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix};

use super::link::Transport;
use super::listener::stream_socket;
use super::reader::Reader;
use crate::wire::Address;
use crate::wire::control::{Message, Preamble, VERSION};
use crate::{Error, Identity, Result, Status};

/// How long an endpoint has to answer before the next is tried. It doubles each time that endpoint's turn comes.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Unix,
    Tcp(SocketAddr),
}

impl Route {
    /// The ways from `us` to `address`, best first.
    pub fn all(us: Identity, address: &Address) -> Vec<Self> {
        let same_host = us.host == address.identity.host;
        // From another host, these would lead back to this one.
        let is_local = |endpoint: &SocketAddr| {
            let ip = endpoint.ip().to_canonical();
            ip.is_loopback() || ip.is_unspecified()
        };
        let tcp = address.endpoints().iter().filter(|endpoint| same_host || !is_local(endpoint));
        same_host.then_some(Self::Unix).into_iter().chain(tcp.copied().map(Self::Tcp)).collect()
    }

    pub fn transport(self) -> Transport {
        if self == Self::Unix { Transport::Unix } else { Transport::Tcp }
    }

    fn open(self, address: &Address, patience: Duration) -> io::Result<OwnedFd> {
        let Self::Tcp(endpoint) = self else {
            let socket = stream_socket(AddressFamily::UNIX)?;
            net::connect(&socket, &SocketAddrUnix::new_abstract_name(address.socket_name())?)?;
            return Ok(socket);
        };
        let stream = TcpStream::connect_timeout(&endpoint, patience)?;
        stream.set_nodelay(true)?;
        Ok(stream.into())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix => f.write_str("its Unix socket"),
            Self::Tcp(endpoint) => endpoint.fmt(f),
        }
    }
}

/// Why one try came to nothing.
enum Miss {
    /// The listener is there, and has no room yet.
    Crowded,
    /// Nothing has come back.
    Silent,
    /// This route is no good.
    Failed(Error),
}

pub(super) struct Answer {
    pub socket: OwnedFd,
    pub route: Route,
    pub message: Message,
}

/// Sends `opening` by the first route that leads to the context, and gives its answer unless that is a refusal.
pub(super) fn dial(address: &Address, routes: &[Route], opening: &Message, timeout: Duration) -> Result<Answer> {
    let deadline = Instant::now() + timeout;
    let bytes = [Preamble { version: VERSION, token: address.token }.encode(), opening.encode()].concat();
    let mut turns: VecDeque<_> = routes.iter().map(|&route| (route, FIRST_PATIENCE)).collect();
    let (mut failures, mut pause, mut advice) = (Vec::new(), FIRST_PAUSE, "");
    while let Some(left) = time_left(deadline)
        && let Some((route, patience)) = turns.pop_front()
    {
        let patience = if turns.is_empty() { left } else { patience.min(left) };
        let socket = route.open(address, patience).map_err(failed_to_open);
        match socket.and_then(|socket| Ok((exchange(&socket, &bytes, deadline)?, socket))) {
            Ok((Message::Refused { error, .. }, _)) => return Err(error.during("the peer refused")),
            Ok((message, socket)) => return Ok(Answer { socket, route, message }),
            Err(Miss::Failed(error)) => failures.push(error.during(route)),
            Err(Miss::Silent) => turns.push_back((route, patience * 2)),
            Err(Miss::Crowded) => {
                advice = "; it turned this connection away for newer ones, so raise its PEAL_PENDING_CONNECTIONS";
                std::thread::sleep(pause.min(left));
                pause = LONGEST_PAUSE.min(pause * 2);
                turns.push_front((route, patience));
            }
        }
    }
    let late = |(route, _)| format!("{route}: no answer within PEAL_CONNECT_TIMEOUT ({timeout:?}){advice}");
    failures.extend(turns.into_iter().map(|turn| Error::new(Status::TimedOut, late(turn))));
    Err(summary(&failures))
}

fn summary(failures: &[Error]) -> Error {
    if failures.is_empty() {
        let why = "the peer has no TCP endpoint that can be reached from here; see its PEAL_LISTEN and PEAL_TCP";
        return Error::new(Status::Unreachable, why);
    }
    let telling = failures.iter().map(Error::status).find(|&status| status != Status::Unreachable);
    let reasons: Vec<_> = failures.iter().map(Error::to_string).collect();
    Error::new(telling.unwrap_or(Status::Unreachable), reasons.join("; ")).during("cannot reach the peer")
}

fn failed_to_open(error: io::Error) -> Miss {
    match (error.kind(), Errno::from_io_error(&error)) {
        (ErrorKind::WouldBlock, _) => Miss::Crowded,
        (ErrorKind::TimedOut, _) => Miss::Silent,
        (_, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Miss::Failed(error.into()),
        _ => Miss::Failed(Error::new(Status::Unreachable, error)),
    }
}

fn exchange(socket: &OwnedFd, mut bytes: &[u8], deadline: Instant) -> Result<Message, Miss> {
    while !bytes.is_empty() {
        match net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Ok(sent) => bytes = &bytes[sent..],
            Err(Errno::AGAIN | Errno::INTR) => wait(socket, PollFlags::OUT, deadline)?,
            // The listener may have said why before it closed.
            Err(_) => break,
        }
    }
    let mut reader = Reader::default();
    loop {
        match reader.message(socket.as_fd()) {
            Ok(Some(Message::Crowded)) => return Err(Miss::Crowded),
            Ok(Some(message)) => return Ok(message),
            Ok(None) => wait(socket, PollFlags::IN, deadline)?,
            Err(error) => {
                let why = format!("the token was not accepted, so the address may be an ended context's ({error})");
                return Err(Miss::Failed(Error::new(Status::BadAddress, why)));
            }
        }
    }
}

fn wait(socket: &OwnedFd, flags: PollFlags, deadline: Instant) -> Result<(), Miss> {
    let left = Timespec::try_from(time_left(deadline).ok_or(Miss::Silent)?).map_err(|_| Miss::Silent)?;
    match poll(&mut [PollFd::new(socket, flags)], Some(&left)) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Miss::Failed(io::Error::from(errno).into())),
    }
}

fn time_left(deadline: Instant) -> Option<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
}

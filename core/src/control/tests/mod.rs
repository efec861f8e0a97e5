//! Real sockets, all on loopback or in namespaces that the tests make.

mod folders;
pub(crate) mod namespaces;
pub(crate) mod processes;
mod sessions;
mod strangers;

use std::fs::File;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::thread;
use std::time::Duration;

use super::control_socket::ControlSocket;
use super::*;
use crate::Path;
use crate::proto::wire::control::MAX_EXTRA;

/// Long enough for a loaded machine; only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);
const SECRET: u128 = 0x0123_4567_89ab_cdef << 64 | 42;
const RKEYS: [u64; 2] = [7, 1 << 40];
/// An import of this region blocks the control thread until the test lets it go.
const SLOW: u32 = u32::MAX;
const PANICS: u32 = u32::MAX - 1;
/// Revoked from inside the handler.
const FLEETING: u32 = u32::MAX - 2;

#[derive(Debug, PartialEq)]
enum Event {
    Accepted(Identity, Hello),
    Released(u32, u32),
    Acknowledged(u32, u32),
    Closed(u32),
    Revoked(u64, u32),
    Lost(u64, Error),
}

/// Reports each call. Region `n` has `n` descriptors: those of `files`, over and over.
struct Recorder {
    events: mpsc::Sender<Event>,
    streams: mpsc::Sender<(u32, TcpStream)>,
    gate: Mutex<mpsc::Receiver<()>>,
    slots: AtomicU32,
    files: Vec<Arc<OwnedFd>>,
    control: OnceLock<std::sync::Weak<Control>>,
}

impl Handler for Recorder {
    fn accept(&self, from: Identity, hello: Hello) -> Result<Welcome> {
        if hello.channels == 0 {
            return Err(Error::new(Status::LimitReached, "full\n\x1b[31m"));
        }
        let extra = hello.extra.iter().rev().copied().collect();
        let _ = self.events.send(Event::Accepted(from, hello));
        Ok(Welcome { slot: self.slots.fetch_add(1, Ordering::Relaxed), extra })
    }
    fn import(&self, slot: u32, region: u32, secret: u128) -> Result<Grant<Arc<OwnedFd>>> {
        let grant = |fds| Ok(Grant { rkeys: RKEYS.into(), fds });
        match region {
            _ if secret != SECRET => return Err(Error::new(Status::BadKey, "wrong secret")),
            SLOW => self.gate.lock().recv_timeout(PATIENCE).unwrap(),
            PANICS => panic!("as the test asks"),
            FLEETING => self.control.get().unwrap().upgrade().unwrap().revoke(slot, region),
            _ => return grant(self.files.iter().cycle().take(region as usize).cloned().collect()),
        }
        grant(self.files.clone())
    }
    fn release(&self, slot: u32, region: u32) {
        let _ = self.events.send(Event::Released(slot, region));
    }
    fn revoke_acknowledged(&self, slot: u32, region: u32) {
        let _ = self.events.send(Event::Acknowledged(slot, region));
    }
    fn data_stream(&self, slot: u32, stream: OwnedFd) {
        let _ = self.streams.send((slot, blocking(stream)));
    }
    fn inbound_closed(&self, slot: u32) {
        let _ = self.events.send(Event::Closed(slot));
    }
    fn revoked(&self, outbound: u64, region: u32) {
        let _ = self.events.send(Event::Revoked(outbound, region));
    }
    fn outbound_lost(&self, outbound: u64, error: Error) {
        let _ = self.events.send(Event::Lost(outbound, error));
    }
}

struct Rank {
    control: Arc<Control>,
    events: mpsc::Receiver<Event>,
    streams: mpsc::Receiver<(u32, TcpStream)>,
    gate: mpsc::Sender<()>,
}

const FILES: [&str; 3] = ["/dev/null", "/dev/zero", "/dev/urandom"];

impl Rank {
    fn new(settings: &[(&str, &str)]) -> Self {
        Self::start(Identity::new_context().unwrap(), settings).unwrap()
    }

    fn start(identity: Identity, settings: &[(&str, &str)]) -> Result<Self> {
        let mut config = Config { connect_timeout: PATIENCE, ..Config::default() };
        settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
        let (events, streams, gate) = (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let recorder = Arc::new(Recorder {
            events: events.0,
            streams: streams.0,
            gate: Mutex::new(gate.1),
            slots: AtomicU32::new(0),
            files: FILES.iter().map(|path| Arc::new(File::open(path).unwrap().into())).collect(),
            control: OnceLock::new(),
        });
        let control = Arc::new(Control::start(identity, &config, tcp_setting(&config), recorder.clone())?);
        recorder.control.set(Arc::downgrade(&control)).unwrap();
        Ok(Self { control, events: events.1, streams: streams.1, gate: gate.0 })
    }

    fn address(&self) -> Address {
        self.control.address()
    }

    /// The address as it works from another network namespace: the Unix socket is not there.
    fn tcp_address(&self) -> Address {
        rerouted(&self.address(), self.address().endpoints())
    }

    fn both_addresses(&self) -> [Address; 2] {
        [self.address(), self.tcp_address()]
    }

    fn connect(&self, address: &Address) -> (Outbound, u32) {
        let (outbound, welcome) = self.control.connect(address, hello(), false).unwrap();
        (outbound, welcome.slot)
    }

    /// The next event that is not an accept.
    #[track_caller]
    fn event(&self) -> Event {
        loop {
            match self.events.recv_timeout(PATIENCE).unwrap() {
                Event::Accepted(..) => {}
                event => return event,
            }
        }
    }

    #[track_caller]
    fn assert_loses(&self, outbound: &Outbound) -> Error {
        let event = self.event();
        let error = outbound.check().unwrap_err();
        assert_eq!((event, error.status()), (Event::Lost(outbound.id(), error.clone()), Status::PeerLost));
        assert_eq!(outbound.import(0, SECRET).unwrap_err(), error);
        error
    }
}

fn rerouted(address: &Address, endpoints: &[std::net::SocketAddr]) -> Address {
    let unbound = [address.socket_name(), b"-unbound"].concat();
    Address::new(address.identity, address.token, address.paths, &unbound, endpoints).unwrap()
}

pub(crate) fn tcp_setting(config: &Config) -> TcpSetting {
    TcpSetting { mode: config.tcp, variable: "PEAL_TCP".into() }
}

pub(crate) fn blocking(stream: OwnedFd) -> TcpStream {
    let stream = TcpStream::from(stream);
    stream.set_nonblocking(false).map(|()| stream).unwrap()
}

fn hello() -> Hello {
    Hello { path: Path::Tcp, channels: 8, extra: Vec::new() }
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, status: Status, words: &str) {
    let error = result.err().expect("it worked");
    assert!(error.status() == status && error.to_string().contains(words), "{error:?}");
}

const CHILD: &str = "PEAL_TEST_CHILD";

/// Runs the calling test again, behind `wrapper`, in a process where [`CHILD`] is set.
fn this_test_again(wrapper: &[&str], value: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--test-threads=2"]).env(CHILD, value);
    command
}

/// Runs `test` in a process of its own, where it may count descriptors, change limits and fork.
pub(crate) fn alone(wrapper: &[&str], test: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        return test();
    }
    let output = this_test_again(wrapper, "1").output().unwrap();
    let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}\n{err}", output.status);
}

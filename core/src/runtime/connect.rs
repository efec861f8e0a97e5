//! The initiator's end of a connection: choosing the peer's queued path, and opening a session over it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::local_peer::LocalPeer;
use super::resources::Runtime;
use super::session::{OpenPath, Session, Sessions};
use crate::control::{Control, Hello, Outbound};
use crate::proto::error::{Attempt, Refusal};
use crate::proto::layout::Id;
use crate::proto::wire::Address;
use crate::transport::{Caps, Connecting, Opening, Provider, Transport, TransportEntry};
use crate::{Error, Mode, Path, Result, Status};

/// How long a closed connection may still hold its slot at the peer, if a packet is lost.
const VACATING: Duration = Duration::from_secs(1);
/// How long a connect waits for the jobs that may hold a former peer's slot.
const WORK_QUEUE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a caller asks of a connection, beyond the settings.
#[derive(Default)]
pub(crate) struct ConnectOptions {
    /// With a reason here, only paths with active messages are tried.
    pub no_nic: Option<&'static str>,
    /// The first paths, which an earlier connect has passed over, and why. They are not tried again.
    pub passed_over: Vec<(Path, String)>,
    /// Whether the peer is to have its NIC make this session's atomics, although they come by messages.
    pub has_nic_atomics: bool,
    /// A group reports the paths that fail itself, and waits for a peer's slots to be free.
    pub is_for_group: bool,
}

/// A path whose hello the peer has accepted, and whose probes are under way.
struct Handshake {
    provider: &'static Provider,
    connecting: Box<dyn Connecting>,
    local_peer: Option<LocalPeer>,
    outbound: Outbound,
}

/// Opens a session by the first queued path that both contexts offer and that works.
pub(crate) struct Connector<'a> {
    sessions: &'a Arc<Sessions>,
    control: &'a Control,
    pub address: Address,
    options: ConnectOptions,
    slot: Id,
    /// Whether a session has taken the slot.
    is_finished: bool,
    /// Why each path so far was not taken.
    passed_over: Vec<(Path, String)>,
    /// Whether the peer's NIC has failed a probe. Every path through a NIC would.
    is_nic_unreachable: bool,
    handshake: Option<Handshake>,
}

impl<'a> Connector<'a> {
    /// Goes as far as it can without waiting for the peer's NIC.
    pub fn start(
        sessions: &'a Arc<Sessions>,
        control: &'a Control,
        address: Address,
        mut options: ConnectOptions,
    ) -> Result<Self> {
        // A job on the work queue may hold the last reference to a disconnected peer's session, and so its slots at both
        // ends.
        sessions.runtime.work_queue.drain(WORK_QUEUE_TIMEOUT);
        let (slot, passed_over) = (sessions.runtime.slots.take()?, std::mem::take(&mut options.passed_over));
        let (is_finished, is_nic_unreachable) = (false, false);
        let mut connector = Self {
            sessions,
            control,
            address,
            options,
            slot,
            is_finished,
            passed_over,
            is_nic_unreachable,
            handshake: None,
        };
        connector.handshake = Some(connector.next_handshake()?);
        Ok(connector)
    }

    pub fn finish(&mut self) -> Result<Arc<Session>> {
        let (sessions, runtime) = (self.sessions, &self.sessions.runtime);
        let mut path = loop {
            let handshake = self.handshake.take().map_or_else(|| self.next_handshake(), Ok)?;
            let provider = handshake.provider;
            match self.open(handshake) {
                Ok(path) => break path,
                Err(refusal) => {
                    self.is_nic_unreachable =
                        matches!(&refusal, Refusal::Skip(why) if why.status() == Status::Unreachable);
                    self.pass_over(provider.path, refusal)?;
                }
            }
        };
        path.caps.set(Caps::NIC_ATOMICS, path.caps.contains(Caps::NIC_ATOMICS) || self.options.has_nic_atomics);
        let why_never_mapped = match (runtime.config.mapped, self.address.paths.contains(Path::Mapped)) {
            (Mode::No, _) => Some("PEAL_MAPPED is no"),
            (_, false) => Some("the peer's PEAL_MAPPED is no"),
            _ => None,
        };
        self.is_finished = true;
        let passed_over = std::mem::take(&mut self.passed_over);
        let session = Session::new(sessions, self.slot, self.address.identity, path, passed_over, why_never_mapped);
        // If the peer was lost before the session was in the table, nothing failed it, so check now.
        session.outbound.check()?;
        session.causes.lock().link.clone().map_or(Ok(()), Err)?;
        sessions.share_staging().map(|()| session)
    }

    /// Whether the peer's NIC failed a probe.
    pub fn is_nic_unreachable(&self) -> bool {
        self.is_nic_unreachable
    }

    /// Notes why a path has failed, unless that ends the connect.
    fn pass_over(&mut self, path: Path, refusal: Refusal) -> Result<()> {
        let why = match refusal {
            Refusal::Skip(why) => why,
            Refusal::Fatal(error) => return Err(error),
        };
        let level = if self.options.is_for_group { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "passing over {path} for a peer: {why}");
        self.passed_over.push((path, format!("{path} failed: {why}")));
        Ok(())
    }

    /// Tries the providers that are left, in their order.
    fn next_handshake(&mut self) -> Result<Handshake> {
        let runtime = &self.sessions.runtime;
        let entries = runtime.transports.entries();
        while let (tried, [entry, later @ ..]) = entries.split_at(self.passed_over.len())
            && tried.last().is_none_or(|last| last.mode != Mode::Yes)
        {
            let no_nic = self.options.no_nic.or(self.is_nic_unreachable.then_some("would use the same NICs"));
            let path = entry.provider.path;
            match worth_trying(runtime, &self.address, no_nic, entry, later)
                .map(|it| self.shake_hands(entry.provider, it))
            {
                Ok(Ok(handshake)) => return Ok(handshake),
                Ok(Err(refusal)) => self.pass_over(path, refusal)?,
                Err(why) => self.passed_over.push((path, format!("{path} {why}"))),
            }
        }
        let reasons: Vec<_> = self.passed_over.iter().map(|(_, why)| &**why).collect();
        Err(Error::new(Status::Unreachable, format_args!("no path reaches it: {}", reasons.join("; "))))
    }

    /// Sends one path's hello, and gives the welcome to its transport.
    fn shake_hands(&self, provider: &'static Provider, transport: &dyn Transport) -> Attempt<Handshake> {
        let (runtime, address) = (&self.sessions.runtime, &self.address);
        if provider.caps.contains(Caps::ZERO_COPY) {
            runtime.exports.check_nic_reaches_all().map_err(Refusal::Skip)?;
        }
        let mut refused_at = None;
        loop {
            // SAFETY: a slot is handed out only when no thread can post to its last peer.
            let (details, mut connecting) = unsafe { transport.connect(self.slot.index) }?;
            // Every hello begins with a token by which a peer in this process introduces itself, or with zeros.
            let offer = (address.identity.process == runtime.identity.process).then(LocalPeer::expect).transpose()?;
            let token = offer.as_ref().map(|offer| offer.token).unwrap_or_default();
            let extra = [&token[..], &[self.options.has_nic_atomics.into()], &details].concat();
            let channels = runtime.config.channels * runtime.sides.iter().count() as u32;
            let hello = Hello { path: provider.path, channels, extra };
            let (outbound, welcome) =
                match self.control.connect(address, hello, provider.caps.contains(Caps::KEEPALIVE)) {
                    Err(why) if why.status() == Status::Unsupported => return Err(Refusal::Skip(why)),
                    // A path that was tried and abandoned holds a slot there until its close has crossed the network.
                    Err(why)
                        if why.status() == Status::LimitReached
                            && self.options.is_for_group
                            && refused_at.get_or_insert_with(Instant::now).elapsed() < VACATING =>
                    {
                        std::thread::sleep(VACATING / 50);
                        continue;
                    }
                    connected => connected?,
                };
            let own_gpu = runtime.gpu.as_ref().map(|gpu| gpu.ordinal());
            let local_peer = offer.and_then(|offer| LocalPeer::meet(&offer, own_gpu));
            connecting.probe(&welcome.extra).map_err(Refusal::Skip)?;
            return Ok(Handshake { provider, connecting, local_peer, outbound });
        }
    }

    /// Waits for the probes, and opens the slot's send queues.
    fn open(&self, Handshake { provider, connecting, local_peer, outbound }: Handshake) -> Attempt<OpenPath> {
        let causes = Arc::default();
        let endpoint = connecting.finish(Opening {
            slot: self.slot.index,
            control: &outbound,
            queues: &self.sessions.runtime.send_queues(),
            peer_inbox: local_peer.as_ref().map_or(std::ptr::null(), LocalPeer::inbox),
            errors: self.sessions.error_sink(outbound.id(), Arc::clone(&causes)),
        })?;
        Ok(OpenPath { path: provider.path, caps: provider.caps, endpoint, causes, local_peer, outbound })
    }
}

impl Drop for Connector<'_> {
    fn drop(&mut self) {
        // The handshake has what belongs to the slot.
        self.handshake = None;
        if !self.is_finished {
            self.sessions.runtime.slots.give_back(self.slot);
        }
    }
}

/// A provider's transport, or why it is not worth trying, as the end of a sentence that begins with the path's name.
fn worth_trying<'a>(
    runtime: &Runtime,
    address: &Address,
    no_nic: Option<&str>,
    entry: &'a TransportEntry,
    later: &[TransportEntry],
) -> Result<&'a dyn Transport, String> {
    let (Provider { path, caps, .. }, mode) = (entry.provider, entry.mode);
    let may_give_way = mode == Mode::Try && caps.contains(Caps::NIC_ATOMICS);
    // A peer that listens only on 127.0.0.1 is in a single-node job. Skipping the NIC lets atomics use the mapping.
    let is_single_node = || {
        let over_sockets = runtime.transports.with(Caps::TCP_LISTENER);
        address.endpoints().iter().all(|endpoint| endpoint.ip() == Ipv4Addr::LOCALHOST)
            && over_sockets.is_some_and(|entry| address.paths.contains(entry.provider.path))
    };
    let why = match &entry.transport {
        _ if mode == Mode::No => "is turned off here",
        Err(why) => return Err(format!("is unavailable here: {why}")),
        _ if caps.contains(Caps::SAME_PROCESS) && address.identity.process != runtime.identity.process => {
            "reaches only contexts of this process"
        }
        _ if !address.paths.contains(*path) => "is not offered by the peer",
        _ if may_give_way && later.iter().any(|it| it.mode == Mode::Yes) => "gives way to a path that is set to yes",
        _ if may_give_way && is_single_node() => "is not needed: the peer listens only on this host",
        Ok(transport) => match no_nic {
            Some(why) if !caps.contains(Caps::ACTIVE_MESSAGES) => why,
            _ => return Ok(&**transport),
        },
    };
    Err(why.into())
}

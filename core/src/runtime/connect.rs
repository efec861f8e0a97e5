//! The initiator's end of a connection: choosing the peer's queued path, and opening a session over it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use super::local_peer::LocalPeer;
use super::resources::Runtime;
use super::session::{OpenPath, Session, Sessions};
use crate::control::{Control, Hello};
use crate::proto::error::{Attempt, Refusal};
use crate::proto::wire::Address;
use crate::transport::{Caps, Opening, Provider, Transport, TransportEntry};
use crate::{Error, Mode, Path, Result, Status};

/// How long a connect waits for the jobs that may hold a former peer's slot.
const WORK_QUEUE_TIMEOUT: Duration = Duration::from_secs(1);

/// Opens a session by the first queued path that both contexts offer and that works. With a reason in `no_nic`, only
/// paths with active messages are tried.
pub(crate) fn connect(
    sessions: &Arc<Sessions>,
    control: &Control,
    address: &Address,
    no_nic: Option<&str>,
) -> Result<Arc<Session>> {
    let runtime = &sessions.runtime;
    // A job on the work queue may hold the last reference to a disconnected peer's session, and so its slots at both
    // ends.
    runtime.work_queue.drain(WORK_QUEUE_TIMEOUT);
    let slot = runtime.slots.take()?;
    let open = |provider, transport: &dyn Transport| {
        // SAFETY: a slot is handed out only when no thread can post to its last peer.
        unsafe { attempt(sessions, control, address, slot.index, provider, transport) }
    };
    let (path, passed_over) = select(runtime, address, no_nic, open).inspect_err(|_| runtime.slots.give_back(slot))?;
    let why_never_mapped = match (runtime.config.mapped, address.paths.contains(Path::Mapped)) {
        (Mode::No, _) => Some("PEAL_MAPPED is no"),
        (_, false) => Some("the peer's PEAL_MAPPED is no"),
        _ => None,
    };
    let session = Session::new(sessions, slot, address.identity, path, passed_over, why_never_mapped);
    // If the peer was lost before the session was in the table, nothing failed it, so check now.
    session.outbound.check()?;
    session.causes.lock().link.clone().map_or(Ok(()), Err)?;
    sessions.share_staging().map(|()| session)
}

/// Has `open` try the providers in their order. Gives the path that opened, and why each one before it did not.
fn select(
    runtime: &Runtime,
    address: &Address,
    no_nic: Option<&str>,
    open: impl Fn(&'static Provider, &dyn Transport) -> Attempt<OpenPath>,
) -> Result<(OpenPath, Vec<(Path, String)>)> {
    let (entries, mut passed_over) = (runtime.transports.entries(), Vec::new());
    for (nth, entry) in entries.iter().enumerate() {
        let path = entry.provider.path;
        let why = match worth_trying(runtime, address, no_nic, entry, &entries[nth + 1..]) {
            Err(why) => why,
            Ok(transport) => match open(entry.provider, transport) {
                Ok(opened) => return Ok((opened, passed_over)),
                Err(Refusal::Fatal(error)) => return Err(error),
                Err(Refusal::Skip(why)) => {
                    log::warn!("passing over {path} for a peer: {why}");
                    format!("failed: {why}")
                }
            },
        };
        passed_over.push((path, format!("{path} {why}")));
        if entry.mode == Mode::Yes {
            break;
        }
    }
    let reasons: Vec<_> = passed_over.into_iter().map(|(_, why)| why).collect();
    Err(Error::new(Status::Unreachable, format_args!("no path reaches it: {}", reasons.join("; "))))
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

/// Makes one path's handshake: the hello, the welcome, and opening the slot's send queues.
///
/// # Safety
/// No thread can still post to the slot's last peer.
unsafe fn attempt(
    sessions: &Arc<Sessions>,
    control: &Control,
    address: &Address,
    slot: u32,
    provider: &'static Provider,
    transport: &dyn Transport,
) -> Attempt<OpenPath> {
    let runtime = &sessions.runtime;
    if provider.caps.contains(Caps::ZERO_COPY) {
        runtime.exports.check_nic_reaches_all().map_err(Refusal::Skip)?;
    }
    // SAFETY: no thread can still post to the slot's last peer.
    let (details, connecting) = unsafe { transport.connect(slot) }?;
    // Every hello begins with a token by which a peer in this process introduces itself, or with zeros.
    let offer = (address.identity.process == runtime.identity.process).then(LocalPeer::expect).transpose()?;
    let extra = [&offer.as_ref().map(|offer| offer.token).unwrap_or_default()[..], &details].concat();
    let channels = runtime.config.channels * runtime.sides.iter().count() as u32;
    let hello = Hello { path: provider.path, channels, extra };
    let (outbound, welcome) = match control.connect(address, hello, provider.caps.contains(Caps::KEEPALIVE)) {
        Err(why) if why.status() == Status::Unsupported => return Err(Refusal::Skip(why)),
        connected => connected?,
    };
    let own_gpu = runtime.gpu.as_ref().map(|gpu| gpu.ordinal());
    let (local_peer, causes) = (offer.and_then(|offer| LocalPeer::meet(&offer, own_gpu)), Arc::default());
    let endpoint = connecting.finish(Opening {
        slot,
        welcome: &welcome.extra,
        control: &outbound,
        queues: &runtime.send_queues(),
        peer_inbox: local_peer.as_ref().map_or(std::ptr::null(), LocalPeer::inbox),
        errors: sessions.error_sink(outbound.id(), Arc::clone(&causes)),
    })?;
    Ok(OpenPath { provider, endpoint, causes, local_peer, outbound })
}

//! Choosing a peer's queued path, and opening it.

use std::net::Ipv4Addr;

use super::Runtime;
use super::local_peer::LocalRendezvous;
use super::outbound::SessionParams;
use crate::api::Context;
use crate::control::Hello;
use crate::proto::wire::Address;
use crate::proxy::{Carrier, Outlet};
use crate::queues::Id;
use crate::transport::loopback::link::{Faults, LoopbackLink};
use crate::transport::mlx5;
use crate::transport::verbs::pool::QpRole;
use crate::transport::verbs::sender::ChainSender;
use crate::{Error, Mode, Path, Result, Status};

/// What became of one path. The inner error is a reason to try the next; the outer one is final.
type Attempt = Result<Result<(SessionParams, Consumer)>>;

/// What takes a peer's requests from their queues.
pub(crate) enum Consumer {
    Proxy(Outlet),
    Nic(mlx5::PeerQps),
}

/// Opens the control connection, and the first queued path that both contexts offer and that works. With a
/// reason in `no_nic`, the paths through a NIC are passed over.
pub(crate) fn open(
    context: &Context,
    address: &Address,
    slot: Id,
    no_nic: Option<&str>,
) -> Result<(SessionParams, Consumer)> {
    let (config, mut passed_over) = (context.config(), Vec::new());
    // A NIC goes first, even within a process, so that it makes the atomics of all of a context's peers or of none.
    let by_nic = [(Path::Mlx5, config.mlx5), (Path::Verbs, config.verbs)];
    for (path, mode) in by_nic.into_iter().chain([(Path::Loopback, config.loopback), (Path::Tcp, config.tcp)]) {
        let ruled_out = || no_nic.filter(|_| path.is_by_nic()).map(String::from);
        let why = match skip_reason(context.runtime(), address, path, mode).or_else(ruled_out) {
            Some(why) => why,
            None => match attempt(context, address, slot, path)? {
                Ok((opening, consumer)) => return Ok((SessionParams { passed_over, ..opening }, consumer)),
                Err(why) => {
                    log::warn!("passing over {path} for a peer: {why}");
                    format!("failed: {why}")
                }
            },
        };
        passed_over.push((path, format!("{path} {why}")));
        if mode == Mode::Yes {
            break;
        }
    }
    let reasons: Vec<_> = passed_over.into_iter().map(|(_, why)| why).collect();
    Err(Error::new(Status::Unreachable, format_args!("no path reaches it: {}", reasons.join("; "))))
}

/// Why a path is not worth trying, as the end of a sentence that begins with its name.
fn skip_reason(runtime: &Runtime, address: &Address, path: Path, mode: Mode) -> Option<String> {
    let (config, is_local_peer) = (&runtime.config, address.identity.process == runtime.identity.process);
    // Such a peer has peers on this host alone, and they are better off with atomics through the mapping.
    let is_loopback_only = || {
        let is_local_only = address.endpoints().iter().all(|endpoint| endpoint.ip() == Ipv4Addr::LOCALHOST);
        is_local_only && config.tcp != Mode::No && address.paths.contains(Path::Tcp)
    };
    let why = match (path, mode) {
        (_, Mode::No) => "is turned off here",
        _ if let Some(why) = runtime.why_no_nic(path) => return Some(format!("is unavailable here: {why}")),
        (Path::Loopback, _) if !is_local_peer => "reaches only contexts of this process",
        _ if !address.paths.contains(path) => "is not offered by the peer",
        (Path::Mlx5 | Path::Verbs, Mode::Try) if [config.verbs, config.loopback, config.tcp].contains(&Mode::Yes) => {
            "gives way to a path that is set to yes"
        }
        (Path::Mlx5 | Path::Verbs, Mode::Try) if is_loopback_only() => {
            "is not needed: the peer listens only on this host"
        }
        _ => return None,
    };
    Some(why.into())
}

fn attempt(context: &Context, address: &Address, slot: Id, path: Path) -> Attempt {
    let runtime = context.runtime();
    let qp_guard =
        (path == Path::Verbs).then(|| runtime.rdma_for_new_peer()?.verbs()?.pool.qp_guard(QpRole::Initiator));
    let link = (path == Path::Mlx5).then(|| {
        let pool = runtime.rdma_for_new_peer()?.mlx5.clone()?;
        // SAFETY: a slot is handed out only when nothing of its last peer is left.
        unsafe { mlx5::PeerQps::new(&pool, slot.index) }
    });
    let (qp_guard, link) = match (qp_guard.transpose(), link.transpose()) {
        (Ok(qp_guard), Ok(link)) => (qp_guard, link),
        (Err(why), _) | (_, Err(why)) => return Ok(Err(why)),
    };
    let faults = (path == Path::Loopback).then(Faults::default);
    let (ours, theirs) = faults.as_ref().map(LoopbackLink::pair).unzip();
    let rendezvous = (address.identity.process == runtime.identity.process)
        .then(|| LocalRendezvous::offer(runtime, theirs))
        .transpose()?;
    let channels = runtime.config.channels * runtime.sides.iter().count() as u32;
    let mut extra = rendezvous.as_ref().map(|rendezvous| rendezvous.token).unwrap_or_default().to_vec();
    extra.extend(qp_guard.iter().flat_map(|qp_guard| qp_guard.conn_info()));
    extra.extend(link.iter().flat_map(mlx5::PeerQps::conn_info));
    let (outbound, welcome) = match context.control().connect(address, Hello { path, channels, extra }) {
        Err(why) if why.status() == Status::Unsupported && path.is_by_nic() => return Ok(Err(why)),
        connected => connected?,
    };
    let connected = match (link, qp_guard, ours) {
        (Some(link), ..) => link.connect(&welcome.extra).map(Consumer::Nic),
        (_, Some(qp_guard), _) => {
            ChainSender::connect(qp_guard, &welcome.extra).map(|sender| Consumer::Proxy(Outlet::Nic(Box::new(sender))))
        }
        (.., Some(link)) => Ok(Consumer::Proxy(Outlet::Frames(Carrier::Loopback(Box::new(link))))),
        _ => Ok(Consumer::Proxy(Outlet::Frames(Carrier::Tcp(outbound.open_data_stream()?)))),
    };
    let why_never_mapped = match (runtime.config.mapped, address.paths.contains(Path::Mapped)) {
        (Mode::No, _) => Some("PEAL_MAPPED is no"),
        (_, false) => Some("the peer's PEAL_MAPPED is no"),
        _ => None,
    };
    let (identity, local_peer, passed_over) =
        (address.identity, rendezvous.and_then(LocalRendezvous::finish), Vec::new());
    let opening = SessionParams { slot, identity, path, passed_over, local_peer, faults, why_never_mapped, outbound };
    Ok(connected.map(|consumer| (opening, consumer)))
}

//! Connecting every rank of a group to every other.

use std::os::unix::fs::MetadataExt;

use super::collective::Collective;
use super::{Connection, Context};
use crate::proto::wire::Address;
use crate::runtime::connect::ConnectOptions;
use crate::sys::profiler;
use crate::transport::{Caps, PROVIDERS};
use crate::{Error, Mode, Result, Status};

/// Equal for contexts that share a loopback interface.
fn network(context: &Context) -> Vec<u8> {
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    [&context.runtime().identity.host.to_le_bytes()[..], &namespace.to_le_bytes()].concat()
}

/// Connects to these ranks, and says of each whether its NIC failed a probe. The waits for those overlap.
fn connect_to(
    context: &Context,
    addresses: &[Vec<u8>],
    ranks: Vec<(usize, ConnectOptions)>,
) -> Result<Vec<(usize, Connection, bool)>> {
    let naming = |rank: usize| move |error: Error| error.during(format_args!("connecting to rank {rank}"));
    let start = |(rank, options): (usize, ConnectOptions)| {
        let options = ConnectOptions { is_for_group: true, ..options };
        let started =
            Address::from_bytes(&addresses[rank]).and_then(|address| Connection::start(context, address, options));
        started.map(|connector| (rank, connector)).map_err(naming(rank))
    };
    let _range = profiler::range("connect");
    let started: Vec<_> = ranks.into_iter().map(start).collect::<Result<_>>()?;
    let finished = started.into_iter().map(|(rank, mut connector)| {
        Ok((rank, Connection::finish(context, &mut connector).map_err(naming(rank))?, connector.is_nic_unreachable()))
    });
    finished.collect()
}

fn is_by_nic(peer: &Connection) -> bool {
    peer.session.has(Caps::ZERO_COPY)
}

/// Why a connection does not go through a NIC.
fn why_no_nic(peer: &Connection) -> String {
    let by_nic = PROVIDERS.iter().filter(|provider| provider.caps.contains(Caps::ZERO_COPY));
    by_nic.filter_map(|provider| peer.why_not(provider.path)).collect::<Vec<_>>().join("; ")
}

/// Gives this rank's connections, by rank. Each goes through the NICs if they reach each other.
pub(super) fn connect_all(context: &Context, own: usize, collective: &mut Collective) -> Result<Vec<Connection>> {
    let (size, room) = (collective.size as usize, context.config().peers);
    let too_many = || Error::new(Status::LimitReached, format_args!("it has {size} ranks, and PEAL_PEERS is {room}"));
    let networks = collective.gather((size <= room as usize).then(|| network(context)).ok_or_else(too_many))?;
    let is_far = |a: usize, b: usize| networks[a] != networks[b];
    let listens = (0..size).any(|rank| is_far(own, rank)) && context.control().why_no_tcp().is_none();
    let widened = if listens { context.control().listen_on_all_interfaces() } else { Ok(()) };
    let addresses = collective.gather(widened.map(|()| context.address()))?;

    // Each rank begins with another, so that none is asked by all at once.
    let in_turn = || (1..=size).map(|step| (own + step) % size);
    let mut first = collective.agree(connect_to(
        context,
        &addresses,
        in_turn().map(|rank| (rank, Default::default())).collect(),
    ))?;
    first.sort_by_key(|(rank, ..)| *rank);
    let by_nic = collective.gather(Ok(first.iter().map(|(_, peer, _)| is_by_nic(peer).into()).collect()))?;
    let reaches = |from: usize, to: usize| by_nic[from].get(to) == Some(&1);
    let has_any_nic = (0..size).any(|from| (0..size).any(|to| is_far(from, to) && reaches(from, to)));
    let cut_off = first.iter().find(|(rank, _, is_unreachable)| *is_unreachable && is_far(own, *rank));
    let verdict = cut_off.filter(|_| !has_any_nic).map_or(Ok(()), |(rank, peer, _)| {
        let why = format_args!(
            "no two of its hosts reach each other by their NICs; for rank {rank}, {}. Choose NICs of one network with \
             PEAL_NIC, or set {}=yes to go without",
            why_no_nic(peer),
            peer.path().variable()
        );
        Err(Error::new(Status::Unreachable, why))
    });
    collective.agree(verdict)?;
    let entries = context.runtime().transports.entries();
    let hopes_for_nic =
        entries.iter().any(|entry| entry.provider.caps.contains(Caps::ZERO_COPY) && entry.transport.is_ok())
            && entries.iter().all(|entry| entry.mode != Mode::Yes);
    let slow: Vec<_> =
        first.iter().filter(|(rank, peer, _)| hopes_for_nic && is_far(own, *rank) && !is_by_nic(peer)).collect();
    if let [(rank, peer, _), ..] = slow[..] {
        let (count, why) = (slow.len(), why_no_nic(peer));
        log::warn!(
            "rank {own} reaches {count} ranks on other hosts by {}, not by a NIC; for rank {rank}, {why}",
            peer.path()
        );
    }

    // One agent makes all the atomics on a word: a rank's NIC if another rank reaches that, and otherwise its own threads.
    let (mut peers, mut again) = (Vec::new(), Vec::new());
    for (rank, peer, _) in first {
        let has_nic_atomics = (0..size).any(|from| (from != rank || size == 1) && reaches(from, rank));
        if has_nic_atomics == is_by_nic(&peer) {
            peers.push((rank, peer));
            continue;
        }
        let options = match has_nic_atomics {
            true => {
                ConnectOptions { has_nic_atomics, passed_over: peer.session.passed_over.clone(), ..Default::default() }
            }
            false => ConnectOptions {
                no_nic: Some("is not needed: no other rank reaches this one by its NIC"),
                ..Default::default()
            },
        };
        again.push((rank, options));
    }
    again.sort_by_key(|(rank, _)| (rank + size - own - 1) % size);
    peers.extend(
        collective.agree(connect_to(context, &addresses, again))?.into_iter().map(|(rank, peer, _)| (rank, peer)),
    );
    peers.sort_by_key(|(rank, _)| *rank);
    Ok(peers.into_iter().map(|(_, peer)| peer).collect())
}

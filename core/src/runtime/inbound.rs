//! What a context does about its peers' control messages. It runs on the control thread, so none of it waits, but for
//! accepting a peer that needs the NIC.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::exports::InboundPeer;
use super::local_peer::LocalPeer;
use super::resources::Runtime;
use super::session::Sessions;
use super::withdrawal::withdraw_later;
use crate::control::{Grant, Handler, Hello, Welcome, evicted, is_silence};
use crate::proto::config::MOST_CHANNELS;
use crate::proto::error::{Attempt, Refusal};
use crate::proto::revocation::LONG_TIMEOUT;
use crate::proto::wire::Token;
use crate::sys::sync::Mutex;
use crate::transport::{Caps, Inbound};
use crate::{Error, Identity, Mode, Path, Result, Status};

/// An accepted session.
struct InboundSession {
    identity: Identity,
    peer: InboundPeer,
    /// `None` once it is evicted.
    inbound: Option<Box<dyn Inbound>>,
}

pub(crate) struct ControlHandler {
    runtime: Arc<Runtime>,
    outbound: Arc<Sessions>,
    /// By slot.
    inbound: Mutex<Vec<Option<InboundSession>>>,
}

impl ControlHandler {
    pub fn new(sessions: &Arc<Sessions>) -> Self {
        Self { runtime: sessions.runtime.clone(), outbound: sessions.clone(), inbound: Mutex::default() }
    }

    /// The token by which a peer in this process introduces itself, whether the NIC is to make the peer's atomics, and
    /// what is for the transport.
    fn parts(hello: &Hello) -> (&[u8], bool, &[u8]) {
        match hello.extra.split_at_checked(Token::LEN) {
            Some((token, [has_nic_atomics, details @ ..])) => (token, *has_nic_atomics != 0, details),
            _ => Default::default(),
        }
    }

    /// Has the transport of the hello's path answer it.
    fn open(&self, slot: u32, from: Identity, hello: &Hello) -> Attempt<(InboundSession, Vec<u8>)> {
        let (runtime, Hello { path, channels, .. }) = (&self.runtime, hello);
        let Some(entry) = runtime.transports.entry(*path).filter(|entry| entry.mode != Mode::No) else {
            return Err(Error::new(Status::Unreachable, format_args!("it does not offer {path} to this peer")).into());
        };
        let (caps, transport) =
            (entry.provider.caps, entry.transport.as_ref().map_err(|why| Refusal::Skip(why.clone()))?);
        if caps.contains(Caps::ZERO_COPY) {
            runtime.exports.check_nic_reaches_all().map_err(Refusal::Skip)?;
        }
        let (token, has_nic_atomics, details) = Self::parts(hello);
        runtime.proxy.set_nic_atomics(slot, has_nic_atomics.then(|| runtime.transports.nic_atomics()).transpose()?);
        let (welcome, inbound) = transport.accept(slot, *channels, details)?;
        LocalPeer::introduce(token, || LocalPeer {
            exports: Arc::downgrade(&runtime.exports),
            gpu: runtime.gpu.as_ref().map(|gpu| gpu.ordinal()),
            inbox: runtime.sides.gpu.clone().zip(runtime.inbox.clone()),
        });
        let peer = InboundPeer {
            has_nic_atomics: has_nic_atomics || caps.contains(Caps::NIC_ATOMICS),
            domains: transport.domains().into(),
            may_map: runtime.config.mapped != Mode::No,
            is_in_process: from.process == runtime.identity.process,
            is_on_host: from.host == runtime.identity.host,
        };
        Ok((InboundSession { identity: from, peer, inbound: Some(inbound) }, welcome))
    }

    /// Stops serving a context's sessions, and waits until what they had sent is in place. Unlike the rest, it runs on
    /// the application's thread. Their slots stay theirs until they close, and so do their mappings' holds.
    pub fn evict(&self, id: u64) -> Result<()> {
        let (runtime, mut slots) = (&self.runtime, Vec::new());
        for (slot, session) in (0..).zip(self.inbound.lock().iter_mut()) {
            let Some(session) = session.as_mut().filter(|session| session.identity.id() == id) else { continue };
            session.inbound = None;
            runtime.proxy.regions.forget_session(slot);
            let unused = runtime.exports.holds.update(|holds| holds.forget_queued_holds(slot));
            unused.into_iter().for_each(|region| withdraw_later(&self.outbound, region));
            slots.push(slot);
        }
        if slots.into_iter().all(|slot| runtime.proxy.apply_arrivals(slot, LONG_TIMEOUT)) {
            return Ok(());
        }
        Err(Error::new(Status::Busy, "the peer is cut off, but the GPU has yet to apply what it sent before"))
    }
}

impl Handler for ControlHandler {
    fn accept(&self, from: Identity, hello: Hello) -> Result<Welcome> {
        let (limit, channels) = (self.runtime.config.peers, hello.channels);
        // A peer with a GPU has its channels twice: for kernels, and for host threads.
        if !(1..=2 * MOST_CHANNELS).contains(&channels) {
            return Err(Error::new(Status::InvalidArgument, format_args!("a peer cannot have {channels} channels")));
        }
        let slot = {
            let mut inbound = self.inbound.lock();
            let slot = inbound.iter().position(Option::is_none).unwrap_or(inbound.len());
            if slot == limit as usize {
                let why = format_args!("{limit} peers are connected to it already; raise its PEAL_PEERS");
                return Err(Error::new(Status::LimitReached, why));
            }
            // This holds the slot, and serves nothing.
            let reserved = Some(InboundSession { identity: from, peer: InboundPeer::default(), inbound: None });
            if slot == inbound.len() {
                inbound.push(reserved)
            } else {
                inbound[slot] = reserved
            }
            slot as u32
        };
        match self.open(slot, from, &hello) {
            Ok((session, extra)) => {
                self.inbound.lock()[slot as usize] = Some(session);
                Ok(Welcome { slot, extra })
            }
            Err(refusal) => {
                self.inbound_closed(slot);
                Err(match refusal {
                    // This status tells the peer that another path may work.
                    Refusal::Skip(why) => Error::new(Status::Unsupported, format_args!("at the peer: {why}")),
                    Refusal::Fatal(error) => error,
                })
            }
        }
    }

    fn is_slow_to_accept(&self, hello: &Hello) -> bool {
        self.is_by_nic(hello.path) || Self::parts(hello).1
    }

    fn is_by_nic(&self, path: Path) -> bool {
        self.runtime.transports.entry(path).is_some_and(|entry| entry.provider.caps.contains(Caps::ZERO_COPY))
    }

    fn import(&self, slot: u32, region: u32, secret: u128) -> Result<Grant<Arc<OwnedFd>>> {
        let inbound = self.inbound.lock();
        let session =
            inbound[slot as usize].as_ref().filter(|session| session.inbound.is_some()).ok_or_else(evicted)?;
        let (id, grant) = self.runtime.exports.import(slot, &session.peer, region, secret)?;
        self.runtime.proxy.regions.admit(id, slot);
        Ok(grant)
    }

    fn release(&self, slot: u32, region: u32) {
        if self.runtime.exports.holds.update(|holds| holds.release(slot, region)) {
            withdraw_later(&self.outbound, region);
        }
    }

    fn revoke_acknowledged(&self, slot: u32, region: u32) {
        if self.runtime.exports.holds.update(|holds| holds.acknowledge(slot, region)) {
            withdraw_later(&self.outbound, region);
        }
    }

    fn data_stream(&self, slot: u32, stream: OwnedFd) {
        if let Some(InboundSession { inbound: Some(inbound), .. }) = &mut self.inbound.lock()[slot as usize] {
            inbound.attach(stream);
        }
    }

    fn inbound_closed(&self, slot: u32) {
        // Stop serving the peer first: once its holds are gone, another kind of processor may make its regions'
        // atomics.
        drop(self.inbound.lock()[slot as usize].as_mut().and_then(|session| session.inbound.take()));
        self.runtime.proxy.set_nic_atomics(slot, None);
        self.runtime.proxy.regions.forget_session(slot);
        for region in self.runtime.exports.holds.update(|holds| holds.forget_session(slot)) {
            withdraw_later(&self.outbound, region);
        }
        // Only now may an accept on the other thread take the slot.
        self.inbound.lock()[slot as usize] = None;
    }

    fn revoked(&self, outbound: u64, region: u32) {
        self.outbound.later(outbound, move |session| session.update_imports(|imports| imports.revoked(region)));
    }

    fn probed(&self, outbound: u64, number: u64) {
        self.outbound.later(outbound, move |session| {
            let (channel, count) = session.first_unrung(true)?.unwrap_or_default();
            session.outbound.tell_deferred(number, channel, count);
            Ok(())
        });
    }

    fn tick(&self, outbound: u64) {
        if let Some(endpoint) = self.outbound.endpoint(outbound) {
            endpoint.keepalive();
        }
    }

    fn outbound_lost(&self, outbound: u64, error: Error) {
        let Some(endpoint) = self.outbound.endpoint(outbound) else { return };
        // The end of the control connection can overtake the peer's last replies.
        if !is_silence(&error) && error != evicted() && endpoint.peer_ended(&error) {
            return;
        }
        // Waiters learn of it at once, even while the work queue is held up in the CUDA driver.
        endpoint.fail();
        self.outbound.later(outbound, move |session| session.lose(error));
    }
}

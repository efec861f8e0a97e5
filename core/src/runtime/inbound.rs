//! What a context does about its peers' control messages. All of it runs on the control thread, so none of it waits.

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::Runtime;
use super::exports::InboundPeer;
use super::local_peer::{LocalRendezvous, TOKEN_LEN};
use super::outbound::Session;
use super::withdrawal::withdraw_later;
use crate::control::{Handler, Hello, Welcome, is_silence};
use crate::proxy::Carrier;
use crate::sys::sync::Mutex;
use crate::{Error, Identity, Mode, Path, Result, Status};

/// The most channels that a session can have: a context's, for each of its two sides.
const MOST_CHANNELS: u32 = 2 * 256;

/// An accepted session.
struct InboundSession {
    channels: u32,
    awaits_stream: bool,
    inbound_peer: InboundPeer,
    /// On a path through the NIC, the queue pairs that answer it until they are dropped.
    _qp_guard: Option<Box<dyn Send>>,
}

pub(crate) struct ControlHandler {
    runtime: Arc<Runtime>,
    /// By slot.
    inbound: Mutex<Vec<Option<InboundSession>>>,
}

impl ControlHandler {
    pub fn new(runtime: &Arc<Runtime>) -> Self {
        Self { runtime: runtime.clone(), inbound: Mutex::new((0..runtime.config.peers).map(|_| None).collect()) }
    }

    fn serve(&self, slot: u32, carrier: Carrier, channels: u32) -> Result<()> {
        self.runtime.proxy.shard().add_inbound(slot, carrier, channels)?;
        self.runtime.proxy.wakeup().wake();
        Ok(())
    }

    /// Passes an outbound session to the errand thread, which is where its last holder may drop it.
    fn later(&self, outbound: u64, job: impl FnOnce(&Session) -> Result<()> + Send + 'static) {
        let session = self.runtime.sessions.lock().get(&outbound).cloned().unwrap_or_default();
        self.runtime.work_queue.run(move || session.upgrade().map_or(Ok(()), |session| job(&session)));
    }
}

impl Handler for ControlHandler {
    fn accept(&self, from: Identity, hello: Hello) -> Result<Welcome> {
        let (config, channels) = (&self.runtime.config, hello.channels);
        if !(1..=MOST_CHANNELS).contains(&channels) {
            return Err(Error::new(Status::InvalidArgument, format_args!("a peer cannot have {channels} channels")));
        }
        let mut inbound = self.inbound.lock();
        let Some(slot) = inbound.iter().position(Option::is_none) else {
            let why = format_args!("{} peers are connected to it already; raise its PEAL_PEERS", config.peers);
            return Err(Error::new(Status::LimitReached, why));
        };
        let (token, details) = hello.extra.split_at_checked(TOKEN_LEN).unwrap_or_default();
        let (mut qp_guard, mut extra) = (None, Vec::new());
        match (hello.path, LocalRendezvous::accept(token, &self.runtime)) {
            (path @ (Path::Mlx5 | Path::Verbs), _) => {
                let accepted = self.runtime.rdma_for_new_peer().and_then(|rdma| rdma.accept(path, details));
                // This status tells the peer that another path may work.
                let refuse = |why| Error::new(Status::Unsupported, format_args!("at the peer: {why}"));
                (qp_guard, extra) = accepted.map(|(qp_guard, extra)| (Some(qp_guard), extra)).map_err(refuse)?;
            }
            (Path::Loopback, Some(link)) if config.loopback != Mode::No => {
                self.serve(slot as u32, Carrier::Loopback(Box::new(link)), channels)?;
            }
            (Path::Tcp, _) if config.tcp != Mode::No => {}
            (path, _) => {
                return Err(Error::new(Status::Unreachable, format_args!("it does not offer {path} to this peer")));
            }
        }
        let inbound_peer = InboundPeer {
            is_by_nic: qp_guard.is_some(),
            may_map: config.mapped != Mode::No,
            is_in_process: from.process == self.runtime.identity.process,
            is_on_host: from.host == self.runtime.identity.host,
        };
        inbound[slot] = Some(InboundSession {
            channels,
            awaits_stream: hello.path == Path::Tcp,
            inbound_peer,
            _qp_guard: qp_guard,
        });
        Ok(Welcome { slot: slot as u32, extra })
    }

    fn import(&self, slot: u32, region: u32, secret: u128) -> Result<Vec<Arc<OwnedFd>>> {
        let inbound_peer =
            self.inbound.lock()[slot as usize].as_ref().map(|inbound| inbound.inbound_peer).unwrap_or_default();
        let (id, fd) = self.runtime.exports.import(slot, inbound_peer, region, secret)?;
        self.runtime.proxy.shard().regions().admit(id, slot);
        Ok(Vec::from_iter(fd))
    }

    fn release(&self, slot: u32, region: u32) {
        if self.runtime.exports.holds.release(slot, region) {
            withdraw_later(&self.runtime, region);
        }
    }

    fn revoke_acknowledged(&self, slot: u32, region: u32) {
        if self.runtime.exports.holds.acknowledge(slot, region) {
            withdraw_later(&self.runtime, region);
        }
    }

    fn data_stream(&self, slot: u32, stream: TcpStream) {
        if let Some(inbound_peer) = &mut self.inbound.lock()[slot as usize]
            && std::mem::take(&mut inbound_peer.awaits_stream)
            && let Err(error) = self.serve(slot, Carrier::Tcp(stream), inbound_peer.channels)
        {
            log::warn!("serving a peer over tcp: {error}");
        }
    }

    fn inbound_closed(&self, slot: u32) {
        // This stops its queue pairs, before its regions are free for other agents.
        self.inbound.lock()[slot as usize] = None;
        self.runtime.proxy.shard().close_inbound(slot);
        self.runtime
            .exports
            .holds
            .forget_session(slot)
            .into_iter()
            .for_each(|region| withdraw_later(&self.runtime, region));
    }

    fn revoked(&self, outbound: u64, region: u32) {
        self.later(outbound, move |session| session.revoke(region));
    }

    fn tick(&self, outbound: u64) {
        self.runtime.rdma.iter().flat_map(|rdma| &rdma.mlx5).for_each(|pool| pool.tick(outbound));
    }

    fn outbound_lost(&self, outbound: u64, error: Error) {
        // The end of the control connection can overtake the peer's last replies.
        if !is_silence(&error) && self.runtime.proxy.shard().end_outbound(outbound, &error) {
            return;
        }
        // Waiters learn of it at once, even while the errand thread is held up in the driver.
        self.runtime.stop_outbound(outbound);
        self.later(outbound, move |session| session.lose(error));
    }
}

//! What a context does about its peers' control messages. All of it runs on the control thread, so none of it waits.

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::exports::Visitor;
use super::meeting::{Meeting, TICKET_LEN};
use super::session::Session;
use super::shared::Shared;
use super::withdrawal::withdraw_later;
use crate::control::{Handler, Hello, Welcome, is_silence};
use crate::proxy::Carrier;
use crate::sync::Mutex;
use crate::{Error, Identity, Mode, Path, Result, Status};

/// The most channels that a session can have: a context's, for each of its two sides.
const MOST_CHANNELS: u32 = 2 * 256;

/// An accepted session.
struct Inbound {
    channels: u32,
    awaits_stream: bool,
    visitor: Visitor,
    /// On a path through the NIC, the queue pairs that answer it until they are dropped.
    _lease: Option<Box<dyn Send>>,
}

pub(super) struct Desk {
    shared: Arc<Shared>,
    /// By slot.
    visitors: Mutex<Vec<Option<Inbound>>>,
}

impl Desk {
    pub fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: shared.clone(), visitors: Mutex::new((0..shared.config.peers).map(|_| None).collect()) }
    }

    fn serve(&self, slot: u32, carrier: Carrier, channels: u32) -> Result<()> {
        self.shared.proxy.engine().add_inbound(slot, carrier, channels)?;
        self.shared.proxy.alarm().ring_surely();
        Ok(())
    }

    /// Passes an outbound session to the errand thread, which is where its last holder may drop it.
    fn later(&self, outbound: u64, errand: impl FnOnce(&Session) -> Result<()> + Send + 'static) {
        let session = self.shared.sessions.lock().get(&outbound).cloned().unwrap_or_default();
        self.shared.errands.run(move || session.upgrade().map_or(Ok(()), |session| errand(&session)));
    }
}

impl Handler for Desk {
    fn accept(&self, from: Identity, hello: Hello) -> Result<Welcome> {
        let (config, channels) = (&self.shared.config, hello.channels);
        if !(1..=MOST_CHANNELS).contains(&channels) {
            return Err(Error::new(Status::InvalidArgument, format_args!("a peer cannot have {channels} channels")));
        }
        let mut visitors = self.visitors.lock();
        let Some(slot) = visitors.iter().position(Option::is_none) else {
            let why = format_args!("{} peers are connected to it already; raise its PEAL_PEERS", config.peers);
            return Err(Error::new(Status::LimitReached, why));
        };
        let (ticket, details) = hello.extra.split_at_checked(TICKET_LEN).unwrap_or_default();
        let (mut lease, mut extra) = (None, Vec::new());
        match (hello.path, Meeting::attend(ticket, &self.shared)) {
            (path @ (Path::Mlx5 | Path::Verbs), _) => {
                let accepted = self.shared.rdma_for_new_peer().and_then(|rdma| rdma.accept(path, details));
                // This status tells the peer that another path may work.
                let refuse = |why| Error::new(Status::Unsupported, format_args!("at the peer: {why}"));
                (lease, extra) = accepted.map(|(lease, extra)| (Some(lease), extra)).map_err(refuse)?;
            }
            (Path::Loopback, Some(link)) if config.loopback != Mode::No => {
                self.serve(slot as u32, Carrier::Loopback(Box::new(link)), channels)?;
            }
            (Path::Tcp, _) if config.tcp != Mode::No => {}
            (path, _) => {
                return Err(Error::new(Status::Unreachable, format_args!("it does not offer {path} to this peer")));
            }
        }
        let visitor = Visitor {
            is_by_nic: lease.is_some(),
            may_map: config.mapped != Mode::No,
            is_in_process: from.process == self.shared.identity.process,
            is_on_host: from.host == self.shared.identity.host,
        };
        visitors[slot] = Some(Inbound { channels, awaits_stream: hello.path == Path::Tcp, visitor, _lease: lease });
        Ok(Welcome { slot: slot as u32, extra })
    }

    fn import(&self, slot: u32, region: u32, secret: u128) -> Result<Vec<Arc<OwnedFd>>> {
        let visitor = self.visitors.lock()[slot as usize].as_ref().map(|inbound| inbound.visitor).unwrap_or_default();
        let (id, fd) = self.shared.exports.import(slot, visitor, region, secret)?;
        self.shared.proxy.engine().regions().admit(id, slot);
        Ok(Vec::from_iter(fd))
    }

    fn release(&self, slot: u32, region: u32) {
        if self.shared.exports.holds.release(slot, region) {
            withdraw_later(&self.shared, region);
        }
    }

    fn revoke_acknowledged(&self, slot: u32, region: u32) {
        if self.shared.exports.holds.acknowledge(slot, region) {
            withdraw_later(&self.shared, region);
        }
    }

    fn data_stream(&self, slot: u32, stream: TcpStream) {
        if let Some(visitor) = &mut self.visitors.lock()[slot as usize]
            && std::mem::take(&mut visitor.awaits_stream)
            && let Err(error) = self.serve(slot, Carrier::Tcp(stream), visitor.channels)
        {
            log::warn!("serving a peer over tcp: {error}");
        }
    }

    fn inbound_closed(&self, slot: u32) {
        // This stops its queue pairs, before its regions are free for other agents.
        self.visitors.lock()[slot as usize] = None;
        self.shared.proxy.engine().close_inbound(slot);
        self.shared
            .exports
            .holds
            .forget_session(slot)
            .into_iter()
            .for_each(|region| withdraw_later(&self.shared, region));
    }

    fn revoked(&self, outbound: u64, region: u32) {
        self.later(outbound, move |session| session.revoke(region));
    }

    fn beat(&self, outbound: u64) {
        self.shared.rdma.iter().flat_map(|rdma| &rdma.mlx5).for_each(|pool| pool.beat(outbound));
    }

    fn outbound_lost(&self, outbound: u64, error: Error) {
        // The end of the control connection can overtake the peer's last replies.
        if !is_silence(&error) && self.shared.proxy.engine().end_outbound(outbound, &error) {
            return;
        }
        // Waiters learn of it at once, even while the errand thread is held up in the driver.
        self.shared.stop_outbound(outbound);
        self.later(outbound, move |session| session.lose(error));
    }
}

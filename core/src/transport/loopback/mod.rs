//! The `loopback` path: active messages between two contexts of one process.

mod link;
mod pipe;

use std::fmt;
use std::sync::Arc;

use self::link::LoopbackLink;
use super::am;
use super::interface::{Caps, Connecting, Endpoint, Inbound, Opening, Provider, Transport};
use crate::proto::error::Attempt;
use crate::proxy::Proxy;
use crate::sys::rendezvous::{OfferGuard, Rendezvous};
use crate::{Error, Path, Status};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Loopback,
    caps: Caps::ACTIVE_MESSAGES.union(Caps::SAME_PROCESS),
    mode: |config| config.loopback,
    open: |env| Ok(Box::new(LoopbackTransport { proxy: env.queues.proxy.clone() })),
    probe: |_, _| Ok("queued requests between ranks of one process, with faults for testing".into()),
};

/// The responders' ends of the links that are being made. The hello is the token of one.
static RESPONDER_ENDS: Rendezvous<LoopbackLink> = Rendezvous::new();

struct LoopbackTransport {
    proxy: Arc<Proxy>,
}

impl Transport for LoopbackTransport {
    unsafe fn connect(&self, _slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        let (link, responder_end) = LoopbackLink::pair();
        let offer = RESPONDER_ENDS.offer(responder_end)?;
        Ok((offer.token.into(), Box::new(LoopbackConnecting { link, _offer: offer })))
    }

    fn accept(&self, slot: u32, channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        let stranger = || Error::new(Status::Unreachable, "it does not offer loopback to this peer");
        let link = RESPONDER_ENDS.take(hello).ok_or_else(stranger)?;
        Ok((Vec::new(), Box::new(am::serve(link, &self.proxy, slot, channels))))
    }
}

impl fmt::Display for LoopbackTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("rings in this process's memory")
    }
}

struct LoopbackConnecting {
    link: LoopbackLink,
    _offer: OfferGuard<LoopbackLink>,
}

impl Connecting for LoopbackConnecting {
    fn finish(self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>> {
        Ok(am::connect(self.link, opening)?)
    }
}

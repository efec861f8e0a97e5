//! Active messages: WQEs travel as frames, and the target's proxy carries them out. A path that has an ordered,
//! reliable stream implements [`Link`], and gets both ends of a session from here.

mod framing;
mod initiator;
mod payload;
mod replies;
mod responder;
mod updater;

use std::sync::Arc;

use self::initiator::Initiator;
use self::responder::Responder;
use self::updater::Updater;
use super::fault_injector::{FaultInjector, Faults};
use super::interface::{Endpoint, Inbound, Opening, RemoteAccess, RemoteRegion};
use super::link::Link;
use super::proxied::ProxiedEndpoint;
use crate::Result;
use crate::proxy::{Proxy, SessionToken};

/// Opens a peer slot's send queues, and has the proxy send their WQEs over `link`.
pub(crate) fn connect(link: impl Link + 'static, opening: Opening) -> Result<Box<dyn Endpoint>> {
    let faults = Faults::default();
    let mut link = Box::new(FaultInjector::new(link, &faults));
    link.set_waker(opening.queues.proxy.waker(SessionToken::outbound(opening.slot)));
    // A frame names a byte by its region's number, and by its distance from the 8-byte boundary before the region.
    let import = |region: &RemoteRegion| Ok(RemoteAccess::with_one_key(region.address % 16, region.number));
    let task = |queues, errors| Initiator::new(link, queues, errors);
    ProxiedEndpoint::open(opening, |_| Ok(Default::default()), Default::default(), task, import, Some(faults))
}

/// A peer whose requests the proxy serves until this is dropped.
pub(crate) struct ServedPeer {
    proxy: Arc<Proxy>,
    slot: u32,
}

/// Has the proxy carry out the requests that come over `link`, from a peer with so many channels.
pub(crate) fn serve(mut link: impl Link + 'static, proxy: &Arc<Proxy>, slot: u32, channels: u32) -> ServedPeer {
    let token = SessionToken::inbound(slot);
    link.set_waker(proxy.waker(token));
    let updater = Updater::new(proxy.take_nic_atomics(slot));
    proxy.add_task(token, Box::new(Responder::new(Box::new(link), slot, channels, proxy.reply_buffers, updater)));
    ServedPeer { proxy: proxy.clone(), slot }
}

impl Inbound for ServedPeer {}

impl Drop for ServedPeer {
    fn drop(&mut self) {
        self.proxy.remove_inbound(self.slot);
    }
}

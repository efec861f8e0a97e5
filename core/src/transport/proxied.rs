//! The endpoint of every path whose send queues the proxy consumes.

use std::sync::Arc;

use peal_device::internals::descriptor::MAX_RAILS;

use super::fault_injector::Faults;
use super::interface::{Endpoint, Opening, RemoteAccess, RemoteRegion, SendQueues};
use crate::proto::layout::OtherRails;
use crate::proxy::{ClosedTask, ErrorSink, Proxy, ProxyTask, SessionToken, SqReader};
use crate::queues::{ConsumerEnd, QueueSet};
use crate::sys::sync::Mutex;
use crate::{Error, Result};

type Importer = dyn Fn(&RemoteRegion) -> Result<RemoteAccess> + Send + Sync;

pub(super) struct ProxiedEndpoint {
    proxy: Arc<Proxy>,
    /// `None` once it is closed, because the slot may then be another peer's.
    slot: Mutex<Option<u32>>,
    import: Box<Importer>,
    faults: Option<Faults>,
}

impl ProxiedEndpoint {
    /// Opens the slot's send queues in host memory, and has the proxy run the `task` that is made from them.
    /// `results_lkeys` gives, by channel, the lkeys of a side's cells for the old values of atomics.
    pub fn open<T: ProxyTask + 'static>(
        opening: Opening,
        results_lkeys: impl Fn(&Arc<QueueSet>) -> Result<[u32; MAX_RAILS]>,
        other_rails: OtherRails,
        task: impl FnOnce(Vec<SqReader>, ErrorSink) -> T,
        import: impl Fn(&RemoteRegion) -> Result<RemoteAccess> + Send + Sync + 'static,
        faults: Option<Faults>,
    ) -> Result<Box<dyn Endpoint>> {
        let Opening { slot, queues: SendQueues { sides, proxy, first_index }, peer_inbox, errors, .. } = opening;
        let mut readers = Vec::new();
        for side in sides.iter() {
            let peer_inbox = if side.is_on_gpu() { peer_inbox } else { std::ptr::null() };
            // SAFETY: an opening follows `Transport::connect`, so no thread can post to the slot, and its inbox
            // outlasts the slot's use.
            unsafe { side.open_for_proxy(slot, *first_index, peer_inbox, results_lkeys(side)?, other_rails) }?;
            let reader = |channel| SqReader::new(ConsumerEnd::new(side, slot, channel), *first_index);
            readers.extend(side.channels().map(reader));
        }
        proxy.add_task(SessionToken::outbound(slot), Box::new(task(readers, errors)));
        Ok(Box::new(Self { proxy: proxy.clone(), slot: Mutex::new(Some(slot)), import: Box::new(import), faults }))
    }
}

impl Endpoint for ProxiedEndpoint {
    fn import(&self, region: &RemoteRegion) -> Result<RemoteAccess> {
        (self.import)(region)
    }

    fn fail(&self) {
        if let Some(slot) = *self.slot.lock() {
            self.proxy.close_task(SessionToken::outbound(slot));
        }
    }

    fn peer_ended(&self, cause: &Error) -> bool {
        self.slot.lock().inspect(|&slot| self.proxy.peer_ended(SessionToken::outbound(slot), cause.clone())).is_some()
    }

    fn faults(&self) -> Option<&Faults> {
        self.faults.as_ref()
    }

    fn close(&self) -> Option<ClosedTask> {
        self.proxy.remove_outbound(self.slot.lock().take()?)
    }
}

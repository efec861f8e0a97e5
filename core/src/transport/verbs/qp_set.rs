//! One end of a session's queue pairs (QPs) on one NIC.

use std::sync::Arc;

use crate::transport::ib::{Access, CompletionQueue, IbDomain, QueuePair, RailInfo, Route};
use crate::{Error, Result};

/// The requests that an outbound queue pair holds.
pub(crate) const DEPTH: u32 = 256;

/// Dropping it destroys the QPs, which stops them.
pub(crate) struct QpSet {
    pub pairs: Vec<QueuePair>,
    pub completions: Arc<CompletionQueue>,
    pub ib: Arc<IbDomain>,
}

impl QpSet {
    /// So many QPs that each hold `depth` requests.
    pub fn new(ib: &Arc<IbDomain>, count: u32, depth: u32) -> Result<Self> {
        let make = || {
            let completions = CompletionQueue::new(ib.nic.device(), count * depth)?;
            let pairs = (0..count).map(|_| QueuePair::new(&ib.nic, &completions, depth)).collect::<Result<_>>()?;
            Ok(Self { pairs, completions, ib: ib.clone() })
        };
        make().map_err(|error: Error| error.during(format_args!("making {count} queue pairs (PEAL_CHANNELS)")))
    }

    /// What to send to the other end.
    pub fn info(&self) -> RailInfo {
        RailInfo { nic: self.ib.conn_info, qps: self.pairs.iter().map(QueuePair::qp_info).collect() }
    }

    /// Connects to the other end's QPs. With [`Access::Remote`] those may use this domain's memory.
    pub fn connect(&self, theirs: &RailInfo, access: Access) -> Result<Route> {
        let route = self.ib.nic.port.route_to(&theirs.nic.port)?;
        self.pairs.iter().zip(&theirs.qps).try_for_each(|(pair, &peer)| pair.connect(&route, peer, access))?;
        Ok(route)
    }
}

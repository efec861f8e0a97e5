//! Completion queues and reliable-connection queue pairs.

use std::io;
use std::sync::Arc;

use peal_device::internals::wqe::MAX_INLINE_BYTES;

use super::port::RETRIES;
use super::{Access, IbDevice, Nic, OwnedVerbs, QpInfo, Route, random_psn};
use crate::Result;
use crate::sys::ibverbs::ObjectKind;
use crate::sys::ibverbs::abi::{self, QpAttributes};

/// Packet sequence numbers and queue pair numbers have 24 bits.
const FIELD_MASK: u32 = (1 << 24) - 1;

/// A completion queue.
pub struct CompletionQueue {
    queue: OwnedVerbs,
    _device: Arc<IbDevice>,
}

impl CompletionQueue {
    /// One with room for at least this many completions.
    pub fn new(device: &Arc<IbDevice>, entries: u32) -> Result<Arc<Self>> {
        // SAFETY: the device is open.
        let raw = unsafe { device.verbs().create_cq(device.raw(), entries) }?;
        Ok(Arc::new(Self {
            queue: OwnedVerbs::new(device.verbs(), ObjectKind::CompletionQueue, raw),
            _device: device.clone(),
        }))
    }

    /// Takes the completions that are there, as many as fit.
    pub fn poll<'a>(&self, room: &'a mut [abi::WorkCompletion]) -> io::Result<&'a [abi::WorkCompletion]> {
        // SAFETY: the queue is ours.
        let count = unsafe { self.queue.verbs.poll_cq(self.queue.raw, room) }?;
        Ok(&room[..count])
    }
}

/// One end of a reliable connection. It receives no messages: peers only write, read and do atomics.
pub struct QueuePair {
    pair: OwnedVerbs,
    _completions: Arc<CompletionQueue>,
    nic: Nic,
    qp_info: QpInfo,
}

impl QueuePair {
    /// An unconnected one that holds `depth` requests.
    pub fn new(nic: &Nic, completions: &Arc<CompletionQueue>, depth: u32) -> Result<Self> {
        let verbs = nic.device().verbs();
        let capacity = abi::QpCapacity {
            max_send_wr: depth,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: MAX_INLINE_BYTES,
        };
        // SAFETY: the domain and the queue are live, and are kept so.
        let (raw, number) = unsafe { verbs.create_qp(nic.domain.raw(), completions.queue.raw, capacity) }?;
        let pair = OwnedVerbs::new(verbs, ObjectKind::QueuePair, raw);
        let qp_info = QpInfo { number: number.into(), psn: random_psn() };
        Ok(Self { pair, _completions: completions.clone(), nic: nic.clone(), qp_info })
    }

    /// What to tell the other end.
    pub fn qp_info(&self) -> QpInfo {
        self.qp_info
    }

    /// Connects a new queue pair. With [`Access::Remote`] the other end may use this domain's memory.
    pub fn connect(&self, route: &Route, peer: QpInfo, access: Access) -> Result<()> {
        let port = &self.nic.port;
        let attributes = QpAttributes {
            port_num: port.number,
            pkey_index: port.pkey_index,
            qp_access_flags: access.flags(),
            ah_attr: route.vector,
            path_mtu: route.mtu.into(),
            dest_qp_num: peer.number.get() & FIELD_MASK,
            rq_psn: peer.psn.get() & FIELD_MASK,
            max_dest_rd_atomic: port.address.responder_depth,
            min_rnr_timer: 12,
            sq_psn: self.qp_info.psn.get(),
            timeout: port.ack_timeout,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            max_rd_atomic: route.read_depth,
            ..Default::default()
        };
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN;
        let retries = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        self.enter(abi::QPS_INIT, attributes, abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS)?;
        self.enter(
            abi::QPS_RTR,
            attributes,
            path | abi::QP_RQ_PSN | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER,
        )
        .map_err(|error| error.during("finding a route to the peer's NIC"))?;
        self.enter(abi::QPS_RTS, attributes, retries | abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC)
    }

    fn enter(&self, qp_state: u32, attributes: QpAttributes, mask: u32) -> Result<()> {
        let attributes = QpAttributes { qp_state, ..attributes };
        // SAFETY: the queue pair is ours.
        unsafe { self.pair.verbs.modify_qp(self.pair.raw, &attributes, mask | abi::QP_STATE) }
    }

    /// Posts requests with one call, each with the segment of the same position. After an error some may be posted.
    ///
    /// # Safety
    /// The bytes of every inline segment are readable. Other segments are for the NIC to check.
    pub unsafe fn post(&self, requests: &mut [abi::SendRequest], segments: &mut [abi::Segment]) -> io::Result<()> {
        let mut next = std::ptr::null_mut();
        for (request, segment) in requests.iter_mut().zip(segments).rev() {
            // To a NIC, a segment of no bytes would mean 2 GiB.
            (request.num_sge, request.sg_list, request.next) = (u32::from(segment.length != 0), segment, next);
            next = request;
        }
        if next.is_null() {
            return Ok(());
        }
        // SAFETY: the QP is ours, the chain was just linked, and the bytes of inline segments are readable.
        unsafe { self.pair.verbs.post_send(self.pair.raw, next) }
    }
}

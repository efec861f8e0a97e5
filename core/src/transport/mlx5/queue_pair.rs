//! A reliable-connection queue pair (QP) with a collapsed completion queue (CQ).

use std::sync::Arc;
use std::time::{Duration, Instant};

use peal_device::internals::sys::{Order, Word32};
use peal_device::internals::wqe::{self, Completion, MAX_REQUEST_BYTES, Syndrome};

use super::rings::Rings;
use crate::proto::devx::buffers::QpBuffers;
use crate::proto::devx::command::{self, DevxCommand, PrimaryPath, QpParams, Short};
use crate::proto::devx::field::{Field, create_cq_out, create_qp_out};
use crate::sys::mlx5dv::library::{OwnedDevx, check, made, with_reply};
use crate::transport::ib::{Access, ConnFlags, QpInfo, RailInfo, Route, random_psn};
use crate::{Error, Result, Status};

/// Packet sequence numbers and queue pair numbers have 24 bits.
const FIELD_MASK: u32 = (1 << 24) - 1;
/// The bits of a RoCE v2 source port that are free.
const PORT_MASK: u32 = 0x3fff;

pub(super) struct DevxQp {
    pair: OwnedDevx,
    /// The CQ, and its number.
    completions: Arc<(OwnedDevx, u32)>,
    pub qp_info: QpInfo,
    /// Its index in `rings`.
    pub index: u32,
    pub rings: Arc<Rings>,
}

fn create(rings: &Rings, name: &str, body: &DevxCommand, number: Field) -> Result<(OwnedDevx, u32)> {
    let (library, mut reply) = (rings.adapter.library, Short::default());
    // SAFETY: the context is open, the lengths are those of the buffers, and the caller keeps the rings.
    let raw = unsafe {
        (library.obj_create)(rings.adapter.context(), body.as_ptr(), body.len(), reply.as_mut_ptr(), reply.len())
    };
    let raw = made(name, raw).map_err(|error| with_reply(error, &reply))?;
    Ok((OwnedDevx { raw, destroy: library.obj_destroy }, number.get(&reply) as u32))
}

impl DevxQp {
    /// An unconnected one, with a CQ of its own.
    pub fn new(rings: &Arc<Rings>, index: u32) -> Result<Self> {
        let body = rings.buffers(index).create_cq(rings.adapter.uar.page_id, rings.adapter.event_queue);
        Self::on(rings, index, Arc::new(create(rings, "CREATE_CQ", &body, create_cq_out::CQN)?))
    }

    /// Another in the same rings, which shares this one's CQ. Neither may post.
    pub fn beside(&self, index: u32) -> Result<Self> {
        Self::on(&self.rings, index, self.completions.clone())
    }

    fn on(rings: &Arc<Rings>, index: u32, completions: Arc<(OwnedDevx, u32)>) -> Result<Self> {
        let (adapter, buffers) = (&rings.adapter, rings.buffers(index));
        let body =
            buffers.create_qp(adapter.uar.page_id, adapter.domain_number, completions.1, adapter.features.ts_format);
        let (pair, number) = create(rings, "CREATE_QP", &body, create_qp_out::QPN)?;
        let qp_info = QpInfo { number: number.into(), psn: random_psn() };
        Ok(Self { pair, completions, qp_info, index, rings: rings.clone() })
    }

    pub fn number(&self) -> u32 {
        self.qp_info.number.get()
    }

    pub fn buffers(&self) -> QpBuffers {
        self.rings.buffers(self.index)
    }

    /// The low 16 bits of the count of finished WQEs, or why one failed.
    pub fn finished(&self) -> Result<Result<u16, Syndrome>> {
        // SAFETY: that is this QP's CQE.
        unsafe { self.rings.inspect(self.buffers().sq().completion, Completion::finished) }
    }

    /// Whether all that was rung has finished or failed.
    fn is_idle(&self) -> Result<bool> {
        let read = |record: &Word32| wqe::recorded(record.load(Order::SysRelaxed));
        // SAFETY: that is this QP's doorbell record.
        let db_index = unsafe { self.rings.inspect(self.buffers().sq().record, read) }?;
        Ok(self.finished()?.ok().is_none_or(|finished| finished == db_index))
    }

    /// Waits until the QP is idle or `is_lost`, and says whether that came before the deadline.
    pub fn wait_until_idle(&self, deadline: Instant, is_lost: impl Fn() -> bool) -> Result<bool> {
        loop {
            // Read the clock before the poll, so that a descheduled thread does not report a false timeout.
            let is_late = Instant::now() > deadline;
            match is_lost() || self.is_idle()? {
                false if !is_late => std::thread::sleep(Duration::from_micros(100)),
                is_idle => return Ok(is_idle),
            }
        }
    }

    fn connect(
        &self,
        route: &Route,
        mut primary_path: PrimaryPath,
        (peer, flags): (QpInfo, ConnFlags),
        access: Access,
    ) -> Result<()> {
        if let PrimaryPath::Roce { udp_source_port: port @ 1.., .. } = &mut primary_path {
            // Switches hash the UDP source port to choose a link, so this spreads the channels over links.
            *port ^= (self.number() & PORT_MASK) as u16;
        }
        let adapter = &self.rings.adapter;
        let port = &adapter.ib.nic.port;
        let connection = QpParams {
            qp: self.number(),
            psn: self.qp_info.psn.get(),
            peer_qp: peer.number.get() & FIELD_MASK,
            peer_psn: peer.psn.get() & FIELD_MASK,
            port: port.number,
            service_level: port.service_level,
            primary_path,
            mtu: route.mtu,
            ack_timeout: port.ack_timeout,
            initiator_depth: route.read_depth,
            responder_depth: port.address.responder_depth,
            grants_access: access == Access::Remote,
            pkey_index: port.pkey_index,
            is_out_of_order: (flags & adapter.conn_info.flags).contains(ConnFlags::OUT_OF_ORDER),
            // Left alone, the firmware may put all of them on one link.
            lag_port: self.index.checked_rem(adapter.features.lag_ports.into()).map_or(0, |link| link as u8 + 1),
        };
        connection.commands().iter().try_for_each(|(name, body)| self.modify(name, body))
    }

    /// Moves the QP to the error state. Each WQE, posted now or later, ends with an error CQE.
    pub fn fail(&self) -> Result<()> {
        self.modify("2ERR_QP", &command::fail(self.number()))
    }

    /// Resets the QP from any state, and drops its WQEs. It can then be connected again.
    pub fn reset(&mut self) -> Result<()> {
        self.qp_info.psn = random_psn();
        self.modify("2RST_QP", &command::reset(self.number()))
    }

    fn modify(&self, name: &str, body: &[u8]) -> Result<()> {
        let (modify, mut reply) = (self.rings.adapter.library.obj_modify, Short::default());
        // SAFETY: the queue pair is ours, and the lengths are those of the buffers.
        let code = unsafe { modify(self.pair.raw, body.as_ptr(), body.len(), reply.as_mut_ptr(), reply.len()) };
        check(name, code).map_err(|error| with_reply(error, &reply))
    }
}

/// What to send to the other end of these QPs, which are on one NIC.
pub(super) fn rail_info(pairs: &[&DevxQp]) -> RailInfo {
    RailInfo { nic: pairs[0].rings.adapter.conn_info, qps: pairs.iter().map(|pair| pair.qp_info).collect() }
}

/// Connects new or reset QPs of one NIC to as many of a peer's. With [`Access::Remote`] those may use this domain's memory.
pub(super) fn connect_all(pairs: &[&DevxQp], theirs: &RailInfo, access: Access) -> Result<()> {
    let adapter = &pairs[0].rings.adapter;
    let route = adapter.ib.nic.port.route_to(&theirs.nic.port)?;
    if route.max_message < MAX_REQUEST_BYTES {
        return Err(Error::new(Status::Unreachable, "the peer's longest request is under 1 GiB"));
    }
    let primary_path = adapter.resolve(&route)?;
    pairs
        .iter()
        .zip(&theirs.qps)
        .try_for_each(|(pair, &peer)| pair.connect(&route, primary_path, (peer, theirs.nic.flags), access))
}

/// Resets them all. One that cannot be reset is destroyed instead, which stops it too.
pub(super) fn reset_all(pairs: &mut Vec<DevxQp>) {
    pairs.retain_mut(|pair| pair.reset().inspect_err(|error| log::warn!("giving up a queue pair: {error}")).is_ok());
}

/// What the syndrome of an error CQE means to a person.
pub(super) fn explain(syndrome: Syndrome) -> Error {
    const FLUSHED: Syndrome = Syndrome(0x05);
    let why = match syndrome {
        Syndrome::RETRIES_EXCEEDED => "the peer's NIC does not answer",
        Syndrome::REMOTE_ACCESS => "the peer's NIC refused a request: its region is gone, or does not hold that range",
        Syndrome::LOCAL_PROTECTION => "the NIC cannot reach a local region; was it deregistered before a flush?",
        FLUSHED => "a request failed, and the NIC's report of why was overwritten by those of the requests behind it",
        _ => "the NIC could not carry out a request",
    };
    Error::new(syndrome.status(), format_args!("{why} (syndrome {:#04x})", syndrome.0))
}

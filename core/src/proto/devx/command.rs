//! The firmware commands that make and connect a queue pair.

use peal_device::internals::wqe::MAX_REQUEST_BYTES;

use super::field::{
    ads, cqc, create_cq_in, create_qp_in, init2rtr_qp_in as transition, qpc, query_hca_cap_in,
    query_hca_vport_context_in,
};

/// The body of a command that carries a context.
pub type DevxCommand = [u8; 272];
/// The body of a command with no context, and the reply to any command but a query.
pub type Short = [u8; 16];

const QUERY_HCA_CAP: u16 = 0x100;
const CREATE_CQ: u16 = 0x400;
const CREATE_QP: u16 = 0x500;
const RST2INIT_QP: u16 = 0x502;
const INIT2RTR_QP: u16 = 0x503;
const RTR2RTS_QP: u16 = 0x504;
const TO_ERR_QP: u16 = 0x507;
const TO_RST_QP: u16 = 0x50a;
const QUERY_HCA_VPORT_CONTEXT: u16 = 0x762;
const QUERY_LAG: u16 = 0x842;

const MIGRATED: u8 = 3;
const NO_RECEIVE_QUEUE: u8 = 3;
/// The eight-byte atomics of InfiniBand, and no masked ones.
const STANDARD_ATOMICS: u8 = 1;
const RETRIES: u8 = 7;
const RNR_TIMER: u8 = 12;
const OPTPAR_LAG_TX_AFFINITY: u32 = 1 << 15;

fn begin<const LEN: usize>(opcode: u16) -> [u8; LEN] {
    let mut body = [0; LEN];
    query_hca_cap_in::OPCODE.set(&mut body, opcode);
    body
}

/// An offset in a umem, which is memory that the firmware knows by number.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct UmemOffset {
    pub umem: u32,
    pub offset: u64,
}

/// A collapsed CQ: it has one CQE, which each completion overwrites.
pub fn create_cq(entry: UmemOffset, record: UmemOffset, uar_page: u32, event_queue: u32) -> DevxCommand {
    let mut body = begin(CREATE_CQ);
    let context = create_cq_in::CONTEXT.part(&mut body);
    for flag in [cqc::COLLAPSED, cqc::IGNORE_OVERRUN, cqc::DBR_UMEM_VALID] {
        flag.set(context, true);
    }
    cqc::DBR_UMEM_ID.set(context, record.umem);
    cqc::DBR_ADDR.set(context, record.offset);
    cqc::UAR_PAGE.set(context, uar_page);
    cqc::EQN.set(context, event_queue);
    create_cq_in::UMEM_ID.set(&mut body, entry.umem);
    create_cq_in::UMEM_OFFSET.set(&mut body, entry.offset);
    create_cq_in::UMEM_VALID.set(&mut body, true);
    body
}

/// A reliable-connection queue pair with no receive queue.
pub fn create_qp(
    ring: UmemOffset,
    depth: u32,
    record: UmemOffset,
    uar_page: u32,
    domain: u32,
    cq: u32,
    ts_format: u8,
) -> DevxCommand {
    let mut body = begin(CREATE_QP);
    let context = create_qp_in::CONTEXT.part(&mut body);
    qpc::PD.set(context, domain);
    qpc::LOG_SQ_SIZE.set(context, depth.ilog2());
    qpc::UAR_PAGE.set(context, uar_page);
    qpc::CQN_SND.set(context, cq);
    qpc::TS_FORMAT.set(context, ts_format);
    qpc::RQ_TYPE.set(context, NO_RECEIVE_QUEUE);
    qpc::DBR_UMEM_VALID.set(context, true);
    qpc::DBR_UMEM_ID.set(context, record.umem);
    qpc::DBR_ADDR.set(context, record.offset);
    create_qp_in::UMEM_ID.set(&mut body, ring.umem);
    create_qp_in::UMEM_OFFSET.set(&mut body, ring.offset);
    create_qp_in::UMEM_VALID.set(&mut body, true);
    body
}

fn about(qp: u32, opcode: u16) -> Short {
    let mut body = begin(opcode);
    transition::QPN.set(&mut body, qp);
    body
}

/// Stops a queue pair in any state, and takes its indices back to 0.
pub fn reset(qp: u32) -> Short {
    about(qp, TO_RST_QP)
}

/// Moves a QP to the error state, in which each WQE ends with an error CQE.
pub fn fail(qp: u32) -> Short {
    about(qp, TO_ERR_QP)
}

/// The fields of the global route header (GRH), which RoCE always has.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Global {
    pub gid: [u8; 16],
    pub source_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

/// How packets find the other end.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum PrimaryPath {
    InfiniBand { lid: u16, global: Option<Global> },
    Roce { mac: [u8; 6], udp_source_port: u16, global: Global },
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct QpParams {
    pub qp: u32,
    pub psn: u32,
    pub peer_qp: u32,
    pub peer_psn: u32,
    pub port: u8,
    pub service_level: u8,
    pub primary_path: PrimaryPath,
    /// `IBV_MTU_*`
    pub mtu: u8,
    /// The ACK timeout is 4.096 µs times two to this power.
    pub ack_timeout: u8,
    /// How many reads and atomics this end may have under way, and how many it serves at once.
    pub initiator_depth: u8,
    pub responder_depth: u8,
    /// Whether the other end may write, read and do atomics.
    pub grants_access: bool,
    pub pkey_index: u16,
    /// Whether to ask that reads and writes may arrive out of order, so that switches can route them adaptively.
    /// Otherwise the firmware chooses.
    pub is_out_of_order: bool,
    /// The link of a bond that its packets leave by, counted from 1; or 0.
    pub lag_port: u8,
}

impl QpParams {
    /// The commands that take a queue pair from reset to ready to send, with their names.
    pub fn commands(&self) -> [(&'static str, DevxCommand); 3] {
        let to_init = self.transition(RST2INIT_QP, |context| {
            qpc::PM_STATE.set(context, MIGRATED);
            ads::PORT.set(qpc::PATH.part(context), self.port);
            ads::PKEY_INDEX.set(qpc::PATH.part(context), self.pkey_index);
        });
        let mut to_receive = self.transition(INIT2RTR_QP, |context| {
            qpc::MTU.set(context, self.mtu);
            qpc::LOG_MSG_MAX.set(context, MAX_REQUEST_BYTES.ilog2());
            qpc::REMOTE_QPN.set(context, self.peer_qp);
            qpc::NEXT_RCV_PSN.set(context, self.peer_psn);
            qpc::LOG_RRA_MAX.set(context, self.responder_depth.max(1).ilog2());
            qpc::MIN_RNR_NAK.set(context, RNR_TIMER);
            qpc::DP_ORDERING_0.set(context, self.is_out_of_order);
            qpc::LAG_TX_PORT_AFFINITY.set(context, self.lag_port);
            self.describe_path(qpc::PATH.part(context));
        });
        transition::OPT_PARAM_MASK.set(&mut to_receive, if self.lag_port == 0 { 0 } else { OPTPAR_LAG_TX_AFFINITY });
        let to_send = self.transition(RTR2RTS_QP, |context| {
            qpc::NEXT_SEND_PSN.set(context, self.psn);
            qpc::LOG_SRA_MAX.set(context, self.initiator_depth.max(1).ilog2());
            qpc::RETRY_COUNT.set(context, RETRIES);
            qpc::RNR_RETRY.set(context, RETRIES);
            ads::ACK_TIMEOUT.set(qpc::PATH.part(context), self.ack_timeout);
        });
        [("RST2INIT_QP", to_init), ("INIT2RTR_QP", to_receive), ("RTR2RTS_QP", to_send)]
    }

    fn transition(&self, opcode: u16, fill: impl FnOnce(&mut [u8])) -> DevxCommand {
        let mut body = begin(opcode);
        transition::QPN.set(&mut body, self.qp);
        let context = transition::CONTEXT.part(&mut body);
        // Drivers differ in which transition grants these rights, so every transition sets them.
        qpc::ATOMIC_MODE.set(context, STANDARD_ATOMICS);
        for right in [qpc::REMOTE_READ, qpc::REMOTE_WRITE, qpc::REMOTE_ATOMIC] {
            right.set(context, self.grants_access);
        }
        fill(context);
        body
    }

    fn describe_path(&self, path: &mut [u8]) {
        ads::PORT.set(path, self.port);
        let global = match self.primary_path {
            PrimaryPath::InfiniBand { lid, global } => {
                ads::RLID.set(path, lid);
                ads::SL.set(path, self.service_level);
                ads::GRH.set(path, global.is_some());
                ads::TCLASS.set(path, global.map_or(0, |global| global.traffic_class));
                global
            }
            PrimaryPath::Roce { mac: [a, b, low @ ..], udp_source_port, global } => {
                ads::RMAC_HIGH.set(path, u16::from_be_bytes([a, b]));
                ads::RMAC_LOW.set(path, u32::from_be_bytes(low));
                ads::UDP_SPORT.set(path, udp_source_port);
                ads::ETH_PRIO.set(path, self.service_level & 7);
                ads::DSCP.set(path, global.traffic_class >> 2);
                Some(global)
            }
        };
        if let Some(global) = global {
            ads::RGID.part(path).copy_from_slice(&global.gid);
            ads::SRC_ADDR_INDEX.set(path, global.source_index);
            ads::HOP_LIMIT.set(path, global.hop_limit);
        }
    }
}

/// Asks what one page of the NIC's capabilities is set to.
pub fn query_capabilities(page: u16) -> Short {
    let mut body = begin(QUERY_HCA_CAP);
    query_hca_cap_in::OP_MOD.set(&mut body, page << 1 | 1);
    body
}

/// Asks whether the NIC's links are bonded.
pub fn query_lag() -> Short {
    begin(QUERY_LAG)
}

/// Asks for an InfiniBand port's context.
pub fn query_port(port: u8) -> Short {
    let mut body = begin(QUERY_HCA_VPORT_CONTEXT);
    query_hca_vport_context_in::PORT.set(&mut body, port & 0xf);
    body
}

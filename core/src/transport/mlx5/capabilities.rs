//! What a NIC says that it can do.

use peal_device::internals::wqe::MAX_REQUEST_BYTES;

use crate::Result;
use crate::proto::devx::command;
use crate::proto::devx::field::{
    atomic_caps, cmd_hca_cap, hca_vport_context, lagc, query_hca_cap_out, query_hca_vport_context_out, query_lag_out,
    roce_cap,
};
use crate::sys::mlx5dv::library::{Mlx5Library, check, with_reply};
use crate::transport::ib::{IbDevice, Nic};

const GENERAL: u16 = 0;
const ATOMICS: u16 = 3;
const ROCE: u16 = 4;

fn ask<const LEN: usize>(
    library: &Mlx5Library,
    device: &IbDevice,
    name: &str,
    query: command::Short,
) -> Result<[u8; LEN]> {
    let mut reply = [0; LEN];
    // SAFETY: the device is open, and both lengths are those of the buffers.
    let code =
        unsafe { (library.general_cmd)(device.raw().as_ptr(), query.as_ptr(), query.len(), reply.as_mut_ptr(), LEN) };
    check(name, code).map(|()| reply).map_err(|error| with_reply(error, &reply))
}

fn query(library: &Mlx5Library, device: &IbDevice, page: u16) -> Result<Vec<u8>> {
    let mut reply = ask::<{ 16 + 4096 }>(library, device, "QUERY_HCA_CAP", command::query_capabilities(page))?;
    Ok(query_hca_cap_out::CAPABILITY.part(&mut reply).to_vec())
}

/// Whether all of a NIC's keys have relaxed ordering.
pub(super) fn is_only_relaxed(library: &Mlx5Library, device: &IbDevice) -> Result<bool> {
    Ok(cmd_hca_cap::ONLY_RELAXED_ORDERING.get(&query(library, device, GENERAL)?) != 0)
}

/// Why a NIC cannot serve rings of this depth, if it cannot.
pub(super) fn why_unusable(library: &Mlx5Library, device: &IbDevice, depth: u32) -> Result<Option<&'static str>> {
    const SWAP_AND_ADD: u64 = 0b11;
    const EIGHT_BYTES: u64 = 1 << 3;
    const HOST_ORDER: u64 = 1;
    let (general, atomics) = (&query(library, device, GENERAL)?, &query(library, device, ATOMICS)?);
    let has_atomics = cmd_hca_cap::ATOMIC.get(general) != 0
        && atomic_caps::OPERATIONS.get(atomics) & SWAP_AND_ADD == SWAP_AND_ADD
        && atomic_caps::SIZES.get(atomics) & EIGHT_BYTES != 0;
    Ok(if cmd_hca_cap::LOG_MAX_QP_SZ.get(general) < depth.ilog2().into() {
        Some("its rings are shorter than PEAL_QUEUE_DEPTH")
    } else if cmd_hca_cap::LOG_MAX_MSG.get(general) < MAX_REQUEST_BYTES.ilog2().into() {
        Some("its longest request is under 1 GiB")
    } else if !has_atomics {
        Some("it has no eight-byte atomics")
    } else if atomic_caps::ENDIANNESS.get(atomics) != HOST_ORDER {
        Some("its atomics are big-endian, not in the host's byte order")
    } else {
        None
    })
}

/// What differs among NICs in the commands for a queue pair.
#[derive(Clone, Copy)]
pub(super) struct Features {
    /// 1, the default format, if the NIC has real-time timestamps: it may then lack format 0, the free-running one.
    pub ts_format: u8,
    /// Whether a queue pair can ask for reads and writes out of order, which on RoCE turns adaptive routing on.
    pub has_out_of_order: bool,
    /// On InfiniBand, a bit for each service level that is routed adaptively, if the firmware tells.
    pub ooo_sl_mask: Option<u16>,
    /// How many bonded links its queue pairs are to be spread over, or 0.
    pub lag_ports: u8,
}

impl Features {
    pub fn of(library: &Mlx5Library, nic: &Nic) -> Result<Self> {
        let (device, is_roce) = (nic.device(), nic.port.address.is_roce());
        let general = &query(library, device, GENERAL)?;
        let stamps = match cmd_hca_cap::ROCE.get(general) {
            0 => cmd_hca_cap::TS_FORMAT.get(general),
            _ => roce_cap::TS_FORMAT.get(&query(library, device, ROCE)?),
        };
        // A virtual function may be refused either of these queries, and loses nothing by that.
        let is_bonded = || {
            let reply = ask::<16>(library, device, "QUERY_LAG", command::query_lag());
            reply.is_ok_and(|mut reply| lagc::LAG_STATE.get(query_lag_out::CONTEXT.part(&mut reply)) != 0)
        };
        let ooo_sl_mask = || {
            let mut reply =
                ask::<528>(library, device, "QUERY_HCA_VPORT_CONTEXT", command::query_port(nic.port.number)).ok()?;
            Some(hca_vport_context::OOO_SL_MASK.get(query_hca_vport_context_out::CONTEXT.part(&mut reply)) as u16)
        };
        let has_affinity = is_roce && cmd_hca_cap::LAG_TX_PORT_AFFINITY.get(general) != 0 && is_bonded();
        Ok(Self {
            ts_format: (stamps != 0).into(),
            has_out_of_order: is_roce && cmd_hca_cap::DP_ORDERING_OOO_RW_RC.get(general) != 0,
            ooo_sl_mask: (!is_roce).then(ooo_sl_mask).flatten(),
            lag_ports: if has_affinity { cmd_hca_cap::NUM_LAG_PORTS.get(general) as u8 } else { 0 },
        })
    }
}

//! What a NIC says that it can do.

use peal_device::internals::wqe::MAX_REQUEST_BYTES;

use crate::Result;
use crate::proto::devx::command;
use crate::proto::devx::field::{atomic_caps, cmd_hca_cap, cmd_hca_cap_2, query_hca_cap_out, roce_cap};
use crate::sys::mlx5dv::library::{Mlx5Library, check, with_reply};
use crate::transport::ib::IbDevice;

const GENERAL: u16 = 0;
const ATOMICS: u16 = 3;
const ROCE: u16 = 4;
const GENERAL_2: u16 = 0x20;

fn query(library: &Mlx5Library, device: &IbDevice, page: u16) -> Result<Vec<u8>> {
    let (query, mut reply) = (command::query_capabilities(page), [0; 16 + 4096]);
    // SAFETY: the device is open, and both lengths are those of the buffers.
    let code = unsafe {
        (library.general_cmd)(device.raw().as_ptr(), query.as_ptr(), query.len(), reply.as_mut_ptr(), reply.len())
    };
    check("QUERY_HCA_CAP", code).map_err(|error| with_reply(error, &reply))?;
    Ok(query_hca_cap_out::CAPABILITY.part(&mut reply).to_vec())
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
    /// Whether a queue pair can demand that data is placed in order.
    pub can_force_order: bool,
}

impl Features {
    pub fn of(library: &Mlx5Library, device: &IbDevice) -> Result<Self> {
        let general = &query(library, device, GENERAL)?;
        let stamps = match cmd_hca_cap::ROCE.get(general) {
            0 => cmd_hca_cap::TS_FORMAT.get(general),
            _ => roce_cap::TS_FORMAT.get(&query(library, device, ROCE)?),
        };
        let can_force_order = cmd_hca_cap::HAS_SECOND_PAGE.get(general) != 0
            && cmd_hca_cap_2::DP_ORDERING_FORCE.get(&query(library, device, GENERAL_2)?) != 0;
        Ok(Self { ts_format: (stamps != 0).into(), can_force_order })
    }
}

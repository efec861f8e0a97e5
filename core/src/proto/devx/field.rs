//! Where the fields of firmware commands lie, under the names of Linux's `mlx5_ifc.h`.
//!
//! Bits count from the top of the first byte, and values are big-endian.
#![allow(missing_docs)]

/// A run of bits in one of the header's structures.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// The structure and the member, unless the header of Linux 6.1 calls these bits reserved.
    pub name: Option<(&'static str, &'static str)>,
    pub offset: usize,
    pub width: usize,
}

impl Field {
    /// Stores a value. It panics if that is too wide, since cutting it would name another object.
    pub fn set(self, bytes: &mut [u8], value: impl Into<u64>) {
        let value = value.into();
        assert!(self.width >= 64 || value >> self.width == 0, "{value:#x} does not fit {self:?}");
        for (place, bit) in (self.offset..self.offset + self.width).rev().enumerate() {
            let mask = 0x80 >> (bit % 8);
            bytes[bit / 8] = bytes[bit / 8] & !mask | if value >> place & 1 != 0 { mask } else { 0 };
        }
    }

    pub fn get(self, bytes: &[u8]) -> u64 {
        let bits = self.offset..self.offset + self.width;
        bits.fold(0, |value, bit| value << 1 | u64::from(bytes[bit / 8] >> (7 - bit % 8) & 1))
    }

    /// The bytes of a nested structure or an array.
    pub fn part(self, bytes: &mut [u8]) -> &mut [u8] {
        &mut bytes[self.offset / 8..][..self.width / 8]
    }
}

macro_rules! fields {
    ($($structure:ident { $($constant:ident $($member:literal)? = $offset:literal / $width:literal),+ $(,)? })+) => {
        $(pub mod $structure {
            use super::Field;
            $(pub const $constant: Field =
                Field { name: fields!(@name $structure $($member)?), offset: $offset, width: $width };)+
        })+

        /// Every field, for the test that compiles them against the header.
        pub const ALL: &[Field] = &[$($($structure::$constant),+),+];
    };
    (@name $structure:ident) => { None };
    (@name $structure:ident $member:literal) => { Some((stringify!($structure), $member)) };
}

fields! {
    query_hca_cap_in { OPCODE "opcode" = 0x0 / 16, OP_MOD "op_mod" = 0x30 / 16 }
    query_hca_cap_out {
        STATUS "status" = 0x0 / 8, SYNDROME "syndrome" = 0x20 / 32, CAPABILITY "capability" = 0x80 / 32768,
    }
    cmd_hca_cap {
        LOG_MAX_QP_SZ "log_max_qp_sz" = 0x88 / 8, LOG_MAX_MSG "log_max_msg" = 0x1c3 / 5, ATOMIC "atomic" = 0x21e / 1,
        ROCE "roce" = 0x21d / 1, TS_FORMAT "sq_ts_format" = 0x440 / 2,
        LAG_TX_PORT_AFFINITY "lag_tx_port_affinity" = 0x278 / 1, NUM_LAG_PORTS "num_lag_ports" = 0x27c / 4,
        DP_ORDERING_OOO_RW_RC = 0x1ca / 1, ONLY_RELAXED_ORDERING = 0x3a9 / 1,
    }
    query_lag_out { CONTEXT "ctx" = 0x40 / 64 }
    lagc { LAG_STATE "lag_state" = 0x1d / 3 }
    query_hca_vport_context_in { PORT "port_num" = 0x4c / 4 }
    query_hca_vport_context_out { CONTEXT "hca_vport_context" = 0x80 / 4096 }
    hca_vport_context { OOO_SL_MASK = 0x290 / 16 }
    roce_cap { TS_FORMAT "qp_ts_format" = 0x1e / 2 }
    atomic_caps {
        ENDIANNESS "atomic_req_8B_endianness_mode" = 0x40 / 2, OPERATIONS "atomic_operations" = 0x90 / 16,
        SIZES "atomic_size_qp" = 0xb0 / 16,
    }
    create_cq_in {
        CONTEXT "cq_context" = 0x80 / 512, UMEM_OFFSET = 0x280 / 64, UMEM_ID = 0x2c0 / 32,
        UMEM_VALID "cq_umem_valid" = 0x2e0 / 1,
    }
    create_cq_out { CQN "cqn" = 0x48 / 24 }
    cqc {
        DBR_UMEM_VALID "dbr_umem_valid" = 0x6 / 1, COLLAPSED "cc" = 0xb / 1, IGNORE_OVERRUN "oi" = 0xe / 1,
        DBR_UMEM_ID = 0x20 / 32, UAR_PAGE "uar_page" = 0x68 / 24, EQN "c_eqn_or_apu_element" = 0xa0 / 32,
        DBR_ADDR "dbr_addr" = 0x1c0 / 64,
    }
    create_qp_in {
        CONTEXT "qpc" = 0xc0 / 1856, UMEM_OFFSET = 0x800 / 64, UMEM_ID = 0x840 / 32,
        UMEM_VALID "wq_umem_valid" = 0x860 / 1,
    }
    create_qp_out { QPN "qpn" = 0x48 / 24 }
    init2rtr_qp_in { QPN "qpn" = 0x48 / 24, OPT_PARAM_MASK "opt_param_mask" = 0x80 / 32, CONTEXT "qpc" = 0xc0 / 1856 }
    qpc {
        PM_STATE "pm_state" = 0x13 / 2, PD "pd" = 0x28 / 24, MTU "mtu" = 0x40 / 3, LOG_MSG_MAX "log_msg_max" = 0x43 / 5,
        LOG_SQ_SIZE "log_sq_size" = 0x51 / 4, UAR_PAGE "uar_page" = 0x68 / 24, REMOTE_QPN "remote_qpn" = 0xa8 / 24,
        PATH "primary_address_path" = 0xc0 / 352, LOG_SRA_MAX "log_sra_max" = 0x388 / 3,
        RETRY_COUNT "retry_count" = 0x38d / 3, RNR_RETRY "rnr_retry" = 0x390 / 3,
        NEXT_SEND_PSN "next_send_psn" = 0x3c8 / 24, CQN_SND "cqn_snd" = 0x3e8 / 24,
        LOG_RRA_MAX "log_rra_max" = 0x488 / 3, ATOMIC_MODE "atomic_mode" = 0x48c / 4,
        REMOTE_READ "rre" = 0x490 / 1, REMOTE_WRITE "rwe" = 0x491 / 1, REMOTE_ATOMIC "rae" = 0x492 / 1,
        MIN_RNR_NAK "min_rnr_nak" = 0x4a3 / 5, NEXT_RCV_PSN "next_rcv_psn" = 0x4a8 / 24,
        DBR_ADDR "dbr_addr" = 0x500 / 64, RQ_TYPE "rq_type" = 0x565 / 3, DBR_UMEM_VALID "dbr_umem_valid" = 0x683 / 1,
        DBR_UMEM_ID = 0x720 / 32, TS_FORMAT "ts_format" = 0x58 / 2,
        DP_ORDERING_0 = 0x26 / 1, LAG_TX_PORT_AFFINITY "lag_tx_port_affinity" = 0x4 / 4,
    }
    ads {
        GRH "grh" = 0x28 / 1, RLID "rlid" = 0x30 / 16, ACK_TIMEOUT "ack_timeout" = 0x40 / 5,
        SRC_ADDR_INDEX "src_addr_index" = 0x48 / 8, HOP_LIMIT "hop_limit" = 0x58 / 8, TCLASS "tclass" = 0x64 / 8,
        RGID "rgid_rip" = 0x80 / 128, DSCP "dscp" = 0x10a / 6, UDP_SPORT "udp_sport" = 0x110 / 16,
        ETH_PRIO "eth_prio" = 0x121 / 3, SL "sl" = 0x124 / 4, PORT "vhca_port_num" = 0x128 / 8,
        RMAC_HIGH "rmac_47_32" = 0x130 / 16, RMAC_LOW "rmac_31_0" = 0x140 / 32, PKEY_INDEX "pkey_index" = 0x10 / 16,
    }
}

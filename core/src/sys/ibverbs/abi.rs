//! The structures and numbers of `infiniband/verbs.h` that peal uses, under the header's own field names.
//!
//! [`LAYOUT`] and [`CONSTANTS`] list them all, and a test compiles both against the header.
#![allow(missing_docs)]

use core::ffi::{c_int, c_void};
#[cfg(test)]
use core::mem::offset_of;

/// A C constant expression, and the value that peal takes it to have.
pub type Claim = (&'static str, usize);

#[cfg(test)]
const fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// A field marked `as` has another path in C. A struct marked `<=` is a prefix of the header's.
macro_rules! structs {
    ($(
        $(#[$meta:meta])*
        $name:ident $relation:tt $c:literal { $($field:ident $(as $path:literal)?: $type:ty),+ $(,)? }
    )+) => {
        $(
            #[doc = concat!("`", $c, "`")]
            #[repr(C)]
            #[derive(Clone, Copy)]
            $(#[$meta])*
            pub struct $name { $(pub $field: $type),+ }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a raw pointer or an optional function, or is made of them.
                    unsafe { core::mem::zeroed() }
                }
            }
        )+

        /// Every size and offset.
        #[cfg(test)]
        pub const LAYOUT: &[Claim] = &[$(
            (structs!(@size $relation $c), structs!(@claimed $relation $name)),
            $(
                (
                    concat!("offsetof(struct ", $c, ", ", structs!(@path $field $($path)?), ")"),
                    offset_of!($name, $field),
                ),
                (
                    concat!("sizeof(((struct ", $c, " *)0)->", structs!(@path $field $($path)?), ")"),
                    size_of_field(|all: &$name| &all.$field),
                ),
            )+
        )+];
    };
    (@path $field:ident) => { stringify!($field) };
    (@path $field:ident $path:literal) => { $path };
    (@size == $c:literal) => { concat!("sizeof(struct ", $c, ")") };
    (@size <= $c:literal) => { concat!("sizeof(struct ", $c, ") > 0") };
    (@claimed == $name:ident) => { size_of::<$name>() };
    (@claimed <= $name:ident) => { 1 };
}

macro_rules! constants {
    ($($name:ident = $value:expr),+; for tests: $($test_name:ident = $test_value:expr),+ $(,)?) => {
        $(pub const $name: u32 = $value;)+
        $(#[cfg(test)] pub const $test_name: u32 = $test_value;)+
        /// Every number.
        #[cfg(test)]
        pub const CONSTANTS: &[Claim] = &[
            $((concat!("IBV_", stringify!($name)), $name as usize),)+
            $((concat!("IBV_", stringify!($test_name)), $test_name as usize),)+
        ];
    };
}

pub type PollCq = unsafe extern "C" fn(*mut Cq, c_int, *mut WorkCompletion) -> c_int;
pub type PostSend = unsafe extern "C" fn(*mut Qp, *mut SendRequest, *mut *mut SendRequest) -> c_int;

structs! {
    IbvDevice == "ibv_device" {
        _ops: [usize; 2], node_type: u32, transport_type: u32,
        name: [u8; 64], dev_name: [u8; 64], dev_path: [u8; 256], ibdev_path: [u8; 256],
    }
    IbvContext <= "ibv_context" { device: *mut IbvDevice, ops: Ops }
    Pd == "ibv_pd" { context: *mut IbvContext, handle: u32 }
    Mr == "ibv_mr" {
        context: *mut IbvContext, pd: *mut Pd, addr: *mut c_void, length: usize, handle: u32, lkey: u32, rkey: u32,
    }
    Cq <= "ibv_cq" { context: *mut IbvContext }
    Qp <= "ibv_qp" {
        context: *mut IbvContext, qp_context: usize, pd: *mut Pd, send_cq: *mut Cq, recv_cq: *mut Cq, srq: usize,
        handle: u32, qp_num: u32,
    }
    DeviceAttributes == "ibv_device_attr" {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32, device_cap_flags: u32,
        max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32, max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee: u32, max_rdd: u32, max_mw: u32, max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32, max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32,
        max_ah: u32, max_fmr: u32, max_map_per_fmr: u32, max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    PortAttributes == "ibv_port_attr" {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32, max_msg_sz: u32,
        bad_pkey_cntr: u32, qkey_viol_cntr: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8, max_vl_num: u8,
        sm_sl: u8, subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, port_cap_flags2: u16,
    }
    #[repr(align(8))]
    GidEntry == "ibv_gid_entry" { gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    #[repr(align(8))]
    GlobalRoute == "ibv_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
    }
    AddressVector == "ibv_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    QpCapacity == "ibv_qp_cap" {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
    }
    QpInitAttributes == "ibv_qp_init_attr" {
        qp_context: usize, send_cq: *mut Cq, recv_cq: *mut Cq, srq: usize, cap: QpCapacity, qp_type: u32,
        sq_sig_all: u32,
    }
    QpAttributes == "ibv_qp_attr" {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, cap: QpCapacity, ah_attr: AddressVector, alt_ah_attr: AddressVector,
        pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    Segment == "ibv_sge" { addr: u64, length: u32, lkey: u32 }
    SendRequest == "ibv_send_wr" {
        wr_id: u64, next: *mut SendRequest, sg_list: *mut Segment, num_sge: u32, opcode: u32, send_flags: u32,
        imm_data: u32, target as "wr": WrTarget, qp_type: u32, bind_mw: [u64; 6],
    }
    WorkCompletion == "ibv_wc" {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32, src_qp: u32,
        wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
}

/// `ibv_context_ops`, through which the header's inline functions call the provider.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ops {
    before: [usize; 11],
    pub poll_cq: Option<PollCq>,
    between: [usize; 13],
    pub post_send: Option<PostSend>,
    after: [usize; 6],
}

/// The remote end of a request.
#[repr(C)]
#[derive(Clone, Copy)]
pub union WrTarget {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

/// The offsets in the types that the macro does not make.
#[cfg(test)]
pub const INNER_LAYOUT: &[Claim] = &[
    ("offsetof(struct ibv_context_ops, poll_cq)", offset_of!(Ops, poll_cq)),
    ("offsetof(struct ibv_context_ops, post_send)", offset_of!(Ops, post_send)),
    ("offsetof(struct ibv_send_wr, wr.rdma.remote_addr)", offset_of!(SendRequest, target.rdma.remote_addr)),
    ("offsetof(struct ibv_send_wr, wr.rdma.rkey)", offset_of!(SendRequest, target.rdma.rkey)),
    ("offsetof(struct ibv_send_wr, wr.atomic.remote_addr)", offset_of!(SendRequest, target.atomic.remote_addr)),
    ("offsetof(struct ibv_send_wr, wr.atomic.compare_add)", offset_of!(SendRequest, target.atomic.compare_add)),
    ("offsetof(struct ibv_send_wr, wr.atomic.swap)", offset_of!(SendRequest, target.atomic.swap)),
    ("offsetof(struct ibv_send_wr, wr.atomic.rkey)", offset_of!(SendRequest, target.atomic.rkey)),
];

constants! {
    TRANSPORT_IB = 0,
    ATOMIC_NONE = 0,
    PORT_ACTIVE = 4,
    LINK_LAYER_ETHERNET = 2,
    QPF_GRH_REQUIRED = 1,
    MTU_256 = 1, MTU_4096 = 5,
    GID_TYPE_ROCE_V2 = 2,
    ACCESS_LOCAL_WRITE = 1, ACCESS_REMOTE_WRITE = 2, ACCESS_REMOTE_READ = 4, ACCESS_REMOTE_ATOMIC = 8,
    ACCESS_RELAXED_ORDERING = 1 << 20,
    FORK_DISABLED = 0,
    QPT_RC = 2,
    QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3,
    QP_STATE = 1, QP_ACCESS_FLAGS = 1 << 3, QP_PKEY_INDEX = 1 << 4, QP_PORT = 1 << 5, QP_AV = 1 << 7,
    QP_PATH_MTU = 1 << 8, QP_TIMEOUT = 1 << 9, QP_RETRY_CNT = 1 << 10, QP_RNR_RETRY = 1 << 11, QP_RQ_PSN = 1 << 12,
    QP_MAX_QP_RD_ATOMIC = 1 << 13, QP_MIN_RNR_TIMER = 1 << 15, QP_SQ_PSN = 1 << 16, QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    QP_DEST_QPN = 1 << 20,
    WR_RDMA_WRITE = 0, WR_RDMA_READ = 4, WR_ATOMIC_CMP_AND_SWP = 5, WR_ATOMIC_FETCH_AND_ADD = 6,
    SEND_FENCE = 1, SEND_SIGNALED = 2, SEND_INLINE = 8,
    WC_SUCCESS = 0, WC_LOC_PROT_ERR = 4, WC_WR_FLUSH_ERR = 5,
    WC_LOC_ACCESS_ERR = 8, WC_REM_INV_REQ_ERR = 9, WC_REM_ACCESS_ERR = 10, WC_REM_OP_ERR = 11,
    WC_RETRY_EXC_ERR = 12, WC_RNR_RETRY_EXC_ERR = 13, WC_RESP_TIMEOUT_ERR = 20;
    for tests: ATOMIC_HCA = 1, PORT_DOWN = 1, LINK_LAYER_INFINIBAND = 1, MTU_1024 = 3, GID_TYPE_ROCE_V1 = 1,
    QPS_RESET = 0, QPS_ERR = 6, WC_LOC_LEN_ERR = 1,
}

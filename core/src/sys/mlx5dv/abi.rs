//! The structures and numbers of `infiniband/mlx5dv.h` that peal uses. A test compiles [`CLAIMS`] against the header.
#![allow(missing_docs)]

use core::ffi::c_int;
use core::mem::offset_of;

use crate::sys::ibverbs::abi::Claim;

macro_rules! structs {
    (
        $($name:ident $c:literal { $($field:ident: $type:ty),+ })+ ;
        $($constant:ident $c_name:literal = $value:expr),+
    ) => {
        $(#[repr(C)] #[derive(Clone, Copy, Default)] pub struct $name { $(pub $field: $type),+ })+
        $(pub const $constant: u32 = $value;)+

        /// Every size, offset and number.
        pub const CLAIMS: &[Claim] = &[
            $(
                (concat!("sizeof(struct ", $c, ")"), size_of::<$name>()),
                $((concat!("offsetof(struct ", $c, ", ", stringify!($field), ")"), offset_of!($name, $field)),)+
            )+
            $(($c_name, $constant as usize)),+
        ];
    };
}

structs! {
    ContextAttributes "mlx5dv_context_attr" { flags: u32, comp_mask: u64 }
    UmemRequest "mlx5dv_devx_umem_in" {
        addr: u64, size: u64, access: u32, pgsz_bitmap: u64, comp_mask: u64, dmabuf_fd: c_int
    }
    Umem "mlx5dv_devx_umem" { umem_id: u32 }
    Uar "mlx5dv_devx_uar" { reg_addr: u64, base_addr: u64, page_id: u32, mmap_off: i64, comp_mask: u64 }
    DvPd "mlx5dv_pd" { pdn: u32, comp_mask: u64 }
    AddressHandle "mlx5dv_ah" { av: usize, comp_mask: u64 }
    // Each is a pointer to a verbs object, and one to what describes it.
    Objects "mlx5dv_obj" {
        qp: [usize; 2], cq: [usize; 2], srq: [usize; 2], rwq: [usize; 2], dm: [usize; 2], ah: [usize; 2], pd: [usize; 2]
    }
    DvAv "mlx5_wqe_av" {
        key: u64, dqp_dct: u32, stat_rate_sl: u8, fl_mlid: u8, rlid: u16, reserved0: [u8; 4], rmac: [u8; 6],
        tclass: u8, hop_limit: u8, grh_gid_fl: u32, rgid: [u8; 16]
    };
    DEVX "MLX5DV_CONTEXT_FLAGS_DEVX" = 1,
    UMEM_IS_DMA_BUF "MLX5DV_UMEM_MASK_DMABUF" = 1,
    UAR_NOT_CACHED "MLX5DV_UAR_ALLOC_TYPE_NC" = 1,
    OBJECT_AH "MLX5DV_OBJ_AH" = 1 << 5,
    OBJECT_PD "MLX5DV_OBJ_PD" = 1 << 6
}

//! What peal's other crates, and its tests, need of the host core. Any release may change it.

#[cfg(all(feature = "std", not(loom)))]
pub use crate::api::internals::{
    bounced_pieces, c_callback, context_of, context_with_first_index, describe_path, find_c_object, get_each, gpu_of,
    import_all, import_queued, join_group, make_window, only, prepare_local, prepare_remote, put_each, real_cause,
    set_c_object, window_from_parts, window_into_parts, with_proxy_paused,
};
#[cfg(feature = "alloc")]
pub use crate::proto::wire;
#[cfg(not(loom))]
pub use crate::proto::{devx, layout};
#[cfg(feature = "alloc")]
pub use crate::proto::{identity::Identity, path::c_name, text::MAX_NAME};
#[cfg(all(feature = "std", not(loom)))]
pub use crate::sys::page_size;

/// Reading settings.
#[cfg(feature = "alloc")]
pub mod config {
    pub use crate::proto::config::{Listen, log_level, parse_size};
}

/// The choice of a list's protocol.
#[cfg(feature = "alloc")]
pub mod list_protocol {
    pub use crate::proto::list_protocol::{CopyEngines, SelectionInput};
}

/// Import and revocation.
#[cfg(feature = "alloc")]
pub mod revocation {
    #[cfg(feature = "std")]
    pub use crate::memory::holds::Holds;
    pub use crate::proto::revocation::{
        Awaited, ImporterAction, ImporterState, LONG_TIMEOUT, OwnerState, Reach, SHORT_TIMEOUT,
    };
}

/// The cache of mappings.
#[cfg(feature = "std")]
pub mod cache {
    pub use crate::memory::cache::{Allocation, Cache, CachedMapping, Eviction, Guard, Limits, PeerCache};
}

/// The CUDA driver.
#[cfg(all(feature = "std", not(loom)))]
pub mod cuda {
    pub use crate::sys::cuda::{
        Attribute, Driver, DriverResult, Gpu, Kernel, Module, PhysicalProperties, RawFunction, RawStream, Sharing,
        Stream, gpus_for_ranks, load,
    };
}

/// GDRCopy.
#[cfg(all(feature = "std", not(loom)))]
pub mod gdr {
    pub use crate::sys::gdrcopy::{Backend, Gdr, GdrAttribute, GpuRange, PinKind, Pinned, ShortCopy, stand_in};
}

/// Allocating, registering and mapping memory.
#[cfg(all(feature = "std", not(loom)))]
pub mod memory {
    pub use crate::memory::{Mapper, MemoryBlock, Registration, SharedFile};
}

/// The structures of libmlx5.
#[cfg(all(feature = "std", not(loom)))]
pub mod mlx5dv {
    pub use crate::sys::mlx5dv::abi;
}

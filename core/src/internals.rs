//! What peal's other crates, and its tests, need of the host core. Any release may change it.

macro_rules! expose {
    ($($module:ident = $($path:ident)::+),+) => {$(
        pub mod $module {
            pub use crate::$($path)::+::*;
        }
    )+};
}

expose!(config = proto::config, devx = proto::devx, wire = proto::wire);
#[cfg(feature = "std")]
expose!(
    cache = memory::cache,
    cuda = sys::cuda,
    gdr = sys::gdrcopy,
    memory = memory,
    mlx5dv = sys::mlx5dv,
    revocation = memory::holds
);

#[cfg(all(feature = "std", not(loom)))]
pub use crate::api::internals::*;
#[cfg(all(feature = "std", not(loom)))]
pub use crate::api::self_test::real_cause;
pub use crate::proto::identity::Identity;
#[cfg(feature = "std")]
pub use crate::sys::page_size;

/// A path's name for C.
pub const fn c_name(path: crate::Path) -> &'static core::ffi::CStr {
    path.c_name()
}

//! What peal's other crates, and its tests, need of the host core. Any release may change it.

macro_rules! expose {
    ($($module:ident),+) => {$(
        pub mod $module {
            pub use crate::$module::*;
        }
    )+};
}

expose!(cache, config, mlx5, wire);
#[cfg(feature = "std")]
expose!(control, cuda, gdr, memory, revocation);
#[cfg(all(feature = "std", not(loom)))]
expose!(verbs);

#[cfg(all(feature = "std", not(loom)))]
pub use crate::context::backstage::*;
pub use crate::identity::Identity;
#[cfg(all(feature = "std", not(loom)))]
pub use crate::self_test::real_cause;

/// A path's name for C.
pub const fn c_name(path: crate::Path) -> &'static core::ffi::CStr {
    path.c_name()
}

//! Formats, layouts and protocols. Nothing here uses `std`, a socket or a clock; `layout` and `devx` do not allocate.

#[cfg(feature = "alloc")]
pub mod config;
#[cfg(not(loom))]
pub mod devx;
#[cfg(feature = "alloc")]
pub mod error;
#[cfg(feature = "alloc")]
pub mod identity;
#[cfg(not(loom))]
pub mod layout;
#[cfg(feature = "alloc")]
pub mod list_protocol;
pub mod mode;
#[cfg(feature = "alloc")]
pub mod path;
#[cfg(feature = "alloc")]
pub mod revocation;
#[cfg(feature = "alloc")]
pub mod text;
#[cfg(feature = "alloc")]
pub mod wire;

//! Formats and policy. Nothing here uses `std`.

pub(crate) mod config;
pub(crate) mod devx;
pub(crate) mod error;
pub(crate) mod identity;
pub(crate) mod list_protocol;
pub(crate) mod mode;
pub(crate) mod path;
pub(crate) mod text;
pub(crate) mod wire;

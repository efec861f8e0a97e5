//! The `loopback` path.

pub(crate) mod link;
mod pipe;

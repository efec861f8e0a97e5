//! The state behind the public objects. Each file uses only those that come before it here:
//!
//! - the parts: `work_queue`, `exports`, `local_peer`, `slots` and `stream_kernels`;
//! - `resources`, whose [`Runtime`] owns the parts;
//! - `session`, and `drain`, `failure` and `withdrawal`, which act on sessions;
//! - `connect` and `inbound`, the two ends of a connection.

pub(crate) mod connect;
pub(crate) mod drain;
pub(crate) mod exports;
pub(crate) mod failure;
pub(crate) mod inbound;
mod local_peer;
mod resources;
pub(crate) mod session;
mod slots;
pub(crate) mod stream_kernels;
pub(crate) mod withdrawal;
pub(crate) mod work_queue;

pub(crate) use resources::Runtime;

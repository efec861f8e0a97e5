//! The state behind the public objects:
//!
//! - the parts: `work_queue`, `exports`, `local_peer`, `slots`, `stream_kernels`, `list_memory`, `copier` and `requests`;
//! - `resources`, whose [`Runtime`] owns the parts;
//! - `session`, and `drain`, `failure`, `withdrawal`, `counters` and `diagnosis`, which act on sessions;
//! - the host's lists: `feed` posts one with a `host_team`, `transfer` takes it to its end, `transfers` has all that
//!   outlast their calls, and `list_order` holds later signals and flushes behind those;
//! - `connect` and `inbound`, the two ends of a connection.

pub(crate) mod connect;
pub(crate) mod copier;
pub(crate) mod counters;
pub(crate) mod diagnosis;
pub(crate) mod drain;
pub(crate) mod exports;
pub(crate) mod failed_waits;
pub(crate) mod failure;
pub(crate) mod feed;
pub(crate) mod host_team;
pub(crate) mod inbound;
pub(crate) mod list_memory;
mod list_order;
mod local_peer;
pub(crate) mod requests;
mod resources;
pub(crate) mod session;
mod slots;
pub(crate) mod stream_kernels;
pub(crate) mod transfer;
pub(crate) mod transfers;
pub(crate) mod withdrawal;
pub(crate) mod work_queue;

pub(crate) use resources::Runtime;

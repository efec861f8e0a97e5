//! The `mlx5` path: queue pairs of a ConnectX NIC, made by firmware commands (DEVX), that posters drive themselves.
//!
//! The device, its port, regions' keys and the greeting are shared with the `verbs` path.

mod adapter;
mod capabilities;
mod doorbell;
mod keepalive;
mod monitor;
mod peer_qps;
mod pool;
mod queue_pair;
mod rings;
mod slots;
mod target_memory;

pub(crate) use adapter::choose_nic;
pub(crate) use peer_qps::PeerQps;
pub(crate) use pool::DevxQpPool;

//! The `mlx5` path: queue pairs of a ConnectX NIC, made by firmware commands (DEVX), that posters drive themselves.
//!
//! The device, its port, regions' keys and the greeting are shared with the `verbs` path.

pub mod command;
pub mod field;

macro_rules! with_std {
    ($($item:item)*) => { $(#[cfg(all(feature = "std", not(loom)))] $item)* };
}

with_std! {
    pub mod abi;
    mod adapter;
    mod capabilities;
    mod doorbell;
    mod library;
    mod link;
    mod loss;
    mod pool;
    mod pulse;
    mod queue_pair;
    mod rings;
    mod slots;
    mod ways;

    pub(crate) use adapter::choose_nic;
    pub(crate) use link::PeerQps;
    pub(crate) use pool::DevxQpPool;
}

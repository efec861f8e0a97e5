//! The queued paths. Each has a folder and a row in [`PROVIDERS`], and the rest of the core knows them only through
//! [`interface`]. Mapping is no transport: it is a property of an import, not of a connection.

mod am;
mod fault_injector;
pub(crate) mod ib;
mod interface;
mod link;
mod loopback;
mod memory_domain;
pub(crate) mod mlx5;
mod proxied;
mod set;
mod tcp;
mod verbs;

pub use fault_injector::Faults;
pub(crate) use interface::{
    Caps, Connecting, Endpoint, Env, Finding, Inbound, Lack, Opening, Provider, RemoteAccess, RemoteRegion,
    RingFromGpu, SendQueues, Transport,
};
pub(crate) use memory_domain::Mr;
pub(crate) use set::{TransportEntry, Transports};

/// Every queued path, in order of preference. A NIC goes first even within a process, so that it makes the atomics of
/// all of a context's peers or of none.
#[rustfmt::skip]
pub(crate) const PROVIDERS: &[&Provider] = &[
    &mlx5::PROVIDER,
    &verbs::PROVIDER,
    &loopback::PROVIDER,
    &tcp::PROVIDER,
];

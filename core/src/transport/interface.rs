//! What a queued path gives the rest of the core.
//!
//! A [`Provider`] opens one [`Transport`] for each context. To connect, the initiator's transport gives the bytes of a
//! hello and a [`Connecting`]. The responder's transport takes the hello, and gives the bytes of a welcome and an
//! [`Inbound`]. The initiator then finishes with the welcome, and has an [`Endpoint`]. Posting calls none of these.

use std::any::Any;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use peal_device::internals::descriptor::MAX_RAILS;
use peal_device::internals::inbox::Inbox;

use super::fault_injector::Faults;
use super::memory_domain::MemoryDomain;
use crate::control::Outbound;
use crate::proto::error::Attempt;
use crate::proxy::{ClosedTask, ErrorSink, Proxy};
use crate::queues::{PerSide, QueueSet};
use crate::sys::cuda::Gpu;
use crate::sys::ibverbs::Verbs;
use crate::{Config, Error, Mode, Path, Result};

bitflags::bitflags! {
    /// What a path can do, and what it needs. The core decides by these, and never by the path's name.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Caps: u8 {
        /// A NIC reads and writes regions in place. Nothing is staged, and both ends need an MR.
        const ZERO_COPY = 1;
        /// The target's NIC makes the atomics, which are not atomic against a CPU's or a GPU's.
        const NIC_ATOMICS = 1 << 1;
        /// The target's proxy carries out the requests, so any memory can be reached.
        const ACTIVE_MESSAGES = 1 << 2;
        /// Posting threads drive the NIC themselves, so their WQEs name local regions by lkey.
        const GDAKI = 1 << 3;
        /// [`Endpoint::keepalive`] must be called at each heartbeat.
        const KEEPALIVE = 1 << 4;
        /// It reaches only contexts of this process.
        const SAME_PROCESS = 1 << 5;
        /// It takes data streams from the context's TCP listener, which is open only if such a path is on.
        const TCP_LISTENER = 1 << 6;
    }
}

/// One queued path, as a row of [`PROVIDERS`](super::PROVIDERS).
pub(crate) struct Provider {
    pub path: Path,
    pub caps: Caps,
    /// Its setting, which has the path's name.
    pub mode: fn(&Config) -> Mode,
    /// Opens it for a context, or says why the context must do without.
    pub open: fn(&mut Env) -> Result<Box<dyn Transport>>,
    /// Its row of `peal info`: what it does on this machine, or why it cannot be used.
    pub probe: fn(&Config, SelfConnect) -> Finding,
}

/// Makes a CPU rank that has these settings and only the path that is being probed, and connects it to itself. Gives
/// what its transport displays.
pub(crate) type SelfConnect<'a> = &'a dyn Fn(&Config) -> Result<String>;

/// What a probe found.
pub(crate) type Finding<T = String> = Result<T, Lack>;

/// Why something cannot be used, and what to do about it.
#[derive(Clone)]
pub(crate) struct Lack {
    pub why: String,
    pub remedy: String,
}

impl Lack {
    pub fn new(why: impl Display, remedy: &str) -> Self {
        Self { why: why.to_string(), remedy: remedy.into() }
    }
}

/// A context's send queues, and the proxy that can consume them.
#[derive(Clone)]
pub(crate) struct SendQueues {
    pub sides: PerSide<Arc<QueueSet>>,
    pub proxy: Arc<Proxy>,
    /// The index of each queue's first WQE. Tests set it to just before the wrap.
    pub first_index: u32,
}

/// Launches a kernel that stores a doorbell in a register, as the GPU addresses it, and does not wait for the kernel.
/// The register must stay mapped until that has run.
pub(crate) type RingFromGpu = Arc<dyn Fn(u64, u64) -> Result<()> + Send + Sync>;

/// What a provider may use to open its transport.
pub(crate) struct Env<'a> {
    pub config: &'a Config,
    pub gpu: Option<&'a Arc<Gpu>>,
    pub queues: &'a SendQueues,
    /// Loads libibverbs, once.
    pub ibverbs: &'a dyn Fn() -> Result<Arc<dyn Verbs>>,
    /// `None` without a GPU.
    pub ring_from_gpu: Option<RingFromGpu>,
    /// The memory domains of the transports that are open so far.
    pub domains: Vec<Arc<dyn MemoryDomain>>,
}

impl Env<'_> {
    /// The domains of this type that an earlier transport has opened.
    pub fn shared_domains<D: MemoryDomain>(&self) -> Vec<Arc<D>> {
        self.domains
            .iter()
            .filter_map(|domain| (domain.clone() as Arc<dyn Any + Send + Sync>).downcast().ok())
            .collect()
    }

    /// Has the context register its regions with this domain, and gives the domain's index.
    pub fn use_domain(&mut self, domain: Arc<dyn MemoryDomain>) -> usize {
        self.domains.iter().position(|known| Arc::ptr_eq(known, &domain)).unwrap_or_else(|| {
            self.domains.push(domain);
            self.domains.len() - 1
        })
    }
}

/// One context's use of a path. It displays what it runs on.
pub(crate) trait Transport: Any + Display + Send + Sync {
    /// The indices of its memory domains, one for each NIC. An import's grant has an rkey for each, in this order.
    fn domains(&self) -> &[usize] {
        &[]
    }

    /// Begins to connect the send queues of a peer slot, and gives the bytes of the hello.
    ///
    /// # Safety
    /// No thread can still post to the slot's last peer.
    unsafe fn connect(&self, slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)>;

    /// Answers the hello of a peer with so many send queues, and gives the bytes of the welcome. It must not wait for a
    /// peer or call the CUDA driver. It runs on the control thread, unless the path is [`Caps::ZERO_COPY`].
    fn accept(&self, slot: u32, channels: u32, hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)>;
}

/// What is known once the peer has accepted.
pub(crate) struct Opening<'a> {
    pub slot: u32,
    pub control: &'a Outbound,
    pub queues: &'a SendQueues,
    /// The peer's inbox if our kernels can apply it, or null. It outlasts the slot's use.
    pub peer_inbox: *const Inbox,
    pub errors: ErrorSink,
}

/// A connection whose hello has been sent.
pub(crate) trait Connecting {
    /// Takes the welcome, and sends whatever probes the path needs. A group does this for every rank before it waits.
    fn probe(&mut self, _welcome: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Waits for those probes, and opens the slot's send queues: over a NIC's own rings, or with a task in the proxy.
    fn finish(self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>>;
}

/// A peer's region whose import has been granted.
pub(crate) struct RemoteRegion<'a> {
    pub number: u32,
    /// Where it starts in its owner's address space.
    pub address: u64,
    pub is_in_gpu: bool,
    /// One for each of [`Transport::domains`] at the peer.
    pub rkeys: &'a [u64],
    /// False for a barrier's counters, which hold no payload that a signal must follow.
    pub holds_data: bool,
}

/// How WQEs name the first byte of a peer's region.
#[derive(Clone, Copy, Default)]
pub(crate) struct RemoteAccess {
    pub address: u64,
    /// By channel: the keys for puts and gets, and those for signals and atomics.
    pub keys: [u32; MAX_RAILS],
    pub signal_keys: [u32; MAX_RAILS],
    /// Whether the channels leave by several NICs.
    pub has_rails: bool,
}

impl RemoteAccess {
    pub fn with_one_key(address: u64, key: u32) -> Self {
        Self { address, keys: [key; MAX_RAILS], signal_keys: [key; MAX_RAILS], has_rails: false }
    }

    pub fn has_key(&self, key: u32) -> bool {
        self.keys.contains(&key) || self.signal_keys.contains(&key)
    }
}

/// The initiator's end of a session.
pub(crate) trait Endpoint: Any + Send + Sync {
    /// The index of the first WQE that posting threads write, if that is not the context's own.
    fn first_index(&self) -> Option<u32> {
        None
    }

    /// Prepares the queues for WQEs that name this region.
    fn import(&self, region: &RemoteRegion) -> Result<RemoteAccess>;

    /// Fails every channel. It makes no call of the CUDA driver.
    fn fail(&self);

    /// Says that the peer has ended. Returns true if the endpoint will report that itself, after the peer's last
    /// replies. It makes no call of the CUDA driver.
    fn peer_ended(&self, _cause: &Error) -> bool {
        false
    }

    /// Checks that the peer still answers. It runs on the control thread, so it must not wait.
    fn keepalive(&self) {}

    /// The channels with an error CQE that no proxy polls: whether each is the GPU's, its number, and the cause.
    fn poll_errors(&self) -> Result<Vec<(bool, u32, Error)>> {
        Ok(Vec::new())
    }

    /// What injects faults into its link, if it has one.
    fn faults(&self) -> Option<&Faults> {
        None
    }

    /// Stops whatever could still reach the peer, when the application disconnects.
    fn disconnect(&self) {}

    /// Ends the endpoint; later calls do nothing. Gives the task whose queues must be swept once running kernels have
    /// ended.
    fn close(&self) -> Option<ClosedTask>;
}

/// The responder's end of a session. Dropping it stops serving the peer.
pub(crate) trait Inbound: Send {
    /// Takes a socket that the peer opened with [`Outbound::open_data_stream`].
    fn attach(&mut self, _socket: OwnedFd) {}
}

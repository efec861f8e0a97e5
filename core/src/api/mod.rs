//! Contexts, and the regions, connections and imports that they hold.

mod abort;
mod checks;
mod collective;
mod communicator;
mod connection;
mod diagnosis;
mod elements;
mod host_ops;
mod import;
pub(crate) mod internals;
mod list;
mod mesh;
mod peers;
mod prepared;
mod probe;
mod region;
mod request;
mod self_test;
mod signals;
mod start;
mod stream;
#[cfg(test)]
mod tests;
mod trial;
mod window;

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

pub use communicator::Communicator;
pub use connection::Connection;
pub use host_ops::Flags;
pub use import::Import;
pub use list::{HostElement, HostGetElement, ListOptions, Posted};
pub use peers::Peer;
pub use prepared::PreparedList;
pub use probe::{Capability, CapabilityKind, probe, probe_path};
pub use region::Region;
pub use request::Request;
pub use self_test::self_test;
pub use window::Window;

use crate::control::{Control, TcpSetting};
use crate::memory::{MemoryBlock, Registration};
use crate::proto::wire::Address;
use crate::runtime::Runtime;
use crate::runtime::failure::deliver;
use crate::runtime::inbound::ControlHandler;
use crate::runtime::session::Sessions;
use crate::runtime::transfer::Transfer;
use crate::runtime::transfers::Transfers;
use crate::runtime::work_queue::WorkQueue;
use crate::sys::cuda::{self, Driver, Gpu};
use crate::sys::gdrcopy::Gdr;
use crate::sys::ibverbs;
use crate::sys::ibverbs::Verbs;
use crate::sys::thread::Worker;
use crate::sys::{limits, profiler};
use crate::transport::{Caps, PROVIDERS};
use crate::{Config, Error, LocalHandle, Mode, Path, Result, Status};

/// The alignment that `cudaMalloc` guarantees, so that peal's allocations can replace its.
const ALLOC_ALIGNMENT: u64 = 256;

/// One rank: one GPU, or the CPU. A process may hold many.
///
/// Clones are the same context. It ends when the last of them, and of its regions, connections and imports, is
/// dropped; no kernel may use its handles after that. Making or ending one on a GPU waits for the kernels that run
/// there.
///
/// A forked child may drop the objects that it inherits, which does nothing. Any other call on them fails.
#[derive(Clone)]
pub struct Context(Arc<ContextInner>);

/// A context's threads and their state. The threads hold no reference to this, so none of them ever drops it.
struct ContextInner {
    /// Joined before the rest is dropped, so that this thread never frees GPU memory.
    _proxy_threads: Vec<Worker>,
    runtime: Arc<Runtime>,
    sessions: Arc<Sessions>,
    transfers: Arc<Transfers>,
    handler: Arc<ControlHandler>,
    /// A prepared list does not borrow its objects. So a transfer holds this from its check that they are alive until it
    /// has started, and an object takes it to say that it ends.
    endings: RwLock<()>,
    /// `None` only while it ends.
    lists_thread: Option<Worker>,
    control: Option<Control>,
    work_thread: Option<Worker>,
}

impl Context {
    /// Makes a context, with its staging and the queues of its first 16 peers.
    ///
    /// ```
    /// let mut config = peal::Config::default();
    /// config.device = peal::Device::Cpu;
    /// let (sender, receiver) = (peal::Context::new(&config)?, peal::Context::new(&config)?);
    ///
    /// let signal = receiver.alloc(8)?;
    /// let connection = sender.connect(&receiver.address())?;
    /// connection.import(&signal.key()?)?.signal_add(0, 5, 0, peal::Flags::empty())?;
    /// assert_eq!(signal.wait_signal(0, peal::Compare::Ge, 1, std::time::Duration::from_secs(10))?, 5);
    /// # Ok::<(), peal::Error>(())
    /// ```
    pub fn new(config: &Config) -> Result<Self> {
        Self::build(config, cuda::load, ibverbs::load, 0)
    }

    /// A context on a stand-in for the CUDA driver.
    #[cfg(test)]
    fn with_driver(config: &Config, driver: Arc<dyn Driver>) -> Result<Self> {
        Self::build(config, || Ok(driver), no_nic, 0)
    }

    /// A context on stand-ins for the CUDA driver and libverbs.
    #[cfg(test)]
    fn with_verbs(config: &Config, driver: Arc<dyn Driver>, verbs: Arc<dyn Verbs>) -> Result<Self> {
        Self::build(config, || Ok(driver), || Ok(verbs), 0)
    }

    fn build(
        config: &Config,
        driver: impl FnOnce() -> Result<Arc<dyn Driver>>,
        verbs: impl FnOnce() -> Result<Arc<dyn Verbs>>,
        first_index: u32,
    ) -> Result<Self> {
        config.validate()?;
        let gpu = cuda::open_for(config, driver)?;
        if gpu.is_none() && (config.fabric == Mode::Yes || config.gdrcopy == Mode::Yes) {
            let why = "PEAL_FABRIC and PEAL_GDRCOPY can be yes only in a context with a GPU";
            return Err(Error::new(Status::Unsupported, why));
        }
        let gdr = Gdr::open(if gpu.is_some() { config.gdrcopy } else { Mode::No }, config.gdrcopy_pcie)?;
        Self::start(config, gpu, gdr, verbs, first_index).map_err(|error| limits::name_settings(error, config))
    }

    fn start(
        config: &Config,
        gpu: Option<Arc<Gpu>>,
        gdr: Gdr,
        verbs: impl FnOnce() -> Result<Arc<dyn Verbs>>,
        first_index: u32,
    ) -> Result<Self> {
        let (work_queue, jobs) = WorkQueue::new();
        let runtime = Arc::new(Runtime::new(config, gpu, gdr, verbs, work_queue, first_index)?);
        let (sessions, transfers) = (Sessions::new(runtime.clone()), Transfers::new(&runtime)?);
        // The threads start after the large allocations, because a thread that starts without memory aborts the
        // process.
        let (work_thread, proxy_threads) = (runtime.work_queue.start(jobs)?, runtime.proxy.start()?);
        let (lists_thread, handler) = (Some(transfers.start()?), Arc::new(ControlHandler::new(&sessions)));
        let control = Control::start(runtime.identity, config, tcp_setting(config), handler.clone())?;
        let (control, work_thread) = (Some(control), Some(work_thread));
        Ok(Self(Arc::new(ContextInner {
            runtime,
            sessions,
            transfers,
            handler,
            endings: RwLock::default(),
            lists_thread,
            control,
            work_thread,
            _proxy_threads: proxy_threads,
        })))
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.0.runtime
    }

    fn sessions(&self) -> &Arc<Sessions> {
        &self.0.sessions
    }

    fn transfers(&self) -> &Transfers {
        &self.0.transfers
    }

    /// Leaves a transfer to the lists' thread.
    fn queue_transfer(&self, transfer: Transfer, request: u32) {
        self.0.transfers.add(transfer, request);
        self.0.lists_thread.iter().for_each(Worker::unpark);
    }

    fn hold_off_endings(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.runtime().owner.check().map(|()| self.0.endings.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Has `mark` say that an object ends, while no prepared list is starting a transfer.
    fn end(&self, mark: impl FnOnce()) {
        let _alone = self.0.endings.write();
        mark();
    }

    pub(crate) fn control(&self) -> &Control {
        self.0.control.as_ref().expect("the control connection lasts as long as the context")
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.runtime().config
    }

    /// The CUDA ordinal of its GPU, or `None` if it is a CPU rank.
    pub fn gpu_ordinal(&self) -> Option<u32> {
        self.gpu().map(|gpu| gpu.ordinal())
    }

    pub(crate) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.runtime().gpu.as_ref()
    }

    /// What a queued path runs on in this context, or why the context lacks it.
    fn describe_path(&self, path: Path) -> Result<String> {
        let entry = self.runtime().transports.entry(path).ok_or(Status::InvalidArgument)?;
        entry.transport.as_ref().map(ToString::to_string).map_err(Error::clone)
    }

    /// The bytes that a peer passes to [`Context::connect`]. They hold a token, so give them only to peers.
    pub fn address(&self) -> Vec<u8> {
        self.own_address().to_bytes()
    }

    /// The same address as one line of text, for a file, a variable or a terminal.
    pub fn address_text(&self) -> String {
        self.own_address().to_string()
    }

    fn own_address(&self) -> Address {
        let mut address = self.control().address();
        if self.config().mapped != Mode::No {
            address.paths.insert(Path::Mapped);
        }
        for entry in self.runtime().transports.entries().iter().filter(|entry| entry.transport.is_ok()) {
            if !entry.provider.caps.contains(Caps::TCP_LISTENER) || self.control().why_no_tcp().is_none() {
                address.paths.insert(entry.provider.path);
            }
        }
        address
    }

    /// Connects to the context at `address`, in bytes or as text, which may be this one. That lets this context send to
    /// it, and needs no call on its part; to send back, it connects too.
    pub fn connect(&self, address: &[u8]) -> Result<Connection> {
        Connection::connect(self, &Address::from_either(address)?, Default::default())
            .map_err(|error| error.during("connecting to a peer"))
    }

    /// Allocates a region of zeros that peers on this host can map: in the GPU's memory, or for a CPU rank the host's.
    pub fn alloc(&self, bytes: u64) -> Result<Region> {
        let Some(gpu) = self.gpu() else { return self.alloc_host(bytes) };
        self.adopt(|| match self.runtime().transports.why_no_fabric() {
            Some(why) => MemoryBlock::plain_because(gpu, bytes, ALLOC_ALIGNMENT, why),
            None => MemoryBlock::device(gpu, bytes, ALLOC_ALIGNMENT, self.config().fabric),
        })
    }

    /// Allocates a region of zeros in host memory, which is pinned if the context has a GPU.
    pub fn alloc_host(&self, bytes: u64) -> Result<Region> {
        self.adopt(|| {
            self.gpu().map_or_else(
                || MemoryBlock::shared_host(&self.runtime().host_file, bytes),
                |gpu| MemoryBlock::pinned(gpu, bytes),
            )
        })
    }

    fn adopt(&self, allocate: impl Fn() -> Result<MemoryBlock>) -> Result<Region> {
        self.runtime().owner.check()?;
        let _range = profiler::range("alloc");
        let block = match allocate() {
            Err(error) if error.status() == Status::OutOfMemory && self.runtime().exports.free_leftovers() => {
                allocate()
            }
            block => block,
        }?;
        Region::new(self, Registration::from_block(self.gpu(), block)?, &mut None)
    }

    /// Makes a region of memory that the caller has: host memory, or any kind on this context's GPU. If some of it is
    /// read-only, the region can only be read.
    ///
    /// # Safety
    /// The memory stays allocated, with the same protection, until [`Region::deregister`] or [`Region::destroy`]
    /// succeeds, or else until this context and every import of the region are gone. Operations read and write it at
    /// any time until then, so no Rust reference may cover bytes that one is using.
    pub unsafe fn register(&self, start: *mut u8, bytes: u64) -> Result<Region> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.register_with(start, bytes, &mut None) }
    }

    /// Makes a region of memory that `owner` keeps allocated. The region may then end at any time: `owner` is dropped
    /// once no operation and no peer can touch the memory, on any thread. It is dropped at once if this fails. If
    /// another process still has the memory mapped when the context ends, it is never dropped.
    ///
    /// # Safety
    /// The memory stays allocated, with the same protection, for as long as `owner` lives. Operations read and write it
    /// at any time until then, so no Rust reference may cover bytes that one is using.
    pub unsafe fn register_owned(&self, start: *mut u8, bytes: u64, owner: impl Send + 'static) -> Result<Region> {
        // SAFETY: the region's memory keeps the owner until it has released its registration.
        unsafe { self.register_with(start, bytes, &mut Some(Box::new(owner))) }
    }

    /// # Safety
    /// The memory stays allocated until the region has released its registration.
    unsafe fn register_with(&self, start: *mut u8, bytes: u64, owner: &mut Option<Box<dyn Send>>) -> Result<Region> {
        self.runtime().owner.check()?;
        let _range = profiler::range("register");
        // SAFETY: the caller upholds this function's contract.
        Region::new(self, unsafe { Registration::new(self.gpu(), start as u64, bytes) }?, owner)
    }

    /// The [handle](Region::handle) of a region that holds these bytes, and their offset in it. Of several such regions,
    /// it is the one that starts last.
    pub fn find_region(&self, address: *const u8, bytes: u64) -> Option<(LocalHandle, u64)> {
        self.runtime().owner.check().ok()?;
        self.runtime().exports.find_range(address as u64, bytes).map(|(region, offset)| (region.handle, offset))
    }

    /// Delivers what has been posted on the connections that are left, and lets go of the context. It fails if an
    /// operation was lost and no call has said so, or if [a stream's failure](Context::stream_take_failure) was not
    /// taken. Its other objects go on working until they are dropped.
    pub fn destroy(self) -> Result<()> {
        if self.runtime().owner.is_ancestor() {
            return Ok(());
        }
        let delivered = deliver(self.transfers(), &self.sessions().open());
        self.check_streams().and(delivered).map_err(|error| error.during("destroying a context"))
    }
}

/// The setting of the first path that takes data streams and is not turned off, or else of the last such path.
fn tcp_setting(config: &Config) -> TcpSetting {
    let mut setting = TcpSetting { mode: Mode::No, variable: String::new() };
    for provider in PROVIDERS.iter().filter(|provider| provider.caps.contains(Caps::TCP_LISTENER)) {
        if setting.mode == Mode::No {
            setting = TcpSetting { mode: (provider.mode)(config), variable: provider.path.variable() };
        }
    }
    setting
}

/// A real NIC cannot reach the memory of a stand-in for a GPU.
#[cfg(test)]
fn no_nic() -> Result<Arc<dyn Verbs>> {
    Err(Error::new(Status::Unsupported, "the GPU is a stand-in"))
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("gpu", &self.gpu()).finish_non_exhaustive()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.runtime().owner.is_ancestor() {
            // In a forked child the context's threads do not exist, and its queues and sockets are the parent's.
            std::mem::forget(self.0.clone());
        }
    }
}

impl Drop for ContextInner {
    fn drop(&mut self) {
        if let Some(kernels) = &self.runtime.stream_kernels {
            kernels.failure.log_once();
        }
        // Every peer is gone, so this completes every request.
        self.lists_thread = None;
        self.runtime.requests.progress();
        // Send delayed acknowledgements now: a peer reads none once its control connection has closed.
        self.runtime.proxy.progress_once();
        self.control = None;
        self.work_thread = None;
        self.runtime.wind_down();
    }
}

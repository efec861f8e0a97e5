//! Connecting all the ranks of a job through the launcher's all-gather.

use std::fmt;
use std::mem::offset_of;
use std::time::{Duration, Instant};

use peal_device::internals::descriptor::group_handle;
use peal_device::internals::group::{BarrierState, MEMBERS_OFFSET, Member};
use peal_device::{ALL_CHANNELS, BARRIERS, GroupHandle, Thread, WaitKind};

use super::collective::{AllGather, Collective};
use super::mesh::connect_all;
use super::{Connection, Context, Import, Region};
use crate::runtime::work_queue::log_failure;
use crate::sys::profiler;
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::Mutex;
use crate::{Error, Result, Status};

/// What one kind of thread needs for barriers.
struct Barrier {
    handle: GroupHandle,
    // Dropped in this order, so that the handle goes stale before the regions that the barrier state names.
    _barrier_state: Region,
    _imports: Vec<Import>,
    _arrivals: Region,
}

/// A region for one kind of thread that has, from `offset` on, each rank's connection and import.
pub(super) fn member_table(peers: &[Connection], imports: &[Import], offset: u64, on_gpu: bool) -> Result<Region> {
    let members = peers.iter().zip(imports).map(|(peer, import)| Member {
        peer: peer.handles.for_threads(on_gpu),
        remote: import.handles.for_threads(on_gpu),
    });
    let members: Vec<_> = members.collect();
    let bytes = size_of_val(&members[..]) as u64;
    let table = alloc_for(&peers[0].context, offset + bytes, on_gpu)?;
    // SAFETY: the region was sized for the members, which are plain data in host memory.
    unsafe { table.copy_in(table.start.for_threads(false) + offset, members.as_ptr() as u64, bytes) }?;
    Ok(table)
}

fn alloc_for(context: &Context, bytes: u64, on_gpu: bool) -> Result<Region> {
    if on_gpu { context.alloc(bytes) } else { context.alloc_host(bytes) }
}

impl Barrier {
    /// It has the barrier numbers below `count`.
    fn new(rank: u32, peers: &[Connection], collective: &mut Collective, count: u32, on_gpu: bool) -> Result<Self> {
        let words = u64::from(count) * peers.len() as u64;
        let arrivals = collective.agree(alloc_for(&peers[0].context, words * 8, on_gpu))?;
        let imports = collective.import_all(peers, arrivals.key_for_signals(), Import::for_barrier)?;
        let fill = || {
            let table = member_table(peers, &imports, MEMBERS_OFFSET, on_gpu)?;
            let fields = [
                (offset_of!(BarrierState, arrivals), arrivals.start.for_threads(on_gpu)),
                (offset_of!(BarrierState, rank), rank.into()),
            ];
            fields.iter().try_for_each(|(offset, word)| table.write(*offset as u64, &word.to_ne_bytes()))?;
            Ok(table)
        };
        let barrier_state: Region = collective.agree(fill())?;
        let handle = group_handle(barrier_state.handles.for_threads(on_gpu));
        Ok(Self { handle, _barrier_state: barrier_state, _imports: imports, _arrivals: arrivals })
    }
}

/// This rank's membership of a group, in which every rank is connected to every other. It takes one of the context's
/// peers for every rank, its own too.
///
/// It must not be dropped while a kernel uses its handle. End with a barrier, so that no rank leaves early.
/// Dropping it [leaves](Communicator::destroy) the group.
pub struct Communicator {
    rank: u32,
    collective: Mutex<Collective>,
    /// Locked for the length of a barrier, since a rank has one at a time.
    host_barrier: Mutex<Barrier>,
    kernel_barrier: Barrier,
    peers: Vec<Connection>,
}

impl Communicator {
    /// Connects `size` ranks, each of which calls this with its own context and number.
    ///
    /// `all_gather(mine, all)` is the launcher's: it fills `all` with every rank's `mine`, which are equally long, in
    /// the order of their numbers. It is called only from here and from the other collective calls. If the ranks span
    /// hosts, each starts to listen on all its interfaces, unless `PEAL_LISTEN` says where. Each pair of ranks goes
    /// through its NICs if those reach each other. It fails if the hosts have NICs and no two reach each other.
    pub fn new(
        context: &Context,
        rank: u32,
        size: u32,
        all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        Self::join(Ok(context), rank, size, Box::new(all_gather))
    }

    /// A rank that has no context takes part all the same, so that the others fail too.
    pub(super) fn join(context: Result<&Context>, rank: u32, size: u32, all_gather: AllGather) -> Result<Self> {
        // `size` may be what is wrong, and then the all-gather would write past its buffer.
        if rank >= size {
            return Err(Error::new(Status::InvalidArgument, format_args!("a group of {size} has no rank {rank}")));
        }
        Self::form(context, rank, Collective { size, all_gather }).map_err(|error| error.during("forming a group"))
    }

    fn form(context: Result<&Context>, rank: u32, mut collective: Collective) -> Result<Self> {
        let numbers = collective.gather_equal(&rank.to_le_bytes())?;
        if !numbers.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number)).eq(0..collective.size) {
            return Err(Error::new(Status::InvalidArgument, "the all-gather does not return the ranks in their order"));
        }
        let context =
            collective.agree(context.and_then(|context| context.runtime().owner.check().map(|()| context)))?;
        let peers = connect_all(context, rank as usize, &mut collective)?;
        (0..).zip(&peers).for_each(|(rank, peer)| _ = peer.session.rank.set(rank));
        let host_barrier = Mutex::new(Barrier::new(rank, &peers, &mut collective, 1, false)?);
        let kernel_barrier = Barrier::new(rank, &peers, &mut collective, BARRIERS, context.gpu().is_some())?;
        Ok(Self { rank, collective: Mutex::new(collective), host_barrier, kernel_barrier, peers })
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> u32 {
        self.peers.len() as u32
    }

    /// The connection to each rank, this one included, by number.
    pub fn connections(&self) -> &[Connection] {
        &self.peers
    }

    /// The handle by which the context's kernels name this group.
    pub fn handle(&self) -> GroupHandle {
        self.peers[0].session.runtime.proxy.expect_device_posts();
        self.kernel_barrier.handle
    }

    /// Every rank calls this with a region of its own, and gets an import of each, by rank.
    pub fn import_all(&self, region: &Region) -> Result<Vec<Import>> {
        self.exchange(Ok(region))
    }

    /// A rank that has no region takes part all the same, so that the others fail too.
    pub(super) fn exchange(&self, region: Result<&Region>) -> Result<Vec<Import>> {
        self.peers[0].session.runtime.owner.check()?;
        self.collective.lock().import_all(&self.peers, region.and_then(Region::key), Connection::import)
    }

    /// Succeeds on every rank, or on none.
    pub(super) fn agree<T>(&self, mine: Result<T>) -> Result<T> {
        self.collective.lock().agree(mine)
    }

    /// Flushes the host's channels to every rank, and waits until all have done the same. It is separate from the
    /// kernels' barrier. After a timeout, call it again to continue the same barrier. The other ranks may have passed
    /// it by then, so they may not see what was posted in between.
    pub fn barrier(&self, timeout: Duration) -> Result<()> {
        self.peers[0].session.runtime.owner.check()?;
        let (barrier, started, _range) = (self.host_barrier.lock(), Instant::now(), profiler::range("barrier"));
        let mut left = timeout;
        for Connection { session, .. } in &self.peers {
            let lost = || session.lost_list(ALL_CHANNELS).map_or(Ok(()), |(_, status)| Err(status));
            let posted = session.await_lists_for_flush(ALL_CHANNELS, &mut left).and_then(|()| lost());
            posted.map_err(|status| session.explain(status, ALL_CHANNELS, session.path).during("in a barrier"))?;
        }
        // SAFETY: the handle is this group's, for host threads, and the lock lets in one at a time.
        let outcome = unsafe { peal_device::barrier(Thread, barrier.handle, nanoseconds(left)) };
        self.peers[0].session.runtime.proxy.wake_if_sleeping();
        if outcome.is_ok() {
            // This rank may exit next, so its own arrival must not stay queued. A rank that is lost by now has already
            // seen that arrival.
            self.peers.iter().for_each(|peer| _ = peer.flush(0, timeout.saturating_sub(started.elapsed())));
        }
        outcome.map_err(|status| {
            let failed =
                self.peers.iter().zip(0..).find_map(|(peer, rank): (_, u32)| Some((peer.failure().ok()??, rank)));
            match failed.filter(|_| status != Status::TimedOut) {
                Some((failure, rank)) => {
                    Error::new(status, format_args!("channel {} to rank {rank}: {}", failure.channel, failure.message))
                }
                None => {
                    let waits = self.peers[0].context.sessions().failed_waits(false).into_iter();
                    let own = waits.rev().find(|wait| matches!(wait.operation, WaitKind::Barrier | WaitKind::Flush));
                    let own = own.filter(|wait| wait.status == status && !left.is_zero());
                    own.map_or_else(|| status.into(), |wait| Error::new(status, wait))
                }
            }
            .during("in a barrier")
        })
    }

    /// Leaves the group. It [disconnects](Connection::disconnect) from every rank, and returns the first failure.
    pub fn destroy(self) -> Result<()> {
        self.leave()
    }

    fn leave(&self) -> Result<()> {
        Connection::disconnect_all(&self.peers).map_err(|error| error.during("leaving a group"))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        log_failure(self.leave());
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.peers.len())
            .finish_non_exhaustive()
    }
}

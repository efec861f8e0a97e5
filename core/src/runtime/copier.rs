//! The host's mapped copies on a GPU: one launch for each list.
//!
//! A kernel cannot start while others fill the GPU, and those may be waiting for this very data. The driver's copies
//! within a GPU are kernels too. So a launch that does not start in time is cancelled, and the copy engines move its
//! bytes through host memory until the GPU has room again.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::{Duration, Instant};

use peal_device::internals::copy_list::{
    CopyCounters, CopyElement, CopyList, LaunchWords, Page, PageSelection, launch_state,
};
use peal_device::internals::sys::{Order, pause};

use super::list_memory::{Lease, ListMemory};
use super::stream_kernels::argument;
use super::work_queue::log_failure;
use crate::memory::MemoryBlock;
use crate::sys::cuda::{Attribute, Gpu, Kernel, Stream};
use crate::sys::stopwatch::nanoseconds;
use crate::sys::sync::Mutex;
use crate::{Mode, Result};

const LAUNCHES: usize = u64::BITS as usize;
const THREADS: u32 = 256;
const WARPS_PER_BLOCK: u32 = THREADS / 32;
/// Enough loads in flight to fill the memory's bandwidth.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 2;
/// Cutting a list into more slices than this would cost more than it evens out.
const MOST_SLICES: u64 = 1 << 20;
const SHORTEST_SLICE: u64 = 4096;
/// How long a launch may wait to start while no other of ours runs.
const START_TIMEOUT: Duration = Duration::from_millis(20);
const BOUNCE_BYTES: u64 = 256 << 10;
const BOUNCES_PER_STEP: usize = 32;

/// The pages of a prepared list, as the host and the GPU read them.
#[derive(Clone, Copy)]
pub(crate) struct PageTable {
    pub on_host: *const Page,
    pub on_gpu: *const Page,
    pub count: u32,
}

/// The copies of a list. Their addresses are the GPU's.
pub(crate) enum Copies {
    /// An array of [`CopyElement`].
    Listed(Lease),
    /// The destinations' pages and the sources', and then the indices into each.
    Pages([PageTable; 2], Lease),
    /// The first copy, and the distances from each destination and source to the next.
    Strided(CopyElement, [u64; 2]),
}

/// How large a list is.
#[derive(Clone, Copy, Default)]
pub(crate) struct ListSize {
    pub count: u32,
    /// The bytes of all its elements, and of the longest.
    pub bytes: u64,
    pub longest: u64,
}

/// Whether a step got anything done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Advance {
    Waiting,
    Worked,
    Finished,
}

/// One list on its way.
pub(crate) struct CopyJob {
    copies: Copies,
    size: ListSize,
    /// The first element that has not gone through host memory whole, and how many of its bytes have.
    next: u32,
    offset: u64,
    /// Which words its launch has, and when it was made or last looked after.
    launch: Option<(usize, Instant)>,
}

// SAFETY: the page tables never change, and outlast the job.
unsafe impl Send for CopyJob {}

impl CopyJob {
    /// # Safety
    /// There are `size.count` copies, at least one, with checked indices. Their ranges and page tables stay valid until
    /// [`Copier::advance`] has finished the job or failed.
    pub unsafe fn new(copies: Copies, size: ListSize) -> Self {
        Self { copies, size, next: 0, offset: 0, launch: None }
    }

    /// The copies from `next` on.
    fn rest(&self, on_gpu: bool) -> CopyList {
        let (next, count, none) = (self.next as usize, self.size.count, PageSelection::NONE);
        let (elements, first, strides) = (std::ptr::null(), CopyElement::default(), [0; 2]);
        let list =
            CopyList { elements, to: none, from: none, first, strides, count: count - self.next, slices_log2: 0 };
        match &self.copies {
            Copies::Listed(lease) => CopyList { elements: lease.as_ptr::<CopyElement>().wrapping_add(next), ..list },
            Copies::Pages(tables, lease) => {
                let [to, from] = [0, 1].map(|nth| PageSelection {
                    pages: if on_gpu { tables[nth].on_gpu } else { tables[nth].on_host },
                    page_count: tables[nth].count,
                    indices: lease.as_ptr::<u32>().wrapping_add(nth * count as usize + next),
                });
                CopyList { to, from, ..list }
            }
            &Copies::Strided(CopyElement { to, from, bytes }, strides) => {
                let [to, from] = [to + next as u64 * strides[0], from + next as u64 * strides[1]];
                CopyList { first: CopyElement { to, from, bytes }, strides, ..list }
            }
        }
    }

    /// The array that a kernel would have to read, if it is not pinned.
    fn unpinned(&mut self) -> Option<&mut Lease> {
        match &mut self.copies {
            Copies::Listed(lease) | Copies::Pages(_, lease) if !lease.is_pinned() => Some(lease),
            _ => None,
        }
    }
}

/// What the host shares with the kernels, in pinned memory.
#[repr(C)]
struct PinnedParts {
    words: [LaunchWords; LAUNCHES],
    bounce: [u8; BOUNCE_BYTES as usize],
}

struct Launches {
    /// A bit for each set of words that is in use, and for each whose launch was cancelled and has yet to run.
    taken: u64,
    cancelled: u64,
    finished_at: Instant,
}

pub(crate) struct Copier {
    gpu: Arc<Gpu>,
    kernel: Kernel,
    stream: Stream,
    most_blocks: u32,
    /// Where kernels read their lists.
    pub lists: Arc<ListMemory>,
    pinned: MemoryBlock,
    /// One set serves all launches, which share a stream.
    counters: MemoryBlock,
    launches: Mutex<Launches>,
    /// How many pieces have gone through host memory. It is held while the buffer for that is in use.
    pub bounced: Mutex<u64>,
}

impl Copier {
    pub fn new(gpu: &Arc<Gpu>, kernel: Kernel, requests: usize) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            kernel,
            stream: Stream::with_priority(gpu, i32::MIN)?,
            most_blocks: gpu.attribute(Attribute::MultiprocessorCount)?.max(1) as u32 * BLOCKS_PER_MULTIPROCESSOR,
            lists: ListMemory::new(Some(gpu), u64::MAX, requests)?,
            pinned: MemoryBlock::pinned(gpu, size_of::<PinnedParts>() as u64)?,
            counters: MemoryBlock::device(gpu, size_of::<CopyCounters>() as u64, 128, Mode::No)?,
            launches: Mutex::new(Launches { taken: 0, cancelled: 0, finished_at: Instant::now() }),
            bounced: Mutex::default(),
        })
    }

    fn words(&self) -> &[LaunchWords; LAUNCHES] {
        // SAFETY: the block is a `PinnedParts`, which starts with its words, and zeros are valid for those.
        unsafe { &*(self.pinned.addr() as *const _) }
    }

    fn state(&self, launch: usize) -> u32 {
        // Pairs with the fence before the kernel's store of `DONE`.
        self.words()[launch].state.load(Order::SysAcquire)
    }

    /// Into how many slices each element is cut, as a power of two, so that every warp has several.
    pub fn slices_log2(&self, ListSize { count, bytes, longest }: ListSize) -> u32 {
        let slice = (bytes / u64::from(2 * self.most_blocks * WARPS_PER_BLOCK)).max(SHORTEST_SLICE);
        let wanted = longest.div_ceil(slice).next_power_of_two();
        wanted.min(MOST_SLICES / u64::from(count.max(1))).max(1).ilog2()
    }

    /// Whether a cancelled launch is still held up, as any later one would be.
    fn is_blocked(&self, launches: &mut Launches) -> bool {
        while launches.cancelled != 0 {
            let launch = launches.cancelled.trailing_zeros() as usize;
            if self.state(launch) != launch_state::DECLINED {
                return true;
            }
            launches.cancelled &= !(1 << launch);
            launches.taken &= !(1 << launch);
        }
        false
    }

    /// Launches the rest of a job if that needs no wait, and says whether it did.
    pub fn try_launch(&self, job: &mut CopyJob) -> Result<bool> {
        let mut launches = self.launches.lock();
        if self.is_blocked(&mut launches) || launches.taken == u64::MAX || job.unpinned().is_some() {
            return Ok(false);
        }
        let launch = launches.taken.trailing_ones() as usize;
        let mut list = CopyList { slices_log2: self.slices_log2(job.size), ..job.rest(true) };
        let blocks = (list.count << list.slices_log2).div_ceil(WARPS_PER_BLOCK).min(self.most_blocks);
        let (mut counters, mut words) = (self.counters.addr(), &self.words()[launch]);
        words.reset();
        let arguments = &mut [argument(&mut list), argument(&mut counters), argument(&mut words)];
        // SAFETY: these are the kernel's parameters. The job's ranges last until the kernel is done, or it is cancelled
        // and reads none of them. The words and the counters last until the stream is idle.
        unsafe { self.kernel.launch(self.stream.raw(), blocks, THREADS, arguments) }?;
        launches.taken |= 1 << launch;
        job.launch = Some((launch, Instant::now()));
        Ok(true)
    }

    /// Takes a job one step further. It waits for no kernel.
    pub fn advance(&self, job: &mut CopyJob) -> Result<Advance> {
        if let Some((launch, since)) = job.launch {
            return self.look_after(job, launch, since);
        } else if self.is_blocked(&mut self.launches.lock()) {
            return self.bounce(job);
        } else if let Some(lease) = job.unpinned()
            && let Some(pinned) = self.lists.lease(lease.bytes().len() as u64)?
        {
            *lease = pinned.filled_with(lease.bytes());
        }
        Ok(if self.try_launch(job)? { Advance::Worked } else { Advance::Waiting })
    }

    fn look_after(&self, job: &mut CopyJob, launch: usize, since: Instant) -> Result<Advance> {
        let state = self.state(launch);
        if state == launch_state::DONE || state == launch_state::DECLINED {
            let mut launches = self.launches.lock();
            (launches.taken, launches.finished_at) = (launches.taken & !(1 << launch), Instant::now());
            job.launch = None;
            return Ok(if state == launch_state::DONE { Advance::Finished } else { Advance::Worked });
        } else if since.elapsed() < START_TIMEOUT {
            return Ok(Advance::Waiting);
        }
        let mut launches = self.launches.lock();
        if (0..LAUNCHES).any(|launch| self.state(launch) == launch_state::STARTED) {
            drop(launches);
            job.launch = Some((launch, Instant::now()));
            // A kernel that has faulted never says so, but every later call of the driver does.
            // SAFETY: the counters are readable.
            unsafe { self.gpu.read(self.counters.addr(), &mut [0]) }?;
        } else if launches.finished_at.elapsed() >= START_TIMEOUT && self.words()[launch].cancel() {
            launches.cancelled |= 1 << launch;
            job.launch = None;
            return Ok(Advance::Worked);
        }
        Ok(Advance::Waiting)
    }

    /// Has the copy engines move some more of a job, through host memory.
    fn bounce(&self, job: &mut CopyJob) -> Result<Advance> {
        let (mut bounced, buffer) = (self.bounced.lock(), self.pinned.addr() + offset_of!(PinnedParts, bounce) as u64);
        let pieces = std::iter::from_fn(|| {
            // SAFETY: an element is left, and the host reads its own page tables.
            let CopyElement { to, from, bytes } =
                (job.next < job.size.count).then(|| unsafe { job.rest(false).element(0) })?;
            let (at, piece) = (job.offset, (bytes - job.offset).min(BOUNCE_BYTES));
            (job.next, job.offset) = if at + piece == bytes { (job.next + 1, 0) } else { (job.next, at + piece) };
            *bounced += 1;
            Some([(buffer, from + at, piece), (to + at, buffer, piece)])
        });
        // SAFETY: the job's ranges are valid. The copies share a stream, so each piece leaves the buffer before the next
        // enters it.
        unsafe { self.gpu.copy_all(pieces.take(BOUNCES_PER_STEP).flatten().filter(|copy| copy.2 != 0)) }?;
        Ok(if job.next == job.size.count { Advance::Finished } else { Advance::Worked })
    }

    /// Makes one copy within or between GPUs, and waits for it.
    ///
    /// # Safety
    /// Both ranges are valid for the GPU's threads, and are equal or apart.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        let (copies, started) = (Copies::Strided(CopyElement { to, from, bytes }, [0; 2]), Instant::now());
        // SAFETY: the ranges last until this returns.
        let mut job = unsafe { CopyJob::new(copies, ListSize { count: 1, bytes, longest: bytes }) };
        while bytes != 0 && self.advance(&mut job)? != Advance::Finished {
            pause(nanoseconds(started.elapsed()));
        }
        Ok(())
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // A cancelled launch may be queued still, and will write its words.
        log_failure(self.stream.synchronize());
    }
}

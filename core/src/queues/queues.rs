//! Opening a peer's queues, and the consumer's end of each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::{
    Links, NicState, Queue, RESULT_CELLS, Ring, RingFlags, SignalFlush, initial_ready_bits, ready_words,
};
use peal_device::internals::staging::{CHUNK_BYTES, CHUNKS_PER_WORD, Credit, return_chunk};
use peal_device::internals::sys::{Order, Word32, Word64, split};
use peal_device::internals::wqe::{self, Completion, Wqebb};

use super::QueueSet;
use super::layout::Results;
use crate::{Result, Status};

/// What differs among the paths that a proxy serves.
#[derive(Clone, Copy)]
pub(crate) struct QueueOptions {
    /// The index of the first request.
    pub start: u32,
    /// The peer's inbox, if this side's threads can apply it.
    pub peer_inbox: *const Inbox,
    /// The memory key of the result cells.
    pub results_key: u32,
}

/// What posters use of a queue that a NIC consumes, in place of what a side has for its proxy.
pub(crate) struct NicEnd {
    pub slots: *const Wqebb,
    pub record: *const Word32,
    pub doorbell: *const Word64,
    pub qp_number: u32,
    pub completion: *const Completion,
    pub results: *const Word64,
    pub results_key: u32,
    pub nic: NicState,
}

impl QueueSet {
    pub fn queue(&self, peer: u32, channel: u32) -> *const Queue {
        let (block, nth) = self.block_of(peer);
        self.peers_near.queues.ptr(block.near.addr(), nth * self.peers_near.peer_stride + channel)
    }

    fn credit(&self, peer: u32) -> *const Credit {
        let (block, nth) = self.block_of(peer);
        self.peers_near.credits.ptr(block.near.addr(), nth)
    }

    /// A count that the proxy changes whenever the peer makes progress.
    pub fn activity(&self, peer: u32) -> &Word32 {
        let (block, nth) = self.block_of(peer);
        // SAFETY: the word is in a far block, which is host memory and lives as long as the side.
        unsafe { &*self.peers_far.activity.ptr(block.far.addr(), nth) }
    }

    /// How many chunks of staging the proxy has given back for a peer.
    fn returned_count(&self, peer: u32) -> &Word32 {
        let (block, nth) = self.block_of(peer);
        // SAFETY: as in `activity`.
        unsafe { &*self.peers_far.returned_counts.ptr(block.far.addr(), nth) }
    }

    /// The address and length of the result cells of all the queues in a peer's block.
    pub fn result_cells(&self, peer: u32) -> (u64, u64) {
        self.peers_far.results.span(self.block_of(peer).0.far.addr())
    }

    /// Makes the queues of a peer's slot empty and sound, and returns their consumer's ends.
    ///
    /// # Safety
    /// No poster or consumer of the slot's last peer is left, and its staging has been returned.
    pub unsafe fn open_queues(self: &Arc<Self>, peer: u32, options: QueueOptions) -> Result<Vec<ConsumerEnd>> {
        let near = self.near_block.addr();
        let ends: Vec<_> = (0..self.encoder.channels).map(|channel| ConsumerEnd::new(self, peer, channel)).collect();
        let queues = ends.iter().zip(0..).map(|(end, channel)| {
            end.record().store(wqe::record(options.start), Order::SysRelaxed);
            end.completion().reset(options.start);
            let ring = Ring {
                slots: end.slots,
                ready_bits: self.ready_bits(peer, channel),
                record: end.record,
                doorbell: std::ptr::null(),
                depth: self.depth,
                qp_number: channel,
                flags: if self.is_on_gpu() { RingFlags::IN_HOST_MEMORY } else { RingFlags::empty() },
            };
            let links = Links {
                completion: end.completion,
                activity: self.activity(peer),
                rank: self.near.rank.ptr(near, 0_u32),
                credit: self.credit(peer),
                peer_inbox: options.peer_inbox,
                results: end.results.cast(),
                results_key: options.results_key,
            };
            // SAFETY: all are in this side's blocks, but for the peer's inbox, which the caller keeps alive.
            unsafe { Queue::new(ring, links, options.start) }
        });
        // SAFETY: the caller's promise.
        unsafe { self.install(peer, &queues.collect::<Vec<_>>(), options.start) }.map(|()| ends)
    }

    /// Opens the queues of a peer's slot over a NIC's own rings, which lie in the same kind of memory as the posters.
    ///
    /// # Safety
    /// As for [`QueueSet::open_queues`]. There is an end for each channel, set for `start`, that outlasts every poster.
    pub unsafe fn open_nic_queues(&self, peer: u32, ends: &[NicEnd], start: u32) -> Result<()> {
        let (rank, credit) = (self.near.rank.ptr(self.near_block.addr(), 0_u32), self.credit(peer));
        let (activity, peer_inbox) = (std::ptr::null(), std::ptr::null());
        let queues = ends.iter().zip(0..).map(|(end, channel)| {
            let NicEnd { slots, record, doorbell, qp_number, completion, results, results_key, nic } = *end;
            let ready_bits = self.ready_bits(peer, channel);
            let ring =
                Ring { slots, ready_bits, record, doorbell, depth: self.depth, qp_number, flags: RingFlags::empty() };
            let links = Links { completion, activity, rank, credit, peer_inbox, results, results_key };
            // SAFETY: the caller's promise.
            unsafe {
                let mut queue = Queue::new(ring, links, start);
                queue.set_nic(nic);
                queue
            }
        });
        // SAFETY: the caller's promise.
        unsafe { self.install(peer, &queues.collect::<Vec<_>>(), start) }
    }

    /// Tells the queues that a NIC consumes for a peer which signals must push earlier data in.
    pub fn set_signal_flush(&self, peer: u32, signal_flush: SignalFlush) -> Result<()> {
        let word = |channel| self.queue(peer, channel) as u64 + Queue::SIGNAL_FLUSH_OFFSET as u64;
        (0..self.encoder.channels).try_for_each(|channel| self.store(word(channel), &[signal_flush as u32]))
    }

    /// Makes each queue of the slot `fallback` the twin of that channel's in the slot `peer`.
    pub fn link_twins(&self, peer: u32, fallback: u32) -> Result<()> {
        (0..self.encoder.channels).try_for_each(|channel| {
            let [by_nic, by_messages] = [peer, fallback].map(|slot| self.queue(slot, channel) as u64);
            self.store(by_nic + Queue::TWIN_OFFSET as u64, &split(by_messages))?;
            self.store(by_messages + Queue::TWIN_OFFSET as u64, &split(by_nic | Queue::IS_FALLBACK))
        })
    }

    fn ready_bits(&self, peer: u32, channel: u32) -> *const Word64 {
        let ((block, nth), near) = (self.block_of(peer), &self.peers_near);
        near.ready_bits
            .ptr(block.near.addr(), u64::from(nth * near.peer_stride + channel) * u64::from(near.ready_stride))
    }

    /// Writes a slot's queues, with fresh marks and credit. Nobody may be using the slot.
    unsafe fn install(&self, peer: u32, queues: &[Queue], start: u32) -> Result<()> {
        let stride = self.peers_near.ready_stride;
        let ready_bits = (0..stride).map(|word| initial_ready_bits(word % ready_words(self.depth), start, self.depth));
        let ready_bits: Vec<_> = ready_bits.cycle().take(queues.len() * stride as usize).map(Word64::new).collect();
        let (returned, [taken, known_returned, polling]) = (self.returned_count(peer), Default::default());
        self.needs_sys_fence(peer).store(false, Ordering::Relaxed);
        returned.store(0, Order::SysRelaxed);
        // SAFETY: the caller's promise that nobody uses the slot.
        unsafe {
            self.write(self.credit(peer), &[Credit { taken, known_returned, polling, returned }])?;
            self.write(self.ready_bits(peer, 0), &ready_bits)?;
            self.write(self.queue(peer, 0), queues)
        }
    }

    fn needs_sys_fence(&self, peer: u32) -> &AtomicBool {
        let (block, nth) = self.block_of(peer);
        &block.needs_sys_fence[nth as usize]
    }

    /// Makes a peer's mapped signals fence for the whole system from now on, even those that lie in this GPU.
    pub(super) fn widen_fences(&self, peer: u32) -> Result<()> {
        if !self.needs_sys_fence(peer).load(Ordering::Acquire) {
            for channel in 0..self.encoder.channels {
                self.store(self.queue(peer, channel) as u64 + Queue::NEEDS_SYS_FENCE_OFFSET as u64, &[1])?;
            }
            self.needs_sys_fence(peer).store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Fails a channel, so that posts there fail at once, unless it has failed before.
    pub fn fail_channel(&self, peer: u32, channel: u32, cause: Status) -> Result<()> {
        if self.failures(peer)?[channel as usize].is_none() { self.mark_failed(peer, channel, cause) } else { Ok(()) }
    }

    fn mark_failed(&self, peer: u32, channel: u32, cause: Status) -> Result<()> {
        let queue = self.queue(peer, channel);
        if self.is_on_gpu() {
            return self.store(queue as u64 + Queue::FAILURE_OFFSET as u64, &[cause as u32]);
        }
        // SAFETY: the queue is open, and in host memory.
        _ = unsafe { &*queue }.fail(cause);
        Ok(())
    }

    /// Fails those of a peer's channels that have not failed yet, so that each keeps its first cause.
    pub fn fail_peer(&self, peer: u32, cause: Status) -> Result<()> {
        let sound = (0..).zip(self.failures(peer)?).filter(|(_, failure)| failure.is_none());
        sound.map(|(channel, _)| self.mark_failed(peer, channel, cause)).fold(Ok(()), Result::and)
    }

    /// The first of a peer's channels that has failed, and why.
    pub fn first_failure(&self, peer: u32) -> Result<Option<(u32, Status)>> {
        Ok((0..).zip(self.failures(peer)?).find_map(|(channel, failure)| Some((channel, failure?))))
    }

    fn failures(&self, peer: u32) -> Result<Vec<Option<Status>>> {
        self.inspect(peer, |queue| Ok(queue.failure()))
    }
}

/// What a proxy reads and writes of one queue.
pub(crate) struct ConsumerEnd {
    side: Arc<QueueSet>,
    channel: u32,
    depth: u32,
    slots: *const Wqebb,
    record: *const Word32,
    completion: *const Completion,
    results: *const Results,
    activity: *const Word32,
    returned_count: *const Word32,
}

// SAFETY: the pointers lead into the side's host memory, which is made to be shared.
unsafe impl Send for ConsumerEnd {}

impl ConsumerEnd {
    fn new(side: &Arc<QueueSet>, peer: u32, channel: u32) -> Self {
        let ((block, nth), far) = (side.block_of(peer), &side.peers_far);
        let (base, queue) = (block.far.addr(), nth * side.encoder.channels + channel);
        Self {
            side: side.clone(),
            channel,
            depth: side.depth,
            slots: far.slots.ptr(base, u64::from(queue) * u64::from(side.depth)),
            record: far.records.ptr(base, queue),
            completion: far.completions.ptr(base, queue),
            results: far.results.ptr(base, queue),
            activity: side.activity(peer),
            returned_count: side.returned_count(peer),
        }
    }

    pub fn side(&self) -> &Arc<QueueSet> {
        &self.side
    }

    pub fn channel(&self) -> u32 {
        self.channel
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// The doorbell records of all of its peer's channels on this side, which live as long as the side.
    pub fn records(&self) -> *const [Word32] {
        std::ptr::slice_from_raw_parts(
            self.record.wrapping_sub(self.channel as usize),
            self.side.encoder.channels as usize,
        )
    }

    fn record(&self) -> &Word32 {
        // SAFETY: in the side's block, which `self` keeps alive. Likewise below.
        unsafe { &*self.record }
    }

    pub fn completion(&self) -> &Completion {
        // SAFETY: as above.
        unsafe { &*self.completion }
    }

    /// See [`QueueSet::activity`].
    #[inline]
    pub fn activity(&self) -> &Word32 {
        // SAFETY: as above.
        unsafe { &*self.activity }
    }

    #[inline]
    pub fn slot(&self, index: u32) -> &Wqebb {
        // SAFETY: as above, and the mask keeps the index inside the ring.
        unsafe { &*self.slots.add((index & (self.depth - 1)) as usize) }
    }

    /// The index after the last request that has been rung, given one that is not ahead of it.
    #[inline]
    pub fn rung(&self, consumed: u32) -> u32 {
        // Pairs with the publisher's fence before the record: the requests below it are written.
        let recorded = wqe::recorded(self.record().load(Order::SysAcquire));
        consumed.wrapping_add(recorded.wrapping_sub(consumed as u16).into())
    }

    /// The number of the result cell at `address`, unless nobody will read that result.
    #[inline]
    pub fn result_cell_at(&self, address: u64) -> Option<u32> {
        u32::try_from(address.wrapping_sub(self.results as u64) / 8).ok().filter(|&cell| cell < RESULT_CELLS)
    }

    /// Writes a result, which the request's completion then publishes.
    pub fn set_result(&self, cell: u32, value: u64) {
        // SAFETY: as above.
        (unsafe { &*self.results })[cell as usize].store(value, Order::SysRelaxed);
    }

    /// The staging chunk that holds this range, if one does.
    #[inline]
    pub fn chunk_at(&self, address: u64, bytes: u32) -> Option<u32> {
        let offset = address.checked_sub(self.side.far.chunks.at(self.side.far_block.addr(), 0_u32))?;
        let chunk = u32::try_from(offset / u64::from(CHUNK_BYTES)).ok()?;
        let fits = offset % u64::from(CHUNK_BYTES) + u64::from(bytes) <= u64::from(CHUNK_BYTES);
        (fits && chunk < self.side.staging_words * CHUNKS_PER_WORD).then_some(chunk)
    }

    /// Gives back a chunk. Callers hold the proxy's lock.
    #[inline]
    pub fn return_chunk(&self, chunk: u32) {
        let (far, base) = (&self.side.far, self.side.far_block.addr());
        // SAFETY: as above.
        let (bitmap, count) = unsafe {
            let bitmap = far.returned_chunks.ptr(base, 0_u32);
            (std::slice::from_raw_parts(bitmap, self.side.staging_words as usize), &*self.returned_count)
        };
        return_chunk(bitmap, count, chunk);
    }

    /// Zeroes the ring, so that no old request looks like one of the slot's next peer.
    ///
    /// # Safety
    /// No poster is left.
    pub unsafe fn clear(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.slots.cast_mut().write_bytes(0, self.side.depth as usize) };
    }
}

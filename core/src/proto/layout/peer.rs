//! One peer slot: its send queues, with their rings, doorbell records and CQEs.

use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, MAX_RAILS};
use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::{Links, NicState, Queue, Ring, RingFlags, initial_ready_bits, ready_words};
use peal_device::internals::staging::Credit;
use peal_device::internals::sys::{Order, Word32, Word64};
use peal_device::internals::wqe::{self, Completion, Wqebb};
use peal_device::{PeerHandle, RemoteHandle};

use super::blocks::{Blocks, Results};
use super::context::{ContextMemory, DescriptorSlot, Id};
use super::store::{Store, write_all};

/// The parts of a send queue that its consumer, a proxy or a NIC, reads and writes.
#[derive(Clone, Copy)]
pub struct SqBuffers {
    /// The ring of WQEs.
    pub slots: *const Wqebb,
    /// The doorbell record.
    pub record: *const Word32,
    /// The one CQE, which each completion overwrites.
    pub completion: *const Completion,
    /// Where the old values of atomics go.
    pub results: *const Results,
}

/// A send queue that a NIC consumes.
pub struct NicQueue {
    /// They lie in the posting threads' own kind of memory.
    pub buffers: SqBuffers,
    /// The doorbell register, or null if a CPU thread rings it.
    pub doorbell: *const Word64,
    /// The QP's number.
    pub qp_number: u32,
    /// The lkey of the result cells.
    pub results_key: u32,
    /// What flushes need.
    pub nic: NicState,
}

/// The channels that lead to another NIC than the peer's first, as a bit for each channel number modulo [`MAX_RAILS`].
#[derive(Clone, Copy, Debug, Default)]
pub struct OtherRails(pub u8);

/// One slot in a pair of peer blocks.
#[derive(Clone, Copy)]
pub struct PeerMemory<'a> {
    context: &'a ContextMemory,
    at: Blocks,
    nth: u32,
}

impl<'a> PeerMemory<'a> {
    /// The `nth` slot of the blocks.
    ///
    /// # Safety
    /// As for [`ContextMemory::new`], with the lengths of [`QueueSizes::peer_bytes`](super::QueueSizes::peer_bytes).
    pub unsafe fn new(context: &'a ContextMemory, at: Blocks, nth: u32) -> Self {
        Self { context, at, nth }
    }

    fn queue_index(self, channel: u32) -> u64 {
        (self.nth * self.context.peer_local.peer_stride + channel).into()
    }

    /// What posting threads know of one channel.
    #[inline]
    pub fn queue(self, channel: u32) -> *const Queue {
        self.context.peer_local.queues.ptr(self.at.local, self.queue_index(channel))
    }

    fn ready_bits(self, channel: u32) -> *const Word64 {
        let layout = &self.context.peer_local;
        layout.ready_bits.ptr(self.at.local, self.queue_index(channel) * u64::from(layout.ready_stride))
    }

    fn credit(self) -> *const Credit {
        self.context.peer_local.credits.ptr(self.at.local, self.nth)
    }

    /// The peer's own descriptor.
    pub fn descriptor(self) -> DescriptorSlot {
        DescriptorSlot(self.context.peer_local.descriptors.at(self.at.local, self.nth))
    }

    /// A count that the host changes whenever the peer makes progress, and while a NIC waits for its link to return.
    pub fn activity(self) -> &'a Word32 {
        // SAFETY: the word is in the host block, which outlasts the context's memory.
        unsafe { &*self.context.peer_host.activity.ptr(self.at.host, self.nth) }
    }

    /// How many staging chunks the proxy has given back for the peer.
    pub fn returned_count(self) -> &'a Word32 {
        // SAFETY: the word is in the host block, which outlasts the context's memory.
        unsafe { &*self.context.peer_host.returned_counts.ptr(self.at.host, self.nth) }
    }

    /// The address and length of the result cells of all the slots in these blocks.
    pub fn result_cells(self) -> (u64, u64) {
        self.context.peer_host.results.span(self.at.host)
    }

    /// A channel's buffers in the host block, for a proxy. The records of a peer's channels are adjacent.
    pub fn buffers(self, channel: u32) -> SqBuffers {
        let (layout, sizes) = (&self.context.peer_host, &self.context.sizes);
        let queue = u64::from(self.nth * sizes.channels + channel);
        SqBuffers {
            slots: layout.slots.ptr(self.at.host, queue * u64::from(sizes.queue_depth)),
            record: layout.records.ptr(self.at.host, queue),
            completion: layout.completions.ptr(self.at.host, queue),
            results: layout.results.ptr(self.at.host, queue),
        }
    }

    /// Makes the queues empty, over [their own buffers](Self::buffers), with `start` as their first index.
    /// `peer_inbox` is the peer's if the posting threads can apply it, or null.
    ///
    /// # Safety
    /// No posting thread or consumer of the slot's last peer is left, and its staging has been returned. The inbox
    /// outlasts the new peer's posting threads.
    pub unsafe fn open_for_proxy<S: Store>(
        self,
        store: &S,
        start: u32,
        peer_inbox: *const Inbox,
        results_keys: [u32; MAX_RAILS],
        other_rails: OtherRails,
    ) -> Result<(), S::Error> {
        let flags = if self.context.encoder.on_gpu { RingFlags::IN_HOST_MEMORY } else { RingFlags::empty() };
        let queue = |channel| {
            let buffers = self.buffers(channel);
            let (ring, links) = self.parts(channel, buffers, results_keys[channel as usize % MAX_RAILS], other_rails);
            // SAFETY: all but the inbox is in the blocks, and nobody uses the record or the CQE yet.
            unsafe {
                (*buffers.record).store(wqe::record(start), Order::SysRelaxed);
                (*buffers.completion).reset(start);
                Queue::new(Ring { flags, ..ring }, Links { peer_inbox, ..links }, start)
            }
        };
        // SAFETY: no posting thread or consumer uses the slot, and there is one queue for each channel.
        unsafe { self.install(store, start, (0..self.context.sizes.channels).map(queue)) }
    }

    /// Makes the queues empty, over a NIC's own SQs, with `start` as their first index.
    ///
    /// # Safety
    /// No posting thread of the slot's last peer is left. There is one SQ for each channel, whose record and CQE are
    /// set for `start`, and which outlasts the new peer's posting threads.
    pub unsafe fn open_for_nic<S: Store>(
        self,
        store: &S,
        start: u32,
        queues: impl Iterator<Item = NicQueue>,
        other_rails: OtherRails,
    ) -> Result<(), S::Error> {
        let queues = queues.zip(0..).map(|(NicQueue { buffers, doorbell, qp_number, results_key, nic }, channel)| {
            let (ring, links) = self.parts(channel, buffers, results_key, other_rails);
            // SAFETY: the SQ is set for `start` and outlasts the posting threads, and the rest is in the blocks.
            unsafe {
                let mut queue = Queue::new(Ring { doorbell, qp_number, ..ring }, links, start);
                queue.set_nic(nic);
                queue
            }
        });
        // SAFETY: no posting thread uses the slot, and there is one queue for each channel.
        unsafe { self.install(store, start, queues) }
    }

    /// The parts of a channel's queue that are the same for a proxy and for a NIC.
    fn parts(self, channel: u32, buffers: SqBuffers, results_key: u32, other_rails: OtherRails) -> (Ring, Links) {
        let SqBuffers { slots, record, completion, results } = buffers;
        let ring = Ring {
            slots,
            ready_bits: self.ready_bits(channel),
            record,
            doorbell: core::ptr::null(),
            depth: self.context.sizes.queue_depth,
            qp_number: channel,
            flags: RingFlags::empty(),
        };
        let links = Links {
            completion,
            activity: self.activity(),
            first_rail: match other_rails.0 >> (channel as usize % MAX_RAILS) & 1 {
                0 => core::ptr::null(),
                _ => self.queue(0),
            },
            rank: self.context.device_context(),
            credit: self.credit(),
            peer_inbox: core::ptr::null(),
            results: results.cast(),
            results_key,
        };
        (ring, links)
    }

    /// Writes the queues, with fresh ready bitmaps and staging credit.
    ///
    /// # Safety
    /// Nothing else uses the slot, and there is one queue for each channel.
    unsafe fn install<S: Store>(
        self,
        store: &S,
        start: u32,
        queues: impl Iterator<Item = Queue>,
    ) -> Result<(), S::Error> {
        let (stride, sizes) = (self.context.peer_local.ready_stride, &self.context.sizes);
        let depth = sizes.queue_depth;
        let ready_bits = (0..sizes.channels * stride)
            .map(|word| Word64::new(initial_ready_bits(word % stride % ready_words(depth), start, depth)));
        let (returned, [taken, known_returned, polling]) = (self.returned_count(), Default::default());
        returned.store(0, Order::SysRelaxed);
        // SAFETY: each array of the slot has room for its channels, and the caller has the slot to itself.
        unsafe {
            store.write(self.credit(), &[Credit { taken, known_returned, polling, returned }])?;
            write_all::<_, _, 512>(store, self.ready_bits(0), ready_bits)?;
            write_all::<_, _, 16>(store, self.queue(0), queues)
        }
    }

    /// Describes the peer, whose queues are open, and gives its handle.
    pub fn describe<S: Store>(self, store: &S, id: Id) -> Result<PeerHandle, S::Error> {
        let (slot, descriptor) = (self.descriptor(), Descriptor { owner: self.queue(0) as u64, ..Default::default() });
        slot.describe(store, id, DescriptorFlags::empty(), descriptor)?;
        Ok(self.context.encoder.peer(slot.0, id.generation))
    }

    /// Describes an import from the peer, but for its `owner`, and gives its handle.
    pub fn describe_import<S: Store>(
        self,
        store: &S,
        id: Id,
        flags: DescriptorFlags,
        descriptor: Descriptor,
    ) -> Result<RemoteHandle, S::Error> {
        let slot = self.context.import(id.index);
        slot.describe(store, id, flags, Descriptor { owner: self.queue(0) as u64, ..descriptor })?;
        Ok(self.context.encoder.remote(slot.0, id.generation))
    }
}

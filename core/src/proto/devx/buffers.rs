//! The buffers of a GDAKI queue pair (QP), in memory that the caller has registered with the firmware as a umem.
//!
//! Each QP has its send queue (SQ), and then one control page with its CQE, doorbell records and result cells.

use core::mem::offset_of;

use peal_device::internals::queue::FlushWqe;
use peal_device::internals::sys::{Line, Word32};
use peal_device::internals::wqe::{self, Completion, WqeFlags, Wqebb};
use static_assertions::const_assert;

use super::command::{self, DevxCommand, UmemOffset};
use crate::proto::layout::{Results, SqBuffers, Store};

/// The firmware is told of memory in pages of this size, and an SQ or a CQ must start on one.
pub const PAGE: u64 = 4096;
/// A flush has at most one WQE for each of the peer's two kinds of memory, and for each of this rank's two.
pub const MAX_FLUSH_WQES: usize = 4;

/// A pair of doorbell records: for a receive queue, and for the send queue.
type Records = Line<[Word32; 2]>;

#[repr(C)]
struct ControlPage {
    completion: Completion,
    records: Records,
    /// The firmware demands a doorbell record for the CQ, though nothing updates it.
    completion_records: Records,
    results: Results,
    flush_wqes: [FlushWqe; MAX_FLUSH_WQES],
}

const_assert!(size_of::<ControlPage>() as u64 <= PAGE && offset_of!(ControlPage, completion) == 0);

/// An address in two forms: as posting threads use it, and as the umem offset that the firmware takes.
#[derive(Clone, Copy)]
pub struct UmemAddr {
    address: u64,
    in_umem: UmemOffset,
}

impl UmemAddr {
    /// The first byte of the umem with this number.
    pub fn start_of(umem: u32, address: u64) -> Self {
        Self { address, in_umem: UmemOffset { umem, offset: 0 } }
    }

    fn plus(self, bytes: u64) -> Self {
        Self {
            address: self.address + bytes,
            in_umem: UmemOffset { offset: self.in_umem.offset + bytes, ..self.in_umem },
        }
    }
}

/// Where one QP's buffers lie.
#[derive(Clone, Copy)]
pub struct QpBuffers {
    ring: UmemAddr,
    control: UmemAddr,
    records: UmemAddr,
    depth: u32,
}

const fn ring_bytes(depth: u32) -> u64 {
    (depth as u64 * size_of::<Wqebb>() as u64).next_multiple_of(PAGE)
}

impl QpBuffers {
    /// The length of a umem for `count` QPs whose SQs hold `depth` WQEs.
    pub const fn umem_bytes(count: u32, depth: u32) -> u64 {
        count as u64 * (ring_bytes(depth) + PAGE)
    }

    /// The length of a second umem for only their doorbell records. A CPU thread that rings for a GPU needs those in
    /// host memory.
    pub const fn record_bytes(count: u32) -> u64 {
        (count as u64 * size_of::<Records>() as u64).next_multiple_of(PAGE)
    }

    /// The buffers of the QP with this index.
    pub fn at(umem: UmemAddr, records: Option<UmemAddr>, depth: u32, index: u32) -> Self {
        let ring = umem.plus(Self::umem_bytes(index, depth));
        let control = ring.plus(ring_bytes(depth));
        let records = match records {
            Some(records) => records.plus(u64::from(index) * size_of::<Records>() as u64),
            None => control.plus(offset_of!(ControlPage, records) as u64),
        };
        Self { ring, control, records, depth }
    }

    /// What posting threads use.
    pub fn sq(&self) -> SqBuffers {
        SqBuffers {
            slots: self.ring.address as _,
            record: (self.records.address + size_of::<Word32>() as u64) as _,
            completion: self.control.address as _,
            results: self.control.plus(offset_of!(ControlPage, results) as u64).address as _,
        }
    }

    /// Where a flush finds its WQEs.
    pub fn flush_wqes(&self) -> *const FlushWqe {
        self.control.plus(offset_of!(ControlPage, flush_wqes) as u64).address as _
    }

    /// The command that makes its CQ.
    pub fn create_cq(&self, uar_page: u32, event_queue: u32) -> DevxCommand {
        let record = self.control.plus(offset_of!(ControlPage, completion_records) as u64);
        command::create_cq(self.control.in_umem, record.in_umem, uar_page, event_queue)
    }

    /// The command that makes the QP, in this PD and on this CQ.
    pub fn create_qp(&self, uar_page: u32, pd: u32, cq: u32, ts_format: u8) -> DevxCommand {
        command::create_qp(self.ring.in_umem, self.depth, self.records.in_umem, uar_page, pd, cq, ts_format)
    }

    /// Says in the doorbell record that the WQEs below `head` are written.
    ///
    /// # Safety
    /// The buffers are valid for `store`, and no posting thread is using the QP.
    pub unsafe fn set_record<S: Store>(&self, store: &S, head: u32) -> Result<(), S::Error> {
        // SAFETY: the record is valid for `store`, and no posting thread uses the QP.
        unsafe { store.write(self.sq().record.cast(), &[wqe::record(head)]) }
    }

    /// Makes the SQ and the CQ empty.
    ///
    /// # Safety
    /// As for [`QpBuffers::set_record`], and the QP is new or reset.
    pub unsafe fn clear<S: Store>(&self, store: &S) -> Result<(), S::Error> {
        let completion = Completion::default();
        completion.reset(0);
        // SAFETY: neither the NIC nor a posting thread uses the CQE or the record.
        unsafe { store.write(self.sq().completion, &[completion]).and(self.set_record(store, 0)) }
    }

    /// Stores the flush WQEs in the control page, and writes them to the SQ once, as a probe. The caller then rings the
    /// doorbell.
    ///
    /// # Safety
    /// As for [`QpBuffers::set_record`], and nothing has been posted since [`QpBuffers::clear`].
    pub unsafe fn post_probe<S: Store>(
        &self,
        store: &S,
        qp_number: u32,
        flush_wqes: &heapless::Vec<FlushWqe, MAX_FLUSH_WQES>,
    ) -> Result<(), S::Error> {
        let (slots, count) = (<[Wqebb; MAX_FLUSH_WQES]>::default(), flush_wqes.len());
        // SAFETY: `slots` is a local, the smallest SQ holds that many WQEs, and the caller has the buffers to itself.
        unsafe {
            for (index, flush_wqe) in flush_wqes.iter().enumerate() {
                let flags = if index + 1 == count { WqeFlags::SIGNALLED } else { WqeFlags::empty() };
                slots[index].write(flush_wqe.request(index as u32, qp_number, flags, index == 0));
            }
            store.write(self.flush_wqes(), flush_wqes)?;
            store.write(self.sq().slots, &slots[..count])?;
            self.set_record(store, count as u32)
        }
    }
}

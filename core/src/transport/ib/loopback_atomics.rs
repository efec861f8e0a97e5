//! Atomics that a rank's own NIC makes on the rank's memory, through a queue pair that is connected to itself.

use std::sync::Arc;

use peal_device::internals::inbox::AtomicOp;
use peal_device::internals::sys::split;

use super::domain::IbDomain;
use super::memory::{Access, MemoryRegion};
use super::queue_pair::{CompletionQueue, QueuePair};
use crate::memory::MemoryBlock;
use crate::proxy::{NicAtomic, NicAtomics};
use crate::sys::ibverbs::abi;
use crate::{Error, Result, Status};

/// An atomic, and the read that pushes its value into memory.
const DEPTH: u32 = 2;

pub(super) struct LoopbackAtomics {
    pair: QueuePair,
    completions: Arc<CompletionQueue>,
    result_region: MemoryRegion,
    result: MemoryBlock,
    ib: Arc<IbDomain>,
}

impl LoopbackAtomics {
    pub fn new(ib: Arc<IbDomain>) -> Result<Self> {
        let (nic, result) = (&ib.nic, MemoryBlock::host(8)?);
        // SAFETY: the block is dropped after the region, and is there for the NIC to write.
        let result_region = unsafe { MemoryRegion::host(nic, result.addr(), 8, Access::Local) }?;
        let completions = CompletionQueue::new(nic.device(), DEPTH)?;
        let pair = QueuePair::new(nic, &completions, DEPTH)?;
        pair.connect(&nic.port.route_to(&nic.port.address)?, pair.qp_info(), Access::Remote)?;
        Ok(Self { pair, completions, result_region, result, ib })
    }
}

impl NicAtomics for LoopbackAtomics {
    fn start(&mut self, NicAtomic { op, address, is_in_gpu, rkey, operand, compare }: NicAtomic) -> Result<()> {
        let (opcode, compare_add, swap) = match op {
            AtomicOp::CompareSwap => (abi::WR_ATOMIC_CMP_AND_SWP, compare, operand),
            _ => (abi::WR_ATOMIC_FETCH_AND_ADD, operand, 0),
        };
        let atomic = abi::AtomicTarget { remote_addr: address, compare_add, swap, rkey: split(rkey)[1] };
        let flush = self.ib.in_gpu.as_ref().filter(|_| is_in_gpu).unwrap_or(&self.ib.in_host).for_peers();
        let rdma = abi::RdmaTarget { remote_addr: flush.address.get(), rkey: flush.key.get() };
        let request =
            |opcode, send_flags, target| abi::SendRequest { opcode, send_flags, target, ..Default::default() };
        let mut requests = [
            request(opcode, 0, abi::WrTarget { atomic }),
            request(abi::WR_RDMA_READ, abi::SEND_FENCE | abi::SEND_SIGNALED, abi::WrTarget { rdma }),
        ];
        let result = abi::Segment { addr: self.result.addr(), length: 8, lkey: self.result_region.keys().local };
        // SAFETY: no segment is inline.
        Ok(unsafe { self.pair.post(&mut requests, &mut [result, self.ib.in_host.segment()]) }?)
    }

    fn poll(&mut self) -> Result<Option<u64>> {
        match self.completions.poll(&mut [abi::WorkCompletion::default()])? {
            [] => Ok(None),
            [abi::WorkCompletion { status: abi::WC_SUCCESS, .. }] => {
                // SAFETY: the block holds a word, which the NIC has finished writing.
                Ok(Some(unsafe { (self.result.addr() as *const u64).read_volatile() }))
            }
            [failed, ..] => {
                let why = format_args!(
                    "{} failed an atomic on this rank's memory, with status {}",
                    self.ib.nic, failed.status
                );
                Err(Error::new(Status::Driver, why))
            }
        }
    }
}

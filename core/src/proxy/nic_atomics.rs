//! A NIC that makes atomics on this rank's memory for the proxy. A NIC's atomics are not atomic against a CPU's or a
//! GPU's, so where some of a group's peers reach a rank through its NIC, that makes the atomics of all.

use peal_device::internals::inbox::AtomicOp;

use crate::Result;

/// An add or a compare-and-swap on a checked word.
#[derive(Clone, Copy)]
pub(crate) struct NicAtomic {
    pub op: AtomicOp,
    pub address: u64,
    pub is_in_gpu: bool,
    /// What peers name the word's region by.
    pub rkey: u64,
    pub operand: u64,
    pub compare: u64,
}

/// It makes one atomic at a time. No call waits or allocates, and an error is final. Dropping it stops the NIC.
pub(crate) trait NicAtomics: Send {
    fn start(&mut self, atomic: NicAtomic) -> Result<()>;

    /// The old value, once the new one is in memory.
    fn poll(&mut self) -> Result<Option<u64>>;
}

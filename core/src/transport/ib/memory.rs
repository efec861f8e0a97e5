//! Memory that a NIC may read and write.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::device::{Domain, OwnedVerbs};
use super::nic::Nic;
use crate::memory::MemoryBlock;
use crate::sys::cuda::{Attribute, Gpu};
use crate::sys::ibverbs::abi;
use crate::sys::ibverbs::{Keys, ObjectKind, Pages};
use crate::sys::page_size;
use crate::{Backing, Error, Mode, Result, Status};

/// Who may use an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Only this side's requests.
    Local,
    /// Peers too, for writes, reads and atomics.
    Remote,
    /// Both sides, for reading only. Linux pins read-only pages only for an MR without write access.
    ReadOnly,
}

impl Access {
    pub(crate) fn flags(self) -> u32 {
        let remote = abi::ACCESS_REMOTE_WRITE | abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_ATOMIC;
        match self {
            Self::Local => abi::ACCESS_LOCAL_WRITE,
            Self::Remote => abi::ACCESS_LOCAL_WRITE | remote,
            Self::ReadOnly => abi::ACCESS_REMOTE_READ,
        }
    }
}

/// How a NIC was given memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MrMethod {
    /// Host memory, by its address.
    Host,
    /// GPU memory, as a dma-buf.
    DmaBuf,
    /// GPU memory, by its address, which needs the `nvidia-peermem` module.
    PeerMemory {
        /// Why not as a dma-buf.
        why: String,
    },
}

impl fmt::Display for MrMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host memory"),
            Self::DmaBuf => f.write_str("dma-buf"),
            Self::PeerMemory { why } => write!(f, "peer memory ({why})"),
        }
    }
}

/// Memory that a NIC is given by its address.
pub fn by_address(address: u64, len: u64) -> Pages<'static> {
    Pages { address, len, dma_buf: None, is_data_direct: false }
}

/// Hands GPU memory to `register` as a dma-buf, and failing that by its address, as far as `dma_buf` allows.
/// The memory must not be managed: the driver can crash in exporting that.
pub fn offer_gpu_memory<T>(
    gpu: &Gpu,
    (address, len): (u64, u64),
    dma_buf: Mode,
    is_data_direct: bool,
    mut register: impl FnMut(Pages<'_>) -> Result<T>,
) -> Result<(T, MrMethod)> {
    let mut as_dma_buf = || {
        if dma_buf == Mode::No {
            return Err(Error::new(Status::Unsupported, "it is turned off"));
        } else if !gpu.supports(Attribute::DmaBuf)? {
            return Err(Error::new(Status::Unsupported, "this GPU or driver exports none"));
        }
        let _entered = gpu.enter()?;
        let offset = address % page_size();
        let (start, pages_len) = (address - offset, (offset + len).next_multiple_of(page_size()));
        let fd = gpu.driver().export_dma_buf(start, pages_len, is_data_direct)?;
        // Data Direct maps only whole pages, from the start of a dma-buf.
        let (address, len, offset) = if is_data_direct { (start, pages_len, 0) } else { (address, len, offset) };
        register(Pages { address, len, dma_buf: Some((fd.as_fd(), offset)), is_data_direct })
    };
    let why = match as_dma_buf() {
        Ok(registered) => return Ok((registered, MrMethod::DmaBuf)),
        // A flush pushes in only the writes that have taken its own PCIe route.
        Err(error) if is_data_direct => return Err(error.during("Data Direct needs a dma-buf")),
        Err(error) if dma_buf == Mode::Yes => return Err(error.during("dma-buf is required")),
        Err(error) => format!("no dma-buf: {error}"),
    };
    match register(by_address(address, len)) {
        Ok(registered) => Ok((registered, MrMethod::PeerMemory { why })),
        Err(error) => {
            let message = format!("the NIC cannot reach GPU memory: {why}; no peer memory (nvidia-peermem): {error}");
            Err(Error::new(Status::Unsupported, message))
        }
    }
}

/// Allocates GPU memory and hands it to `register`. Under `try`, if fabric memory is refused it falls back to plain
/// memory, and returns the reason too.
pub(crate) fn allocate_for_nic<T>(
    gpu: &Arc<Gpu>,
    len: u64,
    align: u64,
    fabric: Mode,
    register: impl Fn(MemoryBlock) -> Result<T>,
) -> Result<(T, Option<String>)> {
    let block = MemoryBlock::device(gpu, len, align, fabric)?;
    let may_retry = fabric == Mode::Try && matches!(block.backing(), Backing::Fabric | Backing::Vmm { .. });
    match register(block) {
        Err(why) if may_retry => {
            let why = format!("the NIC refused fabric memory: {why}");
            Ok((register(MemoryBlock::plain_because(gpu, len, align, &why)?)?, Some(why)))
        }
        registered => Ok((registered?, None)),
    }
}

/// A memory region (MR). WQEs name its bytes by their address in this process.
pub struct MemoryRegion {
    _region: OwnedVerbs,
    _domain: Arc<Domain>,
    keys: Keys,
}

impl MemoryRegion {
    /// Registers host memory.
    ///
    /// # Safety
    /// Until this is dropped the memory stays allocated, and whoever has a key may change it at any time.
    pub unsafe fn host(nic: &Nic, address: u64, len: u64, access: Access) -> Result<Self> {
        // SAFETY: the memory stays allocated while the MR lives, and may be changed through its keys.
        unsafe { Self::register(nic, by_address(address, len), access, false) }
    }

    /// Registers GPU memory that is not managed.
    ///
    /// # Safety
    /// As for [`MemoryRegion::host`].
    pub unsafe fn gpu(nic: &Nic, gpu: &Gpu, range: (u64, u64), access: Access, dma_buf: Mode) -> Result<Self> {
        // SAFETY: the memory stays allocated while the MR lives, and may be changed through its keys.
        let register = |pages: Pages<'_>| unsafe { Self::register(nic, pages, access, false) };
        offer_gpu_memory(gpu, range, dma_buf, nic.data_direct.is_some(), register).map(|(region, _)| region)
    }

    /// With `is_relaxed`, writes through its keys may pass earlier ones on PCIe.
    ///
    /// # Safety
    /// As for [`MemoryRegion::host`].
    pub unsafe fn register(nic: &Nic, pages: Pages<'_>, access: Access, is_relaxed: bool) -> Result<Self> {
        let (domain, verbs) = (&nic.domain, nic.device().verbs());
        let order = if is_relaxed || nic.is_only_relaxed { abi::ACCESS_RELAXED_ORDERING } else { 0 };
        // SAFETY: the PD is live, and the memory stays allocated while the MR lives.
        let (raw, keys) = unsafe { verbs.register(domain.raw(), pages, access.flags() | order) }?;
        Ok(Self { _region: OwnedVerbs::new(verbs, ObjectKind::Memory, raw), _domain: domain.clone(), keys })
    }

    /// Its keys.
    pub fn keys(&self) -> Keys {
        self.keys
    }
}

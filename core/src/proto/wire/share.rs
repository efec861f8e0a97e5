//! The part of a key that says how to map the region.
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | [`MemoryKind`] |
//! | 1 | 1 if it is read-only, else 0 |
//! | 16 | the GPU's UUID, unless it is host memory |
//! | 1 | which [`Handles`], and then its fields in order |
//!
//! An extent is three 64-bit words. A handle is a byte, 0 for a descriptor or 1 for a fabric handle, and then the 64
//! bytes of the latter. Text and lists follow their 16-bit length.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::cursor::Cursor;

/// The most VMM handles that one key can name.
pub const MAX_CHUNKS: usize = u16::MAX as usize;
/// The most bytes that a [`Share`] takes.
pub(super) const MAX_LEN: usize = 21 + MAX_CHUNKS * (24 + 65);
const MAX_TEXT: usize = 1024;

/// What kind of memory a region is. The numbers never change, and later releases may add more.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory.
    Host = 0,
    /// Host memory from `cudaMallocHost`, or that the application gave to `cudaHostRegister`.
    Pinned = 1,
    /// GPU memory from `cudaMalloc`.
    Device = 2,
    /// Memory from the virtual memory management calls, `cuMemCreate` and `cuMemMap`.
    Vmm = 3,
    /// GPU memory from a stream-ordered pool, as from `cudaMallocAsync`.
    Pool = 4,
    /// Memory from `cudaMallocManaged`.
    Managed = 5,
}

impl MemoryKind {
    const ALL: [Self; 6] = [Self::Host, Self::Pinned, Self::Device, Self::Vmm, Self::Pool, Self::Managed];

    /// Whether it is host memory, pinned or not.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Host | Self::Pinned)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host memory",
            Self::Pinned => "pinned host memory",
            Self::Device => "cudaMalloc memory",
            Self::Vmm => "VMM memory",
            Self::Pool => "pool memory",
            Self::Managed => "managed memory",
        })
    }
}

/// How a region can be mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// What it is.
    pub kind: MemoryKind,
    /// Whether its owner cannot write it. Then no peer may, and no other process is given a handle.
    pub is_read_only: bool,
    /// The UUID of its owner's GPU, unless it is host memory.
    pub gpu: Option<[u8; 16]>,
    /// What another process imports.
    pub handles: Handles,
}

/// One allocation in its owner's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it starts.
    pub base: u64,
    /// Its length in bytes.
    pub len: u64,
    /// Tells it from an earlier allocation at that address.
    pub buffer_id: u64,
}

/// An exported pool, or exported physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handle {
    /// A descriptor, which the importer asks its owner for.
    Fd,
    /// A fabric handle.
    Fabric([u8; 64]),
}

/// One VMM handle, and where its owner has mapped it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Chunk {
    pub extent: Extent,
    pub handle: Handle,
}

/// The handles of the allocations that hold a region.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Handles {
    /// 0: no other process can map it, for this reason.
    None { why: String },
    /// 1: a legacy IPC handle.
    Legacy { extent: Extent, handle: [u8; 64] },
    /// 2: adjacent VMM handles of one type, in order of address.
    Vmm { chunks: Vec<Chunk> },
    /// 3: a pool, which `pool_id` names within its process, and the export data of a pointer into it.
    Pool { extent: Extent, pool_id: u64, handle: Handle, pointer: [u8; 64] },
    /// 4: host memory at `offset` in a file, whose descriptor the control connection passes.
    File { extent: Extent, offset: u64 },
}

/// A way to import memory from another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "`Display` spells them out")]
pub enum Method {
    LegacyIpc,
    VmmFd,
    VmmFabric,
    PoolFd,
    PoolFabric,
    SharedFile,
}

impl Method {
    /// Whether it can work between hosts.
    pub fn crosses_hosts(self) -> bool {
        matches!(self, Self::VmmFabric | Self::PoolFabric)
    }

    /// Whether the owner must pass a file descriptor.
    pub fn needs_descriptor(self) -> bool {
        matches!(self, Self::VmmFd | Self::PoolFd | Self::SharedFile)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LegacyIpc => "cudaMalloc memory by IPC handle",
            Self::VmmFd => "VMM memory by file descriptor",
            Self::VmmFabric => "VMM memory by fabric handle",
            Self::PoolFd => "pool memory by file descriptor",
            Self::PoolFabric => "pool memory by fabric handle",
            Self::SharedFile => "host memory by shared file",
        })
    }
}

impl Handles {
    /// How they are imported, or the owner's reason why they cannot be.
    pub fn method(&self) -> Result<Method, &str> {
        Ok(match self {
            Self::None { why } => return Err(why),
            Self::Legacy { .. } => Method::LegacyIpc,
            Self::Vmm { chunks } if matches!(chunks[..], [Chunk { handle: Handle::Fd, .. }, ..]) => Method::VmmFd,
            Self::Vmm { .. } => Method::VmmFabric,
            Self::Pool { handle: Handle::Fd, .. } => Method::PoolFd,
            Self::Pool { .. } => Method::PoolFabric,
            Self::File { .. } => Method::SharedFile,
        })
    }

    /// The allocations, in order of address.
    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        let (one, many) = match self {
            Self::None { .. } => (None, &[][..]),
            Self::Legacy { extent, .. } | Self::Pool { extent, .. } | Self::File { extent, .. } => {
                (Some(extent), &[][..])
            }
            Self::Vmm { chunks } => (None, &chunks[..]),
        };
        one.into_iter().chain(many.iter().map(|chunk| &chunk.extent))
    }
}

impl Share {
    /// Says what is wrong, unless this describes memory that holds the bytes from `start` to `end`.
    pub(super) fn check(&self, start: u64, end: u64) -> Result<(), &'static str> {
        let fits = match (&self.handles, self.kind) {
            (Handles::Vmm { chunks }, MemoryKind::Vmm) => {
                let by_fd = chunks.iter().filter(|chunk| chunk.handle == Handle::Fd).count();
                (1..=MAX_CHUNKS).contains(&chunks.len()) && [0, chunks.len()].contains(&by_fd)
            }
            (Handles::None { .. }, _)
            | (Handles::Legacy { .. }, MemoryKind::Device)
            | (Handles::Pool { .. }, MemoryKind::Pool)
            | (Handles::File { .. }, MemoryKind::Host | MemoryKind::Pinned) => true,
            _ => false,
        };
        if !fits || self.kind.is_host() == self.gpu.is_some() || self.is_read_only && self.handles.method().is_ok() {
            return Err("its handles do not suit its kind of memory");
        }
        let Some(first) = self.handles.extents().next() else { return Ok(()) };
        let last_end = self.handles.extents().try_fold(first.base, |next, extent| {
            next.checked_add(extent.len).filter(|_| extent.base == next && extent.len > 0)
        });
        match last_end {
            None => Err("its allocations are empty, overlap or leave a gap"),
            Some(last_end) if start < first.base || end > last_end => Err("the region leaves its allocation"),
            Some(_) => Ok(()),
        }
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend([self.kind as u8, self.is_read_only.into()]);
        out.extend(self.gpu.iter().flatten());
        match &self.handles {
            Handles::None { why } => {
                let why = &why[..why.floor_char_boundary(MAX_TEXT)];
                out.push(0);
                out.extend((why.len() as u16).to_le_bytes());
                out.extend(why.bytes());
            }
            Handles::Legacy { extent, handle } => {
                out.push(1);
                extent.write(out);
                out.extend(handle);
            }
            Handles::Vmm { chunks } => {
                out.push(2);
                out.extend((chunks.len() as u16).to_le_bytes());
                for chunk in chunks {
                    chunk.extent.write(out);
                    chunk.handle.write(out);
                }
            }
            Handles::Pool { extent, pool_id, handle, pointer } => {
                out.push(3);
                extent.write(out);
                out.extend(pool_id.to_le_bytes());
                handle.write(out);
                out.extend(pointer);
            }
            Handles::File { extent, offset } => {
                out.push(4);
                extent.write(out);
                out.extend(offset.to_le_bytes());
            }
        }
    }

    pub(super) fn read(bytes: &mut Cursor<'_>) -> Option<Self> {
        let kind = *MemoryKind::ALL.get(usize::from(bytes.u8()?))?;
        let is_read_only = bytes.u8().filter(|&flag| flag <= 1)? == 1;
        let gpu = if kind.is_host() { None } else { Some(bytes.array()?) };
        let handles = match bytes.u8()? {
            0 => {
                let len = Some(usize::from(bytes.u16()?)).filter(|&len| len <= MAX_TEXT)?;
                Handles::None { why: str::from_utf8(bytes.take(len)?).ok()?.into() }
            }
            1 => Handles::Legacy { extent: Extent::read(bytes)?, handle: bytes.array()? },
            2 => {
                let count = bytes.u16()?;
                let chunk = |_| Some(Chunk { extent: Extent::read(bytes)?, handle: Handle::read(bytes)? });
                Handles::Vmm { chunks: (0..count).map(chunk).collect::<Option<_>>()? }
            }
            3 => Handles::Pool {
                extent: Extent::read(bytes)?,
                pool_id: bytes.u64()?,
                handle: Handle::read(bytes)?,
                pointer: bytes.array()?,
            },
            4 => Handles::File { extent: Extent::read(bytes)?, offset: bytes.u64()? },
            _ => return None,
        };
        Some(Self { kind, is_read_only, gpu, handles })
    }
}

impl Extent {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend([self.base, self.len, self.buffer_id].into_iter().flat_map(u64::to_le_bytes));
    }

    fn read(bytes: &mut Cursor<'_>) -> Option<Self> {
        Some(Self { base: bytes.u64()?, len: bytes.u64()?, buffer_id: bytes.u64()? })
    }
}

impl Handle {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Fd => out.push(0),
            Self::Fabric(handle) => {
                out.push(1);
                out.extend(handle);
            }
        }
    }

    fn read(bytes: &mut Cursor<'_>) -> Option<Self> {
        match bytes.u8()? {
            0 => Some(Self::Fd),
            1 => bytes.array().map(Self::Fabric),
            _ => None,
        }
    }
}

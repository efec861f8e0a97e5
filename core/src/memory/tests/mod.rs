//! Tests on the fake driver, where "GPU memory" is host memory that the tests read and write directly.

mod blocks;
mod descriptors;
mod faults;
mod host;
mod mapping;
mod pools;
mod registration;

use std::fmt::Debug;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Eviction, Limits};
use super::mapper::WhyNot;
use super::*;
use crate::MemoryKind;
use crate::proto::wire::key::Key;
use crate::proto::wire::share::Method;
use crate::sys::cuda::fake::{FakeAllocation, GRANULE, Hardware, Machine, Process};
use crate::sys::cuda::{Attribute, Code, Gpu, MemAccess, Sharing};
use crate::sys::page_size;
use crate::{Error, Identity, Mode, Result, Status};

const PATIENCE: Duration = Duration::from_secs(30);
const FD: Option<(u32, Sharing)> = Some((0, Sharing::Fd));
const FABRIC: Option<(u32, Sharing)> = Some((0, Sharing::Fabric));

/// Two GPUs, with or without an IMEX channel.
fn machine(imex: bool) -> Machine {
    Machine::new(Hardware { devices: 2, imex, ..Hardware::default() })
}

/// What a context holds of this module.
struct Rank {
    process: Arc<Process>,
    me: Identity,
    gpu: Option<Arc<Gpu>>,
    mapper: Mapper,
}

impl Rank {
    fn open(process: &Arc<Process>, device: Option<u32>, limits: Limits) -> Result<Self> {
        let gpu = device.map(|device| process.open(device, Mode::Try)).transpose()?;
        let me = process.identity(0);
        Ok(Self { process: process.clone(), me, mapper: Mapper::new(me, gpu.clone(), limits, PATIENCE), gpu })
    }

    fn within(process: &Arc<Process>, device: Option<u32>) -> Self {
        Self::open(process, device, Limits::UNLIMITED).unwrap()
    }

    /// On a GPU, in a process of its own.
    fn new(machine: &Machine, device: u32) -> Self {
        Self::within(&machine.process(), Some(device))
    }

    fn gpu(&self) -> &Arc<Gpu> {
        self.gpu.as_ref().unwrap()
    }

    fn register(&self, addr: u64, len: u64) -> Result<Registration> {
        // SAFETY: the fake touches no memory on account of a registration.
        unsafe { Registration::with_loaded_driver(Some(&*self.process), self.gpu.as_ref(), addr, len) }
    }

    fn whole(&self, allocation: &FakeAllocation) -> Registration {
        self.register(allocation.addr, allocation.len).unwrap()
    }

    /// A key as a peer gets it: through its bytes.
    fn offer(&self, registration: Registration) -> Result<Offer> {
        let (address, length, share) = (registration.addr(), registration.len(), registration.share()?.clone());
        let key = Key { owner: self.me, region: 1, secret: 2, length, address, flags: Default::default(), share };
        Ok(Offer { key: Key::decode(&key.encode())?, registration })
    }

    fn offer_whole(&self, allocation: &FakeAllocation) -> Offer {
        self.offer(self.whole(allocation)).unwrap()
    }

    fn map(&self, offer: &Offer) -> Result<Mapping, WhyNot> {
        let is_near = offer.key.owner.host == self.me.host && offer.key.owner.process != self.me.process;
        let fd = if is_near { offer.registration.descriptor()? } else { None };
        self.map_with(offer, fd.map(|fd| fd.try_clone().unwrap()))
    }

    fn map_with(&self, offer: &Offer, fd: Option<OwnedFd>) -> Result<Mapping, WhyNot> {
        // SAFETY: the fake reports memory that is freed under a mapping, and touches none.
        unsafe { self.mapper.map(&offer.key, Vec::from_iter(fd)) }
    }
}

struct Offer {
    key: Key,
    registration: Registration,
}

fn host_region(len: u64) -> Registration {
    Registration::from_block(None, MemoryBlock::shared_host(&SharedFile::default(), len).unwrap()).unwrap()
}

/// A file that is mapped for reading alone.
pub(crate) struct ReadOnlyFile {
    pub(crate) addr: u64,
    pub(crate) len: u64,
}

impl ReadOnlyFile {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        // SAFETY: the kernel picks an address that nothing uses.
        let addr = unsafe {
            libc::mmap(std::ptr::null_mut(), bytes.len(), libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        assert_ne!(addr, libc::MAP_FAILED);
        Self { addr: addr as u64, len: bytes.len() as u64 }
    }
}

impl Drop for ReadOnlyFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.addr as *mut _, self.len as usize) };
    }
}

fn peek(addr: u64, len: u64) -> Vec<u8> {
    // SAFETY: tests pass memory that they have allocated or mapped.
    unsafe { std::slice::from_raw_parts(addr as *const u8, len as usize) }.to_vec()
}

fn poke(addr: u64, bytes: &[u8]) {
    // SAFETY: as in `peek`.
    unsafe { std::ptr::copy(bytes.as_ptr(), addr as *mut u8, bytes.len()) };
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T, impl Into<Error> + Debug>, status: Status, words: &str) {
    let error: Error = outcome.unwrap_err().into();
    assert!(error.status() == status && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
fn assert_clean(machine: &Machine, processes: &[Arc<Process>]) {
    assert_eq!(Vec::from_iter(processes.iter().flat_map(|process| process.leaks())), [""; 0]);
    assert_eq!(machine.violations(), [""; 0]);
    assert_eq!(machine.bytes_in_use(), 0);
    wait_until(|| machine.open_descriptors() == 0);
}

/// An owner's thread closes its copy of a descriptor after it has sent it.
#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let started = std::time::Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came about");
        std::thread::yield_now();
    }
}

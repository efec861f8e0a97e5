//! Memory that the application allocates for itself, to register.

use peal::Result;
use peal::internals::cuda::{DriverResult, PhysicalProperties, RawStream, Sharing};

use super::gpu;
use crate::protocol::Memory;

const HANDLE_BYTES: u64 = 20 << 20;
/// How far into its first handle a region of [`Memory::Handles`] starts.
const INSET: u64 = (5 << 20) + 256;
const MOST_HOLES: usize = 32;
const STREAM: RawStream = RawStream(0);

type Free = Box<dyn FnOnce() -> DriverResult>;

/// An allocation of zeros.
pub struct Foreign {
    pub address: u64,
    bytes: u64,
    /// The ordinal of its rank's GPU.
    gpu: u32,
    /// None for host memory.
    free: Option<Free>,
}

impl Foreign {
    pub fn new(gpu: u32, memory: Memory, bytes: u64) -> Result<Self> {
        if memory == Memory::Heap {
            return Ok(Self { address: map_host(0, bytes, 0)?, bytes, gpu, free: None });
        }
        let (address, free) = allocate_on_gpu(gpu, memory, bytes)?;
        Ok(Self { address, bytes, gpu, free: Some(free) })
    }

    /// Frees it and allocates again, at the same address if the allocator can be brought to that.
    pub fn renew(&mut self, memory: Memory, bytes: u64) -> Result<()> {
        assert_eq!(bytes, self.bytes);
        match self.free.take() {
            None => _ = map_host(self.address, bytes, libc::MAP_FIXED)?,
            Some(free) => {
                free_on_gpu(self.gpu, free)?;
                // The driver may fill other holes first, and holding each of those leaves it the old one.
                let mut in_other_holes = Vec::new();
                (self.address, self.free) = loop {
                    let (address, free) = allocate_on_gpu(self.gpu, memory, bytes)?;
                    if address == self.address || in_other_holes.len() == MOST_HOLES {
                        break (address, Some(free));
                    }
                    in_other_holes.push(free);
                };
                in_other_holes.into_iter().try_for_each(|free| free_on_gpu(self.gpu, free))?;
            }
        }
        Ok(())
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        match self.free.take() {
            Some(free) => free_on_gpu(self.gpu, free).unwrap(),
            // SAFETY: the mapping is ours, and its region is gone.
            None => _ = unsafe { libc::munmap(self.address as *mut _, self.bytes as usize) },
        }
    }
}

fn map_host(address: u64, bytes: u64, flags: i32) -> Result<u64> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags);
    // SAFETY: a fixed address is that of a mapping of ours that nothing uses any more.
    match unsafe { libc::mmap(address as *mut _, bytes as usize, access, flags, -1, 0) } {
        libc::MAP_FAILED => Err(std::io::Error::last_os_error().into()),
        mapped => Ok(mapped as u64),
    }
}

fn free_on_gpu(ordinal: u32, free: Free) -> Result<()> {
    let gpu = gpu::open(ordinal)?;
    let _entered = gpu.enter()?;
    Ok(free()?)
}

fn allocate_on_gpu(ordinal: u32, memory: Memory, bytes: u64) -> Result<(u64, Free)> {
    let gpu = gpu::open(ordinal)?;
    let (_entered, driver) = (gpu.enter()?, gpu.driver().clone());
    // SAFETY: each call gets what the one before it made, and each closure undoes its own allocation, once.
    unsafe {
        let (address, free): (u64, Free) = match memory {
            Memory::DefaultPool => {
                let allocate =
                    gpu::driver_function::<unsafe extern "C" fn(&mut u64, u64, u64) -> u32>("cuMemAllocAsync");
                let mut address = 0;
                gpu::check("cuMemAllocAsync", allocate(&mut address, bytes, STREAM.0))?;
                (address, Box::new(move || driver.free_async(address, STREAM)))
            }
            Memory::SharedPool => {
                let pool = driver.create_pool(ordinal, Sharing::Fd)?;
                let address = driver.alloc_async(pool, bytes, STREAM)?;
                (address, Box::new(move || driver.free_async(address, STREAM).and(driver.destroy_pool(pool))))
            }
            Memory::Handles => {
                let span = (INSET + bytes).next_multiple_of(HANDLE_BYTES);
                let base = driver.reserve(span, 0)?;
                let properties = PhysicalProperties { device: ordinal, handle_types: Sharing::Fd as u32, rdma: false };
                let starts = (base..base + span).step_by(HANDLE_BYTES as usize);
                for start in starts.clone() {
                    let physical = driver.create_physical(HANDLE_BYTES, properties)?;
                    driver.map(start, HANDLE_BYTES, physical)?;
                    driver.release_physical(physical)?;
                }
                driver.grant_access(base, span, ordinal)?;
                let free = move || {
                    starts.into_iter().try_for_each(|start| driver.unmap(start, HANDLE_BYTES))?;
                    driver.unreserve(base, span)
                };
                (base + INSET, Box::new(free))
            }
            _ => {
                let address = driver.alloc(bytes)?;
                (address, Box::new(move || driver.free(address)))
            }
        };
        gpu.driver().synchronize_stream(STREAM)?;
        gpu.zero(address, bytes)?;
        Ok((address, free))
    }
}

//! Copies by the driver, which wait for no kernel.

use super::{Code, DriverError, DriverResult, Gpu, Location, RawStream};
use crate::Result;

const ZEROS_PER_COPY: u64 = 16 << 20;

impl Gpu {
    /// Copies bytes to the GPU. They are there on return; running kernels are not waited for.
    ///
    /// # Safety
    ///
    /// `dst` is valid for writes of that many bytes.
    pub unsafe fn write(&self, dst: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the slice is readable, and `dst` is valid for writes of as many bytes.
        unsafe { self.copy(dst, bytes.as_ptr() as u64, bytes.len() as u64) }
    }

    /// Copies bytes from the GPU, without waiting for running kernels.
    ///
    /// # Safety
    ///
    /// `src` is valid for reads of that many bytes.
    pub unsafe fn read(&self, src: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the slice is writable, and `src` is valid for reads of as many bytes.
        unsafe { self.copy(bytes.as_mut_ptr() as u64, src, bytes.len() as u64) }
    }

    /// Copies between any two kinds of memory, and waits for that copy alone. Within one GPU the driver may copy
    /// with a kernel, which needs a free multiprocessor.
    ///
    /// # Safety
    ///
    /// `src` is valid for reads and `dst` for writes of `len` bytes, and they do not overlap.
    pub unsafe fn copy(&self, dst: u64, src: u64, len: u64) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: both ranges are valid for `len` bytes, and do not overlap.
        unsafe { self.copy_all([(dst, src, len)]) }
    }

    /// Starts each copy of `(dst, src, len)`, in order and up to the first error, and then waits once for them all.
    ///
    /// # Safety
    ///
    /// As for [`Gpu::copy`], for each of them.
    pub unsafe fn copy_all(&self, copies: impl IntoIterator<Item = (u64, u64, u64)>) -> Result<()> {
        let _entered = self.enter()?;
        self.with_copy_stream(|stream| {
            let started = copies.into_iter().try_for_each(|(dst, src, len)| {
                // SAFETY: the stream is ours, and both ranges stay valid until the wait below has ended.
                unsafe { self.start_copy(dst, src, len, stream) }
            });
            // SAFETY: the stream is ours.
            let finished = unsafe { self.driver().synchronize_stream(stream) };
            Ok(started.and(finished)?)
        })
    }

    /// The driver refuses a copy that starts in a pinned range and leaves it, even for another pinned range. Such a
    /// copy is made in parts.
    ///
    /// # Safety
    /// As for [`Gpu::copy`], until the stream has run. The stream is live.
    unsafe fn start_copy(&self, dst: u64, src: u64, len: u64, stream: RawStream) -> DriverResult {
        // SAFETY: each part lies within the caller's ranges.
        let start = |at, len| unsafe { self.driver().copy_async(dst + at, src + at, len, stream) };
        let whole = start(0, len);
        if !matches!(whole, Err(DriverError { code: Code::INVALID_VALUE, .. })) {
            return whole;
        }
        let mut done = 0;
        while done < len {
            let part = (len - done).min(self.pinned_bytes_from(dst + done)?).min(self.pinned_bytes_from(src + done)?);
            if part == len {
                return whole;
            }
            start(done, part)?;
            done += part;
        }
        Ok(())
    }

    /// The bytes from `addr` to the end of its pinned range, or no limit if it is in none.
    fn pinned_bytes_from(&self, addr: u64) -> DriverResult<u64> {
        let pinned = self.driver().pointer_info(addr)?.filter(|info| info.location == Location::Host && !info.managed);
        Ok(pinned.map_or(u64::MAX, |info| info.range.1.saturating_sub(info.offset_of(addr)).max(1)))
    }

    /// Fills memory with zeros, without waiting for running kernels.
    ///
    /// # Safety
    ///
    /// `dst` is valid for writes of `len` bytes.
    pub unsafe fn zero(&self, dst: u64, len: u64) -> Result<()> {
        // The driver's memset is a kernel, and would wait while others fill the GPU. A copy from the host is not.
        let zeros = vec![0; len.min(ZEROS_PER_COPY) as usize];
        (0..len).step_by(ZEROS_PER_COPY as usize).try_for_each(|offset| {
            // SAFETY: this piece lies within the caller's range.
            unsafe { self.write(dst + offset, &zeros[..(len - offset).min(ZEROS_PER_COPY) as usize]) }
        })
    }
}

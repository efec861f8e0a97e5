//! Chooses how the host makes short copies to and from a region of GPU memory.

use super::{Gdr, GpuRange, Pinned, qualify_stream_ordered};
use crate::{Error, Mode, Result, Status};

/// The kinds of GPU memory that GDRCopy treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinKind {
    /// From `cudaMalloc` or the virtual memory calls.
    Device,
    /// From a pool, as with `cudaMallocAsync`.
    StreamOrdered,
    /// Managed memory, from a pool or not.
    Managed,
}

/// The short-copy path of one region.
#[derive(Debug)]
pub enum ShortCopy {
    /// The CPU's loads and stores.
    Gdr(Pinned),
    /// The CUDA driver's copies.
    Driver {
        /// Why GDRCopy was passed over.
        why: Error,
    },
}

impl ShortCopy {
    /// GDRCopy if it can map `range`, else the driver; but an error if `gdr` was opened under [`Mode::Yes`].
    /// `cuda_driver` is the result of `cuDriverGetVersion`, and `quiet` is as for [`Gdr::pin`].
    ///
    /// # Safety
    /// As for [`Gdr::pin`].
    pub unsafe fn select(
        gdr: &Gdr,
        kind: PinKind,
        cuda_driver: Option<u32>,
        range: &GpuRange,
        quiet: bool,
    ) -> Result<Self> {
        let qualified = gdr.runtime().and_then(|runtime| match kind {
            // Several VMM handles make an ordinary region, which is no error to log.
            PinKind::Device if range.address.saturating_add(range.len as u64) > range.allocation.end => {
                Err(Error::new(Status::Unsupported, "GDRCopy cannot map a range that is not inside one allocation"))
            }
            PinKind::Device => Ok(()),
            PinKind::StreamOrdered => qualify_stream_ordered(runtime, cuda_driver)
                .map_err(|why| Error::new(Status::Unsupported, why).during("GDRCopy cannot map stream-ordered memory")),
            PinKind::Managed => Err(Error::new(Status::Unsupported, "GDRCopy cannot map managed memory")),
        });
        // SAFETY: `range` is GPU memory that may be read and written until the result is dropped.
        match qualified.and_then(|()| unsafe { gdr.pin(range, quiet) }) {
            Ok(pinned) => Ok(Self::Gdr(pinned)),
            Err(why) if gdr.mode == Mode::Yes => Err(why),
            Err(why) => Ok(Self::Driver { why }),
        }
    }
}

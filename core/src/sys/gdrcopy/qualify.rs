//! What a GDRCopy can do, from its version and back end alone.

/// The first GDRCopy with the dma-buf back end.
const DMA_BUF_SINCE: (i32, i32) = (2, 6);

/// CUDA 13.5, taken as the first driver that exports stream-ordered memory as a mappable dma-buf. NVIDIA documents
/// no such version; if it is too low, pinning fails and the driver copies.
const STREAM_ORDERED_SINCE: u32 = 13050;

/// The answer to `gdr_get_attribute`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GdrAttribute {
    /// The library has no such function.
    Missing,
    /// It failed with this error number.
    Failed(i32),
    /// It gave this value.
    Value(i32),
}

/// How GDRCopy reaches GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Through `/dev/gdrdrv`.
    KernelModule,
    /// By mapping a dma-buf from the CUDA driver.
    DmaBuf,
    /// The library has both back ends and does not say which it uses, so peal does only what suits both.
    Unknown,
}

/// What an open GDRCopy says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GdrRuntime {
    /// Its major and minor version, if it tells.
    pub version: Option<(i32, i32)>,
    /// Whether it uses the dma-buf back end.
    pub dma_buf: GdrAttribute,
}

impl GdrRuntime {
    /// The back end in use.
    pub fn backend(&self) -> Backend {
        match self.dma_buf {
            GdrAttribute::Value(0) => Backend::KernelModule,
            GdrAttribute::Value(_) => Backend::DmaBuf,
            _ if self.version < Some(DMA_BUF_SINCE) => Backend::KernelModule,
            _ => Backend::Unknown,
        }
    }
}

/// Why GDRCopy cannot map stream-ordered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Unqualified {
    #[error("GDRCopy does not tell its version")]
    RuntimeUnknown,
    #[error("GDRCopy {0}.{1} is older than {major}.{minor}", major = DMA_BUF_SINCE.0, minor = DMA_BUF_SINCE.1)]
    RuntimeTooOld(i32, i32),
    #[error("GDRCopy has no gdr_get_attribute")]
    NoAttributeCall,
    #[error("the CUDA driver does not tell its version")]
    DriverUnknown,
    #[error("CUDA driver version {0} is older than {STREAM_ORDERED_SINCE}")]
    DriverTooOld(u32),
    #[error("gdr_get_attribute failed with error {0}")]
    AttributeFailed(i32),
    #[error("GDRCopy uses its kernel module, not its dma-buf back end")]
    KernelModule,
}

/// Whether this GDRCopy may be asked to map `cudaMallocAsync` memory. `cuda_driver` is 1000 × major + 10 × minor.
pub fn qualify_stream_ordered(runtime: GdrRuntime, cuda_driver: Option<u32>) -> Result<(), Unqualified> {
    let version = runtime.version.ok_or(Unqualified::RuntimeUnknown)?;
    if version < DMA_BUF_SINCE {
        return Err(Unqualified::RuntimeTooOld(version.0, version.1));
    }
    match (runtime.dma_buf, cuda_driver) {
        (GdrAttribute::Missing, _) => Err(Unqualified::NoAttributeCall),
        (_, None) => Err(Unqualified::DriverUnknown),
        (_, Some(driver)) if driver < STREAM_ORDERED_SINCE => Err(Unqualified::DriverTooOld(driver)),
        (GdrAttribute::Failed(code), _) => Err(Unqualified::AttributeFailed(code)),
        (GdrAttribute::Value(0), _) => Err(Unqualified::KernelModule),
        (GdrAttribute::Value(_), _) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::GdrAttribute::{Failed, Missing, Value};
    use super::Unqualified::*;
    use super::*;

    #[test]
    fn qualification_table() {
        let table = [
            (Some((2, 6)), Value(1), Some(13050), Ok(())),
            (Some((2, 6)), Value(2), Some(14000), Ok(())),
            (Some((2, 10)), Value(1), Some(13050), Ok(())),
            (Some((3, 0)), Value(1), Some(13050), Ok(())),
            (Some((2, 5)), Value(1), Some(13050), Err(RuntimeTooOld(2, 5))),
            (Some((2, 5)), Failed(22), Some(13040), Err(RuntimeTooOld(2, 5))),
            (Some((1, 9)), Value(1), Some(13050), Err(RuntimeTooOld(1, 9))),
            (None, Value(1), Some(13050), Err(RuntimeUnknown)),
            (Some((2, 6)), Value(1), Some(13040), Err(DriverTooOld(13040))),
            (Some((3, 0)), Value(1), Some(13040), Err(DriverTooOld(13040))),
            (Some((2, 6)), Value(1), None, Err(DriverUnknown)),
            (Some((2, 6)), Value(0), Some(13050), Err(KernelModule)),
            (Some((3, 0)), Value(0), Some(13050), Err(KernelModule)),
            (Some((2, 6)), Failed(22), Some(13050), Err(AttributeFailed(22))),
            (Some((3, 0)), Failed(5), Some(13050), Err(AttributeFailed(5))),
            (Some((2, 6)), Missing, Some(13050), Err(NoAttributeCall)),
            (Some((3, 0)), Missing, Some(13050), Err(NoAttributeCall)),
        ];
        for (version, dma_buf, driver, expected) in table {
            let runtime = GdrRuntime { version, dma_buf };
            assert_eq!(qualify_stream_ordered(runtime, driver), expected, "{runtime:?} on {driver:?}");
        }
    }
}

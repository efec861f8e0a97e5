//! NVTX ranges for host calls.

use std::sync::LazyLock;

/// A profiler attaches to NVTX through this variable. Without one, a range would still cost an allocation.
static IS_ATTACHED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// A range of this thread, which ends when it is dropped.
#[must_use]
pub(crate) struct NvtxRange(());

#[inline]
pub(crate) fn is_attached() -> bool {
    *IS_ATTACHED
}

/// Begins a range, if a profiler is attached.
#[inline]
pub(crate) fn range(name: &str) -> Option<NvtxRange> {
    #[cold]
    fn push(name: &str) -> NvtxRange {
        nvtx::range_push!("peal {name}");
        NvtxRange(())
    }
    is_attached().then(|| push(name))
}

impl Drop for NvtxRange {
    #[cold]
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}

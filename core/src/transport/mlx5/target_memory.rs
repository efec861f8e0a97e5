//! Which kinds of a peer's memory a session writes, and so which of its signals need a flush before them.

use peal_device::internals::queue::SignalFlush;

use crate::Result;
use crate::transport::ib::{ConnFlags, RailInfo};

/// Once a host or GPU region of the peer is imported, that flag stays set, because puts may still be in flight after
/// the import is released.
#[derive(Clone, Copy, Default)]
pub(crate) struct TargetMemory {
    has_gpu: bool,
    gpu_keeps_order: bool,
    is_only_relaxed: bool,
    to_host: bool,
    to_gpu: bool,
}

impl TargetMemory {
    /// For a peer with these NICs. The loosest of them decides.
    pub(super) fn of(rails: &[RailInfo]) -> Self {
        Self {
            has_gpu: rails[0].nic.in_gpu.address != 0,
            gpu_keeps_order: rails.iter().all(|rail| rail.nic.flags.contains(ConnFlags::GPU_ORDERS_WRITES)),
            is_only_relaxed: rails.iter().any(|rail| rail.nic.flags.contains(ConnFlags::ONLY_RELAXED)),
            ..Self::default()
        }
    }

    fn signal_flush(self) -> SignalFlush {
        match self {
            Self { to_gpu: true, to_host: true, .. } => SignalFlush::Always,
            Self { to_gpu: true, gpu_keeps_order: false, .. } => SignalFlush::BeforeSets,
            Self { is_only_relaxed: true, .. } if self.to_gpu || self.to_host => SignalFlush::BeforeSets,
            _ => SignalFlush::Never,
        }
    }

    /// Call this before an import is given out. It calls `tell` if more signals need a flush from now on.
    pub fn note_import(&mut self, is_in_gpu: bool, tell: impl FnOnce(SignalFlush) -> Result<()>) -> Result<()> {
        let wider =
            if is_in_gpu && self.has_gpu { Self { to_gpu: true, ..*self } } else { Self { to_host: true, ..*self } };
        if wider.signal_flush() > self.signal_flush() {
            tell(wider.signal_flush())?;
            let which = if wider.signal_flush() == SignalFlush::Always {
                "both its host and its GPU memory are imported, so signals and atomics"
            } else {
                "its GPU or its NIC does not keep writes in order, so signal sets"
            };
            log::info!("a peer on mlx5: {which} take a round trip more");
        }
        *self = wider;
        Ok(())
    }
}

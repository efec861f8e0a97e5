//! Which kinds of a peer's memory a session writes, and so which of its signals need a flush before them.

use peal_device::internals::queue::SignalFlush;

use crate::Result;
use crate::transport::ib::ConnInfo;

/// Once a host or GPU region of the peer is imported, that flag stays set, because puts may still be in flight after
/// the import is released.
#[derive(Clone, Copy, Default)]
pub(crate) struct TargetMemory {
    has_gpu: bool,
    gpu_keeps_order: bool,
    to_host: bool,
    to_gpu: bool,
}

impl TargetMemory {
    pub(super) fn of(peer: &ConnInfo) -> Self {
        Self { has_gpu: peer.in_gpu.address != 0, gpu_keeps_order: peer.gpu_orders_writes != 0, ..Self::default() }
    }

    fn signal_flush(self) -> SignalFlush {
        match self {
            Self { to_gpu: true, to_host: true, .. } => SignalFlush::Always,
            Self { to_gpu: true, gpu_keeps_order: false, .. } => SignalFlush::BeforeSets,
            _ => SignalFlush::Never,
        }
    }

    /// Call this before an import is given out. It calls `tell` if more signals need a flush from now on.
    pub fn note_import(&mut self, is_in_gpu: bool, tell: impl FnOnce(SignalFlush) -> Result<()>) -> Result<()> {
        let wider =
            if is_in_gpu && self.has_gpu { Self { to_gpu: true, ..*self } } else { Self { to_host: true, ..*self } };
        if wider.signal_flush() > self.signal_flush() {
            tell(wider.signal_flush())?;
            let which = if wider.to_host {
                "both its host and its GPU memory are imported, so signals and atomics"
            } else {
                "its GPU does not order a NIC's writes, so signal sets"
            };
            log::info!("a peer on mlx5: {which} take a round trip more");
        }
        *self = wider;
        Ok(())
    }
}

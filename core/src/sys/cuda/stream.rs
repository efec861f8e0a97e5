//! Streams.

use std::sync::Arc;

use super::{Gpu, Owned, RawStream, Resource};
use crate::Result;

/// A CUDA stream: our own, or one that the application lends.
#[derive(Debug)]
pub struct Stream {
    raw: RawStream,
    owned: Owned,
}

impl Stream {
    /// A new stream of normal priority, which does not synchronise with the default stream.
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::with_priority(gpu, 0)
    }

    /// The same, whose blocks start before those of all streams of a higher number.
    pub(crate) fn with_priority(gpu: &Arc<Gpu>, priority: i32) -> Result<Self> {
        let _entered = gpu.enter()?;
        let raw = gpu.driver().create_stream(priority)?;
        Ok(Self { raw, owned: Owned::of(gpu, Resource::Stream(raw)) })
    }

    /// The driver's handle.
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    /// The stream's GPU.
    pub fn gpu(&self) -> &Arc<Gpu> {
        self.owned.gpu()
    }

    /// Waits for the work that is in the stream.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.gpu().enter()?;
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { self.gpu().driver().synchronize_stream(self.raw) }?)
    }
}

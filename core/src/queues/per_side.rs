//! A context has two sides: one for posts by host threads, and one for posts by kernels if it has a GPU.

use crate::Result;

/// One thing for the host's threads, and one for the GPU's if the context has one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PerSide<T> {
    pub host: T,
    pub gpu: Option<T>,
}

impl<T> PerSide<T> {
    /// The one that the context's kernels use, which on a CPU rank are host threads.
    pub fn for_kernels(&self) -> &T {
        self.gpu.as_ref().unwrap_or(&self.host)
    }

    /// The GPU's if there is one and `on_gpu` asks for it, else the host's.
    pub fn for_threads(&self, on_gpu: bool) -> T
    where
        T: Copy,
    {
        *self.of_threads(on_gpu)
    }

    /// The same, for what cannot be copied.
    pub fn of_threads(&self, on_gpu: bool) -> &T {
        if on_gpu { self.for_kernels() } else { &self.host }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.gpu.iter().chain([&self.host])
    }

    pub fn try_map<U>(&self, mut make: impl FnMut(&T) -> Result<U>) -> Result<PerSide<U>> {
        Ok(PerSide { gpu: self.gpu.as_ref().map(&mut make).transpose()?, host: make(&self.host)? })
    }

    /// Attempts both, and returns the first error. The host's goes first, since the GPU's may wait in the driver.
    pub fn try_each(&self, mut act: impl FnMut(&T) -> Result<()>) -> Result<()> {
        act(&self.host).and(self.gpu.as_ref().map_or(Ok(()), act))
    }
}

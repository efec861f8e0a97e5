//! Who a context is, and so how near another one is.

/// Names one context among all that run anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Identity {
    /// Equal for processes under one running kernel.
    pub host: u128,
    /// Random, and drawn anew in each process: process ids repeat across hosts and namespaces.
    pub process: u128,
    /// Counts the contexts of that process.
    pub context: u64,
}

impl Identity {
    /// The number by which an application names it. It is as good as unique, since `process` is random.
    pub fn id(&self) -> u64 {
        (self.process as u64).wrapping_add(self.context)
    }
}

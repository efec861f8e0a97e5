//! The `verbs` path.

pub(crate) mod pool;
pub(crate) mod queue_pair;
pub(crate) mod sender;
pub(crate) mod task;
#[cfg(test)]
mod tests;

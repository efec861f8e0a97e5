//! Atomics and fences under loom.

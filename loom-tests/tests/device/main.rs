//! Models of the device side. Loom knows one scope, so they say nothing of a GPU's narrower ones.
#![cfg(loom)]

mod barrier;
mod completion;
mod handles;
mod inbox;
mod launches;
mod nic;
mod publishing;
#[path = "../../../device-kernels/tests/rig/mod.rs"]
mod rig;
mod staging;
mod views;

const READY_BITS: &str = "device-kernels/src/queue/ready_bits.rs";
const POST: &str = "device-kernels/src/queue/post.rs";
const PROGRESS: &str = "device-kernels/src/queue/progress.rs";
const PUBLISH: &str = "device-kernels/src/queue/publish.rs";

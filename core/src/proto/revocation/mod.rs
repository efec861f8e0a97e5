//! Import and revocation, as two state machines with no socket and no clock.
//!
//! An importer asks the owner for a hold on a region, and gives it up with a release. An owner that ends a region sends
//! each importer a revocation. The importer makes its handles stale, closes an idle mapping, and acknowledges. The
//! owner may free the memory once no importer holds it, and none that has it by CUDA IPC has yet to acknowledge. One
//! session's messages arrive in order.

mod importer;
mod owner;
#[cfg(test)]
mod tests;

pub use importer::{ImporterAction, ImporterState};
pub use owner::{Awaited, LONG_TIMEOUT, OwnerState, Reach, SHORT_TIMEOUT};

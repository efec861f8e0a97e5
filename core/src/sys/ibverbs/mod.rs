//! libibverbs, which is loaded at run time, and a fake of it for tests.

pub mod abi;
mod api;
#[cfg(test)]
pub mod fake;
pub(crate) mod library;

pub use api::{Keys, Listed, ObjectKind, Opener, Pages, Raw, Verbs, failure};
pub use library::{SharedObject, load};

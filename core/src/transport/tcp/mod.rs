//! The `tcp` path.

pub(crate) mod link;

//! The queued paths.

pub(crate) mod am;
pub(crate) mod ib;
pub(crate) mod loopback;
pub(crate) mod mlx5;
pub(crate) mod tcp;
pub(crate) mod verbs;

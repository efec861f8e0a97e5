//! libmlx5, which is loaded at run time. Its DEVX calls pass firmware commands to a ConnectX NIC.

pub mod abi;
pub(crate) mod library;

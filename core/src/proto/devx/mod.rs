//! The buffers of a ConnectX NIC's queue pairs, and the firmware commands (DEVX) that make and connect them. It
//! allocates nothing.

pub mod buffers;
pub mod command;
pub mod field;

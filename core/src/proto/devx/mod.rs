//! The firmware commands (DEVX) that make and connect the queue pairs of a ConnectX NIC.

pub mod command;
pub mod field;

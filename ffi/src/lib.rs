//! The host side of `peal.h`. Each function checks its pointers and enums, and calls the host core.
//!
//! A pointer that C may leave null is an `Option` of a reference or a `Box`, which has a pointer's layout.
#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "these comments become the C header, which states the contract once")]

#[macro_use]
mod boundary;

// The header declares the functions in this order, which the empty lines keep from being sorted.
pub mod library;

pub mod config;
pub mod context;
pub mod region;

pub mod connection;
pub mod import;

pub mod communicator;
pub mod window;

pub mod host;
pub mod list;
pub mod prepared;
pub mod request;
pub mod stream;

pub mod peers;

pub mod diagnosis;

pub mod ep;

pub mod faults;
pub mod logging;
pub mod pool;

//! Injecting faults into a link that carries messages.

use std::time::Duration;

use peal::{Faults, Status};

use crate::boundary::guard;
use crate::connection::peal_connection_t;

fn inject(connection: Option<&peal_connection_t>, fault: impl FnOnce(&Faults)) -> Status {
    guard(|| required!(connection).0.faults().map(|faults| fault(&faults)))
}

/// Delays each request from now on. Like every `peal_fault_` function, it is for testing kernels, returns
/// `PEAL_UNSUPPORTED` unless the connection's path is loopback or tcp, and does not touch mapped imports.
#[unsafe(no_mangle)]
pub extern "C" fn peal_fault_delay(connection: Option<&peal_connection_t>, delay_ns: u64) -> Status {
    inject(connection, |faults| faults.delay(Duration::from_nanos(delay_ns)))
}

/// Holds back all requests until `peal_fault_resume`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_fault_pause(connection: Option<&peal_connection_t>) -> Status {
    inject(connection, Faults::pause)
}

/// Lets requests through after `peal_fault_pause`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_fault_resume(connection: Option<&peal_connection_t>) -> Status {
    inject(connection, Faults::resume)
}

/// Breaks the link for good: the connection's channels fail with `PEAL_PEER_LOST`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_fault_cut(connection: Option<&peal_connection_t>) -> Status {
    inject(connection, Faults::cut)
}

/// Has the target refuse the `nth` request from now, counting from 1, which fails its channel.
#[unsafe(no_mangle)]
pub extern "C" fn peal_fault_fail_request(connection: Option<&peal_connection_t>, nth: u64) -> Status {
    inject(connection, |faults| faults.fail_request(nth))
}

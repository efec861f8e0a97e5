//! The operations as host threads call them.

use std::mem::MaybeUninit;
use std::time::Duration;

use peal::{Compare, Flags, Result, SignalOp, Status};

use crate::boundary::{give, guard, unknown};
use crate::connection::peal_connection_t;
use crate::import::peal_import_t;
use crate::region::peal_region_t;

/// A `SignalOp` that has yet to be checked. The header shows it as `peal_signal_op_t`.
pub type SignalOpCode = u32;
/// A `Compare` that has yet to be checked. The header shows it as `peal_cmp_t`.
pub type CompareCode = u32;

fn checked(flags: u32) -> Result<Flags> {
    Flags::from_bits(flags).ok_or_else(|| unknown("flags", flags))
}

/// `peal_put` from a host thread. The source may be reused after `peal_host_flush`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_put(
    dst: Option<&peal_import_t>,
    dst_offset: u64,
    src: Option<&peal_region_t>,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Status {
    guard(|| required!(dst).remote.put(dst_offset, &required!(src).region, src_offset, bytes, channel, checked(flags)?))
}

/// `peal_get` from a host thread. The bytes are there after `peal_host_flush`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_get(
    dst: Option<&peal_region_t>,
    dst_offset: u64,
    src: Option<&peal_import_t>,
    src_offset: u64,
    bytes: u64,
    channel: u32,
    flags: u32,
) -> Status {
    guard(|| required!(dst).region.get(dst_offset, &required!(src).remote, src_offset, bytes, channel, checked(flags)?))
}

/// `peal_put_signal` from a host thread.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_put_signal(
    dst: Option<&peal_import_t>,
    dst_offset: u64,
    src: Option<&peal_region_t>,
    src_offset: u64,
    bytes: u64,
    signal: Option<&peal_import_t>,
    signal_offset: u64,
    op: SignalOpCode,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    guard(|| {
        let (dst, src, signal) = (&required!(dst).remote, &required!(src).region, &required!(signal).remote);
        let op = SignalOp::from_code(op).map_err(|_| unknown("op", op))?;
        dst.put_signal(dst_offset, src, src_offset, bytes, signal, signal_offset, op, value, channel, checked(flags)?)
    })
}

/// `peal_put_value` from a host thread.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_put_value(
    dst: Option<&peal_import_t>,
    dst_offset: u64,
    value: u64,
    bytes: u32,
    channel: u32,
    flags: u32,
) -> Status {
    guard(|| required!(dst).remote.put_value(dst_offset, value, bytes, channel, checked(flags)?))
}

/// `peal_signal_add` from a host thread.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_signal_add(
    dst: Option<&peal_import_t>,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    guard(|| required!(dst).remote.signal_add(offset, value, channel, checked(flags)?))
}

/// `peal_signal_set` from a host thread.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_signal_set(
    dst: Option<&peal_import_t>,
    offset: u64,
    value: u64,
    channel: u32,
    flags: u32,
) -> Status {
    guard(|| required!(dst).remote.signal_set(offset, value, channel, checked(flags)?))
}

/// `peal_fetch_add` from a host thread. `old` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_fetch_add(
    dst: Option<&peal_import_t>,
    offset: u64,
    value: u64,
    channel: u32,
    old: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| required!(dst).remote.fetch_add(offset, value, channel).map(|held| give(old, held)))
}

/// `peal_compare_swap` from a host thread. `old` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_compare_swap(
    dst: Option<&peal_import_t>,
    offset: u64,
    expected: u64,
    value: u64,
    channel: u32,
    old: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| required!(dst).remote.compare_swap(offset, expected, value, channel).map(|held| give(old, held)))
}

/// `peal_flush` from a host thread. It covers what host threads posted, not what kernels did.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_flush(connection: Option<&peal_connection_t>, channel: u32, timeout_ns: u64) -> Status {
    guard(|| required!(connection).0.flush(channel, Duration::from_nanos(timeout_ns)))
}

/// `peal_wait_signal` from a host thread. `seen` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_wait_signal(
    signal: Option<&peal_region_t>,
    offset: u64,
    compare: CompareCode,
    value: u64,
    timeout_ns: u64,
    seen: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        let compare = Compare::from_code(compare).map_err(|_| unknown("compare", compare))?;
        let waited = required!(signal).region.wait_signal(offset, compare, value, Duration::from_nanos(timeout_ns));
        waited.map(|held| give(seen, held))
    })
}

/// `peal_signal_read` from a host thread.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_signal_read(
    signal: Option<&peal_region_t>,
    offset: u64,
    value: Option<&mut MaybeUninit<u64>>,
) -> Status {
    guard(|| {
        required!(value).write(required!(signal).region.signal_read(offset)?);
        Ok(())
    })
}

/// `peal_signal_reset` from a host thread. No peer may be updating the signal.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_signal_reset(signal: Option<&peal_region_t>, offset: u64) -> Status {
    guard(|| required!(signal).region.signal_reset(offset))
}

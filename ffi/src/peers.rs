//! Names, the peers that have connected to a context, and their notifications.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use peal::Status;

use crate::boundary::{bytes, bytes_mut, copy_out, guard, lend};
use crate::connection::peal_connection_t;
use crate::context::peal_context_t;

/// Room for any context's name, with its final zero.
pub const PEAL_NAME_SIZE: usize = 256;
/// The most bytes in a notification.
pub const PEAL_MAX_NOTIFICATION: usize = 65536;

const _: () = assert!(PEAL_NAME_SIZE > peal::internals::MAX_NAME && PEAL_MAX_NOTIFICATION == peal::MAX_NOTIFICATION);

/// A name, followed by zeros.
pub(crate) fn c_name(name: &str) -> [c_char; PEAL_NAME_SIZE] {
    std::array::from_fn(|nth| name.as_bytes().get(nth).map_or(0, |&byte| byte as c_char))
}

/// A context that has connected to this one.
#[repr(C)]
pub struct peal_peer_info_t {
    /// Its `peal_context_id`.
    pub id: u64,
    /// How many of this context's regions it may have mapped.
    pub mapped_regions: u32,
    /// Whether it has been evicted. It is listed until it disconnects or ends.
    pub evicted: bool,
    /// Its name.
    pub name: [c_char; PEAL_NAME_SIZE],
    /// Later releases put fields here.
    pub reserved: [u64; 4],
}

/// A notification that has been taken.
#[repr(C)]
pub struct peal_notification_t {
    /// How many bytes it has.
    pub size: usize,
    /// Its sender's `peal_context_id`.
    pub sender_id: u64,
    /// Its sender's name.
    pub sender: [c_char; PEAL_NAME_SIZE],
}

/// What peers know the context by: the setting `name`. Names need not be unique. The string lives as long as the context.
/// It is null if `context` is.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_name(context: Option<&peal_context_t>) -> *const c_char {
    lend(context.map(|context| &context.1))
}

/// A number that tells the context from every other, a restarted one of the same name too. It is 0 if `context` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_id(context: Option<&peal_context_t>) -> u64 {
    context.map_or(0, |context| context.0.id())
}

/// The peer's name, in a string that lives as long as the connection. It is null if `connection` is.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_peer_name(connection: Option<&peal_connection_t>) -> *const c_char {
    lend(connection.map(|connection| &connection.2))
}

/// The peer's `peal_context_id`. It is 0 if `connection` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_peer_id(connection: Option<&peal_connection_t>) -> u64 {
    connection.map_or(0, |connection| connection.0.peer_id())
}

/// Copies out the contexts that are connected to this one now. Their size is variable, and counts elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_peers(
    context: Option<&peal_context_t>,
    buffer: *mut peal_peer_info_t,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let peers = required!(context).0.peers()?.into_iter().map(|peer| peal_peer_info_t {
            id: peer.id,
            mapped_regions: peer.mapped_regions as u32,
            evicted: peer.is_evicted,
            name: c_name(&peer.name),
            reserved: [0; 4],
        });
        // SAFETY: `buffer` is null, or has room for `capacity` elements.
        unsafe { copy_out(&Vec::from_iter(peers), buffer, capacity, size) }
    })
}

/// Cuts off a peer that has connected to the context, even one that is stopped. On return nothing more of that peer's
/// arrives by any queued path or NIC, notifications included, and it cannot connect again. Its imports by those paths hold
/// no region any longer. A mapping cannot be taken away: the peer's calls fail once it runs again and hears of this, but
/// until it releases its mappings or ends, it may store through them, and they hold their regions.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_evict(context: Option<&peal_context_t>, id: u64) -> Status {
    guard(|| required!(context).0.evict(id))
}

/// Sends up to `PEAL_MAX_NOTIFICATION` bytes to the peer's mailbox, without waiting. They are not kept. It gives
/// `PEAL_BUSY`, and sends nothing, while the mailbox is full. For one that follows data, see `peal_list_options_t`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_notify(
    connection: Option<&peal_connection_t>,
    data: *const c_void,
    size: usize,
) -> Status {
    // SAFETY: `data` is null, or has `size` readable bytes.
    guard(|| required!(connection).0.notify(unsafe { bytes("data", data, size) }?))
}

/// Moves the context's next notification into `buffer`, or gives `PEAL_BUSY` if there is none. It never waits. Each
/// connection's come in order, and connections take turns. One that is longer than `capacity` stays, and gives
/// `PEAL_OUT_OF_RANGE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_take_notification(
    context: Option<&peal_context_t>,
    buffer: *mut c_void,
    capacity: usize,
    notification: Option<&mut MaybeUninit<peal_notification_t>>,
) -> Status {
    let mut is_empty = false;
    // Polling must not allocate, so an empty mailbox leaves no message.
    let status = guard(|| {
        // SAFETY: `buffer` is null, or has `capacity` writable bytes that nothing else uses during the call.
        let (out, buffer) = (required!(notification), unsafe { bytes_mut("buffer", buffer, capacity) }?);
        match required!(context).0.take_notification(buffer)? {
            Some(it) => {
                _ = out.write(peal_notification_t { size: it.len, sender_id: it.sender_id, sender: c_name(&it.sender) })
            }
            None => is_empty = true,
        }
        Ok(())
    });
    if is_empty { Status::Busy } else { status }
}

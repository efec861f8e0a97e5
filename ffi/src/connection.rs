//! Connections.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::Arc;

use peal::{ALL_CHANNELS, Communicator, Connection, Error, Path, PeerHandle, Status};

use crate::boundary::{bytes, c_string, create, destroy, give, guard, lend};
use crate::communicator::leave_if_last;
use crate::context::peal_context_t;
use crate::library::PathCode;

/// This rank's channels to one peer. It is one-way: the peer needs no connection of its own to be a target. Any threads
/// may use it at once.
pub struct peal_connection_t(pub(crate) Held, Reasons, pub(crate) CString);

/// Why each path was passed over, by the path's number.
type Reasons = Vec<Option<CString>>;

impl From<Held> for peal_connection_t {
    fn from(peer: Held) -> Self {
        let why_not = Path::ALL.iter().map(|&path| peer.why_not(path).map(c_string)).collect();
        let name = c_string(peer.peer_name());
        Self(peer, why_not, name)
    }
}

/// A connection's peer, and who ends it.
pub(crate) enum Held {
    Own(Connection),
    OfGroup(Arc<Communicator>, usize),
}

impl Deref for Held {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        match self {
            Self::Own(peer) => peer,
            Self::OfGroup(group, rank) => &group.connections()[*rank],
        }
    }
}

/// Connects to the context whose `peal_context_address` these bytes are. They are not kept. End the connection with
/// `peal_connection_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_connect(
    context: Option<&peal_context_t>,
    address: *const c_void,
    size: usize,
    connection: Option<&mut MaybeUninit<Option<Box<peal_connection_t>>>>,
) -> Status {
    create("connection", connection, || {
        // SAFETY: `address` is null, or has `size` readable bytes.
        required!(context).0.connect(unsafe { bytes("address", address, size) }?).map(Held::Own).map(Into::into)
    })
}

/// Delivers what was posted, deferred operations too, and disconnects. The connection's handle and those of its imports
/// go stale. The imports must still be destroyed, before or after. It waits for as long as the peer makes progress. It
/// fails if an operation was lost and no call has said so yet: with the channel's failure, or with `PEAL_TIMED_OUT` if
/// the peer stalled for the setting `timeout`. The connection has ended even so.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_destroy(connection: Option<Box<peal_connection_t>>) -> Status {
    destroy(connection, |connection| match connection.0 {
        Held::Own(peer) => peer.disconnect(),
        Held::OfGroup(group, _) => leave_if_last(group),
    })
}

/// The handle that this rank's kernels take. It is all zeros if `connection` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_handle(connection: Option<&peal_connection_t>) -> PeerHandle {
    connection.map(|connection| connection.0.handle()).unwrap_or_default()
}

/// Gives the path of the connection's queues, which each of its imports takes unless it is mapped.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_path(
    connection: Option<&peal_connection_t>,
    path: Option<&mut MaybeUninit<Path>>,
) -> Status {
    guard(|| {
        required!(path).write(required!(connection).0.path());
        Ok(())
    })
}

/// Why a queued path that comes before the connection's in the order of choice was passed over, in a string that lives
/// as long as the connection. It is null for any other path, or if `connection` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_why_not(connection: Option<&peal_connection_t>, path: PathCode) -> *const c_char {
    lend(connection.and_then(|connection| connection.1.get(path as usize)?.as_ref()))
}

/// Returns `PEAL_OK` if no channel has failed, and else the status of the first that has; `peal_last_error` then says
/// why. `channel`, which may be null, takes that channel's number, or `PEAL_ALL_CHANNELS` if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn peal_connection_check(
    connection: Option<&peal_connection_t>,
    mut channel: Option<&mut MaybeUninit<u32>>,
) -> Status {
    guard(|| {
        give(channel.as_deref_mut(), ALL_CHANNELS);
        let Some(failure) = required!(connection).0.failure()? else { return Ok(()) };
        give(channel, failure.channel);
        Err(Error::new(failure.status, &failure.message))
    })
}

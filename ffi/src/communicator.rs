//! Groups.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use peal::internals::{import_all, join_group};
use peal::{Communicator, Error, GroupHandle, Result, Status};
use peal_ep::AllGather;

use crate::boundary::{create, destroy, guard, null};
use crate::connection::{Held, peal_connection_t};
use crate::context::peal_context_t;
use crate::import::peal_import_t;
use crate::region::peal_region_t;

/// This rank's membership of a group, in which every rank is connected to every other. Any threads may use it at once.
pub struct peal_communicator_t(pub(crate) Arc<Communicator>);

/// The launcher's all-gather, such as `MPI_Allgather`. It fills `all` with every rank's `size` bytes of `mine`, in the
/// order of their numbers, and returns 0 on success. It runs on the thread that called peal.
pub type peal_all_gather_t =
    Option<unsafe extern "C" fn(mine: *const c_void, all: *mut c_void, size: usize, argument: *mut c_void) -> c_int>;

/// # Safety
/// The function may be called with `argument` for as long as the result lives.
pub(crate) unsafe fn gather_by(all_gather: peal_all_gather_t, argument: *mut c_void) -> Result<impl AllGather> {
    let (all_gather, argument) = (required!(all_gather), argument as usize);
    Ok(move |mine: &[u8], all: &mut [u8]| {
        // SAFETY: the caller's function, with buffers of the sizes that it is promised.
        match unsafe { all_gather(mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len(), argument as _) } {
            0 => Ok(()),
            code => Err(Error::new(Status::System, format_args!("the callback returned {code}"))),
        }
    })
}

/// Connects `size` ranks, each of which calls this with its own context and number. It takes one of the context's peers
/// for every rank, its own too. If one rank fails, all do, unless it has no `all_gather` to tell them by or its `rank`
/// is not below its `size`. `all_gather` and `argument` are kept for the group's other collective calls. If the ranks span
/// hosts, each starts to listen on all its interfaces, unless `PEAL_LISTEN` says where. End it with
/// `peal_communicator_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_communicator_create(
    context: Option<&peal_context_t>,
    rank: u32,
    size: u32,
    all_gather: peal_all_gather_t,
    argument: *mut c_void,
    communicator: Option<&mut MaybeUninit<Option<Box<peal_communicator_t>>>>,
) -> Status {
    let context = communicator.as_ref().ok_or_else(|| null("communicator")).and(context.ok_or_else(|| null("context")));
    let join = || {
        // SAFETY: the caller's function takes its argument.
        let gather = unsafe { gather_by(all_gather, argument) }?;
        let group = join_group(context.map(|context| &context.0), rank, size, Box::new(gather))?;
        Ok(peal_communicator_t(Arc::new(group)))
    };
    match communicator {
        Some(_) => create("communicator", communicator, join),
        // The other ranks are still told.
        None => guard(|| join().map(drop)),
    }
}

/// Leaves the group, once this rank's kernels that use its handle have ended. Pass a barrier first. Its connections and
/// imports must still be destroyed, before or after; the rank leaves with the last of its connections. The call with
/// which it leaves delivers what was posted, and fails as `peal_connection_destroy` does.
#[unsafe(no_mangle)]
pub extern "C" fn peal_communicator_destroy(communicator: Option<Box<peal_communicator_t>>) -> Status {
    destroy(communicator, |communicator| leave_if_last(communicator.0))
}

pub(crate) fn leave_if_last(group: Arc<Communicator>) -> Result<()> {
    Arc::into_inner(group).map_or(Ok(()), Communicator::destroy)
}

/// The handle that this rank's kernels take. It is all zeros if `communicator` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_communicator_handle(communicator: Option<&peal_communicator_t>) -> GroupHandle {
    communicator.map(|communicator| communicator.0.handle()).unwrap_or_default()
}

/// This rank's number in the group. It is 0 if `communicator` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_communicator_rank(communicator: Option<&peal_communicator_t>) -> u32 {
    communicator.map_or(0, |communicator| communicator.0.rank())
}

/// How many ranks the group has. It is 0 if `communicator` is null.
#[unsafe(no_mangle)]
pub extern "C" fn peal_communicator_size(communicator: Option<&peal_communicator_t>) -> u32 {
    communicator.map_or(0, |communicator| communicator.0.size())
}

/// Gives the group's connection to a rank. End it with `peal_connection_destroy`, which leaves it connected.
#[unsafe(no_mangle)]
pub extern "C" fn peal_communicator_connection(
    communicator: Option<&peal_communicator_t>,
    rank: u32,
    connection: Option<&mut MaybeUninit<Option<Box<peal_connection_t>>>>,
) -> Status {
    create("connection", connection, || {
        let group = &required!(communicator).0;
        if rank >= group.size() {
            return Err(Error::new(Status::InvalidArgument, format_args!("the group has no rank {rank}")));
        }
        Ok(Held::OfGroup(group.clone(), rank as usize).into())
    })
}

/// Every rank calls this with a region of its own. `imports`, which has a place for each rank, takes an import of each
/// one's region, by number; on failure it is unchanged. If one rank fails, all do, unless its `communicator` is null.
/// End each import with `peal_import_destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_communicator_import_all(
    communicator: Option<&peal_communicator_t>,
    region: Option<&peal_region_t>,
    imports: *mut *mut peal_import_t,
) -> Status {
    guard(|| {
        let region = if imports.is_null() { Err(null("imports")) } else { region.ok_or_else(|| null("region")) };
        let imported = import_all(&required!(communicator).0, region.map(|region| &region.region))?;
        for (rank, remote) in imported.into_iter().enumerate() {
            // SAFETY: the caller's array has an element for each rank.
            unsafe { imports.add(rank).write(Box::into_raw(Box::new(remote.into()))) };
        }
        Ok(())
    })
}

/// `peal_barrier` for host threads. It flushes their channels, and is apart from the kernels' barrier.
#[unsafe(no_mangle)]
pub extern "C" fn peal_host_barrier(communicator: Option<&peal_communicator_t>, timeout_ns: u64) -> Status {
    guard(|| required!(communicator).0.barrier(Duration::from_nanos(timeout_ns)))
}

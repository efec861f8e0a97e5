//! Taking a region out of use: its handles go stale, this rank's WQEs that name it finish, and the proxy lets go.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use peal_device::internals::wqe::{Operands, Wqe};

use super::drain::Drain;
use super::exports::{Memory, release};
use super::resources::Runtime;
use super::session::Sessions;
use crate::proto::layout::Id;
use crate::proto::revocation::LONG_TIMEOUT;
use crate::proxy::region_number;
use crate::queues::DescriptorTable;
use crate::{Error, Result, Status};

/// Makes the region's handles stale, and finds the WQEs that still read or write it.
fn begin(sessions: &Sessions, id: Id) -> Result<Drain> {
    let (runtime, number) = (&sessions.runtime, region_number(id));
    runtime.sides.try_each(|side| side.retire(DescriptorTable::Regions, id))?;
    let own_keys = match runtime.exports.find(number) {
        Some((_, memory)) if memory.may_be_posted.load(Ordering::Relaxed) => {
            runtime.transports.gdaki_lkeys(memory.mrs()).unwrap_or([number; _])
        }
        _ => return Ok(Drain::default()),
    };
    let names_it = |wqe: &Wqe| matches!(wqe.operands, Operands::Buffer { key, .. } if own_keys.contains(&key));
    Drain::of(&sessions.open(), names_it)
}

/// Withdraws a region that no peer has mapped, and returns its memory. Peers that still hold it are cut off. It fails
/// with `Busy` if requests that use it stall.
pub(crate) fn withdraw(sessions: &Sessions, id: Id) -> Result<Option<Arc<Memory>>> {
    let runtime = &sessions.runtime;
    if begin(sessions, id)?.wait(runtime, LONG_TIMEOUT)? && runtime.proxy.try_remove_region(id, LONG_TIMEOUT) {
        return Ok(runtime.exports.remove(id));
    }
    Err(Error::new(Status::Busy, "requests that use it are still in flight, and their peer makes no progress"))
}

/// Has the work queue withdraw and release an abandoned region, however long its requests take.
pub(crate) fn withdraw_later(sessions: &Arc<Sessions>, number: u32) {
    let Some((id, _)) = sessions.runtime.exports.find(number) else { return };
    let finish = move |runtime: &Arc<Runtime>| {
        if !runtime.proxy.try_remove_region(id, Duration::ZERO) {
            return Ok(false);
        }
        match runtime.exports.remove(id) {
            Some(memory) if memory.release_may_wait() => runtime.exports.leave_over(memory),
            memory => release(memory)?,
        }
        Ok(true)
    };
    let owner = sessions.clone();
    sessions.runtime.work_queue.run(move || begin(&owner, id).map(|drain| drain.then(&owner.runtime, finish)));
}

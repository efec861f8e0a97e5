//! Taking a region out of use: its handles go stale, this rank's requests that name it finish, and the proxy lets go.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use peal_device::internals::wqe::{Operands, Wqe};

use super::Runtime;
use super::drain::Drain;
use super::exports::{Memory, release};
use crate::memory::holds::PATIENCE;
use crate::proxy::region_number;
use crate::queues::{DescriptorTable, Id};
use crate::{Error, Path, Result, Status};

/// The key by which this rank's requests name a region. On `mlx5` no proxy stands between them and the NIC, and a region
/// has one key for all peers, so it is the NIC's.
pub(crate) fn nic_alias(runtime: &Runtime, memory: &Memory) -> Option<u32> {
    memory.nic_keys().filter(|_| runtime.why_no_nic(Path::Mlx5).is_none()).map(|keys| keys.local)
}

/// Makes the region's handles stale, and finds the requests that still read or write it.
fn begin(runtime: &Runtime, id: Id) -> Result<Drain> {
    runtime.sides.try_each(|side| side.retire(DescriptorTable::Regions, id))?;
    let number = region_number(id);
    let memory = runtime.exports.find(number).map(|(_, memory)| memory);
    let posted = memory.filter(|memory| memory.may_be_posted.load(Ordering::Relaxed));
    let Some(own_key) = posted.map(|memory| nic_alias(runtime, &memory).unwrap_or(number)) else {
        return Ok(Drain::default());
    };
    let names_it = |request: &Wqe| matches!(request.operands, Operands::Buffer { key, .. } if key == own_key);
    Drain::of(&runtime.open_sessions(), names_it)
}

/// Withdraws a region that no peer has mapped, and returns its memory. Peers that still hold it are cut off. It fails
/// with `Busy` if requests that use it stall.
pub(crate) fn withdraw(runtime: &Runtime, id: Id) -> Result<Option<Arc<Memory>>> {
    if begin(runtime, id)?.wait(runtime, PATIENCE)?
        && runtime.proxy.wait_until(PATIENCE, |shard| shard.try_remove_region(id))
    {
        return Ok(runtime.exports.remove(id));
    }
    Err(Error::new(Status::Busy, "requests that use it are still in flight, and their peer makes no progress"))
}

/// Has the errand thread withdraw and release an abandoned region, however long its requests take.
pub(crate) fn withdraw_later(runtime: &Arc<Runtime>, number: u32) {
    let Some((id, _)) = runtime.exports.find(number) else { return };
    let finish = move |runtime: &Arc<Runtime>| {
        if !runtime.proxy.shard().try_remove_region(id) {
            return Ok(false);
        }
        let memory = runtime.exports.remove(id);
        match runtime.gpu {
            Some(_) => runtime.exports.leave_over(memory),
            None => release(memory)?,
        }
        Ok(true)
    };
    let owner = runtime.clone();
    runtime.work_queue.run(move || begin(&owner, id).map(|drain| drain.then(&owner, finish)));
}

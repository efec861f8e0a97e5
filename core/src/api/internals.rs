//! Entry points to the public objects that only peal's other crates use.

use std::ffi::c_void;
use std::sync::Arc;

use super::collective::AllGather;
pub use super::trial::{only, real_cause};
pub use super::window::{window_from_parts, window_into_parts};
use super::{
    Communicator, Connection, Context, HostElement, HostGetElement, Import, ListOptions, Posted, PreparedList, Region,
    Window,
};
use crate::sys::cuda::{self, Gpu};
use crate::sys::ibverbs;
use crate::{Callback, Config, Path, Result, Status};

/// A context whose queues count from `start`, to test wrapping.
pub fn context_with_first_index(config: &Config, start: u32) -> Result<Context> {
    Context::build(config, cuda::load, ibverbs::load, start)
}

/// A region's context.
pub fn context_of(region: &Region) -> &Context {
    &region.context
}

/// The context's GPU.
pub fn gpu_of(context: &Context) -> Option<&Arc<Gpu>> {
    context.gpu()
}

/// What a queued path runs on in this context, or why the context lacks it.
pub fn describe_path(context: &Context, path: Path) -> Result<String> {
    context.describe_path(path)
}

/// Pauses the proxy while `work` runs. `work` must not end any object of this context.
pub fn with_proxy_paused(context: &Context, work: impl FnOnce()) {
    let runtime = context.runtime();
    let _paused = Vec::from_iter((0..runtime.config.proxy_threads).map(|slot| runtime.proxy.pause(slot)));
    work();
}

/// How many pieces of the host's copies have gone through host memory, because the GPU was full.
pub fn bounced_pieces(context: &Context) -> Result<u64> {
    Ok(*context.runtime().copier()?.bounced.lock())
}

/// An import that takes the queued path even if it could be mapped.
pub fn import_queued(connection: &Connection, key: &[u8]) -> Result<Import> {
    Import::new(connection, key, Some("it was imported as queued"))
}

/// [`Communicator::new`], which fails on every rank if this one has no context.
pub fn join_group(context: Result<&Context>, rank: u32, size: u32, all_gather: AllGather) -> Result<Communicator> {
    Communicator::join(context, rank, size, all_gather)
}

/// [`Communicator::import_all`], which fails on every rank if this one has no region.
pub fn import_all(group: &Communicator, region: Result<&Region>) -> Result<Vec<Import>> {
    group.exchange(region)
}

/// [`Communicator::alloc_window`], with a region from `region`.
pub fn make_window(group: &Communicator, region: impl FnOnce(&Context) -> Result<Region>) -> Result<Window> {
    group.window(region)
}

/// [`Connection::put_list`], for a list that is kept in another form.
pub fn put_each<'a>(
    connection: &Connection,
    count: usize,
    element: impl Fn(usize) -> Result<HostElement<'a>>,
    options: ListOptions,
) -> Result<Posted> {
    connection.transfer_each(count, false, element, options)
}

/// [`Connection::get_list`], for a list that is kept in another form.
pub fn get_each<'a>(
    connection: &Connection,
    count: usize,
    element: impl Fn(usize) -> Result<HostGetElement<'a>>,
    options: ListOptions,
) -> Result<Posted> {
    connection.transfer_each(count, true, |nth| element(nth).map(HostGetElement::as_put), options)
}

/// [`Context::prepare`], for pages that may be invalid.
pub fn prepare_local<'a>(
    context: &Context,
    pages: impl Iterator<Item = Result<(&'a Region, u64, u64)>>,
) -> Result<PreparedList> {
    context.prepare_each(pages)
}

/// [`Connection::prepare`], for pages that may be invalid.
pub fn prepare_remote<'a>(
    connection: &Connection,
    pages: impl Iterator<Item = Result<(&'a Import, u64, u64)>>,
) -> Result<PreparedList> {
    connection.prepare_each(pages)
}

/// Records the address of the object that C has for a region.
pub fn set_c_object(region: &Region, address: usize) {
    region.set_findable(address);
}

/// [`Context::find_region`], which gives that address, or 0 for a region of peal's own.
pub fn find_c_object(context: &Context, address: u64, bytes: u64) -> Result<Option<(usize, u64)>> {
    context.runtime().owner.check()?;
    Ok(context.runtime().exports.find_range(address, bytes).map(|(region, offset)| (region.c_object, offset)))
}

/// # Safety
/// Any thread may call `function` with `argument`, until the request has completed.
pub unsafe fn c_callback(function: unsafe extern "C" fn(Status, *mut c_void), argument: *mut c_void) -> Callback {
    // SAFETY: any thread may call `function` with `argument` until the request has completed.
    unsafe { Callback::from_c(function, argument) }
}

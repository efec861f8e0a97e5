//! Pages that are described once, and then named by their indices.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use peal_device::internals::copy_list::Page;

use super::checks::{check_live, overlap};
use super::elements::{Elements, LocalEnd, Pair, Ranges, RemoteEnd, Summary};
use super::start::{Gathered, ListCall};
use super::{Connection, Context, Import, ListOptions, Posted, Region};
use crate::memory::MemoryBlock;
use crate::proto::list_protocol::CopyEngines;
use crate::proxy::Addresses;
use crate::runtime::copier::{Copies, ListSize, PageTable};
use crate::runtime::session::Session;
use crate::runtime::transfer::Used;
use crate::sys::profiler;
use crate::{Error, Mode, Result, Status};

/// The regions or the imports that a list's pages lie in.
enum Objects {
    Local(Vec<LocalEnd>),
    /// With their connection's first session.
    Remote(Vec<RemoteEnd>, Weak<Session>),
}

/// Pages of this rank's regions, or of one peer's, that transfers name by their indices. A page has any length.
///
/// It keeps no region or import alive: once one of them has ended, its transfers give [`Status::StaleHandle`]. On a GPU,
/// dropping it waits for running kernels.
pub struct PreparedList {
    /// With the host's handles, and for each the index of its object.
    pages: Vec<Page>,
    objects_of_pages: Vec<u32>,
    objects: Objects,
    /// For each object, what is set when it begins to end.
    ended: Vec<Arc<AtomicBool>>,
    /// The same pages with the kernels' handles, in the GPU's memory.
    on_gpu: Option<MemoryBlock>,
    /// The lengths of its shortest and longest pages.
    pub(super) lengths: (u64, u64),
    /// The addresses in this process that its objects span.
    span: Range<u64>,
    pub(super) context: Context,
}

/// A list that is being made.
struct ListBuilder<End> {
    pages: Vec<Page>,
    gpu_pages: Vec<Page>,
    objects_of_pages: Vec<u32>,
    ends: Vec<End>,
    ended: Vec<Arc<AtomicBool>>,
    known: HashMap<*const AtomicBool, u32>,
    span: Range<u64>,
}

impl<End> ListBuilder<End> {
    fn new() -> Self {
        let (pages, gpu_pages, objects_of_pages, ends, ended, known) = Default::default();
        Self { pages, gpu_pages, objects_of_pages, ends, ended, known, span: Range { start: u64::MAX, end: 0 } }
    }

    /// Adds a page, as the host and as kernels see it, of an object that has these addresses in this process.
    fn push(&mut self, [page, gpu_page]: [Page; 2], end: End, ended: &Arc<AtomicBool>, span: Range<u64>) -> Result<()> {
        if self.pages.len() == u32::MAX as usize {
            return Err(Error::new(Status::LimitReached, "a prepared list has fewer than 2^32 pages"));
        }
        let object = *self.known.entry(Arc::as_ptr(ended)).or_insert_with(|| {
            self.ends.push(end);
            self.ended.push(ended.clone());
            self.ends.len() as u32 - 1
        });
        if span.start != 0 {
            self.span = self.span.start.min(span.start)..self.span.end.max(span.end);
        }
        self.pages.try_reserve(1).and(self.gpu_pages.try_reserve(1)).and(self.objects_of_pages.try_reserve(1))?;
        self.pages.push(page);
        self.gpu_pages.push(gpu_page);
        self.objects_of_pages.push(object);
        Ok(())
    }

    fn finish(self, context: &Context, objects: impl FnOnce(Vec<End>) -> Objects) -> Result<PreparedList> {
        let Self { pages, gpu_pages, objects_of_pages, ends, ended, span, .. } = self;
        let upload = |gpu| {
            let bytes = size_of_val(&*gpu_pages) as u64;
            let block = MemoryBlock::device(gpu, bytes.max(1), 128, Mode::No)?;
            // SAFETY: the block has room for the pages, which are plain data.
            unsafe { gpu.copy(block.addr(), gpu_pages.as_ptr() as u64, bytes) }.map(|()| block)
        };
        let (on_gpu, lengths) = (context.gpu().map(upload).transpose()?, pages.iter().map(|page| page.bytes));
        let lengths = (lengths.clone().min().unwrap_or(0), lengths.max().unwrap_or(0));
        let (objects, context) = (objects(ends), context.clone());
        Ok(PreparedList { pages, objects_of_pages, objects, ended, on_gpu, lengths, span, context })
    }
}

fn name_page(nth: usize) -> impl Fn(Error) -> Error {
    move |error| error.during(format_args!("preparing a list: page {nth}"))
}

impl Context {
    /// Prepares a list of this rank's pages: each a region, an offset and a length.
    pub fn prepare<'a>(&self, pages: impl IntoIterator<Item = (&'a Region, u64, u64)>) -> Result<PreparedList> {
        self.prepare_each(pages.into_iter().map(Ok))
    }

    pub(super) fn prepare_each<'a>(
        &self,
        pages: impl Iterator<Item = Result<(&'a Region, u64, u64)>>,
    ) -> Result<PreparedList> {
        self.runtime().owner.check()?;
        let (mut list, _range) = (ListBuilder::new(), profiler::range("prepare"));
        let mut add = |(region, offset, bytes): (&Region, u64, u64)| {
            if !Arc::ptr_eq(region.context.runtime(), self.runtime()) {
                return Err(Error::new(Status::InvalidArgument, "the region belongs to another context"));
            }
            region.locate(offset, bytes as usize)?;
            let (address, start) = (region.start.plus(offset).gpu, region.start.for_threads(false));
            let page = [region.handles.host, region.handle()].map(|handle| Page::local(handle, offset, bytes, address));
            list.push(page, region.end_of_list()?, &region.memory()?.has_ended, start..start + region.len())
        };
        pages.enumerate().try_for_each(|(nth, page)| page.and_then(&mut add).map_err(name_page(nth)))?;
        list.finish(self, Objects::Local)
    }
}

impl Connection {
    /// Prepares a list of this peer's pages: each an import, an offset and a length.
    pub fn prepare<'a>(&self, pages: impl IntoIterator<Item = (&'a Import, u64, u64)>) -> Result<PreparedList> {
        self.prepare_each(pages.into_iter().map(Ok))
    }

    pub(super) fn prepare_each<'a>(
        &self,
        pages: impl Iterator<Item = Result<(&'a Import, u64, u64)>>,
    ) -> Result<PreparedList> {
        self.session.runtime.owner.check()?;
        let (mut list, _range) = (ListBuilder::new(), profiler::range("prepare"));
        let mut add = |(import, offset, bytes): (&Import, u64, u64)| {
            self.session.check_owns(import).and_then(|()| import.check_range(offset, bytes, false))?;
            let (end, address) = (import.end_of_list(), import.mapped.plus(offset).gpu);
            let handles = [import.handles.host, *import.handles.for_kernels()];
            let page = handles.map(|handle| Page::remote(handle, offset, bytes, address));
            list.push(page, end, &import.has_ended, end.alias..end.alias + end.len)
        };
        pages.enumerate().try_for_each(|(nth, page)| page.and_then(&mut add).map_err(name_page(nth)))?;
        list.finish(&self.context, |ends| Objects::Remote(ends, Arc::downgrade(&self.session)))
    }
}

/// The two lists of a transfer, which have been found fit for it.
pub(super) struct PreparedPair<'a> {
    pub remote: &'a PreparedList,
    pub local: &'a PreparedList,
    pub imports: &'a [RemoteEnd],
    pub regions: &'a [LocalEnd],
    pub session: Arc<Session>,
    pub is_get: bool,
}

impl<'a> PreparedPair<'a> {
    /// Its objects stay alive for as long as the caller holds the context's `endings` lock.
    pub fn new(dst: &'a PreparedList, src: &'a PreparedList) -> Result<Self> {
        let invalid = |why| Err(Error::new(Status::InvalidArgument, why));
        let is_get = matches!(dst.objects, Objects::Local(_));
        let (remote, local) = if is_get { (src, dst) } else { (dst, src) };
        let (Objects::Remote(imports, session), Objects::Local(regions)) = (&remote.objects, &local.objects) else {
            return invalid("one list must have this rank's pages, and the other a peer's");
        };
        if !Arc::ptr_eq(dst.context.runtime(), src.context.runtime()) {
            return invalid("the two lists belong to different contexts");
        } else if dst.ended.iter().chain(&src.ended).any(|ended| ended.load(Ordering::Relaxed)) {
            return Err(Error::new(Status::StaleHandle, "a region or an import of the prepared lists has ended"));
        }
        let session = session.upgrade().filter(|session| session.is_open());
        let session = session.ok_or_else(|| Error::new(Status::StaleHandle, "the list's connection has ended"))?;
        // SAFETY: the handles are the host's own, and the list keeps their context alive.
        imports.iter().try_for_each(|import| unsafe { check_live(import.handle) })?;
        Ok(Self { remote, local, imports, regions, session, is_get })
    }

    /// Whether a kernel can copy between any two of their pages, with no further check but of the indices.
    fn suits_kernel(&self) -> bool {
        let (Self { remote, local, imports, regions, is_get, .. }, length) = (self, self.remote.lengths.0);
        let addresses = || imports.iter().map(|it| it.mapped).chain(regions.iter().map(|it| it.start));
        let is_on_gpu = |at: Addresses| at.cpu == 0;
        let is_writable =
            if *is_get { regions.iter().all(|it| !it.is_read_only) } else { imports.iter().all(|it| !it.is_read_only) };
        addresses().all(|at| at.gpu != 0)
            && (addresses().take(imports.len()).all(is_on_gpu) || addresses().skip(imports.len()).all(is_on_gpu))
            && is_writable
            && length != 0
            && [remote.lengths, local.lengths] == [(length, length); 2]
            && (remote.span.end <= local.span.start || local.span.end <= remote.span.start)
    }
}

/// The pages of a transfer.
struct Selected<'a> {
    lists: PreparedPair<'a>,
    remote_indices: &'a [u32],
    local_indices: &'a [u32],
}

impl Selected<'_> {
    #[inline]
    fn check(&self, remote_index: u32, local_index: u32) -> Result<(Pair, Ranges)> {
        let PreparedPair { remote, local, imports, regions, is_get, .. } = self.lists;
        let ((there, import), (here, region)) = (remote.page(remote_index)?, local.page(local_index)?);
        let pair = Pair::new(imports[import], regions[region]);
        let ranges = Ranges { remote: there.offset, local: here.offset, bytes: there.bytes };
        if there.bytes != here.bytes {
            let why = format_args!("the peer's page has {} bytes, and this rank's {}", there.bytes, here.bytes);
            Err(Error::new(Status::InvalidArgument, why))
        } else if if is_get { pair.local.is_read_only } else { pair.remote.is_read_only } {
            Err(Error::new(Status::InvalidArgument, "the destination is read-only"))
        } else if pair.lacks_mr() {
            Err(Error::new(Status::Unsupported, "the NIC could not register the local region"))
        } else if !pair.holds(ranges) {
            Err(overlap())
        } else {
            Ok((pair, ranges))
        }
    }
}

impl Elements for Selected<'_> {
    fn count(&self) -> usize {
        self.local_indices.len()
    }

    fn check_each(&self, mut visit: impl FnMut(&Pair, Ranges) -> bool) -> Result<bool> {
        for (nth, (&remote, &local)) in self.remote_indices.iter().zip(self.local_indices).enumerate() {
            let (pair, ranges) =
                self.check(remote, local).map_err(|error| error.during(format_args!("element {nth}")))?;
            if ranges.bytes != 0 && !visit(&pair, ranges) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl PreparedList {
    /// How many pages it has.
    #[allow(clippy::len_without_is_empty, reason = "it is no collection")]
    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// A page, and the index of its object.
    #[inline]
    fn page(&self, index: u32) -> Result<(&Page, usize)> {
        let past =
            || Error::new(Status::OutOfRange, format_args!("the index {index} is past a list of {} pages", self.len()));
        Ok((self.pages.get(index as usize).ok_or_else(past)?, self.objects_of_pages[index as usize] as usize))
    }

    pub(super) fn table(&self) -> PageTable {
        let on_gpu = self.on_gpu.as_ref().map_or(0, MemoryBlock::addr) as *const Page;
        PageTable { on_host: self.pages.as_ptr(), on_gpu, count: self.pages.len() as u32 }
    }

    /// Copies each page of `src` that `src_indices` name to the page of this list that `dst_indices` name at the same
    /// position. Those two have one length. It is [a list put](Connection::put_list) if this list is a peer's, and [a
    /// list get](Connection::get_list) if `src` is. The indices may be reused on return.
    pub fn transfer(
        &self,
        dst_indices: &[u32],
        src: &Self,
        src_indices: &[u32],
        options: ListOptions,
    ) -> Result<Posted> {
        let _range = profiler::range("transfer");
        self.start(dst_indices, src, src_indices, options).map_err(|error| error.during("transfer"))
    }

    fn start(&self, dst_indices: &[u32], src: &Self, src_indices: &[u32], options: ListOptions) -> Result<Posted> {
        let count = dst_indices.len();
        if count != src_indices.len() {
            let why = format_args!("there are {count} destinations and {} sources", src_indices.len());
            return Err(Error::new(Status::InvalidArgument, why));
        }
        let _no_endings = self.context.hold_off_endings()?;
        let lists = PreparedPair::new(self, src)?;
        let call = ListCall::new(&self.context, &lists.session, lists.is_get, options)?;
        call.check_length(count)?;
        if count != 0 && call.may_launch() && lists.suits_kernel() {
            let lease = call.lease_for_kernel(2 * size_of_val(dst_indices))?;
            // SAFETY: the lease is this call's alone, and has that length.
            let (to, from) = unsafe { std::slice::from_raw_parts_mut(lease.as_ptr(), 2 * count) }.split_at_mut(count);
            to.copy_from_slice(dst_indices);
            from.copy_from_slice(src_indices);
            let is_inside =
                |indices: &[u32], list: &Self| (indices.iter().fold(0, |most, &it| it.max(most)) as usize) < list.len();
            if is_inside(to, self) && is_inside(from, src) {
                let (longest, engines) = (self.lengths.1, CopyEngines::KERNEL);
                let size = ListSize { count: count as u32, bytes: longest.saturating_mul(count as u64), longest };
                let summary = Summary { size, engines, touches_gpu: true, mapped_bytes: size.bytes, gdaki_bytes: 0 };
                return call.submit(Gathered::ForKernel(Copies::Pages([self.table(), src.table()], lease)), summary);
            }
        }
        let (remote_indices, local_indices) =
            if lists.is_get { (src_indices, dst_indices) } else { (dst_indices, src_indices) };
        call.start(&Selected { lists, remote_indices, local_indices })
    }
}

impl Drop for PreparedList {
    fn drop(&mut self) {
        if self.context.runtime().owner.is_ancestor() {
            return std::mem::forget(self.on_gpu.take());
        }
        self.context.transfers().settle_or_fail(Used::Pages);
    }
}

impl fmt::Debug for PreparedList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedList").field("len", &self.len()).finish_non_exhaustive()
    }
}

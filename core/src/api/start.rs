//! Starting one of the host's lists: choosing its protocol, and posting it at once or leaving it to the lists' thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use peal_device::internals::copy_list::CopyElement;
use peal_device::internals::feed::Direction;

use super::elements::{Elements, Pair, Ranges, Summary};
use super::{Context, ListOptions, Posted, Request};
use crate::proto::list_protocol::{CopyEngines, SelectionInput};
use crate::proto::wire::notification::MAX_NOTIFICATION;
use crate::runtime::copier::{Advance, Copies, CopyJob};
use crate::runtime::feed::{BYTES_PER_STEP, Feed, FeedElement, FeedElements};
use crate::runtime::list_memory::Lease;
use crate::runtime::session::Session;
use crate::runtime::transfer::{Mover, Transfer};
use crate::transport::Caps;
use crate::{Error, ListProtocol, Path, Result, Status};

/// A checked list, in the form for its mover.
pub(super) enum Gathered {
    ForKernel(Copies),
    ForFeed(FeedElements),
}

/// A call whose options have been checked.
pub(super) struct ListCall<'a> {
    context: &'a Context,
    /// The connection's first session.
    session: Arc<Session>,
    is_get: bool,
    options: ListOptions<'a>,
    started: Instant,
}

pub(super) fn check_notification(bytes: &[u8]) -> Result<()> {
    if bytes.len() > MAX_NOTIFICATION {
        let why = format_args!("a notification has at most {MAX_NOTIFICATION} bytes, not {}", bytes.len());
        return Err(Error::new(Status::LimitReached, why));
    }
    Ok(())
}

impl Session {
    pub(super) fn check_options(&self, options: &ListOptions) -> Result<()> {
        self.check_channel(options.channel)?;
        if let Some((import, signal)) = options.signal {
            let checked = self.check_owns(import).and_then(|()| import.check_word(signal.offset));
            checked.map_err(|error| error.during("the signal"))?;
        }
        options.notification.map_or(Ok(()), check_notification)
    }
}

impl<'a> ListCall<'a> {
    pub fn new(context: &'a Context, session: &Arc<Session>, is_get: bool, options: ListOptions<'a>) -> Result<Self> {
        let started = Instant::now();
        session.runtime.owner.check()?;
        session.check_options(&options)?;
        Ok(Self { context, session: session.clone(), is_get, options, started })
    }

    pub fn check_length(&self, count: usize) -> Result<()> {
        let most = self.context.config().list_length;
        if count > most as usize {
            let why = format_args!("it has {count} elements, and PEAL_LIST_LENGTH is {most}");
            return Err(Error::new(Status::LimitReached, why));
        }
        Ok(())
    }

    /// Whether one kernel makes its copies, if it can reach them all.
    pub fn may_launch(&self) -> bool {
        self.context.gpu().is_some() && self.options.protocol.is_none_or(|protocol| protocol == ListProtocol::Batch)
    }

    fn lease(&self, bytes: usize) -> Result<Lease> {
        let most = self.context.config().list_length;
        self.context.transfers().wait_for_room(
            || self.context.runtime().list_memory.lease(bytes as u64),
            || {
                format!(
                    "with it, the lists that wait to be posted would have more than PEAL_LIST_LENGTH ({most}) elements"
                )
            },
        )
    }

    /// Memory for an array that a kernel reads. If it is not pinned, the lists' thread moves it to memory that is.
    pub fn lease_for_kernel(&self, bytes: usize) -> Result<Lease> {
        self.context.runtime().copier()?.lists.try_lease(bytes as u64).map_or_else(|| self.lease(bytes), Ok)
    }

    /// Checks the elements, and writes into the lease what `convert` makes of each. Gives `None` if it refuses one.
    ///
    /// # Safety
    /// The lease has room for a `T` for each element.
    #[inline]
    unsafe fn gather<T>(
        elements: &impl Elements,
        lease: &Lease,
        convert: impl Fn(&Pair, Ranges) -> Option<T>,
    ) -> Result<Option<Summary>> {
        let mut summary = Summary::default();
        let is_whole = elements.check_each(|pair, ranges| {
            let Some(converted) = convert(pair, ranges) else { return false };
            // SAFETY: fewer elements than the list has have been written.
            unsafe { lease.as_ptr::<T>().add(summary.size.count as usize).write(converted) };
            summary.add(pair, ranges.bytes, 1);
            true
        })?;
        Ok(is_whole.then_some(summary))
    }

    pub fn start(self, elements: &impl Elements) -> Result<Posted> {
        let count = elements.count();
        self.check_length(count)?;
        let mut first = CopyEngines::empty();
        if self.may_launch() {
            elements.check_each(|pair, _| {
                first = pair.engine;
                false
            })?;
        }
        if first == CopyEngines::KERNEL {
            let lease = self.lease_for_kernel(count * size_of::<CopyElement>())?;
            let convert = |pair: &Pair, ranges| {
                (pair.engine == CopyEngines::KERNEL).then(|| pair.for_kernel(ranges, self.is_get))
            };
            // SAFETY: the lease has that length.
            if let Some(summary) = unsafe { Self::gather(elements, &lease, convert) }? {
                return self.submit(Gathered::ForKernel(Copies::Listed(lease)), summary);
            }
        }
        let lease = self.lease(count * size_of::<FeedElement>())?;
        // SAFETY: the lease has that length.
        let summary = unsafe { Self::gather(elements, &lease, |pair, ranges| Some(pair.for_feed(ranges))) }?;
        self.submit(Gathered::ForFeed(FeedElements::Listed(lease)), summary.unwrap_or_default())
    }

    /// Starts `count` checked elements like the first, at these distances in the import and in the local region.
    pub fn start_strided(self, pair: &Pair, first: Ranges, strides: [u64; 2], count: u32) -> Result<Posted> {
        let mut summary = Summary::default();
        if first.bytes != 0 {
            summary.add(pair, first.bytes, count);
        }
        let gathered = match self.may_launch() && summary.engines == CopyEngines::KERNEL {
            true => Gathered::ForKernel(Copies::Strided(pair.for_kernel(first, false), strides)),
            false => Gathered::ForFeed(FeedElements::Strided(pair.for_feed(first), strides)),
        };
        self.submit(gathered, summary)
    }

    /// The list's protocol, and the session whose path it takes unless it is mapped.
    fn choose(&self, engines: CopyEngines) -> Result<(ListProtocol, Arc<Session>)> {
        let by_messages = self.session.twin().filter(|_| engines.contains(CopyEngines::MESSAGES));
        let session = by_messages.unwrap_or_else(|| self.session.clone());
        let (has_messages, may_emulate) = (session.has(Caps::ACTIVE_MESSAGES), self.context.config().list_emulation);
        let selection = SelectionInput { engines, path: session.path, has_messages, may_emulate };
        Ok((selection.choose(self.options.protocol)?, session))
    }

    /// The summary is that of the elements, which are checked. Their objects are not ending.
    pub fn submit(self, gathered: Gathered, summary: Summary) -> Result<Posted> {
        let (Summary { size, engines, .. }, (protocol, carrier)) = (summary, self.choose(summary.engines)?);
        let is_queued = protocol == ListProtocol::Emulation;
        let uses_queue = size.count != 0 && (is_queued || engines.contains(CopyEngines::NIC));
        let (channel, path) =
            (self.options.channel, if uses_queue || size.count == 0 { carrier.path } else { Path::Mapped });
        let explain = |error: Error| match carrier.has_failed_on_host(channel) {
            true => carrier.explain(error.status(), channel, path),
            false => error,
        };
        carrier.host_queue(channel).check().map_err(|status| explain(status.into()))?;
        let notification =
            self.options.notification.map(|bytes| Ok::<_, Error>(self.lease(bytes.len())?.filled_with(bytes)));
        let notification = notification.transpose()?;
        let Self { context, session, is_get, options, started } = self;
        let request = Request::reserve(context, (&session, channel), started, size)?;

        let (runtime, lists) = (context.runtime(), session.lists(channel));
        // Ring every half queue, so that the consumer works on one half while the other is written.
        let batch = if protocol == ListProtocol::PerElement { 1 } else { runtime.config.queue_depth / 2 };
        // SAFETY: the elements are checked, and a region, an import or a prepared list ends only after its transfers.
        let mover = (size.count != 0).then(|| unsafe {
            match gathered {
                Gathered::ForKernel(copies) => Mover::Copy(CopyJob::new(copies, size)),
                Gathered::ForFeed(all) => {
                    Mover::Feed(Feed::new(all, size.count, Direction { is_get, is_queued }, batch))
                }
            }
        });
        let mut transfer = Transfer {
            session: session.clone(),
            channel,
            mover,
            signal: options.signal.map(|(_, signal)| signal),
            needs_flush_wqes: is_get && uses_queue || notification.is_some(),
            awaits_queue: uses_queue || notification.is_some(),
            notification,
            callback: options.callback,
        };
        let mapped_bytes = if is_queued { 0 } else { summary.mapped_bytes };
        // The caller's thread only posts, and makes short copies by itself.
        let needs_driver = summary.touches_gpu && engines != CopyEngines::NIC && !(is_get && is_queued);
        let is_light = !needs_driver && mapped_bytes <= BYTES_PER_STEP && lists.posts.waiting() == 0;
        let is_posted = match &mut transfer.mover {
            Some(Mover::Copy(job)) => runtime.copier()?.try_launch(job).map(|_| false)?,
            _ => is_light && transfer.post(true).map_err(explain)? == Advance::Finished,
        };
        if mapped_bytes | summary.gdaki_bytes != 0 {
            lists.bytes.fetch_add(mapped_bytes.wrapping_add(summary.gdaki_bytes), Ordering::Relaxed);
        }
        if !is_posted || transfer.notification.is_some() {
            context.queue_transfer(transfer, request.index);
            return Ok(Posted { protocol, request: Some(request) });
        }
        let ends = transfer.ring().map_err(explain)?;
        let request = (options.needs_request || !ends.is_empty()).then(|| {
            runtime.requests.hold(request.index);
            runtime.requests.hand_over(request.index, ends, Status::Ok, transfer.callback);
            request
        });
        Ok(Posted { protocol, request })
    }
}

//! The host's list and strided puts.

use std::sync::Arc;

use peal_device::{Signal, SignalOp, Strides};

use super::checks::overlap;
use super::request::{Callback, Request};
use super::{Connection, Context, Flags, Import, Region};
use crate::proto::list_protocol::{CopyEngines, SelectionInput};
use crate::runtime::session::Session;
use crate::transport::Caps;
use crate::{Error, ListProtocol, Path, Result, Status};

/// One put of a host's list. It will never gain a field.
#[derive(Clone, Copy, Debug)]
pub struct HostElement<'a> {
    /// The peer's region.
    pub dst: &'a Import,
    /// Where the bytes go in it.
    pub dst_offset: u64,
    /// The local region.
    pub src: &'a Region,
    /// Where the bytes are in it.
    pub src_offset: u64,
    /// How many there are. An element of none is checked, and skipped.
    pub bytes: u64,
}

/// How a list or a strided put is posted. The default is channel 0, the best protocol, and no signal or callback.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ListOptions<'a> {
    channel: u32,
    signal: Option<(&'a Import, Signal)>,
    protocol: Option<ListProtocol>,
    callback: Option<Callback>,
    needs_request: bool,
}

impl<'a> ListOptions<'a> {
    /// Posts on this channel.
    pub fn channel(self, channel: u32) -> Self {
        Self { channel, ..self }
    }

    /// Updates a signal of the same peer, once, after the last byte.
    pub fn signal(self, signal: &'a Import, offset: u64, op: SignalOp, value: u64) -> Self {
        Self { signal: Some((signal, Signal { remote: signal.handles.host, offset, op, value })), ..self }
    }

    /// Uses this protocol, or fails with [`Status::Unsupported`] and sends nothing.
    pub fn protocol(self, protocol: ListProtocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Runs exactly once if the call gives a [`Request`], and otherwise never.
    pub fn callback(self, callback: Callback) -> Self {
        Self { callback: Some(callback), ..self }
    }

    /// Has a call that succeeds give a [`Request`], even for an empty list.
    pub fn no_immediate_completion(self) -> Self {
        Self { needs_request: true, ..self }
    }
}

/// A list or a strided put that has been posted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Posted {
    /// The protocol that carries it.
    pub protocol: ListProtocol,
    /// `None` if it is complete: its sources may be reused. Only a flush or a signal shows that it has arrived.
    pub request: Option<Request>,
}

impl Connection {
    /// Makes many puts to this peer, in no order. Every element is checked before any is sent, so an invalid list sends
    /// nothing. Like any post it waits for room in a full queue.
    ///
    /// ```
    /// use peal::{Compare, HostElement, ListOptions, ListProtocol, SignalOp};
    /// let mut config = peal::Config::default();
    /// config.device = peal::Device::Cpu;
    /// let (sender, receiver) = (peal::Context::new(&config)?, peal::Context::new(&config)?);
    /// let (src, pages) = (sender.alloc(4096)?, receiver.alloc(8192)?);
    /// let peer = sender.connect(&receiver.address())?;
    /// let dst = peer.import(&pages.key()?)?;
    ///
    /// let page =
    ///     |to: u64, from: u64| HostElement { dst: &dst, dst_offset: to, src: &src, src_offset: from, bytes: 1024 };
    /// let options = ListOptions::default().signal(&dst, 0, SignalOp::Add, 1);
    /// assert_eq!(peer.put_list(&[page(4096, 0), page(1024, 2048)], options)?.protocol, ListProtocol::Batch);
    /// pages.wait_signal(0, Compare::Eq, 1, std::time::Duration::from_secs(10))?;
    /// # Ok::<(), peal::Error>(())
    /// ```
    pub fn put_list(&self, elements: &[HostElement], options: ListOptions) -> Result<Posted> {
        self.put_each(elements.len(), |nth| Ok(elements[nth]), options)
    }

    /// The same, for a list that is kept in another form.
    pub(super) fn put_each<'a>(
        &self,
        count: usize,
        element: impl Fn(usize) -> Result<HostElement<'a>>,
        options: ListOptions,
    ) -> Result<Posted> {
        let most = self.context.config().list_length;
        if count > most as usize {
            let why = format_args!("put_list: it has {count} elements, and PEAL_LIST_LENGTH is {most}");
            return Err(Error::new(Status::LimitReached, why));
        }
        let list = List { context: &self.context, session: &self.session, count, element };
        list.put(options).map_err(|error| error.during("put_list"))
    }
}

impl Import {
    /// Puts equal elements at equal distances, as [a list](Connection::put_list) of them would.
    pub fn put_strided(
        &self,
        dst_offset: u64,
        src: &Region,
        src_offset: u64,
        strides: Strides,
        options: ListOptions,
    ) -> Result<Posted> {
        let extents = strides.extents().map_err(|status| {
            let fault = if status == Status::OutOfRange { "span over 2^64 bytes" } else { "overlap at the peer" };
            Error::new(status, format_args!("put_strided: the elements of {strides:?} {fault}"))
        })?;
        let is_inside = self.check_range(dst_offset, extents.0, true).is_ok();
        let distance = src.locate(src_offset, extents.1 as usize).ok().and_then(|here| self.distance(dst_offset, here));
        if is_inside && distance.is_some_and(|distance| strides.overlap(distance)) {
            return Err(overlap().during("put_strided"));
        }
        let Strides { dst_stride, src_stride, bytes, count } = strides.merged();
        let element = |nth: usize| {
            let dst_offset = dst_offset.saturating_add(nth as u64 * dst_stride);
            let src_offset = src_offset.saturating_add(nth as u64 * src_stride);
            Ok(HostElement { dst: self, dst_offset, src, src_offset, bytes })
        };
        let list = List { context: &self.context, session: &self.session, count: count as usize, element };
        list.put(options).map_err(|error| error.during("put_strided"))
    }
}

impl Session {
    fn check_owns(&self, import: &Import) -> Result<()> {
        if std::ptr::eq(self, &*import.session) || self.has_same_peer(&import.session) {
            return Ok(());
        }
        Err(Error::new(Status::InvalidArgument, "the import belongs to another peer"))
    }
}

impl HostElement<'_> {
    /// Checks it, and returns where its source is for host threads.
    fn check(&self, session: &Session) -> Result<u64> {
        let Self { dst, dst_offset, src, src_offset, bytes } = *self;
        session.check_owns(dst)?;
        dst.check_copy(dst_offset, src, src_offset, bytes, false)
    }

    fn copy_engine(&self) -> CopyEngines {
        match self.dst.path() {
            Path::Mapped if self.dst.mapped.cpu != 0 && self.src.start.cpu != 0 => CopyEngines::CPU,
            Path::Mapped => CopyEngines::DRIVER,
            _ if self.dst.session.has(Caps::ZERO_COPY) => CopyEngines::NIC,
            _ => CopyEngines::MESSAGES,
        }
    }
}

struct List<'a, F> {
    context: &'a Context,
    session: &'a Arc<Session>,
    count: usize,
    element: F,
}

impl<'e, F: Fn(usize) -> Result<HostElement<'e>>> List<'_, F> {
    /// The elements that are not empty, each with the address of its source; and an error for any that is invalid.
    fn elements(&self) -> impl Iterator<Item = Result<(HostElement<'e>, u64)>> {
        let checked = |nth| {
            let found = (self.element)(nth).and_then(|element| Ok((element, element.check(self.session)?)));
            found.map_err(|error| error.during(format_args!("element {nth}")))
        };
        (0..self.count).map(checked).filter(|found| !matches!(found, Ok((HostElement { bytes: 0, .. }, _))))
    }

    fn put(&self, options: ListOptions) -> Result<Posted> {
        let ListOptions { channel, signal, protocol, callback, needs_request } = options;
        let (mut session, config) = (self.session, self.context.config());
        session.runtime.owner.check()?;
        if channel >= config.channels {
            return Err(session.explain(Status::BadChannel, channel, session.path));
        }
        if let Some((import, signal)) = signal {
            let checked = session.check_owns(import).and_then(|()| import.check_word(signal.offset));
            checked.map_err(|error| error.during("the signal"))?;
        }
        let (mut engines, mut has_host_source, mut fallback) = (CopyEngines::empty(), false, None);
        for found in self.elements() {
            let (element, _) = found?;
            engines |= element.copy_engine();
            has_host_source |= element.src.start.cpu != 0;
            fallback = fallback.or(Some(&element.dst.session).filter(|other| !Arc::ptr_eq(other, self.session)));
        }
        // A `Request` tracks one queue: the fallback's, if any element goes by messages.
        let by_nic = fallback
            .filter(|_| engines.contains(CopyEngines::MESSAGES))
            .map(|fallback| std::mem::replace(&mut session, fallback));
        let selection = SelectionInput {
            engines,
            path: session.path,
            has_messages: session.has(Caps::ACTIVE_MESSAGES),
            may_emulate: config.list_emulation,
        };
        let protocol = selection.choose(protocol)?;
        let is_mapped =
            !engines.intersects(CopyEngines::NIC | CopyEngines::MESSAGES) && protocol != ListProtocol::Emulation;
        let path = if is_mapped && !engines.is_empty() { Path::Mapped } else { session.path };
        let (queue, explain) = (session.host_queue(channel), |status| session.explain(status, channel, path));
        queue.check().map_err(explain)?;

        // Whether the sources stay in use after the call. Mapped copies and the staging of GPU bytes end within it.
        let lends =
            if protocol == ListProtocol::Emulation { has_host_source } else { engines.contains(CopyEngines::NIC) };
        let request = (lends || needs_request).then(|| Request::reserve(self.context, session, channel)).transpose()?;
        self.send(protocol, engines, channel)?;
        if let Some(by_nic) = by_nic {
            let queue = by_nic.host_queue(channel);
            queue
                .finish_or_fail(peal_device::PathSet::All, queue.reserved())
                .into_result()
                .map_err(|status| by_nic.explain(status, channel, by_nic.path))?;
        }
        match signal {
            Some((to, Signal { offset, op: SignalOp::Set, value, .. })) => {
                to.signal_set(offset, value, channel, Flags::DEFER)?;
            }
            Some((to, Signal { offset, value, .. })) => to.signal_add(offset, value, channel, Flags::DEFER)?,
            None => {}
        }
        // Read `end` before ringing, so that the doorbell covers every WQE that the request waits for, including other
        // threads' deferred ones.
        let end = queue.unfinished();
        if end.is_some() {
            queue.publish().map_err(explain)?;
            session.wakeup.wake_for(session.slot.index);
        }
        let end = end.filter(|_| lends);
        let request = request.filter(|_| needs_request || end.is_some());
        Ok(Posted { protocol, request: request.map(|request| request.start(end, callback)) })
    }

    fn send(&self, protocol: ListProtocol, engines: CopyEngines, channel: u32) -> Result<()> {
        if protocol == ListProtocol::Batch && engines == CopyEngines::DRIVER {
            let copies = self.elements().map(|found| {
                let (HostElement { dst, dst_offset, bytes, .. }, from) = found?;
                if dst.path() != Path::Mapped {
                    return Err(Error::new(Status::InvalidArgument, "the list changed during the call"));
                }
                Ok((dst.mapped.for_threads(false) + dst_offset, from, bytes))
            });
            // SAFETY: both ends of each copy are checked, in regions and mappings that are borrowed for the call.
            return unsafe { self.context.gpu().ok_or(Status::Internal)?.copy_all(copies) };
        }
        // Ring every half queue, so that the consumer works on one half while the other is written.
        let batch = if protocol == ListProtocol::PerElement { 1 } else { self.context.config().queue_depth / 2 };
        (1_u64..).zip(self.elements()).try_for_each(|(nth, found)| {
            let (HostElement { dst, dst_offset, src, src_offset, bytes }, _) = found?;
            let flags = if nth.is_multiple_of(batch.into()) { Flags::empty() } else { Flags::DEFER };
            let put = if protocol == ListProtocol::Emulation { Import::put_queued } else { Import::put };
            put(dst, dst_offset, src, src_offset, bytes, channel, flags)
        })
    }
}

//! The host's list and strided transfers.

use peal_device::{Signal, SignalOp, Strides};

use super::checks::overlap;
use super::elements::{Elements, Pair, Ranges};
use super::request::Request;
use super::start::ListCall;
use super::{Connection, Import, Region};
use crate::runtime::requests::Callback;
use crate::runtime::session::Session;
use crate::sys::profiler;
use crate::{Error, ListProtocol, Result, Status};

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

/// One get of a host's list. It will never gain a field.
#[derive(Clone, Copy, Debug)]
pub struct HostGetElement<'a> {
    /// The local region.
    pub dst: &'a Region,
    /// Where the bytes go in it.
    pub dst_offset: u64,
    /// The peer's region.
    pub src: &'a Import,
    /// Where the bytes are in it.
    pub src_offset: u64,
    /// How many there are. An element of none is checked, and skipped.
    pub bytes: u64,
}

impl<'a> HostGetElement<'a> {
    /// The put between the same two ranges.
    pub(super) fn as_put(self) -> HostElement<'a> {
        let Self { dst, dst_offset, src, src_offset, bytes } = self;
        HostElement { dst: src, dst_offset: src_offset, src: dst, src_offset: dst_offset, bytes }
    }
}

/// How a list is posted. The default is channel 0, the best protocol, and no signal, notification or callback.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ListOptions<'a> {
    pub(super) channel: u32,
    pub(super) signal: Option<(&'a Import, Signal)>,
    pub(super) notification: Option<&'a [u8]>,
    pub(super) protocol: Option<ListProtocol>,
    pub(super) callback: Option<Callback>,
    pub(super) needs_request: bool,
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

    /// Sends the peer a [notification](Connection::notify) once the data and the signal are there. The bytes are copied.
    /// The list is complete when they are in the peer's mailbox, for which it waits to have room.
    pub fn notification(self, bytes: &'a [u8]) -> Self {
        Self { notification: Some(bytes), ..self }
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

/// A list or a strided put that has been started.
#[derive(Debug)]
#[non_exhaustive]
pub struct Posted {
    /// The protocol that carries it.
    pub protocol: ListProtocol,
    /// `None` if it is complete: a put's sources may be reused, and a get's bytes are there. Only a flush, a signal or a
    /// notification shows that a put has arrived.
    pub request: Option<Request>,
}

impl Connection {
    /// Makes many puts to this peer, in no order. Every element is checked before any is sent, so an invalid list sends
    /// nothing. It does not wait for the peer: what does not fit in the queue is posted later, ahead of the channel's
    /// later signals.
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
        self.transfer_each(elements.len(), false, |nth| Ok(elements[nth]), options)
    }

    /// Makes many gets from this peer, as [`Connection::put_list`] makes puts. The bytes are there when it is complete.
    pub fn get_list(&self, elements: &[HostGetElement], options: ListOptions) -> Result<Posted> {
        self.transfer_each(elements.len(), true, |nth| Ok(elements[nth].as_put()), options)
    }

    /// Either of those, for a list that is kept in another form. For a get too, each element's `dst` is the import.
    pub(super) fn transfer_each<'a>(
        &self,
        count: usize,
        is_get: bool,
        element: impl Fn(usize) -> Result<HostElement<'a>>,
        options: ListOptions,
    ) -> Result<Posted> {
        let name = if is_get { "get_list" } else { "put_list" };
        let (_range, session) = (profiler::range(name), &*self.session);
        let call = ListCall::new(&self.context, &self.session, is_get, options);
        call.and_then(|call| call.start(&ListedElements { session, count, is_get, element }))
            .map_err(|error| error.during(name))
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
        let _range = profiler::range("put_strided");
        let put = || {
            let extents = strides.extents().map_err(|status| {
                let fault = if status == Status::OutOfRange { "span over 2^64 bytes" } else { "overlap at the peer" };
                Error::new(status, format_args!("the elements of {strides:?} {fault}"))
            })?;
            let call = ListCall::new(&self.context, &self.session.primary(), false, options)?;
            self.check_copy(dst_offset, src, src_offset, 0, false)?;
            self.check_range(dst_offset, extents.0, true).map_err(|error| error.during("the destination"))?;
            let here = src.locate(src_offset, extents.1 as usize).map_err(|error| error.during("the source"))?;
            if self.distance(dst_offset, here).is_some_and(|distance| strides.overlap(distance)) {
                return Err(overlap());
            }
            let (pair, strides) = (Pair::new(self.end_of_list(), src.end_of_list()?), strides.merged());
            let first = Ranges { remote: dst_offset, local: src_offset, bytes: extents.0.min(strides.bytes) };
            self.check_copy(dst_offset, src, src_offset, first.bytes, false)?;
            call.start_strided(&pair, first, [strides.dst_stride, strides.src_stride], strides.count)
        };
        put().map_err(|error| error.during("put_strided"))
    }
}

impl Session {
    pub(super) fn check_owns(&self, import: &Import) -> Result<()> {
        if std::ptr::eq(self, &*import.session) || self.has_same_peer(&import.session) {
            return Ok(());
        }
        Err(Error::new(Status::InvalidArgument, "the import belongs to another peer"))
    }
}

struct ListedElements<'a, F> {
    session: &'a Session,
    count: usize,
    is_get: bool,
    element: F,
}

impl<'e, F: Fn(usize) -> Result<HostElement<'e>>> ListedElements<'_, F> {
    /// Checks all of an element, and words what is wrong with it.
    fn check(&self, HostElement { dst, dst_offset, src, src_offset, bytes }: HostElement) -> Result<Pair> {
        self.session.check_owns(dst)?;
        dst.check_copy(dst_offset, src, src_offset, bytes, self.is_get)?;
        Ok(Pair::new(dst.end_of_list(), src.end_of_list()?))
    }
}

impl<'e, F: Fn(usize) -> Result<HostElement<'e>>> Elements for ListedElements<'_, F> {
    fn count(&self) -> usize {
        self.count
    }

    #[inline]
    fn check_each(&self, mut visit: impl FnMut(&Pair, Ranges) -> bool) -> Result<bool> {
        let ranges_of = |it: &HostElement| Ranges { remote: it.dst_offset, local: it.src_offset, bytes: it.bytes };
        let mut nth = 0;
        while nth < self.count {
            let checked = (self.element)(nth).and_then(|first| Ok((first, self.check(first)?)));
            let (first, mut pair) = checked.map_err(|error| error.during(format_args!("element {nth}")))?;
            let (mut ranges, mut region) = (ranges_of(&first), first.src);
            // Fast path: the run of elements that share an import. Whatever ends it gets the whole check.
            loop {
                if ranges.bytes != 0 && !visit(&pair, ranges) {
                    return Ok(false);
                }
                nth += 1;
                if nth == self.count {
                    break;
                }
                let Ok(next) = (self.element)(nth) else { break };
                if !std::ptr::eq(region, next.src) {
                    match first.dst.check_ready(next.src).and_then(|()| next.src.end_of_list()) {
                        Ok(local) if !(self.is_get && local.is_read_only) => pair = Pair::new(pair.remote, local),
                        _ => break,
                    }
                }
                (ranges, region) = (ranges_of(&next), next.src);
                if !(std::ptr::eq(first.dst, next.dst) & pair.holds(ranges) & !pair.lacks_mr()) {
                    break;
                }
            }
        }
        Ok(true)
    }
}

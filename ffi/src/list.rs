//! Lists and strided puts as host threads call them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use peal::internals::{c_callback, get_each, put_each};
use peal::{
    Error, HostElement, HostGetElement, ListOptions, ListProtocol, Posted, Request, Result, SignalOp, Status, Strides,
};

use crate::boundary::{bytes, guard, null, unknown};
use crate::connection::peal_connection_t;
use crate::host::SignalOpCode;
use crate::import::peal_import_t;
use crate::region::peal_region_t;
use crate::request::peal_request_t;

/// A `ListProtocol` that has yet to be checked, or 0. The header shows it as `peal_list_protocol_t`.
pub type ListProtocolCode = u32;

/// Flag of `peal_list_options_t`: a call that succeeds gives a request and runs its callback, even for an empty list.
pub const PEAL_NO_IMMEDIATE_COMPLETION: u32 = 2;

/// Takes the outcome of a list, in a call of `peal_progress`. It may post, and may release requests.
pub type peal_list_callback_t = Option<unsafe extern "C" fn(status: Status, argument: *mut c_void)>;

/// One put of a host's list. It will never gain a field.
#[repr(C)]
pub struct peal_host_element_t {
    /// The peer's region.
    pub dst: *const peal_import_t,
    /// Where the bytes go in it.
    pub dst_offset: u64,
    /// The local region.
    pub src: *const peal_region_t,
    /// Where the bytes are in it.
    pub src_offset: u64,
    /// How many there are. An element of none is checked, and skipped.
    pub bytes: u64,
}

/// One get of a host's list. It will never gain a field.
#[repr(C)]
pub struct peal_host_get_element_t {
    /// The local region.
    pub dst: *const peal_region_t,
    /// Where the bytes go in it.
    pub dst_offset: u64,
    /// The peer's region.
    pub src: *const peal_import_t,
    /// Where the bytes are in it.
    pub src_offset: u64,
    /// How many there are. An element of none is checked, and skipped.
    pub bytes: u64,
}

/// How a list is posted. All zeros is channel 0, the best protocol, and no signal, callback or notification, so
/// start from `{0}` or name the fields that differ.
#[repr(C)]
pub struct peal_list_options_t {
    /// The channel.
    pub channel: u32,
    /// 0, or `PEAL_NO_IMMEDIATE_COMPLETION`.
    pub flags: u32,
    /// The protocol that must be used, or 0 for the best.
    pub protocol: ListProtocolCode,
    /// How the signal changes.
    pub signal_op: SignalOpCode,
    /// Null, or an import of the same peer with a signal, which is updated once, after the last byte.
    pub signal: *const peal_import_t,
    /// Where the signal is in it.
    pub signal_offset: u64,
    /// What is stored or added.
    pub signal_value: u64,
    /// Null, or what `peal_progress` calls once, with the outcome, if the call left the list pending.
    pub callback: peal_list_callback_t,
    /// The callback's argument.
    pub argument: *mut c_void,
    /// Null, or bytes that are copied, and sent as a notification once the data and the signal are there. The list is
    /// complete when they are in the peer's mailbox, for which it waits to have room.
    pub notification: *const c_void,
    /// How many those are: at most `PEAL_MAX_NOTIFICATION`.
    pub notification_size: usize,
    /// Zeros. Later releases put fields here, for which zero means what this release does.
    pub reserved: [u64; 2],
}

/// What became of a list or a strided put that was posted.
#[repr(C)]
pub struct peal_posted_t {
    /// The protocol that carries it.
    pub protocol: ListProtocolCode,
    /// Whether it has yet to complete. If so its callback will run, and `request` needs `peal_request_release`.
    pub pending: bool,
    /// Its request, or none.
    pub request: peal_request_t,
    /// Later releases put fields here.
    pub reserved: [u64; 4],
}

/// # Safety
/// The signal is null or a live import, the notification is null or has its size, and any thread may call the callback
/// with its argument until the request has completed.
pub(crate) unsafe fn options_of(given: Option<&peal_list_options_t>) -> Result<ListOptions<'_>> {
    let Some(given) = given else { return Ok(ListOptions::default()) };
    if given.reserved != [0; 2] {
        let why = "`reserved` in the options is not zeros: they were not cleared, or are a later release's";
        return Err(Error::new(Status::InvalidArgument, why));
    }
    let mut options = ListOptions::default().channel(given.channel);
    match given.flags {
        0 => {}
        PEAL_NO_IMMEDIATE_COMPLETION => options = options.no_immediate_completion(),
        flags => return Err(unknown("flags", flags)),
    }
    if given.protocol != 0 {
        let protocol = ListProtocol::ALL.iter().find(|&&protocol| protocol as u32 == given.protocol);
        options = options.protocol(*protocol.ok_or_else(|| unknown("protocol", given.protocol))?);
    }
    // SAFETY: the signal is null, or a live import.
    if let Some(signal) = unsafe { given.signal.as_ref() } {
        let op = SignalOp::from_code(given.signal_op).map_err(|_| unknown("signal_op", given.signal_op))?;
        options = options.signal(&signal.remote, given.signal_offset, op, given.signal_value);
    }
    if !given.notification.is_null() || given.notification_size != 0 {
        // SAFETY: the notification is null, or has that many readable bytes.
        options = options.notification(unsafe { bytes("notification", given.notification, given.notification_size) }?);
    }
    if let Some(function) = given.callback {
        // SAFETY: any thread may call the callback with its argument, until the request has completed.
        options = options.callback(unsafe { c_callback(function, given.argument) });
    }
    Ok(options)
}

/// Runs the body of a function that posts. On failure `out` holds no request.
pub(crate) fn post(out: Option<&mut MaybeUninit<peal_posted_t>>, body: impl FnOnce() -> Result<Posted>) -> Status {
    let posted = |protocol, request: Option<Request>| peal_posted_t {
        protocol,
        pending: request.is_some(),
        request: peal_request_t::new(request),
        reserved: [0; 4],
    };
    guard(|| {
        let out = out.map(|out| out.write(posted(0, None)));
        let Posted { protocol, request, .. } = body()?;
        if let Some(out) = out {
            *out = posted(protocol as u32, request);
        }
        Ok(())
    })
}

/// Makes `count` puts to one peer from a host thread, in no order. Every element is checked before any is sent, so an
/// invalid list sends nothing. It does not wait for the peer: what does not fit in the queue is posted later, ahead of the
/// channel's later signals. The list and the options are not kept. `options` and `posted` may be null; with no `posted`,
/// the sources may be reused after `peal_host_flush`, or the callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_host_put_list(
    connection: Option<&peal_connection_t>,
    elements: *const peal_host_element_t,
    count: usize,
    options: Option<&peal_list_options_t>,
    posted: Option<&mut MaybeUninit<peal_posted_t>>,
) -> Status {
    let element = |nth| {
        if elements.is_null() {
            return Err(null("elements"));
        }
        // SAFETY: `elements` has `count` entries, `nth` is below that, and each entry's pointers are null or live.
        let (given, dst, src) = unsafe {
            let given = &*elements.add(nth);
            (given, given.dst.as_ref(), given.src.as_ref())
        };
        let peal_host_element_t { dst_offset, src_offset, bytes, .. } = *given;
        Ok(HostElement { dst: &required!(dst).remote, dst_offset, src: &required!(src).region, src_offset, bytes })
    };
    // SAFETY: the options' pointers are null or valid, and any thread may call their callback.
    post(posted, || put_each(&required!(connection).0, count, element, unsafe { options_of(options) }?))
}

/// Makes `count` gets from one peer, as `peal_host_put_list` makes puts. The bytes are there when the list is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_host_get_list(
    connection: Option<&peal_connection_t>,
    elements: *const peal_host_get_element_t,
    count: usize,
    options: Option<&peal_list_options_t>,
    posted: Option<&mut MaybeUninit<peal_posted_t>>,
) -> Status {
    let element = |nth| {
        if elements.is_null() {
            return Err(null("elements"));
        }
        // SAFETY: `elements` has `count` entries, `nth` is below that, and each entry's pointers are null or live.
        let (given, dst, src) = unsafe {
            let given = &*elements.add(nth);
            (given, given.dst.as_ref(), given.src.as_ref())
        };
        let peal_host_get_element_t { dst_offset, src_offset, bytes, .. } = *given;
        Ok(HostGetElement { dst: &required!(dst).region, dst_offset, src: &required!(src).remote, src_offset, bytes })
    };
    // SAFETY: the options' pointers are null or valid, and any thread may call their callback.
    post(posted, || get_each(&required!(connection).0, count, element, unsafe { options_of(options) }?))
}

/// `peal_put_strided` from a host thread, with the options and results of `peal_host_put_list`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_host_put_strided(
    dst: Option<&peal_import_t>,
    dst_offset: u64,
    dst_stride: u64,
    src: Option<&peal_region_t>,
    src_offset: u64,
    src_stride: u64,
    bytes: u64,
    count: u32,
    options: Option<&peal_list_options_t>,
    posted: Option<&mut MaybeUninit<peal_posted_t>>,
) -> Status {
    post(posted, || {
        // SAFETY: the options' pointers are null or valid, and any thread may call their callback.
        let (strides, options) = (Strides { dst_stride, src_stride, bytes, count }, unsafe { options_of(options) }?);
        required!(dst).remote.put_strided(dst_offset, &required!(src).region, src_offset, strides, options)
    })
}

//! The requests of the host's lists.

use std::mem::MaybeUninit;
use std::time::Duration;

use peal::{Error, Request, RequestStats, Status};

use crate::boundary::{array, give, guard};
use crate::context::peal_context_t;

/// Holds a request, in the caller's memory, so that posting allocates nothing. Opaque; all zeros is no request. It may
/// be moved, but not copied. Any threads may test it or wait for it at once; no other may use it while one releases it.
#[repr(C)]
pub struct peal_request_t {
    held: u64,
    words: [u64; 7],
}

const _: () = assert!(size_of::<Request>() <= size_of::<[u64; 7]>() && align_of::<Request>() <= align_of::<u64>());

impl peal_request_t {
    pub(crate) fn new(request: Option<Request>) -> Self {
        let mut holder = Self { held: request.is_some().into(), words: [0; 7] };
        if let Some(request) = request {
            // SAFETY: the words have the size and alignment of a request.
            unsafe { holder.words.as_mut_ptr().cast::<Request>().write(request) };
        }
        holder
    }

    fn get(&self) -> Option<&Request> {
        // SAFETY: `new` put a request in the words, and the header's contract leaves them alone.
        (self.held != 0).then(|| unsafe { &*self.words.as_ptr().cast() })
    }
}

/// Completes the context's requests that are done or whose channel has failed, and runs their callbacks on
/// this thread. `completed` may be null. It never waits, and data moves without it. Several threads may call at once.
#[unsafe(no_mangle)]
pub extern "C" fn peal_progress(
    context: Option<&peal_context_t>,
    completed: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        give(completed, required!(context).0.progress());
        Ok(())
    })
}

/// Gives a request's outcome, or `PEAL_BUSY` until it has completed. It makes no progress. No request is `PEAL_OK`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_request_test(request: Option<&peal_request_t>) -> Status {
    let mut is_pending = false;
    // Polling must not allocate, so a pending request leaves no message.
    let status = guard(|| {
        let outcome = required!(request).get().map_or(Some(Ok(())), Request::outcome);
        is_pending = outcome.is_none();
        outcome.unwrap_or(Ok(()))
    });
    if is_pending { Status::Busy } else { status }
}

/// Calls `peal_progress` until the request has completed, and gives its outcome. Timing out harms nothing. No callback
/// may release the request meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn peal_request_wait(request: Option<&peal_request_t>, timeout_ns: u64) -> Status {
    guard(|| required!(request).get().map_or(Ok(()), |request| request.wait(Duration::from_nanos(timeout_ns))))
}

/// Calls `peal_progress` until one of an array's requests has completed, and gives the outcome of the first that has.
/// `index` takes its position, or `count` if there is none. Empty holders are skipped. Timing out harms nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_request_wait_any(
    requests: *const peal_request_t,
    count: usize,
    timeout_ns: u64,
    index: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let index = required!(index).write(count);
        // SAFETY: `requests` is null, or has `count` holders.
        let holders = unsafe { array("requests", requests, count) }?;
        let held = holders.iter().enumerate().filter_map(|(position, holder)| Some((position, holder.get()?)));
        let nth = Request::wait_any(held.clone().map(|(_, request)| request), Duration::from_nanos(timeout_ns))?;
        let (position, request) = held.clone().nth(nth).ok_or(Status::Internal)?;
        *index = position;
        request.outcome().unwrap_or(Ok(()))
    })
}

/// What a transfer has moved, and how long it took.
#[repr(C)]
pub struct peal_request_stats_t {
    /// The bytes of all its elements.
    pub bytes: u64,
    /// How many of its elements are not empty.
    pub elements: u64,
    /// From the start of its call until all of it was in the queue, or copied. It is 0 until then.
    pub posted_ns: u64,
    /// From the start of its call until progress found it complete. It is 0 until then.
    pub completed_ns: u64,
    /// Later releases put fields here.
    pub reserved: [u64; 4],
}

/// Gives a request's size, and its times so far. To be sure of a request, post with `PEAL_NO_IMMEDIATE_COMPLETION`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_request_stats(
    request: Option<&peal_request_t>,
    stats: Option<&mut MaybeUninit<peal_request_stats_t>>,
) -> Status {
    guard(|| {
        let none = || Error::new(Status::InvalidArgument, "the holder has no request");
        let RequestStats { bytes, elements, posted, completed, .. } =
            required!(request).get().ok_or_else(none)?.stats()?;
        let [posted_ns, completed_ns] = [posted, completed].map(|time| time.map_or(0, |time| time.as_nanos() as u64));
        required!(stats).write(peal_request_stats_t { bytes, elements, posted_ns, completed_ns, reserved: [0; 4] });
        Ok(())
    })
}

/// Gives a request back to its context, and leaves none in its place. One that is pending is not cancelled: its
/// callback still runs, at the latest when the context ends.
#[unsafe(no_mangle)]
pub extern "C" fn peal_request_release(request: Option<&mut peal_request_t>) -> Status {
    guard(|| {
        let holder = std::mem::replace(required!(request), peal_request_t::new(None));
        // SAFETY: the holder has been replaced by an empty one, so this is the only copy of the request.
        drop(holder.get().map(|request| unsafe { std::ptr::read(request) }));
        Ok(())
    })
}

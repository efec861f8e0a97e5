//! One of the host's lists, from its call until only its queue is left to wait for.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use peal_device::internals::feed::can_signal_at_once;
use peal_device::{DEFER, LocalHandle, RemoteHandle, Signal, SignalOp, Thread, signal_add, signal_set};

use super::copier::{Advance, CopyJob};
use super::feed::{Feed, unposted};
use super::list_memory::Lease;
use super::requests::{Callback, QueueEnd, QueueEnds};
use super::session::Session;
use crate::{Error, Result, Status};

/// How a list's bytes move.
pub(crate) enum Mover {
    /// Element by element, in the channel's order.
    Feed(Feed),
    /// By one kernel, which need not wait for earlier lists.
    Copy(CopyJob),
}

/// What a transfer has left to do, in order.
pub(crate) struct Transfer {
    /// The connection's first session, even if all elements take its fallback.
    pub session: Arc<Session>,
    pub channel: u32,
    pub mover: Option<Mover>,
    pub signal: Option<Signal>,
    /// Whether its data counts as arrived only after a NIC's flush WQEs.
    pub needs_flush_wqes: bool,
    /// Whether it is complete only once the channel's WQEs so far are.
    pub awaits_queue: bool,
    pub notification: Option<Lease>,
    pub callback: Option<Callback>,
}

/// Something whose end must wait for the transfers that use it.
#[derive(Clone, Copy)]
pub(crate) enum Used<'a> {
    Region(LocalHandle),
    Import(&'a Session, RemoteHandle),
    Sessions(&'a [Arc<Session>]),
    /// A prepared list's pages, which only kernels' copies read.
    Pages,
}

impl Transfer {
    /// Posts as much as needs no wait. `is_due` says that the channel's earlier lists have been posted. It finishes with
    /// the doorbell rung.
    pub fn post(&mut self, is_due: bool) -> Result<Advance> {
        let (session, channel) = (&*self.session, self.channel);
        let moved = match &mut self.mover {
            Some(Mover::Copy(job)) => session.runtime.copier()?.advance(job),
            Some(Mover::Feed(feed)) if is_due => feed.advance(session, channel),
            Some(Mover::Feed(_)) => Ok(Advance::Waiting),
            None => Ok(Advance::Finished),
        }?;
        if moved != Advance::Finished {
            return Ok(moved);
        }
        let unfinished = if self.mover.take().is_some() { Advance::Worked } else { Advance::Waiting };
        if !is_due || !self.try_signal().map_err(unposted)? || !self.try_flush_wqes()? {
            return self.session.ring_after(unfinished, channel);
        }
        Ok(Advance::Finished)
    }

    fn try_signal(&mut self) -> Result<bool, Status> {
        let Some(Signal { remote, offset, op, value }) = self.signal else { return Ok(true) };
        // SAFETY: the handle is the host's own, of an import that outlasts the transfer.
        unsafe {
            if !can_signal_at_once(remote, self.channel)? {
                return Ok(false);
            }
            let update = if op == SignalOp::Set { signal_set } else { signal_add };
            update(Thread, remote, offset, value, self.channel, DEFER)?;
        }
        self.signal = None;
        Ok(true)
    }

    fn try_flush_wqes(&self) -> Result<bool> {
        let queue = self.session.host_queue(self.channel);
        if !(self.needs_flush_wqes && queue.has_flush_wqes()) {
            return Ok(true);
        }
        match queue.post_flush(Thread, 0) {
            Status::TimedOut | Status::Aborted => Ok(false),
            status => Ok(status.into_result().map(|()| true)?),
        }
    }

    /// Rings the doorbell for a transfer that has been posted, and gives the WQEs that it must wait for.
    pub fn ring(&self) -> Result<QueueEnds> {
        // The ends are read before ringing, so that the doorbell covers them, other threads' deferred WQEs included.
        let (channel, twin) = (self.channel, self.session.twin());
        let ends = [Some(&self.session), twin.as_ref()].map(|session| {
            let session = session.filter(|_| self.awaits_queue)?;
            Some(QueueEnd { end: session.host_queue(channel).unfinished()?, session: Arc::downgrade(session), channel })
        });
        self.session.ring_for_lists(channel).map(|()| QueueEnds(ends))
    }

    /// Whether it has yet to touch that.
    fn uses(&self, used: Used) -> bool {
        match (used, &self.mover) {
            (Used::Sessions(sessions), _) => sessions.iter().any(|session| session.has_same_peer(&self.session)),
            (Used::Import(session, _), _) if !session.has_same_peer(&self.session) => false,
            (Used::Import(_, import), _) if self.signal.is_some_and(|signal| signal.remote == import) => true,
            // A kernel's list has only addresses, and is soon done whatever its peer does.
            (_, Some(Mover::Copy(_))) => true,
            (Used::Region(region), Some(Mover::Feed(feed))) => feed.has_left(|element| element.src == region),
            (Used::Import(_, import), Some(Mover::Feed(feed))) => feed.has_left(|element| element.dst == import),
            _ => false,
        }
    }
}

/// How far a queued transfer has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Posting,
    /// Its notification waits for its data, for earlier notifications, and for room in the peer's mailbox.
    Notifying,
    /// The peer's receipts must reach this count.
    AwaitingReceipt(u64),
}

/// A transfer that outlasts its call.
pub(super) struct QueuedTransfer {
    transfer: Transfer,
    request: u32,
    stage: Stage,
    ticket: u32,
    notification_ticket: Option<u32>,
    ends: QueueEnds,
    status: Status,
}

impl QueuedTransfer {
    /// Takes its turns on its channel, and a hold on its request.
    pub fn new(transfer: Transfer, request: u32) -> Self {
        let (runtime, lists) = (&transfer.session.runtime, transfer.session.lists(transfer.channel));
        runtime.requests.hold(request);
        runtime.unposted_lists.fetch_add(1, Ordering::Relaxed);
        let notification_ticket = transfer.notification.as_ref().map(|_| lists.notifications.take());
        let (ticket, ends) = (lists.posts.take(), QueueEnds::default());
        Self { transfer, request, stage: Stage::Posting, ticket, notification_ticket, ends, status: Status::Ok }
    }

    pub fn channel(&self) -> (&Arc<Session>, u32) {
        (&self.transfer.session, self.transfer.channel)
    }

    pub fn uses(&self, used: Used) -> bool {
        self.transfer.uses(used)
    }

    /// Whether it waits for a kernel, which depends on no peer.
    pub fn is_copying(&self) -> bool {
        matches!(self.transfer.mover, Some(Mover::Copy(_)))
    }

    /// Does what needs no wait. `waited_ns` have passed since the last call.
    pub fn advance(&mut self, waited_ns: u64) -> Advance {
        let advance = match self.stage {
            Stage::Posting => self.post(waited_ns),
            Stage::Notifying => self.notify(),
            Stage::AwaitingReceipt(count) => self.await_receipt(count),
        };
        if advance != Advance::Waiting || self.is_copying() {
            self.transfer.session.lists(self.transfer.channel).steps.fetch_add(1, Ordering::Relaxed);
        }
        advance
    }

    fn post(&mut self, waited_ns: u64) -> Advance {
        let (session, channel) = (self.transfer.session.clone(), self.transfer.channel);
        let (lists, runtime) = (session.lists(channel), &session.runtime);
        let is_due = lists.posts.is_due(self.ticket);
        if self.status == Status::Ok {
            let posted = self.transfer.post(is_due).and_then(|advance| {
                if advance == Advance::Finished {
                    self.ends = self.transfer.ring()?;
                }
                Ok(advance)
            });
            match posted {
                Ok(Advance::Finished) => {}
                Ok(advance) => {
                    if advance == Advance::Waiting && is_due && !self.is_copying() {
                        lists.stalled_ns.fetch_add(waited_ns, Ordering::Relaxed);
                    }
                    return advance;
                }
                Err(error) => self.give_up(&error),
            }
        }
        if !is_due {
            return Advance::Waiting;
        }
        // The request is handed over first, so that progress after a flush finds it.
        let advance = if self.notification_ticket.is_some() {
            runtime.requests.note_posted(self.request);
            self.stage = Stage::Notifying;
            Advance::Worked
        } else {
            self.finish()
        };
        lists.posts.serve();
        // Pairs with the acquire in `has_unposted_lists`.
        runtime.unposted_lists.fetch_sub(1, Ordering::Release);
        advance
    }

    fn notify(&mut self) -> Advance {
        let (session, channel) = (self.transfer.session.clone(), self.transfer.channel);
        let tickets = &session.lists(channel).notifications;
        let is_due = self.notification_ticket.is_some_and(|ticket| tickets.is_due(ticket));
        let Some(arrived) = self.ends.outcome().filter(|_| is_due) else { return Advance::Waiting };
        self.ends = QueueEnds::default();
        if let Err(status) = self.status.into_result().and(arrived.into_result()).and(self.check()) {
            self.give_up(&status.into());
            tickets.serve();
            return self.finish();
        }
        let bytes = self.transfer.notification.as_ref().map_or(&[][..], Lease::bytes);
        let Some(count) = session.outbound.notify(bytes) else { return Advance::Waiting };
        (self.stage, self.transfer.notification) = (Stage::AwaitingReceipt(count), None);
        tickets.serve();
        Advance::Worked
    }

    fn await_receipt(&mut self, count: u64) -> Advance {
        // The loss is read first: a peer may exit as soon as it has the notification, and its receipt precedes its end.
        let (session, checked) = (&self.transfer.session, self.check());
        let is_given_up = session.lists(self.transfer.channel).has_lost.load(Ordering::Relaxed);
        let may_come = checked == Err(Status::PeerLost) && !session.outbound.has_ended() && !is_given_up;
        match checked {
            _ if session.outbound.notifications().0 >= count => {}
            Err(status) if !may_come => self.give_up(&status.into()),
            _ => return Advance::Waiting,
        }
        self.finish()
    }

    fn check(&self) -> Result<(), Status> {
        let session = &self.transfer.session;
        session.host_queue(self.transfer.channel).check()?;
        if session.outbound.has_ended() { Err(Status::PeerLost) } else { Ok(()) }
    }

    fn give_up(&mut self, error: &Error) {
        let Transfer { session, channel, mover, signal, .. } = &mut self.transfer;
        session.fail_lists(*channel, error);
        (*mover, *signal) = (None, None);
        if self.status == Status::Ok {
            self.status = error.status();
        }
    }

    fn finish(&mut self) -> Advance {
        let (ends, Transfer { session, callback, .. }) = (std::mem::take(&mut self.ends), &mut self.transfer);
        session.runtime.requests.hand_over(self.request, ends, self.status, callback.take());
        Advance::Finished
    }
}

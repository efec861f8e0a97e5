//! All of a context's sessions, and one pass over those that are busy.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use peal_device::internals::sys::now_ns;

use super::delayed_ack::DelayedAck;
use super::region_table::RegionTable;
use super::scanner::DoorbellScanner;
use super::shard_state::ShardState;
use super::task::ProxyTask;
use super::wakeup::{SessionToken, SessionWaker, Wakeup};
use crate::queues::{ConsumerEnd, Id};
use crate::transport::am::initiator::{ErrorSink, Initiator};
use crate::transport::am::link::Link;
use crate::transport::am::responder::Responder;
use crate::transport::loopback::link::LoopbackLink;
use crate::transport::tcp::link::TcpLink;
use crate::transport::verbs::sender::ChainSender;
use crate::transport::verbs::task::{ChainTag, VerbsTask};
use crate::{Config, Error, Result};

const EVENTS: usize = 256;
/// After this many visits in a row for nothing, a quiet session is left alone until it is called again.
const IDLE_VISITS: u8 = 4;

/// What a new session runs over.
pub(crate) enum Carrier {
    Loopback(Box<LoopbackLink>),
    Tcp(TcpStream),
}

/// Where a new outbound session sends its requests.
pub(crate) enum Outlet {
    /// To the peer's proxy.
    Frames(Carrier),
    Nic(Box<ChainSender<ChainTag>>),
}

/// A closed outbound session, whose rings an old poster may still write.
pub(crate) struct ClosedSession(Box<dyn ProxyTask>);

pub(crate) struct Shard {
    /// By slot, with the numbers of their sessions.
    initiators: Vec<Option<(u64, Box<dyn ProxyTask>)>>,
    /// By slot.
    responders: Vec<Option<Box<Responder>>>,
    /// Closed ones that are not yet spent.
    leaving: Vec<Responder>,
    /// How many there are of the first two.
    sessions: usize,
    /// By seat.
    idle_visits: Vec<u8>,
    wakeup: Arc<Wakeup>,
    scanner: DoorbellScanner,
    target: ShardState,
    poller: Poll,
    events: Events,
    /// Whether any link has ever had a socket. Until then a pass makes no system call.
    has_sockets: bool,
    delayed_ack: DelayedAck,
}

/// Counts a visit, and says whether it is time to see if the session can be dismissed.
fn idle_limit_reached(idle_visits: &mut u8, worked: bool) -> bool {
    *idle_visits = if worked { 0 } else { *idle_visits % IDLE_VISITS + 1 };
    *idle_visits == IDLE_VISITS
}

impl Shard {
    pub(crate) fn new(target: ShardState, poller: Poll, wakeup: Arc<Wakeup>, config: &Config) -> Self {
        Self {
            initiators: Vec::new(),
            responders: Vec::new(),
            leaving: Vec::new(),
            sessions: 0,
            idle_visits: Vec::new(),
            wakeup,
            scanner: DoorbellScanner::new(config.channels as usize),
            target,
            poller,
            events: Events::with_capacity(EVENTS),
            has_sockets: false,
            delayed_ack: DelayedAck::default(),
        }
    }

    pub fn regions(&mut self) -> &mut RegionTable {
        &mut self.target.regions
    }

    /// Refuses new requests for a region, and says whether the earlier ones are done with it.
    pub fn try_remove_region(&mut self, id: Id) -> bool {
        self.target.regions.try_remove(id, self.target.applied())
    }

    /// Makes room for a session, so that no pass allocates.
    fn make_room(&mut self, token: SessionToken) {
        let slots = self.initiators.len().max(token.slot() + 1);
        self.initiators.resize_with(slots, || None);
        self.responders.resize_with(slots, || None);
        self.idle_visits.resize(2 * slots, 0);
        self.leaving.reserve(slots);
    }

    fn link(&mut self, carrier: Carrier, token: SessionToken) -> Result<Box<dyn Link>> {
        let socket = match carrier {
            Carrier::Loopback(link) => {
                link.wake_on_arrival(SessionWaker(self.wakeup.clone(), token));
                return Ok(link);
            }
            Carrier::Tcp(socket) => socket,
        };
        let link = TcpLink::new(socket)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poller.registry().register(&mut SourceFd(&link.socket().as_raw_fd()), Token(token.0), interest)?;
        self.has_sockets = true;
        Ok(Box::new(link))
    }

    /// Starts to serve the queues of a peer's slot, whose first index is `start`.
    pub fn add_outbound(
        &mut self,
        session: u64,
        slot: u32,
        outlet: Outlet,
        ends: Vec<ConsumerEnd>,
        start: u32,
        report: ErrorSink,
    ) -> Result<()> {
        let token = SessionToken::outbound(slot);
        self.make_room(token);
        let mut outgoing: Box<dyn ProxyTask> = match outlet {
            Outlet::Frames(carrier) => Box::new(Initiator::new(self.link(carrier, token)?, ends, start, report)),
            Outlet::Nic(sender) => Box::new(VerbsTask::new(sender, ends, start, report)),
        };
        self.scanner.watch(token, outgoing.channels());
        self.initiators[token.slot()] = Some((session, outgoing));
        self.sessions += 1;
        self.wakeup.activate(token);
        Ok(())
    }

    /// Tells a session that its peer has ended, and says whether the proxy serves it. If so, it reports the loss itself.
    pub fn end_outbound(&mut self, session: u64, cause: &Error) -> bool {
        let found = self.initiators.iter_mut().flatten().find(|(number, _)| *number == session);
        found.map(|(_, initiator)| initiator.end(cause.clone(), &mut self.target)).is_some()
    }

    /// Fails a peer's channels, and from then on drops what is posted there.
    pub fn close_outbound(&mut self, session: u64) {
        if let Some((_, initiator)) = self.initiators.iter_mut().flatten().find(|(number, _)| *number == session) {
            initiator.close(&mut self.target);
        }
    }

    /// Stops serving the peer in a slot.
    pub fn remove_outbound(&mut self, slot: u32) -> Option<ClosedSession> {
        let (_, mut initiator) = self.initiators.get_mut(slot as usize)?.take()?;
        self.scanner.forget(SessionToken::outbound(slot));
        self.sessions -= 1;
        initiator.close(&mut self.target);
        initiator.poll(&mut self.target);
        Some(ClosedSession(initiator))
    }

    /// Makes a closed session's queues fit for another peer.
    ///
    /// # Safety
    /// No poster is left.
    pub unsafe fn sweep(&mut self, mut closed: ClosedSession) {
        // SAFETY: the caller's promise; it was closed when it was removed.
        closed.0.channels().iter_mut().for_each(|channel| unsafe { channel.sweep() });
    }

    /// Starts to answer a peer that has so many channels.
    pub fn add_inbound(&mut self, slot: u32, carrier: Carrier, channels: u32) -> Result<()> {
        let token = SessionToken::inbound(slot);
        self.make_room(token);
        let link = self.link(carrier, token)?;
        self.remove_inbound(token);
        self.responders[token.slot()] = Some(Box::new(Responder::new(link, slot, channels, &self.target)));
        self.target.replies.share_among(self.responders.iter().flatten().count());
        self.sessions += 1;
        self.wakeup.activate(token);
        Ok(())
    }

    /// Stops answering a peer, and takes back its access to every region.
    pub fn close_inbound(&mut self, slot: u32) {
        self.remove_inbound(SessionToken::inbound(slot));
        self.target.regions.forget_session(slot);
    }

    /// Stops answering every peer, when the context ends.
    pub fn close_all_inbound(&mut self) {
        (0..self.responders.len() as u32).for_each(|slot| self.remove_inbound(SessionToken::inbound(slot)));
    }

    #[cold]
    fn remove_inbound(&mut self, token: SessionToken) {
        if let Some(mut responder) = self.responders.get_mut(token.slot()).and_then(Option::take) {
            responder.close(&mut self.target);
            self.sessions -= 1;
            self.leaving.push(*responder);
            self.target.replies.share_among(self.responders.iter().flatten().count());
        }
    }

    /// Whether nothing can happen until a session is added.
    pub(crate) fn is_dormant(&self) -> bool {
        self.sessions == 0 && self.leaving.is_empty() && self.is_inbox_drained()
    }

    pub fn is_inbox_drained(&self) -> bool {
        self.target.applied() == self.target.written()
    }

    /// Wakes the links whose sockets are ready, and says whether there was any event.
    fn take_events(&mut self) -> bool {
        // An error here is an interruption; the events stay for the next pass.
        _ = self.poller.poll(&mut self.events, Some(Duration::ZERO));
        for token in self.events.iter().map(|event| SessionToken(event.token().0)) {
            if token.is_inbound() {
                self.responders[token.slot()].iter_mut().for_each(|responder| responder.wake());
            } else {
                self.initiators[token.slot()].iter_mut().for_each(|(_, initiator)| initiator.wake());
            }
            self.wakeup.activate(token);
        }
        !self.events.is_empty()
    }

    fn visit_initiator(&mut self, token: SessionToken) -> bool {
        let Some(Some((_, initiator))) = self.initiators.get_mut(token.slot()) else {
            self.wakeup.deactivate(token);
            return false;
        };
        let worked = initiator.poll(&mut self.target);
        initiator.publish_progress();
        if idle_limit_reached(&mut self.idle_visits[token.0], worked)
            && self.wakeup.deactivate_if(token, || initiator.is_quiet())
        {
            self.scanner.note(token, initiator.channels());
        }
        worked
    }

    fn visit_responder(&mut self, token: SessionToken, may_hold_back: bool) -> bool {
        let Some(responder) = &mut self.responders[token.slot()] else {
            self.wakeup.deactivate(token);
            return false;
        };
        let worked = responder.poll(&mut self.target, may_hold_back);
        if worked {
            self.delayed_ack.note_received(token);
        }
        if responder.is_closed() {
            self.remove_inbound(token);
        } else if idle_limit_reached(&mut self.idle_visits[token.0], worked) {
            self.wakeup.deactivate_if(token, || responder.is_quiet());
        }
        worked
    }

    fn visit_active(&mut self, direction: u64, visit: impl Fn(&mut Self, SessionToken) -> bool) -> bool {
        let mut worked = false;
        for row in 0..self.wakeup.rows() {
            self.wakeup.active_in(row, direction).for_each(|token| worked |= visit(self, token));
        }
        worked
    }

    /// Does what can be done without waiting, and says whether that was anything. `has_events` saves asking the poller
    /// where a sleep has just told.
    pub(crate) fn pass(&mut self, has_events: Option<bool>) -> bool {
        self.visit_all(has_events, false)
    }

    /// A pass by a host thread that has waited for so long.
    pub(crate) fn progress_inline(&mut self, waited_ns: u64) -> bool {
        let may_hold_back = self.has_sockets && self.delayed_ack.goes_on(now_ns() - waited_ns);
        let partner = may_hold_back.then(|| self.delayed_ack.partner()).flatten();
        if let Some(token) = partner {
            self.responders[token.slot()].iter_mut().for_each(|responder| responder.wake());
            self.wakeup.activate(token);
        }
        let worked = self.visit_all(partner.map(|_| false), may_hold_back);
        self.delayed_ack.note_pass(now_ns());
        worked
    }

    fn visit_all(&mut self, has_events: Option<bool>, may_hold_back: bool) -> bool {
        let mut worked = self.target.inbox.as_mut().is_some_and(|inbox| inbox.refresh());
        self.scanner.look(&self.wakeup);
        worked |= self.visit_active(SessionToken::OUTBOUND, Self::visit_initiator);
        if has_events.unwrap_or(self.has_sockets) {
            worked |= self.take_events();
        }
        worked |= self.visit_active(SessionToken::INBOUND, |shard, token| shard.visit_responder(token, may_hold_back));
        self.leaving.retain_mut(|responder| {
            worked |= responder.poll(&mut self.target, false);
            !responder.is_spent()
        });
        if let Some(inbox) = &mut self.target.inbox {
            inbox.publish();
            inbox.maybe_launch_delivery();
        }
        worked
    }
}

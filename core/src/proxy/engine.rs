//! All of a context's sessions, and one pass over those that are busy.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use peal_device::internals::sys::now_ns;

use super::alarm::{Alarm, Bell, Seat};
use super::initiator::{Initiator, Reporter};
use super::link::{Link, LoopbackLink, TcpLink};
use super::lookout::Lookout;
use super::outgoing::Outgoing;
use super::poster::{Poster, Progress};
use super::rally::Rally;
use super::regions::Regions;
use super::responder::Responder;
use super::target::Target;
use crate::plane::{ConsumerEnd, Id};
use crate::verbs::Sender;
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
    Nic(Box<Sender<Progress>>),
}

/// A closed outbound session, whose rings an old poster may still write.
pub(crate) struct Remains(Box<dyn Outgoing>);

pub(crate) struct Engine {
    /// By slot, with the numbers of their sessions.
    initiators: Vec<Option<(u64, Box<dyn Outgoing>)>>,
    /// By slot.
    responders: Vec<Option<Box<Responder>>>,
    /// Closed ones that are not yet spent.
    leaving: Vec<Responder>,
    /// How many there are of the first two.
    sessions: usize,
    /// By seat.
    idle_visits: Vec<u8>,
    alarm: Arc<Alarm>,
    lookout: Lookout,
    target: Target,
    poller: Poll,
    events: Events,
    /// Whether any link has ever had a socket. Until then a pass makes no system call.
    has_sockets: bool,
    rally: Rally,
}

/// Counts a visit, and says whether it is time to see if the session can be dismissed.
fn is_tiring(idle_visits: &mut u8, worked: bool) -> bool {
    *idle_visits = if worked { 0 } else { *idle_visits % IDLE_VISITS + 1 };
    *idle_visits == IDLE_VISITS
}

impl Engine {
    pub(super) fn new(target: Target, poller: Poll, alarm: Arc<Alarm>, config: &Config) -> Self {
        Self {
            initiators: Vec::new(),
            responders: Vec::new(),
            leaving: Vec::new(),
            sessions: 0,
            idle_visits: Vec::new(),
            alarm,
            lookout: Lookout::new(config.channels as usize),
            target,
            poller,
            events: Events::with_capacity(EVENTS),
            has_sockets: false,
            rally: Rally::default(),
        }
    }

    pub fn regions(&mut self) -> &mut Regions {
        &mut self.target.regions
    }

    /// Refuses new requests for a region, and says whether the earlier ones are done with it.
    pub fn try_remove_region(&mut self, id: Id) -> bool {
        self.target.regions.try_remove(id, self.target.applied())
    }

    /// Makes room for a session, so that no pass allocates.
    fn make_room(&mut self, seat: Seat) {
        let slots = self.initiators.len().max(seat.slot() + 1);
        self.initiators.resize_with(slots, || None);
        self.responders.resize_with(slots, || None);
        self.idle_visits.resize(2 * slots, 0);
        self.leaving.reserve(slots);
    }

    fn link(&mut self, carrier: Carrier, seat: Seat) -> Result<Box<dyn Link>> {
        let socket = match carrier {
            Carrier::Loopback(link) => {
                link.ring_on_arrival(Bell(self.alarm.clone(), seat));
                return Ok(link);
            }
            Carrier::Tcp(socket) => socket,
        };
        let link = TcpLink::new(socket)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poller.registry().register(&mut SourceFd(&link.socket().as_raw_fd()), Token(seat.0), interest)?;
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
        report: Reporter,
    ) -> Result<()> {
        let seat = Seat::outbound(slot);
        self.make_room(seat);
        let mut outgoing: Box<dyn Outgoing> = match outlet {
            Outlet::Frames(carrier) => Box::new(Initiator::new(self.link(carrier, seat)?, ends, start, report)),
            Outlet::Nic(sender) => Box::new(Poster::new(sender, ends, start, report)),
        };
        self.lookout.watch(seat, outgoing.channels());
        self.initiators[seat.slot()] = Some((session, outgoing));
        self.sessions += 1;
        self.alarm.call(seat);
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
    pub fn remove_outbound(&mut self, slot: u32) -> Option<Remains> {
        let (_, mut initiator) = self.initiators.get_mut(slot as usize)?.take()?;
        self.lookout.forget(Seat::outbound(slot));
        self.sessions -= 1;
        initiator.close(&mut self.target);
        initiator.poll(&mut self.target);
        Some(Remains(initiator))
    }

    /// Makes a closed session's queues fit for another peer.
    ///
    /// # Safety
    /// No poster is left.
    pub unsafe fn sweep(&mut self, mut remains: Remains) {
        // SAFETY: the caller's promise; it was closed when it was removed.
        remains.0.channels().iter_mut().for_each(|channel| unsafe { channel.sweep() });
    }

    /// Starts to answer a peer that has so many channels.
    pub fn add_inbound(&mut self, slot: u32, carrier: Carrier, channels: u32) -> Result<()> {
        let seat = Seat::inbound(slot);
        self.make_room(seat);
        let link = self.link(carrier, seat)?;
        self.unseat(seat);
        self.responders[seat.slot()] = Some(Box::new(Responder::new(link, slot, channels, &self.target)));
        self.target.replies.share_among(self.responders.iter().flatten().count());
        self.sessions += 1;
        self.alarm.call(seat);
        Ok(())
    }

    /// Stops answering a peer, and takes back its access to every region.
    pub fn close_inbound(&mut self, slot: u32) {
        self.unseat(Seat::inbound(slot));
        self.target.regions.forget_session(slot);
    }

    /// Stops answering every peer, when the context ends.
    pub fn close_all_inbound(&mut self) {
        (0..self.responders.len() as u32).for_each(|slot| self.unseat(Seat::inbound(slot)));
    }

    #[cold]
    fn unseat(&mut self, seat: Seat) {
        if let Some(mut responder) = self.responders.get_mut(seat.slot()).and_then(Option::take) {
            responder.close(&mut self.target);
            self.sessions -= 1;
            self.leaving.push(*responder);
            self.target.replies.share_among(self.responders.iter().flatten().count());
        }
    }

    /// Whether nothing can happen until a session is added.
    pub(super) fn is_dormant(&self) -> bool {
        self.sessions == 0 && self.leaving.is_empty() && self.is_inbox_drained()
    }

    pub fn is_inbox_drained(&self) -> bool {
        self.target.applied() == self.target.written()
    }

    /// Wakes the links whose sockets are ready, and says whether there was any event.
    fn take_events(&mut self) -> bool {
        // An error here is an interruption; the events stay for the next pass.
        _ = self.poller.poll(&mut self.events, Some(Duration::ZERO));
        for seat in self.events.iter().map(|event| Seat(event.token().0)) {
            if seat.is_inbound() {
                self.responders[seat.slot()].iter_mut().for_each(|responder| responder.wake());
            } else {
                self.initiators[seat.slot()].iter_mut().for_each(|(_, initiator)| initiator.wake());
            }
            self.alarm.call(seat);
        }
        !self.events.is_empty()
    }

    fn visit_initiator(&mut self, seat: Seat) -> bool {
        let Some(Some((_, initiator))) = self.initiators.get_mut(seat.slot()) else {
            self.alarm.dismiss(seat);
            return false;
        };
        let worked = initiator.poll(&mut self.target);
        initiator.publish_progress();
        if is_tiring(&mut self.idle_visits[seat.0], worked) && self.alarm.dismiss_if(seat, || initiator.is_quiet()) {
            self.lookout.note(seat, initiator.channels());
        }
        worked
    }

    fn visit_responder(&mut self, seat: Seat, may_hold_back: bool) -> bool {
        let Some(responder) = &mut self.responders[seat.slot()] else {
            self.alarm.dismiss(seat);
            return false;
        };
        let worked = responder.poll(&mut self.target, may_hold_back);
        if worked {
            self.rally.note_heard(seat);
        }
        if responder.is_closed() {
            self.unseat(seat);
        } else if is_tiring(&mut self.idle_visits[seat.0], worked) {
            self.alarm.dismiss_if(seat, || responder.is_quiet());
        }
        worked
    }

    fn visit_called(&mut self, direction: u64, visit: impl Fn(&mut Self, Seat) -> bool) -> bool {
        let mut worked = false;
        for row in 0..self.alarm.rows() {
            self.alarm.called_in(row, direction).for_each(|seat| worked |= visit(self, seat));
        }
        worked
    }

    /// Does what can be done without waiting, and says whether that was anything. `has_events` saves asking the poller
    /// where a sleep has just told.
    pub(super) fn pass(&mut self, has_events: Option<bool>) -> bool {
        self.visit_all(has_events, false)
    }

    /// A pass by a host thread that has waited for so long.
    pub(super) fn assist(&mut self, waited_ns: u64) -> bool {
        let may_hold_back = self.has_sockets && self.rally.goes_on(now_ns() - waited_ns);
        let partner = may_hold_back.then(|| self.rally.partner()).flatten();
        if let Some(seat) = partner {
            self.responders[seat.slot()].iter_mut().for_each(|responder| responder.wake());
            self.alarm.call(seat);
        }
        let worked = self.visit_all(partner.map(|_| false), may_hold_back);
        self.rally.note_pass(now_ns());
        worked
    }

    fn visit_all(&mut self, has_events: Option<bool>, may_hold_back: bool) -> bool {
        let mut worked = self.target.arrivals.as_mut().is_some_and(|arrivals| arrivals.refresh());
        self.lookout.look(&self.alarm);
        worked |= self.visit_called(Seat::OUTBOUND, Self::visit_initiator);
        if has_events.unwrap_or(self.has_sockets) {
            worked |= self.take_events();
        }
        worked |= self.visit_called(Seat::INBOUND, |engine, seat| engine.visit_responder(seat, may_hold_back));
        self.leaving.retain_mut(|responder| {
            worked |= responder.poll(&mut self.target, false);
            !responder.is_spent()
        });
        if let Some(arrivals) = &mut self.target.arrivals {
            arrivals.publish();
            arrivals.see_to_delivery();
        }
        worked
    }
}

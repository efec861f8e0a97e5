//! All of a context's sessions, and one pass over them.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::initiator::{Initiator, Reporter};
use super::link::{Link, LoopbackLink, TcpLink};
use super::outgoing::Outgoing;
use super::poster::{Poster, Progress};
use super::regions::Regions;
use super::responder::Responder;
use super::target::Target;
use crate::Result;
use crate::plane::{ConsumerEnd, Id};
use crate::verbs::Sender;

const EVENTS: usize = 256;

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
    /// With the numbers of their sessions. Both lists are dense, so that a pass costs nothing for unused slots.
    initiators: Vec<(u64, Box<dyn Outgoing>)>,
    responders: Vec<Responder>,
    target: Target,
    poller: Poll,
    events: Events,
    /// Whether any link has ever had a socket. Until then a pass makes no system call.
    has_sockets: bool,
}

fn outbound_token(session: u64) -> Token {
    Token((session as usize) << 1)
}

fn inbound_token(slot: u32) -> Token {
    Token((slot as usize) << 1 | 1)
}

impl Engine {
    pub(super) fn new(target: Target, poller: Poll) -> Self {
        let events = Events::with_capacity(EVENTS);
        Self { initiators: Vec::new(), responders: Vec::new(), target, poller, events, has_sockets: false }
    }

    pub fn regions(&mut self) -> &mut Regions {
        &mut self.target.regions
    }

    /// Refuses new requests for a region, and says whether the earlier ones are done with it.
    pub fn try_remove_region(&mut self, id: Id) -> bool {
        self.target.regions.try_remove(id, self.target.applied())
    }

    fn link(&mut self, carrier: Carrier, token: Token) -> Result<Box<dyn Link>> {
        let socket = match carrier {
            Carrier::Loopback(link) => return Ok(link),
            Carrier::Tcp(socket) => socket,
        };
        let link = TcpLink::new(socket)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poller.registry().register(&mut SourceFd(&link.socket().as_raw_fd()), token, interest)?;
        self.has_sockets = true;
        Ok(Box::new(link))
    }

    /// Starts to serve a peer's queues, whose first index is `start`.
    pub fn add_outbound(
        &mut self,
        session: u64,
        outlet: Outlet,
        ends: Vec<ConsumerEnd>,
        start: u32,
        report: Reporter,
    ) -> Result<()> {
        let outgoing: Box<dyn Outgoing> = match outlet {
            Outlet::Frames(carrier) => {
                Box::new(Initiator::new(self.link(carrier, outbound_token(session))?, ends, start, report))
            }
            Outlet::Nic(sender) => Box::new(Poster::new(sender, ends, start, report)),
        };
        self.initiators.push((session, outgoing));
        Ok(())
    }

    fn outbound(&self, session: u64) -> Option<usize> {
        self.initiators.iter().position(|&(held, _)| held == session)
    }

    /// Whether everything that was rung for a peer has finished or failed.
    pub fn is_outbound_idle(&mut self, session: u64) -> bool {
        self.outbound(session).is_none_or(|index| self.initiators[index].1.is_idle())
    }

    /// Fails a peer's channels, and from then on drops what is posted there.
    pub fn close_outbound(&mut self, session: u64) {
        if let Some(index) = self.outbound(session) {
            self.initiators[index].1.close(&mut self.target);
        }
    }

    /// Stops serving a peer.
    pub fn remove_outbound(&mut self, session: u64) -> Option<Remains> {
        let (_, mut initiator) = self.initiators.swap_remove(self.outbound(session)?);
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
        let link = self.link(carrier, inbound_token(slot))?;
        self.responders.push(Responder::new(link, slot, channels, &self.target));
        Ok(())
    }

    /// Stops answering a peer, and takes back its access to every region.
    pub fn close_inbound(&mut self, slot: u32) {
        let sessions = self.responders.iter_mut().filter(|responder| responder.slot() == slot);
        sessions.for_each(|responder| responder.close(&mut self.target));
        self.target.regions.forget_session(slot);
    }

    /// Whether nothing can happen until a session is added.
    pub(super) fn is_dormant(&self) -> bool {
        self.initiators.is_empty() && self.responders.is_empty() && self.is_inbox_drained()
    }

    pub fn is_inbox_drained(&self) -> bool {
        self.target.applied() == self.target.written()
    }

    /// Wakes the links whose sockets are ready, clears the alarm, and says whether there was any event.
    fn take_events(&mut self) -> bool {
        // An error here is an interruption; the events stay for the next pass.
        _ = self.poller.poll(&mut self.events, Some(Duration::ZERO));
        for token in self.events.iter().map(|event| event.token()) {
            self.initiators
                .iter_mut()
                .filter(|(number, _)| outbound_token(*number) == token)
                .for_each(|(_, session)| session.wake());
            self.responders
                .iter_mut()
                .filter(|session| inbound_token(session.slot()) == token)
                .for_each(Responder::wake);
        }
        !self.events.is_empty()
    }

    /// Does what can be done without waiting, and says whether that was anything. `has_events` saves asking the poller
    /// where a sleep has just told.
    pub(super) fn pass(&mut self, has_events: Option<bool>) -> bool {
        let mut worked = self.target.arrivals.as_mut().is_some_and(|arrivals| arrivals.refresh());
        for (_, initiator) in &mut self.initiators {
            worked |= initiator.poll(&mut self.target);
        }
        if has_events.unwrap_or(self.has_sockets) {
            worked |= self.take_events();
        }
        self.responders.retain_mut(|responder| {
            worked |= responder.poll(&mut self.target);
            !responder.is_spent()
        });
        if let Some(arrivals) = &mut self.target.arrivals {
            arrivals.publish();
            arrivals.see_to_delivery();
        }
        worked
    }
}

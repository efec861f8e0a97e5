//! A shard's tasks, and one pass over those that are active.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use peal_device::internals::sys::now_ns;

use super::delayed_ack::DelayedAck;
use super::scanner::DoorbellScanner;
use super::shard_state::ShardState;
use super::task::ProxyTask;
use super::wakeup::{SessionToken, Wakeup};
use crate::sys::sync::Mutex;
use crate::{Config, Error, Result, Status};

const EVENTS: usize = 256;
/// After this many visits in a row with nothing to do, an idle task is left alone until it is activated again.
const IDLE_VISITS: u8 = 4;

/// Tasks on their way to a shard.
#[derive(Default)]
pub(super) struct NewTasks {
    is_any: AtomicBool,
    tasks: Mutex<Vec<(SessionToken, Box<dyn ProxyTask>)>>,
}

impl NewTasks {
    pub fn push(&self, token: SessionToken, task: Box<dyn ProxyTask>) {
        let mut tasks = self.tasks.lock();
        tasks.push((token, task));
        self.is_any.store(true, Ordering::Relaxed);
    }

    fn pop(&self) -> Option<(SessionToken, Box<dyn ProxyTask>)> {
        let mut tasks = self.tasks.lock();
        self.is_any.store(tasks.len() > 1, Ordering::Relaxed);
        tasks.pop()
    }
}

struct RunningTask {
    task: Box<dyn ProxyTask>,
    idle_visits: u8,
}

/// Its vectors reserve room for every peer, so that no pass allocates. Their pages are touched only as peers come.
pub(super) struct TaskSet {
    /// By token.
    tasks: Vec<Option<RunningTask>>,
    /// How many tasks there are, and how many of them are inbound.
    count: usize,
    inbound: usize,
    /// Closed inbound tasks that are not yet idle.
    closing: Vec<Box<dyn ProxyTask>>,
    new_tasks: Arc<NewTasks>,
    wakeup: Arc<Wakeup>,
    scanner: DoorbellScanner,
    /// Whether the last pass by a host thread left the scan to the next.
    has_put_off_scan: bool,
    state: ShardState,
    poller: Poll,
    events: Events,
    /// Whether any task has ever had a socket. Until then a pass makes no system call.
    has_sockets: bool,
    delayed_ack: DelayedAck,
}

impl TaskSet {
    pub fn new(
        state: ShardState,
        poller: Poll,
        wakeup: Arc<Wakeup>,
        new_tasks: Arc<NewTasks>,
        config: &Config,
    ) -> Result<Self> {
        let (peers, sides) = (config.peers as usize, 1 + usize::from(state.inbox.is_some()));
        let (mut tasks, mut closing) = (Vec::new(), Vec::new());
        tasks.try_reserve_exact(2 * peers)?;
        closing.try_reserve_exact(peers)?;
        Ok(Self {
            tasks,
            count: 0,
            inbound: 0,
            closing,
            new_tasks,
            wakeup,
            scanner: DoorbellScanner::new(sides * peers, config.channels as usize)?,
            has_put_off_scan: false,
            state,
            poller,
            events: Events::with_capacity(EVENTS),
            has_sockets: false,
            delayed_ack: DelayedAck::default(),
        })
    }

    #[inline]
    pub fn adopt_new_tasks(&mut self) {
        while self.new_tasks.is_any.load(Ordering::Relaxed)
            && let Some((token, task)) = self.new_tasks.pop()
        {
            self.adopt(token, task);
        }
    }

    #[cold]
    fn adopt(&mut self, token: SessionToken, mut task: Box<dyn ProxyTask>) {
        if let Some(socket) = task.socket().map(|socket| socket.as_raw_fd()) {
            self.has_sockets = true;
            let interest = Interest::READABLE | Interest::WRITABLE;
            if let Err(error) = self.poller.registry().register(&mut SourceFd(&socket), Token(token.0), interest) {
                let cause = Error::new(Status::PeerLost, format_args!("the proxy cannot watch its socket: {error}"));
                task.peer_ended(cause, &mut self.state);
            }
        }
        self.scanner.watch(token, task.send_queues());
        self.tasks.resize_with(self.tasks.len().max(token.0 + 1), || None);
        self.tasks[token.0] = Some(RunningTask { task, idle_visits: 0 });
        self.count += 1;
        self.inbound += usize::from(token.is_inbound());
        self.state.replies.share_among(self.inbound);
        self.wakeup.add(token);
    }

    /// Lets `change` use a task, if there is one with this token.
    pub fn with_task(&mut self, token: SessionToken, change: impl FnOnce(&mut dyn ProxyTask, &mut ShardState)) {
        if let Some(Some(RunningTask { task, .. })) = self.tasks.get_mut(token.0) {
            change(&mut **task, &mut self.state);
        }
    }

    fn remove(&mut self, token: SessionToken) -> Option<Box<dyn ProxyTask>> {
        let RunningTask { mut task, .. } = self.tasks.get_mut(token.0)?.take()?;
        self.scanner.forget(token);
        self.count -= 1;
        self.inbound -= usize::from(token.is_inbound());
        task.close(&mut self.state);
        self.state.replies.share_among(self.inbound);
        Some(task)
    }

    pub fn remove_outbound(&mut self, token: SessionToken) -> Option<Box<dyn ProxyTask>> {
        let mut task = self.remove(token)?;
        // This drops the WQEs that have been rung, and gives their staging back.
        task.progress(&mut self.state, false);
        Some(task)
    }

    #[cold]
    pub fn remove_inbound(&mut self, token: SessionToken) {
        let task = self.remove(token);
        self.closing.extend(task);
    }

    /// Whether no transfer and no inbox entry uses the region with this index.
    pub fn is_region_unused(&self, region: u32) -> bool {
        self.state.regions.is_unused(region, self.state.applied())
    }

    /// Whether nothing can happen until a task is added.
    pub fn is_dormant(&self) -> bool {
        self.count == 0 && self.closing.is_empty() && self.is_inbox_drained()
    }

    /// How many inbox entries have been applied, and how many written.
    pub fn inbox_marks(&self) -> (u64, u64) {
        (self.state.applied(), self.state.written())
    }

    pub fn is_inbox_drained(&self) -> bool {
        self.state.applied() == self.state.written()
    }

    /// Activates the tasks whose sockets are ready, and says whether there was any event.
    fn take_events(&mut self) -> bool {
        // An error here is an interruption; the events stay for the next pass.
        _ = self.poller.poll(&mut self.events, Some(Duration::ZERO));
        for token in self.events.iter().map(|event| SessionToken(event.token().0)) {
            if let Some(RunningTask { task, .. }) = &mut self.tasks[token.0] {
                task.socket_ready();
                self.wakeup.activate(token);
            }
        }
        !self.events.is_empty()
    }

    #[inline]
    fn visit(&mut self, token: SessionToken, may_delay_ack: bool) -> bool {
        let Some(Some(RunningTask { task, idle_visits })) = self.tasks.get_mut(token.0) else {
            self.wakeup.deactivate(token);
            return false;
        };
        let worked = task.progress(&mut self.state, may_delay_ack);
        *idle_visits = if worked { 0 } else { *idle_visits % IDLE_VISITS + 1 };
        if token.is_inbound() && worked {
            self.delayed_ack.note_received(token);
        }
        if token.is_inbound() && task.is_done() {
            self.remove_inbound(token);
        } else if *idle_visits == IDLE_VISITS && self.wakeup.deactivate_if(token, || task.is_idle()) {
            self.scanner.note(token, task.send_queues());
        }
        worked
    }

    fn visit_active(&mut self, direction: u64, may_delay_ack: bool) -> bool {
        let mut worked = false;
        for row in 0..self.wakeup.rows() {
            self.wakeup.active_in(row, direction).for_each(|token| worked |= self.visit(token, may_delay_ack));
        }
        worked
    }

    /// Does what can be done without waiting, and returns whether there was any work. After a sleep, `has_events` says
    /// whether the poller is ready, which saves a system call.
    pub fn pass(&mut self, has_events: Option<bool>) -> bool {
        let refreshed = self.begin_pass();
        self.scanner.look(&self.wakeup);
        let sent = self.visit_active(SessionToken::OUTBOUND, false);
        self.end_pass(has_events, false) | refreshed | sent
    }

    /// A pass by a host thread whose wait has lasted `waited_ns`.
    pub fn progress_inline(&mut self, waited_ns: u64) -> bool {
        let may_delay_ack = self.has_sockets && self.delayed_ack.is_ping_pong(now_ns() - waited_ns);
        let partner = may_delay_ack.then(|| self.delayed_ack.partner()).flatten();
        if let Some(token) = partner {
            self.with_task(token, |task, _| task.socket_ready());
            self.wakeup.activate(token);
        }
        let mut worked = self.begin_pass() | self.visit_active(SessionToken::OUTBOUND, false);
        // The thread's own sessions are active, so a scan would only delay its request or the end of its wait.
        self.has_put_off_scan = worked && !self.has_put_off_scan;
        if !self.has_put_off_scan && self.scanner.look(&self.wakeup) {
            worked |= self.visit_active(SessionToken::OUTBOUND, false);
        }
        worked |= self.end_pass(partner.map(|_| false), may_delay_ack);
        if self.has_sockets {
            self.delayed_ack.note_pass(now_ns());
        }
        worked
    }

    /// What a pass does before it visits the outbound tasks.
    #[inline]
    fn begin_pass(&mut self) -> bool {
        self.adopt_new_tasks();
        self.state.inbox.as_mut().is_some_and(|inbox| inbox.refresh())
    }

    /// What a pass does after it has visited them.
    fn end_pass(&mut self, has_events: Option<bool>, may_delay_ack: bool) -> bool {
        let mut worked = has_events.unwrap_or(self.has_sockets) && self.take_events();
        worked |= self.visit_active(SessionToken::INBOUND, may_delay_ack);
        self.closing.retain_mut(|task| {
            worked |= task.progress(&mut self.state, false);
            !task.is_idle()
        });
        if let Some(inbox) = &mut self.state.inbox {
            inbox.publish();
            inbox.maybe_launch_delivery();
        }
        worked
    }
}

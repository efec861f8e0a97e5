//! The thread that accepts peers for which a NIC must make queue pairs. That takes dozens of firmware commands, during
//! which the control thread must go on with heartbeats and imports.

use std::sync::{Arc, mpsc};

use super::handler::Handler;
use super::reactor::guarded;
use super::state::{ControlState, ReactorCommand};
use crate::proto::wire::control::Hello;
use crate::sys::thread::Worker;
use crate::{Identity, Result, Status};

pub(super) struct Acceptor {
    /// Dropping it ends the thread's wait.
    hellos: mpsc::Sender<(usize, Identity, Hello)>,
    _thread: Worker,
}

impl Acceptor {
    pub fn start(shared: Arc<ControlState>, handler: Arc<dyn Handler>) -> Result<Self> {
        let (hellos, queue) = mpsc::channel();
        let thread = Worker::spawn(
            "peal-accept",
            || {},
            move |stop| {
                for (connection, from, hello) in queue.iter().take_while(|_| !stop.is_set()) {
                    // If the control thread has ended, so has the session.
                    _ = shared.command(ReactorCommand::Accepted(
                        connection,
                        guarded(|| handler.accept(from, hello)).flatten(),
                    ));
                }
            },
        )?;
        Ok(Self { hellos, _thread: thread })
    }

    /// The control thread gets the outcome as a command.
    pub fn accept(&self, connection: usize, from: Identity, hello: Hello) -> Result<()> {
        Ok(self.hellos.send((connection, from, hello)).map_err(|_| Status::Internal)?)
    }
}

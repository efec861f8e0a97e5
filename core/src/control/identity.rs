//! Drawing a new context's identity.

use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use crate::proto::wire::Token;
use crate::sys::fork::Owner;
use crate::{Identity, Result};

struct ProcessIdentity {
    /// Both are needed to detect a fork: the pid misses a child that has its parent's number in a new PID namespace,
    /// and `owner` misses a child of a bare `clone`.
    pid: u32,
    owner: Owner,
    host: u128,
    id: u128,
    contexts: AtomicU64,
}

/// Not behind a lock, which a fork could copy while it is held. What it points to is never freed.
static PROCESS: AtomicPtr<ProcessIdentity> = AtomicPtr::new(ptr::null_mut());

impl Identity {
    /// An identity that no other context has. A forked child counts as a new process.
    pub fn new_context() -> Result<Self> {
        let process = this_process()?;
        Ok(Self { host: process.host, process: process.id, context: process.contexts.fetch_add(1, Ordering::Relaxed) })
    }
}

fn this_process() -> Result<&'static ProcessIdentity> {
    let (pid, owner) = (std::process::id(), Owner::this_process()?);
    loop {
        // Acquire pairs with the exchange below.
        let known = PROCESS.load(Ordering::Acquire);
        // SAFETY: the pointer is null or a box that was leaked below.
        if let Some(process) = unsafe { known.as_ref() }.filter(|process| process.pid == pid && process.owner == owner)
        {
            return Ok(process);
        }
        let id = u128::from_le_bytes(Token::random()?.0);
        // Without a boot id, no other process is known to share the host.
        let host = boot_id().unwrap_or(id);
        let new = Box::into_raw(Box::new(ProcessIdentity { pid, owner, host, id, contexts: AtomicU64::new(0) }));
        if PROCESS.compare_exchange(known, new, Ordering::Release, Ordering::Relaxed).is_err() {
            // SAFETY: the box was never shared.
            drop(unsafe { Box::from_raw(new) });
        }
    }
}

fn boot_id() -> Option<u128> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).ok()
}

/// The name of a context that was given none.
pub(super) fn default_name(identity: Identity) -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().replace(char::is_control, "");
    format!("{host}:{}:{}", std::process::id(), identity.context)
}

//! Two processes that have found each other by one pasted line.

use std::io;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use data_encoding::BASE32_NOPAD_NOCASE as TICKET;
use peal::{Compare, Connection, Context, Flags, Import, Path, Region, SignalOp, Status};

/// A mailbox holds two signals, and then the other side's connection info.
const CONN_INFO_LEN: u64 = 0;
pub const TURN: u64 = 8;
const CONN_INFO: u64 = 64;
const MAILBOX_BYTES: u64 = 16 << 10;
pub const TIMEOUT: Duration = Duration::from_secs(30);

fn pack(parts: &[&[u8]]) -> Vec<u8> {
    parts.iter().flat_map(|part| (part.len() as u16).to_le_bytes().into_iter().chain(part.iter().copied())).collect()
}

fn unpack<const N: usize>(mut bytes: &[u8]) -> Option<[&[u8]; N]> {
    let mut parts = [&[][..]; N];
    for part in &mut parts {
        let (len, rest) = bytes.split_first_chunk()?;
        (*part, bytes) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
    }
    bytes.is_empty().then_some(parts)
}

fn send_conn_info(context: &Context, theirs: &Import, parts: &[&[u8]]) -> Result<Region> {
    let (conn_info, add) = (pack(parts), SignalOp::Add);
    let (source, len) = (context.alloc_host(MAILBOX_BYTES)?, conn_info.len() as u64);
    source.write(0, &conn_info)?;
    theirs.put_signal(CONN_INFO, &source, 0, len, theirs, CONN_INFO_LEN, add, len, 0, Flags::empty())?;
    Ok(source)
}

fn await_conn_info(mailbox: &Region, timeout: Duration) -> peal::Result<Vec<u8>> {
    let mut conn_info =
        vec![0; mailbox.wait_signal(CONN_INFO_LEN, Compare::Ne, 0, timeout)?.min(MAILBOX_BYTES) as usize];
    mailbox.read(CONN_INFO, &mut conn_info).map(|()| conn_info)
}

pub struct Pair {
    // Imports are dropped first, so that the other side finds its regions free.
    pub their_data: Import,
    pub their_mailbox: Import,
    pub peer: Connection,
    /// What this side sends from, and what the other writes to.
    pub source: Region,
    pub data: Region,
    pub mailbox: Region,
    pub is_on_gpu: bool,
}

impl Pair {
    /// Shows a ticket, and waits for whoever brings it.
    pub fn wait(context: &Context, show: impl FnOnce(&str) -> io::Result<()>) -> Result<Self> {
        let mailbox = context.alloc_host(MAILBOX_BYTES)?;
        show(&TICKET.encode(&pack(&[&context.address(), &mailbox.key()?])).to_lowercase())?;
        let conn_info = await_conn_info(&mailbox, Duration::MAX)?;
        let [address, mailbox_key, data_key] = unpack(&conn_info).context("the other side is not this `peal bench`")?;
        let peer = context.connect(address).context("connecting back; between hosts, give both sides --listen")?;
        let (their_mailbox, their_data) = (peer.import(mailbox_key)?, peer.import(data_key)?);
        let (source, data) = (context.alloc(1)?, context.alloc(their_data.len())?);
        let _sent = send_conn_info(context, &their_mailbox, &[&data.key()?])?;
        peer.flush(0, TIMEOUT)?;
        Ok(Self { their_data, their_mailbox, peer, source, data, mailbox, is_on_gpu: context.gpu_ordinal().is_some() })
    }

    /// Joins the side that showed `ticket`, with room for messages of `bytes`.
    pub fn join(context: &Context, ticket: &str, bytes: u64) -> Result<Self> {
        let ticket = TICKET.decode(ticket.split_whitespace().collect::<String>().as_bytes()).ok();
        let Some([address, key]) = ticket.as_deref().and_then(unpack) else {
            bail!("the ticket is cut short or mistyped: paste all that `peal bench` printed on the other side");
        };
        let peer = context.connect(address)?;
        let their_mailbox = peer.import(key)?;
        let (mailbox, source, data) =
            (context.alloc_host(MAILBOX_BYTES)?, context.alloc(bytes)?, context.alloc(bytes)?);
        let _sent = send_conn_info(context, &their_mailbox, &[&context.address(), &mailbox.key()?, &data.key()?])?;
        let conn_info = while_peer_lives(&peer, |timeout| await_conn_info(&mailbox, timeout))
            .context("the other side did not connect back; between hosts, give both sides --listen")?;
        let [data_key] = unpack(&conn_info).context("the other side is not this `peal bench`")?;
        let their_data = peer.import(data_key)?;
        Ok(Self { their_data, their_mailbox, peer, source, data, mailbox, is_on_gpu: context.gpu_ordinal().is_some() })
    }

    pub fn path(&self) -> Path {
        self.their_data.path()
    }

    /// Waits until the other side changes the turn from `last`, and returns it.
    pub fn next_turn(&self, last: u64) -> Result<u64> {
        while_peer_lives(&self.peer, |timeout| self.mailbox.wait_signal(TURN, Compare::Ne, last, timeout))
    }
}

/// Waits for as long as the peer lives.
fn while_peer_lives<T>(peer: &Connection, mut wait: impl FnMut(Duration) -> peal::Result<T>) -> Result<T> {
    loop {
        match wait(Duration::from_millis(200)) {
            Err(error) if error.status() == Status::TimedOut => {}
            outcome => return Ok(outcome?),
        }
        if let Some(failure) = peer.failure()? {
            // The other side may have answered and exited since the last poll.
            return wait(Duration::ZERO).map_err(|_| anyhow::anyhow!("the other side is gone: {}", failure.message));
        }
    }
}

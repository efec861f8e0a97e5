//! The measurements, all by the host's operations. Each verifies the last message that it moved.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use peal::{Flags, Region, SignalOp};

use super::pair::{Pair, TIMEOUT, TURN};

/// A turn is `[count:32][bytes to send back:32]`, or this.
const LAST_TURN: u64 = u64::MAX;
/// The part of each measurement that is only warming up.
const WARM_UP: u32 = 10;

/// Half a round trip, in microseconds.
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub samples: usize,
}

fn send_turn(pair: &Pair, from: &Region, turn: u64) -> Result<()> {
    let bytes = if turn == LAST_TURN { 0 } else { turn & 0xffff_ffff };
    Ok(pair.their_data.put_signal(
        0,
        from,
        0,
        bytes,
        &pair.their_mailbox,
        TURN,
        SignalOp::Set,
        turn,
        0,
        Flags::empty(),
    )?)
}

/// Sends each message back, until the last turn.
pub fn echo(pair: &Pair) -> Result<()> {
    let mut turn = 0;
    while turn != LAST_TURN {
        turn = pair.next_turn(turn)?;
        send_turn(pair, &pair.data, turn)?;
    }
    Ok(())
}

pub fn finish(pair: &Pair) -> Result<()> {
    let last = pair.mailbox.signal_read(TURN)?;
    send_turn(pair, &pair.source, LAST_TURN)?;
    pair.next_turn(last).map(drop)
}

/// Fills the source with bytes that no earlier measurement used, and returns them.
fn fresh_message(pair: &Pair, bytes: u64, salt: u64) -> Result<Vec<u8>> {
    let seed = pair.mailbox.signal_read(TURN)? ^ salt;
    let message: Vec<u8> = (0..bytes).map(|i| ((i ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect();
    pair.source.write(0, &message)?;
    Ok(message)
}

fn verify(pair: &Pair, message: &[u8]) -> Result<()> {
    let mut returned = vec![0; message.len()];
    pair.data.read(0, &mut returned)?;
    ensure!(returned == message, "a message of {} bytes came back changed", message.len());
    Ok(())
}

pub fn latency(pair: &Pair, bytes: u64, time: Duration) -> Result<Latency> {
    let (message, started, mut times) = (fresh_message(pair, bytes, 0)?, Instant::now(), Vec::new());
    let mut turn = pair.mailbox.signal_read(TURN)?;
    while times.is_empty() || started.elapsed() < time {
        let sent = Instant::now();
        send_turn(pair, &pair.source, ((turn >> 32) + 1) << 32 | bytes)?;
        turn = pair.next_turn(turn)?;
        times.push(sent.elapsed());
    }
    pair.peer.flush(0, TIMEOUT)?;
    verify(pair, &message)?;
    let warm_up = times.len() / WARM_UP as usize;
    let times = &mut times[warm_up..];
    times.sort_unstable();
    let [p50, p90, p99] = [50, 90, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6 / 2.0);
    Ok(Latency { p50, p90, p99, samples: times.len() })
}

/// Puts a second, none deferred, up to the flush that shows them all at the target.
pub fn rate(pair: &Pair, bytes: u64, time: Duration) -> Result<f64> {
    let message = fresh_message(pair, bytes, 0x55 << 32)?;
    let batch = ((1 << 20) / bytes).clamp(1, 256);
    let run = |time: Duration| -> Result<f64> {
        let (started, mut puts) = (Instant::now(), 0);
        while puts == 0 || started.elapsed() < time {
            (0..batch).try_for_each(|_| pair.their_data.put(0, &pair.source, 0, bytes, 0, Flags::empty()))?;
            puts += batch;
        }
        pair.peer.flush(0, TIMEOUT.max(time * 10))?;
        Ok(puts as f64 / started.elapsed().as_secs_f64())
    };
    run(time / WARM_UP)?;
    let rate = run(time)?;
    pair.data.get(0, &pair.their_data, 0, bytes, 0, Flags::empty())?;
    pair.peer.flush(0, TIMEOUT)?;
    verify(pair, &message).map(|()| rate)
}

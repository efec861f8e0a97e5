//! A put, a get and atomics through each NIC of this machine and back.

use std::time::Duration;

use super::trial::trial_context;
use crate::sys::cuda::Stream;
use crate::sys::ibverbs;
use crate::transport::{Caps, PROVIDERS, Provider};
use crate::{Capability, CapabilityKind, Compare, Config, Context, Error, Flags, Result, SignalOp, Status};

const BYTES: u64 = 1 << 20;
const KERNEL_BYTES: u64 = 60_000;
const QUEUE_DEPTH: u32 = 16;
const TIMEOUT: Duration = Duration::from_secs(5);

/// Connects a rank to itself through each RDMA device, or the one that `config` names, on `mlx5` and on `verbs`
/// whatever their settings, and verifies a put, a get and atomics. With a GPU the memory is the GPU's, and a kernel
/// posts too.
///
/// There is an entry for each device and path. It fails only if there is no device to test.
pub fn self_test(config: &Config) -> Result<Vec<Capability>> {
    let mut names: Vec<_> = ibverbs::load()?.devices()?.into_iter().map(|device| device.name).collect();
    if names.is_empty() {
        return Err(Error::new(Status::Unsupported, "this machine has no RDMA device"));
    }
    names.sort();
    let names = config.nic.as_ref().map_or(names, |named| named.split(',').map(String::from).collect());
    let entry = |nic: &String, &&Provider { path, caps, .. }: &&Provider| {
        let config = Config { nic: Some(nic.clone()), queue_depth: QUEUE_DEPTH, timeout: TIMEOUT, ..config.clone() };
        let outcome = trial_context(path, &config).and_then(|context| exercise(&context));
        let detail = format!("{nic}: {}", outcome.as_ref().map_or_else(ToString::to_string, Clone::clone));
        let remedy = outcome.is_err().then(|| {
            let first = if caps.contains(Caps::GDAKI) { "try PEAL_GPU_DOORBELL=no, and then" } else { "set" };
            let variable = path.variable();
            format!("check `ulimit -l`, PEAL_GID_INDEX and PEAL_DEVICE; or else {first} {variable}=no, and report this")
        });
        Capability { kind: CapabilityKind::Path, name: path.name(), available: outcome.is_ok(), detail, remedy }
    };
    let by_nic = || PROVIDERS.iter().filter(|provider| provider.caps.contains(Caps::ZERO_COPY));
    Ok(names.iter().flat_map(|nic| by_nic().map(move |provider| entry(nic, provider))).collect())
}

fn verify(what: &str, is_right: bool) -> Result<()> {
    if is_right { Ok(()) } else { Err(Error::new(Status::Driver, format_args!("{what} gave the wrong bytes"))) }
}

pub(crate) fn exercise(context: &Context) -> Result<String> {
    let gdaki = context.runtime().transports.with(Caps::GDAKI).and_then(|entry| entry.transport.as_ref().ok());
    let how = gdaki.map_or(String::new(), |transport| format!("; {transport}"));
    // The second connection reuses the first one's QPs.
    let again = |_| operate(context).map_err(|error| error.during("after reconnecting"));
    match operate(context).and_then(again) {
        Ok(report) => Ok(report + &how),
        Err(error) => Err(Error::new(error.status(), format_args!("{error}{how}"))),
    }
}

fn operate(context: &Context) -> Result<String> {
    let (source, target, get_dest) = (context.alloc(BYTES)?, context.alloc(BYTES + 8)?, context.alloc(BYTES)?);
    let peer = context.connect(&context.address())?;
    let remote = peer.import(&target.key()?)?;
    let data: Vec<_> = (0..BYTES).map(|at| (at % 251) as u8 + 1).collect();
    let holds = |region: &crate::Region, wanted: &[u8]| {
        let mut found = vec![0; wanted.len()];
        region.read(0, &mut found).map(|()| found == wanted)
    };

    source.write(0, &data)?;
    remote.put(0, &source, 0, BYTES, 0, Flags::empty())?;
    peer.flush(0, TIMEOUT)?;
    verify("a put", holds(&target, &data)?)?;
    get_dest.get(0, &remote, 0, BYTES, 0, Flags::empty())?;
    peer.flush(0, TIMEOUT)?;
    verify("a get", holds(&get_dest, &data)?)?;
    let olds = [remote.fetch_add(BYTES, 0x0102, 0)?, remote.compare_swap(BYTES, 0x0102, 0x0304, 0)?];
    peer.flush(0, TIMEOUT)?;
    verify("an atomic", olds == [0, 0x0102] && target.signal_read(BYTES)? == 0x0304)?;

    let Some(gpu) = context.gpu() else { return Ok("put, get and atomics work in host memory".into()) };
    let stream = Stream::new(gpu)?;
    // More WQEs than the send queue holds, so that kernels must poll the NIC's CQEs too.
    let rounds = u64::from(QUEUE_DEPTH);
    let queued = (0..rounds).try_for_each(|round| {
        // Either way the signal goes up by one.
        let (op, value) = if round == rounds / 2 { (SignalOp::Set, 0x0305 + round) } else { (SignalOp::Add, 1) };
        let at = round * KERNEL_BYTES;
        // SAFETY: the stream is this GPU's, and has run before anything is dropped.
        unsafe {
            remote.stream_put_signal(at, &source, at + 1, KERNEL_BYTES, &remote, BYTES, op, value, 0, stream.raw())
        }
    });
    queued.and(stream.synchronize())?;
    let wait = |()| target.wait_signal(BYTES, Compare::Eq, 0x0304 + rounds, TIMEOUT);
    if let Err(error) = context.stream_take_failure().and_then(wait) {
        let cause = peer.failure()?.map_or(error, |failure| Error::new(failure.status, failure.message));
        return Err(cause.during("a kernel's put with signal"));
    }
    verify("a kernel's put", holds(&target, &data[1..=(rounds * KERNEL_BYTES) as usize])?)?;
    Ok(format!("put, get, atomics and kernels' puts with signal work on {gpu:?}"))
}

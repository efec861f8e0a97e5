//! The crates `peal` and `peal-device`, on CPU ranks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use peal::{
    ALL_CHANNELS, Backing, Callback, Capability, CapabilityKind, Communicator, Compare, Config, Connection, Context,
    Device, Error, Failure, Faults, Flags, GroupHandle, HostElement, Import, ImportedAllocation, ImportedPool,
    ListElement, ListOptions, ListProtocol, LocalHandle, MemoryKind, Mode, Path, PeerHandle, Pool, PoolOptions, Posted,
    RawPool, RawStream, Region, RemoteHandle, Request, Result, Setting, Shareable, ShareableRef, Sharing, SignalOp,
    Status, Strides,
};
use peal_device::{
    Block, DEFER, FOREVER, Signal, Team, Thread, Warp, barrier, compare_swap, fetch_add, flush, get, peer_pointer, put,
    put_list, put_signal, put_strided, put_value, signal_add, signal_read, signal_reset, signal_set, wait_signal,
};

const MINUTE: Duration = Duration::from_secs(60);
const NOW: Flags = Flags::empty();

/// A group of one rank, which sends to itself. Word n of the source is 100 + n, and the others start as zeros.
struct Alone {
    to_target: Import,
    to_signals: Import,
    communicator: Communicator,
    source: Region,
    target: Region,
    signals: Region,
    context: Context,
}

impl Alone {
    fn new(path: Path) -> Result<Self> {
        let mut config = Config::default();
        (config.device, config.mlx5, config.verbs) = (Device::Cpu, Mode::No, Mode::No);
        config.mapped = if path == Path::Mapped { Mode::Yes } else { Mode::No };
        let context = Context::new(&config)?;
        let communicator = Communicator::new(&context, 0, 1, |mine: &[u8], all: &mut [u8]| {
            all.copy_from_slice(mine);
            Ok(())
        })?;
        let (source, target, signals) = (context.alloc(512)?, context.alloc(512)?, context.alloc_host(512)?);
        source.write(0, &(100..164_u64).flat_map(u64::to_ne_bytes).collect::<Vec<_>>())?;
        let (to_target, to_signals) =
            (communicator.import_all(&target)?.remove(0), communicator.import_all(&signals)?.remove(0));
        assert_eq!((to_target.path(), communicator.rank(), communicator.size()), (path, 0, 1));
        Ok(Self { to_target, to_signals, communicator, source, target, signals, context })
    }

    fn connection(&self) -> &Connection {
        &self.communicator.connections()[0]
    }
}

fn words(region: &Region, from: u64, count: usize) -> Vec<u64> {
    let mut bytes = vec![0; 8 * count];
    region.read(8 * from, &mut bytes).unwrap();
    bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect()
}

#[test]
fn host_operations() -> Result<()> {
    for path in [Path::Mapped, Path::Loopback] {
        let rank = Alone::new(path)?;
        let Alone { to_target, to_signals, source, target, signals, .. } = &rank;
        to_target.put(0, source, 80, 8, 1, Flags::DEFER)?;
        to_target.put_value(16, 0x1234, 1, 1, NOW)?;
        to_target.put_signal(8, source, 88, 8, to_signals, 0, SignalOp::Set, 5, 1, NOW)?;
        to_signals.signal_add(0, 2, 1, NOW)?;
        to_signals.signal_set(8, 9, 1, NOW)?;
        assert_eq!((signals.wait_signal(0, Compare::Gt, 5, MINUTE)?, words(target, 0, 3)), (7, vec![110, 111, 0x34]));
        assert_eq!((to_signals.fetch_add(16, 5, 1)?, to_signals.compare_swap(16, 5, 6, 1)?), (0, 5));
        source.get(400, to_signals, 8, 16, 1, NOW)?;
        rank.connection().flush(ALL_CHANNELS, MINUTE)?;
        signals.signal_reset(8)?;
        assert_eq!((words(source, 50, 2), signals.signal_read(8)?), (vec![9, 6], 0));

        rank.context.abort_waits()?;
        assert_eq!(signals.wait_signal(8, Compare::Ne, 0, MINUTE).unwrap_err().status(), Status::Aborted);
        rank.context.resume_waits()?;
        rank.communicator.barrier(MINUTE)?;
    }
    Ok(())
}

#[test]
fn host_lists() -> Result<()> {
    let (rank, tags) = (Alone::new(Path::Mapped)?, Arc::new(AtomicU64::new(0)));
    let seen = tags.clone();
    let callback = Callback::new(move |status: Status, tag: u64| seen.store(tag + status as u64, Ordering::Relaxed));
    let options = ListOptions::default().channel(1).protocol(ListProtocol::PerElement).no_immediate_completion();
    let options = options.signal(&rank.to_signals, 8, SignalOp::Add, 3).callback(callback.tagged(7));
    let element = HostElement { dst: &rank.to_target, dst_offset: 0, src: &rank.source, src_offset: 8, bytes: 8 };
    let Posted { protocol, request, .. } = rank.connection().put_list(&[element], options)?;
    let request: Request = request.unwrap();
    assert_eq!((protocol.name(), request.outcome(), rank.context.progress()), ("per-element", None, 1));
    request.wait(MINUTE)?;
    assert_eq!((tags.load(Ordering::Relaxed), rank.signals.signal_read(8)?), (7, 3));

    let strides = Strides { dst_stride: 16, src_stride: 24, bytes: 8, count: 2 };
    let posted = rank.to_target.put_strided(8, &rank.source, 0, strides, ListOptions::default())?;
    assert!(ListProtocol::ALL.contains(&posted.protocol));
    assert_eq!(words(&rank.target, 0, 4), [101, 100, 0, 103]);
    Ok(())
}

#[test]
fn addresses_keys_and_faults() -> Result<()> {
    let (rank, mut memory) = (Alone::new(Path::Loopback)?, [0_u64; 8]);
    let other = Context::new(rank.context.config())?;
    // SAFETY: the memory outlives the region and its import.
    let mut region = unsafe { other.register(memory.as_mut_ptr().cast(), 64) }?;
    assert_eq!((region.as_ptr(), region.len(), region.kind()), (memory.as_mut_ptr().cast(), 64, MemoryKind::Host));
    assert!(region.kind().is_host() && region.why_no_gdrcopy().is_none() && other.gpu_ordinal().is_none());
    assert!(matches!(rank.source.backing(), Some(Backing::SharedHost)));
    other.connect(rank.context.address_text().as_bytes())?.disconnect()?;

    let connection = rank.context.connect(&other.address())?;
    let import = connection.import(&region.key()?)?;
    assert_eq!((connection.path(), import.len()), ("loopback".parse()?, 64));
    assert!(connection.why_not(Path::Verbs).is_some() && import.why_not_mapped().is_some());
    let faults: Faults = connection.faults()?;
    faults.delay(Duration::from_micros(1));
    faults.pause();
    faults.fail_request(1);
    import.put_value(0, 1, 8, 2, NOW)?;
    faults.resume();
    assert_eq!(connection.flush(2, MINUTE).unwrap_err().status(), Status::RemoteAccess);
    let Failure { channel, status, message, .. } = connection.failure()?.unwrap();
    assert_eq!((channel, status, message.is_empty()), (2, Status::RemoteAccess, false));
    faults.cut();
    import.release()?;
    while region.deregister().is_err_and(|error| error.status() == Status::Busy) {}
    region.deregister()
}

/// # Safety
/// The caller is all of the team.
unsafe fn every_operation(team: impl Team, rank: &Alone) -> Result<(), Status> {
    let (src, signals): (LocalHandle, LocalHandle) = (rank.source.handle(), rank.signals.handle());
    let (dst, to_signals): (RemoteHandle, RemoteHandle) = (rank.to_target.handle(), rank.to_signals.handle());
    let (peer, group): (PeerHandle, GroupHandle) = (rank.connection().handle(), rank.communicator.handle());
    let list = [24, 32].map(|offset| ListElement { dst, dst_offset: offset, src, src_offset: offset, bytes: 8 });
    let strides = Strides { dst_stride: 8, src_stride: 8, bytes: 8, count: 2 };
    let signal = Signal { remote: to_signals, offset: 0, op: SignalOp::Add, value: 2 };
    assert!(team.leads() && team.rank() == 0 && team.size() == 1);
    // SAFETY: the handles are live, and nothing else uses their memory.
    unsafe {
        put(team, dst, 0, src, 0, 8, 1, DEFER)?;
        put_signal(team, dst, 8, src, 8, 8, to_signals, 0, SignalOp::Add, 1, 1, 0)?;
        put_value(team, dst, 16, 102, 8, 1, 0)?;
        put_list(team, list.as_ptr(), 2, None, 1, 0)?;
        put_strided(team, dst, 40, src, 40, strides, Some(signal), 1, 0)?;
        signal_add(team, to_signals, 0, 4, 1, 0)?;
        signal_set(team, to_signals, 8, 9, 1, 0)?;
        assert_eq!(wait_signal(team, signals, 0, Compare::Ge, 7, FOREVER)?, 7);
        assert_eq!((fetch_add(team, to_signals, 16, 5, 1)?, compare_swap(team, to_signals, 16, 5, 6, 1)?), (0, 5));
        get(team, src, 400, to_signals, 8, 16, 1, 0)?;
        flush(team, peer, ALL_CHANNELS, FOREVER)?;
        barrier(team, group, FOREVER)?;
        team.sync();
        signal_reset(signals, 8)?;
        assert_eq!(signal_read(signals, 8)?, 0);
        assert_eq!(peer_pointer(dst, 8, 8).is_ok(), rank.to_target.path() == Path::Mapped);
    }
    assert_eq!((words(&rank.target, 0, 7), words(&rank.source, 50, 2)), ((100..107).collect(), vec![9, 6]));
    Ok(())
}

#[test]
fn device_operations() -> Result<()> {
    for path in [Path::Mapped, Path::Loopback] {
        // SAFETY: on a CPU each team is one thread.
        unsafe {
            every_operation(Thread, &Alone::new(path)?)?;
            every_operation(Warp::live(), &Alone::new(path)?)?;
            every_operation(Block::live(), &Alone::new(path)?)?;
        }
    }
    Ok(())
}

#[test]
fn settings_statuses_and_probes() -> Result<()> {
    let mut config = Config::from_env()?;
    config.set("PEAL_QUEUE_DEPTH", "64")?;
    (config.device, config.timeout, config.staging, config.listen) = (Device::Cpu, MINUTE, 1 << 20, None);
    config.validate()?;
    let setting: &Setting = Config::settings().iter().find(|setting| setting.name() == "queue_depth").unwrap();
    assert_eq!((config.queue_depth, setting.value(&config)), (64, config.get(&setting.variable())?));
    assert!([setting.help(), &setting.accepts(), &setting.default_value()].iter().all(|text| !text.is_empty()));

    let error = Error::new(Status::from_code(6), "late").during("waiting");
    assert_eq!((error.status().into_result(), error.to_string()), (Err(Status::TimedOut), "waiting: late".into()));
    assert!(Status::of(Ok(())) == Status::Ok && !Status::Busy.describe().is_empty());
    assert!(Compare::from_code(4)?.holds(1, 2) && SignalOp::from_code(1)? == SignalOp::Add);
    assert_eq!((Path::from_code(2).map(Path::name), Path::ALL[0]), (Some("tcp"), Path::Mapped));

    let Capability { kind, name, available, detail, remedy, .. } = peal::probe_path(Path::Mapped, &config);
    assert_eq!((kind, name, available, detail.is_empty(), remedy), (CapabilityKind::Path, "mapped", true, false, None));
    assert!(peal::probe(&config).iter().any(|row| row.kind == CapabilityKind::Feature));
    Ok(())
}

/// What takes a GPU or a NIC is only compiled.
#[expect(dead_code)]
unsafe fn with_hardware(rank: &Alone, stream: *mut std::ffi::c_void) -> Result<Vec<Capability>> {
    let mut options = PoolOptions::default();
    (options.sharing, options.mode, options.release_threshold, options.initial_size) = (Sharing::Fd, Mode::Try, 0, 0);
    let (pool, stream) = (Pool::new(0, &options)?, RawStream::from(stream));
    let _: (Sharing, Option<&str>, RawPool) = (pool.sharing(), pool.why_fallback(), pool.cuda_pool());
    pool.set_release_threshold(1 << 20)?;
    pool.grant(1)?;
    let (address, exported): (u64, Shareable) = (pool.alloc_blocking(8)?, pool.export()?);
    let imported = ImportedPool::new(1, ShareableRef::from(&exported))?;
    // SAFETY: the allocation is this pool's, and is freed after its release.
    let allocation: ImportedAllocation = unsafe { imported.import(&pool.export_allocation(address)?) }?;
    let _: u64 = allocation.address();
    allocation.release()?;
    // SAFETY: the caller passes a live stream of GPU 0, and nothing else uses the memory.
    unsafe {
        pool.revoke(1)?;
        pool.free_blocking(address)?;
        pool.free(pool.alloc(8, stream)?, stream)?;
        rank.to_target.stream_put_signal(0, &rank.source, 0, 8, &rank.to_signals, 0, SignalOp::Set, 1, 0, stream)?;
        rank.signals.stream_wait_signal(0, Compare::Eq, 1, MINUTE, stream)?;
    }
    rank.context.stream_take_failure()?;
    pool.destroy()?;
    peal::self_test(rank.context.config())
}

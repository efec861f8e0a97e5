//! The host's lists: which protocol runs, what arrives, and what is refused.

use std::sync::Arc;

use super::*;
use crate::ListProtocol::{self, Batch, Emulation, PerElement};
use crate::sys::cuda::fake::{Hardware, Machine, Process};
use crate::{Compare, Connection, HostElement, HostGetElement, Import, ListOptions, Region, SignalOp, Status, Strides};

/// The most that one message carries from host memory, and from a GPU's.
const HOST_LIMIT: u64 = 1 << 20;
const GPU_LIMIT: u64 = 8192;

/// A source with a pattern, and a target of zeros.
pub(super) struct Ends {
    pub to: Import,
    pub flag: Import,
    pub peer: Connection,
    pub source: Region,
    pub target: Region,
    pub signal: Region,
    pub contexts: (Context, Context),
}

impl Ends {
    pub fn on_cpu(path: Path, len: u64) -> Self {
        Self::new(pair(path), (false, false), len)
    }

    pub fn on_gpu(path: Path, process: &Arc<Process>, memories: (bool, bool), len: u64) -> Self {
        let config = Config { device: Device::Gpu(0), gdrcopy: Mode::No, ..config(path) };
        let open = || Context::with_driver(&config, process.clone()).unwrap();
        Self::new((open(), open()), memories, len)
    }

    /// `memories` say whether the source and the target are on the GPU.
    pub fn new((a, b): (Context, Context), memories: (bool, bool), len: u64) -> Self {
        let alloc = |context: &Context, on_gpu| if on_gpu { context.alloc(len) } else { context.alloc_host(len) };
        let (source, target) = (alloc(&a, memories.0).unwrap(), alloc(&b, memories.1).unwrap());
        let (signal, peer) = (b.alloc_host(16).unwrap(), a.connect(&b.address()).unwrap());
        source.write(0, &pattern(len as usize, 0)).unwrap();
        let [to, flag] = [&target, &signal].map(|region| peer.import(&region.key().unwrap()).unwrap());
        Self { to, flag, peer, source, target, signal, contexts: (a, b) }
    }

    pub fn element(&self, dst_offset: u64, src_offset: u64, bytes: u64) -> HostElement<'_> {
        HostElement { dst: &self.to, dst_offset, src: &self.source, src_offset, bytes }
    }

    /// Elements of these lengths, with a few bytes between them.
    pub fn list(&self, lengths: &[u64]) -> Vec<HostElement<'_>> {
        let mut end = 0;
        let place = |(nth, &bytes): (u64, &u64)| {
            end += 7 + bytes;
            self.element(end - bytes, end - bytes - nth % 6, bytes)
        };
        (0..).zip(lengths).map(place).collect()
    }

    pub fn signalled(&self) -> ListOptions<'_> {
        ListOptions::default().signal(&self.flag, 8, SignalOp::Add, 1)
    }

    /// Asserts that the target holds these elements and nothing else, and then clears it.
    #[track_caller]
    pub fn take(&self, elements: &[HostElement]) {
        let (mut wanted, source) = (vec![0; self.target.len() as usize], contents(&self.source));
        for &HostElement { dst_offset, src_offset, bytes, .. } in elements {
            let bytes = bytes as usize;
            wanted[dst_offset as usize..][..bytes].copy_from_slice(&source[src_offset as usize..][..bytes]);
        }
        assert!(contents(&self.target) == wanted, "the target holds other bytes");
        self.target.write(0, &vec![0; wanted.len()]).unwrap();
    }

    /// Asserts that the list takes `protocol`, and is whole when its signal shows; and the same of its gets.
    #[track_caller]
    pub fn assert_carries(&self, elements: &[HostElement], forced: Option<ListProtocol>, protocol: ListProtocol) {
        let options = forced.into_iter().fold(self.signalled(), ListOptions::protocol);
        assert_eq!(self.peer.put_list(elements, options).unwrap().protocol, protocol);
        assert_eq!(self.signal.wait_signal(8, Compare::Ne, 0, PATIENCE), Ok(1));
        self.take(elements);
        self.peer.flush(0, PATIENCE).unwrap();
        self.signal.signal_reset(8).unwrap();
        if elements.iter().all(|element| std::ptr::eq(element.src, &self.source)) {
            self.assert_fetches(elements, forced, protocol);
        }
    }

    /// Asserts that the gets between the same ranges take `protocol`, and are whole when their request completes.
    #[track_caller]
    pub fn assert_fetches(&self, elements: &[HostElement], forced: Option<ListProtocol>, protocol: ListProtocol) {
        let (len, landing) = (self.source.len() as usize, &self.source);
        let (theirs, mut wanted) = (pattern(len, 9), vec![0; len]);
        self.target.write(0, &theirs).and_then(|()| landing.write(0, &wanted)).unwrap();
        let gets = elements.iter().map(|&HostElement { dst, dst_offset, src, src_offset, bytes }| {
            let range = |start| start as usize..(start + bytes) as usize;
            wanted[range(src_offset)].copy_from_slice(&theirs[range(dst_offset)]);
            HostGetElement { dst: src, dst_offset: src_offset, src: dst, src_offset: dst_offset, bytes }
        });
        let options = forced.into_iter().fold(ListOptions::default(), ListOptions::protocol);
        let posted = self.peer.get_list(&Vec::from_iter(gets), options).unwrap();
        posted.request.iter().for_each(|request| request.wait(PATIENCE).unwrap());
        assert!(posted.protocol == protocol && contents(landing) == wanted, "{posted:?}");
        self.target.write(0, &vec![0; len]).and_then(|()| landing.write(0, &pattern(len, 0))).unwrap();
    }

    /// Asserts that the list is refused with these words, and that nothing of it arrives.
    #[track_caller]
    pub fn assert_refuses(&self, elements: &[HostElement], options: ListOptions, status: Status, words: &str) {
        let error = self.peer.put_list(elements, options).unwrap_err();
        assert!(error.status() == status && error.to_string().contains(words), "{error:?}");
        self.peer.flush(crate::ALL_CHANNELS, PATIENCE).unwrap();
        assert_eq!(self.signal.signal_read(8), Ok(0));
        self.take(&[]);
    }
}

pub(super) fn fake_process() -> (Machine, Arc<Process>) {
    let machine = Machine::new(Hardware::default());
    let process = machine.process();
    process.define_library_kernels();
    (machine, process)
}

pub(super) fn default_over(path: Path) -> ListProtocol {
    if path == Path::Mapped { Batch } else { Emulation }
}

#[test]
fn each_path_has_its_protocol_and_others_can_be_forced() {
    for path in PATHS {
        let ends = Ends::on_cpu(path, 3 * HOST_LIMIT + 200);
        let list = ends.list(&[0, 1, HOST_LIMIT - 1, 0, 0, HOST_LIMIT, 28, HOST_LIMIT + 1, 0]);
        ends.assert_carries(&list, None, default_over(path));
        for &protocol in ListProtocol::ALL {
            if path == Path::Mapped || protocol == Emulation {
                ends.assert_carries(&list, Some(protocol), protocol);
            } else {
                ends.assert_refuses(&list, ends.signalled().protocol(protocol), Status::Unsupported, "only messages");
            }
        }
    }
}

#[test]
fn every_pair_of_memories_works_on_every_path() {
    let (machine, process) = fake_process();
    for (path, memories) in PATHS.into_iter().flat_map(|path| (0..4).map(move |bits| (path, (bits > 1, bits % 2 == 1))))
    {
        let ends = Ends::on_gpu(path, &process, memories, 700_000);
        let list = ends.list(&[0, 1, GPU_LIMIT - 1, GPU_LIMIT, 0, GPU_LIMIT + 1, 4, 600_001, 0]);
        ends.assert_carries(&list, None, default_over(path));
        if path == Path::Mapped {
            ends.assert_carries(&list, Some(PerElement), PerElement);
            ends.assert_carries(&list, Some(Emulation), Emulation);
        }
    }
    assert_eq!((machine.violations(), process.leaks()), (vec![], vec![]));
}

#[test]
fn a_list_that_mixes_memories_or_paths_falls_back() {
    let (_, process) = fake_process();
    let ends = Ends::on_gpu(Path::Mapped, &process, (false, false), 4096);
    let (on_gpu, queued) = (
        ends.contexts.0.alloc(4096).unwrap(),
        crate::internals::import_queued(&ends.peer, &ends.target.key().unwrap()),
    );
    on_gpu.write(0, &pattern(4096, 0)).unwrap();
    let (plain, other, queued) = (ends.element(0, 5, 100), ends.element(200, 9, 100), queued.unwrap());
    ends.assert_carries(&[plain, HostElement { src: &on_gpu, ..other }], None, PerElement);
    ends.assert_carries(&[plain, HostElement { dst: &queued, ..other }], None, Emulation);
    ends.assert_carries(&[plain, HostElement { dst: &queued, bytes: 0, ..other }], None, Batch);
}

#[test]
fn with_emulation_off_a_path_of_messages_has_no_protocol() {
    for path in PATHS {
        let open = || Context::new(&Config { list_emulation: false, ..config(path) }).unwrap();
        let ends = Ends::new((open(), open()), (false, false), 4096);
        let (list, mut options) = (ends.list(&[10, 20]), ends.signalled());
        if path == Path::Mapped {
            ends.assert_carries(&list, None, Batch);
            options = options.protocol(Emulation);
        }
        ends.assert_refuses(&list, options, Status::Unsupported, "PEAL_LIST_EMULATION is off");
    }
}

/// The link refuses the nth message, which shows whether there was one. The import is mapped, so none would be sent if
/// forcing emulation did nothing.
#[test]
fn emulation_cuts_each_element_at_the_limit_of_a_message() {
    let (_, process) = fake_process();
    for (on_gpu, limit) in [(false, HOST_LIMIT), (true, GPU_LIMIT)] {
        let ends = Ends::on_gpu(Path::Mapped, &process, (on_gpu, false), 5 * limit);
        let list = [ends.element(0, 0, 2 * limit), ends.element(0, 0, 0), ends.element(2 * limit, 0, 2 * limit + 1)];
        for (channel, nth, outcome) in [(0, 6, Ok(())), (1, 5, Err(Status::RemoteAccess))] {
            ends.peer.faults().unwrap().fail_request(nth);
            _ = ends.peer.put_list(&list, ListOptions::default().protocol(Emulation).channel(channel));
            assert_eq!(ends.peer.flush(channel, PATIENCE).map_err(|error| error.status()), outcome, "limit {limit}");
        }
    }
}

#[test]
fn an_invalid_list_sends_nothing() {
    for path in PATHS {
        let (ends, other) = (Ends::on_cpu(path, 4096), Ends::on_cpu(path, 4096));
        let second_peer = ends.contexts.0.connect(&other.contexts.1.address()).unwrap();
        let strangers = second_peer.import(&other.target.key().unwrap()).unwrap();
        let (mut gone, mut revoked) = (ends.contexts.0.alloc(64).unwrap(), ends.contexts.1.alloc(64).unwrap());
        let stale = ends.peer.import(&revoked.key().unwrap()).unwrap();
        gone.deregister().unwrap();
        assert_eq!(revoked.deregister().unwrap_err().status(), Status::Busy);
        let good = ends.element(0, 0, 8);
        for (bad, status) in [
            (ends.element(4089, 0, 8), Status::OutOfRange),
            (ends.element(0, 4097, 0), Status::OutOfRange),
            (ends.element(1, 1, u64::MAX), Status::OutOfRange),
            (HostElement { dst: &strangers, ..good }, Status::InvalidArgument),
            (HostElement { src: &other.source, ..good }, Status::InvalidArgument),
            (HostElement { src: &gone, ..good }, Status::StaleHandle),
            (HostElement { dst: &stale, ..good }, Status::StaleHandle),
        ] {
            // More than the queue holds come before it.
            let list = [vec![good; 100], vec![bad, good]].concat();
            ends.assert_refuses(&list, ends.signalled(), status, "element 100: ");
            let reversed = |&HostElement { dst, dst_offset, src, src_offset, bytes }| HostGetElement {
                dst: src,
                dst_offset: src_offset,
                src: dst,
                src_offset: dst_offset,
                bytes,
            };
            let refused = ends.peer.get_list(&Vec::from_iter(list.iter().map(reversed)), ends.signalled());
            assert_eq!(refused.unwrap_err().status(), status);
            ends.peer.flush(0, PATIENCE).unwrap();
            assert!(contents(&ends.source) == pattern(4096, 0));
        }
        for (signal, offset, status) in [
            (&ends.flag, 4, Status::Misaligned),
            (&ends.flag, 16, Status::OutOfRange),
            (&strangers, 0, Status::InvalidArgument),
            (&stale, 0, Status::StaleHandle),
        ] {
            let options = ListOptions::default().signal(signal, offset, SignalOp::Set, 1);
            ends.assert_refuses(&[good], options, status, "the signal");
        }
        ends.assert_refuses(&[good], ends.signalled().channel(2), Status::BadChannel, "no channel 2");
        ends.assert_carries(&[good], None, default_over(path));
    }
}

#[test]
fn a_list_of_nothing_completes_at_once_and_still_signals() {
    for path in PATHS {
        let ends = Ends::on_cpu(path, 64);
        for list in [vec![], ends.list(&[0, 0, 0])] {
            assert!(ends.peer.put_list(&list, ListOptions::default()).unwrap().request.is_none());
            ends.assert_carries(&list, None, Batch);
        }
    }
}

#[test]
fn lists_longer_than_the_queue_cross_the_wrap_of_its_counters() {
    for start in [(1 << 16) - 100, u32::MAX - 100] {
        let open = || crate::internals::context_with_first_index(&config(Path::Loopback), start).unwrap();
        let ends = Ends::new((open(), open()), (false, false), 20_000);
        ends.peer.faults().unwrap().delay(Duration::from_millis(2));
        let list = ends.list(&[50; 300]);
        let posted = ends.peer.put_list(&list, ListOptions::default().no_immediate_completion()).unwrap();
        assert_eq!((posted.protocol, posted.request.unwrap().wait(PATIENCE)), (Emulation, Ok(())));
        ends.peer.flush(0, PATIENCE).unwrap();
        ends.take(&list);
    }
}

#[test]
fn strided_elements_leave_their_gaps() {
    let (_, process) = fake_process();
    for (path, on_gpu) in PATHS.into_iter().flat_map(|path| [(path, false), (path, true)]) {
        let ends = Ends::on_gpu(path, &process, (on_gpu, on_gpu), 40_000);
        let put = |strides, options| ends.to.put_strided(3, &ends.source, 8, strides, options);
        for (dst_stride, src_stride, bytes, count) in [(64, 4, 4, 200), (9000, 0, 8500, 4), (5, 5, 5, 1000)] {
            let options = ListOptions::default().signal(&ends.flag, 8, SignalOp::Set, bytes);
            let posted = put(Strides { dst_stride, src_stride, bytes, count }, options).unwrap();
            assert_eq!(posted.protocol, default_over(path));
            ends.signal.wait_signal(8, Compare::Eq, bytes, PATIENCE).unwrap();
            let element = |nth| ends.element(3 + nth * dst_stride, 8 + nth * src_stride, bytes);
            ends.take(&(0..count.into()).map(element).collect::<Vec<_>>());
        }
        for (dst_stride, status) in
            [(3, Status::InvalidArgument), (20_000, Status::OutOfRange), (1 << 63, Status::OutOfRange)]
        {
            let strides = Strides { dst_stride, src_stride: 4, bytes: 4, count: 3 };
            assert_eq!(put(strides, ListOptions::default()).unwrap_err().status(), status);
        }
        ends.peer.flush(0, PATIENCE).unwrap();
        ends.take(&[]);
    }
}

#[test]
fn a_list_over_the_limit_is_refused_before_any_element_is_read() {
    let open = || Context::new(&Config { list_length: 3, ..config(Path::Mapped) }).unwrap();
    let ends = Ends::new((open(), open()), (false, false), 4096);
    ends.assert_carries(&ends.list(&[5; 3]), None, Batch);
    ends.assert_refuses(&ends.list(&[5; 4]), ends.signalled(), Status::LimitReached, "PEAL_LIST_LENGTH is 3");
    let garbage = ends.peer.transfer_each(usize::MAX, false, |_| panic!("an element was read"), ends.signalled());
    assert_eq!(garbage.unwrap_err().status(), Status::LimitReached);
}

//! Queues for the model NIC of `benches/gpu`, laid out on the host by the library's own constructors.

use std::array;
use std::ptr::null;

use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags};
use peal_device::internals::failure_log::FailureLog;
use peal_device::internals::queue::{Links, Queue, RESULT_CELLS, Ring, RingFlags, initial_ready_bits, ready_words};
use peal_device::internals::staging::StagingPool;
use peal_device::internals::sys::{Line, Word32, Word64};
use peal_device::internals::wait::{Abort, DeviceContext};
use peal_device::internals::wqe::{Completion, Wqebb, record};
use peal_device::{LocalHandle, RemoteHandle};

const DEPTH: u32 = 1024;
const START: u32 = 0;
const GENERATION: u32 = 1;
const REGION_BYTES: u64 = 1 << 30;

/// `Names` of `model_nic.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Names {
    remote_base: u64,
    local_base: u64,
    remote_key: u32,
    local_key: u32,
    qp_number: u32,
}

/// `Port` of `model_nic.cuh`.
#[repr(C)]
struct Port {
    names: Names,
    slots: *const Wqebb,
    record: *const Word32,
    completion: *const Completion,
}

/// `PealPoster` of `post-peal.cu`: the handles that a posting thread uses.
#[repr(C)]
#[derive(Default)]
struct Handles {
    dst: RemoteHandle,
    src: LocalHandle,
}

/// A peer with one channel on the `mlx5` path, an import from it, and a region to put from.
#[repr(C)]
struct Model {
    queue: Queue,
    context: DeviceContext,
    import: Descriptor,
    region: Descriptor,
    record: Line<Word32>,
    doorbell: Line<Word64>,
    completion: Line<Completion>,
    ready_bits: [Word64; ready_words(DEPTH) as usize],
    results: Line<[Word64; RESULT_CELLS as usize + 1]>,
    slots: [Wqebb; DEPTH as usize],
}

impl Model {
    /// Builds a model that works once it has been copied to `home`, and stores in `port` the addresses that its parts
    /// will have.
    fn new(home: *const Self, on_gpu: bool, timeout_ns: u64, port: &mut Port) -> (Self, Handles) {
        macro_rules! at_home {
            ($field:ident) => {
                home.wrapping_byte_add(std::mem::offset_of!(Self, $field))
            };
        }
        let Names { remote_base, local_base, remote_key, local_key, qp_number } = port.names;
        port.slots = at_home!(slots).cast();
        port.record = at_home!(record).cast();
        port.completion = at_home!(completion).cast();

        let ring = Ring {
            slots: port.slots,
            ready_bits: at_home!(ready_bits).cast(),
            record: port.record,
            doorbell: at_home!(doorbell).cast(),
            depth: DEPTH,
            qp_number,
            flags: RingFlags::empty(),
        };
        let links = Links {
            completion: port.completion,
            activity: null(),
            rank: at_home!(context).cast(),
            credit: null(),
            first_rail: null(),
            peer_inbox: null(),
            results: at_home!(results).cast(),
            results_key: local_key,
        };
        let staging = StagingPool {
            chunks: 0,
            free_words: null(),
            returned: null(),
            words: 0,
            cap: Word32::new(0),
            next_ticket: Word32::new(0),
        };
        let descriptor = |address, key, owner: *const Self, flags| Descriptor {
            address,
            length: REGION_BYTES,
            owner: owner as u64,
            key,
            signal_keys: [key; _],
            gen_flags: gen_flags(GENERATION, flags),
            ..Descriptor::default()
        };
        let model = Self {
            // SAFETY: no thread posts before the model is copied to `home`, where every pointer leads to a part that is
            // initialised for `START`.
            queue: unsafe { Queue::new(ring, links, START) },
            context: DeviceContext {
                timeout_ns,
                heartbeat: null(),
                inbox: null(),
                abort: Abort::new(null()),
                idle_hook: None,
                idle_argument: null(),
                staging,
                failures: FailureLog::new(null()),
            },
            import: descriptor(remote_base, remote_key, at_home!(queue), DescriptorFlags::empty()),
            region: descriptor(
                local_base,
                local_key,
                at_home!(context),
                if on_gpu { DescriptorFlags::empty() } else { DescriptorFlags::CONSUMER_READS },
            ),
            record: Line(Word32::new(record(START))),
            doorbell: Line::default(),
            completion: Line::default(),
            ready_bits: array::from_fn(|word| Word64::new(initial_ready_bits(word as u32, START, DEPTH))),
            results: Line(array::from_fn(|_| Word64::default())),
            slots: array::from_fn(|_| Wqebb::default()),
        };
        model.completion.reset(START);

        let encoder = HandleEncoder { on_gpu, channels: 1, context: 1 };
        let dst = encoder.remote(at_home!(import) as u64, GENERATION);
        (model, Handles { dst, src: encoder.local(at_home!(region) as u64, GENERATION) })
    }
}

#[unsafe(no_mangle)]
extern "C" fn peal_model_bytes() -> usize {
    size_of::<Model>()
}

/// # Safety
/// `image` has room for [`peal_model_bytes`].
#[unsafe(no_mangle)]
unsafe extern "C" fn peal_model_create(
    image: *mut Model,
    home: *const Model,
    timeout_ns: u64,
    port: &mut Port,
    handles: &mut Handles,
) {
    let model;
    (model, *handles) = Model::new(home, true, timeout_ns, port);
    // SAFETY: the caller upholds this function's contract.
    unsafe { image.write_unaligned(model) };
}

#[cfg(test)]
mod tests {
    use peal_device::internals::sys::Order;
    use peal_device::internals::wqe::{Operands, recorded};
    use peal_device::{Status, Thread, put};

    use super::*;

    #[test]
    fn puts_reach_the_port_and_wait_for_its_completions() {
        let names = Names { remote_base: 0x7000, local_base: 0x9000, remote_key: 11, local_key: 12, qp_number: 13 };
        let mut port = Port { names, slots: null(), record: null(), completion: null() };
        let mut home = Box::<Model>::new_uninit();
        let home = home.as_mut_ptr();
        let (model, Handles { dst, src }) = Model::new(home, false, 1_000_000, &mut port);
        // SAFETY: the model stays at `home` until the test ends, and only this thread uses it.
        unsafe {
            home.write(model);
            let post = |number: u32| put(Thread, dst, u64::from(number) * 8, src, u64::from(number) * 8, 8, 0, 0);
            (0..DEPTH).try_for_each(post).unwrap();
            (*port.completion).complete(1);
            post(DEPTH).unwrap();
            assert_eq!(u32::from(recorded((*port.record).load(Order::Relaxed))), DEPTH + 1);

            let wqe = (*port.slots).read().unwrap();
            let header = wqe.header;
            assert_eq!((header.index, header.qp_number), (1024, 13));
            assert_eq!((header.remote_address, header.remote_key), (0x9000, 11));
            assert_eq!(wqe.operands, Operands::Buffer { address: 0xb000, key: 12, bytes: 8 });
            assert_eq!(post(DEPTH + 1), Err(Status::TimedOut));
        }
    }
}

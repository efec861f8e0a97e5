//! With no `std` and no allocator, lays out a GDAKI send queue in static buffers, posts a put, and checks what a
//! ConnectX NIC would read. Had anything needed an allocator, it would not link.
#![no_std]
#![no_main]

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::fmt::{self, Write};
use core::ptr;

use peal::internals::devx::buffers::{QpBuffers, UmemAddr};
use peal::internals::layout::{Blocks, ContextMemory, CpuStore, Id, NicQueue, PeerMemory, QueueSizes};
use peal_device::Thread;
use peal_device::internals::descriptor::{Descriptor, DescriptorFlags};
use peal_device::internals::queue::NicState;
use peal_device::internals::sys::{Word32, Word64};

const SIZES: QueueSizes =
    QueueSizes { channels: 1, queue_depth: 64, regions: 1, imports: 1, staging_words: 0, peers_per_block: 1 };
const QP_NUMBER: u32 = 0x12_3456;
const UMEM_NUMBER: u32 = 0x77;

#[repr(C, align(4096))]
struct Buffer<const LEN: usize>(UnsafeCell<[u8; LEN]>);

// SAFETY: the program has one thread.
unsafe impl<const LEN: usize> Sync for Buffer<LEN> {}

/// The address of a new static buffer of zeros.
macro_rules! buffer {
    ($len:expr) => {{
        static BUFFER: Buffer<{ $len as usize }> = Buffer(UnsafeCell::new([0; $len as usize]));
        BUFFER.0.get() as u64
    }};
}

/// # Safety
/// There are `LEN` bytes at `address`.
unsafe fn bytes_at<const LEN: usize>(address: u64) -> [u8; LEN] {
    // SAFETY: the caller names that many bytes.
    unsafe { ptr::read_volatile(address as *const [u8; LEN]) }
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let for_context = Blocks { local: buffer!(SIZES.context_bytes().local), host: buffer!(SIZES.context_bytes().host) };
    let for_peer = Blocks { local: buffer!(SIZES.peer_bytes().local), host: buffer!(SIZES.peer_bytes().host) };
    let (umem, doorbell, loss_word) = (buffer!(QpBuffers::umem_bytes(1, SIZES.queue_depth)), buffer!(8), buffer!(4));
    let qp = QpBuffers::at(UmemAddr::start_of(UMEM_NUMBER, umem), None, SIZES.queue_depth, 0);

    // The firmware is told where the SQ and its doorbell record are: the record's offset is at byte 0xb8 of CREATE_QP.
    let command = qp.create_qp(1, 2, 3, 0);
    assert_eq!(command[..2], [0x05, 0x00], "the opcode of CREATE_QP");
    assert_eq!(command[0x108..0x10c], UMEM_NUMBER.to_be_bytes(), "the SQ's umem");
    let records = umem + u64::from_be_bytes(command[0xb8..0xc0].try_into().unwrap());

    let id = Id { index: 0, generation: 1 };
    let describe = |address, key| Descriptor { address, length: 0x1000, keys: [key; _], ..Descriptor::default() };
    let nic = NicState {
        flush_wqes: qp.flush_wqes(),
        flush_wqe_count: 1,
        flush_read_count: 1,
        flushes_after_fetch: 0,
        is_lost: loss_word as *const Word32,
    };
    let queue =
        NicQueue { buffers: qp.sq(), doorbell: doorbell as *const Word64, qp_number: QP_NUMBER, results_key: 0, nic };
    // SAFETY: the buffers are zeroed, aligned, static and of the right lengths, and only this thread uses them. A NIC
    // would read the put's source, but posting does not.
    unsafe {
        let context = ContextMemory::new(SIZES, for_context, false, 1);
        let peer = PeerMemory::new(&context, for_peer, 0);
        let Ok(()) = context.start(&CpuStore, 1_000_000_000, None, None);
        let Ok(()) = qp.clear(&CpuStore);
        let Ok(()) = peer.open_for_nic(&CpuStore, 0, [queue].into_iter(), Default::default());
        let Ok(source) =
            context.describe_region(&CpuStore, id, DescriptorFlags::CONSUMER_READS, describe(0xa000, 0xaabb));
        let Ok(target) = peer.describe_import(&CpuStore, id, DescriptorFlags::empty(), describe(0xb000, 0xccdd));
        assert_eq!(peal_device::put(Thread, target, 0x10, source, 0x20, 100, 0, 0), Ok(()));

        let [control, remote, data]: [[u8; 16]; 3] = [0, 16, 32].map(|offset| bytes_at(umem + offset));
        // WQE 0 is an RDMA WRITE on our QP, of three segments, that asks for a CQE.
        assert_eq!(control, *b"\x00\x00\x00\x08\x12\x34\x56\x03\x00\x00\x00\x08\x00\x00\x00\x00");
        assert_eq!(remote, *b"\x00\x00\x00\x00\x00\x00\xb0\x10\x00\x00\xcc\xdd\x00\x00\x00\x00");
        assert_eq!(data, *b"\x00\x00\x00\x64\x00\x00\xaa\xbb\x00\x00\x00\x00\x00\x00\xa0\x20");
        // The second word of the record is the send queue's producer index.
        assert_eq!(bytes_at(records), *b"\x00\x00\x00\x00\x00\x00\x00\x01");
        assert_eq!(bytes_at(doorbell), *b"\x00\x00\x01\x00\x12\x34\x56\x00");
    }
    0
}

#[link(name = "c")]
unsafe extern "C" {
    fn write(fd: c_int, bytes: *const u8, len: usize) -> isize;
    safe fn abort() -> !;
}

struct Stderr;

impl Write for Stderr {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the text has that many bytes.
        if unsafe { write(2, text.as_ptr(), text.len()) } < 0 { Err(fmt::Error) } else { Ok(()) }
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    _ = writeln!(Stderr, "{info}");
    abort()
}

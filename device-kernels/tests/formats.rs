//! The mlx5 formats against literal bytes. The WQEs are those that libmlx5's `ibv_post_send` wrote, in rdma-core 44 and
//! 65, as big-endian words.

use std::ptr::{from_mut, from_ref};

use peal_device::Status;
use peal_device::internals::wqe::{self, Completion, Header, Opcode, Operands, Syndrome, Wqe, WqeFlags, Wqebb};

const QP_NUMBER: u32 = 0x1234;
const LOCAL_ADDRESS: u64 = 0x7f00_0000_1000;
const LOCAL_KEY: u32 = 0xaa03;

const WRITE: &str = "00000008 00123403 00000008 00000000 | 11223344 55667788 deadbeef 00000000 | \
                     00001000 0000aa03 00007f00 00001000 | 00000000 00000000 00000000 00000000";
const WRITE_0: &str = "00000108 00123402 00000000 00000000 | 11223344 55667788 deadbeef 00000000 | \
                       00000000 00000000 00000000 00000000 | 00000000 00000000 00000000 00000000";
const READ: &str = "00000210 00123403 00000080 00000000 | 11223344 55667788 deadbeef 00000000 | \
                    00000040 0000aa03 00007f00 00001000 | 00000000 00000000 00000000 00000000";
const FETCH_ADD: &str = "00000312 00123404 00000008 00000000 | 11223344 55667788 deadbeef 00000000 | \
                         00000000 00000005 00000000 00000000 | 00000008 0000aa03 00007f00 00001000";
const COMPARE_SWAP: &str = "00000411 00123404 00000000 00000000 | 11223344 55667788 deadbeef 00000000 | \
                            00000000 00000009 00000000 00000005 | 00000008 0000aa03 00007f00 00001000";
const INLINE_8: &str = "00000508 00123403 00000000 00000000 | 11223344 55667788 deadbeef 00000000 | \
                        80000008 41424344 45464748 00000000 | 00000000 00000000 00000000 00000000";
const INLINE_28: &str = "00000608 00123404 00000000 00000000 | 11223344 55667788 deadbeef 00000000 | \
                         8000001c 41424344 45464748 494a4b4c | 4d4e4f50 00000000 00000000 00000000";
const INLINE_29: &str = "00000708 00123405 00000000 00000000 | 11223344 55667788 deadbeef 00000000 | \
                         8000001d 41424344 45464748 494a4b4c | 4d4e4f50 00000000 00000000 00000000";

fn bytes(words: &str) -> Vec<u8> {
    let words = words.split_whitespace().filter(|&word| word != "|");
    words.flat_map(|word| u32::from_str_radix(word, 16).unwrap().to_be_bytes()).collect()
}

/// A [`Wqebb`] or a [`Completion`] that holds `words`.
fn holding<T: Default>(words: &str) -> T {
    let mut entry = T::default();
    assert_eq!(size_of::<T>(), 64);
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { from_mut(&mut entry).cast::<[u8; 64]>().write(bytes(words).try_into().unwrap()) };
    entry
}

fn bytes_of<T>(entry: &T) -> [u8; 64] {
    assert_eq!(size_of::<T>(), 64);
    // SAFETY: as in `holding`, and no other thread has the entry.
    unsafe { from_ref(entry).cast::<[u8; 64]>().read() }
}

fn written(request: Wqe) -> [u8; 64] {
    let slot = Wqebb::default();
    // SAFETY: no other thread has the slot.
    unsafe { slot.write(request) };
    bytes_of(&slot)
}

fn parsed(words: &str) -> Option<Wqe> {
    // SAFETY: no other thread has the slot.
    unsafe { holding::<Wqebb>(words).read() }
}

fn request(opcode: Opcode, index: u32, flags: WqeFlags, operands: Operands) -> Wqe {
    let (remote_address, remote_key) = (0x1122_3344_5566_7788, 0xdead_beef);
    Wqe { header: Header { opcode, index, qp_number: QP_NUMBER, flags, remote_address, remote_key }, operands }
}

fn buffer(bytes: u32) -> Operands {
    Operands::Buffer { address: LOCAL_ADDRESS, key: LOCAL_KEY, bytes }
}

fn inline(text: &[u8], bytes: u32) -> Operands {
    let word = |nth: usize| text.chunks(4).nth(nth).map_or(0, |word| u32::from_ne_bytes(word.try_into().unwrap()));
    Operands::Inline { words: std::array::from_fn(word), bytes }
}

fn rows() -> [(Wqe, &'static str); 7] {
    let atomic =
        |operand, compare| Operands::Atomic { operand, compare, result_address: LOCAL_ADDRESS, result_key: LOCAL_KEY };
    [
        (request(Opcode::Write, 0, WqeFlags::SIGNALLED, buffer(4096)), WRITE),
        (request(Opcode::Write, 1, WqeFlags::empty(), Operands::None), WRITE_0),
        (request(Opcode::Read, 2, WqeFlags::FENCE, buffer(64)), READ),
        (request(Opcode::FetchAdd, 3, WqeFlags::SIGNALLED, atomic(5, 0)), FETCH_ADD),
        (request(Opcode::CompareSwap, 4, WqeFlags::empty(), atomic(9, 5)), COMPARE_SWAP),
        (request(Opcode::Write, 5, WqeFlags::empty(), inline(b"ABCDEFGH", 8)), INLINE_8),
        (request(Opcode::Write, 6, WqeFlags::empty(), inline(b"ABCDEFGHIJKLMNOP", 28)), INLINE_28),
    ]
}

#[test]
fn requests_are_written_as_libmlx5_writes_them() {
    for (request, words) in rows() {
        assert_eq!(written(request)[..], bytes(words), "{request:?}");
    }
}

#[test]
fn what_libmlx5_writes_is_read_back() {
    for (request, words) in rows() {
        assert_eq!(parsed(words), Some(request));
    }
    let slot: Wqebb = holding(INLINE_28);
    // SAFETY: the slot holds 28 inline bytes.
    assert_eq!(unsafe { std::slice::from_raw_parts(slot.inline_data(), 17) }, b"ABCDEFGHIJKLMNOP\0");
}

#[test]
fn only_a_short_inline_write_of_this_lap_is_read_as_a_value() {
    // SAFETY: no other thread has the slot.
    let value = |words: &str, index| unsafe { holding::<Wqebb>(words).read_value(index) };
    let of = |bytes| Some((0xdead_beef, 0x1122_3344_5566_7788, u64::from_le_bytes(*b"ABCDEFGH"), bytes));
    let [fenced, signal] =
        ["80", "60"].map(|mode| INLINE_8.replace("00123403 00000000", &format!("00123403 000000{mode}")));
    assert_eq!([value(INLINE_8, 0x1_0005), value(&fenced.replace("80000008", "80000003"), 5)], [of(8), of(3)]);
    assert_eq!([value(INLINE_8, 6), value(&signal, 5)], [None; 2]);
    for (from, to) in [("80000008", "80000009"), ("80000008", "80000000"), ("80000008", "00000008"), ("0508", "0510")] {
        assert_eq!(value(&INLINE_8.replace(from, to), 5), None, "{to}");
    }
}

/// libmlx5 spills them into a second slot. peal posts a pointer to them instead: see `tests/put.rs`.
#[test]
fn twenty_nine_inline_bytes_are_no_request_of_ours() {
    assert_eq!(parsed(INLINE_29), None);
}

#[test]
fn malformed_requests_are_refused() {
    let damage = [
        ("a send", WRITE, "00000008 0012", "0000000a 0012"),
        ("no remote address", WRITE, "00123403", "00123401"),
        ("two buffers", WRITE, "00123403", "00123404"),
        ("a length of 0, which means 2 GiB", WRITE, "00001000 0000aa03", "00000000 0000aa03"),
        ("over 1 GiB", WRITE, "00001000 0000aa03", "40000001 0000aa03"),
        ("an inline read", READ, "00000040", "80000008"),
        ("inline bytes beyond the last segment", INLINE_8, "80000008", "8000000d"),
        ("inline bytes beyond the slot", INLINE_28, "8000001c", "8000001d"),
        ("an atomic with no result", FETCH_ADD, "00123404", "00123403"),
        ("a four-byte result", COMPARE_SWAP, "00000008 0000aa03", "00000004 0000aa03"),
    ];
    for (what, words, good, bad) in damage {
        assert_eq!(parsed(&words.replacen(good, bad, 1)), None, "{what}");
    }
    assert_eq!(parsed(&"00000000 ".repeat(16)), None, "an unused slot");
}

#[test]
fn records_and_indices_keep_sixteen_bits() {
    for head in [1, 2, 3, 4, 5, 6, 7, 9] {
        assert_eq!(wqe::record(head).to_ne_bytes(), [0, 0, 0, head as u8]);
    }
    let wrap = [
        (65534, "0000ffff", "00fffe08 00123403"),
        (65535, "00000000", "00ffff08 00123403"),
        (65536, "00000001", "00000008 00123403"),
        (65537, "00000002", "00000108 00123403"),
    ];
    for (index, record, control) in wrap {
        assert_eq!(written(request(Opcode::Write, index, WqeFlags::empty(), buffer(8)))[..8], bytes(control));
        assert_eq!(wqe::record(index + 1).to_ne_bytes()[..], bytes(record));
        assert_eq!(wqe::recorded(u32::from_ne_bytes(bytes(record).try_into().unwrap())), (index + 1) as u16);
    }
}

/// libmlx5 rings with the first eight bytes of its last WQE, opcode and size included. A publishing thread also rings
/// for WQEs that it never saw, so like the other GPU libraries it sends the same two fields with the next index.
#[test]
fn the_doorbell_is_libmlx5s_with_the_next_index_and_no_opcode_or_size() {
    for (index, libmlx5, ours) in [
        (0, "00000008 00123403", "00000100 00123400"),
        (3, "00000312 00123404", "00000400 00123400"),
        (65535, "00ffff08 00123403", "00000000 00123400"),
    ] {
        assert_eq!(wqe::doorbell(index + 1, QP_NUMBER).to_ne_bytes()[..], bytes(ours));
        let mut fields = bytes(libmlx5);
        (fields[3], fields[7]) = (0, 0);
        assert_eq!(wqe::doorbell(index, QP_NUMBER).to_ne_bytes()[..], fields);
    }
}

/// Bytes 52 to 63: the syndrome is byte 55, the index bytes 60 and 61, and the opcode the high half of byte 63.
fn completion_ending(words: &str) -> String {
    "00000000 ".repeat(13) + words
}

#[test]
fn a_nics_completions_are_understood() {
    let finished = |ending| holding::<Completion>(&completion_ending(ending)).finished();
    assert_eq!(holding::<Completion>(&"ffffffff ".repeat(16)).finished(), Ok(0), "as the host fills a new one");
    assert_eq!(finished("00000000 08001234 0102ab00"), Ok(0x103));
    assert_eq!(finished("00000000 08001234 0102ab01"), Ok(0x103), "the owner bit means nothing");
    assert_eq!(finished("00000000 08001234 ffff0000"), Ok(0));
    for (ending, status) in [
        ("00008813 08001234 000700d0", Status::RemoteAccess),
        ("00008a12 08001234 000700d1", Status::RemoteAccess),
        ("00008115 08001234 000700d0", Status::PeerLost),
        ("00005104 08001234 000700d0", Status::ChannelFailed),
        ("0000f905 08001234 000700d0", Status::ChannelFailed),
    ] {
        assert_eq!(finished(ending).map_err(Syndrome::status), Err(status), "{ending}");
    }
}

#[test]
fn a_software_consumer_writes_completions_as_a_nic_does() {
    let entry = Completion::default();
    let assert_ends = |ending| assert_eq!(bytes_of(&entry)[..], bytes(&completion_ending(ending)));
    entry.reset(0);
    assert_ends("00000000 00000000 ffff00f0");
    entry.complete(0x1_0103);
    assert_ends("00000000 00000000 01020000");
    entry.fail(0x1_0103, Syndrome::REMOTE_ACCESS);
    assert_ends("00000013 00000000 010300d0");
}

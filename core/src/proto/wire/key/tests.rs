use data_encoding::HEXLOWER;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::proto::wire::share::{Chunk, Extent, Handle, Handles, MAX_CHUNKS, MemoryKind};

const WHOLE: Extent = Extent { base: 0x1000, len: 0x180, buffer_id: 8 };

fn key(kind: MemoryKind, handles: Handles) -> Key {
    let share = Share { kind, is_read_only: false, gpu: (!kind.is_host()).then_some([0x99; 16]), handles };
    let owner = Identity { host: 1, process: 2, context: 3 };
    Key { owner, region: 4, secret: 5, length: 0x100, address: 0x1010, flags: KeyFlags::NO_MR, share }
}

fn vmm(extents: &[(u64, u64)], handle: Handle) -> Key {
    let chunk = |(&(base, len), buffer_id)| Chunk { extent: Extent { base, len, buffer_id }, handle };
    key(MemoryKind::Vmm, Handles::Vmm { chunks: extents.iter().zip(8..).map(chunk).collect() })
}

fn two_chunks() -> Key {
    vmm(&[(0x1000, 0x80), (0x1080, 0x100)], Handle::Fd)
}

fn hex(text: &str) -> Vec<u8> {
    HEXLOWER.decode(text.replace(' ', "").as_bytes()).unwrap()
}

#[track_caller]
fn assert_refused(bytes: &[u8], words: &str) {
    let error = Key::decode(bytes).unwrap_err();
    assert!(error.status() == Status::BadKey && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_key_is_these_bytes() {
    let bytes = hex(concat!(
        "504c4b59 0200 a5000000",
        "01000000000000000000000000000000 02000000000000000000000000000000 0300000000000000",
        "04000000 05000000000000000000000000000000 0001000000000000 1010000000000000 02000000",
        "03 00 99999999999999999999999999999999 02 0200",
        "0010000000000000 8000000000000000 0800000000000000 00",
        "8010000000000000 0001000000000000 0900000000000000 00",
        "76ce0aca",
    ));
    assert_eq!(two_chunks().encode(), bytes);
    assert_eq!(Key::decode(&bytes), Ok(two_chunks()));
}

#[test]
fn the_other_shares_are_these_bytes() {
    let (uuid, extent) = ("99".repeat(16), "0010000000000000 8001000000000000 0800000000000000");
    let (aa, bb) = ("aa".repeat(64), "bb".repeat(64));
    let pool = Handles::Pool { extent: WHOLE, pool_id: 12, handle: Handle::Fabric([0xaa; 64]), pointer: [0xbb; 64] };
    let legacy = Handles::Legacy { extent: WHOLE, handle: [0xaa; 64] };
    for (kind, handles, expected) in [
        (
            MemoryKind::Host,
            Handles::File { extent: WHOLE, offset: 0x3000 },
            format!("00 00 04 {extent} 0030000000000000"),
        ),
        (MemoryKind::Pinned, Handles::None { why: "no".into() }, "01 00 00 0200 6e6f".into()),
        (MemoryKind::Device, legacy, format!("02 00 {uuid} 01 {extent} {aa}")),
        (MemoryKind::Pool, pool, format!("04 00 {uuid} 03 {extent} 0c00000000000000 01 {aa} {bb}")),
        (MemoryKind::Managed, Handles::None { why: String::new() }, format!("05 00 {uuid} 00 0000")),
    ] {
        let key = key(kind, handles);
        let bytes = key.encode();
        assert_eq!(bytes[90..bytes.len() - 4], hex(&expected), "{kind}");
        assert_eq!(Key::decode(&bytes), Ok(key));
    }
}

#[test]
fn a_read_only_key_says_so_and_offers_no_handle() {
    let [mut plain, mut shared] = [key(MemoryKind::Host, Handles::None { why: String::new() }), two_chunks()];
    (plain.share.is_read_only, shared.share.is_read_only) = (true, true);
    assert_eq!(plain.encode()[90..95], hex("00 01 00 0000"));
    assert_eq!(Key::decode(&plain.encode()), Ok(plain));
    assert_refused(&shared.encode(), "do not suit");
}

#[test]
fn every_truncation_and_every_flipped_bit_is_refused() {
    let bytes = two_chunks().encode();
    for len in 0..bytes.len() {
        assert_refused(&bytes[..len], "truncated");
    }
    for bit in 0..bytes.len() * 8 {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        // A damaged length can look like a truncation.
        assert_refused(&damaged, if (6..10).contains(&(bit / 8)) { "the key is" } else { "corrupt" });
    }
}

#[test]
fn other_bytes_and_other_versions_are_told_apart() {
    assert_refused(b"some other bytes altogether", "does not start as a peal key does");
    let error = Key::decode(&Envelope { version: 1, ..ENVELOPE }.seal(|_| {})).unwrap_err();
    assert_eq!(error.status(), Status::VersionMismatch);
}

#[test]
fn a_key_that_contradicts_itself_is_refused() {
    let mut mixed = two_chunks();
    let Handles::Vmm { chunks } = &mut mixed.share.handles else { unreachable!() };
    chunks[1].handle = Handle::Fabric([1; 64]);
    for (key, words) in [
        (Key { length: 0, ..two_chunks() }, "empty"),
        (Key { length: u64::MAX, ..two_chunks() }, "end of the address space"),
        (Key { address: 0xfff, ..two_chunks() }, "leaves its allocation"),
        (Key { length: 0x171, ..two_chunks() }, "leaves its allocation"),
        (vmm(&[(0x1000, 0x80), (0x1081, 0x100)], Handle::Fd), "gap"),
        (vmm(&[(0x1000, 0x80), (0x107f, 0x100)], Handle::Fd), "overlap"),
        (vmm(&[(0x1000, u64::MAX)], Handle::Fd), "overlap"),
        (vmm(&[], Handle::Fd), "do not suit"),
        (mixed, "do not suit"),
        (key(MemoryKind::Device, Handles::File { extent: WHOLE, offset: 0x3000 }), "do not suit"),
    ] {
        assert_refused(&key.encode(), words);
    }
    assert!(Key::decode(&Key { length: 0x170, ..two_chunks() }.encode()).is_ok());
}

#[test]
fn the_largest_key_takes_exactly_the_limit() {
    let extents = Vec::from_iter((0..MAX_CHUNKS as u64).map(|index| (0x1000 + index, 1)));
    let key = vmm(&extents, Handle::Fabric([7; 64]));
    let bytes = key.encode();
    assert_eq!(bytes.len(), Key::MAX_LEN);
    assert_eq!(Key::decode(&bytes), Ok(key));
}

#[test]
fn a_long_reason_is_cut_between_characters() {
    let bytes = key(MemoryKind::Host, Handles::None { why: "€".repeat(30_000) }).encode();
    assert_eq!(Key::decode(&bytes).unwrap().share.handles, Handles::None { why: "€".repeat(341) });
}

#[test]
fn debug_output_has_no_secret() {
    assert!(!format!("{:?}", Key { secret: 987_654_321, ..two_chunks() }).contains("987654321"));
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn any_key_survives(
        (host, process, context, region, secret, flags) in any::<(u128, u128, u64, u32, u128, u32)>(),
        lens in vec(1..1_u64 << 40, 1..20),
        base in 0..1_u64 << 60,
        fabric in any::<Option<u8>>(),
    ) {
        let extents =
            Vec::from_iter(lens.iter().scan(base, |next, &len| Some((core::mem::replace(next, *next + len), len))));
        let share = vmm(&extents, fabric.map_or(Handle::Fd, |byte| Handle::Fabric([byte; 64]))).share;
        let owner = Identity { host, process, context };
        let flags = KeyFlags::from_bits_retain(flags);
        let key = Key { owner, region, secret, length: lens.iter().sum(), address: base, flags, share };
        prop_assert_eq!(Key::decode(&key.encode()), Ok(key));
    }

    /// The checksum is right here, so the damage reaches the parser.
    #[test]
    fn a_changed_body_is_refused_or_read_exactly(changes in vec((0..155_usize, 0..6_u8), 1..4), len in 150..160_usize) {
        let mut body = two_chunks().encode()[10..165].to_vec();
        changes.into_iter().for_each(|(index, byte)| body[index] = byte);
        body.resize(len, 0);
        let bytes = ENVELOPE.seal(|out| out.extend(body));
        match Key::decode(&bytes) {
            Ok(key) => prop_assert_eq!(key.encode(), bytes),
            Err(error) => prop_assert_eq!(error.status(), Status::BadKey),
        }
    }
}

//! Random requests around the edges of a region, written by hand to a data stream and checked against a model.

use std::io::{Read, Write};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::strangers::{raw_session_with, reply};
use super::*;
use crate::proto::wire::frame::{Frame, FrameKind};
use crate::proto::wire::key::Key;
use crate::runtime::exports::proof_of;

/// The region is these bytes of a buffer whose others must never change. It starts three past an 8-byte boundary.
const REGION: std::ops::Range<usize> = 67..131;
const BOUNDARY: u64 = 64;
/// A refusal fails its channel, so each request has its own.
const REQUESTS: usize = 200;

/// A request whose `region` is what to flip in the right one's number.
fn request() -> impl Strategy<Value = Frame> {
    use FrameKind::*;
    let kind = select(&[Put, Value, Get, Set, Add, FetchAdd, CompareSwap][..]);
    let region = prop_oneof![8 => Just(0), 1 => select(&[1, 1 << 20, u32::MAX][..])];
    let position = prop_oneof![4 => 0..76_u64, 4 => (0..10_u64).prop_map(|word| word * 8), 1 => u64::MAX - 70..];
    (kind, region, position, 1..70_u64, any::<u64>()).prop_map(|(kind, region, position, size, value)| Frame {
        kind,
        channel: 0,
        region,
        position,
        size: if kind == Value { size % 8 + 1 } else { size },
        value,
    })
}

/// A put may pass an earlier signal, so a get comes between them.
fn in_one_order(requests: &[Frame]) -> Vec<Frame> {
    let get = Frame { kind: FrameKind::Get, channel: 0, region: 0, position: 8, size: 1, value: 0 };
    let with_get = |frame: &Frame| [Some(*frame), matches!(frame.kind, FrameKind::Set | FrameKind::Add).then_some(get)];
    requests.iter().flat_map(with_get).flatten().take(REQUESTS).collect()
}

fn payload(frame: &Frame) -> Vec<u8> {
    pattern(frame.payload_len(), frame.value as u8 as usize)
}

/// Carries a request out on `memory`, and gives the reply that it must get, if any, and its bytes.
fn model(memory: &mut [u8], frame: &Frame) -> Option<(FrameKind, Vec<u8>)> {
    let is_atomic = !matches!(frame.kind, FrameKind::Put | FrameKind::Value | FrameKind::Get);
    let start = frame.position.saturating_add(BOUNDARY) as usize;
    let end = start.saturating_add(if is_atomic { 8 } else { frame.size as usize });
    if frame.region != 0 || start < REGION.start || end > REGION.end || is_atomic && !start.is_multiple_of(8) {
        return Some((FrameKind::Refused, Vec::new()));
    }
    let (old, word) = (memory[start..end].to_vec(), |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().unwrap()));
    let new = match frame.kind {
        FrameKind::Get => return Some((FrameKind::Data, old)),
        FrameKind::Put => payload(frame),
        FrameKind::Add | FrameKind::FetchAdd => word(&old).wrapping_add(frame.value).to_le_bytes().into(),
        FrameKind::CompareSwap if word(&old) != frame.size => old.clone(),
        _ => frame.value.to_le_bytes()[..end - start].into(),
    };
    memory[start..end].copy_from_slice(&new);
    matches!(frame.kind, FrameKind::FetchAdd | FrameKind::CompareSwap).then_some((FrameKind::Old, old))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, max_shrink_iters: 200, ..crate::seeded::config() })]

    #[test]
    fn exactly_the_requests_inside_the_region_are_carried_out(
        requests in vec(request(), REQUESTS),
        cut in 1..200_usize,
    ) {
        let (a, b) = pair(Path::Tcp);
        let buffer = b.alloc(200).unwrap();
        // SAFETY: the buffer outlives the region.
        let region = unsafe { b.register(buffer.as_ptr().add(REGION.start), REGION.len() as u64) }.unwrap();
        let key = Key::decode(&region.key().unwrap()).unwrap();
        let (outbound, mut stream) = raw_session_with(&a, &b, REQUESTS as u32);
        outbound.import(key.region, proof_of(&key.encode())).unwrap();

        let (mut memory, mut wanted, mut bytes) = (vec![0; 200], Vec::new(), Vec::new());
        for (frame, channel) in in_one_order(&requests).iter().zip(0..) {
            wanted.extend(model(&mut memory, frame).map(|answer| (u64::from(channel) + 1, answer)));
            bytes.extend(Frame { channel, region: key.region ^ frame.region, ..*frame }.encode());
            bytes.extend(payload(frame));
        }
        bytes.chunks(cut).for_each(|piece| stream.write_all(piece).unwrap());

        let (mut found, mut finished) = (Vec::new(), 0);
        while finished < REQUESTS as u64 {
            let frame = reply(&mut stream).expect("the connection was closed");
            if frame.kind == FrameKind::Accepted {
                continue;
            }
            let mut answer = vec![0; frame.payload_len()];
            stream.read_exact(&mut answer).unwrap();
            answer.extend((frame.kind == FrameKind::Old).then(|| frame.value.to_le_bytes()).into_iter().flatten());
            found.extend((frame.kind != FrameKind::Done).then_some((frame.position, (frame.kind, answer))));
            finished = frame.position;
        }
        prop_assert_eq!(found, wanted);
        let mut contents = vec![0; 200];
        buffer.read(0, &mut contents).unwrap();
        prop_assert_eq!(contents, memory);
    }
}

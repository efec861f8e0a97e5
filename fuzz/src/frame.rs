//! What a data stream carries: frames, each followed by its payload.

use peal::Status;
use peal::internals::wire::frame::{Frame, FrameKind};

use crate::accepted;

pub fn check(mut input: &[u8]) -> bool {
    while let Some((&bytes, rest)) = input.split_first_chunk() {
        let Some(frame) = accepted(Frame::decode(bytes), &[Status::PeerLost, Status::VersionMismatch]) else {
            return false;
        };
        assert_eq!(frame.encode(), bytes);
        // The proxy's buffers have these sizes.
        let (sizes, payload) = match frame.kind {
            FrameKind::Put => (1..=1 << 20, frame.size),
            FrameKind::Data => (1..=16 << 10, frame.size),
            FrameKind::Get => (1..=16 << 10, 0),
            FrameKind::Value => (1..=8, 0),
            _ => (0..=u64::MAX, 0),
        };
        assert!(sizes.contains(&frame.size) && frame.payload_len() as u64 == payload, "{frame:?}");
        let Some(next) = rest.get(frame.payload_len()..) else { return false };
        input = next;
    }
    input.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |kind| {
        let frame = Frame { kind, channel: 1, region: 2, position: 16, size: 8, value: 3 };
        [&frame.encode()[..], &vec![9; frame.payload_len()]].concat()
    };
    let streams = [
        [FrameKind::Put, FrameKind::Value, FrameKind::Get, FrameKind::Add],
        [FrameKind::Accepted, FrameKind::Data, FrameKind::Old, FrameKind::Refused],
    ];
    streams.map(|kinds| kinds.map(frame).concat()).into()
}

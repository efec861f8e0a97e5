//! A region's key.

use peal::internals::Identity;
use peal::internals::wire::key::Key;
use peal::internals::wire::share::{Chunk, Extent, Handle, Handles, Share};
use peal::{MemoryKind, Status};

use crate::{accepted, assert_read_exactly, resealed};

pub fn check(input: &[u8]) -> bool {
    resealed(input).iter().for_each(|bytes| _ = check_as_it_is(bytes));
    check_as_it_is(input)
}

fn check_as_it_is(input: &[u8]) -> bool {
    let Some(key) = accepted(Key::decode(input), &[Status::BadKey, Status::VersionMismatch]) else { return false };
    assert_read_exactly(input, &key.encode());
    assert!(!format!("{key:?}").contains(char::is_control), "{key:?}");

    // An importer maps the extents side by side, and then trusts the region to lie inside them.
    let range = |start: u64, len: u64| (u128::from(start), u128::from(start) + u128::from(len));
    let (start, end) = range(key.address, key.length);
    assert!(start < end && end <= u64::MAX.into());
    let extents: Vec<_> = key.share.handles.extents().map(|extent| range(extent.base, extent.len)).collect();
    assert!(extents.windows(2).all(|pair| pair[0].1 == pair[1].0) && extents.iter().all(|(start, end)| start < end));
    match (extents.first(), extents.last()) {
        (Some(first), Some(last)) => assert!(first.0 <= start && end <= last.1 && last.1 <= u64::MAX.into()),
        _ => assert!(key.share.handles.method().is_err(), "it offers a way to map nothing"),
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let extent = |base| Extent { base, len: 0x2000, buffer_id: 9 };
    let vmm = |handle| Handles::Vmm { chunks: [0, 0x2000].map(|base| Chunk { extent: extent(base), handle }).into() };
    let pool = |handle| Handles::Pool { extent: extent(0), pool_id: 4, handle, pointer: [5; 64] };
    let shares = [
        (MemoryKind::Managed, Handles::None { why: "it is managed".into() }),
        (MemoryKind::Device, Handles::Legacy { extent: extent(0), handle: [6; 64] }),
        (MemoryKind::Vmm, vmm(Handle::Fd)),
        (MemoryKind::Vmm, vmm(Handle::Fabric([7; 64]))),
        (MemoryKind::Pool, pool(Handle::Fd)),
        (MemoryKind::Pool, pool(Handle::Fabric([7; 64]))),
        (MemoryKind::Host, Handles::File { extent: extent(0), offset: 0x3000 }),
    ];
    let key = |(kind, handles): (MemoryKind, _)| {
        let (owner, gpu) = (Identity { host: 1, process: 2, context: 3 }, (!kind.is_host()).then_some([8; 16]));
        let share = Share { kind, is_read_only: kind == MemoryKind::Managed, gpu, handles };
        Key { owner, region: 1, secret: 2, length: 0x1000, address: 0x1000, flags: Default::default(), share }.encode()
    };
    shares.map(key).into()
}

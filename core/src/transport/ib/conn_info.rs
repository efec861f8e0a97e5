//! What the two ends of a session tell each other, in `Hello::extra` and `Welcome::extra`.

use peal_device::internals::descriptor::MAX_RAILS;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::port::PortAddress;
use crate::proto::config::MOST_CHANNELS;
use crate::{Error, Result, Status};

/// What the other end must know of a queue pair, as it is sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct QpInfo {
    /// The queue pair's number.
    pub number: U32,
    /// The sequence number of its first packet. It is new for each connection, so that late packets are dropped.
    pub psn: U32,
}

/// A first packet sequence number (PSN), which has 24 bits. It is random, so that late packets of an earlier connection
/// are dropped.
pub(crate) fn random_psn() -> U32 {
    (getrandom::u32().unwrap_or_default() & 0xff_ffff).into()
}

/// Eight registered bytes whose value means nothing. An RDMA READ of them flushes earlier writes to the same kind of
/// memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct FlushBuffer {
    /// 0 if there is none.
    pub address: U64,
    pub key: U32,
}

/// The most QPs that a peer can ask for on one rail: one for each channel of its GPU and of its host, and a keepalive.
const MOST_QPS: usize = 2 * MOST_CHANNELS as usize + 1;

/// How a NIC and its GPU order what arrives.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct ConnFlags(u8);

bitflags::bitflags! {
    impl ConnFlags: u8 {
        /// The GPU's own threads see the NIC's writes in order.
        const GPU_ORDERS_WRITES = 1;
        /// Every key of the NIC has relaxed ordering, so any write may pass earlier ones on PCIe.
        const ONLY_RELAXED = 2;
        /// Its QPs can be asked to take reads and writes out of order.
        const OUT_OF_ORDER = 4;
    }
}

/// What a peer must know of one of a context's NICs.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct ConnInfo {
    pub port: PortAddress,
    pub in_host: FlushBuffer,
    pub in_gpu: FlushBuffer,
    pub flags: ConnFlags,
    /// Which of the context's NICs it is.
    pub rail: u8,
}

/// One end of the QPs that leave by one of the initiator's NICs. A hello and its welcome have one for each such NIC.
pub(crate) struct RailInfo {
    pub nic: ConnInfo,
    pub qps: Vec<QpInfo>,
}

impl RailInfo {
    pub fn encode(rails: impl IntoIterator<Item = Self>) -> Vec<u8> {
        let encode =
            |Self { nic, qps }| [nic.as_bytes(), U16::new(qps.len() as u16).as_bytes(), qps.as_bytes()].concat();
        rails.into_iter().flat_map(encode).collect()
    }

    /// Reads at least one, each with at least one QP.
    pub fn decode(mut bytes: &[u8]) -> Result<Vec<Self>> {
        let mut next = || {
            let (nic, rest) = ConnInfo::read_from_prefix(bytes).ok()?;
            let (count, rest) = U16::read_from_prefix(rest).ok()?;
            let (qps, rest) = <[QpInfo]>::ref_from_prefix_with_elems(rest, count.into()).ok()?;
            let is_sound = (1..=MOST_QPS).contains(&qps.len()) && usize::from(nic.rail) < MAX_RAILS;
            is_sound.then(|| bytes = rest).map(|()| Self { nic, qps: qps.into() })
        };
        let rails: Vec<_> = std::iter::from_fn(&mut next).take(MAX_RAILS).collect();
        if rails.is_empty() || !bytes.is_empty() {
            return Err(Error::new(Status::BadAddress, "the peer's description of its NIC is malformed"));
        }
        Ok(rails)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_fixed_and_its_length_is_checked() {
        let port = [&[7; 16][..], b"\0\0\x80\0", b"\x34\x12", &[2, 3, 0, 16]].concat();
        let flush_buffer = b"\0\x10\0\0\0\0\0\0\x05\0\0\0\0\x20\0\0\0\0\0\0\x06\0\0\0";
        let bytes = [&port[..], flush_buffer, &[5, 2], &[1, 0], b"\x11\0\0\0\x22\0\0\0"].concat();
        let rails = RailInfo::decode(&bytes).unwrap();
        let ConnInfo { port, in_host, in_gpu, flags, rail } = rails[0].nic;
        assert_eq!((port.max_message.get(), port.lid.get(), port.mtu, port.responder_depth), (8 << 20, 0x1234, 3, 16));
        assert_eq!((in_host.address.get(), in_gpu.key.get(), rail), (0x1000, 6, 2));
        assert_eq!(flags, ConnFlags::GPU_ORDERS_WRITES | ConnFlags::OUT_OF_ORDER);
        assert_eq!(rails[0].qps, [QpInfo { number: 0x11.into(), psn: 0x22.into() }]);
        assert_eq!(RailInfo::encode(rails), bytes);
        assert!((0..bytes.len()).all(|len| RailInfo::decode(&bytes[..len]).is_err()));
        let counts = [2, 4, 5].map(|count| RailInfo::decode(&bytes.repeat(count)).ok().map(|rails| rails.len()));
        assert_eq!(counts, [Some(2), Some(4), None]);
    }
}

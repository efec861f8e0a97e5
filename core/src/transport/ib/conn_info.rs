//! What the two ends of a session tell each other, in `Hello::extra` and `Welcome::extra`.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::port::PortAddress;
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

/// What a peer must know of a context's NIC. One [`QpInfo`] for each QP follows it.
#[repr(C)]
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct ConnInfo {
    pub port: PortAddress,
    pub in_host: FlushBuffer,
    pub in_gpu: FlushBuffer,
    /// Not 0 if the GPU's own threads see a NIC's writes in order.
    pub gpu_orders_writes: u8,
}

impl ConnInfo {
    pub fn encode(&self, qp_infos: impl Iterator<Item = QpInfo>) -> Vec<u8> {
        [self.as_bytes(), qp_infos.collect::<Vec<_>>().as_bytes()].concat()
    }

    /// Reads the connection info, and the [`QpInfo`] of at least one QP.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[QpInfo])> {
        let parts = Self::read_from_prefix(bytes).ok();
        let parts = parts.and_then(|(conn_info, rest)| Some((conn_info, <[QpInfo]>::ref_from_bytes(rest).ok()?)));
        parts
            .filter(|(_, qp_infos)| !qp_infos.is_empty())
            .ok_or_else(|| Error::new(Status::BadAddress, "the peer's description of its NIC is malformed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_fixed_and_its_length_is_checked() {
        let port = [&[7; 16][..], b"\0\0\x80\0", b"\x34\x12", &[2, 3, 0, 16]].concat();
        let flush_buffer = b"\0\x10\0\0\0\0\0\0\x05\0\0\0\0\x20\0\0\0\0\0\0\x06\0\0\0";
        let bytes = [&port[..], flush_buffer, &[1], b"\x11\0\0\0\x22\0\0\0"].concat();
        let (conn_info, qp_infos) = ConnInfo::decode(&bytes).unwrap();
        let ConnInfo { port, in_host, in_gpu, gpu_orders_writes } = conn_info;
        assert_eq!((port.max_message.get(), port.lid.get(), port.mtu, port.responder_depth), (8 << 20, 0x1234, 3, 16));
        assert_eq!((in_host.address.get(), in_gpu.key.get(), gpu_orders_writes), (0x1000, 6, 1));
        assert_eq!(qp_infos, [QpInfo { number: 0x11.into(), psn: 0x22.into() }]);
        assert_eq!(conn_info.encode(qp_infos.iter().copied()), bytes);
        assert!((0..bytes.len()).all(|len| ConnInfo::decode(&bytes[..len]).is_err()));
    }
}

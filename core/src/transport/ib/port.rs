//! A port, its address, and the route from it to another.

use std::fmt;
use std::net::Ipv6Addr;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::device::IbDevice;
use crate::sys::ibverbs::abi;
use crate::{Config, Error, Result, Status};

const HOP_LIMIT: u8 = 255;

/// What a peer must know of a port, as it is sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct PortAddress {
    /// The global identifier, which on RoCE is an IP address.
    pub gid: [u8; 16],
    /// The longest request, in bytes.
    pub max_message: U32,
    /// The local identifier, on InfiniBand.
    pub lid: U16,
    /// `IBV_LINK_LAYER_*`
    pub link_layer: u8,
    /// `IBV_MTU_*`
    pub mtu: u8,
    /// Not 0 if packets to it need a global header even within its subnet.
    pub needs_global_route: u8,
    /// How many reads and atomics it serves at once on a queue pair.
    pub responder_depth: u8,
}

impl PortAddress {
    /// Whether it is RoCE, not InfiniBand.
    pub fn is_roce(&self) -> bool {
        u32::from(self.link_layer) == abi::LINK_LAYER_ETHERNET
    }

    fn network(&self) -> &'static str {
        match (self.is_roce(), Ipv6Addr::from(self.gid).to_ipv4_mapped()) {
            (false, _) => "InfiniBand",
            (true, Some(_)) => "RoCE over IPv4",
            (true, None) => "RoCE over IPv6",
        }
    }
}

/// An active port, with the settings that its packets carry.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// Counted from 1.
    pub number: u8,
    pub gid_index: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    /// How many reads and atomics it can have under way on a queue pair.
    pub initiator_depth: u8,
    /// A packet is sent again after 4.096 µs times two to this power. Eight such times fit in the `peer_timeout`
    /// setting.
    pub ack_timeout: u8,
    pub address: PortAddress,
}

/// How a queue pair reaches its other end.
#[derive(Clone, Copy)]
pub struct Route {
    /// What `ibv_modify_qp` and `ibv_create_ah` take.
    pub vector: abi::AddressVector,
    /// `IBV_MTU_*`
    pub mtu: u8,
    /// How many reads and atomics may be under way.
    pub read_depth: u8,
    /// The longest request, in bytes.
    pub max_message: u32,
}

fn unusable(why: impl fmt::Display) -> Error {
    Error::new(Status::Unsupported, why)
}

impl Port {
    /// The port that the settings name, or else the first that can be used.
    pub fn choose(device: &IbDevice, config: &Config) -> Result<Self> {
        let count = device.attributes().phys_port_cnt;
        let mut reasons = Vec::new();
        for number in (1..=count).filter(|&number| config.nic_port.is_none_or(|wanted| wanted == u32::from(number))) {
            match Self::open(device, number, config) {
                Ok(port) => return Ok(port),
                Err(why) => reasons.push(format!("port {number}: {why}")),
            }
        }
        if reasons.is_empty() {
            reasons.push(format!("it has no port {}, only {count}", config.nic_port.unwrap_or(1)));
        }
        Err(unusable(reasons.join(", ")))
    }

    fn open(device: &IbDevice, number: u8, config: &Config) -> Result<Self> {
        // SAFETY: the device is open.
        let port = unsafe { device.verbs().query_port(device.raw(), number) }?;
        if port.state != abi::PORT_ACTIVE {
            return Err(unusable("it is not active"));
        }
        let entry = choose_gid(device, number, &port, config.gid_index)?;
        let depth = |most: u32| most.try_into().unwrap_or(1 << 7);
        let address = PortAddress {
            gid: entry.gid,
            max_message: port.max_msg_sz.into(),
            lid: port.lid.into(),
            link_layer: port.link_layer,
            mtu: port.active_mtu as u8,
            needs_global_route: port.flags & abi::QPF_GRH_REQUIRED as u8,
            responder_depth: depth(device.attributes().max_qp_rd_atom),
        };
        Ok(Self {
            number,
            gid_index: entry.gid_index as u8,
            service_level: config.service_level as u8,
            traffic_class: config.traffic_class as u8,
            initiator_depth: depth(device.attributes().max_qp_init_rd_atom),
            ack_timeout: (config.peer_timeout.as_nanos() / (8 * 4096)).max(2).ilog2().min(31) as u8,
            address,
        })
    }

    /// The route to a peer's port. Both ends choose the same MTU.
    pub fn route_to(&self, peer: &PortAddress) -> Result<Route> {
        let ours = &self.address;
        if ours.network() != peer.network() {
            let message = format!("this NIC is on {}, and the peer's on {}", ours.network(), peer.network());
            return Err(Error::new(Status::Unreachable, message));
        }
        let (mtu, read_depth) = (ours.mtu.min(peer.mtu), self.initiator_depth.min(peer.responder_depth));
        let max_message = ours.max_message.get().min(peer.max_message.get());
        if !(abi::MTU_256..=abi::MTU_4096).contains(&mtu.into()) || read_depth == 0 || max_message < 256 {
            return Err(Error::new(Status::Unreachable, "the two NICs have no packet size or read depth in common"));
        }
        let mut vector = abi::AddressVector { sl: self.service_level, port_num: self.number, ..Default::default() };
        if !ours.is_roce() {
            vector.dlid = peer.lid.get();
        }
        let same_subnet = ours.gid[..8] == peer.gid[..8];
        if ours.is_roce() || !same_subnet || ours.needs_global_route | peer.needs_global_route != 0 {
            vector.is_global = 1;
            vector.grh = abi::GlobalRoute {
                dgid: peer.gid,
                flow_label: 0,
                sgid_index: self.gid_index,
                hop_limit: HOP_LIMIT,
                traffic_class: self.traffic_class,
            };
        }
        Ok(Route { vector, mtu, read_depth, max_message })
    }
}

/// On RoCE the best entry is of version 2 and can be routed: IPv4 first, and a link-local address last.
fn choose_gid(device: &IbDevice, number: u8, port: &abi::PortAttributes, wanted: Option<u32>) -> Result<abi::GidEntry> {
    // SAFETY: the device is open.
    let query = |index: u32| unsafe { device.verbs().query_gid(device.raw(), number, index as u8) };
    let is_roce = u32::from(port.link_layer) == abi::LINK_LAYER_ETHERNET;
    if let Some(index) = wanted.or((!is_roce).then_some(0)) {
        let entry = if index < port.gid_tbl_len { query(index)? } else { None };
        return entry.ok_or_else(|| unusable(format_args!("it has no GID at index {index}")));
    }
    // In a container, the entries of other network namespaces fail to be read.
    let entries = (0..port.gid_tbl_len.min(256)).filter_map(|index| query(index).ok().flatten());
    let best = entries.filter(|entry| entry.gid_type == abi::GID_TYPE_ROCE_V2).min_by_key(|entry| {
        let ip = Ipv6Addr::from(entry.gid);
        ip.to_ipv4_mapped().map_or((ip.is_unicast_link_local(), true), |ip| (ip.is_link_local(), false))
    });
    best.ok_or_else(|| unusable("it has no RoCE v2 GID; give its interface an IP address"))
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, gid_index, address, .. } = self;
        write!(f, "port {number}, {}, ", address.network())?;
        if address.is_roce() {
            write!(f, "GID {gid_index} ({})", Ipv6Addr::from(address.gid).to_canonical())
        } else {
            write!(f, "LID {}", address.lid)
        }
    }
}

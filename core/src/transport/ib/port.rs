//! A port, its address, and the route from it to another.

use std::fmt;
use std::net::Ipv6Addr;
use std::time::Duration;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::device::IbDevice;
use crate::proto::config::NIC_TIMEOUT_FACTOR;
use crate::sys::ibverbs::abi;
use crate::{Config, Error, Result, Status};

const HOP_LIMIT: u8 = 255;
/// How often a NIC sends a packet again.
pub(super) const RETRIES: u8 = 7;
/// The entry of an InfiniBand port's GID table that holds its FLID, where routers join subnets.
const FLID_GID_INDEX: u32 = 1;
/// The bit of a partition key that tells a full member from a limited one. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;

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

    /// On InfiniBand, the floating LID by which other subnets reach it, or 0.
    fn flid(&self) -> u16 {
        flid_of(&self.gid)
    }

    /// The prefix of its GID, but for the FLID.
    fn subnet(&self) -> [u8; 6] {
        let [a, b, c, d, _, _, e, f, ..] = self.gid;
        [a, b, c, d, e, f]
    }

    pub(super) fn network(&self) -> &'static str {
        match (self.is_roce(), Ipv6Addr::from(self.gid).to_ipv4_mapped()) {
            (false, _) => "InfiniBand",
            (true, Some(_)) => "RoCE over IPv4",
            (true, None) => "RoCE over IPv6",
        }
    }
}

fn flid_of(gid: &[u8; 16]) -> u16 {
    u16::from_be_bytes([gid[4], gid[5]])
}

/// An active port, with the settings that its packets carry.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// Counted from 1.
    pub number: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub service_level: u8,
    pub traffic_class: u8,
    /// How many reads and atomics it can have under way on a queue pair.
    pub initiator_depth: u8,
    /// A packet is sent again after 4.096 µs times two to this power. The last retry comes no sooner than
    /// [`NIC_TIMEOUT_FACTOR`] times the setting `peer_timeout`.
    pub ack_timeout: u8,
    /// The link's width and speed, as `ibv_port_attr` codes them.
    pub rate: [u8; 2],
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
        let try_ns = (config.peer_timeout * NIC_TIMEOUT_FACTOR).as_nanos() / u128::from(RETRIES);
        Ok(Self {
            number,
            gid_index: entry.gid_index as u8,
            service_level: config.service_level as u8,
            pkey_index: choose_pkey(device, number, &port, config.pkey_index)?,
            traffic_class: match config.traffic_class {
                0 if address.is_roce() => global_traffic_class(device, number).unwrap_or(0),
                class => class as u8,
            },
            rate: [port.active_width, port.active_speed],
            initiator_depth: depth(device.attributes().max_qp_init_rd_atom),
            ack_timeout: try_ns.div_ceil(4096).next_power_of_two().ilog2().min(31) as u8,
            address,
        })
    }

    /// How long the NIC waits for an answer to each try.
    pub fn try_time(&self) -> Duration {
        Duration::from_nanos(4096 << self.ack_timeout)
    }

    /// How long a connect waits for its probe: two tries may be lost.
    pub fn probe_timeout(&self) -> Duration {
        (self.try_time() * 9 / 4).max(Duration::from_secs(2))
    }

    /// When the last retry of a packet has had time to be answered. The NIC gives up most of a try later.
    pub fn link_timeout(&self) -> Duration {
        self.try_time() * RETRIES.into() + self.try_time() / 4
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
        let same_subnet = ours.subnet() == peer.subnet();
        if !ours.is_roce() {
            vector.dlid = if same_subnet || peer.flid() == 0 { peer.lid.get() } else { peer.flid() };
        }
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
    if wanted.is_none()
        && !is_roce
        && FLID_GID_INDEX < port.gid_tbl_len
        && let Some(entry) = query(FLID_GID_INDEX).ok().flatten().filter(|entry| flid_of(&entry.gid) != 0)
    {
        return Ok(entry);
    }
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

/// The first full membership, or else the first limited one. RoCE has one partition.
fn choose_pkey(device: &IbDevice, number: u8, port: &abi::PortAttributes, wanted: Option<u32>) -> Result<u16> {
    // SAFETY: the device is open.
    let query = |index| unsafe { device.verbs().query_pkey(device.raw(), number, index) };
    let find = |bits| {
        (0..port.pkey_tbl_len)
            .find(|&index| query(index).is_ok_and(|key| key & bits == bits && key & !FULL_MEMBER != 0))
    };
    match wanted {
        None | Some(0) if u32::from(port.link_layer) == abi::LINK_LAYER_ETHERNET => Ok(0),
        None => Ok(find(FULL_MEMBER).or_else(|| find(0)).unwrap_or(0)),
        Some(index) if index < port.pkey_tbl_len.into() && query(index as u16)? & !FULL_MEMBER != 0 => Ok(index as u16),
        Some(index) => Err(unusable(format_args!("it has no partition key at index {index}"))),
    }
}

/// The class that an administrator has set for all of a RoCE port's traffic. Firmware commands would bypass it.
fn global_traffic_class(device: &IbDevice, number: u8) -> Option<u8> {
    let rules = std::fs::read_to_string(device.folder().join(format!("tc/{number}/traffic_class"))).ok()?;
    rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, gid_index, address, .. } = self;
        write!(f, "port {number}, {}, ", address.network())?;
        if address.is_roce() {
            write!(f, "GID {gid_index} ({})", Ipv6Addr::from(address.gid).to_canonical())
        } else {
            write!(f, "LID {}", address.lid)
        }?;
        if self.pkey_index != 0 {
            write!(f, ", partition index {}", self.pkey_index)?;
        }
        if self.traffic_class != 0 {
            write!(f, ", traffic class {}", self.traffic_class)?;
        }
        Ok(())
    }
}

//! The settings themselves. One row makes the field, its default, its variable, its check and its help.

use alloc::string::String;
use core::time::Duration;

use super::kind::{
    ContextName, Count, DeviceName, FolderPath, Limit, ListenName, ModeName, NicName, OrAuto, PowerOfTwo, Size, Switch,
    Time, ValueKind,
};
use super::{Device, MOST_CHANNELS, Setting};
use crate::Mode;

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:expr, $kind:expr;)+) => {
        /// The settings of a context, fixed when it is made.
        ///
        /// Start from [`Config::from_env`] or [`Config::default`], and change fields or call [`Config::set`].
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Config {
            $($(#[doc = $help])+ pub $name: $type,)+
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }

        pub(super) static SETTINGS: &[Setting] = &[$(Setting {
            name: stringify!($name),
            help: concat!($($help),+),
            accepts: || $kind.accepts(),
            show: |config| $kind.show(&config.$name),
            is_valid: |config| $kind.allows(&config.$name),
            store: |config, text| {
                config.$name = $kind.parse(text).filter(|value| $kind.allows(value))?;
                Some(())
            },
        },)+];
    };
}

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MILLISECOND: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

settings! {
    /// What the context runs on. `gpu` is the thread's current device, and so is `auto` unless there is no GPU.
    device: Device = Device::Auto, DeviceName;
    /// What peers know the context by. `auto` is the host's name, the process id, and a count of the process's contexts.
    name: Option<String> = None, ContextName;
    /// The most peers that the context connects to, and the most that connect to it. Memory is taken only as they come.
    peers: u32 = 1024, Count(1, 65536);
    /// Channels to each peer. Each has its own queue and its own order.
    channels: u32 = 8, Count(1, MOST_CHANNELS);
    /// Requests that one channel's queue holds.
    queue_depth: u32 = 1024, PowerOfTwo(Count(4, 32768));
    /// The most regions registered at once.
    regions: u32 = 1024, Count(1, 1 << 20);
    /// The most keys imported at once.
    imports: u32 = 16384, Count(1, 1 << 22);
    /// The most requests of the host's lists that are pending or held at once.
    requests: u32 = 1024, Count(1, 1 << 20);
    /// The most elements in one of the host's lists, and in all those that wait to be posted.
    list_length: u32 = 1 << 24, Count(1, u32::MAX);
    /// Host memory that holds outgoing data for the proxy.
    staging: u64 = 16 * MIB, Size(512 * KIB, GIB);
    /// Host memory that holds arrivals until they are applied, for each proxy thread.
    inbox: u64 = 4 * MIB, PowerOfTwo(Size(256 * KIB, 256 * MIB));
    /// How long a post, or the end of a connection, waits for a peer that makes no progress.
    timeout: Duration = Duration::from_secs(10), Time(MILLISECOND, DAY);
    /// How long a connect or an import waits for the peer, and how long a new connection has to show its token.
    connect_timeout: Duration = Duration::from_secs(10), Time(MILLISECOND, DAY);
    /// How long a network link may stay silent before its peer counts as lost. A link between RDMA NICs gets three times as long.
    peer_timeout: Duration = Duration::from_secs(10), Time(Duration::from_secs(1), DAY);
    /// Threads that serve `tcp`, `loopback` and `verbs`. Each connection is served by one of them.
    proxy_threads: u32 = 1, Count(1, 16);
    /// How long an idle proxy spins before it sleeps.
    proxy_spin: Duration = Duration::from_millis(2), Time(Duration::ZERO, DAY);
    /// Whether to reach a peer's memory by loads and stores.
    mapped: Mode = Mode::Try, ModeName;
    /// Whether ranks that share a GPU fence at system scope, as those on two GPUs must. It only costs time.
    system_scope: bool = false, Switch;
    /// Whether queued requests to a context of the same process go by the in-process link.
    loopback: Mode = Mode::Try, ModeName;
    /// Whether the calling threads post to a ConnectX NIC themselves (GDAKI).
    mlx5: Mode = Mode::Try, ModeName;
    /// Whether on `mlx5` the GPU rings the NIC's doorbell itself. Otherwise a CPU thread rings for it.
    gpu_doorbell: Mode = Mode::Try, ModeName;
    /// Whether queued requests go to an RDMA NIC, posted by the proxy through libibverbs.
    verbs: Mode = Mode::Try, ModeName;
    /// Whether queued requests go by TCP. With `no`, the context opens no TCP port.
    tcp: Mode = Mode::Try, ModeName;
    /// Whether the host's lists may go as messages, where no protocol without copies reaches the peer.
    list_emulation: bool = true, Switch;
    /// Whether GPU memory is allocated with a fabric handle, which other hosts of an NVLink domain can map.
    fabric: Mode = Mode::Try, ModeName;
    /// Whether short host copies to and from GPU memory go through GDRCopy.
    gdrcopy: Mode = Mode::Try, ModeName;
    /// Whether GDRCopy is made to map over PCIe where the GPU also has a coherent link.
    gdrcopy_pcie: Mode = Mode::No, ModeName;
    /// Whether GDRCopy's failure to pin a region is logged only at debug level. Nothing else changes.
    quiet_registration: bool = false, Switch;
    /// Whether a mapping of a peer's memory is kept for reuse after its last import is released.
    cache: bool = true, Switch;
    /// The most mappings that the cache keeps.
    cache_entries: Option<u64> = None, Limit::Entries;
    /// The most mapped bytes that the cache keeps.
    cache_bytes: Option<u64> = None, Limit::Bytes;
    /// The RDMA device, or several, over which channels are then spread. `auto` takes the GPU's share of the nearest on PCIe.
    nic: Option<String> = None, OrAuto(NicName);
    /// The NIC's port. `auto` takes the first that is active.
    nic_port: Option<u32> = None, OrAuto(Count(1, 255));
    /// The entry of the port's GID table. `auto` takes 0 on InfiniBand, and a routable RoCE v2 address on Ethernet.
    gid_index: Option<u32> = None, OrAuto(Count(0, 255));
    /// The entry of the port's partition table. `auto` takes the first full membership.
    pkey_index: Option<u32> = None, OrAuto(Count(0, 65535));
    /// The service level of the NIC's packets.
    service_level: u32 = 0, Count(0, 15);
    /// The traffic class of the NIC's packets. On RoCE its upper six bits are the DSCP. 0 takes the class that is set for the port, if one is.
    traffic_class: u32 = 0, Count(0, 255);
    /// Whether a NIC is given GPU memory as a dma-buf. The other way needs the `nvidia-peermem` module.
    dma_buf: Mode = Mode::Try, ModeName;
    /// Whether a NIC writes puts and gets to memory with PCIe relaxed ordering. `try` does for host memory only if `ulimit -l` is unlimited.
    relaxed_ordering: Mode = Mode::Try, ModeName;
    /// Where the TCP listener binds. Unset, it binds loopback until a group finds that it spans hosts.
    listen: Option<String> = None, ListenName;
    /// A folder that containers of one host share. Through a socket there they map each other's memory, though each has
    /// its own network.
    socket_dir: Option<String> = None, FolderPath;
    /// The most connections that have yet to show a token. When more come, the oldest is closed.
    pending_connections: u32 = 64, Count(1, 65536);
}

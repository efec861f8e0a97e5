//! This host's network interfaces, in the order in which peers should try them.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use if_addrs::Interface;
use rustix::net::AddressFamily;

use super::socket::stream_socket;
use crate::{Error, Result};

/// `ETHTOOL_GDRVINFO`
const GET_DRIVER_INFO: u32 = 3;

/// `struct ethtool_drvinfo`
#[repr(C)]
struct DriverInfo {
    command: u32,
    driver: [u8; 32],
    rest: [u8; 160],
}

/// Link-local IPv6 is left out: it means nothing without the peer's own interface number.
fn addresses() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|error| Error::from(error).during("listing network interfaces"))?;
    all.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    Ok(all)
}

/// An address holds only so many endpoints, and each unreachable one costs a peer time. So bridges and dummy devices,
/// of which a container host can have hundreds, come after real links unless they have a gateway.
pub(super) fn best_first() -> Result<Vec<Interface>> {
    let (mut all, socket) = (addresses()?, stream_socket(AddressFamily::UNIX).map_err(std::io::Error::from)?);
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    let has_gateway = |name: &str| {
        let mut rows = routes.lines().map(str::split_whitespace);
        rows.any(|mut row| row.next() == Some(name) && row.nth(1).is_some_and(|gateway| gateway != "00000000"))
    };
    all.sort_by_cached_key(|interface| {
        let is_internal = is_bridge_or_dummy(&socket, &interface.name) && !has_gateway(&interface.name);
        (!interface.is_loopback(), !interface.is_oper_up(), is_internal, interface.ip().is_ipv6())
    });
    Ok(all)
}

/// The addresses that lead to this host, but for loopback.
pub(super) fn own_addresses() -> Vec<IpAddr> {
    addresses().unwrap_or_default().iter().map(Interface::ip).filter(|ip| !ip.is_loopback()).collect()
}

/// Unlike sysfs, a socket answers for this thread's network namespace.
fn is_bridge_or_dummy(socket: &OwnedFd, name: &str) -> bool {
    let mut info = DriverInfo { command: GET_DRIVER_INFO, driver: [0; _], rest: [0; _] };
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)).for_each(|(to, byte)| *to = byte as _);
    let mut request =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut info).cast() } };
    // SAFETY: the request names one `ethtool_drvinfo`, which the call fills. If it fails, the driver stays empty.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut request) };
    info.driver.starts_with(b"bridge\0") || info.driver.starts_with(b"dummy\0")
}

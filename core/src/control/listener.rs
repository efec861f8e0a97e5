//! Listening sockets, and the endpoints by which peers reach them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use if_addrs::Interface;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::link::{Link, Transport};
use crate::config::Listen;
use crate::text::Escaped;
use crate::wire::{Address, Token};
use crate::{Error, Result, Status};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The kernel lowers it to `somaxconn`.
const BACKLOG: i32 = 65535;

pub(super) struct Listener {
    pub socket: OwnedFd,
    transport: Transport,
}

impl Listener {
    /// An abstract socket, and its name. Every user of the host can list the name, so it is no part of the token.
    pub fn unix() -> Result<(Self, Vec<u8>)> {
        let name = format!("peal-{:016x}", u128::from_le_bytes(Token::random()?.0) as u64).into_bytes();
        let open = || -> io::Result<_> {
            let socket = stream_socket(AddressFamily::UNIX)?;
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(&name)?)?;
            net::listen(&socket, BACKLOG)?;
            Ok(Self { socket, transport: Transport::Unix })
        };
        Ok((open()?, name))
    }

    /// The listeners that `listen` asks for, and their endpoints.
    pub fn tcp(listen: Listen<'_>) -> Result<(Vec<Self>, Vec<SocketAddr>)> {
        let addresses = match listen {
            Listen::Address(address) => vec![address],
            Listen::Interface(name) => interface_addresses(name)?.map(|ip| SocketAddr::new(ip, 0)).collect(),
        };
        let (mut listeners, mut endpoints, mut failure) = (Vec::new(), Vec::new(), None);
        for address in addresses.into_iter().take(Address::MAX_ENDPOINTS) {
            match Self::bind(address) {
                Ok((listener, bound)) => {
                    listeners.push(listener);
                    endpoints.extend(reachable_at(bound)?);
                }
                // One address of an interface may not be ready while the others are.
                Err(error) => failure = Some(Error::from(error).during(format_args!("listening on {address}"))),
            }
        }
        match failure {
            Some(error) if listeners.is_empty() => Err(error.during("PEAL_LISTEN")),
            _ => Ok((listeners, endpoints)),
        }
    }

    fn bind(address: SocketAddr) -> io::Result<(Self, SocketAddr)> {
        let socket = match stream_socket(family(address)) {
            Err(Errno::AFNOSUPPORT) if address.is_ipv6() && address.ip().is_unspecified() => {
                return Self::bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
            socket => socket?,
        };
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // A restarted rank can take its fixed port again at once.
        sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok((Self { socket, transport: Transport::Tcp }, bound))
    }

    pub fn accept(&self) -> Result<Link, Errno> {
        let socket = net::accept_with(&self.socket, FLAGS)?;
        if self.transport == Transport::Tcp {
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        Ok(Link::new(socket, self.transport))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Refuses new connections even while a forked child holds the socket.
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

pub(super) fn stream_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None)
}

fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// IPv4 first. Link-local IPv6 is left out: it means nothing without the peer's own interface number.
fn interfaces() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|error| Error::from(error).during("listing network interfaces"))?;
    all.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    all.sort_by_key(|interface| (!interface.is_loopback(), !interface.is_oper_up(), interface.ip().is_ipv6()));
    Ok(all)
}

fn interface_addresses(name: &str) -> Result<impl Iterator<Item = IpAddr>> {
    let all = interfaces()?;
    if !all.iter().any(|interface| interface.name.eq_ignore_ascii_case(name)) {
        let names: std::collections::BTreeSet<_> = all.iter().map(|interface| interface.name.as_str()).collect();
        let (name, names) = (Escaped::new(name), Vec::from_iter(names).join(", "));
        let message = format!("PEAL_LISTEN cannot be \"{name}\": the interfaces that have an address are {names}");
        return Err(Error::new(Status::BadSetting, message));
    }
    Ok(all.into_iter().filter(move |interface| interface.name.eq_ignore_ascii_case(name)).map(|found| found.ip()))
}

/// A wildcard is reached at each address of the host.
fn reachable_at(bound: SocketAddr) -> Result<Vec<SocketAddr>> {
    if !bound.ip().is_unspecified() {
        return Ok(vec![bound]);
    }
    let ips = interfaces()?.into_iter().map(|interface| interface.ip());
    Ok(ips.filter(|ip| ip.is_ipv4() || bound.is_ipv6()).map(|ip| SocketAddr::new(ip, bound.port())).collect())
}

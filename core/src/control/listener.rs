//! Listening sockets, and the endpoints by which peers reach them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, sockopt};

use super::control_socket::{ControlSocket, SocketKind};
use super::folder::{Folder, SocketFile};
use super::interfaces;
use super::socket::{self, stream_socket};
use crate::proto::config::Listen;
use crate::proto::text::Escaped;
use crate::proto::wire::{Address, Token};
use crate::{Error, Result, Status};

/// The kernel lowers it to `somaxconn`.
pub(super) const BACKLOG: i32 = 65535;

/// A name for a context's Unix sockets. Every user of the host can list it, so it is no part of the token.
pub(super) fn new_socket_name() -> Result<String> {
    Ok(format!("peal-{:016x}", u128::from_le_bytes(Token::random()?.0) as u64))
}

pub(super) fn is_socket_name(name: &str) -> bool {
    name.strip_prefix("peal-")
        .is_some_and(|digits| digits.len() == 16 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

pub(super) struct Listener {
    /// Removed before the socket closes, after which another context could remove it as stale.
    _file: Option<SocketFile>,
    pub socket: OwnedFd,
    transport: SocketKind,
}

impl Listener {
    /// An abstract socket.
    pub fn unix(name: &str) -> io::Result<Self> {
        let socket = stream_socket(AddressFamily::UNIX)?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self { _file: None, socket, transport: SocketKind::Unix })
    }

    pub fn in_folder(folder: &Arc<Folder>, name: &str) -> io::Result<Self> {
        let (socket, file) = folder.listen(name)?;
        Ok(Self { _file: Some(file), socket, transport: SocketKind::Unix })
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
        Ok((Self { _file: None, socket, transport: SocketKind::Tcp }, bound))
    }

    pub fn accept(&self) -> Result<ControlSocket, Errno> {
        let socket = socket::accept(&self.socket)?;
        if self.transport == SocketKind::Tcp {
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        Ok(ControlSocket::new(socket, self.transport))
    }
}

pub(super) fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

fn interface_addresses(name: &str) -> Result<impl Iterator<Item = IpAddr>> {
    let all = interfaces::best_first()?;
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
    let ips = interfaces::best_first()?.into_iter().map(|interface| interface.ip());
    Ok(ips.filter(|ip| ip.is_ipv4() || bound.is_ipv6()).map(|ip| SocketAddr::new(ip, bound.port())).collect())
}

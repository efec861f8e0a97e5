//! The value of the `listen` setting.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// Where a TCP listener binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listen<'a> {
    /// The addresses of the network interface with this name.
    Interface(&'a str),
    /// This address, which may be a wildcard. With port 0 the system picks one.
    Address(SocketAddr),
}

impl<'a> Listen<'a> {
    /// Every interface, by IPv4 and IPv6.
    pub const ALL: Self = Self::Address(SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0));
    /// This host alone.
    pub const LOOPBACK: Self = Self::Address(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0));

    /// Reads the setting's text.
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim();
        if let Some(ip) = parse_host(text) {
            return Some(Self::Address(SocketAddr::new(ip, 0)));
        }
        if let Some((host, port)) = text.rsplit_once(':') {
            return Some(Self::Address(SocketAddr::new(parse_host(host.trim())?, port.trim().parse().ok()?)));
        }
        // Linux allows 15 bytes. Digits and dots alone are a mistyped address or a bare port.
        let is_name = text.len() <= 15
            && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"/'\"".contains(&byte))
            && text.bytes().any(|byte| byte.is_ascii_alphabetic());
        is_name.then_some(Self::Interface(text))
    }
}

fn parse_host(text: &str) -> Option<IpAddr> {
    match text.to_ascii_lowercase().as_str() {
        "all" | "*" => Some(Ipv6Addr::UNSPECIFIED.into()),
        "localhost" | "loopback" => Some(Ipv4Addr::LOCALHOST.into()),
        text => text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text).parse().ok(),
    }
}

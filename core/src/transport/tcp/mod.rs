//! The `tcp` path: active messages over a data stream that the control plane opens.

mod link;

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use self::link::TcpLink;
use super::am::{self, ServedPeer};
use super::interface::{Caps, Connecting, Endpoint, Finding, Inbound, Lack, Opening, Provider, Transport};
use crate::proto::error::Attempt;
use crate::proxy::Proxy;
use crate::{Config, Path, control};

pub(super) const PROVIDER: Provider = Provider {
    path: Path::Tcp,
    caps: Caps::ACTIVE_MESSAGES.union(Caps::TCP_LISTENER),
    mode: |config| config.tcp,
    open: |env| Ok(Box::new(TcpTransport { proxy: env.queues.proxy.clone() })),
    probe: |config, _| probe(config),
};

fn probe(config: &Config) -> Finding {
    let remedy = "set PEAL_LISTEN to an interface that is up, or to a free port";
    control::try_listening(config).map_err(|why| Lack::new(why, remedy))?;
    let place = config.listen.as_deref().unwrap_or("this host alone until PEAL_LISTEN is set");
    Ok(format!("queued requests over any network; listens on {place}"))
}

struct TcpTransport {
    proxy: Arc<Proxy>,
}

impl Transport for TcpTransport {
    unsafe fn connect(&self, _slot: u32) -> Attempt<(Vec<u8>, Box<dyn Connecting>)> {
        Ok((Vec::new(), Box::new(TcpConnecting)))
    }

    fn accept(&self, slot: u32, channels: u32, _hello: &[u8]) -> Attempt<(Vec<u8>, Box<dyn Inbound>)> {
        Ok((Vec::new(), Box::new(TcpInbound { proxy: self.proxy.clone(), slot, channels, served: None })))
    }
}

impl fmt::Display for TcpTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a socket for each peer")
    }
}

struct TcpConnecting;

impl Connecting for TcpConnecting {
    fn finish(self: Box<Self>, opening: Opening) -> Attempt<Box<dyn Endpoint>> {
        let link = TcpLink::new(opening.control.open_data_stream()?);
        Ok(am::connect(link, opening)?)
    }
}

struct TcpInbound {
    proxy: Arc<Proxy>,
    slot: u32,
    channels: u32,
    /// `None` until the data stream comes. A session has only one.
    served: Option<ServedPeer>,
}

impl Inbound for TcpInbound {
    fn attach(&mut self, socket: OwnedFd) {
        self.served.get_or_insert_with(|| am::serve(TcpLink::new(socket), &self.proxy, self.slot, self.channels));
    }
}

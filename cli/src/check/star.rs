//! An all-gather over TCP through rank 0, which needs nothing of the network that is being checked.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail, ensure};

use super::launch::Launch;

/// How long the ranks wait for each other to start, and for each step. A large job takes this long to connect.
const TIMEOUT: Duration = Duration::from_secs(120);
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(20);
const GREETING: &str = concat!("peal check ", env!("CARGO_PKG_VERSION"));
const LONGEST_PART: u32 = 16 << 20;
/// In place of a length: the reason why the sender gives up follows.
const FAILURE: u32 = u32::MAX;

pub struct Star {
    rank: u32,
    ranks: u32,
    /// Rank 0's lead to the ranks from 1 on. Another rank's one leads to rank 0.
    links: Vec<TcpStream>,
}

fn framed(part: &[u8]) -> Vec<u8> {
    [&(part.len() as u32).to_le_bytes()[..], part].concat()
}

fn receive(link: &mut TcpStream) -> Result<Vec<u8>> {
    let mut length = [0; 4];
    link.read_exact(&mut length).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => anyhow!("it has been silent for {TIMEOUT:?}"),
        _ => anyhow!("it has ended"),
    })?;
    let length = u32::from_le_bytes(length);
    if length == FAILURE {
        let mut why = String::new();
        // A reset follows the reason if the sender left something unread.
        _ = link.take(4096).read_to_string(&mut why);
        bail!("{}", why.escape_debug());
    }
    ensure!(length <= LONGEST_PART, "it is not `peal check`");
    let mut part = vec![0; length as usize];
    link.read_exact(&mut part)?;
    Ok(part)
}

fn prepare(link: TcpStream, timeout: Duration) -> Result<TcpStream> {
    link.set_nodelay(true).and(link.set_read_timeout(Some(timeout))).and(link.set_write_timeout(Some(timeout)))?;
    Ok(link)
}

fn give_up(link: &mut TcpStream, why: &str) {
    // A rank that has gone needs no reason.
    _ = link.write_all(&[&FAILURE.to_le_bytes(), why.as_bytes()].concat());
}

fn listen((host, port): &(String, u16)) -> Result<TcpListener> {
    // A host's own name often leads to a loopback address on that host alone, so for a name it takes all addresses.
    let candidates: Vec<IpAddr> = match host.parse() {
        Ok(address) => vec![address],
        Err(_) if host == "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
        Err(_) => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let addresses = Vec::from_iter(candidates.into_iter().map(|address| SocketAddr::new(address, *port)));
    TcpListener::bind(&addresses[..])
        .with_context(|| format!("rank 0 cannot listen on {host}, port {port}; see --root"))
}

/// The rank that a new connection says it is. It is told why if it cannot be one of this check's.
fn admit(link: &mut TcpStream, ranks: u32, links: &[Option<TcpStream>]) -> Result<u32> {
    let (greeting, rank, theirs): (String, u32, u32) = serde_json::from_slice(&receive(link)?)?;
    let why = match links.get((rank as usize).wrapping_sub(1)) {
        _ if greeting != GREETING => format!("rank 0 runs {GREETING}, and rank {rank} another release"),
        _ if theirs != ranks => format!("rank 0 was told of {ranks} ranks, and rank {rank} of {theirs}"),
        Some(None) => return Ok(rank),
        _ => format!("there is a rank {rank} already"),
    };
    give_up(link, &why);
    bail!(why)
}

fn await_ranks(launch: &Launch) -> Result<Vec<TcpStream>> {
    let (listener, started, mut has_told) = (listen(&launch.root)?, Instant::now(), false);
    listener.set_nonblocking(true)?;
    let mut links = Vec::from_iter((1..launch.ranks).map(|_| None));
    while let Some(missing) = links.iter().position(Option::is_none) {
        let (missing, (host, port)) = (missing + 1, &launch.root);
        ensure!(started.elapsed() < TIMEOUT, "rank {missing} has not come to {host}, port {port}, in {TIMEOUT:?}");
        match listener.accept() {
            Ok((link, from)) => {
                let mut link = prepare(link, HELLO_TIMEOUT)?;
                match admit(&mut link, launch.ranks, &links) {
                    Ok(rank) => links[rank as usize - 1] = Some(prepare(link, TIMEOUT)?),
                    Err(why) => eprintln!("turning away {from}: {why}"),
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(PAUSE),
            Err(error) => return Err(error).context("accepting a rank"),
        }
        if started.elapsed() > HELLO_TIMEOUT && !std::mem::replace(&mut has_told, true) {
            eprintln!("waiting on {host}, port {port}, for rank {missing} and any later ones");
        }
    }
    Ok(links.into_iter().flatten().collect())
}

fn reach_root(launch: &Launch) -> Result<TcpStream> {
    let ((host, port), started, mut has_told) = (&launch.root, Instant::now(), false);
    let addresses =
        Vec::from_iter((&**host, *port).to_socket_addrs().with_context(|| format!("finding rank 0's host {host:?}"))?);
    loop {
        let mut last_error = ErrorKind::AddrNotAvailable.into();
        let connect =
            |address| TcpStream::connect_timeout(address, HELLO_TIMEOUT).map_err(|error| last_error = error).ok();
        if let Some(link) = addresses.iter().find_map(connect) {
            let mut link = prepare(link, 2 * TIMEOUT)?;
            link.write_all(&framed(&serde_json::to_vec(&(GREETING, launch.rank, launch.ranks))?))?;
            return Ok(link);
        }
        ensure!(started.elapsed() < TIMEOUT, "rank 0 does not answer on {host}, port {port}: {last_error}");
        if launch.rank == 1 && started.elapsed() > HELLO_TIMEOUT && !std::mem::replace(&mut has_told, true) {
            eprintln!("waiting for rank 0 on {host}, port {port}: {last_error}");
        }
        sleep(5 * PAUSE);
    }
}

impl Star {
    pub fn meet(launch: &Launch) -> Result<Self> {
        let links = if launch.rank == 0 { await_ranks(launch)? } else { vec![reach_root(launch)?] };
        Ok(Self { rank: launch.rank, ranks: launch.ranks, links })
    }

    /// Gives rank 0 every rank's part, and the others nothing.
    pub fn gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.rank != 0 {
            // If this fails, the next receive says why.
            _ = self.links[0].write_all(&framed(mine));
            return Ok(Vec::new());
        }
        let theirs = self
            .links
            .iter_mut()
            .zip(1..)
            .map(|(link, rank): (_, u32)| receive(link).with_context(|| format!("rank {rank}")));
        let parts = [Ok(mine.to_vec())].into_iter().chain(theirs).collect::<Result<_>>();
        parts.inspect_err(|why| self.give_up(why))
    }

    /// Gives every rank so many of rank 0's parts.
    pub fn broadcast(&mut self, parts: Vec<Vec<u8>>, count: u32) -> Result<Vec<Vec<u8>>> {
        if self.rank != 0 {
            return (0..count).map(|_| receive(&mut self.links[0]).context("rank 0")).collect();
        }
        let all: Vec<u8> = parts.iter().flat_map(|part| framed(part)).collect();
        // A rank that has gone is found by the next gather.
        self.links.iter_mut().for_each(|link| _ = link.write_all(&all));
        Ok(parts)
    }

    pub fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let parts = self.gather(mine)?;
        self.broadcast(parts, self.ranks)
    }

    /// Tells the other ranks why this one goes no further.
    pub fn give_up(&mut self, why: &anyhow::Error) {
        for link in &mut self.links {
            give_up(link, &format!("{why:#}"));
            _ = link.shutdown(Shutdown::Write);
        }
    }
}

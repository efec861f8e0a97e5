//! A context's NICs, and which channels go by which.
//!
//! A channel leaves by the NIC whose rail is its number modulo [`MAX_RAILS`], modulo the count of NICs. It arrives at the
//! peer's NIC of the same rail, modulo the peer's count.

use std::fmt;
use std::sync::Arc;

use peal_device::internals::descriptor::MAX_RAILS;
use peal_device::internals::sys::split;

use super::conn_info::RailInfo;
use super::domain::IbDomain;
use super::nic::Nic;
use crate::proto::error::Refusal;
use crate::proto::layout::OtherRails;
use crate::sys::cuda::Gpu;
use crate::transport::interface::RemoteAccess;
use crate::transport::memory_domain::rail_of;
use crate::{Config, Error, Result, Status};

#[derive(Clone)]
pub(crate) struct Rails(pub Vec<Arc<IbDomain>>);

impl Rails {
    pub fn new(nics: Vec<Nic>, config: &Config, gpu: Option<&Arc<Gpu>>) -> Result<Self> {
        nics.into_iter()
            .enumerate()
            .map(|(rail, nic)| IbDomain::on(nic, rail, config, gpu))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn of_channel(&self, channel: u32) -> usize {
        rail_of(channel as usize, self.0.len())
    }

    /// How many of so many channels leave by each NIC. NICs that have none are left out.
    pub fn channel_counts(&self, channels: u32) -> impl Iterator<Item = u32> {
        let count = move |rail| (0..channels).filter(|&channel| self.of_channel(channel) == rail).count() as u32;
        (0..self.0.len()).map(count).take_while(|&count| count != 0)
    }

    /// The rail on which to answer a part of a hello.
    pub fn answering(&self, theirs: &RailInfo) -> usize {
        usize::from(theirs.nic.rail) % self.0.len()
    }

    /// Reads a welcome, which must answer each of the QPs that were offered on each rail.
    pub fn read_welcome(
        &self,
        welcome: &[u8],
        offered: impl Iterator<Item = usize>,
    ) -> Result<(Vec<RailInfo>, RailMap)> {
        let theirs = RailInfo::decode(welcome)?;
        if !theirs.iter().map(|rail| rail.qps.len()).eq(offered) || theirs[0].nic.rail != 0 {
            return Err(Error::new(Status::Unreachable, "the peer's queue pairs do not match ours"));
        }
        let arrives_at = |channel| theirs.get(self.of_channel(channel as u32)).map_or(0, |rail| rail.nic.rail.into());
        let map = RailMap { arrives_at: std::array::from_fn(arrives_at), has_rails: theirs.len() > 1 };
        Ok((theirs, map))
    }
}

impl fmt::Display for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|ib| ib.nic.to_string()).collect::<Vec<_>>().join(" and "))
    }
}

/// Which of one peer's NICs each channel arrives at.
#[derive(Clone, Copy)]
pub(crate) struct RailMap {
    arrives_at: [usize; MAX_RAILS],
    has_rails: bool,
}

impl RailMap {
    pub fn other_rails(self) -> OtherRails {
        OtherRails(self.arrives_at.iter().rev().fold(0, |bits, &rail| bits << 1 | u8::from(rail != 0)))
    }

    /// How WQEs name a region for which the peer has granted these rkeys, one for each of its NICs.
    pub fn access(self, address: u64, rkeys: &[u64]) -> Result<RemoteAccess> {
        if self.arrives_at.iter().any(|&rail| rail >= rkeys.len()) {
            return Err(Error::new(Status::BadKey, "the key's owner did not answer with an rkey for each of its NICs"));
        }
        let half = |nth: usize| self.arrives_at.map(|rail| split(rkeys[rail])[nth]);
        Ok(RemoteAccess { address, keys: half(0), signal_keys: half(1), has_rails: self.has_rails })
    }
}

/// The failure of a probe that left by this NIC.
pub(crate) fn no_answer(nic: &Nic, why: impl fmt::Display) -> Refusal {
    Refusal::Skip(Error::new(Status::Unreachable, format_args!("probing the peer's NIC from {nic}: {why}")))
}

//! The transports that one context has opened, and their memory domains.

use std::sync::Arc;

use peal_device::internals::descriptor::MAX_RAILS;

use super::interface::{Caps, Env, Provider, Transport};
use super::memory_domain::{MemoryDomain, Mr, rail_of};
use crate::memory::Registration;
use crate::proto::error::{Attempt, Refusal};
use crate::proxy::NicAtomics;
use crate::{Error, Mode, Path, Result, Status};

/// What became of one provider.
pub(crate) struct TransportEntry {
    pub provider: &'static Provider,
    pub mode: Mode,
    /// The open transport, or why the context lacks it.
    pub transport: Result<Box<dyn Transport>>,
}

pub(crate) struct Transports {
    /// In order of preference.
    entries: Vec<TransportEntry>,
    domains: Vec<Arc<dyn MemoryDomain>>,
}

impl Transports {
    /// Opens each provider as far as its setting asks. It fails if one that is set to `yes` cannot be opened.
    pub fn open(providers: &[&'static Provider], mut env: Env) -> Result<Self> {
        let (config, mut entries) = (env.config, Vec::new());
        for (nth, &provider) in providers.iter().enumerate() {
            let set_to = |provider: &Provider, value| format!("{} is {value}", provider.path.variable());
            let uses_nic = |provider: &Provider| provider.caps.contains(Caps::ZERO_COPY);
            // The NIC paths share one NIC, so a path set to `try` must not choose it ahead of a path set to `yes`.
            let required = providers[nth + 1..].iter().find(|it| uses_nic(it) && (it.mode)(config) == Mode::Yes);
            let mode = (provider.mode)(config);
            let transport = match (mode, required) {
                (Mode::No, _) => Err(Error::new(Status::Unsupported, set_to(provider, "no"))),
                (Mode::Try, Some(other)) if uses_nic(provider) => {
                    Err(Error::new(Status::Unsupported, set_to(other, "yes")))
                }
                (Mode::Try, _) => (provider.open)(&mut env),
                (Mode::Yes, _) => Ok((provider.open)(&mut env).map_err(|why| why.during(set_to(provider, "yes")))?),
            };
            entries.push(TransportEntry { provider, mode, transport });
        }
        Ok(Self { entries, domains: env.domains })
    }

    /// Every provider, in order of preference.
    pub fn entries(&self) -> &[TransportEntry] {
        &self.entries
    }

    pub fn entry(&self, path: Path) -> Option<&TransportEntry> {
        self.entries.iter().find(|entry| entry.provider.path == path)
    }

    /// The first provider that has these capabilities and is not turned off.
    pub fn with(&self, caps: Caps) -> Option<&TransportEntry> {
        self.entries.iter().find(|entry| entry.provider.caps.contains(caps) && entry.mode != Mode::No)
    }

    /// Why regions must not be fabric memory, if a NIC has refused that.
    pub fn why_no_fabric(&self) -> Option<&str> {
        self.domains.iter().find_map(|domain| domain.why_no_fabric())
    }

    /// Registers a region with every domain. A failure is fatal only if a path that needs MRs is set to `yes`.
    ///
    /// # Safety
    /// The MRs are dropped before the registration.
    pub unsafe fn register(&self, memory: &Registration) -> Attempt<Vec<Box<dyn Mr>>> {
        // SAFETY: the caller drops the MRs first.
        let mrs = self.domains.iter().map(|domain| unsafe { domain.register(memory) }).collect::<Result<_>>();
        let required =
            self.entries.iter().rfind(|it| it.provider.caps.contains(Caps::ZERO_COPY) && it.mode == Mode::Yes);
        mrs.map_err(|why| match required {
            Some(entry) => Refusal::Fatal(why.during(format_args!("{} is yes", entry.provider.path.variable()))),
            None => Refusal::Skip(why),
        })
    }

    /// By channel, the lkeys by which the context's WQEs name a region with these MRs, if its threads drive a NIC. A
    /// region has one descriptor for all peers, and no proxy stands between such threads and the NIC to translate a key.
    /// WQEs for a proxy have the first.
    pub fn gdaki_lkeys(&self, mrs: &[Box<dyn Mr>]) -> Option<[u32; MAX_RAILS]> {
        let domains = self.with(Caps::GDAKI)?.transport.as_ref().ok().filter(|_| !mrs.is_empty())?.domains();
        Some(std::array::from_fn(|channel| mrs[domains[rail_of(channel, domains.len())]].lkey()))
    }

    /// Has the first NIC, which makes the atomics of peers that reach it, make those of a peer that does not.
    pub fn nic_atomics(&self) -> Result<Box<dyn NicAtomics>> {
        self.domains.first().ok_or_else(|| Error::new(Status::Unsupported, "it has no NIC"))?.clone().atomics()
    }
}

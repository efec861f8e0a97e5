//! The protocols by which the host carries a list, and the choice among them.

use core::fmt;

use crate::{Error, Path, Result, Status};

/// How the host carries a list or a strided put. The numbers never change, and later releases may add more.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ListProtocol {
    /// One batch, with no copy in between: one launch, a run of mapped copies, or a NIC's requests behind few doorbells.
    Batch = 1,
    /// A put of its own for each element, with no copy in between.
    PerElement = 2,
    /// Messages that the target's proxy applies.
    Emulation = 3,
}

bitflags::bitflags! {
    /// What would move a list's elements if each were a put of its own.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CopyEngines: u8 {
        /// A host thread, between mapped ranges that are both in host memory, or that a kernel cannot both reach.
        const CPU = 1;
        /// A kernel, between mapped ranges of which one is a GPU's.
        const KERNEL = 2;
        /// An RDMA NIC.
        const NIC = 4;
        /// The two proxies, by messages.
        const MESSAGES = 8;
    }
}

/// All that the choice depends on.
#[derive(Clone, Copy, Debug)]
pub struct SelectionInput {
    /// What would move the elements that are not empty.
    pub engines: CopyEngines,
    /// The peer's queued path.
    pub path: Path,
    /// Whether that path has active messages.
    pub has_messages: bool,
    /// The `list_emulation` setting.
    pub may_emulate: bool,
}

impl ListProtocol {
    /// Every protocol, the best first.
    pub const ALL: &[Self] = &[Self::Batch, Self::PerElement, Self::Emulation];

    /// The name, in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Batch => "batch",
            Self::PerElement => "per-element",
            Self::Emulation => "emulation",
        }
    }
}

impl fmt::Display for ListProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl SelectionInput {
    /// Why a protocol cannot carry the list, if it cannot.
    pub fn why_not(&self, protocol: ListProtocol) -> Option<&'static str> {
        use ListProtocol::*;
        match protocol {
            Batch | PerElement if self.engines.contains(CopyEngines::MESSAGES) => {
                Some("an import is not mapped, and the peer's path carries only messages")
            }
            Batch if self.engines.bits().count_ones() > 1 => Some("the elements mix kinds of memory, or paths"),
            Emulation if !self.may_emulate => Some("PEAL_LIST_EMULATION is off"),
            Emulation if !self.has_messages => Some("the peer's path carries no messages"),
            _ => None,
        }
    }

    /// The `forced` protocol, or else the best, if it can carry the list. Only failing allocates.
    pub fn choose(&self, forced: Option<ListProtocol>) -> Result<ListProtocol> {
        let allowed = || ListProtocol::ALL.iter().copied().filter(|&protocol| forced.is_none_or(|it| it == protocol));
        allowed().find(|&protocol| self.why_not(protocol).is_none()).ok_or_else(|| {
            let reason = |protocol| Some(alloc::format!("{protocol}: {}", self.why_not(protocol)?));
            let reasons = allowed().filter_map(reason).collect::<alloc::vec::Vec<_>>().join("; ");
            Error::new(Status::Unsupported, format_args!("no protocol can carry it over {} ({reasons})", self.path))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ListProtocol::*;
    use super::*;

    #[test]
    fn the_choice_follows_the_table() {
        let [cpu, kernel, nic, messages] =
            [CopyEngines::CPU, CopyEngines::KERNEL, CopyEngines::NIC, CopyEngines::MESSAGES];
        // What can be forced, the best first.
        let table: [(_, _, _, &[_]); 11] = [
            (CopyEngines::empty(), Path::Tcp, false, &[Batch, PerElement]),
            (cpu, Path::Loopback, true, &[Batch, PerElement, Emulation]),
            (kernel, Path::Tcp, false, &[Batch, PerElement]),
            (cpu | kernel, Path::Tcp, true, &[PerElement, Emulation]),
            (cpu, Path::Verbs, true, &[Batch, PerElement]),
            (nic, Path::Verbs, true, &[Batch, PerElement]),
            (nic, Path::Mlx5, true, &[Batch, PerElement]),
            (nic | kernel, Path::Verbs, true, &[PerElement]),
            (messages, Path::Tcp, true, &[Emulation]),
            (messages | cpu, Path::Loopback, true, &[Emulation]),
            (messages, Path::Tcp, false, &[]),
        ];
        for (engines, path, may_emulate, usable) in table {
            let selection =
                SelectionInput { engines, path, has_messages: matches!(path, Path::Tcp | Path::Loopback), may_emulate };
            assert_eq!(selection.choose(None).ok(), usable.first().copied(), "{selection:?}");
            for &forced in ListProtocol::ALL {
                let wanted = if usable.contains(&forced) { Ok(forced) } else { Err(Status::Unsupported) };
                let found = selection.choose(Some(forced)).map_err(|error| error.status());
                assert_eq!(found, wanted, "{selection:?}");
            }
        }
    }
}

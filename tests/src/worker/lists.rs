//! The steps of lists, as the host carries them out.

use std::sync::Arc;
use std::time::Duration;

use peal::internals::{context_of, get_each, put_each};
use peal::{HostElement, HostGetElement, Import, ListOptions, PreparedList, Result, SignalOp};
use peal_test_kernels::{Op, RawHandle, Step};

use super::Objects;

/// An element as kernels read it.
#[repr(C)]
#[derive(Clone, Copy)]
struct RawElement {
    dst: RawHandle,
    dst_offset: u64,
    src: RawHandle,
    src_offset: u64,
    bytes: u64,
}

/// The destinations and the sources of a list's elements.
pub struct Prepared {
    pub dst: PreparedList,
    pub src: PreparedList,
    /// Each index once.
    indices: Vec<u32>,
}

fn address(step: &Step) -> u64 {
    step.local.base + step.local.offset.first
}

fn elements(step: &Step) -> &[RawElement] {
    // SAFETY: a case keeps the host's lists in host memory, and leaves them alone while they are in use.
    unsafe { std::slice::from_raw_parts(address(step) as *const RawElement, step.bytes as usize) }
}

/// The options of a step, with the import of its signal if it has one.
pub fn options<'a>(step: &Step, signal: Option<&'a Import>) -> ListOptions<'a> {
    let signalled =
        |options: ListOptions<'a>, import| options.signal(import, step.signal.offset.first, SignalOp::Add, 1);
    signal.into_iter().fold(ListOptions::default().channel(step.channel), signalled)
}

impl Objects {
    pub(super) fn signal_of(&self, step: &Step) -> Option<Arc<Import>> {
        (step.signal.handle[0] != 0).then(|| self.remotes.get(step.signal.handle))
    }

    fn prepare(&self, step: &Step) -> Result<Prepared> {
        let (list, peer) = (self.regions.get(step.local.handle), self.peers.get(step.remote.handle));
        let (imports, regions) = (self.remotes.0.read().unwrap(), self.regions.0.read().unwrap());
        let ends = |is_dst: bool| {
            let end = move |it: &RawElement| {
                if is_dst { (it.dst, it.dst_offset, it.bytes) } else { (it.src, it.src_offset, it.bytes) }
            };
            let pages = elements(step).iter().map(end);
            match is_dst == (step.op == Op::PutList) {
                true => peer.prepare(pages.map(|(handle, offset, bytes)| (&*imports[&handle], offset, bytes))),
                false => {
                    context_of(&list).prepare(pages.map(|(handle, offset, bytes)| (&*regions[&handle], offset, bytes)))
                }
            }
        };
        Ok(Prepared { dst: ends(true)?, src: ends(false)?, indices: (0..step.bytes as u32).rev().collect() })
    }

    pub(super) fn keep_prepared(&self, step: &Step) -> Result<()> {
        self.prepare(step).map(|prepared| _ = self.prepared.add([address(step), 0], prepared))
    }

    /// The lists that were kept for this step, or else new ones.
    pub(super) fn prepared_for(&self, step: &Step) -> Result<Arc<Prepared>> {
        let kept = self.prepared.0.read().unwrap().get(&[address(step), 0]).cloned();
        kept.map_or_else(|| self.prepare(step).map(Arc::new), Ok)
    }

    /// Gives the list's protocol.
    pub(super) fn transfer(&self, step: &Step, turn: u64) -> Result<u64> {
        let (signal, notification) = (self.signal_of(step), step.value.at(turn).to_ne_bytes());
        let mut options = options(step, signal.as_deref());
        if step.value.first != 0 {
            options = options.notification(&notification);
        }
        let posted = if step.mode != 0 {
            let lists = self.prepared_for(step)?;
            lists.dst.transfer(&lists.indices, &lists.src, &lists.indices, options)
        } else {
            let (peer, list) = (self.peers.get(step.remote.handle), elements(step));
            let (imports, regions) = (self.remotes.0.read().unwrap(), self.regions.0.read().unwrap());
            let put = |nth: usize| {
                let RawElement { dst, dst_offset, src, src_offset, bytes } = list[nth];
                Ok(HostElement { dst: &imports[&dst], dst_offset, src: &regions[&src], src_offset, bytes })
            };
            let get = |nth: usize| {
                let RawElement { dst, dst_offset, src, src_offset, bytes } = list[nth];
                Ok(HostGetElement { dst: &regions[&dst], dst_offset, src: &imports[&src], src_offset, bytes })
            };
            match step.op {
                Op::PutList => put_each(&peer, list.len(), put, options),
                _ => get_each(&peer, list.len(), get, options),
            }
        }?;
        if let Some(request) = posted.request.filter(|_| step.other.first != 0) {
            request.wait(Duration::from_nanos(step.other.first))?;
        }
        Ok(posted.protocol as u64)
    }
}

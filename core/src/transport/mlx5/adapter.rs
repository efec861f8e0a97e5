//! A ConnectX NIC that takes firmware commands.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use peal_device::internals::sys::{self, Word64};
use peal_device::internals::wqe;

use super::capabilities::{self, Features};
use crate::proto::devx::command::{Global, PrimaryPath};
use crate::sys::cuda::Gpu;
use crate::sys::ibverbs::Verbs;
use crate::sys::mlx5dv::abi;
use crate::sys::mlx5dv::library::{self, DevxObject, Mlx5Library, OwnedDevx, check, made};
use crate::transport::ib::{ConnFlags, ConnInfo, IbDevice, IbDomain, Nic, Route};
use crate::{Config, Error, Result, Status};

fn unusable<T>(why: &str) -> Result<T> {
    Err(Error::new(Status::Unsupported, why))
}

/// [`Nic::choose`], among the NICs that can serve this path. They serve `verbs` too.
pub(crate) fn choose_nics(verbs: &Arc<dyn Verbs>, config: &Config, gpu: Option<&Gpu>) -> Result<Vec<Nic>> {
    if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        return unusable("peal has barriers for a device's memory only on x86-64 and Arm");
    }
    Nic::choose_with(verbs, config, gpu, |listed| {
        let (library, is_mlx5) = (library::load()?, Cell::new(false));
        let open = |device: DevxObject| {
            // SAFETY: an opener is given a live device.
            unsafe {
                is_mlx5.set((library.is_supported)(device));
                let mut attributes = abi::ContextAttributes { flags: abi::DEVX, comp_mask: 0 };
                if is_mlx5.get() { (library.open_device)(device, &raw mut attributes) } else { std::ptr::null_mut() }
            }
        };
        // SAFETY: `mlx5dv_open_device` gives an ordinary context.
        let opened = unsafe { IbDevice::open_with(verbs, listed, Some(&open)) };
        if !is_mlx5.get() {
            return unusable("it is not a ConnectX NIC");
        }
        let device = opened.map_err(|error| error.during("opening it for firmware commands (DEVX)"))?;
        capabilities::why_unusable(library, &device, config.queue_depth)?.map_or(Ok(()), unusable)?;
        Ok(Nic { is_only_relaxed: capabilities::is_only_relaxed(library, &device)?, ..Nic::on(&device, config)? })
    })
}

/// A NIC, with what each of its queue pairs is made from.
pub(super) struct Adapter {
    pub library: &'static Mlx5Library,
    pub domain_number: u32,
    pub event_queue: u32,
    pub features: Features,
    /// The user access region (UAR): the page of the NIC's registers that holds the doorbell. All queue pairs share it.
    pub uar: abi::Uar,
    uar_object: usize,
    pub conn_info: ConnInfo,
    pub ib: Arc<IbDomain>,
}

impl Adapter {
    /// # Safety
    /// The NIC came from [`choose_nics`].
    pub unsafe fn new(ib: &Arc<IbDomain>) -> Result<Arc<Self>> {
        let (nic, mut conn_info) = (&ib.nic, ib.conn_info);
        let (library, context) = (library::load()?, nic.device().raw().as_ptr());
        let features = Features::of(library, nic)?;
        conn_info.flags.set(ConnFlags::OUT_OF_ORDER, features.has_out_of_order);
        let (mut domain, mut event_queue) = (abi::DvPd::default(), 0);
        let mut objects = abi::Objects { pd: [nic.domain.raw().0, (&raw mut domain) as usize], ..Default::default() };
        // SAFETY: the context and the domain are libmlx5's, and the structures are the header's.
        unsafe {
            check("mlx5dv_init_obj", (library.init_obj)(&raw mut objects, abi::OBJECT_PD.into()))?;
            check("mlx5dv_devx_query_eqn", (library.query_eqn)(context, 0, &raw mut event_queue))?;
            // A write-combining page would need a fence after each doorbell.
            let uar = made("mlx5dv_devx_alloc_uar", (library.alloc_uar)(context, abi::UAR_NOT_CACHED))?;
            let (domain_number, uar_object, ib) = (domain.pdn, uar as usize, ib.clone());
            Ok(Arc::new(Self { library, domain_number, event_queue, features, uar: *uar, uar_object, conn_info, ib }))
        }
    }

    pub fn rail(&self) -> usize {
        self.conn_info.rail.into()
    }

    pub fn context(&self) -> DevxObject {
        self.ib.nic.device().raw().as_ptr()
    }

    /// Rings from the CPU, for a QP whose doorbell record says `head`.
    pub fn ring_doorbell(&self, qp_number: u32, head: u32) {
        // Pairs with the NIC's read of the record.
        sys::fence(true);
        // SAFETY: the register is mapped for as long as the adapter lives.
        unsafe { &*(self.uar.reg_addr as *const Word64) }.store_mmio(wqe::doorbell(head, qp_number));
    }

    /// A route as the firmware takes it. On RoCE, making an address handle has the kernel find the next hop.
    pub fn resolve(&self, route: &Route) -> Result<PrimaryPath> {
        let (mut vector, grh) = (route.vector, route.vector.grh);
        let global = Global {
            gid: grh.dgid,
            source_index: grh.sgid_index,
            hop_limit: grh.hop_limit,
            traffic_class: grh.traffic_class,
        };
        if !self.ib.nic.port.address.is_roce() {
            return Ok(PrimaryPath::InfiniBand { lid: vector.dlid, global: (vector.is_global != 0).then_some(global) });
        }
        // SAFETY: the PD is live, the structures are the header's, and the handle outlives the read of its vector.
        let found = unsafe {
            let raw =
                made("ibv_create_ah", (self.library.create_ah)(self.ib.nic.domain.raw().as_ptr(), &raw mut vector))
                    .map_err(|error| error.during("finding a route to the peer's NIC"))?;
            let (_handle, mut inside) =
                (OwnedDevx { raw, destroy: self.library.destroy_ah }, abi::AddressHandle::default());
            let mut objects = abi::Objects { ah: [raw as usize, (&raw mut inside) as usize], ..Default::default() };
            check("mlx5dv_init_obj", (self.library.init_obj)(&raw mut objects, abi::OBJECT_AH.into()))?;
            *(inside.av as *const abi::DvAv)
        };
        // In `rlid` libmlx5 leaves a UDP source port for RoCE v2, and 0 for v1.
        Ok(PrimaryPath::Roce { mac: found.rmac, udp_source_port: u16::from_be(found.rlid), global })
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ib.nic.fmt(f)?;
        match self.features {
            Features { ooo_sl_mask: Some(mask), .. } => write!(f, ", ooo_sl_mask {mask:#x}")?,
            Features { has_out_of_order: true, .. } => f.write_str(", out-of-order placement")?,
            _ => {}
        }
        if self.features.lag_ports == 0 { Ok(()) } else { write!(f, ", a bond of {} links", self.features.lag_ports) }
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        // SAFETY: the UAR is ours, and each QP on it kept this adapter alive.
        unsafe { (self.library.free_uar)(self.uar_object as *mut _) };
    }
}

//! An open device, and a protection domain on it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Result;
use crate::sys::ibverbs::abi;
use crate::sys::ibverbs::{Listed, ObjectKind, Opener, Raw, Verbs};

/// Destroys one of the library's objects when dropped. An owner lists it before what the object depends on.
pub(crate) struct OwnedVerbs {
    pub verbs: Arc<dyn Verbs>,
    pub raw: Raw,
    kind: ObjectKind,
}

impl OwnedVerbs {
    pub fn new(verbs: &Arc<dyn Verbs>, kind: ObjectKind, raw: Raw) -> Self {
        Self { verbs: verbs.clone(), raw, kind }
    }
}

impl Drop for OwnedVerbs {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and whatever depended on it kept its owner alive.
        if let Err(error) = unsafe { self.verbs.destroy(self.kind, self.raw) } {
            log::warn!("{error}");
        }
    }
}

/// An open RDMA device.
pub struct IbDevice {
    context: OwnedVerbs,
    listed: Listed,
    attributes: abi::DeviceAttributes,
}

impl IbDevice {
    /// Opens a device.
    pub fn open(verbs: &Arc<dyn Verbs>, listed: &Listed) -> Result<Arc<Self>> {
        // SAFETY: there is no opener.
        unsafe { Self::open_with(verbs, listed, None) }
    }

    /// Opens it with another function, such as `mlx5dv_open_device`.
    ///
    /// # Safety
    /// The opener does what [`Opener`] says, and `ibv_close_device` closes what it gives.
    pub unsafe fn open_with(verbs: &Arc<dyn Verbs>, listed: &Listed, opener: Option<Opener<'_>>) -> Result<Arc<Self>> {
        // SAFETY: the opener, if any, gives an `ibv_context` that `ibv_close_device` closes, or null.
        let context = OwnedVerbs::new(verbs, ObjectKind::Context, unsafe { verbs.open(&listed.name, opener) }?);
        // SAFETY: it was just opened.
        let attributes = unsafe { verbs.query_device(context.raw) }?;
        Ok(Arc::new(Self { context, listed: listed.clone(), attributes }))
    }

    /// The library that it was opened with.
    pub fn verbs(&self) -> &Arc<dyn Verbs> {
        &self.context.verbs
    }

    /// Its `ibv_context`.
    pub fn raw(&self) -> Raw {
        self.context.raw
    }

    /// Such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.listed.name
    }

    /// Its folder in sysfs.
    pub fn folder(&self) -> &Path {
        &self.listed.folder
    }

    /// The folder of its Data Direct device, if it has one.
    pub fn data_direct_device(&self) -> Option<PathBuf> {
        // SAFETY: the device is open.
        unsafe { self.verbs().data_direct_device(self.raw()) }
    }

    /// Its limits.
    pub fn attributes(&self) -> &abi::DeviceAttributes {
        &self.attributes
    }
}

impl fmt::Debug for IbDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A protection domain (PD): its QPs reach its MRs, and no others.
pub struct Domain {
    domain: OwnedVerbs,
    device: Arc<IbDevice>,
}

impl Domain {
    /// A new one.
    pub fn new(device: &Arc<IbDevice>) -> Result<Arc<Self>> {
        // SAFETY: the device is open.
        let raw = unsafe { device.verbs().alloc_domain(device.raw()) }?;
        Ok(Arc::new(Self { domain: OwnedVerbs::new(device.verbs(), ObjectKind::Domain, raw), device: device.clone() }))
    }

    /// Its `ibv_pd`.
    pub fn raw(&self) -> Raw {
        self.domain.raw
    }

    /// Its device.
    pub fn device(&self) -> &Arc<IbDevice> {
        &self.device
    }
}

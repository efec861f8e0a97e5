//! GDRCopy: short copies between host and GPU memory by the CPU's own loads and stores, with no driver call.

mod api;
mod barrier;
mod library;
mod pinned;
mod qualify;
mod select;
pub mod stand_in;

use std::path::Path;
use std::sync::Arc;

pub use pinned::{GpuRange, Pinned};
pub use qualify::{Backend, GdrAttribute, GdrRuntime, qualify_stream_ordered};
pub use select::{PinKind, ShortCopy};

use self::api::Api;
use self::library::GdrLibrary;
use crate::{Error, Mode, Result, Status};

/// The name that the dynamic linker finds GDRCopy by.
const SONAME: &str = "libgdrapi.so.2";

/// An open library. Pins share it, so it closes after the last of them.
struct GdrSession {
    api: Box<dyn Api>,
    runtime: GdrRuntime,
    pcie: Mode,
}

/// GDRCopy, or the reason why it is not in use.
pub struct Gdr {
    mode: Mode,
    session: Result<Arc<GdrSession>>,
}

impl Gdr {
    /// Opens the system's GDRCopy. `pcie` asks for mappings over PCIe on a machine that also has a coherent link.
    ///
    /// Under [`Mode::Try`] a library that is missing or does not open is no error: see [`Gdr::runtime`].
    pub fn open(mode: Mode, pcie: Mode) -> Result<Self> {
        // SAFETY: a library of this name has the interface of GDRCopy 2.
        unsafe { Self::open_at(Path::new(SONAME), mode, pcie) }
    }

    /// [`Gdr::open`] with the library at `path`.
    ///
    /// # Safety
    /// If a library is there, it must be sound to load, and its `gdr_` symbols must be those of GDRCopy 2.
    pub unsafe fn open_at(path: &Path, mode: Mode, pcie: Mode) -> Result<Self> {
        let library = match mode {
            Mode::No => Err(Error::new(Status::Unsupported, "GDRCopy is turned off")),
            // SAFETY: a library at `path` is sound to load, and has the symbols of GDRCopy 2.
            Mode::Try | Mode::Yes => unsafe { GdrLibrary::open(path) },
        };
        let session = match library {
            Ok(library) if pcie == Mode::Yes && !library.can_force_pcie() => {
                let message = "forcing PCIe needs gdr_pin_buffer_v2, from GDRCopy 2.5 or later";
                return Err(Error::new(Status::BadSetting, message));
            }
            Ok(library) => Ok(Arc::new(GdrSession { runtime: library.runtime(), api: Box::new(library), pcie })),
            Err(error) if mode == Mode::Yes => return Err(error),
            Err(error) => {
                log::debug!("{error}");
                Err(error)
            }
        };
        Ok(Self { mode, session })
    }

    /// What the library says of itself, or why there is none.
    pub fn runtime(&self) -> Result<GdrRuntime> {
        Ok(self.session()?.runtime)
    }

    /// Maps `range` for the CPU. A failure is logged as an error, or at debug level if `quiet`.
    ///
    /// # Safety
    /// `range` must be GPU memory that the caller may read and write until the result is dropped.
    pub unsafe fn pin(&self, range: &GpuRange, quiet: bool) -> Result<Pinned> {
        let level = if quiet { log::Level::Debug } else { log::Level::Error };
        Pinned::new(self.session()?, range).inspect_err(|error| log::log!(level, "{error}"))
    }

    fn session(&self) -> Result<&Arc<GdrSession>> {
        self.session.as_ref().map_err(Error::clone)
    }
}

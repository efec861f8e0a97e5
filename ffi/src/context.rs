//! Contexts.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use peal::{Config, Context, Error, Result, Status};
use peal_device::internals::descriptor::LAYOUT;

use crate::boundary::{c_string, copy_out, copy_text_out, create, destroy, guard, text};
use crate::config::peal_config_t;

/// One rank: a GPU, or the CPU. A process may hold several. Any threads may use it at once.
pub struct peal_context_t(pub(crate) Context, pub(crate) CString);

/// Makes a context, on the thread's current GPU unless `config` names a device. A null `config` means the defaults and
/// the environment's `PEAL_` variables. It may wait for running kernels. End it with `peal_context_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_create(
    config: Option<&peal_config_t>,
    context: Option<&mut MaybeUninit<Option<Box<peal_context_t>>>>,
) -> Status {
    create("context", context, || new_context(config))
}

/// What `peal_context_create` expands to in C. It gives `PEAL_VERSION_MISMATCH` unless the header's `PEAL_VERSION` and
/// `PEAL_LAYOUT` fit this library: the same layout, the same major version, and before 1.0 the same minor one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_create_checked(
    version: *const c_char,
    layout: u32,
    config: Option<&peal_config_t>,
    context: Option<&mut MaybeUninit<Option<Box<peal_context_t>>>>,
) -> Status {
    create("context", context, || {
        // SAFETY: `version` is null, or a C string.
        let (theirs, ours) = (unsafe { text("version", version) }?, env!("CARGO_PKG_VERSION"));
        let parts = if ours.starts_with("0.") { 2 } else { 1 };
        if layout != LAYOUT || !theirs.split('.').take(parts).eq(ours.split('.').take(parts)) {
            return Err(Error::new(
                Status::VersionMismatch,
                format_args!(
                    "this program was built with peal.h {theirs} (layout {layout}) but runs with libpeal {ours} \
                     (layout {LAYOUT}); rebuild it with this library's header"
                ),
            ));
        }
        new_context(config)
    })
}

fn new_context(config: Option<&peal_config_t>) -> Result<peal_context_t> {
    let config = config.map_or_else(Config::from_env, |config| Ok(config.0.clone()))?;
    let context = Context::new(&config)?;
    let name = c_string(context.name());
    Ok(peal_context_t(context, name))
}

/// Ends a context, once every kernel that holds one of its handles has ended. Its regions, connections and imports
/// must still be destroyed, before or after; its memory goes with the last of them. It may wait for running kernels.
/// It delivers what was posted on the connections that are left, and fails as `peal_connection_destroy` does. It also
/// returns a stream's failure that `peal_stream_take_failure` has not.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_destroy(context: Option<Box<peal_context_t>>) -> Status {
    destroy(context, |context| context.0.destroy())
}

/// Gives the CUDA ordinal of the context's GPU, or -1 if it runs on the CPU.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_gpu_ordinal(
    context: Option<&peal_context_t>,
    ordinal: Option<&mut MaybeUninit<i32>>,
) -> Status {
    guard(|| {
        required!(ordinal).write(required!(context).0.gpu_ordinal().map_or(-1, u32::cast_signed));
        Ok(())
    })
}

/// Copies out the bytes that another context passes to `peal_connect`. Their size is variable. They hold a secret
/// token, and are of use for as long as the context lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_address(
    context: Option<&peal_context_t>,
    buffer: *mut c_void,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    // SAFETY: `buffer` is null, or has `capacity` writable bytes.
    guard(|| unsafe { copy_out(&required!(context).0.address(), buffer.cast(), capacity, size) })
}

/// Copies out the same address as a string of one line, for a file, a variable or a terminal. Its size is variable, and
/// counts the final zero. `peal_connect` takes it as pasted, in any letter case and with stray spaces or line breaks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_context_address_text(
    context: Option<&peal_context_t>,
    buffer: *mut c_char,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    // SAFETY: `buffer` is null, or has `capacity` writable bytes.
    guard(|| unsafe { copy_text_out(&required!(context).0.address_text(), buffer, capacity, size) })
}

/// Makes each of the context's waits, running or later, in kernels and on the host, return `PEAL_ABORTED`, until
/// `peal_context_resume_waits`. A post that was waiting fails its channel.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_abort_waits(context: Option<&peal_context_t>) -> Status {
    guard(|| required!(context).0.abort_waits())
}

/// Lets waits wait again after `peal_context_abort_waits`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_context_resume_waits(context: Option<&peal_context_t>) -> Status {
    guard(|| required!(context).0.resume_waits())
}

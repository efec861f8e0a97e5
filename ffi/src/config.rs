//! Settings.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use peal::{Config, Status};

use crate::boundary::{copy_text_out, create, destroy, dropped, guard, text};

/// Settings for the contexts that are made with it. While a thread sets one, no other may use the object.
pub struct peal_config_t(pub(crate) Config);

/// Makes settings from the defaults and the environment's `PEAL_` variables. End them with `peal_config_destroy`.
#[unsafe(no_mangle)]
pub extern "C" fn peal_config_create(config: Option<&mut MaybeUninit<Option<Box<peal_config_t>>>>) -> Status {
    create("config", config, || Config::from_env().map(peal_config_t))
}

/// Ends settings. Contexts keep a copy, and are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn peal_config_destroy(config: Option<Box<peal_config_t>>) -> Status {
    destroy(config, dropped)
}

/// Changes one setting, such as "queue_depth" to "4096" or "device" to "cpu". `peal info --settings` lists them. An
/// unknown name or a wrong value gives `PEAL_BAD_SETTING`, and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_config_set(
    config: Option<&mut peal_config_t>,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: the header's contract makes both null or C strings.
    guard(|| unsafe { required!(config).0.set(text("name", name)?, text("value", value)?) })
}

/// Copies out one setting as a string that `peal_config_set` takes. Its size is variable, and counts the final zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_config_get(
    config: Option<&peal_config_t>,
    name: *const c_char,
    buffer: *mut c_char,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    // SAFETY: `name` is null or a C string, and the buffer is null or has `capacity` writable bytes.
    guard(|| unsafe { copy_text_out(&required!(config).0.get(text("name", name)?)?, buffer, capacity, size) })
}

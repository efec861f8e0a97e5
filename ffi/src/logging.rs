//! Where the library's log goes: nowhere, unless `PEAL_LOG` or a callback asks for it.

use std::ffi::{c_char, c_void};
use std::io::{self, Write};
use std::sync::{PoisonError, RwLock};
use std::{env, panic};

use log::{LevelFilter, Log, Metadata, Record};
use peal::Status;

use crate::boundary::{c_string, guard, unknown};

/// How much is logged. Each level includes those before it.
#[repr(u32)]
pub enum peal_log_level_t {
    /// Nothing.
    Off = 0,
    /// Failures that no call can return.
    Error = 1,
    /// Likely mistakes, such as an unknown `PEAL_` variable.
    Warn = 2,
    /// Rare events.
    Info = 3,
    /// Choices and their reasons.
    Debug = 4,
    /// Everything.
    Trace = 5,
}

/// A level's number. The header shows it as `peal_log_level_t`.
pub type LogLevelCode = u32;

/// Takes one message, which is valid during the call. It is called from any thread, the library's own too, and from
/// several at once. It must return, and must not call peal.
pub type peal_log_callback_t =
    Option<unsafe extern "C" fn(level: LogLevelCode, message: *const c_char, argument: *mut c_void)>;

/// The callback, and its argument's address.
struct Logger(RwLock<(peal_log_callback_t, usize)>);

static LOGGER: Logger = Logger(RwLock::new((None, 0)));

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let message = record.args().to_string();
        match *self.0.read().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: the pair is valid until it is replaced, which the lock holds off.
            (Some(callback), argument) => unsafe {
                callback(record.level() as u32, c_string(&message).as_ptr(), argument as *mut c_void);
            },
            // One write keeps the lines of ranks that share a terminal apart.
            (None, _) => drop(io::stderr().write_all(format!("peal {}: {message}\n", record.level()).as_bytes())),
        }
    }

    fn flush(&self) {}
}

/// Takes over the logger and the panic hook, which belong to this library's own copy of Rust's runtime.
pub(crate) fn install() {
    if log::set_logger(&LOGGER).is_err() {
        return;
    }
    if !cfg!(test) {
        panic::set_hook(Box::new(|panic| log::error!("a bug in peal: {panic}")));
    }
    match peal::internals::config::log_level(&env::var_os("PEAL_LOG").unwrap_or_default().to_string_lossy()) {
        Ok(Some(level)) => log::set_max_level(level),
        Ok(None) => {}
        Err(error) => {
            log::set_max_level(LevelFilter::Warn);
            log::warn!("{error}");
        }
    }
}

/// Sends the messages of all contexts, up to `level`, to `callback`, or to standard error if that is null. It overrides
/// the variable `PEAL_LOG`, which names a level for standard error. With neither, nothing is logged. Any thread may
/// call it; once it returns, the earlier callback is no longer running, and is not called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn peal_set_log(
    level: LogLevelCode,
    callback: peal_log_callback_t,
    argument: *mut c_void,
) -> Status {
    guard(|| {
        let level = LevelFilter::iter().nth(level as usize).ok_or_else(|| unknown("level", level))?;
        *LOGGER.0.write().unwrap_or_else(PoisonError::into_inner) = (callback, argument as usize);
        log::set_max_level(level);
        Ok(())
    })
}

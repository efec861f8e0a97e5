//! All that crossing from C takes: the panic guard, the thread's last error, null checks and casts.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;
use std::{ptr, slice};

use peal::{Error, Result, Status};

/// What a pointer argument points to, or an error that names the argument.
macro_rules! required {
    ($argument:ident) => {
        $argument.ok_or_else(|| $crate::boundary::null(stringify!($argument)))?
    };
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a function that can fail, and keeps the message of its error or panic.
pub fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    static FIRST_CALL: Once = Once::new();
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        FIRST_CALL.call_once(crate::logging::install);
        body()
    }));
    let Err(error) = outcome.unwrap_or_else(|payload| Err(panicked(&*payload))) else { return Status::Ok };
    // The message is lost only in a thread that is already running its destructors.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&error.to_string())));
    error.status()
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<&str>().copied().or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    Error::new(Status::Internal, format_args!("a bug in peal: {}", text.unwrap_or("a panic with no message")))
}

/// The message of this thread's last failure.
pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The error for a null argument.
pub fn null(name: &str) -> Error {
    Error::new(Status::InvalidArgument, format_args!("the argument `{name}` is null"))
}

/// The error for an enum or a set of flags that holds none of its values.
pub fn unknown(name: &str, value: u32) -> Error {
    Error::new(Status::InvalidArgument, format_args!("the argument `{name}` cannot be {value}"))
}

/// The value that a C enum stands for, where `values` are in the order of their numbers.
pub fn choice<T: Copy>(name: &str, code: u32, values: &[T]) -> Result<T> {
    values.get(code as usize).copied().ok_or_else(|| unknown(name, code))
}

/// Runs the body of a function that makes an object. `out` takes the object, or null on failure.
pub fn create<T>(
    name: &str,
    out: Option<&mut MaybeUninit<Option<Box<T>>>>,
    body: impl FnOnce() -> Result<T>,
) -> Status {
    guard(|| {
        let out = out.ok_or_else(|| null(name))?.write(None);
        *out = Some(Box::new(body()?));
        Ok(())
    })
}

/// Runs the body of a function that ends an object. Null is no object, and no error.
pub fn destroy<T>(object: Option<Box<T>>, body: impl FnOnce(T) -> Result<()>) -> Status {
    guard(|| object.map_or(Ok(()), |object| body(*object)))
}

/// The body of [`destroy`] for an object whose end cannot fail.
pub fn dropped<T>(_: T) -> Result<()> {
    Ok(())
}

/// Stores an output that the caller may not want.
pub fn give<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// Text for C, which cannot hold a zero byte.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// A string that an object owns, or null.
pub fn lend(text: Option<&CString>) -> *const c_char {
    text.map_or(ptr::null(), |text| text.as_ptr())
}

/// # Safety
/// `pointer` is null, or a C string that outlives the result.
pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    if pointer.is_null() {
        return Err(null(name));
    }
    // SAFETY: the pointer is not null, so it is a C string that outlives the result.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map_err(|_| Error::new(Status::InvalidArgument, format_args!("the argument `{name}` is not UTF-8")))
}

fn check_buffer(name: &str, pointer: *const c_void, size: usize) -> Result<()> {
    if pointer.is_null() {
        Err(null(name))
    } else if size > isize::MAX as usize {
        Err(Error::new(Status::InvalidArgument, format_args!("the argument `{name}` cannot hold {size} bytes")))
    } else {
        Ok(())
    }
}

/// # Safety
/// `pointer` is null, or `size` readable bytes that outlive the result.
pub unsafe fn bytes<'a>(name: &str, pointer: *const c_void, size: usize) -> Result<&'a [u8]> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { array(name, pointer.cast(), size) }
}

/// # Safety
/// `pointer` is null, or `count` readable values that outlive the result.
pub unsafe fn array<'a, T>(name: &str, pointer: *const T, count: usize) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    } else if !pointer.is_aligned() {
        return Err(Error::new(Status::Misaligned, format_args!("the argument `{name}` is not aligned for its type")));
    }
    check_buffer(name, pointer.cast(), count.saturating_mul(size_of::<T>()))?;
    // SAFETY: the pointer is aligned and not null, so it has `count` readable values, whose size fits an `isize`.
    Ok(unsafe { slice::from_raw_parts(pointer, count) })
}

/// Hands out an array by the header's rule for results of variable size, counted in elements.
///
/// # Safety
/// `buffer` is null, or has room for `capacity` values.
pub unsafe fn copy_out<T>(
    values: &[T],
    buffer: *mut T,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    let needed = *required!(size).write(values.len());
    if buffer.is_null() {
        return if capacity == 0 { Ok(()) } else { Err(null("buffer")) };
    }
    if capacity < needed {
        let unit = if size_of::<T>() == 1 { "bytes" } else { "elements" };
        let message = format!("the buffer holds {capacity} {unit}, and the result has {needed}");
        return Err(Error::new(Status::OutOfRange, message));
    }
    // SAFETY: `buffer` has room for `capacity` values, which is at least `needed`, and `values` are ours.
    unsafe { ptr::copy_nonoverlapping(values.as_ptr().cast::<u8>(), buffer.cast(), size_of_val(values)) };
    Ok(())
}

/// Hands out text by the same rule, with a final zero.
///
/// # Safety
/// `buffer` is null, or `capacity` writable bytes.
pub unsafe fn copy_text_out(
    text: &str,
    buffer: *mut c_char,
    capacity: usize,
    size: Option<&mut MaybeUninit<usize>>,
) -> Result<()> {
    // SAFETY: the caller upholds this function's contract.
    unsafe { copy_out(c_string(text).as_bytes_with_nul(), buffer.cast(), capacity, size) }
}

/// # Safety
/// `pointer` is null, or `size` writable bytes that outlive the result and that nothing else uses meanwhile.
pub unsafe fn bytes_mut<'a>(name: &str, pointer: *mut c_void, size: usize) -> Result<&'a mut [u8]> {
    if size == 0 {
        return Ok(&mut []);
    }
    check_buffer(name, pointer, size)?;
    // SAFETY: the pointer is not null, so it has `size` writable bytes that nothing else uses, and `size` fits an
    // `isize`.
    Ok(unsafe { slice::from_raw_parts_mut(pointer.cast(), size) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        let ring = 7;
        assert_eq!(guard(|| panic!("ring {ring} is\0odd")), Status::Internal);
        // SAFETY: the message lives until this thread's next failure.
        assert_eq!(unsafe { CStr::from_ptr(last_error()) }, c"a bug in peal: ring 7 is\\0odd");
        assert_eq!(guard(|| Ok(())), Status::Ok);
    }
}

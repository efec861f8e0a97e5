//! For tests: compiles a stand-in for GDRCopy with `cc`. It takes host addresses for device addresses, records and
//! fails calls, and notices misuse. Its methods panic on failure.

use core::ffi::{CStr, c_char, c_int};
use std::ffi::CString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use super::Gdr;
use crate::{Mode, Result};

/// What a stand-in pretends to be.
#[derive(Clone, Copy)]
pub struct Build<'a> {
    /// The major and minor version.
    pub version: (i32, i32),
    /// Whether the back end is dma-buf, not the kernel module.
    pub dma_buf: bool,
    /// Symbols to leave out: `gdr_map` or any optional one.
    pub omit: &'a [&'a str],
    /// A library to depend on.
    pub needs: Option<&'a StandIn>,
}

impl Build<'_> {
    /// GDRCopy 2.6 on its kernel module.
    pub const KERNEL_MODULE: Self = Self { version: (2, 6), dma_buf: false, omit: &[], needs: None };
    /// GDRCopy 2.6 on its dma-buf back end.
    pub const DMA_BUF: Self = Self { dma_buf: true, ..Self::KERNEL_MODULE };
}

/// A library with state of its own. Dropping it panics if it was misused, or if something is still open or pinned.
pub struct StandIn {
    path: PathBuf,
    library: libloading::Library,
}

impl StandIn {
    /// Compiles and loads one.
    pub fn new(build: Build) -> Self {
        let directory = env::temp_dir().join(format!("peal-gdr-{:016x}", getrandom::u64().expect("a random name")));
        fs::create_dir(&directory).expect("a directory for the stand-in");
        let (source, path) = (directory.join("stand_in.c"), directory.join("libgdrapi.so"));
        fs::write(&source, include_str!("stand_in.c")).expect("writing the stand-in");
        let (major, minor) = build.version;
        let status = Command::new("cc")
            .args(["-shared", "-fPIC", "-Wall", "-Wl,--no-as-needed", "-o"])
            .args([&path, &source])
            .args([format!("-DMAJOR={major}"), format!("-DMINOR={minor}")])
            .arg(format!("-DDMA_BUF={}", u8::from(build.dma_buf)))
            .args(build.omit.iter().map(|symbol| format!("-DOMIT_{symbol}")))
            .args(build.needs.map(|other| &other.path))
            .status();
        assert!(status.expect("running cc").success(), "cc failed");
        // SAFETY: the library was just built from our source, and has no initialiser.
        let library = unsafe { libloading::Library::new(&path) }.expect("loading the stand-in");
        Self { path, library }
    }

    /// Where the library is.
    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    /// Opens it through the loader that the real one goes through.
    pub fn open(&self, mode: Mode, pcie: Mode) -> Result<Gdr> {
        // SAFETY: the stand-in has GDRCopy's interface.
        unsafe { Gdr::open_at(&self.path, mode, pcie) }
    }

    /// Makes the next `times` calls of this name (as in [`StandIn::take_calls`]) fail with `errno`.
    pub fn fail(&self, call: &str, errno: i32, times: i32) {
        let call = CString::new(call).expect("a call's name");
        // SAFETY: this is the function's type, and it copies the string.
        unsafe {
            self.symbol::<unsafe extern "C" fn(*const c_char, c_int, c_int)>("stand_in_fail")(
                call.as_ptr(),
                errno,
                times,
            )
        }
    }

    /// Makes it report that mappings start this far from where they do.
    pub fn skew(&self, bytes: i32) {
        // SAFETY: this is the function's type.
        unsafe { self.symbol::<extern "C" fn(c_int)>("stand_in_skew")(bytes) }
    }

    /// The calls since this was last asked: `open`, `attribute`, `pin ADDRESS LENGTH FLAGS`, `map`, `info`,
    /// `info_v1`, `unmap`, `unpin` and `close`.
    pub fn take_calls(&self) -> Vec<String> {
        // SAFETY: this is the function's type; it returns a writable string, which nothing else touches under the lock.
        super::library::serialised(|| unsafe {
            let text = self.symbol::<extern "C" fn() -> *mut c_char>("stand_in_calls")();
            let calls = CStr::from_ptr(text).to_string_lossy().lines().map(String::from).collect();
            text.write(0);
            calls
        })
    }

    /// The number of copies in either direction so far.
    pub fn copies(&self) -> i32 {
        // SAFETY: this is the function's type.
        unsafe { self.symbol::<extern "C" fn() -> c_int>("stand_in_copies")() }
    }

    /// The number of opens and pins that have not been undone.
    pub fn live(&self) -> i32 {
        // SAFETY: this is the function's type.
        unsafe { self.symbol::<extern "C" fn() -> c_int>("stand_in_live")() }
    }

    /// # Safety
    /// `F` is the type of the function `name`.
    unsafe fn symbol<F: Copy>(&self, name: &str) -> F {
        // SAFETY: `F` is the type of the function `name`.
        *unsafe { self.library.get(name) }.expect("a function of the stand-in")
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // A directory left behind is not worth a panic.
        let _ = self.path.parent().map(fs::remove_dir_all);
        if thread::panicking() {
            return;
        }
        // SAFETY: this is the function's type; it returns null or a string literal.
        let misuse = unsafe {
            let text = self.symbol::<extern "C" fn() -> *const c_char>("stand_in_misuse")();
            (!text.is_null()).then(|| CStr::from_ptr(text))
        };
        assert_eq!(misuse, None, "GDRCopy was misused");
        assert_eq!(self.live(), 0, "GDRCopy is still open, or has pins left");
    }
}

//! The library's own kernels, for a context on the fake driver. Each runs the shipped code on the launching thread.

use std::ffi::c_void;

use peal_device::internals::copy_list::{CopyCounters, CopyList, LaunchWords, Page, PageSelection};
use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::Queue;
use peal_device::internals::stream::{StreamFinish, StreamPages, StreamPut, StreamWait};
use peal_device::internals::sys::{Order, Word32, Word64};
use peal_device::{GroupHandle, Thread};

use super::Process;
use crate::Status;

/// A handle without the bit of its tag that keeps it to a GPU's threads. The fake GPU's memory is the host's, so a
/// thread can then play a kernel.
pub fn for_host<Handle: Copy>(mut handle: Handle) -> Handle {
    // SAFETY: every handle, and a page, starts with an address and a tag.
    unsafe { *(&raw mut handle).cast::<u64>().add(1) &= !(4 << 56) };
    handle
}

/// A launch of `peal_copy_list`.
#[derive(Clone, Copy)]
pub struct CopyLaunch(CopyList, *const CopyCounters, *const LaunchWords);

// SAFETY: a kernel's parameters are for another processor anyway.
unsafe impl Send for CopyLaunch {}

impl CopyLaunch {
    /// # Safety
    /// These are that kernel's parameters.
    pub unsafe fn new(arguments: &[*mut c_void]) -> Self {
        // SAFETY: the caller upholds this function's contract.
        unsafe { Self(*arguments[0].cast(), *arguments[1].cast(), *arguments[2].cast()) }
    }

    /// Runs it, and says whether it copied.
    ///
    /// # Safety
    /// Its context is alive.
    pub unsafe fn run(self) -> bool {
        // SAFETY: the context keeps all that the launch names.
        unsafe {
            let has_started = (*self.1).may_start(&*self.2);
            if has_started {
                self.0.copy_slices(Thread, &*self.1, &*self.2);
            }
            (*self.1).end_block(1);
            has_started
        }
    }
}

fn put_for_host(put: StreamPut) -> StreamPut {
    StreamPut { dst: for_host(put.dst), src: for_host(put.src), signal: for_host(put.signal), ..put }
}

/// # Safety
/// The lists' pages are readable.
unsafe fn with_host_pages(pages: StreamPages, run: impl Fn(&StreamPages) -> Result<(), Status>) -> Result<(), Status> {
    let copies: [Vec<Page>; 2] = [pages.remote, pages.local].map(|list| {
        // SAFETY: the caller upholds this function's contract.
        unsafe { std::slice::from_raw_parts(list.pages, list.page_count as usize) }
            .iter()
            .copied()
            .map(for_host)
            .collect()
    });
    let [remote, local] = [(pages.remote, &copies[0]), (pages.local, &copies[1])]
        .map(|(list, copy)| PageSelection { pages: copy.as_ptr(), ..list });
    run(&StreamPages { remote, local, ..pages })
}

impl Process {
    /// Defines a kernel whose last parameter begins with the address of the word for a stream's failure.
    fn define_stream_kernel(&self, name: &str, run: fn(&[*mut c_void]) -> Result<(), Status>) {
        let is_wait = name == "peal_run_wait";
        self.define_kernel(name, move |arguments| {
            // SAFETY: that is the kernel's last parameter.
            let failure = unsafe { &**arguments[arguments.len() - 1].cast::<*const Word32>() };
            if is_wait || failure.load(Order::SysRelaxed) == 0 {
                failure.compare_swap(0, Status::of(run(arguments)) as u32, Order::SysRelaxed);
            }
        });
    }

    /// Lets a context start.
    pub fn define_library_kernels(&self) {
        // SAFETY: each kernel gets its own parameters, and the fake's device memory is the host's.
        unsafe {
            self.define_kernel("peal_deliver", |arguments| {
                let (inbox, number) = (&**arguments[0].cast::<*const Inbox>(), *arguments[1].cast::<u32>());
                if inbox.try_lock(inbox.seq()) {
                    while let Some(filled) = inbox.pending(1) {
                        inbox.apply(Thread, filled);
                    }
                    inbox.unlock();
                }
                inbox.control().deliveries.store(number, Order::SysRelease);
            });
            self.define_kernel("peal_ring_doorbell", |arguments| _ = (**arguments[0].cast::<*const Queue>()).publish());
            self.define_kernel("peal_probe_doorbell", |arguments| {
                (**arguments[0].cast::<*const Word64>()).store_mmio(*arguments[1].cast());
            });
            self.define_kernel("peal_copy_list", |arguments| _ = CopyLaunch::new(arguments).run());
            self.define_stream_kernel("peal_run_put", |arguments| {
                let (put, slice) = (put_for_host(*arguments[0].cast()), *arguments[1].cast::<u64>());
                (0..put.bytes).step_by(slice as usize).try_for_each(|at| put.move_slice(Thread, at, slice))
            });
            self.define_stream_kernel("peal_run_put_signal", |arguments| {
                put_for_host(*arguments[0].cast()).put_signal(Thread)
            });
            self.define_stream_kernel("peal_run_wait", |arguments| {
                let wait = *arguments[0].cast::<StreamWait>();
                StreamWait { signal: for_host(wait.signal), ..wait }.run(Thread)
            });
            self.define_stream_kernel("peal_check_pages", |arguments| {
                with_host_pages(*arguments[0].cast(), |pages| pages.check(0, 1))
            });
            self.define_stream_kernel("peal_move_pages", |arguments| {
                with_host_pages(*arguments[0].cast(), |pages| pages.move_slices(Thread, 0, 1))
            });
            self.define_stream_kernel("peal_run_finish", |arguments| {
                let finish = *arguments[0].cast::<StreamFinish>();
                StreamFinish { peer: for_host(finish.peer), signal: for_host(finish.signal), ..finish }.run(Thread)
            });
            self.define_stream_kernel("peal_run_barrier", |arguments| {
                let group = for_host(*arguments[0].cast::<GroupHandle>());
                peal_device::numbered_barrier(Thread, group, *arguments[1].cast(), *arguments[2].cast())
            });
        }
    }
}

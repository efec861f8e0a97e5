//! The library's own kernels, for a context on the fake driver.

use peal_device::Thread;
use peal_device::internals::inbox::Inbox;
use peal_device::internals::queue::Queue;
use peal_device::internals::sys::Order;

use super::Process;

impl Process {
    /// Lets a context start. Delivery runs the shipped inbox code on the launching thread; the stream-ordered kernels
    /// need a GPU's handles, so launching one is a mistake.
    pub fn define_library_kernels(&self) {
        self.define_kernel("peal_deliver", |arguments| {
            // SAFETY: these are the kernel's parameters, and the fake's device memory is the host's.
            unsafe {
                let (inbox, number) = (&**arguments[0].cast::<*const Inbox>(), *arguments[1].cast::<u32>());
                if inbox.try_lock(inbox.seq()) {
                    while let Some(filled) = inbox.pending(1) {
                        inbox.apply(Thread, filled);
                    }
                    inbox.unlock();
                }
                inbox.control().deliveries.store(number, Order::SysRelease);
            }
        });
        self.define_kernel("peal_ring_doorbell", |arguments| {
            // SAFETY: as above.
            _ = unsafe { &**arguments[0].cast::<*const Queue>() }.publish();
        });
        for name in ["peal_run_put", "peal_run_put_signal", "peal_run_wait"] {
            self.define_kernel(name, move |_| panic!("the fake driver cannot run {name}"));
        }
    }
}

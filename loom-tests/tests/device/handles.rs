//! Descriptors of loom's words, for the models that call whole operations.

use std::ptr::from_ref;

use peal_device::internals::descriptor::{Descriptor, DescriptorFlags, HandleEncoder, gen_flags};
use peal_device::internals::queue::Queue;
use peal_device::internals::wait::DeviceContext;

/// Makes handles, of the generation 1, from the addresses of these descriptors.
pub const ENCODER: HandleEncoder = HandleEncoder { on_gpu: false, channels: 1, context: 1 };

pub fn region(address: u64, length: u64, context: &DeviceContext) -> Descriptor {
    let (owner, gen_flags) = (from_ref(context) as u64, gen_flags(1, DescriptorFlags::empty()));
    Descriptor { address, length, owner, gen_flags, ..Descriptor::default() }
}

/// A mapped import of `memory`, whose one channel is `queue`.
pub fn mapped<T>(memory: &T, queue: &Queue) -> Descriptor {
    let (address, length, owner) = (from_ref(memory) as u64, size_of::<T>() as u64, from_ref(queue) as u64);
    let gen_flags = gen_flags(1, DescriptorFlags::MAPPED_ATOMICS);
    Descriptor { address, length, owner, gen_flags, mapped: address, ..Descriptor::default() }
}

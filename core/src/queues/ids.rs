//! Numbering a set of descriptors.

use std::collections::VecDeque;

use peal_device::internals::descriptor::LAST_GENERATION;

use crate::proto::layout::Id;
use crate::{Error, Result, Status};

/// Hands out the index that has been free the longest, so that a stale handle's descriptor stays unused for as long as
/// possible.
pub(crate) struct Ids {
    free: VecDeque<Id>,
    capacity: u32,
    /// The environment variable that sets the capacity.
    setting: &'static str,
}

impl Ids {
    pub fn new(capacity: u32, setting: &'static str) -> Result<Self> {
        let mut ids = Self { free: VecDeque::new(), capacity: 0, setting };
        ids.grow_to(capacity).map(|()| ids)
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn grow_to(&mut self, capacity: u32) -> Result<()> {
        self.free.try_reserve_exact(capacity as usize - self.free.len())?;
        self.free.extend((self.capacity..capacity).map(|index| Id { index, generation: 1 }));
        self.capacity = capacity;
        Ok(())
    }

    pub fn take(&mut self) -> Result<Id> {
        self.free.pop_front().ok_or_else(|| {
            let why = format_args!("all {} are in use; release one, or raise {}", self.capacity, self.setting);
            Error::new(Status::LimitReached, why)
        })
    }

    pub fn give_back(&mut self, id: Id) {
        self.free.push_back(Id { generation: id.generation % LAST_GENERATION + 1, ..id });
    }
}

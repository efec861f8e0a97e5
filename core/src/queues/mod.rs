//! The memory that posting threads use: send queues, descriptors and staging. It is allocated when the context is made,
//! and a connect that finds no free peer slot adds a block of slots. [`crate::proto::layout`] says what lies where.

mod consumer;
mod ids;
mod per_side;
mod set;
mod snapshot;

pub(crate) use consumer::ConsumerEnd;
pub(crate) use ids::Ids;
pub(crate) use per_side::PerSide;
pub(crate) use set::{DescriptorTable, QueueSet};

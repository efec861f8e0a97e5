//! What the host core and the tests need of this crate. Any release may change it.

macro_rules! expose {
    ($($module:ident),+) => {$(
        pub mod $module {
            pub use crate::$module::*;
        }
    )+};
}

expose!(copy, descriptor, group, inbox, queue, staging, stream, sys, wait, wqe);

pub use crate::ops::put_queued;
pub use crate::team::Sealed;

//! The mlx5 formats that posting threads and consumers share. All their fields are big-endian.

mod completion;
mod doorbell;
mod request;

pub use completion::{Completion, Syndrome};
pub use doorbell::{doorbell, record, recorded};
pub use request::{Header, MAX_INLINE_BYTES, MAX_REQUEST_BYTES, Opcode, Operands, Wqe, WqeFlags, Wqebb};

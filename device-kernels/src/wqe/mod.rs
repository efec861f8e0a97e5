//! The mlx5 formats that posters and consumers share. All their fields are big-endian.

mod completion;
mod doorbell;
mod request;

pub use completion::{Completion, Cqe, Syndrome};
pub use doorbell::{doorbell, record, recorded};
pub use request::{FENCE, Header, MAX_INLINE_BYTES, MAX_REQUEST_BYTES, Opcode, Operands, SIGNALLED, Wqe, Wqebb};

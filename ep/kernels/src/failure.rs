//! What a kernel tells the host, in one word, so that it is never read half written.

use peal_device::Status;

/// Something in which a rank's call differed from this one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Field {
    Step,
    Call,
    MaxTokens,
    Hidden,
    Experts,
    Handle,
}

/// A fault that a kernel has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Failure {
    /// A rank was masked, in a buffer that may not shrink.
    Lost { rank: u32, status: Status },
    /// A sum needed a masked rank, in such a buffer.
    Masked { rank: u32 },
    /// The values are cut to 24 bits.
    Mismatch { rank: u32, field: Field, theirs: u32, ours: u32 },
    /// The id is clamped to 32 bits.
    BadExpert { token: u32, id: i32 },
    /// A combine names an expert to which its dispatch did not send the token.
    OtherExpert { token: u32, id: i32 },
    /// A combine's sizes are not its handle's.
    OtherHandle,
}

const VALUE: u32 = (1 << 24) - 1;

impl Failure {
    /// Never 0.
    #[inline(always)]
    pub(crate) fn encode(self) -> u64 {
        let (cause, high, low) = match self {
            Self::Lost { rank, status } => (1, rank, status as u32),
            Self::BadExpert { token, id } => (2, token, id as u32),
            Self::OtherExpert { token, id } => (3, token, id as u32),
            Self::OtherHandle => (4, 0, 0),
            Self::Masked { rank } => (5, rank, 0),
            Self::Mismatch { rank, field, theirs, ours } => (8 + field as u32, theirs & VALUE, ours << 8 | rank),
        };
        u64::from(cause << 24 | high) << 32 | u64::from(low)
    }

    /// `None` for the word 0.
    pub fn decode(word: u64) -> Option<Self> {
        const FIELDS: [Field; 6] =
            [Field::Step, Field::Call, Field::MaxTokens, Field::Hidden, Field::Experts, Field::Handle];
        let (high, low) = ((word >> 32) as u32 & VALUE, word as u32);
        Some(match (word >> 56) as usize {
            1 => Self::Lost { rank: high, status: Status::from_code(low) },
            2 => Self::BadExpert { token: high, id: low as i32 },
            3 => Self::OtherExpert { token: high, id: low as i32 },
            4 => Self::OtherHandle,
            5 => Self::Masked { rank: high },
            cause => {
                let field = *FIELDS.get(cause.checked_sub(8)?)?;
                Self::Mismatch { rank: low & 0xff, field, theirs: high, ours: low >> 8 }
            }
        })
    }
}

/// An id as a failure holds it.
#[inline(always)]
pub(crate) fn clamped(id: i64) -> i32 {
    id.max(i32::MIN.into()).min(i32::MAX.into()) as i32
}

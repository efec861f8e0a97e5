//! How strongly an optional feature is wanted.

/// Whether an optional feature is used.
#[repr(u32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Never.
    No = 0,
    /// Always: the call fails where it is lacking.
    Yes = 1,
    /// Where it works: elsewhere the call falls back, and records why.
    #[default]
    Try = 2,
}

//! How strongly an optional feature is wanted.

/// The setting of an optional feature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Never use it.
    No,
    /// Use it if it works; otherwise fall back, and record why.
    #[default]
    Try,
    /// Use it, or fail.
    Yes,
}

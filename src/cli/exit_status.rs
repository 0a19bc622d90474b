//! The exit statuses that several commands share.

/// The table has errors.
pub const INVALID_TABLE: u8 = 78;
/// `run` or `lock` found the lock busy.
pub const BUSY: u8 = 75;

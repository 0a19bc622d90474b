//! Converts crontabs to a TOML table that does the same, for `solocron import`.

mod convert;
mod keys;
mod schedule;
mod wrappers;
mod writer;

pub use convert::{Import, import};
pub use writer::to_toml;

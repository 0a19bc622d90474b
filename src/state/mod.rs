//! The state folder, and each thing that is stored in it.

pub mod checkpoint;
mod cursor;
mod dir;
mod follower;
mod last_table;
mod lines;
pub mod log;
pub mod output;
pub mod pauses;
mod position;
mod snapshot;
mod starting;
pub mod unlogged;

pub use cursor::Cursor;
pub use dir::{StateDir, passwd_home};
pub use follower::Follower;
pub use last_table::LastTable;
pub use snapshot::Snapshot;
pub use starting::Starting;

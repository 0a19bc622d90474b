//! A job's command as processes: its environment, its start, and the end of its whole tree.

mod direct;
mod ending;
mod environment;
mod launch;
pub mod tree;

pub use ending::Ending;
pub use environment::Environment;
pub use launch::{Failure, Launch, account_for};

//! One run of a job, from taking its locks to the end of its last process.
//!
//! A [`Runner`] owns the run: it takes the locks, starts the command, keeps its output, enforces the timeout, logs the
//! start and the exit, and releases the locks. It needs no daemon once it has been told to go. The daemon starts one
//! process for each run. `solocron lock`, and `solocron run` with no daemon, are themselves the runner.

mod acquire;
mod attempt;
mod context;
mod environment;
mod launch;
mod link;
mod locks;
mod orphan;
mod pipes;
mod runner;
mod serve;
mod signals;
pub mod stop;
mod termination;
pub mod tree;

pub use environment::Environment;
pub use launch::{Launch, account_for, check_startable};
pub use link::Caller;
pub use locks::is_held_by_caller;
pub use orphan::OrphanedRun;
pub use runner::Runner;
pub use serve::{drain, serve};
pub use signals::Signals;

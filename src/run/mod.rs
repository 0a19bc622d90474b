//! One run of a job, from taking its locks to the end of its last process.
//!
//! A [`Runner`] owns the run: it takes the locks, starts the command, keeps its output, enforces the timeout, logs the
//! start and the exit, and releases the locks. It needs no daemon once it has been told to go. The daemon has one forked
//! for each run. `solocron lock`, and `solocron run` with no daemon, are themselves the runner.
//!
//! The runner's own thread enforces the deadlines, so it waits for no disk, socket or name service. Such calls are made
//! by a worker thread, or by the command's process before it becomes the command.

mod acquire;
mod attempt;
mod cgroups;
mod context;
mod environment;
mod fork_server;
mod frozen;
mod launch;
mod limits;
mod link;
mod live;
mod locks;
mod orphan;
mod pam_session;
mod pipes;
mod program;
mod reports;
mod resources;
mod retries;
mod runner;
mod serve;
mod signals;
mod start;
pub mod stop;
mod store_lease;
mod termination;
mod tree;
mod waiting;

pub use cgroups::Cgroups;
pub use environment::{DEFAULT_PATH, Environment, Variables};
pub use fork_server::{ForkServer, serve_forks};
pub use frozen::FreezeProbe;
pub use launch::{Launch, account_for, check_startable};
pub use link::Caller;
pub use live::{LiveRun, marked_runs, orphaned_runs};
pub use locks::is_held_by_caller;
pub use orphan::OrphanedRun;
pub use pam_session::check_pam;
pub use runner::Runner;
pub use serve::drain;
pub use signals::Signals;

//! Says in plain sentences why a job did or did not run, and what to do.
//!
//! `slots` works out which slot or run the question is about. If history has events for it, `run` explains them; they
//! take precedence over the schedule, which may have changed since. If it has none, `absence` explains that from the
//! schedule and the daemon's own log. `wait` and `chain` are for waits and for `after`.
//! `fleet` is for what only a store can tell. `current_state` adds what affects the job now.

mod absence;
mod answer;
mod chain;
mod current_state;
mod exit;
mod explainer;
mod fleet;
mod job_info;
mod run;
mod slots;
mod wait;

pub use answer::{Answer, Cause};
pub use job_info::{JobInfo, Timing};
pub use run::explain_run;
pub use slots::explain;

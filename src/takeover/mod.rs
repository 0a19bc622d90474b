//! Moves the host's crontabs from cron to solocron, and back.
//!
//! Cron starts a minute's jobs in its first seconds, and a job that is new to solocron's table gets no earlier slots.
//! So a switch in the middle of a minute neither loses nor repeats a slot. The daemon is started first, while it still
//! leaves the crontabs to cron, which also keeps `@reboot` from running again.
//!
//! `checks` makes sure that no job would be lost, `plan` lists the steps, `step` performs them, and `switch` puts those
//! together.

mod checks;
mod context;
mod plan;
mod record;
mod step;
mod switch;

pub use context::{Progress, Takeover};
pub use step::Step;
pub use switch::{Outcome, UndoOutcome};

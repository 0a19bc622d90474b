//! Decides which slots may be run by hand, and as which attempt: for `run --slot` and `run --missed`.
//!
//! `schedule` knows which instants are slots of a job. `evidence` gathers what history, the ledger and the store have on
//! them, and `verdict` judges one slot by that. `choice` applies it to what a person typed. All of it blocks, and the
//! same code runs in the daemon and, with no daemon, in the command.

mod choice;
mod evidence;
mod schedule;
mod verdict;

pub use choice::{SlotAttempt, choose, missed};

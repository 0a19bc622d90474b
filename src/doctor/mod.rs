//! Finds what is wrong on a host, for `doctor`, `check` and `verify`. Only `verify` writes anything.
//!
//! `discovery` lists the triggers, which are whatever starts commands at set times, and `analysis` works out what each
//! runs and locks. `duplicates` and `locks` look for faults in those, `processes` in the running processes, and `trends`
//! in the history. `examine` runs them all.

mod access;
mod analysis;
mod cleaners;
mod database_lock;
mod discovery;
mod duplicates;
mod examine;
mod finding;
mod host_files;
mod locks;
mod processes;
pub mod restart;
pub mod startable;
mod timers;
mod timing;
mod trends;
mod trigger;
pub mod verify;

pub use examine::{Report, examine};
pub use finding::{Finding, FindingKind, Place};
pub use host_files::HostFiles;
pub use timing::on_calendar;

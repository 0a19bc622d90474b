//! Finds what is wrong on a host. All but `verify` only reads.
//!
//! `triggers` lists whatever starts commands at set times, and `plan` works out what each of them runs and locks.
//! `duplicates` and `locks` judge those plans, `live` the running processes, and `trends` the history.

mod access;
mod calendar;
mod cleaners;
mod duplicates;
mod finding;
mod live;
mod locks;
mod plan;
mod timers;
mod tree;
pub mod trends;
mod triggers;
pub mod verify;

pub use calendar::on_calendar;
pub use finding::{Finding, Kind, Place};
use jiff::Timestamp;

use crate::model::{Sources, Table};
use crate::state::StateDir;
pub use tree::Tree;

pub struct Examination {
    pub findings: Vec<Finding>,
    /// How many crontab lines, scripts, timers and jobs were looked into.
    pub triggers: usize,
}

/// `sources` are those that the table was read from.
pub fn examine(tree: &Tree, state: &StateDir, table: &Table, sources: &Sources, now: Timestamp) -> Examination {
    let triggers = triggers::all(tree, table, sources);
    let mut findings = duplicates::find(&triggers, tree.zone(), now);
    findings.extend(locks::find(tree, &triggers));
    findings.extend(live::daemons(tree));
    if tree.is_live() {
        findings.extend(live::holders(state, &triggers));
        findings.extend(live::stores(table));
    }
    Examination { findings, triggers: triggers.len() }
}

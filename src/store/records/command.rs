//! The names that hosts' tables have lately given to one command, by which a renamed job is recognised.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::format::{Record, days_after};
use crate::model::{FormerName, Name};

/// A name counts as in use for this long after a host has last entered it.
const IN_USE_FOR: SignedDuration = SignedDuration::from_hours(48);
/// An entry that is younger is not written again.
const FRESH_FOR: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CommandRecord {
    names: BTreeMap<Name, Use>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Use {
    lock: Option<Name>,
    seen: Timestamp,
}

impl Record for CommandRecord {
    const KIND: &str = "command";

    fn keep_until(&self, now: Timestamp) -> i64 {
        days_after((now + IN_USE_FOR).as_second())
    }
}

impl CommandRecord {
    /// Notes that a host has the command under this name and lock.
    pub fn enter(&mut self, job: &Name, lock: Option<&Name>, now: Timestamp) {
        self.names.retain(|_, known| now.duration_since(known.seen).abs() < IN_USE_FOR);
        let is_fresh = |known: &Use| known.lock.as_ref() == lock && now.duration_since(known.seen) < FRESH_FOR;
        if !self.names.get(job).is_some_and(is_fresh) {
            self.names.insert(job.clone(), Use { lock: lock.cloned(), seen: now });
        }
    }

    /// The latest name in use that this host's table does not have.
    pub fn former_name(&self, is_in_table: impl Fn(&Name) -> bool, now: Timestamp) -> Option<FormerName> {
        let in_use = self.names.iter().filter(|(_, known)| now.duration_since(known.seen) < IN_USE_FOR);
        let (job, known) = in_use.filter(|(job, _)| !is_in_table(job)).max_by_key(|(_, known)| known.seen)?;
        Some(FormerName { job: job.clone(), lock: known.lock.clone() })
    }
}

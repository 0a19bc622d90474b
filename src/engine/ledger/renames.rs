//! Carries what the ledger knows of a job over to the name that an edit of its crontab line has given it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::{Account, Ledger};
use crate::model::{Event, Name, Table};

impl Ledger {
    /// Moves all that is known of each edited line to its name in `table`, which is about to come into force.
    pub fn follow_renames(&mut self, table: &Table) {
        // The ledger is saved before the lines are, and so may have followed an edit in between.
        let mut renames: BTreeMap<Name, &Name> = BTreeMap::new();
        for (to, from) in &table.earlier_names {
            let names = [from, self.present_name(from)].into_iter().filter(|name| table.job(name).is_none());
            renames.extend(names.map(|name| (name.clone(), to)));
        }
        self.later_names.retain(|earlier, _| table.job(earlier).is_none());
        for later in self.later_names.values_mut() {
            *later = renames.get(&*later).map_or(&*later, |latest| latest).clone();
        }
        for (from, to) in renames {
            self.move_account(&from, to, table.job(to).is_some_and(|job| job.has_store()));
            self.later_names.insert(from, to.clone());
        }
        let unsettled = std::mem::take(&mut self.unsettled).into_iter();
        self.unsettled = unsettled.map(|(job, slot)| (self.present_name(&job).clone(), slot)).collect();
    }

    /// Forgets the earlier names that no run has. `in_use` has those of the runs that the log does not have as open. That
    /// includes the runs whose runner was killed, so this must wait until a daemon has looked for them.
    pub(in crate::engine) fn forget_unused_names<'a>(&mut self, in_use: impl IntoIterator<Item = &'a Name>) {
        let in_log = self.open.values().map(|run| &run.start).chain(self.queued.values()).map(|event| &event.job);
        let mut with_runs: BTreeSet<&Name> = in_log.collect();
        for name in in_use {
            with_runs.insert(name);
        }
        self.later_names.retain(|earlier, _| with_runs.contains(earlier));
    }

    /// What the jobs of edited lines are called now, by their earlier names.
    pub fn later_names(&self) -> &BTreeMap<Name, Name> {
        &self.later_names
    }

    /// The slots of a job with a store stay behind, since other hosts may have run them under the earlier name.
    fn move_account(&mut self, from: &Name, to: &Name, has_store: bool) {
        if let Some(mut account) = self.accounts.remove(from) {
            account.slots.take_if(|_| has_store);
            self.accounts.entry(to.clone()).or_default().inherit(to, account);
        }
        if has_store {
            return;
        }
        if let Some(slots) = self.replayed.remove(from) {
            self.replayed.entry(to.clone()).or_default().extend(slots);
        }
        if let Some((first, last)) = self.logged_slots.remove(from) {
            self.note_logged_slots(to, first, last);
        }
    }

    /// The name that the job of a run has now.
    pub fn present_name<'a>(&'a self, job: &'a Name) -> &'a Name {
        self.later_names.get(job).unwrap_or(job)
    }

    /// The edited line that takes over a job's waiting runs. Under a store none does: other hosts owe the same slots under
    /// the earlier name.
    pub(in crate::engine) fn successor(&self, table: &Table, job: &Name) -> Option<&Name> {
        self.later_names.get(job).filter(|later| table.job(later).is_some_and(|job| !job.has_store()))
    }

    pub(super) fn under_present_name<'a>(&self, event: &'a Event) -> Cow<'a, Event> {
        match self.later_names.get(&event.job) {
            Some(later) => Cow::Owned(Event { job: later.clone(), ..event.clone() }),
            None => Cow::Borrowed(event),
        }
    }
}

impl Account {
    /// Takes over the account that a job had under an earlier name. What it has under its present `name` is newer.
    fn inherit(&mut self, name: &Name, mut earlier: Self) {
        let blocked = earlier.blocked.iter_mut().map(|blocked| &mut blocked.latest);
        for event in earlier.last_exit.as_deref_mut().into_iter().chain(blocked) {
            event.job = name.clone();
        }
        self.slots = self.slots.take().or(earlier.slots);
        self.last_exit = self.last_exit.take().or(earlier.last_exit);
        self.blocked = self.blocked.take().or(earlier.blocked);
        self.last_success = self.last_success.or(earlier.last_success);
    }
}

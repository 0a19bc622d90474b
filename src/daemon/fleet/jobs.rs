//! The jobs that have one store, and what the store must be told when they enter the table.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::fleet::{Operation, Work, unique_identities};
use crate::model::{Event, FormerName, Holder, Job, Name, RunSpec, StoreSettings, Table};
use crate::store::{GapCause, Request};
use crate::sys::clock::uptime;
use crate::sys::hostname;

/// Well within the time for which the store counts a name as in use.
const NAME_INTERVAL: Duration = Duration::from_secs(12 * 3600);

#[derive(Default)]
pub struct StoreJobs {
    pub table: Arc<Table>,
    /// In the order of their names.
    pub all: Vec<Arc<Job>>,
    /// Those before the latest edit, whose waiting runs it may have ended.
    previous: Vec<Arc<Job>>,
    identities: HashMap<Name, u64>,
    /// These start nothing until their former name is known.
    unnamed: HashSet<Name>,
    former_names: HashMap<Name, FormerName>,
    names_due_at: Duration,
    to_account_for: VecDeque<Name>,
    pub to_probe: Vec<Arc<Job>>,
}

impl StoreJobs {
    pub fn change(&mut self, table: Arc<Table>, jobs: Vec<Arc<Job>>) {
        let is_retention_same = self.table.retention == table.retention;
        self.previous = std::mem::replace(&mut self.all, jobs);
        let is_known = |job: &Job| find(&self.previous, &job.name).is_some_and(|was| was.same_as(job));
        let new: Vec<Arc<Job>> = self.all.iter().filter(|job| !is_known(job)).cloned().collect();
        let to_account_for = if is_retention_same { &new } else { &self.all };
        self.to_account_for.extend(to_account_for.iter().map(|job| job.name.clone()));
        let identities = unique_identities(&self.all);
        let is_unchanged = |name: &Name| identities.get(name) == self.identities.get(name);
        self.former_names.retain(|name, former| is_unchanged(name) && table.job(&former.job).is_none());
        self.unnamed.retain(|name| identities.contains_key(name));
        self.unnamed.extend(identities.keys().filter(|name| !is_unchanged(name)).cloned());
        if self.identities.is_empty() {
            self.names_due_at = uptime() + NAME_INTERVAL;
        }
        self.to_probe.extend(new);
        (self.table, self.identities) = (table, identities);
    }

    pub fn get(&self, name: &Name) -> Option<&Arc<Job>> {
        find(&self.all, name)
    }

    pub fn present_or_previous(&self, name: &Name) -> Option<&Arc<Job>> {
        self.get(name).or_else(|| find(&self.previous, name))
    }

    /// The job that this host has under another name.
    pub fn renamed_from(&self, former: &Name) -> Option<&Arc<Job>> {
        self.get(self.former_names.iter().find(|(_, it)| it.job == *former)?.0)
    }

    pub fn former_name(&self, job: &Name) -> Option<FormerName> {
        self.former_names.get(job).cloned()
    }

    pub fn is_named(&self, job: &Name) -> bool {
        !self.unnamed.contains(job)
    }

    pub fn set_former_name(&mut self, job: &Name, former: Option<FormerName>) {
        self.unnamed.remove(job);
        self.former_names.remove(job);
        self.former_names.extend(former.map(|former| (job.clone(), former)));
    }

    pub fn shortest_lease(&self) -> Duration {
        self.all.iter().map(|job| job.store.lease).min().unwrap_or(StoreSettings::default().lease)
    }

    pub fn has_work(&self, has_started: bool) -> bool {
        !self.unnamed.is_empty() || has_started && !self.to_account_for.is_empty()
    }

    /// Up to `limit` operations. The names come first, since all else depends on them.
    pub fn take_work(&mut self, has_started: bool, limit: usize) -> Vec<Operation> {
        if uptime() >= self.names_due_at {
            self.names_due_at = uptime() + NAME_INTERVAL;
            self.unnamed.extend(self.identities.keys().cloned());
        }
        if !self.unnamed.is_empty() || !has_started {
            let enter = |name| Some(Operation::of(self.get(name)?, Work::EnterName(*self.identities.get(name)?)));
            return self.unnamed.iter().take(limit).filter_map(enter).collect();
        }
        let names: Vec<Name> = self.to_account_for.drain(..limit.min(self.to_account_for.len())).collect();
        names.iter().filter_map(|name| self.account(name, Timestamp::MAX, GapCause::NoHost)).collect()
    }

    pub fn account(&self, name: &Name, after: Timestamp, cause: GapCause) -> Option<Operation> {
        Some(Operation::of(self.get(name)?, Work::Account { after, cause, former: self.former_name(name) }))
    }

    /// For a run that has no runner yet, and so no process to name.
    pub fn request(&self, job: &Job, spec: &RunSpec) -> Request {
        let (host, since) = (Some(hostname().to_owned()), Some(Timestamp::now()));
        let holder = Holder { host, since, job: Some(job.name.clone()), run: Some(spec.run), ..Holder::default() };
        Request::new(job, &RunSpec { former: self.former_name(&job.name), ..spec.clone() }, holder)
    }

    /// Tells the store of an event of a run that holds nothing there.
    pub fn report(&self, job: &Arc<Job>, event: Event) -> Operation {
        let spec = RunSpec { attempt: event.next_attempt(), ..RunSpec::of(&event, Duration::ZERO) };
        Operation::of(job, Work::Report(self.request(job, &spec).into(), event.into()))
    }
}

fn find<'a>(jobs: &'a [Arc<Job>], name: &Name) -> Option<&'a Arc<Job>> {
    jobs.binary_search_by(|job| job.name.cmp(name)).ok().map(|position| &jobs[position])
}

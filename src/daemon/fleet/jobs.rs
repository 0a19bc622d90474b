//! The jobs that have one store, and what the store must be told when they enter the table.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::fleet::{Operation, Work, unique_identities};
use crate::model::{
    Command, Event, FormerName, Holder, Job, Name, Origin, RunSpec, Settings, StoreSettings, Table, Timing,
};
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
    shortest_lease: Option<Duration>,
    identities: HashMap<Name, u64>,
    /// These start nothing until their former name is known.
    to_look_up: HashSet<Name>,
    former_names: HashMap<Name, FormerName>,
    /// The same the other way round.
    new_names: HashMap<Name, Name>,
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
        self.new_names.retain(|_, name| self.former_names.contains_key(name));
        self.to_look_up.retain(|name| identities.contains_key(name));
        self.to_look_up.extend(identities.keys().filter(|name| !is_unchanged(name)).cloned());
        if self.identities.is_empty() {
            self.names_due_at = uptime() + NAME_INTERVAL;
        }
        self.to_probe.extend(new);
        self.shortest_lease = self.all.iter().map(|job| job.store.lease).min();
        (self.table, self.identities) = (table, identities);
    }

    /// For a store that has lost its data.
    pub fn start_over(&mut self) {
        self.to_look_up.extend(self.identities.keys().cloned());
        self.to_account_for = self.all.iter().map(|job| job.name.clone()).collect();
    }

    pub fn has_names_to_look_up(&self) -> bool {
        !self.to_look_up.is_empty()
    }

    pub fn get(&self, name: &Name) -> Option<&Arc<Job>> {
        find(&self.all, name)
    }

    pub fn present_or_previous(&self, name: &Name) -> Option<&Arc<Job>> {
        self.get(name).or_else(|| find(&self.previous, name).filter(|_| self.table.job(name).is_none()))
    }

    /// The job with this name, or that has been renamed from it.
    pub fn known_as(&self, name: &Name) -> Option<&Arc<Job>> {
        self.get(name).or_else(|| self.get(self.new_names.get(name)?))
    }

    /// A job with no schedule, on whose behalf the alerts about one that has left the table are sent. It has the targets
    /// that this host last knew for that name, or else those of `[defaults]`, or of the first job that has any. A crontab
    /// may be a user's, who must not hear of other jobs.
    pub fn stand_in(&self, name: &Name) -> Option<Arc<Job>> {
        let own = find(&self.previous, name).map(|job| &job.settings);
        let others = self.all.iter().filter(|job| !job.origin.crontab).map(|job| &job.settings);
        let model =
            own.into_iter().chain([&self.table.defaults]).chain(others).find(|it| !it.alerts.notify.is_empty())?;
        let store = StoreSettings { lease: self.shortest_lease(), ..self.all.first()?.store.clone() };
        let timing = Timing { timezone: model.timing.timezone.clone(), ..Timing::default() };
        let settings = Arc::new(Settings { store, timing, ..Settings::clone(model) });
        let origin = Origin { file: Path::new("").into(), line: 0, crontab: false };
        Some(Arc::new(Job::new(name.clone(), Command::Shell("".into()), origin, settings)))
    }

    pub fn former_name(&self, job: &Name) -> Option<FormerName> {
        self.former_names.get(job).cloned()
    }

    pub fn knows_former_name(&self, job: &Name) -> bool {
        !self.to_look_up.contains(job)
    }

    pub fn set_former_name(&mut self, job: &Name, former: Option<FormerName>) {
        self.to_look_up.remove(job);
        self.former_names.remove(job);
        self.new_names.extend(former.as_ref().map(|former| (former.job.clone(), job.clone())));
        self.former_names.extend(former.map(|former| (job.clone(), former)));
    }

    pub fn shortest_lease(&self) -> Duration {
        self.shortest_lease.unwrap_or(StoreSettings::default().lease)
    }

    pub fn has_work(&self, has_started: bool) -> bool {
        !self.to_look_up.is_empty() || has_started && !self.to_account_for.is_empty()
    }

    /// Up to `limit` operations. The names come first, since all else depends on them.
    pub fn take_work(&mut self, has_started: bool, limit: usize) -> Vec<Operation> {
        if uptime() >= self.names_due_at {
            self.names_due_at = uptime() + NAME_INTERVAL;
            self.to_look_up.extend(self.identities.keys().cloned());
        }
        if !self.to_look_up.is_empty() || !has_started {
            let enter = |name| {
                let (identity, earlier_name) =
                    (*self.identities.get(name)?, self.table.earlier_names.get(name).cloned());
                Some(Operation::of(self.get(name)?, Work::EnterName { identity, earlier_name }))
            };
            return self.to_look_up.iter().take(limit).filter_map(enter).collect();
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

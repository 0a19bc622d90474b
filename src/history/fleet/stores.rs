//! Which store to ask about each job.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, anyhow};

use crate::model::{Job, Name, Settings, Table};
use crate::store::{self, Keys, Session, Store};

/// Some jobs that have a store, grouped by it.
#[derive(Clone, Default)]
pub struct JobStores {
    pub(super) groups: BTreeMap<String, Group>,
    /// The stores' other jobs are wanted too, which have left the table.
    pub(super) with_removed_jobs: bool,
}

#[derive(Clone)]
pub(super) struct Group {
    /// The settings that name the store, or why they cannot be known.
    settings: Result<Arc<Settings>, String>,
    pub jobs: Vec<(Name, Keys)>,
}

impl JobStores {
    pub fn of_jobs<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> Self {
        let mut stores = Self::default();
        for job in jobs {
            stores.add(&job.settings, &job.name, Keys::of_job(job));
        }
        stores
    }

    /// All that the table's stores have.
    pub fn of_table(table: &Table) -> Self {
        Self { with_removed_jobs: true, ..Self::of_jobs(table.jobs.iter().map(|job| &**job)) }
    }

    /// A name that is not in the table is looked for in the store of its `[defaults]`.
    pub fn of_names<'a>(table: &Table, names: impl IntoIterator<Item = &'a Name>) -> Self {
        let mut stores = Self::default();
        for name in names {
            match table.job(name) {
                Some(job) => stores.add(&job.settings, name, Keys::of_job(job)),
                None => stores.add(&table.defaults, name, Keys { lock: Some(name.clone()), ..Keys::of_slots(name) }),
            }
        }
        stores
    }

    /// Adds jobs whose store cannot be found, for this reason.
    pub fn add_unknown(&mut self, names: impl IntoIterator<Item = Name>, cause: String) {
        let jobs = names.into_iter().map(|name| (name, Keys::default())).collect();
        self.groups.insert(String::new(), Group { settings: Err(cause), jobs });
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// The job that has had this name, as far as the stores that answer know. Blocks.
    pub fn job_once_called(&self, name: &Name) -> Option<Name> {
        self.groups.values().find_map(|group| {
            let keys: Vec<Keys> = group.jobs.iter().map(|(job, _)| Keys::of_runs(job)).collect();
            let all = group.open().ok()?.read_each(&keys).ok()?;
            let position = all.iter().position(|it| it.as_ref().is_ok_and(|it| it.runs.other_names.contains(name)))?;
            Some(group.jobs[position].0.clone())
        })
    }

    /// Adds names that are in the same store as `job`.
    pub(super) fn add_beside(&mut self, job: &Name, names: &[Name]) {
        for group in self.groups.values_mut().filter(|group| group.jobs.iter().any(|(name, _)| name == job)) {
            group.jobs.extend(names.iter().map(|name| (name.clone(), Keys::of_slots(name))));
        }
    }

    pub(super) fn names(&self) -> HashSet<&Name> {
        self.groups.values().flat_map(|group| &group.jobs).map(|(name, _)| name).collect()
    }

    fn add(&mut self, settings: &Arc<Settings>, name: &Name, keys: Keys) {
        if let Some(key) = store::key_of(settings) {
            let group = self.groups.entry(key).or_insert(Group { settings: Ok(settings.clone()), jobs: Vec::new() });
            group.jobs.push((name.clone(), keys));
        }
    }
}

impl Group {
    pub fn store(&self) -> Result<Store> {
        let settings = self.settings.as_ref().map_err(|cause| anyhow!("{cause}"))?;
        Store::of(settings)?.ok_or_else(|| anyhow!("no store is named"))
    }

    pub fn open(&self) -> Result<Session> {
        Session::new(self.store()?)
    }
}

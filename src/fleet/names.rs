//! Recognises a job that a rolling deploy renames: hosts with the old table and with the new have the same command under
//! different names.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::{FormerName, Job, Name, Table};
use crate::store::{Keys, Session, Store};

/// The [`Job::identity`] of each job that shares it with no other. Of two equal jobs, neither can be told to be a third.
pub fn unique_identities(jobs: &[Arc<Job>]) -> HashMap<Name, u64> {
    let mut by_identity: HashMap<u64, Option<&Name>> = HashMap::new();
    for job in jobs {
        by_identity.entry(job.identity()).and_modify(|name| *name = None).or_insert(Some(&job.name));
    }
    by_identity.into_iter().filter_map(|(identity, name)| Some((name?.clone(), identity))).collect()
}

/// For a run that no daemon starts. If the store cannot be asked, the run will find that out for itself.
pub fn former_name(table: &Table, job: &Job) -> Option<FormerName> {
    let mut session = Session::new(Store::of(job).ok()??).ok()?;
    let identity = *unique_identities(&table.jobs).get(&job.name)?;
    let records = session.read(Keys { command: Some(identity), ..Keys::default() }).ok()?;
    records.command.former_name(|name| table.job(name).is_some(), records.now)
}

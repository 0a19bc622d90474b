//! Runs every check of `solocron doctor` on one host.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::finding::{Finding, FindingKind, Place};
use super::host_files::HostFiles;
use super::{discovery, duplicates, locks, processes, trends};
use crate::crontab::host::cron;
use crate::history::{self, History, Trend};
use crate::model::{Job, Sources, Table};
use crate::state::StateDir;
use crate::table::Loaded;
use crate::{loader, store};

pub struct Report {
    pub findings: Vec<Finding>,
    /// How many crontab lines, scripts, timers and jobs were examined.
    pub triggers: usize,
    /// A message for each thing that could not be examined.
    pub warnings: Vec<String>,
}

pub fn examine(host: &HostFiles, state: &StateDir, mut sources: Sources, now: Timestamp) -> Report {
    let mut warnings = Vec::new();
    if !host.is_live() && sources.config_is_default {
        sources.config = Some(host.to_local_path("/etc/solocron/solocron.toml"));
    }
    // While another cron daemon is running, the host's crontabs are its triggers and not solocron's jobs.
    sources.system &= host.is_live() && cron::other_crons().is_empty();
    let loaded = load_table(host, sources.clone());
    if let Some(error) = loaded.errors().next() {
        warnings.push(format!("not all of the table was examined: {error} (see `solocron check`)"));
    }
    let table = loaded.table;

    let triggers = discovery::all(host, &table, &sources);
    let mut findings = duplicates::find(&triggers, host.zone(), now);
    findings.extend(locks::find(host, &triggers));
    findings.extend(processes::daemons(host));
    if host.is_live() {
        findings.extend(processes::holders(state, &triggers));
        findings.extend(store_findings(&table));
    }
    if host.is_live() && !table.jobs.is_empty() {
        match read_trends(state, &table) {
            Ok(trends) => findings.extend(trends::find(&trends, now)),
            Err(error) => warnings.push(format!("history was not examined: {error:#}")),
        }
    }
    findings.sort();
    findings.dedup();
    for (path, cause) in host.unreadable() {
        warnings.push(format!("{} was not examined: {cause}", path.display()));
    }
    Report { findings, triggers: triggers.len(), warnings }
}

/// As much of the table as can be read. A host need not have one.
fn load_table(host: &HostFiles, mut sources: Sources) -> Loaded {
    if sources.config_is_default && sources.config.as_ref().is_some_and(|path| !path.exists()) {
        sources.config = None;
    }
    // A table at the default path must belong to this user or root, but another host's files have that host's owners.
    sources.config_is_default &= host.is_live();
    loader::load(&sources)
}

fn read_trends(state: &StateDir, table: &Table) -> Result<Vec<(Arc<Job>, Trend)>> {
    history::query_read_only(state, |history: &History| {
        table.jobs.iter().map(|job| Ok((job.clone(), history.trend(&job.name)?))).collect()
    })
}

fn store_findings(table: &Table) -> impl Iterator<Item = Finding> {
    store::probe(&table.jobs).into_iter().map(|store::StoreProblem { job, message, .. }| {
        let (cause, remedy) = message.split_once("; ").unwrap_or((&message, "check the store and its URL"));
        Finding::new(FindingKind::Store, cause, vec![Place::job(&job)], remedy)
    })
}

//! Adds the jobs of crontabs to a table: those of the files that were named, and the host's.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::collector::{Collector, Crontabs};
use super::jobs::MergedJob;
use super::parsed::Crontab;
use super::rules::Rules;
use super::{handover, host};
use crate::model::{Dialect, Job, Problem, Sources, SupercronicLabels, Table};
use crate::table::{Loaded, Trust, consistency};

/// While another cron daemon runs the host's crontabs, their jobs are left out, unless `sources` asks for a preview.
pub fn load(sources: &Sources, loaded: &mut Loaded) {
    let mut other_cron = None;
    if sources.system {
        loaded.watch.extend(host::cron::paths_to_watch());
        other_cron = host::cron::other_crons().into_iter().next();
    }
    let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
    let load_host_jobs = other_cron.is_none() || sources.preview;
    loaded.table.left_to_cron = !load_host_jobs;
    let earlier_problems = loaded.problems.len();
    let Crontabs { jobs: mut merged, crontabs, stand_ins, .. } = collect(sources, loaded, inherited, load_host_jobs);
    loaded.table.stand_ins = stand_ins;
    if let Some(crontab) = crontabs.first().filter(|_| sources.flags.supercronic) {
        add_supercronic_labels(&mut merged, crontab);
    }
    drop(crontabs);
    let is_roots_error = |problem: &Problem| problem.is_error() && !loaded.user_crontabs.contains(&problem.file);
    loaded.may_lack_jobs |= !load_host_jobs || loaded.problems[earlier_problems..].iter().any(is_roots_error);
    loaded.problems.extend(warn_of_unnamed_jobs_in_store(&merged));
    let mut jobs: Vec<_> = merged.into_iter().map(described).collect();
    match other_cron {
        Some(other_cron) => {
            let text = format!(
                "{other_cron}, so the host's crontabs are left to it; `solocron takeover` hands them to solocron"
            );
            let warning = Problem::warning(Path::new("/etc/crontab"), text);
            loaded.problems.push(warning.clone());
            loaded.left_to_cron = Some(warning);
        }
        None if sources.system => handover::record_handover(&mut jobs),
        None => {}
    }
    loaded.table.jobs.extend(jobs.into_iter().map(Arc::new));
}

fn add_supercronic_labels(jobs: &mut [MergedJob], crontab: &Crontab) {
    for MergedJob { job, .. } in jobs {
        if let Ok(position) = crontab.entries.binary_search_by_key(&job.origin.line, |entry| entry.line) {
            let schedule = crontab.text[crontab.entries[position].time_fields.clone()].to_owned();
            job.supercronic = Some(Box::new(SupercronicLabels { position, schedule }));
        }
    }
}

fn described(MergedJob { mut job, summary, .. }: MergedJob) -> Job {
    job.description.get_or_insert_with(|| summary.to_string().into());
    job
}

/// A warning for each file with a job that a store knows by the hash of its command.
fn warn_of_unnamed_jobs_in_store(jobs: &[MergedJob]) -> impl Iterator<Item = Problem> {
    const TEXT: &str = "the store knows a job with no name by its command, so while hosts have different versions of the line, both run; put `# solocron: name = \"NAME\"` above each line";
    let mut files = HashSet::new();
    let unnamed = jobs.iter().filter(|merged| merged.job.has_generated_name && merged.job.store.lock_store.is_some());
    let firsts = unnamed.map(|merged| &merged.job.origin).filter(move |origin| files.insert(&origin.file));
    firsts.map(|origin| origin.warning(TEXT))
}

/// The last good table with its crontabs read again, for when the main file has an error. That error must not block
/// users' edits, nor keep solocron running the host's crontabs after a cron daemon has been started.
pub fn reload_into(sources: &Sources, last_good: &Table) -> Table {
    let mut loaded = Loaded { table: last_good.clone(), ..Loaded::default() };
    loaded.table.jobs.retain(|job| !job.origin.crontab);
    load(sources, &mut loaded);
    consistency::check(sources, &mut loaded);
    loaded.keep_failed_from(last_good);
    if loaded.rejected { last_good.clone() } else { loaded.table }
}

/// Reads the crontabs, the host's included even if another cron daemon runs them.
pub fn read(sources: &Sources, loaded: &mut Loaded) -> Crontabs {
    collect(sources, loaded, Vec::new(), true)
}

/// Without `load_host_jobs`, the host's crontabs are read only for their problems.
fn collect(sources: &Sources, loaded: &mut Loaded, inherited: Vec<String>, load_host_jobs: bool) -> Crontabs {
    if sources.system && !load_host_jobs {
        let failed = loaded.failed.clone();
        let mut discarded = Collector::new(loaded, Vec::new());
        discarded.add_host_crontabs(sources);
        discarded.finish();
        loaded.failed = failed;
    }
    let mut collector = Collector::new(loaded, inherited);
    let mut seen = HashSet::new();
    for path in sources.crontabs.iter().filter(|path| seen.insert(*path)) {
        let has_users = path == Path::new("/etc/crontab") || path.starts_with("/etc/cron.d");
        let rules = Rules::from(sources.dialect.unwrap_or(if has_users { Dialect::System } else { Dialect::User }));
        if let Some(crontab) = collector.open(path, Trust::Any, rules) {
            collector.add(crontab, None, None);
        }
    }
    if sources.system && load_host_jobs {
        collector.add_host_crontabs(sources);
    }
    collector.finish()
}

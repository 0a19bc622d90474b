//! Checks the chains that `after` makes, in time that is linear in the table and without recursion.
//!
//! A mistake in a chain is an error of the file that has the `after`. A job that is missing because another file cannot be
//! loaded is not: that is reported, and the jobs after it stay in the table, so that one broken file stops no other.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::common_slots;
use super::loaded::Loaded;
use super::pools::MAX_GUESSES;
use crate::model::text::nearest;
use crate::model::{Job, Name, Problem};

/// How many jobs of a cycle its error names.
const MAX_NAMES: usize = 10;

/// The mistakes in the chains of `jobs`, which have just been read. Each is paired with the index of its job.
pub(super) fn mistakes(jobs: &[Arc<Job>], loaded: &Loaded) -> Vec<(usize, String)> {
    let index = index_by_name(jobs);
    let mut mistakes = Vec::new();
    let has_failed_file = loaded.failed.iter().any(|file| !loaded.user_crontabs.contains(file));
    let names_are_complete = !has_failed_file && !loaded.may_lack_jobs;
    for (at, job) in jobs.iter().enumerate() {
        for name in &job.timing.after {
            let mistake = match index.get(name).map(|upstream| &jobs[*upstream]) {
                // Otherwise that user could make this file invalid, by removing the line.
                Some(upstream) if loaded.user_crontabs.contains(&upstream.origin.file) => {
                    Some("which is in a user's crontab; move that job to the table".to_owned())
                }
                // In a file with errors, a job may lack its schedule only because that could not be read.
                Some(upstream) if loaded.rejected && upstream.schedules.is_empty() => None,
                Some(upstream) => why_without_slots(upstream).map(str::to_owned),
                None if names_are_complete => {
                    let others =
                        jobs.iter().map(|other| other.name.as_str()).filter(|other| *other != job.name.as_str());
                    Some(match (mistakes.len() < MAX_GUESSES).then(|| nearest(name.as_str(), others)).flatten() {
                        Some(guess) => format!("but there is no such job; did you mean `{guess}`?"),
                        None => "but there is no such job; add it, or remove it from `after`".to_owned(),
                    })
                }
                None => None,
            };
            mistakes.extend(mistake.map(|mistake| (at, about(job, name, &mistake))));
        }
    }
    mistakes.extend(walk(jobs, &index).cycles);
    mistakes
}

/// Rejects a table in which the last good jobs of a broken file make a cycle with the jobs of other files.
pub fn reject_cycles(loaded: &mut Loaded) {
    let jobs = &loaded.table.jobs;
    if loaded.rejected || !has_chains(jobs) {
        return;
    }
    for (at, text) in walk(jobs, &index_by_name(jobs)).cycles {
        let mut problem = Problem::error(jobs[at].origin.file.clone(), text).on_line(jobs[at].origin.line);
        problem.remedy = Some("it includes the last good jobs of a file with an error, so fix that file".into());
        loaded.problems.push(problem);
        loaded.rejected = true;
    }
}

/// Reports each job of a finished table that will not become due, because of the jobs in its `after`.
pub fn report_blocked(loaded: &mut Loaded) {
    let table = &loaded.table;
    if !has_chains(&table.jobs) {
        return;
    }
    let order = walk(&table.jobs, &index_by_name(&table.jobs)).order;
    loaded.problems.extend(common_slots::warnings(table, &order, Timestamp::now()));
    for job in table.jobs.iter().filter(|job| job.timing.enabled) {
        let file = || job.origin.file.clone();
        for name in &job.timing.after {
            let problem = match table.job(name).map(|upstream| (upstream, why_without_slots(upstream))) {
                None => {
                    let text = "which is not loaded, so neither runs; check the name, and the file that has that job";
                    Problem::error(file(), about(job, name, text))
                }
                Some((_, Some(text))) => Problem::error(file(), about(job, name, text)),
                Some((upstream, None)) if !upstream.timing.enabled => {
                    Problem::warning(file(), about(job, name, "which is disabled, so neither runs; disable both"))
                }
                Some(_) => continue,
            };
            loaded.problems.push(problem.on_line(job.origin.line));
        }
    }
}

fn about(job: &Job, upstream: &Name, text: &str) -> String {
    format!("job `{}` runs after `{upstream}`, {text}", job.name)
}

fn why_without_slots(job: &Job) -> Option<&'static str> {
    if job.is_worker() {
        Some("which is an `@always` job and has no slots; name a job with a schedule")
    } else if !job.timing.after.is_empty() || job.schedules.iter().any(|schedule| schedule.has_slots()) {
        None
    } else if job.schedules.is_empty() {
        Some("which has no slots, since it only runs by hand; give that job a `schedule`")
    } else {
        Some("which has no slots, since its schedule names no date that exists; fix that schedule")
    }
}

pub(super) fn has_chains(jobs: &[Arc<Job>]) -> bool {
    jobs.iter().any(|job| !job.timing.after.is_empty())
}

fn index_by_name(jobs: &[Arc<Job>]) -> HashMap<&Name, usize> {
    jobs.iter().enumerate().map(|(at, job)| (&job.name, at)).collect()
}

#[derive(Default)]
struct Walk {
    /// Jobs that close a cycle, each with its error. Without these jobs there is no cycle.
    cycles: Vec<(usize, String)>,
    /// Every job, after those in its `after`.
    order: Vec<usize>,
}

/// Searches depth first, from each job to those in its `after`.
fn walk(jobs: &[Arc<Job>], index: &HashMap<&Name, usize>) -> Walk {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        New,
        OnPathAt(usize),
        Done,
    }
    let mut walk = Walk::default();
    let mut visits = vec![Visit::New; jobs.len()];
    for start in 0..jobs.len() {
        if visits[start] != Visit::New {
            continue;
        }
        visits[start] = Visit::OnPathAt(0);
        // Each job on the path, with the names in its `after` that are still to be followed.
        let mut path = vec![(start, jobs[start].timing.after.iter())];
        while let Some((at, names)) = path.last_mut() {
            let at = *at;
            let Some(name) = names.next() else {
                visits[at] = Visit::Done;
                walk.order.push(at);
                path.pop();
                continue;
            };
            let Some(&upstream) = index.get(name) else { continue };
            match visits[upstream] {
                Visit::New => {
                    visits[upstream] = Visit::OnPathAt(path.len());
                    path.push((upstream, jobs[upstream].timing.after.iter()));
                }
                Visit::OnPathAt(depth) => {
                    let cycle = path[depth..].iter().map(|(at, _)| jobs[*at].name.as_str());
                    walk.cycles.push((at, describe_cycle(&jobs[at].name, cycle)));
                }
                Visit::Done => {}
            }
        }
    }
    walk
}

/// `cycle` leads from a job in the `after` of `job` back to `job`.
fn describe_cycle<'a>(job: &Name, cycle: impl ExactSizeIterator<Item = &'a str>) -> String {
    let length = cycle.len();
    let mut names = cycle.take(MAX_NAMES).collect::<Vec<_>>().join(" after ");
    if length > MAX_NAMES {
        names += &format!(" after … after {job} ({length} jobs)");
    }
    format!("`after` makes a cycle: {job} after {names}; give one of these jobs a `schedule` in place of `after`")
}

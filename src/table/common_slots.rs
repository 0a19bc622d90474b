//! Finds the jobs whose `after` joins schedules that never name the same time, so that they are never due.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use crate::model::{Job, Problem, Table};
use crate::schedule::{Schedule, Timetable};

/// Two schedules that have not met after this many slots of each are reported.
const MAX_SEARCH_STEPS: usize = 1000;
/// Each warning may have cost a whole search, so the check ends after this many.
const MAX_WARNINGS: usize = 20;

/// `order` has the positions of the table's jobs, each after those in its `after`.
pub fn warnings(table: &Table, order: &[usize], now: Timestamp) -> Vec<Problem> {
    // For each job, one job with a schedule that has all of its slots.
    let mut sources: Vec<Option<&Job>> = vec![None; table.jobs.len()];
    let mut searches = HashMap::new();
    let mut warnings = Vec::new();
    for &at in order {
        let job = &*table.jobs[at];
        let mut upstreams = job.timing.after.iter().filter_map(|name| sources[table.position(name)?]);
        let Some(first) = upstreams.next() else {
            sources[at] = Some(job).filter(|job| job.schedules.iter().any(Schedule::has_slots));
            continue;
        };
        let mut meets_first = |other| {
            *searches.entry([first, other].map(schedule_key)).or_insert_with(|| have_common_slot([first, other], now))
        };
        if let Some(other) = upstreams.find(|other| job.timing.enabled && !meets_first(other)) {
            let text = format!(
                "job `{}` needs `{}` and `{}` to succeed for the same slot, but none of their coming slots is the same; give them one schedule, or put one after the other",
                job.name, first.name, other.name
            );
            warnings.push(Problem::warning(job.origin.file.clone(), text).on_line(job.origin.line));
        }
        if warnings.len() == MAX_WARNINGS {
            break;
        }
        sources[at] = Some(first);
    }
    warnings
}

fn schedule_key(job: &Job) -> Vec<&str> {
    job.schedules.iter().map(Schedule::as_str).chain([job.timing.timezone.name()]).collect()
}

fn have_common_slot(jobs: [&Job; 2], now: Timestamp) -> bool {
    if jobs.iter().all(|job| job.schedules.iter().any(Schedule::is_reboot)) {
        return true;
    }
    let [one, other] = jobs.map(|job| Timetable::new(&job.schedules, &job.timing.timezone));
    let mut after = now;
    for _ in 0..MAX_SEARCH_STEPS {
        match (one.next(after), other.next(after)) {
            (Some(ours), Some(theirs)) if ours == theirs => return true,
            (Some(ours), Some(theirs)) => after = ours.max(theirs) - SignedDuration::from_secs(1),
            _ => break,
        }
    }
    false
}

//! Finds the job that a person means by a part of its name or description.

use serde::{Deserialize, Serialize};

use super::job::Job;
use super::name::Name;
use super::text::printable;

/// No more are looked for, since the text is ambiguous anyway.
pub const MAX_MATCHES: usize = 20;
const MAX_DESCRIPTION_CHARS: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    pub job: Name,
    pub about: String,
}

/// A job's description and where it is written, for one line of a list.
pub fn about(description: &str, origin: &str) -> String {
    let description = description.lines().next().unwrap_or_default();
    printable(format!("{description:.MAX_DESCRIPTION_CHARS$}  {origin}").trim()).into_owned()
}

impl Job {
    pub fn about(&self) -> String {
        about(self.description.as_deref().unwrap_or_default(), &self.origin.to_string())
    }
}

/// Those of the jobs that are lines of a crontab.
pub fn crontab_lines<'a>(jobs: impl Iterator<Item = &'a Job>) -> Vec<Match> {
    jobs.filter(|job| job.origin.crontab).map(|job| Match { job: job.name.clone(), about: job.about() }).collect()
}

/// The job that has this name; or else those whose description it is; or else those that have it as a part of either.
pub fn matches<'a>(jobs: impl Iterator<Item = &'a Job> + Clone, text: &str) -> Vec<Match> {
    let part = text.trim().to_lowercase();
    let description = |job: &Job| job.description.as_deref().unwrap_or_default().to_lowercase();
    let tests: [&dyn Fn(&Job) -> bool; 3] =
        [&|job| job.name.as_str() == text, &|job| description(job) == part, &|job| {
            job.name.as_str().to_lowercase().contains(&part) || description(job).contains(&part)
        }];
    let found_by = |test: &&dyn Fn(&Job) -> bool| -> Vec<Match> {
        let found = jobs.clone().filter(|job| test(job)).take(MAX_MATCHES);
        found.map(|job| Match { job: job.name.clone(), about: job.about() }).collect()
    };
    tests.iter().map(found_by).find(|found| !found.is_empty()).unwrap_or_default()
}

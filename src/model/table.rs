//! The table: every job, wherever it is written, and the files it comes from.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::job::Job;
use super::name::Name;
use super::settings::Settings;

#[derive(Clone, Debug, Default)]
pub struct Table {
    /// Sorted by name, each name once.
    pub jobs: Vec<Arc<Job>>,
    pub defaults: Arc<Settings>,
    /// `[defaults]` sets `background`, so crontab jobs take it in place of their own default.
    pub background_is_set: bool,
    /// What the jobs of the host's crontabs start from, if the table has `[system_defaults]`.
    pub system_defaults: Option<Arc<Settings>>,
    /// That section sets `background`.
    pub system_background_is_set: bool,
    /// Some of its files could not be used.
    pub incomplete: bool,
    /// Another cron daemon runs the host's crontabs, so their jobs are left out.
    pub left_to_cron: bool,
    /// For the crontabs whose errors leave them no job: jobs that never run, and through which each `MAILTO` is notified.
    pub stand_ins: Vec<Arc<Job>>,
    /// For each job whose crontab line has been edited, its name in the daemon's previous table.
    pub earlier_names: BTreeMap<Name, Name>,
    /// The daemon's variables that a file has named as secrets since the daemon started. A file may stop naming one
    /// only because it is broken, while its last good jobs still run.
    pub secret_variables: BTreeSet<String>,
    /// How many of each pool's jobs may run at once. Each size is at least 1.
    pub pools: BTreeMap<Name, u32>,
    pub listen: Option<SocketAddr>,
    pub retention: Retention,
}

impl Table {
    pub const MAX_JOBS: usize = 100_000;
    pub const MAX_FILE_BYTES: u64 = 16 << 20;

    pub fn position(&self, name: &Name) -> Option<usize> {
        self.jobs.binary_search_by(|job| job.name.cmp(name)).ok()
    }

    pub fn job(&self, name: &Name) -> Option<&Arc<Job>> {
        self.position(name).map(|index| &self.jobs[index])
    }

    /// The jobs whose schedules give a job its slots: itself, or those at the far end of its `after`.
    pub fn chain_heads<'a>(&'a self, job: &'a Job) -> Vec<&'a Job> {
        let (mut heads, mut seen, mut to_visit) = (Vec::new(), BTreeSet::new(), vec![job]);
        while let Some(job) = to_visit.pop() {
            if job.timing.after.is_empty() {
                heads.push(job);
            }
            let upstreams = job.timing.after.iter().filter(|name| seen.insert(*name));
            to_visit.extend(upstreams.filter_map(|name| self.job(name)).map(|job| &**job));
        }
        heads
    }
}

/// The error for a name that is not among the jobs `known`, with the one that may have been meant.
pub fn unknown_job<'a>(name: &Name, known: impl IntoIterator<Item = &'a Name>) -> anyhow::Error {
    match super::text::nearest(name.as_str(), known.into_iter().map(Name::as_str)) {
        Some(nearest) => anyhow::anyhow!("there is no job `{name}`; did you mean `{nearest}`?"),
        None => anyhow::anyhow!("there is no job `{name}`; `solocron status` lists the jobs"),
    }
}

/// How much of the past is kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub keep_history: Duration,
    pub max_state_size: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { keep_history: Duration::from_secs(30 * 86_400), max_state_size: 1 << 30 }
    }
}

/// The files that make up a table, by absolute path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sources {
    pub config: Option<PathBuf>,
    /// `config` is the default path, which nobody named. Its owner and mode are checked, and under `system` it may be absent.
    pub config_is_default: bool,
    pub crontabs: Vec<PathBuf>,
    pub dialect: Option<Dialect>,
    pub system: bool,
    /// Replaces the spool folders of `system`, as busybox's `crond -c` does.
    pub spool: Option<PathBuf>,
    /// The default `overlap` is `allow`, as under supercronic's `-overlapping`.
    pub overlapping: bool,
    /// The default `shutdown_wait` is for ever, as under supercronic.
    pub wait_forever: bool,
    #[serde(default)]
    pub flags: CronFlags,
    /// Includes the host's crontabs even while another cron runs them, to show what would run.
    #[serde(skip)]
    pub preview: bool,
}

/// What the command line of another cron asks of the way in which crontabs are read and run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CronFlags {
    /// cronie's `-m off` and `-s`.
    pub no_mail: bool,
    /// cronie's `-p`: a crontab may have any owner and mode.
    pub any_file: bool,
    /// cronie's `-P`: jobs get the daemon's `PATH`.
    pub inherit_path: bool,
    /// Debian's `-l`: `/etc/cron.d` may have names such as `example.com-job`.
    pub lsb_names: bool,
    /// dcron's `-s`: a folder of crontabs that have no user column and are root's.
    pub root_crontabs: Option<PathBuf>,
    /// The daemon was started as `supercronic`, so its jobs get [`super::SupercronicLabels`].
    pub supercronic: bool,
}

/// The cron whose syntax a crontab is written in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Dialect {
    /// A user's crontab, as Debian's cron and cronie read it
    User,
    /// The same with a user column, as in /etc/crontab
    System,
    /// As supercronic reads it
    Supercronic,
    /// As busybox crond reads it
    Busybox,
}

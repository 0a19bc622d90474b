//! A job: what to run, when, as whom, and under which lock.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Name, words};
use crate::schedule::{Schedule, Timetable, Zone};
use crate::sys::proc::ProcessId;
use crate::sys::stable_hash;

/// A job is serialized only to reach its runner, which has no use for its schedules.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: Name,
    pub command: Command,
    #[serde(skip)]
    pub schedules: Box<[Schedule]>,
    pub lock: Name,
    pub description: Option<Box<str>>,
    pub origin: Origin,
    /// Shared between the jobs that have the same, which in a large table is most of them.
    pub settings: Arc<Settings>,
}

/// Where a job is written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub file: Arc<Path>,
    pub line: u32,
    pub crontab: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Shell(Box<str>),
    Argv(Box<[String]>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    #[serde(skip)]
    pub timezone: Zone,
    pub enabled: bool,
    pub user: Option<String>,
    pub group: Option<String>,
    pub directory: Option<PathBuf>,
    pub shell: PathBuf,
    pub stdin: String,
    /// Start from an empty environment, in the user's home, even as the daemon's own user. The host's crontabs do.
    pub fresh_env: bool,
    pub env: BTreeMap<String, Secret>,
    pub env_files: Vec<PathBuf>,
    pub nice: Option<i32>,
    pub umask: Option<u32>,
    pub overlap: Overlap,
    pub queue_timeout: Duration,
    pub queue_limit: u32,
    pub timeout: Option<Duration>,
    /// See [`Settings::grace`].
    pub kill_after: Option<Duration>,
    pub background: Background,
    /// None is for ever.
    pub shutdown_wait: Option<Duration>,
    pub lock_file: LockFile,
    pub unless_pidfile: Option<PathBuf>,
    pub unless_process: Option<String>,
    /// Copies of this job that cron started before it handed over.
    pub unless_running: Vec<ProcessId>,
    /// Cron has run this job's `@reboot` in this boot.
    #[serde(skip)]
    pub booted: bool,
    pub lock_store: Option<Secret>,
    pub fleet: Option<String>,
    pub lease: Duration,
    pub store_key: Option<String>,
    pub on_store_down: OnStoreDown,
    pub retries: u32,
    pub retry_delay: Duration,
    pub catch_up: Option<Duration>,
    pub jitter: Option<Duration>,
    pub keep_output: u64,
    pub notify: Vec<Notify>,
    pub ping: Option<Secret>,
    pub mail: Option<Mail>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            timezone: Zone::default(),
            enabled: true,
            user: None,
            group: None,
            directory: None,
            shell: "/bin/sh".into(),
            stdin: String::new(),
            fresh_env: false,
            env: BTreeMap::new(),
            env_files: Vec::new(),
            nice: None,
            umask: None,
            overlap: Overlap::Skip,
            queue_timeout: Duration::from_secs(3600),
            queue_limit: 1,
            timeout: None,
            kill_after: None,
            background: Background::Wait,
            shutdown_wait: Some(Duration::from_secs(5)),
            lock_file: LockFile::InState,
            unless_pidfile: None,
            unless_process: None,
            unless_running: Vec::new(),
            booted: false,
            lock_store: None,
            fleet: None,
            lease: Duration::from_secs(30),
            store_key: None,
            on_store_down: OnStoreDown::Skip,
            retries: 0,
            retry_delay: Duration::from_secs(10),
            catch_up: None,
            jitter: None,
            keep_output: 1 << 20,
            notify: Vec::new(),
            ping: None,
            mail: None,
        }
    }
}

impl Settings {
    /// The time between TERM and KILL. Unless the table sets it, it is shorter at shutdown, so that with the default
    /// `shutdown_wait` all is over within the ten seconds that `docker stop` allows.
    pub fn grace(&self, at_shutdown: bool) -> Duration {
        self.kill_after.unwrap_or(Duration::from_secs(if at_shutdown { 3 } else { 10 }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Overlap {
    Skip,
    Queue,
    Replace,
    Allow,
}

/// What becomes of the processes that are left when the command exits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Background {
    /// The run, and so the lock, lasts until they end
    Wait,
    /// They are ended
    Kill,
    /// They live on without the lock
    Detach,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LockFile {
    InState,
    At(PathBuf),
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum OnStoreDown {
    Skip,
    Run,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notify {
    Webhook { url: Secret, output: bool },
    Mail(String),
    Command(Vec<String>),
}

/// A crontab's request to mail a job's output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mail {
    pub to: String,
    pub from: Option<String>,
    pub content_type: Option<String>,
    pub only_on_failure: bool,
}

/// A value that must reach no log. It has no `Display`, and its `Debug` shows nothing.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Secret {
    Text(String),
    Env(String),
    File(PathBuf),
}

impl Secret {
    /// Reads the value now, so that a rotated secret needs no reload.
    pub fn reveal(&self) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Env(name) => std::env::var(name).ok().with_context(|| format!("the variable {name} is not set")),
            Self::File(path) => {
                let text =
                    super::read_text(path, 1 << 20).with_context(|| format!("cannot read {}", path.display()))?;
                Ok(text.trim_end_matches(['\r', '\n']).to_owned())
            }
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Deref for Job {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl Job {
    /// The longest command, in bytes. With its final NUL it is the most that Linux passes as one argument.
    pub const LONGEST_COMMAND: usize = 128 * 1024 - 1;

    /// A job with no schedule, under a lock of its own name.
    pub fn new(name: Name, command: Command, origin: Origin, settings: Arc<Settings>) -> Self {
        Self { lock: name.clone(), name, command, schedules: Box::default(), description: None, origin, settings }
    }

    pub fn settings_mut(&mut self) -> &mut Settings {
        Arc::make_mut(&mut self.settings)
    }

    pub fn timetable(&self) -> Timetable<'_> {
        Timetable::new(if self.enabled { &self.schedules } else { &[] }, &self.timezone)
    }

    /// Whether two jobs differ in no more than where they are written.
    pub fn same_as(&self, other: &Self) -> bool {
        (&self.name, &self.command, &self.schedules, &self.lock, &self.description, &self.settings)
            == (&other.name, &other.command, &other.schedules, &other.lock, &other.description, &other.settings)
    }

    pub fn argv(&self) -> Vec<String> {
        match &self.command {
            Command::Shell(text) => vec![self.shell.to_string_lossy().into_owned(), "-c".into(), text.to_string()],
            Command::Argv(argv) => argv.to_vec(),
        }
    }

    /// What the command runs, seen through shells and wrappers.
    pub fn calls(&self) -> Vec<words::Call> {
        words::calls(&self.argv())
    }

    pub fn program(&self) -> String {
        words::program(&self.argv())
    }

    /// Marks by which a job is recognised under a new name: the same command, or the same program in the same crontab.
    pub fn kin(&self) -> Vec<u64> {
        let user = self.user.clone().unwrap_or_default();
        let mut kin = vec![stable_hash(self.argv().iter().chain([&user]))];
        if self.origin.crontab {
            kin.push(stable_hash([self.origin.file.to_string_lossy().into_owned(), user, self.program()]));
        }
        kin
    }

    /// This job's share of its `jitter` on a host, the same for every slot.
    pub fn delay_on(&self, host: &str) -> Duration {
        let draw = |most: Duration| {
            fastrand::Rng::with_seed(stable_hash([self.name.as_str(), host])).u64(..=most.as_millis() as u64)
        };
        Duration::from_millis(self.jitter.map_or(0, draw))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

//! A job: what to run, when, as whom, and under which lock.

use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::problem::Problem;
use super::secret::Secret;
use super::settings::{Overlap, Settings};
use crate::schedule::{Schedule, Timetable};
use crate::shell::calls::{self, Call};
use crate::shell::summary::Summary;
use crate::shell::words;
use crate::sys::proc::ProcessId;
use crate::sys::stable_hash;

/// A job dereferences to its [`Settings`], so `job.process` is `job.settings.process`.
///
/// It is serialized only for this program's own children, its runner and `solocron deliver`, and is never stored. They
/// get neither its schedules nor its zone.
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
    /// Set for a job of the host's crontabs that cron has run in this boot.
    pub handover: Option<Box<Handover>>,
    #[serde(skip)]
    pub has_generated_name: bool,
    /// It is from one of the host's crontabs, which cron runs when solocron does not.
    #[serde(skip)]
    pub is_of_host: bool,
    #[serde(skip)]
    pub supercronic: Option<Box<SupercronicLabels>>,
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

/// With the command, how supercronic's log and metrics identify a job.
#[derive(Clone, Debug, PartialEq)]
pub struct SupercronicLabels {
    /// Among the jobs of its file, from 0.
    pub position: usize,
    /// As it is written.
    pub schedule: String,
}

/// What a cron daemon did with a job before it handed the job over. This is found on the host, and is no setting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    /// Cron has run the job's `@reboot` in this boot.
    pub ran_at_boot: bool,
    /// The copies that cron started. While one is alive, the job's lock counts as busy. With no daemon, `solocron run` adds
    /// those from before an edit of the line.
    pub running: Vec<ProcessId>,
}

impl Deref for Job {
    type Target = Settings;

    fn deref(&self) -> &Settings {
        &self.settings
    }
}

impl Job {
    /// The longest command, in bytes. With its final NUL it is the most that Linux passes as one argument.
    pub const MAX_COMMAND_BYTES: usize = 128 * 1024 - 1;

    /// The most that a job takes as JSON. It reaches its runner in one message.
    pub const MAX_ENCODED_BYTES: usize = (1 << 20) - (8 << 10);

    /// A worker that has run this long is no longer in a crash loop.
    pub const WORKER_SETTLES_AFTER: Duration = Duration::from_secs(60);

    /// A job with no schedule, under a lock of its own name.
    pub fn new(name: Name, command: Command, origin: Origin, settings: Arc<Settings>) -> Self {
        Self {
            lock: name.clone(),
            name,
            command,
            schedules: Box::default(),
            description: None,
            origin,
            settings,
            handover: None,
            has_generated_name: false,
            is_of_host: false,
            supercronic: None,
        }
    }

    pub fn settings_mut(&mut self) -> &mut Settings {
        Arc::make_mut(&mut self.settings)
    }

    pub fn timetable(&self) -> Timetable<'_> {
        Timetable::new(if self.timing.enabled { &self.schedules } else { &[] }, &self.timing.timezone)
    }

    /// The slots of its schedules, even while it is disabled.
    pub fn slots(&self) -> Timetable<'_> {
        Timetable::new(&self.schedules, &self.timing.timezone)
    }

    /// Whether its schedule is `@always`.
    pub fn is_worker(&self) -> bool {
        self.schedules.iter().any(Schedule::is_always)
    }

    /// As `always` or `after dump, export`, for the jobs that have no times of their own.
    pub fn untimed_start(&self) -> Option<String> {
        if self.is_worker() {
            return Some("always".into());
        }
        let names: Vec<&str> = self.timing.after.iter().map(Name::as_str).collect();
        (!names.is_empty()).then(|| format!("after {}", names.join(", ")))
    }

    /// Whether two jobs differ in no more than where they are written.
    pub fn same_as(&self, other: &Self) -> bool {
        (&self.name, &self.command, &self.schedules, &self.lock, &self.description, &self.settings)
            == (&other.name, &other.command, &other.schedules, &other.lock, &other.description, &other.settings)
            && (&self.handover, &self.supercronic) == (&other.handover, &other.supercronic)
    }

    pub fn argv(&self) -> Vec<String> {
        match &self.command {
            Command::Shell(text) => {
                vec![self.process.shell.to_string_lossy().into_owned(), "-c".into(), text.to_string()]
            }
            Command::Argv(argv) => argv.to_vec(),
        }
    }

    /// What the command runs, seen through shells and wrappers.
    pub fn calls(&self) -> Vec<Call> {
        match &self.command {
            Command::Shell(text) => calls::of_shell(&self.process.shell.to_string_lossy(), text),
            Command::Argv(argv) => calls::of_argv(argv),
        }
    }

    pub fn program(&self) -> String {
        calls::program_of(&self.calls(), self.argv().first().map_or("", String::as_str))
    }

    /// The command as one line of shell text.
    pub fn command_text(&self) -> String {
        match &self.command {
            Command::Shell(text) => text.to_string(),
            Command::Argv(argv) => argv.iter().map(|word| words::quote(word)).collect::<Vec<_>>().join(" "),
        }
    }

    /// What its `calls` do, in a few words.
    pub fn summary(&self, calls: &[Call]) -> Summary {
        let has_variables = calls.iter().flat_map(|call| &call.words).any(|word| word.starts_with('$'));
        let variables = self.process.env.iter().filter_map(|(name, value)| match value {
            Secret::Text(text) if has_variables => Some((name.clone(), text.clone())),
            _ => None,
        });
        Summary::of(calls, variables.collect())
            .unwrap_or_else(|| Summary { program: self.program(), ..Summary::default() })
    }

    /// Hashes by which a job is recognised after it has been renamed. A job that shares one has the same command and
    /// user, or the same program and user in the same crontab.
    pub fn fingerprints(&self) -> Vec<u64> {
        let user = self.process.user.clone().unwrap_or_default();
        let mut fingerprints = vec![stable_hash(self.argv().iter().chain([&user]))];
        if self.origin.crontab {
            fingerprints.push(stable_hash([self.origin.file.to_string_lossy().into_owned(), user, self.program()]));
        }
        fingerprints
    }

    /// A hash of all that decides what the job does, which discarding its output does not. In a fleet, two names for it
    /// are one job.
    pub fn identity(&self) -> u64 {
        let process = &self.process;
        let surroundings = (&process.user, &process.directory, &process.stdin, &process.env, &process.env_files);
        let mut argv = self.argv();
        if let (Command::Shell(text), Some(last)) = (&self.command, argv.last_mut()) {
            *last = without_discards(text).to_owned();
        }
        stable_hash(serde_json::to_string(&(argv, surroundings)))
    }

    /// A hash of all that decides when it is due.
    pub fn schedule_hash(&self) -> u32 {
        let schedules = self.schedules.iter().filter(|_| self.timing.enabled).map(|schedule| schedule.as_str());
        stable_hash(schedules.chain([self.timing.timezone.name()])) as u32
    }

    /// Its lock, unless its runs may overlap.
    pub fn exclusive_lock(&self) -> Option<&Name> {
        (self.locking.overlap != Overlap::Allow).then_some(&self.lock)
    }

    pub fn has_store(&self) -> bool {
        self.store.lock_store.is_some()
    }

    /// How long `jitter` delays this job on a host. It is the same for every slot.
    pub fn jitter_on(&self, host: &str) -> Duration {
        let random_millis = |max: Duration| {
            fastrand::Rng::with_seed(stable_hash([self.name.as_str(), host])).u64(..=max.as_millis() as u64)
        };
        Duration::from_millis(self.timing.jitter.map_or(0, random_millis))
    }
}

/// Shell text without the `>/dev/null`, `2>&1` and the like at its end. A redirection to a file stays, since the file may
/// be the job's work.
fn without_discards(text: &str) -> &str {
    std::iter::successors(Some(text.trim_end()), |text| before_discard(text)).last().unwrap_or(text)
}

fn before_discard(text: &str) -> Option<&str> {
    let rest = ["/dev/null", "&1", "&2"].iter().find_map(|target| text.strip_suffix(target))?;
    let rest = rest.trim_end().strip_suffix('>')?;
    let rest = rest.strip_suffix('>').unwrap_or(rest);
    let rest = [" 1", " 2", "&"].iter().find_map(|stream| rest.strip_suffix(stream)).unwrap_or(rest);
    (!rest.ends_with('\\')).then(|| rest.trim_end())
}

impl Origin {
    pub fn warning(&self, text: impl fmt::Display) -> Problem {
        Problem::warning(self.file.clone(), text).on_line(self.line)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

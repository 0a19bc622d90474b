//! Finds and reads crontabs, those named and the host's, and adds their jobs to the table.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use nix::unistd::User;

use super::base_settings::{self, Bases};
use super::host::spool::{self, Spool};
use super::host::{self, CrontabFile, Flavour, Layout};
use super::jobs::{Jobs, MergedJob};
use super::{Crontab, Rules, handover};
use crate::model::{Dialect, Problem, Sources, Table};
use crate::table::{Loaded, consistency};

const LEFT: &str = "so the host's crontabs are left to it";

/// What has been read.
#[derive(Default)]
pub struct Found {
    pub crontabs: Vec<Crontab>,
    pub jobs: Vec<MergedJob>,
    /// Files that have errors, and that the host's cron does not run either.
    pub ignored_by_cron: HashSet<Arc<Path>>,
}

pub fn load(sources: &Sources, loaded: &mut Loaded) {
    let mut other_cron = None;
    if sources.system {
        loaded.watch.extend(host::cron::signs());
        other_cron = host::cron::other_crons().into_iter().next();
    }
    let inherited = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).collect();
    let obey_host = other_cron.is_none() || sources.preview;
    let merged = gather(sources, loaded, inherited, obey_host).jobs;
    loaded.problems.extend(unnamed_in_store(&merged));
    let mut jobs: Vec<_> = merged.into_iter().map(|merged| merged.job).collect();
    match other_cron {
        Some(other_cron) => loaded.problems.push(Problem::warning(
            Path::new("/etc/crontab"),
            format!("{other_cron}, {LEFT}; `solocron takeover` hands them to solocron"),
        )),
        None if sources.system => handover::allow_for_cron(&mut jobs),
        None => {}
    }
    loaded.table.jobs.extend(jobs.into_iter().map(Arc::new));
}

/// A warning for each file with a job that a store knows by the hash of its command.
fn unnamed_in_store(jobs: &[MergedJob]) -> impl Iterator<Item = Problem> {
    const TEXT: &str = "the store knows a job with no name by its command, so while hosts have different versions of the line, both run; put `# solocron: name = \"NAME\"` above each line";
    let mut files = HashSet::new();
    let unnamed = jobs.iter().filter(|merged| merged.stem.is_some() && merged.job.store.lock_store.is_some());
    let firsts = unnamed.map(|merged| &merged.job.origin).filter(move |origin| files.insert(&origin.file));
    firsts.map(|origin| Problem::warning(origin.file.clone(), TEXT).on_line(origin.line))
}

/// The last good table with the crontabs as they are now. A slip in the main file must neither hold up users' edits,
/// nor keep the host's crontabs from a cron that has been started.
pub fn refreshed(sources: &Sources, last_good: &Table) -> Table {
    let mut loaded = Loaded { table: last_good.clone(), ..Loaded::default() };
    loaded.table.jobs.retain(|job| !job.origin.crontab);
    load(sources, &mut loaded);
    consistency::check(sources, &mut loaded);
    loaded.keep_failed_from(last_good);
    if loaded.rejected { last_good.clone() } else { loaded.table }
}

/// Whether this is the warning that another cron has the host's crontabs.
pub fn is_left_to_cron(problem: &Problem) -> bool {
    problem.message.ends_with(LEFT)
}

/// Reads crontabs for what they say, whoever runs them now.
pub fn read(sources: &Sources, loaded: &mut Loaded) -> Found {
    gather(sources, loaded, Vec::new(), true)
}

/// What would be wrong with a user's crontab once it was in the spool.
pub fn vet(sources: &Sources, user: &User, label: &Path, bytes: &[u8]) -> Vec<Problem> {
    let mut loaded = Loaded::default();
    let mut gathering = Gathering::new(&mut loaded, Vec::new());
    gathering.add(super::parse(label, bytes, spool_rules(sources, user)), Some(&user.name), true);
    let jobs = gathering.finish().jobs;
    loaded.table.jobs = jobs.into_iter().map(|merged| Arc::new(merged.job)).collect();
    consistency::check(&Sources::default(), &mut loaded);
    loaded.problems.sort_by_key(|problem| problem.line);
    loaded.problems
}

/// Puts a crontab in the spool, unless it has an error.
pub fn install(sources: &Sources, spool: &Spool, bytes: &[u8]) -> anyhow::Result<()> {
    if let Some(error) =
        vet(sources, &spool.user, Path::new("the crontab"), bytes).iter().find(|problem| problem.is_error())
    {
        anyhow::bail!("{error}");
    }
    spool.install(bytes, spool_rules(sources, &spool.user).largest_file())
}

pub fn spool_rules(sources: &Sources, user: &User) -> Rules {
    let layout = layout(sources);
    host_rules(&layout, layout.spool_dialect(), user.uid.as_raw())
}

pub fn layout(sources: &Sources) -> Layout {
    Layout::of(Path::new("/"), sources.dialect, sources.spool.as_deref())
}

/// The rules for a crontab of the host that the user `uid` can write.
pub fn host_rules(layout: &Layout, dialect: Dialect, uid: u32) -> Rules {
    let debian = layout.flavour == Flavour::Debian;
    Rules { dialect, debian, empty_values: layout.empty_values, restricted: uid != 0 }
}

/// Without `obey_host` the host's crontabs are read only for their problems.
fn gather(sources: &Sources, loaded: &mut Loaded, inherited: Vec<String>, obey_host: bool) -> Found {
    if sources.system && !obey_host {
        let failed = loaded.failed.clone();
        let mut aside = Gathering::new(loaded, Vec::new());
        aside.host(sources);
        aside.finish();
        loaded.failed = failed;
    }
    let mut gathering = Gathering::new(loaded, inherited);
    let mut seen = HashSet::new();
    for path in sources.crontabs.iter().filter(|path| seen.insert(*path)) {
        let has_users = path == Path::new("/etc/crontab") || path.starts_with("/etc/cron.d");
        let rules = Rules::from(sources.dialect.unwrap_or(if has_users { Dialect::System } else { Dialect::User }));
        if let Some(crontab) = gathering.open(path, None, rules) {
            gathering.add(crontab, None, false);
        }
    }
    if sources.system && obey_host {
        gathering.host(sources);
    }
    gathering.finish()
}

struct Gathering<'a> {
    loaded: &'a mut Loaded,
    bases: Bases,
    jobs: Jobs,
    found: Found,
}

impl<'a> Gathering<'a> {
    fn new(loaded: &'a mut Loaded, inherited: Vec<String>) -> Self {
        Self { bases: Bases::new(&loaded.table, inherited), loaded, jobs: Jobs::default(), found: Found::default() }
    }

    fn finish(mut self) -> Found {
        let mut jobs = self.jobs.finish(&self.loaded.table.jobs, &mut self.loaded.problems);
        // A user's crontab can name no secret, and must not be able to keep a variable from other users' jobs.
        let broken = self.loaded.errors().map(|error| &error.file).chain(&self.loaded.failed);
        let broken = broken.filter(|file| !self.loaded.users_files.contains(*file)).cloned().collect();
        self.bases.collect_secrets(self.loaded, &jobs, &broken);
        self.bases.inherit_env(&self.loaded.table, &mut jobs);
        Found { jobs, ..self.found }
    }

    fn host(&mut self, sources: &Sources) {
        let layout = layout(sources);
        self.loaded.watch.extend(layout.places().chain(base_settings::FILES.map(Into::into)));
        let (files, unreadable) = layout.files();
        for (folder, error) in unreadable {
            self.fail(&folder, format!("cannot list the crontabs here: {error}"));
        }
        for CrontabFile { path, dialect, owner, ignored } in files {
            // A change of mode can fix it.
            self.loaded.watch.insert(path.clone());
            if owner.as_deref().is_some_and(|owner| self.bases.uid(owner) != Ok(Some(0))) {
                self.loaded.users_files.insert(path.as_path().into());
            }
            let uid = match (ignored, owner.as_deref().map_or(Ok(Some(0)), |owner| self.bases.uid(owner))) {
                (None, Ok(Some(uid))) => uid,
                (None, Err(error)) => {
                    self.loaded.retry = true;
                    self.fail(&path, format!("cannot look up the user of this crontab: {error}"));
                    continue;
                }
                (reason, _) => {
                    if reason.is_none() {
                        // A directory service that is down knows no users either.
                        self.loaded.retry = true;
                        self.loaded.failed.insert(path.as_path().into());
                    }
                    let reason = reason.unwrap_or("there is no user of its name; remove it, or add the user");
                    self.loaded.problems.push(Problem::warning(path, format!("this file is not loaded: {reason}")));
                    continue;
                }
            };
            let rules = host_rules(&layout, dialect, uid);
            let crontab = if sources.spool.is_none() || owner.is_none() {
                // Busybox keeps every user's crontab as root's file.
                self.open(&path, Some(if layout.flavour == Flavour::Busybox { 0 } else { uid }), rules)
            } else if crate::sys::user::uid() == 0 {
                self.parse(&path, spool::read_roots(&path, rules.largest_file()), rules)
            } else {
                self.open(&path, None, rules)
            };
            if let Some(crontab) = crontab {
                self.add(crontab, owner.as_deref(), true);
            }
        }
        // An upgrade of cron can make these files acceptable.
        if !layout.empty_values && !self.found.ignored_by_cron.is_empty() {
            self.loaded.watch.insert(Path::new("/").join(host::debian_version::DPKG_STATUS));
        }
    }

    fn fail(&mut self, path: &Path, text: String) {
        self.loaded.problems.push(Problem::error(path, text));
        self.loaded.failed.insert(path.into());
    }

    fn open(&mut self, path: &Path, writer: Option<u32>, rules: Rules) -> Option<Crontab> {
        let read = self.loaded.read(path, writer, rules.largest_file());
        self.parse(path, read, rules)
    }

    fn parse(&mut self, path: &Path, read: io::Result<Vec<u8>>, rules: Rules) -> Option<Crontab> {
        let read = read.inspect_err(|error| {
            self.fail(path, format!("cannot read this crontab: {error}"));
            if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) {
                self.found.ignored_by_cron.insert(path.into());
            }
        });
        Some(super::parse(path, &read.ok()?, rules))
    }

    fn add(&mut self, mut crontab: Crontab, owner: Option<&str>, of_host: bool) {
        self.check_users(&mut crontab, of_host);
        self.loaded.problems.append(&mut crontab.problems);
        if crontab.ignored_by_cron {
            self.found.ignored_by_cron.insert(crontab.path.clone());
        }
        if crontab.held {
            self.loaded.failed.insert(crontab.path.clone());
        } else {
            let base = |user: Option<&str>| self.bases.get(user.or(owner), crontab.rules, of_host);
            self.jobs.add(&crontab, base, &mut self.loaded.problems);
        }
        self.found.crontabs.push(crontab);
    }

    /// Looks for a user column that names no user, and for one where there should be none.
    fn check_users(&mut self, crontab: &mut Crontab, of_host: bool) {
        let mut seen = HashSet::new();
        for entry in &crontab.entries {
            let first = entry.command.split_once([' ', '\t']).map(|(first, _)| first);
            let Some(word) = entry.user.as_deref().or(first).filter(|word| seen.insert(*word)) else { continue };
            let path = crontab.path.clone();
            let problem = match entry.user {
                None if seen.len() > 100 || !self.bases.is_only_a_user(word) => continue,
                None if of_host => Problem::warning(
                    path,
                    format!(
                        "the command starts with the user name `{word}`; remove it, since a user's crontab has no user column"
                    ),
                ),
                None => Problem::warning(
                    path,
                    format!(
                        "the command starts with the user name `{word}`; for a file with a user column, use --dialect system"
                    ),
                ),
                Some(_) if self.bases.uid(word) != Ok(None) || !crontab.rules.debian && word.parse::<u32>().is_ok() => {
                    continue;
                }
                Some(_) if crontab.rules.debian => {
                    (crontab.held, crontab.ignored_by_cron) = (true, true);
                    Problem::error(path, super::debian_refusal(format_args!("the unknown user `{word}`")))
                }
                // The job stays, since a directory service that is down now may know the user when the job is due.
                Some(_) => Problem::warning(
                    path,
                    format!(
                        "there is no user `{word}`; put one after the schedule, or use --dialect user for a file without them"
                    ),
                ),
            };
            self.loaded.retry |= entry.user.is_some();
            crontab.problems.push(problem.on_line(entry.line));
        }
    }
}

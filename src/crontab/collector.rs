//! Reads crontab files one after another, and collects their jobs and problems.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use super::base_settings::BaseSettings;
use super::host::{self, CrontabFile, Flavour, Layout};
use super::jobs::{Jobs, MergedJob};
use super::line_settings::apply_mail_variables;
use super::parsed::Crontab;
use super::rules::Rules;
use super::{debian, parser};
use crate::model::{Command, Dialect, Job, Name, Origin, Problem, Sources};
use crate::sys::{stable_hash, user};
use crate::table::{Loaded, Trust};

/// In a crontab with no user column, only this many different first words are looked up as user names.
const MAX_USER_LOOKUPS: usize = 100;

/// The crontabs that have been read, and their jobs.
#[derive(Default)]
pub struct Crontabs {
    pub crontabs: Vec<Crontab>,
    pub jobs: Vec<MergedJob>,
    /// Files that have errors, and that the host's cron does not run either.
    pub ignored_by_cron: HashSet<Arc<Path>>,
    /// See [`crate::model::Table::stand_ins`].
    pub stand_ins: Vec<Arc<Job>>,
}

/// Where this host keeps its crontabs.
pub fn layout(sources: &Sources) -> Layout {
    Layout::of(Path::new("/"), sources.dialect, sources.spool.as_deref()).with_flags(&sources.flags)
}

/// The rules for a crontab of the host that the user `uid` can write.
pub fn host_rules(layout: &Layout, dialect: Dialect, uid: u32) -> Rules {
    let debian = layout.flavour == Flavour::Debian;
    let cronie_host = layout.flavour == Flavour::Cronie;
    Rules { dialect, debian, cronie_host, empty_values: layout.empty_values, restricted: uid != 0 }
}

pub struct Collector<'a> {
    loaded: &'a mut Loaded,
    base_settings: BaseSettings,
    jobs: Jobs,
    found: Crontabs,
}

impl<'a> Collector<'a> {
    /// `inherited` names the daemon's variables.
    pub fn new(loaded: &'a mut Loaded, inherited: Vec<String>) -> Self {
        Self {
            base_settings: BaseSettings::new(&loaded.table, inherited),
            loaded,
            jobs: Jobs::default(),
            found: Crontabs::default(),
        }
    }

    pub fn finish(mut self) -> Crontabs {
        let mut jobs = self.jobs.finish(&self.loaded.table.jobs, &mut self.loaded.problems);
        // A user's crontab can name no secret, and must not be able to keep a variable from other users' jobs.
        let broken = self.loaded.errors().map(|error| &error.file).chain(&self.loaded.failed);
        let broken = broken.filter(|file| !self.loaded.user_crontabs.contains(*file)).cloned().collect();
        self.base_settings.collect_secrets(self.loaded, &jobs, &broken);
        self.base_settings.inherit_env(&self.loaded.table, &mut jobs);
        Crontabs { jobs, ..self.found }
    }

    pub fn add_host_crontabs(&mut self, sources: &Sources) {
        let layout = layout(sources);
        self.loaded.watch.extend(layout.places().chain(host::pam::service_files()).chain(["/etc/passwd".into()]));
        let (files, unreadable) = layout.files();
        for (folder, error) in unreadable {
            self.fail(&folder, format!("cannot list the crontabs here: {error}"));
        }
        for file in &files {
            self.add_host_crontab(sources, &layout, file);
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

    fn add_host_crontab(&mut self, sources: &Sources, layout: &Layout, file: &CrontabFile) {
        // A file that is ignored is watched too, since a change of mode can fix it.
        self.loaded.watch.insert(file.path.clone());
        let Some(uid) = self.owner_if_loadable(file) else { return };
        let trust = if layout.flags.any_file {
            Trust::AnyRegularFile
        } else if layout.flavour != Flavour::Busybox {
            Trust::OwnedBy(uid)
        } else if user::uid() == 0 {
            self.warn_if_anyone_can_write(&file.path);
            // Busybox keeps every user's crontab as root's file.
            Trust::RootAnyMode
        } else if uid == user::uid() || sources.preview {
            Trust::AnyRegularFile
        } else {
            let text = "this file is not loaded: only root can run another user's crontab";
            return self.loaded.problems.push(Problem::warning(file.path.as_path(), text));
        };
        if let Some(crontab) = self.open(&file.path, trust, host_rules(layout, file.dialect, uid)) {
            self.add(crontab, file.owner.as_deref(), Some(layout));
        }
    }

    fn warn_if_anyone_can_write(&mut self, path: &Path) {
        if path.metadata().is_ok_and(|file| file.uid() == 0 && file.mode() & 0o002 != 0) {
            let text = "any user can write to this crontab, and busybox crond runs it regardless; `chmod o-w` it";
            self.loaded.problems.push(Problem::warning(path, text));
        }
    }

    /// The uid of the user whose crontab this is. None, with a problem added, if the file is not to be loaded.
    fn owner_if_loadable(&mut self, file: &CrontabFile) -> Option<u32> {
        let path = file.path.as_path();
        let uid = match &file.owner {
            Some(owner) => self.base_settings.uid(owner),
            None => Ok(Some(0)),
        };
        if uid != Ok(Some(0)) {
            self.loaded.user_crontabs.insert(path.into());
        }
        let reason = match (file.ignored, uid) {
            (Some(reason), _) => reason,
            (None, Ok(Some(uid))) => return Some(uid),
            (None, Ok(None)) => {
                // A directory service that is down knows no users either.
                self.loaded.retry = true;
                self.loaded.failed.insert(path.into());
                "there is no user of its name; remove it, or add the user"
            }
            (None, Err(error)) => {
                self.loaded.retry = true;
                self.fail(path, format!("cannot look up the user of this crontab: {error}"));
                return None;
            }
        };
        self.loaded.problems.push(Problem::warning(path, format!("this file is not loaded: {reason}")));
        None
    }

    /// Reads and parses a file. None, with an error added, if it cannot be read.
    pub fn open(&mut self, path: &Path, trust: Trust, rules: Rules) -> Option<Crontab> {
        match self.loaded.read(path, trust, rules.max_file_bytes()) {
            Ok(bytes) => Some(parser::parse(path, &bytes, rules)),
            Err(error) => {
                self.fail(path, format!("cannot read this crontab: {error}"));
                if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) {
                    self.found.ignored_by_cron.insert(path.into());
                }
                None
            }
        }
    }

    /// `owner` is the user of a crontab that has no user column. `host` is given for one of the host's crontabs.
    pub fn add(&mut self, mut crontab: Crontab, owner: Option<&str>, host: Option<&Layout>) {
        self.check_users(&mut crontab, host.is_some());
        if (crontab.is_rejected || crontab.entries.is_empty()) && crontab.problems.iter().any(Problem::is_error) {
            self.add_stand_ins(&crontab, owner, host);
        }
        self.loaded.problems.append(&mut crontab.problems);
        if crontab.ignored_by_cron {
            self.found.ignored_by_cron.insert(crontab.path.clone());
        }
        if crontab.is_rejected {
            self.loaded.failed.insert(crontab.path.clone());
        } else {
            let base = |user: Option<&str>| self.base_settings.get(user.or(owner), crontab.rules, host);
            self.jobs.add(&crontab, base, &mut self.loaded.problems);
        }
        self.found.crontabs.push(crontab);
    }

    /// Adds a stand-in for each address that the lines of a broken crontab would mail.
    fn add_stand_ins(&mut self, crontab: &Crontab, owner: Option<&str>, host: Option<&Layout>) {
        let mut lines: Vec<_> = crontab.entries.iter().map(|entry| (entry.user.as_deref(), &entry.variables)).collect();
        lines.dedup();
        if lines.is_empty() {
            lines.push((None, &crontab.last_variables));
        }
        let mut addresses = HashSet::new();
        for (user, variables) in lines {
            let user = user.filter(|user| matches!(self.base_settings.uid(user), Ok(Some(_)))).or(owner);
            let mut settings = self.base_settings.get(user, crontab.rules, host).settings;
            apply_mail_variables(Arc::make_mut(&mut settings), variables, crontab.rules);
            if let Some(mail) = settings.alerts.mail.as_ref().filter(|mail| addresses.insert(mail.to.clone())) {
                let hash = stable_hash([&*crontab.path.to_string_lossy(), &mail.to]);
                let name = Name::from_lossy(&format!("crontab-{hash:x}"));
                let origin = Origin { file: crontab.path.clone(), line: 0, crontab: true };
                self.found.stand_ins.push(Arc::new(Job::new(name, Command::Shell("".into()), origin, settings)));
            }
        }
    }

    /// Looks for a user column that names no user, and for one where there should be none.
    fn check_users(&mut self, crontab: &mut Crontab, is_host_crontab: bool) {
        let mut seen = HashSet::new();
        for entry in &crontab.entries {
            let first = entry.command.split_once([' ', '\t']).map(|(first, _)| first);
            let Some(word) = entry.user.as_deref().or(first).filter(|word| seen.insert(*word)) else { continue };
            let path = crontab.path.clone();
            let problem = if entry.user.is_none() {
                if seen.len() > MAX_USER_LOOKUPS || !self.base_settings.is_only_a_user(word) {
                    continue;
                }
                let remedy = if is_host_crontab {
                    "remove it, since a user's crontab has no user column"
                } else {
                    "for a file with a user column, use --dialect system"
                };
                Problem::warning(path, format!("the command starts with the user name `{word}`; {remedy}"))
            } else {
                let is_uid = !crontab.rules.debian && word.parse::<u32>().is_ok();
                if self.base_settings.uid(word) != Ok(None) || is_uid {
                    continue;
                }
                self.loaded.retry = true;
                if crontab.rules.debian {
                    crontab.is_rejected = true;
                    crontab.ignored_by_cron = true;
                    Problem::error(path, debian::rejection_message(format_args!("the unknown user `{word}`")))
                } else {
                    // The job stays, since a directory service that is down now may know the user when the job is due.
                    let remedy = "put one after the schedule, or use --dialect user for a file without them";
                    Problem::warning(path, format!("there is no user `{word}`; {remedy}"))
                }
            };
            crontab.problems.push(problem.on_line(entry.line));
        }
    }
}

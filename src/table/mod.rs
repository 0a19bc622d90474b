//! Finds, reads and watches the files that make up the table.

mod consistency;
pub mod crontabs;
mod secrets;
mod store;
mod trust;
mod watch;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use store::{StoreVariable, base_settings, missing_store};
pub use watch::Watcher;

use crate::config::{Included, Reader, Source};
use crate::model::{Job, Overlap, Problem, Settings, Sources, Table, decode, passwd_home};
use crate::schedule::{TZDATA_VERSION_FILE, Zone, forget_zones};
use crate::sys;
use crate::units::count;

/// The result of reading every source.
#[derive(Default)]
pub struct Loaded {
    pub table: Table,
    pub problems: Vec<Problem>,
    /// The main file is at fault, so none of the table can be used.
    pub rejected: bool,
    /// Included files, crontabs and folders of them that could not be used. Their jobs are not in the table.
    pub failed: HashSet<Arc<Path>>,
    /// The crontabs of users other than root.
    users_files: HashSet<Arc<Path>>,
    /// Something at fault may mend itself with no file changing, as when a name service is down.
    pub retry: bool,
    /// Files whose change, and folders in which any change, calls for a reload. They need not exist.
    pub watch: BTreeSet<PathBuf>,
}

/// Where the table is when nobody names one.
pub fn default_path() -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.has_root());
    let home = || passwd_home().or_else(|| variable("HOME")).map(|home| home.join(".config"));
    let folder = if sys::user::uid() == 0 { None } else { variable("XDG_CONFIG_HOME").or_else(home) };
    folder.unwrap_or_else(|| "/etc".into()).join("solocron/solocron.toml")
}

pub fn load(sources: &Sources) -> Loaded {
    load_after(sources, &Table::default())
}

fn load_after(sources: &Sources, last_good: &Table) -> Loaded {
    let mut loaded = Loaded::default();
    let mut base = base_settings();
    if sources.overlapping {
        base.overlap = Overlap::Allow;
    }
    if sources.wait_forever {
        base.shutdown_wait = None;
    }
    forget_zones();
    match Zone::host() {
        Ok(zone) => base.timezone = zone,
        Err(error) => loaded.problems.push(Problem::error(Path::new("the environment"), error)),
    }
    loaded.watch.extend(["/etc/localtime", TZDATA_VERSION_FILE].map(PathBuf::from));
    loaded.table.defaults = Arc::new(base.clone());
    let include = sources.config.as_ref().map(|path| loaded.main_file(path, sources, base)).unwrap_or_default();
    loaded.rejected = loaded.problems.iter().any(Problem::is_error);
    if let Some(main) = &sources.config {
        loaded.included_files(main, &include, sources.config_is_default);
    }
    loaded.table.secret_variables.clone_from(&last_good.secret_variables);
    crontabs::load(sources, &mut loaded);
    consistency::check(sources, &mut loaded);
    loaded.table.incomplete = !loaded.failed.is_empty();
    loaded.problems.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    loaded
}

/// Loads the table again for a daemon. What cannot be used now is carried over from the last good table.
pub fn reload(sources: &Sources, last_good: &Table) -> Loaded {
    let mut loaded = load_after(sources, last_good);
    loaded.keep_failed_from(last_good);
    loaded.require_store();
    if loaded.rejected {
        let secret_variables = std::mem::take(&mut loaded.table.secret_variables);
        loaded.table = crontabs::refreshed(sources, &Table { secret_variables, ..last_good.clone() });
    }
    warn_of_kept_jobs(&mut loaded);
    loaded
}

/// Adds a warning for each file that cannot be loaded now, and whose last good jobs are still in the table.
fn warn_of_kept_jobs(loaded: &mut Loaded) {
    let mut kept: BTreeMap<&Path, u64> = BTreeMap::new();
    for job in loaded.table.jobs.iter().filter(|job| loaded.has_failed(&job.origin.file)) {
        *kept.entry(&job.origin.file).or_default() += 1;
    }
    for (file, jobs) in kept {
        let text = format!(
            "the daemon still runs {} from the last good version of this file; fix the file before a restart or reboot, which would stop that",
            count(jobs, "job")
        );
        loaded.problems.push(Problem::warning(file, text));
    }
}

impl Loaded {
    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().filter(|problem| problem.is_error())
    }

    /// Rejects a table whose fleet lacks its store. Only what runs jobs calls this: reading a table needs no secrets.
    pub fn require_store(&mut self) {
        if let Some(error) = missing_store(&self.table).filter(|_| !self.rejected) {
            self.problems.push(Problem::error(Path::new("the environment"), error));
            self.rejected = true;
        }
    }

    /// Whether this file, or the folder that it is in, could not be used.
    pub fn has_failed(&self, file: &Path) -> bool {
        file.ancestors().take(2).any(|path| self.failed.contains(path))
    }

    /// Carries over from the last good table the jobs of those files that cannot be used now.
    pub fn keep_failed_from(&mut self, last_good: &Table) {
        let kept = last_good
            .jobs
            .iter()
            .filter(|job| self.has_failed(&job.origin.file) && self.table.job(&job.name).is_none());
        let kept: Vec<Arc<Job>> = kept.cloned().collect();
        self.table.jobs.extend(kept);
        self.table.jobs.sort_by(|a, b| a.name.cmp(&b.name));
    }

    /// Reads a file and watches it. `owner` is given for a file that nobody named, which must be safe to obey.
    fn read(&mut self, path: &Path, owner: Option<u32>, limit: u64) -> io::Result<Vec<u8>> {
        self.watch.insert(path.to_owned());
        trust::read(path, owner, limit)
    }

    fn read_toml(&mut self, path: &Path, unnamed: bool) -> io::Result<String> {
        decode(self.read(path, unnamed.then(sys::user::uid), Table::LARGEST_FILE)?)
    }

    fn main_file(&mut self, path: &Path, sources: &Sources, base: Settings) -> Vec<Included> {
        let text = match self.read_toml(path, sources.config_is_default) {
            Ok(text) => text,
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                self.problems.push(Problem::error(path, format!("cannot read the table: {error}")));
                return Vec::new();
            }
            Err(_) if sources.config_is_default && sources.system => return Vec::new(),
            Err(_) => {
                self.problems.push(Problem::error(
                    path,
                    "there is no table here; `solocron init` prints one to start from, and -c names another",
                ));
                return Vec::new();
            }
        };
        let main = Reader::new(&Source::new(path, &text), &mut self.problems).main(base);
        self.table = main.table;
        main.include
    }

    fn included_files(&mut self, main: &Path, include: &[Included], unnamed: bool) {
        let mut seen = HashSet::from([main.to_owned()]);
        for Included { pattern, line } in include {
            for path in self.expand(pattern).unwrap_or_else(|error| {
                self.problems.push(
                    Problem::error(main, format!("cannot include {}: {error}", pattern.display())).on_line(*line),
                );
                Vec::new()
            }) {
                if seen.insert(path.clone()) {
                    self.included_file(&path, unnamed);
                }
            }
        }
    }

    /// The files that a pattern matches. A pattern with no wildcard stands for its file, present or not.
    fn expand(&mut self, pattern: &Path) -> Result<Vec<PathBuf>, String> {
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let matches = |pattern: &Path| -> Result<Vec<PathBuf>, String> {
            let found = glob::glob_with(&pattern.to_string_lossy(), options).map_err(|error| error.msg.to_owned())?;
            found.collect::<Result<_, _>>().map_err(|error| error.to_string())
        };
        let is_wild = |path: &Path| path.to_string_lossy().contains(['*', '?', '[']);
        if !is_wild(pattern) {
            return Ok(vec![pattern.to_owned()]);
        }
        for folder in pattern.ancestors().skip(1) {
            if !is_wild(folder) {
                self.watch.insert(folder.to_owned());
                break;
            }
            self.watch.extend(matches(folder)?);
        }
        Ok(matches(pattern)?
            .into_iter()
            .filter(|path| !path.is_dir() && !path.to_string_lossy().ends_with('~'))
            .collect())
    }

    fn included_file(&mut self, path: &Path, unnamed: bool) {
        let before = self.problems.len();
        let jobs = match self.read_toml(path, unnamed) {
            Ok(text) => Reader::new(&Source::new(path, &text), &mut self.problems).included(&self.table.defaults),
            Err(error) => {
                self.problems.push(Problem::error(path, format!("cannot read this included file: {error}")));
                Vec::new()
            }
        };
        if self.problems[before..].iter().any(Problem::is_error) {
            self.failed.insert(path.into());
        } else {
            self.table.jobs.extend(jobs);
        }
    }
}

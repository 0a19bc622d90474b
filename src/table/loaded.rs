//! The result of loading a table: its jobs, its problems, and the files to watch.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::fleet::missing_store;
use super::trust::{self, Trust};
use crate::model::{Job, Problem, Table};
use crate::units::count;

/// The result of reading every source.
#[derive(Clone, Default)]
pub struct Loaded {
    pub table: Table,
    pub problems: Vec<Problem>,
    /// The main file has an error, so none of the table can be used.
    pub rejected: bool,
    /// Included files, crontabs and folders of them that could not be used. Their jobs are not in the table.
    pub failed: HashSet<Arc<Path>>,
    /// Single jobs or lines may have been left out, apart from those of `failed` files and of users' crontabs.
    pub may_lack_jobs: bool,
    /// The crontabs of users other than root.
    pub user_crontabs: HashSet<Arc<Path>>,
    /// Loading should be tried again later, since an error may go away with no file changing: a name service is down, say.
    pub retry: bool,
    /// Set while another cron daemon runs the host's crontabs. It is the warning, among `problems`, that says so.
    pub left_to_cron: Option<Problem>,
    /// A change to one of these files, or in one of these folders, calls for a reload. They need not exist.
    pub watch: BTreeSet<PathBuf>,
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

    /// Carries over from the last good table the jobs of those files that cannot be used now, with any pool
    /// that they need and that has been removed.
    pub fn keep_failed_from(&mut self, last_good: &Table) {
        let kept = last_good
            .jobs
            .iter()
            .filter(|job| self.has_failed(&job.origin.file) && self.table.job(&job.name).is_none());
        let kept: Vec<Arc<Job>> = kept.cloned().collect();
        let pools = kept.iter().filter_map(|job| last_good.pools.get_key_value(job.locking.pool.as_ref()?));
        for (pool, size) in pools {
            self.table.pools.entry(pool.clone()).or_insert(*size);
        }
        self.table.jobs.extend(kept);
        self.table.jobs.sort_by(|a, b| a.name.cmp(&b.name));
    }

    /// Reads a file, and adds it to those to watch.
    pub fn read(&mut self, path: &Path, trust: Trust, limit: u64) -> io::Result<Vec<u8>> {
        self.watch.insert(path.to_owned());
        trust::read(path, trust, limit)
    }
}

/// The error of a command that cannot go on with a table, with all that is wrong with it.
#[derive(Debug)]
pub struct InvalidTable(pub Vec<Problem>);

impl std::fmt::Display for InvalidTable {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the table has {}", count(self.0.iter().filter(|problem| problem.is_error()).count() as u64, "error"))
    }
}

impl std::error::Error for InvalidTable {}

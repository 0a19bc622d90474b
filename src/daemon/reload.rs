//! Loads the table again when its files change or someone asks, and puts it in force if it is good.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::reload_handle::ReloadRequest;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use super::state_lock::LockedState;
use super::systemd;
use crate::crontab::edits::{self, Lines};
use crate::engine::Input;
use crate::model::{Level, Milestone, Name, Sources, Table};
use crate::sys::thread::run_blocking;
use crate::table::{Loaded, Watcher};
use crate::units::count;
use crate::{loader, sys};

/// A save is often several steps, so a load waits this long after a change.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// A save that removes jobs takes effect only after this long, in case the file is half written.
const REMOVAL_DELAY: Duration = Duration::from_secs(2);
/// How long a writer may hold a file open, writing nothing, before the file is read as it is.
const WRITER_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the table is loaded while its errors may be due to a name service that is down.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// How often the daemon's own files are tried again, while they cannot be made.
const RESTORE_INTERVAL: Duration = Duration::from_secs(1);
/// How often files that keep changing are read, before they are taken as they are.
const MAX_LOADS: u32 = 20;

const REJECTED: &str = "the table is rejected, and the last good one stays in force";

pub struct Reloader {
    sources: Sources,
    /// None if inotify cannot be had.
    watcher: Option<AsyncFd<Watcher>>,
    watched: BTreeSet<PathBuf>,
    requests: mpsc::UnboundedReceiver<ReloadRequest>,
    /// The requests that the next reload answers.
    pending: Vec<ReloadRequest>,
    /// The same watcher notices when the daemon's own files are deleted.
    locked_state: LockedState,
    scheduler: Rc<Scheduler>,
    reporter: Rc<Reporter>,
}

impl Reloader {
    pub fn new(
        sources: Sources,
        watched: BTreeSet<PathBuf>,
        requests: mpsc::UnboundedReceiver<ReloadRequest>,
        locked_state: LockedState,
        scheduler: Rc<Scheduler>,
        reporter: Rc<Reporter>,
    ) -> Self {
        let watcher =
            Watcher::new().and_then(sys::fd::watched).inspect_err(|error| cannot_watch(&reporter, error)).ok();
        Self { sources, watcher, watched, requests, pending: Vec::new(), locked_state, scheduler, reporter }
    }

    /// The task. `should_retry` is [`Loaded::retry`] of the table that the daemon started with, and for
    /// `absent_lines` see [`edits::follow_last_daemon`].
    pub async fn run(mut self, mut should_retry: bool, mut absent_lines: Lines) {
        self.locked_state.save_renames(absent_lines.clone()).await;
        self.update_watches().await;
        let mut is_due = self.was_saved_since_start();
        loop {
            let retry_at = should_retry.then(|| Instant::now() + RETRY_INTERVAL);
            while !is_due && self.pending.is_empty() {
                let restore_at = self.locked_state.is_incomplete.then(|| Instant::now() + RESTORE_INTERVAL);
                let until = retry_at.into_iter().chain(restore_at).min();
                is_due = self.wait(until).await || retry_at.is_some_and(|at| Instant::now() >= at);
                if restore_at.is_some_and(|at| Instant::now() >= at) {
                    self.locked_state.restore().await;
                    is_due |= self.update_watches().await;
                }
            }
            self.sleep_unless_asked(DEBOUNCE).await;
            self.locked_state.restore().await;
            let loaded = self.load_when_stable().await;
            should_retry = loaded.retry;
            let summary = self.apply(loaded, &mut absent_lines).await;
            systemd::set_status(self.scheduler.table().jobs.len(), &self.reporter);
            for request in self.pending.drain(..) {
                let _ = request.send(summary.clone());
            }
            // The state folder may have been deleted while the table was being read.
            self.locked_state.restore().await;
            is_due = self.update_watches().await;
            sys::trim_heap();
        }
    }

    /// A save between the first load and the first watch would otherwise go unnoticed.
    fn was_saved_since_start(&self) -> bool {
        let mut modified = self.watched.iter().filter_map(|path| path.metadata().and_then(|file| file.modified()).ok());
        modified.any(|at| Timestamp::try_from(at + DEBOUNCE).is_ok_and(|at| at > self.reporter.since))
    }

    /// Returns whether the watches have changed, in which case an edit may have gone unnoticed.
    async fn update_watches(&mut self) -> bool {
        let Some(mut watcher) = self.watcher.take() else { return false };
        let (watched, own_files) = (self.watched.clone(), self.locked_state.paths());
        // Any of the paths may be on a mount that hangs.
        let (has_new, watcher) = run_blocking(move || (watcher.get_mut().watch(&watched, &own_files), watcher)).await;
        self.watcher = Some(watcher);
        has_new.inspect_err(|error| cannot_watch(&self.reporter, error)).unwrap_or(false)
    }

    /// Waits for an inotify event, a request, or the instant given. Returns whether a file has changed.
    async fn wait(&mut self, until: Option<Instant>) -> bool {
        let change = async {
            match &mut self.watcher {
                Some(watcher) => watcher.async_io_mut(Interest::READABLE, Watcher::read_changes).await.unwrap_or(true),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            has_changed = change => return has_changed,
            request = self.requests.recv() => self.pending.extend(request),
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
        }
        false
    }

    async fn sleep_unless_asked(&mut self, length: Duration) {
        let until = Instant::now() + length;
        while Instant::now() < until && self.pending.is_empty() {
            self.wait(Some(until)).await;
        }
    }

    /// Reads all pending inotify events. Returns whether a file has changed.
    fn take_changes(&mut self) -> bool {
        let Some(watcher) = &mut self.watcher else { return false };
        let mut has_changed = false;
        while let Ok(is_relevant) = watcher.get_mut().read_changes() {
            has_changed |= is_relevant;
        }
        has_changed
    }

    async fn wait_for_writers(&mut self) {
        self.take_changes();
        let mut until = Instant::now() + WRITER_TIMEOUT;
        while self.watcher.as_ref().is_some_and(|watcher| watcher.get_ref().is_mid_write()) && Instant::now() < until {
            if self.wait(Some(until)).await {
                until = Instant::now() + WRITER_TIMEOUT;
            }
        }
        if let Some(watcher) = &mut self.watcher {
            watcher.get_mut().forget_writers();
        }
    }

    /// Loads until no file has changed during the load, and any removal of jobs has been seen twice.
    async fn load_when_stable(&mut self) -> Loaded {
        let (mut loads, mut last_removed) = (0, Vec::new());
        loop {
            loads += 1;
            self.update_watches().await;
            self.wait_for_writers().await;
            let (sources, last_good) = (self.sources.clone(), self.scheduler.table());
            let mut loaded = run_blocking(move || loader::reload(&sources, &last_good)).await;
            self.watched = std::mem::take(&mut loaded.watch);
            let has_new_watch = self.update_watches().await;
            let has_changed = self.take_changes();
            let removed = removals_to_confirm(&self.scheduler.table(), &loaded);
            if (has_new_watch || has_changed) && loads < MAX_LOADS {
                self.sleep_unless_asked(DEBOUNCE).await;
            } else if self.pending.is_empty() && !removed.is_empty() && removed != last_removed {
                last_removed = removed;
                self.sleep_unless_asked(REMOVAL_DELAY).await;
            } else {
                return loaded;
            }
        }
    }

    /// Puts a good table in force, logs what has changed, and returns the summary.
    async fn apply(&self, Loaded { mut table, problems, rejected, .. }: Loaded, absent_lines: &mut Lines) -> String {
        let (old, was_asked) = (self.scheduler.table(), !self.pending.is_empty());
        let had_errors = self.reporter.table_errors() > 0;
        let has_new_problems = self.reporter.set_problems(problems);
        if rejected && (has_new_problems || was_asked) {
            self.reporter.notice(Level::Error, None, REJECTED);
        }
        let changes = describe_changes(&old, &table);
        let jobs = count(table.jobs.len() as u64, "job");
        let summary = format!("reloaded: {jobs}, {}", changes.as_deref().unwrap_or("none changed"));
        let is_fixed = had_errors && self.reporter.table_errors() == 0;
        if changes.is_some() || !rejected && (was_asked || is_fixed) {
            self.reporter.milestone(Milestone::TableLoaded, summary.clone());
        }
        // The slots due up to now belong to the old table, and get the runners that were prestarted for them.
        self.scheduler.input(Input::Tick);
        let other_keys_differ = (old.listen, old.retention, &old.defaults, &old.system_defaults, &old.secret_variables)
            != (table.listen, table.retention, &table.defaults, &table.system_defaults, &table.secret_variables);
        let crontabs_differ = (old.left_to_cron, &old.stand_ins) != (table.left_to_cron, &table.stand_ins);
        if changes.is_some() || other_keys_differ || crontabs_differ {
            *absent_lines = edits::follow_reload(&old, std::mem::take(absent_lines), &mut table);
            self.scheduler.input(Input::Table(Arc::new(table)));
            self.locked_state.save_last_table();
            self.locked_state.announce_renames();
            self.locked_state.save_renames(absent_lines.clone()).await;
        }
        if rejected { REJECTED.into() } else { summary }
    }
}

fn cannot_watch(reporter: &Reporter, error: &io::Error) {
    let remedy = "raise the fs.inotify limits, and until then run `solocron reload` after each edit";
    reporter.notice(Level::Error, None, format!("cannot watch the table's files: {error}; {remedy}"));
}

/// The jobs that a load would remove. Those that a cron daemon has just taken back are not listed: they must go at
/// once, or both would run them.
fn removals_to_confirm(current: &Table, loaded: &Loaded) -> Vec<Name> {
    let cron_is_back = loaded.left_to_cron.is_some();
    let removed = current.jobs.iter().filter(|job| loaded.table.job(&job.name).is_none());
    removed.filter(|job| !(cron_is_back && job.is_of_host)).map(|job| job.name.clone()).collect()
}

/// As `added a, b; removed c`. None if the two tables have the same jobs and pools.
fn describe_changes(old: &Table, new: &Table) -> Option<String> {
    const MAX_NAMES: usize = 50;
    let (mut added, mut changed) = (Vec::new(), Vec::new());
    for job in &new.jobs {
        match old.job(&job.name) {
            None => added.push(job.name.as_str()),
            Some(was) if !was.same_as(job) || was.origin.file != job.origin.file => changed.push(job.name.as_str()),
            Some(_) => {}
        }
    }
    let removed = old.jobs.iter().filter(|job| new.job(&job.name).is_none()).map(|job| job.name.as_str()).collect();
    let mut parts = Vec::new();
    for (verb, names) in [("added", added), ("changed", changed), ("removed", removed)] {
        if names.len() > MAX_NAMES {
            parts.push(format!("{verb} {} and {} more", names[..MAX_NAMES].join(", "), names.len() - MAX_NAMES));
        } else if !names.is_empty() {
            parts.push(format!("{verb} {}", names.join(", ")));
        }
    }
    if old.pools != new.pools {
        parts.push("changed [pools]".into());
    }
    (!parts.is_empty()).then(|| parts.join("; "))
}

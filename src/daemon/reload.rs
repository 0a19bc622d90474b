//! Loads the table again when its files change or someone asks, and puts it in force if it is good.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::premises::{self, Premises};
use super::{Daemon, offload, systemd};
use crate::engine::Input;
use crate::model::{Level, Milestone, Name, Problem, Table};
use crate::sys;
use crate::table::{self, Loaded, Watcher};
use crate::units::count;

/// A save is often several steps, which this gathers.
const SETTLE: Duration = Duration::from_millis(100);
/// A save that drops jobs must stand this long, in case it is half of one.
const CONFIRM: Duration = Duration::from_secs(2);
/// How long a writer may hold a file open, writing nothing, before the file is read as it is.
const WRITER_PATIENCE: Duration = Duration::from_secs(30);

/// How often the table is read while a name service may be what is at fault.
const RETRY: Duration = Duration::from_secs(60);

const REJECTED: &str = "the table is rejected, and the last good one stays in force";

/// Someone who has asked for a reload, and gets its summary.
pub type Asker = oneshot::Sender<String>;

struct Reloader {
    daemon: Rc<Daemon>,
    watcher: Option<AsyncFd<Watcher>>,
    watched: BTreeSet<PathBuf>,
    requests: mpsc::UnboundedReceiver<Asker>,
    askers: Vec<Asker>,
}

pub async fn serve(
    daemon: Rc<Daemon>,
    mut premises: Premises,
    watched: BTreeSet<PathBuf>,
    mut retry: bool,
    requests: mpsc::UnboundedReceiver<Asker>,
) {
    let watcher = Watcher::new().and_then(sys::fd::watched).inspect_err(|error| cannot_watch(&daemon, error)).ok();
    let mut reloader = Reloader { daemon: daemon.clone(), watcher, watched, requests, askers: Vec::new() };
    reloader.watch();
    // A save between the first load and the first watch would otherwise go unseen.
    let saved_since = |path: &PathBuf| {
        path.metadata()
            .and_then(|file| file.modified())
            .is_ok_and(|at| Timestamp::try_from(at + SETTLE).is_ok_and(|at| at > daemon.since))
    };
    let mut due = reloader.watched.iter().any(saved_since);
    loop {
        let again = retry.then(|| Instant::now() + RETRY);
        while !due && reloader.askers.is_empty() {
            due = reloader.wait(again).await || again.is_some_and(|again| Instant::now() >= again);
        }
        reloader.pause(SETTLE).await;
        premises.restore(&daemon).await;
        let loaded = reloader.load_settled().await;
        retry = loaded.retry;
        let summary = apply(&daemon, loaded, !reloader.askers.is_empty());
        systemd::status(&daemon);
        reloader.askers.drain(..).for_each(|asker| drop(asker.send(summary.clone())));
        // The state folder may have gone while the table was being read.
        premises.restore(&daemon).await;
        due = reloader.watch();
        sys::shrink();
    }
}

fn cannot_watch(daemon: &Daemon, error: &std::io::Error) {
    daemon.notice(Level::Error, None, format!("cannot watch the table's files: {error}; raise the fs.inotify limits, and until then run `solocron reload` after each edit"));
}

impl Reloader {
    /// Says whether any watch is new.
    fn watch(&mut self) -> bool {
        let Some(watcher) = &mut self.watcher else { return false };
        let watched = watcher.get_mut().watch(&self.watched, &Premises::paths(&self.daemon.state));
        watched.inspect_err(|error| cannot_watch(&self.daemon, error)).unwrap_or(false)
    }

    /// Waits for one thing to happen, and says whether it was a change to the files.
    async fn wait(&mut self, until: Option<Instant>) -> bool {
        let change = async {
            match &mut self.watcher {
                Some(watcher) => watcher.async_io_mut(Interest::READABLE, Watcher::take).await.unwrap_or(true),
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            changed = change => return changed,
            asker = self.requests.recv() => self.askers.extend(asker),
            () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
        }
        false
    }

    /// Lets time pass, unless someone is waiting for the reload.
    async fn pause(&mut self, length: Duration) {
        let until = Instant::now() + length;
        while Instant::now() < until && self.askers.is_empty() {
            self.wait(Some(until)).await;
        }
    }

    /// Takes in the changes that are pending, and says whether there were any.
    fn has_changed(&mut self) -> bool {
        let changes = std::iter::from_fn(|| self.watcher.as_mut()?.get_mut().take().ok());
        changes.filter(|changed| *changed).count() > 0
    }

    async fn await_writers(&mut self) {
        self.has_changed();
        let mut until = Instant::now() + WRITER_PATIENCE;
        while self.watcher.as_ref().is_some_and(|watcher| watcher.get_ref().is_mid_write()) && Instant::now() < until {
            if self.wait(Some(until)).await {
                until = Instant::now() + WRITER_PATIENCE;
            }
        }
        if let Some(watcher) = &mut self.watcher {
            watcher.get_mut().forget_writers();
        }
    }

    /// Loads until the result is of files that stood still while they were read.
    async fn load_settled(&mut self) -> Loaded {
        let mut dropping = Vec::new();
        for tries in 1.. {
            self.watch();
            self.await_writers().await;
            let (sources, current) = (self.daemon.options.sources.clone(), self.daemon.table());
            let last_good = current.clone();
            let mut loaded = offload(move || table::reload(&sources, &last_good)).await;
            self.watched = std::mem::take(&mut loaded.watch);
            let moved = self.watch() | self.has_changed();
            // Jobs that a cron has just taken are let go at once, or both would run them.
            let cron_is_back = loaded.problems.iter().any(table::crontabs::is_left_to_cron);
            let dropped: Vec<Name> = current
                .jobs
                .iter()
                .filter(|job| !(cron_is_back && job.fresh_env))
                .map(|job| &job.name)
                .filter(|name| loaded.table.job(name).is_none())
                .cloned()
                .collect();
            // A folder that never stands still must not keep an edit out for ever.
            if moved && tries < 20 {
                self.pause(SETTLE).await;
            } else if self.askers.is_empty() && !dropped.is_empty() && dropped != dropping {
                dropping = dropped;
                self.pause(CONFIRM).await;
            } else {
                return loaded;
            }
        }
        unreachable!("the range has no end")
    }
}

/// Puts a good table in force, says what has changed, and returns the summary.
fn apply(daemon: &Rc<Daemon>, loaded: Loaded, asked: bool) -> String {
    let Loaded { table, problems, rejected, .. } = loaded;
    let (old, had_errors) = (daemon.table(), daemon.problems.borrow().iter().any(Problem::is_error));
    let new_problems = daemon.report_problems(problems);
    if rejected && (new_problems || asked) {
        daemon.notice(Level::Error, None, REJECTED);
    }
    let changes = changes(&old, &table);
    let summary = format!(
        "reloaded: {}, {}",
        count(table.jobs.len() as u64, "job"),
        changes.as_deref().unwrap_or("none changed")
    );
    let mended = had_errors && !daemon.problems.borrow().iter().any(Problem::is_error);
    if changes.is_some() || !rejected && (asked || mended) {
        daemon.milestone(Milestone::TableLoaded, summary.clone());
    }
    // The slots due up to now belong to the old table.
    daemon.input(Input::Tick);
    if changes.is_some()
        || (old.listen, old.retention, &old.defaults) != (table.listen, table.retention, &table.defaults)
        || old.secret_variables != table.secret_variables
    {
        daemon.armed.borrow_mut().clear();
        let table = Arc::new(table);
        daemon.table.send_replace(table.clone());
        daemon.input(Input::Table(table));
        premises::remember(daemon);
    }
    if rejected { REJECTED.into() } else { summary }
}

fn changes(old: &Table, new: &Table) -> Option<String> {
    let added: Vec<&Name> = new.jobs.iter().map(|job| &job.name).filter(|name| old.job(name).is_none()).collect();
    let changed = new
        .jobs
        .iter()
        .filter(|job| old.job(&job.name).is_some_and(|was| !was.same_as(job) || was.origin.file != job.origin.file))
        .map(|job| &job.name)
        .collect();
    let removed = old.jobs.iter().map(|job| &job.name).filter(|name| new.job(name).is_none()).collect();
    let list = |(verb, names): (&str, Vec<&Name>)| {
        let shown: Vec<&str> = names.iter().take(50).map(|name| name.as_str()).collect();
        let more =
            if names.len() > shown.len() { format!(" and {} more", names.len() - shown.len()) } else { String::new() };
        (!names.is_empty()).then(|| format!("{verb} {}{more}", shown.join(", ")))
    };
    let parts: Vec<String> =
        [("added", added), ("changed", changed), ("removed", removed)].into_iter().filter_map(list).collect();
    (!parts.is_empty()).then(|| parts.join("; "))
}

impl Daemon {
    /// Keeps the table's problems for `status`, logs those that are new, and says whether there were any.
    pub(super) fn report_problems(&self, problems: Vec<Problem>) -> bool {
        let known: BTreeSet<String> = self.problems.borrow().iter().map(Problem::to_string).collect();
        let mut new: Vec<&Problem> = problems.iter().filter(|problem| !known.contains(&problem.to_string())).collect();
        new.sort_by_key(|problem| !problem.is_error());
        for problem in new.iter().take(100) {
            match problem.level {
                Level::Error => self.milestone(Milestone::TableRejected, problem.to_string()),
                level => self.notice(level, None, problem.to_string()),
            }
        }
        let any = !new.is_empty();
        self.problems.replace(problems);
        any
    }

    /// Reloads, and returns the summary.
    pub(super) async fn reload(&self) -> String {
        let (asker, summary) = oneshot::channel();
        let _ = self.reloads.send(asker);
        summary.await.unwrap_or_default()
    }
}

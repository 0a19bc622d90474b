//! What the daemon says about itself: its messages, its health and its readiness.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::console::Console;
use super::disk::Disk;
use crate::model::{Blocked, EventKind, Health, Level, Milestone, Name, Notice, Problem, Table, Unready, UnreadyCause};
use crate::state::{StateDir, log};
use crate::units::format_age;

/// A table can have more problems than fit a control message or belong in a log. `solocron check` lists them all.
const MAX_PROBLEMS_IN_HEALTH: usize = 200;
const MAX_PROBLEMS_LOGGED: usize = 100;
const MAX_DETAILS_PER_CAUSE: usize = 20;
/// Long enough for a file that hangs to be reported.
const SECRETS_WAIT: Duration = Duration::from_secs(3);

pub struct Reporter {
    pub console: Console,
    /// When the daemon started.
    pub since: Timestamp,
    state: StateDir,
    disk: Rc<Disk>,
    /// What makes the daemon unhealthy, by subject.
    faults: RefCell<BTreeMap<&'static str, String>>,
    /// Why a store cannot be used now, by its label. These leave the daemon healthy, but not ready.
    store_faults: RefCell<BTreeMap<String, String>>,
    /// None until the secrets of the table in force have been looked for.
    missing_secrets: watch::Sender<Option<Vec<String>>>,
    /// Someone has asked whether the daemon is ready.
    pub has_readiness_probe: Notify,
    has_jobs: Cell<bool>,
    /// What is wrong with the table's files as they are now saved.
    problems: watch::Sender<Vec<Problem>>,
    /// The link to the status page, while it is served.
    page: RefCell<Option<String>>,
    fatal_error: RefCell<Option<anyhow::Error>>,
    has_fatal_error: Notify,
}

impl Reporter {
    pub fn new(state: &StateDir, console: Console, disk: Rc<Disk>) -> Self {
        Self {
            console,
            since: Timestamp::now(),
            state: state.clone(),
            disk,
            faults: RefCell::default(),
            store_faults: RefCell::default(),
            missing_secrets: watch::Sender::default(),
            has_readiness_probe: Notify::new(),
            has_jobs: Cell::new(true),
            problems: watch::Sender::default(),
            page: RefCell::default(),
            fatal_error: RefCell::default(),
            has_fatal_error: Notify::new(),
        }
    }

    /// Writes a message to the console.
    pub fn notice(&self, level: Level, job: Option<&Name>, message: impl Into<String>) {
        self.console.notice(&Notice::new(Timestamp::now(), level, job, message));
    }

    /// Writes a message to the console and to the daemon's log, where `solocron why` finds it.
    pub fn milestone(&self, milestone: Milestone, message: String) {
        let level = if milestone == Milestone::TableRejected { Level::Error } else { Level::Info };
        let notice = Notice { milestone: Some(milestone), ..Notice::new(Timestamp::now(), level, None, message) };
        self.console.notice(&notice);
        // A log that cannot be written is reported with the next event.
        let state = self.state.clone();
        drop(self.disk.submit(move || log::append(&state, &notice)));
    }

    /// Reports lost slots as an error, once they need attention. In a series of busy skips that is the 3rd, 6th, 12th and
    /// so on.
    pub fn blocked(&self, blocked: &Blocked, table: &Table) {
        let Blocked { skips, since, latest, .. } = blocked;
        let is_busy = matches!(&latest.kind, EventKind::Skip(skip) if skip.reason.is_busy());
        let is_reported_count = *skips < Blocked::SERIES || skips % 3 == 0 && (skips / 3).is_power_of_two();
        let needs_attention = table.job(&latest.job).is_some_and(|job| blocked.needs_attention(job, table));
        if !needs_attention || is_busy && !is_reported_count {
            return;
        }
        let series = match blocked.summary() {
            Some(_) if blocked.is_persistent() && !blocked.missed => {
                format!("skipped {skips} times in a row, for {}", format_age(*since, latest.time))
            }
            Some(summary) => summary,
            None if blocked.missed => "missed its schedule".into(),
            None => "did not run".into(),
        };
        self.notice(Level::Error, Some(&latest.job), format!("{series}: {}", latest.detail(self.console.zone())));
    }

    /// Sets or clears a cause of ill health. Only a change between the two is written to the console.
    pub fn set_fault(&self, subject: &'static str, cause: Option<String>) {
        let mut faults = self.faults.borrow_mut();
        match cause {
            Some(cause) => {
                if faults.insert(subject, cause.clone()).is_none() {
                    self.notice(Level::Error, None, cause);
                }
            }
            None => {
                if faults.remove(subject).is_some() {
                    self.notice(Level::Info, None, format!("{subject} works again"));
                }
            }
        }
    }

    /// Sets or clears the reason why this host cannot use a store, and writes nothing to the console. Neither the label
    /// nor the cause may hold a password. A store that has left the table must be cleared too.
    pub fn set_store_fault(&self, label: &str, cause: Option<String>) {
        let mut faults = self.store_faults.borrow_mut();
        match cause {
            Some(cause) => faults.insert(label.to_owned(), cause),
            None => faults.remove(label),
        };
    }

    pub fn set_missing_secrets(&self, missing: Option<Vec<String>>) {
        self.missing_secrets.send_replace(missing);
    }

    /// Has the table's secrets looked for, if they have not been, and waits a little for the result.
    pub async fn look_for_secrets(&self) {
        self.has_readiness_probe.notify_one();
        let _ = timeout(SECRETS_WAIT, self.missing_secrets.subscribe().wait_for(Option::is_some)).await;
    }

    pub fn set_has_jobs(&self, has_jobs: bool) {
        self.has_jobs.set(has_jobs);
    }

    /// Replaces the table's problems, and logs those that are new. Returns whether any is.
    pub fn set_problems(&self, problems: Vec<Problem>) -> bool {
        let known: BTreeSet<String> = self.problems.borrow().iter().map(Problem::to_string).collect();
        let mut new: Vec<&Problem> = problems.iter().filter(|problem| !known.contains(&problem.to_string())).collect();
        new.sort_by_key(|problem| !problem.is_error());
        for problem in new.iter().take(MAX_PROBLEMS_LOGGED) {
            match problem.level {
                Level::Error => self.milestone(Milestone::TableRejected, problem.to_string()),
                level => self.notice(level, None, problem.to_string()),
            }
        }
        let has_new = !new.is_empty();
        self.problems.send_replace(problems);
        has_new
    }

    /// The table's problems. The receiver is notified after each load of the table.
    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.problems.subscribe()
    }

    pub fn table_errors(&self) -> usize {
        self.problems.borrow().iter().filter(|problem| problem.is_error()).count()
    }

    pub fn set_page_link(&self, link: Option<String>) {
        self.page.replace(link);
    }

    pub fn is_healthy(&self) -> bool {
        self.faults.borrow().is_empty()
    }

    pub fn health(&self) -> Health {
        let mut problems = self.problems.borrow().clone();
        problems.sort_by_key(|problem| !problem.is_error());
        problems.truncate(MAX_PROBLEMS_IN_HEALTH);
        Health {
            pid: Some(std::process::id()),
            since: Some(self.since),
            faults: self.faults.borrow().values().cloned().collect(),
            problems,
            page: self.page.borrow().clone(),
            unready: Some(self.unready()),
        }
    }

    /// Why the daemon is not ready. It is empty if it is.
    pub fn unready(&self) -> Vec<Unready> {
        let (problems, secrets) = (self.problems.borrow(), self.missing_secrets.borrow());
        let stores = self.store_faults.borrow();
        let plain = |cause| Unready { cause, details: Vec::new() };
        let causes = [
            secrets.is_none().then(|| plain(UnreadyCause::Starting)),
            with_details(UnreadyCause::Unhealthy, self.faults.borrow().values()),
            with_details(UnreadyCause::Rejected, problems.iter().filter(|problem| problem.is_error())),
            (!self.has_jobs.get()).then(|| plain(UnreadyCause::NoJobs)),
            with_details(UnreadyCause::Secret, secrets.iter().flatten()),
            with_details(UnreadyCause::Store, stores.iter().map(|(label, cause)| format!("{label}: {cause}"))),
        ];
        causes.into_iter().flatten().collect()
    }

    /// Ends the daemon with an error. Its runs go on, for the next daemon to follow.
    pub fn abort(&self, error: anyhow::Error) {
        self.fatal_error.borrow_mut().get_or_insert(error);
        self.has_fatal_error.notify_one();
    }

    /// Waits for the first call of [`Self::abort`].
    pub async fn fatal_error(&self) -> anyhow::Error {
        self.has_fatal_error.notified().await;
        self.fatal_error.take().expect("the error is set before the notification")
    }
}

/// None if there are no details, since the cause then does not apply.
fn with_details(cause: UnreadyCause, mut all: impl Iterator<Item = impl ToString>) -> Option<Unready> {
    let mut details: Vec<String> = all.by_ref().take(MAX_DETAILS_PER_CAUSE).map(|detail| detail.to_string()).collect();
    match all.count() {
        0 => {}
        more => details.push(format!("and {more} more")),
    }
    (!details.is_empty()).then_some(Unready { cause, details })
}

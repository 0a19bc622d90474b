//! Makes the answers to HTTP requests from the daemon's state and from history.

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use tokio::sync::Semaphore;

use super::metrics::{self, Counters};
use super::page_data::{self, JOBS_PER_PAGE, TimelineQuery};
use crate::history::{self, Class, History, Selection};
use crate::model::{Event, Health, Job, Name, RunId, Status, Table, Unready};
use crate::state::StateDir;
use crate::status;
use crate::sys::thread::run_blocking;
use crate::sys::{self, hostname};

/// How many jobs are looked up in history at a time. Others can use the database in between.
const JOBS_PER_QUERY: usize = 2000;

/// What the site needs from the daemon. None of these blocks.
pub trait DaemonView {
    fn table(&self) -> Arc<Table>;
    fn is_healthy(&self) -> bool;
    /// Why the daemon is not ready. It is empty if it is.
    fn unready(&self) -> Vec<Unready>;
    fn health(&self) -> Health;
    /// Reads the events that have just been logged, unless the disk has stalled.
    fn refresh(&self) -> Pin<Box<dyn Future<Output = bool> + '_>>;
    /// The status of the jobs that are `wanted`, as this host knows it.
    fn status(&self, wanted: &dyn Fn(&Job) -> bool) -> Status;
    /// See [`status::may_be_in_trouble`].
    fn may_be_in_trouble(&self, job: &Job) -> bool;
}

pub struct Site {
    state: StateDir,
    daemon: Box<dyn DaemonView>,
    /// Only the table's jobs are counted, so that names given to `solocron lock` cannot add series without end.
    counters: RefCell<HashMap<Name, Counters>>,
    /// Each permit lets one request at a time use a thread. The page has its own, so that requests for metrics, which
    /// need no token, cannot block it.
    metrics_permit: Arc<Semaphore>,
    page_permit: Arc<Semaphore>,
}

impl Site {
    pub fn new(state: &StateDir, daemon: Box<dyn DaemonView>) -> Self {
        Self {
            state: state.clone(),
            daemon,
            counters: RefCell::default(),
            metrics_permit: Arc::new(Semaphore::new(1)),
            page_permit: Arc::new(Semaphore::new(1)),
        }
    }

    /// Adds an event to the metrics.
    pub fn count(&self, event: &Event) {
        if let Some(job) = self.daemon.table().job(&event.job).filter(|_| event.is_about_job()) {
            self.counters.borrow_mut().entry(job.name.clone()).or_default().add(event, job.jitter_on(hostname()));
        }
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.daemon.is_healthy()
    }

    pub(super) fn unready(&self) -> Vec<Unready> {
        self.daemon.unready()
    }

    pub(super) async fn metrics(&self) -> Result<String> {
        self.daemon.refresh().await;
        let (text, last_successes) = with_permit(&self.metrics_permit, || {
            let mut status = self.daemon.status(&|_| true);
            let state = self.state.clone();
            let table = self.daemon.table();
            self.counters.borrow_mut().retain(|name, _| table.job(name).is_some());
            let mut counters = self.counters.borrow().clone();
            move || {
                let is_new = |name: &&Name| !counters.get(name).is_some_and(|counters| counters.has_asked_history);
                let new: Vec<&Name> = status.jobs.iter().map(|job| &job.job).filter(is_new).collect();
                let last_successes = last_successes(&state, &new);
                metrics::add_last_successes(&mut counters, &last_successes);
                // A pause of the whole fleet is known only to the store. All else is counted for this host alone.
                let with_fleet = status::add_fleet_state(&table.jobs, status.clone());
                for (job, in_fleet) in status.jobs.iter_mut().zip(with_fleet.jobs) {
                    job.pause = in_fleet.pause;
                }
                Ok((metrics::render(&status, &counters)?, last_successes))
            }
        })
        .await?;
        metrics::add_last_successes(&mut self.counters.borrow_mut(), &last_successes);
        Ok(text)
    }

    /// The jobs and their runs, as JSON for the page.
    pub(super) async fn timeline(&self, query: TimelineQuery) -> Result<String> {
        self.daemon.refresh().await;
        with_permit(&self.page_permit, || {
            let table = self.daemon.table();
            let state = self.state.clone();
            let matches = |job: &Name| query.filter.is_empty() || job.as_str().to_lowercase().contains(&query.filter);
            let matching: Vec<&Arc<Job>> = table.jobs.iter().filter(|job| matches(&job.name)).collect();
            let page = matching.iter().skip(query.skip).take(JOBS_PER_PAGE);
            let mut on_page: Vec<Name> = page.map(|job| job.name.clone()).collect();
            // The other jobs are only counted if they are in trouble. For a job with a store, only that can tell.
            let is_needed = |job: &Job| {
                on_page.binary_search(&job.name).is_ok()
                    || job.store.lock_store.is_some()
                    || self.daemon.may_be_in_trouble(job)
            };
            let jobs: Vec<Arc<Job>> = matching.iter().copied().filter(|job| is_needed(job)).cloned().collect();
            let mut status = self.daemon.status(&|job| jobs.binary_search_by(|it| it.name.cmp(&job.name)).is_ok());
            // Removed jobs are listed after all the others.
            status.removed.retain(|job| matches(&job.job));
            status.removed.sort_by(|a, b| a.job.cmp(&b.job));
            let total = matching.len() + status.removed.len();
            let removed = status.removed.iter().skip(query.skip.saturating_sub(matching.len()));
            on_page.extend(removed.take(JOBS_PER_PAGE - on_page.len()).map(|job| job.job.clone()));
            status.jobs.append(&mut status.removed);
            move || page_data::timeline(&state, status::add_fleet_state(&jobs, status), total, &on_page, &query)
        })
        .await
    }

    /// One run, as JSON for the page. None for a run that history does not have.
    pub(super) async fn run(&self, run: RunId) -> Result<Option<String>> {
        with_permit(&self.page_permit, || {
            let state = self.state.clone();
            let table = self.daemon.table();
            let health = self.daemon.health();
            move || page_data::run(&state, &table, health, run)
        })
        .await
    }
}

/// Waits for the permit, calls `prepare` on the daemon's thread, and does the work that it returns on another thread.
///
/// That thread keeps the permit, since it keeps working if the client hangs up.
async fn with_permit<T: Send + 'static, W: FnOnce() -> Result<T> + Send + 'static>(
    permit: &Arc<Semaphore>,
    prepare: impl FnOnce() -> W,
) -> Result<T> {
    let permit = permit.clone().acquire_owned().await?;
    let work = prepare();
    run_blocking(move || {
        let result = work();
        sys::trim_heap();
        drop(permit);
        result
    })
    .await
}

/// When each job last succeeded. A job that history cannot be asked about is left out, to be asked about next time.
fn last_successes(state: &StateDir, jobs: &[&Name]) -> Vec<(Name, Option<Timestamp>)> {
    let mut found = Vec::new();
    for jobs in jobs.chunks(JOBS_PER_QUERY) {
        let answer: Result<Vec<_>> = history::query(state, |history| {
            jobs.iter().map(|&job| Ok((job.clone(), last_success(history, job)?))).collect()
        });
        found.extend(answer.unwrap_or_default());
    }
    found
}

/// Runs of `solocron lock` under the job's name do not count.
fn last_success(history: &History, job: &Name) -> Result<Option<Timestamp>> {
    let successes = Selection::of(Some(job), &[Class::Success]);
    let last = match history.last(successes)? {
        Some(event) if !event.is_about_job() => history.latest(successes, 1000)?.into_iter().rfind(Event::is_about_job),
        last => last,
    };
    Ok(last.map(|event| event.time))
}

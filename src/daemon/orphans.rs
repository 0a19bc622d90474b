//! Follows the runs whose runner has been killed, until their last process has ended.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::ledger_sync::LedgerSync;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::engine::Input;
use crate::lock::holder_of;
use crate::lock::proc_scan::Scan;
use crate::model::{Holder, Job, Level, RunId, StopMode};
use crate::run::{self, Cgroups, OrphanedRun};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::thread::run_blocking;

/// How long requests for a scan are gathered, and how long to wait after a look has failed.
const GATHER_TIME: Duration = Duration::from_millis(20);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub struct Orphans {
    state: StateDir,
    scheduler: Rc<Scheduler>,
    reporter: Rc<Reporter>,
    /// Those who wait for the next scan of `/proc`. One serves them all, or the cost would grow with their square.
    wanting_scan: RefCell<Vec<oneshot::Sender<Rc<Scan>>>>,
    has_scan_request: Notify,
    /// Notified when a run may have left an empty cgroup behind.
    pub needs_sweep: Notify,
}

impl Orphans {
    pub fn start(
        state: &StateDir,
        scheduler: Rc<Scheduler>,
        ledger: Rc<LedgerSync>,
        reporter: Rc<Reporter>,
    ) -> Rc<Self> {
        let orphans = Rc::new(Self {
            state: state.clone(),
            scheduler,
            reporter,
            wanting_scan: RefCell::default(),
            has_scan_request: Notify::new(),
            needs_sweep: Notify::new(),
        });
        spawn_local(orphans.clone().serve_scans());
        spawn_local(orphans.clone().sweep_cgroups());
        let adopter = orphans.clone();
        spawn_local(async move {
            loop {
                ledger.may_have_orphans.notified().await;
                adopter.adopt().await;
            }
        });
        orphans
    }

    /// Adds to the registry the runs that still have processes, and whose runner died while no daemon followed it.
    pub async fn adopt(self: &Rc<Self>) {
        let found = loop {
            let (state, table) = (self.state.clone(), self.scheduler.table());
            let later_names = self.scheduler.engine().ledger().later_names().clone();
            let look = move || {
                let found = run::orphaned_runs(&state, &table, &later_names)?;
                std::io::Result::Ok(found.into_iter().map(|(run, it)| (run, it.adoption(), it.job)).collect::<Vec<_>>())
            };
            match run_blocking(look).await {
                Ok(found) => break found,
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        };
        for (run, adoption, job) in found {
            if !self.scheduler.runs().is_active(run) {
                let (orphans, stops) = (self.clone(), self.scheduler.runs().set_orphaned(run));
                self.scheduler.input(adoption);
                spawn_local(async move { orphans.follow(run, Some(job), stops).await });
            }
        }
        self.needs_sweep.notify_one();
    }

    /// Ends the run once no process of it is left.
    pub async fn follow(&self, run: RunId, job: Option<Arc<Job>>, mut stops: mpsc::UnboundedReceiver<StopMode>) {
        let (state, name) = (self.state.clone(), job.as_ref().map(|job| job.name.clone()));
        let mut orphan = run_blocking(move || OrphanedRun::new(&state, run, job)).await;
        let (mut named, mut scan) = (None, None);
        while !orphan.is_over() {
            if orphan.wants_scan() && scan.is_none() {
                scan = Some(self.request_scan());
            }
            let was_terminating = orphan.is_terminating();
            // The first poll comes at once, for a run that is already overdue.
            let interval =
                if named.is_none() && orphan.oldest().is_some() { Duration::ZERO } else { OrphanedRun::POLL_INTERVAL };
            tokio::select! {
                Ok(found) = async { scan.as_mut().expect("the branch is off without one").await }, if scan.is_some() => {
                    scan = None;
                    orphan.apply(&found);
                }
                mode = stops.recv() => match mode {
                    Some(mode) => orphan.stop(mode),
                    // The run has been ended by other means.
                    None => return,
                },
                () = sleep(interval) => {}
            }
            let had_processes = orphan.oldest().is_some();
            orphan.poll();
            if had_processes && orphan.oldest().is_none() {
                // A scan that is under way may have begun before the last process forked and exited.
                scan = None;
            }
            if orphan.is_terminating() && !was_terminating {
                let message = format!("ending what is left of run {run}, whose runner was killed");
                self.reporter.notice(Level::Warning, name.as_ref(), message);
            }
            if let Some(oldest) = orphan.oldest().filter(|oldest| named != Some(oldest.id)) {
                named = Some(oldest.id);
                let holder = Holder { job: name.clone(), run: Some(run), ..holder_of(oldest) };
                self.scheduler.input(Input::Holding(run, holder));
            }
            if orphan.is_stuck() {
                self.scheduler.mark_stuck(run);
            }
        }
        self.scheduler.end_run(run);
        self.needs_sweep.notify_one();
    }

    /// A scan that begins after this call.
    fn request_scan(&self) -> oneshot::Receiver<Rc<Scan>> {
        let (sender, scan) = oneshot::channel();
        self.wanting_scan.borrow_mut().push(sender);
        self.has_scan_request.notify_one();
        scan
    }

    async fn serve_scans(self: Rc<Self>) {
        loop {
            self.has_scan_request.notified().await;
            sleep(GATHER_TIME).await;
            let (waiting, began) = (self.wanting_scan.take(), uptime());
            if waiting.is_empty() {
                continue;
            }
            let scan = loop {
                match run_blocking(Scan::for_runs).await {
                    Ok(scan) => break Rc::new(scan),
                    Err(_) => sleep(RETRY_INTERVAL).await,
                }
            };
            for sender in waiting {
                let _ = sender.send(scan.clone());
            }
            drop(scan);
            // Scans take no more than half of one processor.
            sleep((uptime() - began).min(Duration::from_secs(1))).await;
        }
    }

    async fn sweep_cgroups(self: Rc<Self>) {
        loop {
            self.needs_sweep.notified().await;
            sleep(RETRY_INTERVAL).await;
            run_blocking(|| Cgroups::find().remove_stale()).await;
        }
    }
}

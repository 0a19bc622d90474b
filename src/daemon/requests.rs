//! Answers the commands' requests. The daemon's own user and root may do anything. Other users see and control only
//! their own jobs.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::alerts::Alerts;
use super::children::Children;
use super::ledger_sync::LedgerSync;
use super::manual_runs::ManualRuns;
use super::reload_handle::ReloadHandle;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use super::supervisor::Supervisor;
use super::{log_sync, on_behalf};
use crate::control::{Reply, Request, send_replies};
use crate::engine::Input;
use crate::model::{
    Author, Health, Job, JobStatus, Level, ManualRun, Milestone, Name, Pause, RunId, Running, Sources, Status,
    StopMode, Viewer, lookup, unknown_job,
};
use crate::notify::TestScope;
use crate::run::stop;
use crate::state::StateDir;
use crate::sys::hostname;
use crate::sys::proc::Process;
use crate::sys::thread::run_blocking;
use crate::sys::user::{self, Account};
use crate::{crontab, fleet, status};

const SYNC_TIMEOUT: Duration = Duration::from_secs(1);

/// Who is asking, according to the kernel.
pub struct Peer {
    pub uid: u32,
    /// None for root and the daemon's own user.
    pub restricted_to: Option<Viewer>,
}

impl Peer {
    fn owns(&self, job: &Job) -> bool {
        self.restricted_to.as_ref().is_none_or(|viewer| viewer.owns(job))
    }

    /// Whether the peer may read the file that a job is written in.
    async fn may_read_file_of(&self, job: &Job) -> bool {
        let file = job.origin.file.clone();
        let Some(viewer) = self.restricted_to.clone().filter(|viewer| viewer.crontab != *file) else { return true };
        let can_open = move |account| user::open_as(Some(&account), &file).is_ok();
        run_blocking(move || Account::find(Some(&viewer.uid.to_string()), None).is_ok_and(can_open)).await
    }

    /// The table no longer says whose a removed job was, so it goes by whom its commands run as.
    fn owns_removed(&self, job: &JobStatus) -> bool {
        let is_own = |run: &Running| Process::of(run.pid).is_some_and(|it| it.uid().ok().flatten() == Some(self.uid));
        self.restricted_to.is_none() || !job.running.is_empty() && job.running.iter().all(is_own)
    }

    async fn as_author(&self, sudo_user: Option<String>) -> Author {
        let uid = self.uid;
        Author::new(uid, run_blocking(move || user::name_of(uid)).await, sudo_user.as_deref(), hostname())
    }

    fn visible_health(&self, health: Health) -> Health {
        match &self.restricted_to {
            Some(viewer) => health.for_other_user(&viewer.crontab),
            None => health,
        }
    }
}

pub struct RequestHandler {
    pub state: StateDir,
    pub sources: Sources,
    pub scheduler: Rc<Scheduler>,
    pub ledger: Rc<LedgerSync>,
    pub supervisor: Rc<Supervisor>,
    pub reporter: Rc<Reporter>,
    pub reloads: ReloadHandle,
    pub children: Rc<Children>,
    pub alerts: Rc<Alerts>,
}

impl RequestHandler {
    /// Sends the parts of the answer, and returns the summary that ends it.
    pub async fn answer(&self, peer: &Peer, request: Request, socket: &mut UnixStream) -> Result<String> {
        match request {
            Request::Health | Request::Readiness => {
                if matches!(request, Request::Readiness) {
                    self.reporter.look_for_secrets().await;
                }
                send_replies(socket, [Reply::Health(peer.visible_health(self.reporter.health()))]).await?
            }
            Request::Sources => send_replies(socket, [Reply::Sources(self.sources.clone())]).await?,
            Request::Status { job } => {
                let Status { daemon, jobs, .. } = self.status(peer, job).await?;
                let jobs = jobs.into_iter().map(|job| Reply::Job(Box::new(job)));
                send_replies(socket, std::iter::once(Reply::Health(peer.visible_health(daemon))).chain(jobs)).await?;
            }
            Request::Reload => {
                ensure!(peer.restricted_to.is_none(), "only root can have the table reloaded");
                let summary = self.reloads.request().await.unwrap_or_default();
                send_replies(socket, self.reporter.health().problems.into_iter().map(Reply::Problem)).await?;
                return Ok(summary);
            }
            Request::Run { job, wait } => {
                self.run(peer, ManualRun { job, wait, slot: None, detach: false }, socket).await?
            }
            Request::RunWith(request) => self.run(peer, request, socket).await?,
            Request::Missed { job, since } => {
                let job = self.select_jobs(peer, Some(&job))?.remove(0);
                self.manual_runs().list_missed(job, since, socket).await?;
            }
            Request::Stop { job, graceful, local } => {
                self.ledger.read_log().await;
                let runs =
                    self.stop(peer, job.clone(), if graceful { StopMode::Graceful } else { StopMode::Immediate })?;
                send_replies(socket, runs.iter().copied().map(Reply::Stopping)).await?;
                let here = runs.iter().copied().collect();
                // A job that has left the table has runs only here.
                let mut jobs = self.select_jobs(peer, job.as_ref()).unwrap_or_default();
                jobs.retain(|job| job.has_store() && !local && !graceful);
                let elsewhere = match jobs.is_empty() {
                    true => Ok(Vec::new()),
                    false => run_blocking(move || fleet::stop::elsewhere(&jobs, &here)).await,
                };
                for run in runs {
                    self.wait_for_end(run).await?;
                }
                self.sync_log().await;
                send_replies(socket, elsewhere?.into_iter().map(Reply::Stopping)).await?;
            }
            Request::Pause { job, duration, reason, sudo_user } => {
                let reason = reason.as_deref().map(Pause::parse_reason).transpose().map_err(anyhow::Error::msg)?;
                let author = peer.as_author(sudo_user).await;
                let pause = Pause::starting(Timestamp::now(), duration).made_by(author.clone(), reason);
                return self.set_pause(peer, job, Some(pause), author).await;
            }
            Request::Resume { job, sudo_user } => {
                return self.set_pause(peer, job, None, peer.as_author(sudo_user).await).await;
            }
            Request::Find(text) => {
                let table = self.scheduler.table();
                let found = lookup::matches(table.jobs.iter().map(|job| &**job).filter(|job| peer.owns(job)), &text);
                send_replies(socket, [Reply::Found(found)]).await?;
            }
            Request::Describe(names) => {
                let table = self.scheduler.table();
                let jobs = names.iter().filter_map(|name| table.job(name)).map(|job| &**job);
                send_replies(socket, [Reply::Found(lookup::crontab_lines(jobs.filter(|job| peer.owns(job))))]).await?;
            }
            Request::OnBehalf(command) => {
                let viewer = peer.restricted_to.as_ref().context("you can read the state folder yourself")?;
                on_behalf::run(&self.state, &self.children, viewer, command, socket).await?;
            }
            Request::TestAlerts { job } => {
                let jobs = &self.select_jobs(peer, job.as_ref())?;
                let scope = TestScope { jobs, is_named: job.is_some(), is_restricted: peer.restricted_to.is_some() };
                for test in self.alerts.tests(&self.state, scope) {
                    send_replies(socket, [Reply::Tested(self.alerts.send_test(test).await)]).await?;
                }
            }
            Request::Crontab(request) => {
                if let Some(change) = crontab::answer_request(self.sources.clone(), peer.uid, request, socket).await? {
                    self.reporter.notice(Level::Info, None, change);
                    // The change is in force when crontab(1) returns.
                    let _ = self.reloads.request().await;
                }
            }
            Request::Attach(_) => bail!("this daemon cannot follow that run"),
        }
        Ok(String::new())
    }

    /// The job named, or with no name all that the peer owns.
    fn select_jobs(&self, peer: &Peer, name: Option<&Name>) -> Result<Vec<Arc<Job>>> {
        let table = self.scheduler.table();
        let owned = table.jobs.iter().filter(|job| peer.owns(job));
        let Some(name) = name else { return Ok(owned.cloned().collect()) };
        match table.job(name).filter(|job| peer.owns(job)) {
            Some(job) => Ok(vec![job.clone()]),
            None => Err(unknown_job(name, owned.map(|job| &job.name))),
        }
    }

    async fn status(&self, peer: &Peer, name: Option<Name>) -> Result<Status> {
        self.ledger.read_log().await;
        let is_asked_for = |job: &Name| name.as_ref().is_none_or(|name| name == job);
        let mut local = self.scheduler.status(|job| is_asked_for(&job.name) && peer.owns(job));
        local.include_removed(|job| is_asked_for(&job.job) && peer.owns_removed(job));
        if local.jobs.iter().all(|job| job.removed) && !local.jobs.is_empty() {
            return Ok(local);
        }
        let jobs = self.select_jobs(peer, name.as_ref())?;
        if let (Some(_), [job]) = (&name, &jobs[..])
            && peer.may_read_file_of(job).await
        {
            local.show_command(job);
        }
        if jobs.iter().all(|job| job.store.lock_store.is_none()) {
            return Ok(local);
        }
        let table = self.scheduler.table();
        Ok(run_blocking(move || status::add_fleet_state(&table, &jobs, local)).await)
    }

    async fn run(&self, peer: &Peer, request: ManualRun, socket: &mut UnixStream) -> Result<()> {
        let job = self.select_jobs(peer, Some(&request.job))?.remove(0);
        self.manual_runs().run(job, request, socket).await?;
        self.sync_log().await;
        Ok(())
    }

    fn manual_runs(&self) -> ManualRuns<'_> {
        ManualRuns { state: &self.state, scheduler: &self.scheduler }
    }

    /// Asks runs to stop, including those of a job that has left the table, and those that no daemon started.
    fn stop(&self, peer: &Peer, name: Option<Name>, mode: StopMode) -> Result<Vec<RunId>> {
        let table = self.scheduler.table();
        let may_stop = |job: &Name| table.job(job).map_or(peer.restricted_to.is_none(), |job| peer.owns(job));
        let engine = self.scheduler.engine();
        let is_chosen = |job: &Name| {
            let present = engine.ledger().present_name(job);
            name.as_ref().is_none_or(|name| [job, present].contains(&name)) && may_stop(present)
        };
        let mut runs: Vec<RunId> =
            engine.registry().all().filter(|spec| is_chosen(&spec.job)).map(|spec| spec.run).collect();
        let unregistered =
            stop::signal_runners(engine.ledger(), mode, |run, job| !runs.contains(&run) && is_chosen(job));
        // These are between two runners.
        let owed =
            engine.ledger().owed().filter(|event| is_chosen(&event.job) && !unregistered.contains_key(&event.run));
        runs.extend(owed.map(|event| event.run).filter(|run| !engine.registry().contains(*run)));
        drop(engine);
        // The queued runs are last in the list. They are stopped first, or the end of a run would start them.
        for run in runs.iter().rev() {
            self.scheduler.input(Input::Stop(*run, mode));
        }
        runs.extend(unregistered.into_keys());
        if runs.is_empty() {
            // This fails if there is no such job.
            self.select_jobs(peer, name.as_ref())?;
        }
        Ok(runs)
    }

    async fn wait_for_end(&self, run: RunId) -> Result<()> {
        // A run that this daemon does not follow is known only from the log.
        let is_open =
            async || self.ledger.read_log().await && self.scheduler.engine().ledger().open_runs().contains_key(&run);
        while is_open().await || self.scheduler.runs().is_active(run) {
            ensure!(
                !self.scheduler.runs().is_stuck(run),
                "a process of run {run} cannot be ended, and keeps the lock; `solocron status` names it"
            );
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// What a command has been told of must outlast a power cut. A stalled disk is not waited for.
    async fn sync_log(&self) {
        let _ = timeout(SYNC_TIMEOUT, log_sync::sync(&self.state)).await;
    }

    /// Pauses jobs, or with no pause resumes them.
    async fn set_pause(&self, peer: &Peer, name: Option<Name>, pause: Option<Pause>, author: Author) -> Result<String> {
        let (state, jobs) = (self.state.clone(), self.select_jobs(peer, name.as_ref())?);
        let summary = Pause::summary(pause.as_ref(), &jobs, self.reporter.console.zone());
        let message = Pause::log_message(pause.as_ref(), &summary, &author);
        let (table, is_all) = (self.scheduler.table(), name.is_none() && peer.restricted_to.is_none());
        let pauses = run_blocking(move || fleet::pause::set(&state, &table, &jobs, is_all, pause.as_ref())).await?;
        self.scheduler.input(Input::Pauses(pauses.jobs));
        self.scheduler.input(Input::FleetPause(pauses.fleet));
        self.reporter.milestone(Milestone::PausesChanged, message);
        Ok(summary)
    }
}

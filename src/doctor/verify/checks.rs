//! The checks of `solocron verify`: each starts test runs and sees which of them get the lock.

use std::fs::TryLockError;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signalfd::SignalFd;
use serde::Serialize;

use super::test_job::TestJob;
use super::test_run::TestRun;
use crate::doctor::access;
use crate::doctor::analysis::LockTool;
use crate::doctor::host_files::HostFiles;
use crate::model::{Job, LockFile, Overlap};
use crate::run::account_for;
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::signal::{self, Signal};
use crate::sys::user::{self, Account};
use crate::sys::{self, fd};
use crate::units::format_duration;

const COMPETING_RUNS: usize = 20;
/// How long a freed lock may take to be acquired, beyond any lease.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    pub passed: bool,
    pub detail: String,
}

struct Verifier<'a> {
    real: &'a Job,
    test_job: TestJob,
    signals: SignalFd,
}

/// Reports each check as it ends, up to the first that fails, and returns whether all have passed.
pub fn verify(state: &StateDir, job: &Job, mut report: impl FnMut(Check) -> io::Result<()>) -> Result<bool> {
    let signals = signal::listen([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT])?;
    sys::fd::hide_inherited();
    let verifier = Verifier { real: job, test_job: TestJob::of(state, job, account_for(job)?)?, signals };
    let (has_file, has_store) = (job.locking.lock_file != LockFile::Off, job.store.lock_store.is_some());
    let checks: [(_, _, &dyn Fn() -> Result<String>); 6] = [
        ("settings", true, &|| verifier.settings(state)),
        ("one_winner", true, &|| verifier.race(|_| 0, "contenders on this host")),
        ("one_winner_across_hosts", has_store, &|| {
            verifier.race(|number| number + 1, "contenders sharing only the store")
        }),
        ("flock", has_file, &|| verifier.flock()),
        ("killed_command", true, &|| verifier.killed_command()),
        ("killed_runner", true, &|| verifier.killed_runner()),
    ];
    for (check, _, run) in checks.into_iter().filter(|(_, applies, _)| *applies) {
        match run() {
            Ok(detail) => report(Check { check, passed: true, detail })?,
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::Interrupted) => {
                return Err(error);
            }
            Err(error) => {
                report(Check { check, passed: false, detail: format!("{error:#}") })?;
                return Ok(false);
            }
        }
    }
    Ok(true)
}

impl Verifier<'_> {
    fn prepare(&self, host: usize) -> Result<TestRun<'_>> {
        let (state, job) = self.test_job.on_host(host)?;
        TestRun::prepare(&state, job, &self.signals)
    }

    /// A run that has got the lock, if it could within `wait`.
    fn start_run(&self, wait: Option<Duration>) -> Result<Option<TestRun<'_>>> {
        let mut run = self.prepare(0)?;
        run.start(wait)?;
        Ok(run.has_started()?.then_some(run))
    }

    fn await_lock(&self) -> Result<Option<TestRun<'_>>> {
        self.start_run(Some(LOCK_TIMEOUT + self.test_job.job.store.lease))
    }

    fn holder(&self) -> Result<TestRun<'_>> {
        self.await_lock()?.context("the lock is not granted although nobody holds it")
    }

    /// The real lock file is only looked at: to hold it for even a moment could cost a real run its slot.
    fn settings(&self, state: &StateDir) -> Result<String> {
        let job = self.real;
        ensure!(
            job.locking.overlap != Overlap::Allow,
            "overlap = \"allow\" takes no lock, so runs of {} can overlap",
            job.name
        );
        let (path, account) = match &job.locking.lock_file {
            LockFile::Off => return Ok("the lock has no file, so flock(1) cannot share it".into()),
            LockFile::InState => (state.lock_file(&job.lock), None),
            LockFile::At(path) => (path.clone(), self.test_job.account.clone()),
        };
        let (host, account) = (HostFiles::at("/".as_ref())?, account.map_or_else(|| Account::find(None, None), Ok)?);
        if let Some((cause, remedy)) =
            access::why_cannot_open(&host, &account, &host.resolve_links(&path), LockTool::Solocron, false)
        {
            bail!("{} cannot open {}: {cause}; {remedy}", account.name, path.display());
        }
        let note = match &self.test_job.job.locking.lock_file {
            LockFile::At(test_job) if test_job.parent() != path.parent() => {
                format!(" but write nothing beside it, so the checks below lock {}", test_job.display())
            }
            _ => String::new(),
        };
        Ok(format!("{} can open {}{note}", account.name, path.display()))
    }

    /// Starts many runs at once, of which exactly one must get the lock. `host` maps a run's number to its host's.
    fn race(&self, host: impl Fn(usize) -> usize, who: &str) -> Result<String> {
        // This waits out whatever a killed `verify`, or a store that has just restarted, leaves in the way.
        drop(self.holder()?);
        let mut runs = (0..COMPETING_RUNS).map(|number| self.prepare(host(number))).collect::<Result<Vec<_>>>()?;
        for run in &mut runs {
            run.start(None)?;
        }
        let winners: usize = runs.iter_mut().map(|run| run.has_started().map(usize::from)).sum::<Result<_>>()?;
        let result = format!("of {COMPETING_RUNS} {who}, {winners} got the lock");
        ensure!(winners == 1, result);
        Ok(result)
    }

    fn flock(&self) -> Result<String> {
        let (_holder, path) = (self.holder()?, self.test_job.lock_file()?.unwrap_or_default());
        let account = self.test_job.account.as_ref().filter(|_| self.real.locking.lock_file != LockFile::InState);
        match user::with_rights(account, || fd::open_read(&path))?.try_lock_shared() {
            Err(TryLockError::WouldBlock) => Ok("flock(1) is kept out while a run holds the lock".into()),
            Err(TryLockError::Error(error)) => bail!("flock does not work on {}: {error}", path.display()),
            Ok(()) => bail!("flock(1) gets the lock while a run holds it: the file system does not honour locks"),
        }
    }

    fn killed_command(&self) -> Result<String> {
        let holder = self.holder()?;
        holder.kill_command();
        self.await_lock()?.context("the lock stays taken after its command was killed")?;
        Ok("a killed command frees the lock".into())
    }

    fn killed_runner(&self) -> Result<String> {
        let holder = self.holder()?;
        holder.kill_runner()?;
        ensure!(self.start_run(None)?.is_none(), "a second run got the lock beside a command whose runner was killed");
        let killed = uptime();
        holder.kill_command();
        self.await_lock()?.context("the lock stays taken after its runner and its command were killed")?;
        let lease = self.real.store.lock_store.as_ref().map(|_| {
            let [waited, tried, real] =
                [uptime() - killed, self.test_job.job.store.lease, self.real.store.lease].map(format_duration);
            format!(", here after {waited} with a lease of {tried} (the job's is {real})")
        });
        Ok(format!(
            "with its runner killed a command keeps the lock, and its death frees it{}",
            lease.unwrap_or_default()
        ))
    }
}

//! Starts a job's command.
//!
//! Its process is forked first. That joins its cgroup, takes on its limits, becomes the job's user, and only then opens
//! the paths that the job names. So those are opened with that user's rights, and if one hangs, it hangs in a process
//! that the timeout and `stop` can end. A job that has a PAM session forks once more, inside that session.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::kill;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Pid};

use super::cgroups::{self, AttemptCgroup};
use super::environment::{Environment, Variables, fresh_account};
use super::limits;
use super::pam_session::Session;
use super::program::{self, LaunchError};
use crate::model::Job;
use crate::sys::user::{self, Account};
use crate::sys::worker::Worker;
use crate::sys::{self, fork, proc};
use crate::table::login_env::CRON_UMASK;

/// The byte that the process writes to its status pipe before each exec.
const EXECUTING: u8 = 0;
/// The byte with which a process in a PAM session begins, followed by its PID. Any other byte is an exit status, and is
/// followed by a message.
const IN_SESSION: u8 = 1;
/// A longer message is cut, so that it fits in the pipe.
const MAX_MESSAGE_BYTES: usize = 2000;

/// The account that a job runs as, or None for a job that simply runs as this process does.
pub fn account_for(job: &Job) -> Result<Option<Account>> {
    if job.process.user.is_none() && job.process.group.is_none() && !job.process.fresh_env {
        return Ok(None);
    }
    let account = Account::find(job.process.user.as_deref(), job.process.group.as_deref())?;
    ensure!(user::uid() == 0 || !account.is_other(), "only root can run a job as another user or group");
    ensure!(!account.has_expired(), "the account of user {} has expired", account.name);
    Ok(Some(account))
}

/// Fails if the job's folder is missing, if its variables cannot be read, or if its limits cannot be enforced here.
pub fn check_startable(job: &Job, account: Option<&Account>) -> Result<()> {
    if let Some(directory) = &job.process.directory {
        let is_folder = user::with_rights(account, || Ok(directory.is_dir()))?;
        ensure!(is_folder, "{} is not a folder", directory.display());
    }
    cgroups::check_controllers(&job.limits)?;
    limits::check(job, account.map_or_else(user::uid, |account| account.uid))?;
    Environment::default().add_job(job, account)
}

pub struct Launch<'a> {
    pub job: &'a Job,
    pub account: Option<&'a Account>,
    /// For `solocron lock`: these words replace the job's command, and run in the caller's process group, on its
    /// terminal and with its descriptors. They need not be UTF-8.
    pub foreground: Option<&'a [OsString]>,
    /// Inherited when not given.
    pub stdio: Option<[BorrowedFd<'a>; 3]>,
    /// The lock's descriptor, for the command to inherit.
    pub lock: Option<BorrowedFd<'a>>,
    /// With the runner's worker, which the fork has to know about.
    pub cgroup: Option<(&'a AttemptCgroup, &'a Worker)>,
    pub oom_score: Option<i32>,
}

/// A process that is on its way to become the command. The caller must reap it.
pub struct Launched {
    pub pid: i32,
    status: PipeReader,
}

impl<'a> Launch<'a> {
    /// For a program that runs on a job's behalf, outside of any run.
    pub fn beside_runs(job: &'a Job, account: Option<&'a Account>, stdio: [BorrowedFd<'a>; 3]) -> Self {
        Self { job, account, foreground: None, stdio: Some(stdio), lock: None, cgroup: None, oom_score: None }
    }

    /// Waits for nothing that the job names.
    pub fn start(&self, variables: Variables) -> io::Result<Launched> {
        let (status, to_parent) = io::pipe()?;
        let (runner, mut for_child) = (Pid::this(), Some((variables, to_parent)));
        let mut child = |is_in_cgroup: bool| {
            let (variables, status) = for_child.take().expect("only the child takes them");
            self.run_child(variables, is_in_cgroup, runner, status)
        };
        // PAM's modules need the C library in the state that only its own fork leaves it in.
        let cgroup = self.cgroup.filter(|_| self.job.process.pam.is_none());
        let in_cgroup = cgroup.and_then(|(it, worker)| fork::fork_into_cgroup(&it.folder, worker, || child(true)));
        let pid = in_cgroup.map_or_else(|| fork::fork(|| child(false)), Ok)?;
        Ok(Launched { pid, status })
    }

    fn argv(&self) -> Vec<OsString> {
        self.foreground.map_or_else(|| self.job.argv().into_iter().map(OsString::from).collect(), <[_]>::to_vec)
    }

    fn cannot_start(&self) -> String {
        format!("cannot start {}", self.argv()[0].display())
    }

    /// Runs in the forked process. Unless that becomes the command, this returns its exit status.
    fn run_child(&self, variables: Variables, is_in_cgroup: bool, runner: Pid, status: PipeWriter) -> i32 {
        let prepare = || {
            self.leave_parent(&status).context("cannot set up the process").with_context(|| self.cannot_start())?;
            // The process that holds a session must not count against the job's limits.
            let has_limits = self.has_cgroup_limits();
            if !is_in_cgroup && !has_limits {
                self.enter_cgroup()?;
            }
            // A program that runs beside the runs, such as sendmail, gets no session.
            let session =
                if let Variables::OfRun { .. } = variables { Session::open(self.job, self.account)? } else { None };
            if !is_in_cgroup && has_limits && session.is_none() {
                self.enter_cgroup()?;
            }
            anyhow::Ok(session)
        };
        let session = match prepare() {
            Ok(Some(session)) => session,
            Ok(None) => {
                return report(&status, self.become_command(variables, None, || Pid::parent() == runner, &status));
            }
            Err(error) => return report(&status, error.into()),
        };
        let mut variables = Some(variables);
        let forked = session.fork(|| {
            let _ = (&status).write_all(&[&[IN_SESSION][..], &Pid::this().as_raw().to_ne_bytes()].concat());
            let variables = variables.take().expect("only the child takes them");
            let has_runner = || kill(runner, None) != Err(Errno::ESRCH);
            let error = match self.leave_session_process(&status) {
                Ok(()) => self.become_command(variables, Some(&session), has_runner, &status),
                Err(error) => error.into(),
            };
            report(&status, error)
        });
        match forked {
            Ok(command) => {
                // The runner waits for the pipe's end.
                drop(status);
                session.end_with(command)
            }
            Err(error) => report(&status, error.into()),
        }
    }

    fn has_cgroup_limits(&self) -> bool {
        self.cgroup.is_some_and(|(attempt, _)| attempt.is_required)
    }

    fn enter_cgroup(&self) -> Result<()> {
        if let Some((attempt, _)) = self.cgroup
            && let Err(error) = attempt.cgroup.add(0)
            && attempt.is_required
        {
            return Err(error)
                .context("cannot enter the cgroup that has its limits")
                .with_context(|| self.cannot_start());
        }
        Ok(())
    }

    /// Returns only if this process cannot become the command.
    fn become_command(
        &self,
        variables: Variables,
        session: Option<&Session>,
        has_runner: impl Fn() -> bool,
        status: &PipeWriter,
    ) -> LaunchError {
        let (job, account) = (self.job, session.map_or(self.account, |session| Some(&session.account)));
        let home = fresh_account(job, account).map(|account| account.home.as_path());
        let prepare = || {
            let become_user = || self.become_user(account).with_context(|| self.cannot_start());
            let mut environment = variables.resolve(job, account, session, become_user)?;
            if self.foreground.is_none() {
                program::enter_directory(job, home, &mut environment).with_context(|| self.cannot_start())?;
            }
            ensure!(has_runner(), "its runner has been killed");
            Ok(environment)
        };
        match prepare() {
            Ok(environment) => {
                program::exec(job, &self.argv(), environment, || _ = unistd::write(status, &[EXECUTING]))
            }
            Err(error) => error.into(),
        }
    }

    /// Gives the process its own signals, process group and descriptors.
    fn leave_parent(&self, status: &PipeWriter) -> io::Result<()> {
        if let Some([stdin, stdout, stderr]) = self.stdio {
            unistd::dup2_stdin(stdin).and(unistd::dup2_stdout(stdout)).and(unistd::dup2_stderr(stderr))?;
        }
        if let Some(lock) = self.lock {
            fork::keep_across_exec(lock)?;
        }
        if self.foreground.is_none() {
            unistd::setpgid(Pid::this(), Pid::this())?;
            // A job has no terminal under the daemon, and another user's must not type into the caller's.
            fork::leave_terminal()?;
            self.close_other_descriptors(status)?;
        }
        if let Some(score) = self.oom_score {
            proc::set_oom_score_adjustment(score);
        }
        umask(Mode::from_bits_retain(if self.job.process.fresh_env { CRON_UMASK } else { sys::original_umask() }));
        fork::reset_signals(self.foreground.is_none())
    }

    /// The same for a child of the process that has opened a PAM session.
    fn leave_session_process(&self, status: &PipeWriter) -> Result<()> {
        // `pam_systemd` moves a process to its user's cgroup. It stays there, as under cron, unless the job has limits.
        if self.has_cgroup_limits() {
            self.enter_cgroup()?;
        }
        unistd::setpgid(Pid::this(), Pid::this())?;
        self.close_other_descriptors(status)?;
        Ok(fork::reset_signals(true)?)
    }

    /// The exec would close most of them too, but the job's user could name one as `/proc/self/fd/3` before that.
    fn close_other_descriptors(&self, status: &PipeWriter) -> io::Result<()> {
        fork::close_others(self.lock.into_iter().chain([status.as_fd()]).map(|fd| fd.as_raw_fd()).collect())
    }

    /// The job's own keys apply here, and so override what a PAM session has set.
    fn become_user(&self, account: Option<&Account>) -> Result<()> {
        if let Some(mask) = self.job.process.umask {
            umask(Mode::from_bits_retain(mask));
        }
        limits::apply(self.job, account.map_or_else(user::uid, |account| account.uid))?;
        let changes_ids = |account: &&Account| account.is_other() || user::uid() == 0 && self.job.process.fresh_env;
        let Some(account) = account.filter(changes_ids) else { return Ok(()) };
        if account.uid != user::uid() {
            // Another user must not reach this process's folder, through a relative path or `/proc/self/cwd`.
            std::env::set_current_dir("/")?;
        }
        account.assume_with_groups().context("cannot switch to its user")?;
        // Until the exec it has the runner's memory. The kernel forbids tracing it too, unless fs.suid_dumpable is 1.
        let _ = nix::sys::prctl::set_dumpable(false);
        Ok(())
    }
}

/// Tells the runner why there is no command, and returns the status to exit with.
fn report(mut status: &PipeWriter, LaunchError { code, message }: LaunchError) -> i32 {
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    let _ = status.write_all(&[&[code as u8], message.as_bytes()].concat());
    code
}

impl Launched {
    /// Is ready once [`Self::result`] would not wait. Only the pipe's end is asked for, which poll(2) always reports.
    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(self.status.as_fd(), PollFlags::empty())
    }

    pub fn has_result(&self) -> bool {
        poll(&mut [self.poll_fd()], PollTimeout::ZERO) == Ok(1)
    }

    /// Waits until the process has become the command, or has exited. Returns the command's PID.
    pub fn result(mut self) -> Result<i32, LaunchError> {
        let mut written = Vec::new();
        let _ = self.status.read_to_end(&mut written);
        let (pid, written) = match written[..] {
            [IN_SESSION, a, b, c, d, ref rest @ ..] => (i32::from_ne_bytes([a, b, c, d]), rest),
            ref all => (self.pid, all),
        };
        match written.iter().position(|byte| *byte != EXECUTING) {
            Some(at) => Err(LaunchError {
                code: written[at].into(),
                message: String::from_utf8_lossy(&written[at + 1..]).into(),
            }),
            None if written.is_empty() => {
                let waiting =
                    "its process was ended while it opened the job's session, directory, secrets, env_file or program";
                Err(LaunchError { code: 126, message: format!("the command did not start: {waiting}") })
            }
            None => Ok(pid),
        }
    }
}

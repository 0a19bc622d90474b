//! Starts a job's command.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::environment::{DEFAULT_PATH, Environment, fresh_account};
use crate::model::{Command, Job, Marker};
use crate::shell::plain::plain_words;
use crate::sys::spawn::{ProcessGroup, Spawn, SpawnError, Step};
use crate::sys::user::{self, Account};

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

/// Fails if the job's folder is missing, or if its variables cannot be read.
pub fn check_startable(job: &Job, account: Option<&Account>) -> Result<()> {
    if let Some(directory) = &job.process.directory {
        ensure!(directory.is_dir(), "{} is not a folder", directory.display());
    }
    Environment::default().add_job(job, account)
}

/// Why a command did not start, with the status that a shell would give.
pub struct LaunchError {
    pub code: i32,
    pub message: String,
}

impl From<anyhow::Error> for LaunchError {
    fn from(error: anyhow::Error) -> Self {
        Self { code: 126, message: format!("{error:#}") }
    }
}

pub struct Launch<'a> {
    pub job: &'a Job,
    pub account: Option<&'a Account>,
    /// For `solocron lock`: these words replace the job's command, and run in the caller's process group and on its
    /// terminal. They need not be UTF-8.
    pub foreground: Option<&'a [OsString]>,
    pub stdio: [Option<BorrowedFd<'a>>; 3],
    /// The lock's descriptor, for the command to inherit.
    pub lock: Option<BorrowedFd<'a>>,
}

impl Launch<'_> {
    /// The folder and `PATH` can be a user's choice, so they are looked at with that user's rights.
    fn as_user<T>(&self, look: impl FnOnce() -> T) -> io::Result<T> {
        user::with_rights(self.account, || Ok(look()))
    }

    /// Returns the command's PID.
    pub fn start(&self, mut environment: Environment) -> Result<i32, LaunchError> {
        let job = self.job;
        // An account whose home does not exist starts in `/`, as it does at login.
        let home = fresh_account(job, self.account)
            .map(|account| if account.home.is_dir() { account.home.as_path() } else { Path::new("/") });
        let directory = job.process.directory.as_deref().or(home);
        let path_variable = environment.get("PATH").map(OsStr::to_owned);
        if self.foreground.is_none() {
            self.as_user(|| set_pwd(&mut environment, directory)).context("cannot start the command")?;
        }
        let base = Spawn {
            env: &environment.entries(),
            stdio: self.stdio,
            pass: self.lock,
            pid_in: Some(Marker::VARIABLE),
            account: self.account.filter(|account| account.is_other() || user::uid() == 0 && job.process.fresh_env),
            directory,
            nice: job.process.nice,
            umask: job.process.umask,
            process_group: if self.foreground.is_some() { ProcessGroup::Inherit } else { ProcessGroup::New },
            ..Spawn::default()
        };
        // An error comes with the file that was tried, if one was found.
        let start = |argv: &[OsString]| {
            let missing = SpawnError { step: Step::Exec, cause: io::Error::from_raw_os_error(libc::ENOENT) };
            let program = if argv[0].as_encoded_bytes().contains(&b'/') {
                Some(PathBuf::from(&argv[0]))
            } else {
                let folders = path_variable.as_deref().unwrap_or(DEFAULT_PATH.as_ref());
                let found = self.as_user(|| find_in_path(&argv[0], folders, directory));
                found.map_err(|cause| (SpawnError { step: Step::Prepare, cause }, None))?
            };
            let program = program.ok_or((missing, None))?;
            start_with_retries(&Spawn { argv, ..base }, &program).map_err(|error| (error, Some(program)))
        };
        // A command of plain words is started without the shell, which saves an exec.
        if let (Command::Shell(text), Some(_)) = (&job.command, &path_variable)
            && let Some(words) = plain_words(&job.process.shell, text)
            && let Ok(pid) = start(&words.into_iter().map(OsString::from).collect::<Vec<_>>())
        {
            return Ok(pid);
        }
        // A command that could not be started directly goes to the shell after all, to fail or run as it would there.
        let argv = self.foreground.map_or_else(|| job.argv().into_iter().map(OsString::from).collect(), <[_]>::to_vec);
        let started = match start(&argv) {
            // Like execvp(3), this takes a file with no `#!` line for a shell script.
            Err((error, Some(script))) if error.cause.raw_os_error() == Some(libc::ENOEXEC) => {
                start(&[&["/bin/sh".into(), script.into()], &argv[1..]].concat())
            }
            started => started,
        };
        started.map_err(|(error, program)| {
            let not_found = error.step == Step::Exec && error.cause.kind() == io::ErrorKind::NotFound;
            let detail = match (error.step, directory) {
                (Step::Directory, Some(directory)) => format!(" ({})", directory.display()),
                _ if not_found
                    && program.is_some_and(|program| matches!(self.as_user(|| program.exists()), Ok(true))) =>
                {
                    " (its #! line names no interpreter, or ends in CRLF)".into()
                }
                _ => String::new(),
            };
            LaunchError {
                code: if not_found { 127 } else { 126 },
                message: format!("cannot start {}: {error}{detail}", argv[0].display()),
            }
        })
    }
}

/// Tries again for a few seconds at a limit on processes, as a shell does. In a burst, other runs are about to end.
fn start_with_retries(spawn: &Spawn, program: &Path) -> Result<i32, SpawnError> {
    for delay in (0..12).map(|tries| Duration::from_millis(1 << tries)) {
        match spawn.start(program) {
            Err(SpawnError { step: Step::Fork, .. }) => std::thread::sleep(delay),
            started => return started,
        }
    }
    spawn.start(program)
}

/// Sets `PWD` as a shell does: kept if it names the folder, else the folder's real path.
fn set_pwd(environment: &mut Environment, directory: Option<&Path>) {
    let directory = directory.unwrap_or(Path::new("."));
    let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let given = environment.get("PWD").map(Path::new).filter(|given| given.has_root());
    if given.is_none_or(|given| inode(given) != inode(directory))
        && let Ok(real) = directory.canonicalize()
    {
        environment.set("PWD", real);
    }
}

/// Looks for a program as a shell does, from the folder that it will start in.
fn find_in_path(program: &OsStr, path_variable: &OsStr, directory: Option<&Path>) -> Option<PathBuf> {
    let mode = |path: &Path| {
        directory
            .unwrap_or(Path::new(""))
            .join(path)
            .metadata()
            .ok()
            .filter(|found| found.is_file())
            .map(|found| found.mode())
    };
    let candidates = || {
        std::env::split_paths(path_variable)
            .map(|folder| if folder.has_root() { folder } else { Path::new(".").join(folder) }.join(program))
    };
    candidates()
        .find(|path| mode(path).is_some_and(|mode| mode & 0o111 != 0))
        .or_else(|| candidates().find(|path| mode(path).is_some()))
}

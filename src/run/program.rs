//! The last steps of the command's process, once it is the job's user: enter its folder, find its program, and become it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::environment::{DEFAULT_PATH, Environment};
use crate::model::{Command, Job};
use crate::shell::plain::plain_words;
use crate::sys::{file, fork};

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

/// Enters the job's folder, and sets `PWD` as a shell does: kept if it names the folder, else the folder's real path.
/// `home` is set for a job that starts in its user's home.
pub fn enter_directory(job: &Job, home: Option<&Path>, environment: &mut Environment) -> Result<()> {
    // An account whose home does not exist starts in `/`, as it does at login.
    let home = || home.map(|home| if home.is_dir() { home } else { Path::new("/") });
    if let Some(directory) = job.process.directory.as_deref().or_else(home) {
        std::env::set_current_dir(directory)
            .with_context(|| format!("cannot enter its directory {}", directory.display()))?;
    }
    let given = environment.get("PWD").map(Path::new).filter(|given| given.has_root());
    if !given.is_some_and(|given| file::is_same(given.metadata(), Path::new(".").metadata()))
        && let Ok(real) = std::env::current_dir()
    {
        environment.set("PWD", real);
    }
    Ok(())
}

/// Becomes the command `argv`, and returns only if it cannot. `before_exec` is called ahead of each try.
pub fn exec(job: &Job, argv: &[OsString], environment: Environment, before_exec: impl Fn()) -> LaunchError {
    let path_variable = environment.get("PATH");
    let env = match environment.entries() {
        Ok(env) => env,
        Err(_) => return anyhow!("cannot start {}: one of its variables has a NUL byte", argv[0].display()).into(),
    };
    // The error comes with the file that was tried, if one was found.
    let exec = |argv: &[OsString]| match find(&argv[0], path_variable.unwrap_or(DEFAULT_PATH.as_ref())) {
        Some(program) => {
            before_exec();
            (fork::exec(&program, argv, &env), Some(program))
        }
        None => (io::Error::from_raw_os_error(libc::ENOENT), None),
    };
    // A command of plain words is started without the shell, which saves an exec.
    if let (Command::Shell(text), Some(_)) = (&job.command, &path_variable)
        && let Some(words) = plain_words(&job.process.shell, text)
    {
        exec(&words.into_iter().map(OsString::from).collect::<Vec<_>>());
    }
    // A command that could not be started directly goes to the shell after all, to fail or run as it would there.
    let (error, program) = match exec(argv) {
        // Like execvp(3), this takes a file with no `#!` line for a shell script.
        (error, Some(script)) if error.raw_os_error() == Some(libc::ENOEXEC) => {
            exec(&[&["/bin/sh".into(), script.into()], &argv[1..]].concat())
        }
        failed => failed,
    };
    let not_found = error.kind() == io::ErrorKind::NotFound;
    let has_bad_interpreter = not_found && program.is_some_and(|program| program.exists());
    let detail = if has_bad_interpreter { " (its #! line names no interpreter, or ends in CRLF)" } else { "" };
    LaunchError {
        code: if not_found { 127 } else { 126 },
        message: format!("cannot start {}: {error}{detail}", argv[0].display()),
    }
}

/// Looks for a program as a shell does.
fn find(program: &OsStr, path_variable: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let mode = |path: &Path| path.metadata().ok().filter(|found| found.is_file()).map(|found| found.mode());
    let candidates = || {
        std::env::split_paths(path_variable)
            .map(|folder| if folder.has_root() { folder } else { Path::new(".").join(folder) }.join(program))
    };
    candidates()
        .find(|path| mode(path).is_some_and(|mode| mode & 0o111 != 0))
        .or_else(|| candidates().find(|path| mode(path).is_some()))
}

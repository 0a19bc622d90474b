//! The command lines of Debian's cron, cronie and busybox crond. Each runs `daemon --system`.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::cli::context::{TableArgs, path_from_env};
use crate::cli::print;
use crate::control::{self, Client, Request};
use crate::daemon::{self, Options};
use crate::model::{Dialect, Sources};
use crate::state::StateDir;
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::with_original_umask;

/// Run the host's crontabs, as Debian's cron does
#[derive(Parser)]
#[command(name = "cron", display_name = "solocron", version, args_override_self = true)]
struct Cron {
    /// Stay in the foreground
    #[arg(short)]
    foreground: bool,
    /// Accepted, as are -l, -n and -P; every event is logged anyway
    #[arg(short = 'L', value_name = "LEVEL")]
    _level: Option<u32>,
    #[arg(short = 'l', short_aliases = ['n', 'P'], hide = true)]
    _others: bool,
}

/// Run the host's crontabs, as cronie or busybox crond does
#[derive(Parser)]
#[command(name = "crond", display_name = "solocron", version, args_override_self = true)]
struct Crond {
    /// Stay in the foreground; -n does the same
    #[arg(short, short_alias = 'n')]
    foreground: bool,
    /// Go to the background, which is the default
    #[arg(short)]
    background: bool,
    /// Accepted, as are -d, -S, -s, -p, -P, -i and -x; every event is logged anyway
    #[arg(short, short_alias = 'd', value_name = "LEVEL")]
    level: Option<u32>,
    /// In the background, append the log and jobs' output to this file
    #[arg(short = 'L', value_name = "FILE")]
    log: Option<PathBuf>,
    /// The folder of users' crontabs
    #[arg(short = 'c', value_name = "DIR")]
    spool: Option<PathBuf>,
    #[arg(short = 'm', hide = true)]
    mailer: Option<OsString>,
    #[arg(short = 'S', hide = true)]
    syslog: bool,
    #[arg(short = 's', short_aliases = ['p', 'P', 'i'], hide = true)]
    _others: bool,
    #[arg(short = 'x', hide = true)]
    _debug: Option<OsString>,
}

pub fn cron(state: StateDir, arguments: &[OsString]) -> Result<ExitCode> {
    if Cron::parse_from(arguments).foreground { serve(state, None, None) } else { detach(&state, arguments, None) }
}

pub fn crond(state: StateDir, arguments: &[OsString]) -> Result<ExitCode> {
    let Crond { foreground, background, level, log, spool, mailer, syslog, .. } = Crond::parse_from(arguments);
    if !foreground {
        return detach(&state, arguments, log.as_deref());
    }
    if mailer.is_some() {
        print::to_stderr(
            "-m is not used: output is mailed only where there is a sendmail, and MAILTO=\"\" turns that off",
        );
    }
    let is_busybox = background || syslog || level.is_some() || log.is_some() || spool.is_some();
    serve(state, is_busybox.then_some(Dialect::Busybox), spool.map(absolute).transpose()?)
}

fn serve(state: StateDir, dialect: Option<Dialect>, spool: Option<PathBuf>) -> Result<ExitCode> {
    let config = path_from_env("SOLOCRON_CONFIG");
    let sources = Sources { spool, ..TableArgs { config, crontab: Vec::new(), dialect, system: true }.sources()? };
    daemon::run(state, Options { sources, ..Options::default() })?;
    Ok(ExitCode::SUCCESS)
}

/// Runs the same command line with `-f` in a session of its own, and returns once that daemon answers.
fn detach(state: &StateDir, arguments: &[OsString], log: Option<&Path>) -> Result<ExitCode> {
    let daemon = || Client::connect(&control::socket_path(state));
    ensure!(daemon()?.is_none(), "a daemon already uses {}", state.root().display());
    let null = File::open("/dev/null")?;
    let log = log.unwrap_or(Path::new("/dev/null"));
    let output = with_original_umask(|| File::options().append(true).create(true).open(log));
    let output = output.with_context(|| format!("cannot open {}", log.display()))?;
    let mut command = spawn::own_program();
    command.arg0(&arguments[0]).args(&arguments[1..]).arg("-f").stdin(null).stdout(output.try_clone()?).stderr(output);
    let pid = Pid::from_raw(spawn::start(&mut command, ProcessGroup::NewSession).context("cannot start the daemon")?);
    while daemon()?.is_none_or(|daemon| daemon.ask(&Request::Health, drop).is_err()) {
        let alive = waitpid(pid, Some(WaitPidFlag::WNOHANG))? == WaitStatus::StillAlive;
        ensure!(alive, "the daemon did not start; add -f to see why");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(ExitCode::SUCCESS)
}

//! `solocron lock`

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{BUSY, print};
use crate::daemon::upkeep;
use crate::lock::LocalLock;
use crate::model::units::parse_duration;
use crate::model::{Background, Command, Job, LockFile, Name, Origin, RunId, RunSpec, Settings, StateDir, Trigger};
use crate::runner::{Caller, Prepared, Signals};
use crate::sys::clock::uptime;
use crate::{sys, table};

#[derive(clap::Args)]
pub struct Args {
    /// A lock's name, or with a `/` in it a lock file, as flock(1) takes
    #[arg(value_name = "NAME", value_parser = target)]
    target: Target,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "held", value_name = "CMD")]
    command: Vec<OsString>,
    /// Wait this long for the lock; a bare number is seconds
    #[arg(short, long, value_name = "DURATION", value_parser = seconds_or_duration)]
    wait: Option<Duration>,
    /// Do not wait, which is the default
    #[arg(short, long, overrides_with = "wait")]
    nonblock: bool,
    /// The exit status when the lock is busy
    #[arg(short = 'E', long, value_name = "CODE", default_value_t = BUSY)]
    conflict_exit_code: u8,
    /// End the command, and all that it started, after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// What becomes of processes that the command leaves
    #[arg(long, value_name = "POLICY", default_value = "wait", ignore_case = true)]
    background: Background,
    /// Run nothing, and exit 0 only inside a run that holds this lock
    #[arg(long, conflicts_with = "command")]
    held: bool,
}

#[derive(Clone)]
enum Target {
    Name(Name),
    File(PathBuf),
}

fn target(text: &str) -> Result<Target, String> {
    if text.contains('/') {
        absolute(text).map(Target::File).map_err(|error| error.to_string())
    } else {
        text.parse().map(Target::Name)
    }
}

fn seconds_or_duration(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) => parse_duration(&format!("{seconds:.6}s")),
        Err(_) => parse_duration(text),
    }
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let job = job_for(&args);
    let held = std::env::var_os(crate::model::Marker::VARIABLE).is_some()
        && LocalLock::of(&state, &job, None).is_held_by_caller();
    if args.held {
        return Ok(if held { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    if held {
        let error =
            sys::with_callers_umask(|| std::process::Command::new(&args.command[0]).args(&args.command[1..]).exec());
        print::complain(format_args!("cannot start {}: {error}", args.command[0].display()));
        return Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }));
    }
    Ok(ExitCode::from(guard(state, job, &args).unwrap_or_else(|error| {
        print::complain(format_args!("{error:#}"));
        125
    })))
}

fn guard(state: StateDir, job: Job, args: &Args) -> Result<u8> {
    ensure!(
        job.lock_store.is_none() || job.fleet.is_some(),
        "SOLOCRON_LOCK_STORE is set and SOLOCRON_FLEET is not; set it to the same name on every host"
    );
    let spec =
        RunSpec::on_request(RunId::draw(&mut RunId::generator()), job.name.clone(), Trigger::Lock, uptime(), args.wait);
    let runner = Prepared::new(state.clone(), Arc::new(job), Signals::listen(true)?)?;
    let last = runner.run(spec, Caller::Terminal(&args.command, &|report| print::report(&report)))?;
    upkeep::after_run(&state);
    Ok(last.map_or(125, |what| what.exit_status(args.conflict_exit_code)))
}

fn job_for(args: &Args) -> Job {
    let (name, lock_file) = match &args.target {
        Target::Name(name) => (name.clone(), LockFile::InState),
        Target::File(path) => {
            let file = path.file_name().unwrap_or_default().to_string_lossy();
            (Name::from_lossy(file.strip_suffix(".lock").unwrap_or(&file)), LockFile::At(path.clone()))
        }
    };
    // As with timeout(1), zero means no limit.
    let timeout = args.timeout.filter(|timeout| !timeout.is_zero());
    let settings = Settings { lock_file, timeout, background: args.background, ..table::base_settings() };
    let command = Command::Argv(args.command.iter().map(|word| word.to_string_lossy().into_owned()).collect());
    Job::new(name, command, Origin { file: Path::new("").into(), line: 0, crontab: false }, Arc::new(settings))
}

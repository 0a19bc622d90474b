//! `solocron lock`

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::exit_status::BUSY;
use super::print;
use crate::history::retention;
use crate::model::{Background, Command, Job, LockFile, Name, Origin, RunId, RunSpec, Table, Trigger};
use crate::run::{Caller, Runner, Signals, is_held_by_caller};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::{self, random_generator};
use crate::table;
use crate::units::parse_duration;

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
    /// What to do with processes that outlive the command
    #[arg(long, value_name = "POLICY", default_value = "wait", ignore_case = true)]
    background: Background,
    /// With SOLOCRON_LOCK_STORE, how long the lock outlasts a host that dies [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = lease)]
    lease: Option<Duration>,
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

fn lease(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|lease| lease.as_secs() >= 1).ok_or_else(|| "a lease must be at least 1s".into())
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let job = job_for(&args);
    let held = is_held_by_caller(&state, &job);
    if args.held {
        return Ok(if held { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    if held {
        let error =
            sys::with_original_umask(|| std::process::Command::new(&args.command[0]).args(&args.command[1..]).exec());
        print::to_stderr(format_args!("cannot start {}: {error}", args.command[0].display()));
        return Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }));
    }
    Ok(ExitCode::from(run_locked(state, job, &args).unwrap_or_else(|error| {
        print::to_stderr(format_args!("{error:#}"));
        125
    })))
}

fn run_locked(state: StateDir, job: Job, args: &Args) -> Result<u8> {
    ensure!(
        job.store.lock_store.is_none() || job.store.fleet.is_some(),
        "SOLOCRON_LOCK_STORE is set and SOLOCRON_FLEET is not; set it to the same name on every host"
    );
    if let Some(error) = table::missing_store(&Table { defaults: job.settings.clone(), ..Table::default() }) {
        bail!(error);
    }
    let spec = RunSpec::on_request(
        RunId::random(&mut random_generator()),
        job.name.clone(),
        Trigger::Lock,
        uptime(),
        args.wait,
    );
    let runner = Runner::in_this_process(state.clone(), Arc::new(job), Signals::listen(true)?)?;
    let last = runner.run(spec, Caller::Terminal(&args.command, print::report))?;
    retention::tidy_if_due(&state);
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
    let mut settings = table::base_settings();
    settings.locking.lock_file = lock_file;
    // As with timeout(1), zero means no limit.
    settings.supervision.timeout = args.timeout.filter(|timeout| !timeout.is_zero());
    settings.supervision.background = args.background;
    settings.store.lease = args.lease.unwrap_or(settings.store.lease);
    let command = Command::Argv(args.command.iter().map(|word| word.to_string_lossy().into_owned()).collect());
    let mut job =
        Job::new(name, command, Origin { file: Path::new("").into(), line: 0, crontab: false }, Arc::new(settings));
    if let Target::File(path) = &args.target {
        // A store tells `/a/x.lock` from `/b/x.lock` by this. Links stay unresolved, as they may differ between hosts.
        let path = sys::stable_hash([path.components().collect::<PathBuf>().as_os_str().as_encoded_bytes()]);
        job.lock = Name::from_lossy(&format!("{path:016x}-{}", job.name));
    }
    job
}

//! `solocron takeover`
//!
//! Cron starts a minute's jobs in its first seconds, and a job new to solocron's table owes no earlier slots. So a
//! switch in the middle of a minute neither loses nor repeats one. The daemon is started first, while it still leaves
//! the crontabs to cron, which also keeps `@reboot` from running again.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::context::TableArgs;
use super::exit_status::INVALID_TABLE;
use super::{check, print};
use crate::control::{self, Client, Request};
use crate::crontab::host::{CrontabFile, cron, is_leftover, systemctl};
use crate::model::text::printable;
use crate::model::{Problem, Sources};
use crate::run::account_for;
use crate::state::{LastTable, StateDir};
use crate::sys::{self, user};
use crate::table::Loaded;
use crate::units::count;
use crate::{crontab, loader};

const SERVICE: &str = "solocron.service";
/// Comes before cron's own on the usual `PATH`, and stays when cron's package goes.
const LINK: &str = "/usr/local/bin/crontab";
const RECORD: &str = "takeover.json";
const VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Hand the crontabs back to cron
    #[arg(long)]
    undo: bool,
}

/// What `--undo` has to take back. A unit that somebody else masked is not in it.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    masked: Vec<String>,
}

enum Step {
    Systemctl(&'static [&'static str], String),
    /// Stops cron's unit and leaves its jobs running.
    StopCron(String),
    AwaitMidMinute,
    MarkBooted,
    /// Has the daemon look again, once cron is seen to be there or gone.
    Reload {
        cron_runs: bool,
    },
    VerifyDaemon,
    Link,
    Unlink,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    ensure!(user::uid() == 0, "only root can read and hand over the host's crontabs");
    let record: Option<Record> = state.load(RECORD)?;
    ensure!(record.as_ref().is_none_or(|record| record.version == VERSION), "{RECORD} is from a newer solocron");
    match record {
        None if args.undo => say("No takeover is in effect, so there is nothing to undo."),
        Some(record) if args.undo => undo(&state, &record.masked, args.dry_run)?,
        record => return take_over(&state, record.map(|record| record.masked).unwrap_or_default(), args.dry_run),
    }
    Ok(ExitCode::SUCCESS)
}

/// A closed pipe must not end a takeover half-way.
fn say(text: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{text}");
}

fn daemon(state: &StateDir) -> Result<Option<Client>> {
    Client::connect(&control::socket_path(state))
}

fn take_over(state: &StateDir, mut masked: Vec<String>, dry_run: bool) -> Result<ExitCode> {
    let is_up = daemon(state)?.is_some();
    let sources = match LastTable::load(state).filter(|_| is_up) {
        Some(last) => last.sources,
        None => TableArgs { system: true, ..TableArgs::default() }.sources()?,
    };
    ensure!(sources.system, "the running daemon was started without --system; add that, and restart it");
    let (root, other_crons) = (Path::new("/"), cron::other_crons());
    let mut loaded = preview(&sources);
    let _ = check::show(&mut loaded, false);
    let left_out = match compare_with_cron(&sources, &loaded, !other_crons.is_empty()) {
        Ok(left_out) => left_out,
        Err(reason) => {
            print::to_stderr(printable(&format!("nothing is changed, since {reason}")));
            return Ok(ExitCode::from(INVALID_TABLE));
        }
    };
    let units: Vec<&str> =
        cron::units(root).filter(|unit| !other_crons.is_empty() && !cron::is_masked(root, unit)).collect();
    if let Some(other_cron) = other_crons.first().filter(|_| !cron::has_systemd() || units.is_empty()) {
        if let Some(unit) = cron::units(root).find(|unit| cron::has_systemd() && cron::is_masked(root, unit)) {
            bail!(
                "{other_cron} although {unit} is masked, and stopping a masked unit kills its jobs; run `systemctl unmask {unit}`, and then takeover again"
            );
        }
        bail!(
            "{other_cron}, but not under systemd; stop and disable it in the middle of a minute, and `solocron daemon --system` takes the crontabs by itself"
        );
    }
    ensure!(
        is_up || cron::has_systemd(),
        "no daemon is running, and there is no systemd to start one; run `solocron daemon --system`"
    );
    let mut steps = Vec::new();
    if cron::has_systemd() {
        steps.push(Step::Systemctl(if is_up { &["enable"] } else { &["enable", "--now"] }, SERVICE.into()));
    }
    let prepared = steps.len();
    steps.extend((!units.is_empty()).then_some(Step::AwaitMidMinute));
    for unit in &units {
        steps.extend([Step::StopCron(unit.to_string()), Step::Systemctl(&["mask"], unit.to_string())]);
    }
    steps.push(Step::Reload { cron_runs: false });
    steps.push(Step::VerifyDaemon);
    steps.extend(Path::new(LINK).symlink_metadata().is_err().then_some(Step::Link));
    if dry_run {
        list(&steps);
        return Ok(ExitCode::SUCCESS);
    }
    perform(state, &steps[..prepared])?;
    let runs_crontabs = daemon(state)?.is_some() && LastTable::load(state).is_some_and(|last| last.sources.system);
    ensure!(
        runs_crontabs,
        "{SERVICE} does not run `daemon --system` on {}, so cron is left as it is",
        state.root().display()
    );
    masked.extend(units.iter().map(|unit| unit.to_string()));
    masked.sort();
    masked.dedup();
    state.save(RECORD, &Record { version: VERSION, masked: masked.clone() })?;
    if let Err(error) = perform(state, &steps[prepared..]) {
        print::to_stderr(format_args!("{error:#}"));
        undo(state, &masked, false)?;
        bail!("the takeover failed, and has been undone");
    }
    say("solocron runs the host's crontabs. `solocron takeover --undo` goes back.");
    if left_out > 0 {
        say(format_args!("It leaves out {}, as cron did; `solocron check` says why.", count(left_out as u64, "file")));
    }
    Ok(ExitCode::SUCCESS)
}

/// The table as it will be once cron is gone.
fn preview(sources: &Sources) -> Loaded {
    let mut loaded = loader::load(&Sources { preview: true, ..sources.clone() });
    loaded.problems.retain(|problem| !crontab::is_left_to_cron(problem));
    loaded
}

/// Returns how many crontabs with errors neither cron nor solocron runs. Fails if solocron might run less than cron.
fn compare_with_cron(sources: &Sources, preview: &Loaded, has_cron: bool) -> Result<usize> {
    let host = Sources { crontabs: Vec::new(), ..sources.clone() };
    let ignored_by_cron = crontab::read(&host, &mut Loaded::default()).ignored_by_cron;
    let layout = crontab::layout(&host);
    let places: Vec<_> = layout.places().collect();
    let is_hosts = |file: &Path| places.iter().any(|place| file.starts_with(place));

    let loses_jobs = |problem: &Problem| is_hosts(&problem.file) && !ignored_by_cron.contains(&problem.file);
    ensure!(
        !preview.rejected && !preview.errors().any(loses_jobs),
        "jobs that cron runs would stop; fix the errors above first"
    );
    for job in preview.table.jobs.iter().filter(|job| job.timing.enabled && is_hosts(&job.origin.file)) {
        // Cron does not run the jobs of an account that is missing or has expired either.
        if let Ok(account) = account_for(job)
            && let Err(error) = check::could_start(job, account.as_ref())
        {
            bail!("cron runs the job at {}, which solocron could not start: {error:#}; fix that first", job.origin);
        }
    }
    if has_cron && let Some(reason) = cron::unknown_rules(layout.flavour) {
        let (files, _) = layout.files();
        let is_left_out = |file: &&CrontabFile| file.ignored.is_some() || ignored_by_cron.contains(&*file.path);
        let left_out = files.iter().filter(is_left_out).filter(|file| !is_leftover(&file.path));
        let paths: Vec<String> = left_out.map(|file| file.path.display().to_string()).collect();
        ensure!(
            paths.is_empty(),
            "cron may run files that solocron leaves out ({reason}); fix them as shown above, or remove them: {}",
            paths.join(", ")
        );
    }
    Ok(ignored_by_cron.len())
}

/// The daemon may read the crontabs differently from this command, as when an upgrade has left an older one running.
fn verify_daemon(state: &StateDir) -> Result<()> {
    let (_, in_force) = check::jobs_in_force(&daemon(state)?.context("the daemon has stopped")?)?;
    let sources = LastTable::load(state).context("the daemon has not recorded which table it runs")?.sources;
    let expected = preview(&sources).table.jobs;
    if let Some(job) = expected.iter().find(|job| job.origin.crontab && !in_force.contains(&job.name)) {
        bail!(
            "the daemon has not loaded the job at {}; see `solocron status`, and restart the daemon if solocron has been upgraded",
            job.origin
        );
    }
    Ok(())
}

fn undo(state: &StateDir, masked: &[String], dry_run: bool) -> Result<()> {
    let root = Path::new("/");
    let installed: Vec<&str> = cron::units(root).filter(|unit| masked.iter().any(|masked| masked == unit)).collect();
    let mut steps = Vec::new();
    let starts = cron::has_systemd() && !installed.is_empty();
    if starts {
        steps.extend([Step::AwaitMidMinute, Step::MarkBooted]);
    }
    steps.extend(masked.iter().map(|unit| Step::Systemctl(&["unmask"], unit.clone())));
    if starts {
        steps.extend(installed.iter().map(|unit| Step::Systemctl(&["start"], unit.to_string())));
        steps.push(Step::Reload { cron_runs: true });
    }
    let program = std::env::current_exe()?;
    steps.extend(
        fs::read_link(LINK)
            .is_ok_and(|target| target == program || target.ends_with("solocron"))
            .then_some(Step::Unlink),
    );
    if dry_run {
        list(&steps);
        return Ok(());
    }
    perform(state, &steps)?;
    fs::remove_file(state.join(RECORD))?;
    say(match starts {
        true => {
            "Cron runs the host's crontabs. It does not know of runs that solocron still has going: see `solocron status`."
        }
        false => "There is no cron to start, so the host's crontabs run only while solocron does.",
    });
    Ok(())
}

fn list(steps: &[Step]) {
    say("These steps would be taken:");
    steps.iter().for_each(|step| say(format_args!("  {step}")));
}

impl std::fmt::Display for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Systemctl(verb, unit) => write!(f, "systemctl {} {unit}", verb.join(" ")),
            Self::StopCron(unit) => write!(f, "systemctl stop {unit}, leaving its jobs running"),
            Self::AwaitMidMinute => write!(f, "wait for the middle of a minute, when no crontab job is due"),
            Self::MarkBooted => write!(f, "mark @reboot as done for cron"),
            Self::Reload { .. } => write!(f, "solocron reload"),
            Self::VerifyDaemon => write!(f, "check that the daemon has every crontab job"),
            Self::Link => write!(f, "link {LINK} to solocron"),
            Self::Unlink => write!(f, "remove {LINK}"),
        }
    }
}

fn perform(state: &StateDir, steps: &[Step]) -> Result<()> {
    let clock = || Timestamp::now().as_second();
    let mut began = None;
    for step in steps {
        say(format_args!("  {step}"));
        match step {
            Step::Systemctl(verb, unit) => systemctl::run(&[verb, &[unit.as_str()][..]].concat())?,
            Step::StopCron(unit) => systemctl::stop_main_process(unit)?,
            Step::AwaitMidMinute => {
                while !(5..45).contains(&(clock() % 60)) {
                    std::thread::sleep(Duration::from_millis(200));
                }
                began = Some(clock() / 60);
            }
            Step::MarkBooted => {
                cron::REBOOT_MARKS.iter().try_for_each(|mark| fs::write(mark, "")).context("cannot write in /run")?
            }
            Step::Reload { cron_runs } => {
                reload(state, *cron_runs)?;
                if began.is_some_and(|began| began != clock() / 60) {
                    print::to_stderr(
                        "the switch lasted into the next minute, whose jobs may have run twice or not at all",
                    );
                }
            }
            Step::VerifyDaemon => verify_daemon(state)?,
            Step::Link => {
                let folder = Path::new(LINK).parent().unwrap_or(Path::new("/"));
                let link = || {
                    fs::create_dir_all(folder).and_then(|()| std::os::unix::fs::symlink(std::env::current_exe()?, LINK))
                };
                // The crontabs run without it.
                if let Err(error) = sys::with_original_umask(link) {
                    print::to_stderr(format_args!("cannot make {LINK}: {error}; use `solocron crontab`"));
                }
            }
            Step::Unlink => fs::remove_file(LINK).with_context(|| format!("cannot remove {LINK}"))?,
        }
    }
    Ok(())
}

fn reload(state: &StateDir, cron_runs: bool) -> Result<()> {
    // systemctl can return a moment before a process has come or gone.
    for attempt in 1.. {
        match cron::other_crons().first() {
            other_cron if other_cron.is_some() == cron_runs => break,
            _ if attempt < 50 => std::thread::sleep(Duration::from_millis(100)),
            Some(other_cron) => bail!("{other_cron} all the same"),
            None => bail!("cron has not started"),
        }
    }
    let Some(daemon) = daemon(state)? else {
        ensure!(cron_runs, "the daemon has stopped");
        return Ok(());
    };
    daemon.ask(&Request::Reload, drop).map(drop)
}

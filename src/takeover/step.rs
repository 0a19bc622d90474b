//! The steps of a takeover or of its undoing, and how each is performed.

use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::checks::verify_daemon;
use super::context::{Progress, Takeover};
use crate::control::Request;
use crate::crontab::host::{cron, systemctl};
use crate::sys;

/// The link that makes solocron crontab(1). It comes before cron's on the usual `PATH`, and outlives cron's package.
pub const LINK: &str = "/usr/local/bin/crontab";

pub enum Step {
    Systemctl(&'static [&'static str], String),
    /// Stops cron's unit and leaves its jobs running.
    StopCron(String),
    AwaitMidMinute,
    /// Keeps the cron that is about to start from running `@reboot` again.
    MarkBooted,
    /// Waits until cron has started or stopped, and then has the daemon reload.
    Reload {
        cron_runs: bool,
    },
    VerifyDaemon,
    Link,
    Unlink,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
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

/// Performs steps in order, up to the first that fails.
pub fn perform(takeover: &Takeover, steps: &[Step]) -> Result<()> {
    let mut switch_minute = None;
    for step in steps {
        (takeover.report)(Progress::Step(step.to_string()));
        match step {
            Step::Systemctl(verb, unit) => systemctl::run(&[verb, &[unit.as_str()][..]].concat())?,
            Step::StopCron(unit) => systemctl::stop_main_process(unit)?,
            Step::AwaitMidMinute => {
                while !(5..45).contains(&(Timestamp::now().as_second() % 60)) {
                    thread::sleep(Duration::from_millis(200));
                }
                switch_minute = Some(current_minute());
            }
            Step::MarkBooted => {
                for marker in cron::REBOOT_MARKERS {
                    fs::write(marker, "").context("cannot write in /run")?;
                }
            }
            Step::Reload { cron_runs } => {
                await_cron(*cron_runs)?;
                reload_daemon(takeover, *cron_runs)?;
                if switch_minute.is_some_and(|minute| minute != current_minute()) {
                    takeover
                        .warn("the switch lasted into the next minute, whose jobs may have run twice or not at all");
                }
            }
            Step::VerifyDaemon => verify_daemon(takeover)?,
            Step::Link => {
                // This is no reason to undo the takeover, since the crontabs run without the link.
                if let Err(error) = sys::with_original_umask(create_link) {
                    takeover.warn(format!("cannot make {LINK}: {error}; use `solocron crontab`"));
                }
            }
            Step::Unlink => fs::remove_file(LINK).with_context(|| format!("cannot remove {LINK}"))?,
        }
    }
    Ok(())
}

fn current_minute() -> i64 {
    Timestamp::now().as_second() / 60
}

fn create_link() -> std::io::Result<()> {
    fs::create_dir_all(Path::new(LINK).parent().unwrap_or(Path::new("/")))?;
    std::os::unix::fs::symlink(std::env::current_exe()?, LINK)
}

/// Waits about five seconds at most, since systemctl can return a moment before a process has started or exited.
fn await_cron(should_run: bool) -> Result<()> {
    let mut attempts = 1;
    loop {
        let other_cron = cron::other_crons().into_iter().next();
        if other_cron.is_some() == should_run {
            return Ok(());
        }
        if attempts == 50 {
            match other_cron {
                Some(other_cron) => bail!("{other_cron}, although systemd was told to stop it"),
                None => bail!("cron has not started"),
            }
        }
        attempts += 1;
        thread::sleep(Duration::from_millis(100));
    }
}

fn reload_daemon(takeover: &Takeover, cron_runs: bool) -> Result<()> {
    match takeover.daemon()? {
        Some(daemon) => {
            daemon.ask(&Request::Reload, drop)?;
        }
        None => ensure!(cron_runs, "the daemon has stopped"),
    }
    Ok(())
}

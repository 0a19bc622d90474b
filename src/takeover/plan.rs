//! Works out the steps of a takeover or of its undoing from the state of the host, and changes nothing.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::step::{LINK, Step};
use crate::crontab::host::cron::{self, OtherCron};

pub const SERVICE: &str = "solocron.service";

pub struct TakeoverPlan {
    /// Starts solocron and leaves cron alone, so nothing needs undoing if it fails.
    pub preparation: Vec<Step>,
    pub switch: Vec<Step>,
    /// The units of cron that `switch` masks.
    pub units: Vec<String>,
}

pub struct UndoPlan {
    pub steps: Vec<Step>,
    /// False if there is no systemd, or if cron has been removed since the takeover.
    pub starts_cron: bool,
}

pub fn takeover(other_crons: &[OtherCron], daemon_is_running: bool) -> Result<TakeoverPlan> {
    let units = match other_crons.first() {
        Some(other_cron) => units_to_stop(other_cron)?,
        None => Vec::new(),
    };
    ensure!(
        daemon_is_running || cron::has_systemd(),
        "no daemon is running, and there is no systemd to start one; run `solocron daemon --system`"
    );
    let mut preparation = Vec::new();
    if cron::has_systemd() {
        preparation
            .push(Step::Systemctl(if daemon_is_running { &["enable"] } else { &["enable", "--now"] }, SERVICE.into()));
    }
    let mut switch = Vec::new();
    if !units.is_empty() {
        switch.push(Step::AwaitMidMinute);
    }
    for unit in &units {
        switch.extend([Step::StopCron(unit.clone()), Step::Systemctl(&["mask"], unit.clone())]);
    }
    switch.extend([Step::Reload { cron_runs: false }, Step::VerifyDaemon]);
    if Path::new(LINK).symlink_metadata().is_err() {
        switch.push(Step::Link);
    }
    Ok(TakeoverPlan { preparation, switch, units })
}

/// Fails if systemd cannot stop this cron and leave its jobs running.
fn units_to_stop(other_cron: &OtherCron) -> Result<Vec<String>> {
    if cron::has_systemd() {
        let root = Path::new("/");
        let (masked, unmasked): (Vec<&str>, Vec<&str>) =
            cron::units(root).partition(|unit| cron::is_masked(root, unit));
        if !unmasked.is_empty() {
            return Ok(unmasked.into_iter().map(str::to_owned).collect());
        }
        if let Some(unit) = masked.first() {
            bail!(
                "{other_cron} although {unit} is masked, and stopping a masked unit kills its jobs; run `systemctl unmask {unit}`, and then takeover again"
            );
        }
    }
    bail!(
        "{other_cron}, but not under systemd; stop and disable it in the middle of a minute, and `solocron daemon --system` takes the crontabs by itself"
    )
}

/// `masked` are the units that the takeover masked.
pub fn undo(masked: &[String]) -> Result<UndoPlan> {
    let installed: Vec<&str> =
        cron::units(Path::new("/")).filter(|unit| masked.iter().any(|masked| masked == unit)).collect();
    let starts_cron = cron::has_systemd() && !installed.is_empty();
    let mut steps = Vec::new();
    if starts_cron {
        steps.extend([Step::AwaitMidMinute, Step::MarkBooted]);
    }
    steps.extend(masked.iter().map(|unit| Step::Systemctl(&["unmask"], unit.clone())));
    if starts_cron {
        steps.extend(installed.iter().map(|unit| Step::Systemctl(&["start"], unit.to_string())));
        steps.push(Step::Reload { cron_runs: true });
    }
    let program = std::env::current_exe()?;
    if fs::read_link(LINK).is_ok_and(|target| target == program || target.ends_with("solocron")) {
        steps.push(Step::Unlink);
    }
    Ok(UndoPlan { steps, starts_cron })
}

//! Runs systemctl(1).

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::sys;

/// Drop-ins apply in the order of their names, so this one overrides the administrator's.
const DROP_IN: &str = "zz-solocron-takeover.conf";

pub fn run(arguments: &[&str]) -> Result<()> {
    output_of(arguments).map(drop)
}

/// Stops a unit's main process, and leaves the processes that it has started running.
///
/// The unit must not be masked yet: systemd forgets a masked unit's `KillMode`, and then kills its whole cgroup.
pub fn stop_main_process(unit: &str) -> Result<()> {
    // A target has no processes and no `KillMode`.
    if !unit.ends_with(".service") {
        return run(&["stop", unit]);
    }
    let folder = Path::new("/run/systemd/system").join(format!("{unit}.d"));
    let drop_in = folder.join(DROP_IN);
    let write = || fs::create_dir_all(&folder).and_then(|()| fs::write(&drop_in, "[Service]\nKillMode=process\n"));
    sys::with_original_umask(write).with_context(|| format!("cannot write {}", drop_in.display()))?;
    let stopped = reload_and_stop(unit);
    let removed = fs::remove_file(&drop_in).with_context(|| format!("cannot remove {}", drop_in.display()));
    // This fails, as it should, if the folder has other drop-ins.
    let _ = fs::remove_dir(&folder);
    stopped.and(removed)
}

fn reload_and_stop(unit: &str) -> Result<()> {
    run(&["daemon-reload"])?;
    let mode = output_of(&["show", "--value", "--property=KillMode", unit])?;
    ensure!(
        mode == "process",
        "stopping {unit} would kill its jobs, since a drop-in sets KillMode={mode}; find it with `systemctl cat {unit}`, and remove that line"
    );
    run(&["stop", unit])
}

fn output_of(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("systemctl");
    let output = sys::with_original_umask(|| command.args(arguments).stdin(Stdio::null()).output());
    let output = output.context("cannot run systemctl")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", arguments.join(" "), stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

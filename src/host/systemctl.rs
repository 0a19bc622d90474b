//! Gives orders to systemd.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::sys;

pub fn run(arguments: &[&str]) -> Result<()> {
    let mut command = Command::new("systemctl");
    let output = sys::with_callers_umask(|| command.args(arguments).stdin(Stdio::null()).output());
    let output = output.context("cannot run systemctl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", arguments.join(" "), said.trim());
    Ok(())
}

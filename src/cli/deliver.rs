//! `solocron deliver`

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::model::StateDir;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_state: StateDir, _args: Args) -> Result<ExitCode> {
    bail!("this build has no `deliver` command")
}

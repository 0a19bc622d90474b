//! `solocron deliver`: sends one notification for the daemon, which thus runs no HTTP client and waits for nobody.
//!
//! The request comes on standard input, and the result goes to standard output, both as JSON.

use std::io;
use std::process::ExitCode;

use anyhow::Result;

use super::print;
use crate::notify::{self, DeliveryRequest};
use crate::state::StateDir;
use crate::sys::signal;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_state: StateDir, _args: Args) -> Result<ExitCode> {
    signal::unblock_all();
    let request: DeliveryRequest = serde_json::from_reader(io::stdin().lock())?;
    print::json(&mut io::stdout(), &notify::deliver(&request))?;
    Ok(ExitCode::SUCCESS)
}

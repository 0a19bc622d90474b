//! Finds out whether restarting the daemon would lose jobs, for `solocron check --restart`.
//!
//! A running daemon keeps the last good jobs of a broken file, which a new daemon would not have. The files are read by
//! this program and not by the daemon, which during an upgrade is an older release.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;

use crate::control::{Client, Request};
use crate::model::{Name, Problem, Sources};
use crate::sys::proc;
use crate::sys::spawn::SELF;
use crate::table::STORE_VARIABLES;
use crate::{loader, status};

pub enum Restart {
    Safe,
    /// A new daemon would not start.
    Rejected(Vec<Problem>),
    LosesJobs {
        jobs: Vec<Name>,
        problems: Vec<Problem>,
    },
}

/// This may replace the process with the same command. See [`reexec_with_store_variables`].
pub fn check(daemon: Option<Client>, sources: &Sources) -> Result<Restart> {
    let mut daemons_jobs = BTreeSet::new();
    if let Some(daemon) = daemon {
        let status = status::from_daemon(&daemon, &Request::Status { job: None })?;
        if let Some(pid) = status.daemon.pid {
            reexec_with_store_variables(pid as i32)?;
        }
        daemons_jobs.extend(status.jobs.into_iter().filter(|status| !status.removed).map(|status| status.job));
    }
    let mut loaded = loader::load(sources);
    loaded.require_store();
    if loaded.rejected {
        return Ok(Restart::Rejected(loaded.problems));
    }
    let lost: Vec<Name> = daemons_jobs.into_iter().filter(|name| loaded.table.job(name).is_none()).collect();
    // If every file is good, a missing job has been removed on purpose, and the daemon has yet to reload.
    let is_all_good = loaded.failed.is_empty() && loaded.errors().next().is_none();
    if lost.is_empty() || is_all_good {
        return Ok(Restart::Safe);
    }
    Ok(Restart::LosesJobs { jobs: lost, problems: loaded.problems })
}

/// If the daemon has store variables that this process lacks, runs this command again with them and does not return.
/// Some tables are valid only with them, and they are usually set in the daemon's unit alone.
fn reexec_with_store_variables(daemon: i32) -> Result<()> {
    let variables = STORE_VARIABLES.map(|name| (name, proc::variable(daemon, name)));
    let missing = variables.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    let missing: Vec<(&str, String)> = missing.filter_map(|(name, value)| Some((name, value?))).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let error = Command::new(SELF).arg0("solocron").args(std::env::args_os().skip(1)).envs(missing).exec();
    Err(anyhow::Error::new(error).context("cannot run the check with the daemon's variables"))
}

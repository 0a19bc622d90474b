//! What a takeover is given by its caller, and what it reports back while it works.

use anyhow::Result;

use crate::control::{self, Client};
use crate::model::{Job, Sources};
use crate::state::StateDir;
use crate::sys::user::Account;
use crate::table::Loaded;

/// The first two functions are passed in because the modules that define them import `crontab`.
pub struct Takeover<'a> {
    pub state: &'a StateDir,
    pub dry_run: bool,
    pub load_table: fn(&Sources) -> Loaded,
    /// Fails if the job could not start now as this account.
    pub check_startable: fn(&Job, Option<&Account>) -> Result<()>,
    pub report: fn(Progress),
}

pub enum Progress<'a> {
    /// The table as it will be after the takeover.
    Preview(&'a mut Loaded),
    /// A step is about to be performed.
    Step(String),
    Warning(String),
}

impl Takeover<'_> {
    pub(super) fn daemon(&self) -> Result<Option<Client>> {
        Client::connect(&control::socket_path(self.state))
    }

    /// The table as it will be once cron is gone.
    pub(super) fn preview(&self, sources: &Sources) -> Loaded {
        let mut loaded = (self.load_table)(&Sources { preview: true, ..sources.clone() });
        if let Some(warning) = loaded.left_to_cron.take() {
            loaded.problems.retain(|problem| *problem != warning);
        }
        loaded
    }

    pub(super) fn warn(&self, text: impl Into<String>) {
        (self.report)(Progress::Warning(text.into()));
    }
}

//! What a takeover is given by its caller, and what it reports back while it works.

use anyhow::Result;

use crate::control::{self, Client};
use crate::state::StateDir;
use crate::table::Loaded;

pub struct Takeover<'a> {
    pub state: &'a StateDir,
    pub dry_run: bool,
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

    pub(super) fn warn(&self, text: impl Into<String>) {
        (self.report)(Progress::Warning(text.into()));
    }
}

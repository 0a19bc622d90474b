//! Carries out a takeover from start to end, and undoes one.

use anyhow::{Result, ensure};

use super::checks::{self, compare_with_cron};
use super::context::{Progress, Takeover};
use super::plan::{self, SERVICE, TakeoverPlan, UndoPlan};
use super::record;
use super::step::{Step, perform};
use crate::crontab::host::cron;
use crate::model::Sources;
use crate::state::LastTable;
use crate::sys::user;

pub enum Outcome {
    /// Nothing has changed, because a job might have been lost for this reason.
    Refused(anyhow::Error),
    DryRun(Vec<Step>),
    /// `ignored_files` crontabs have errors, and were not run by cron either.
    Done {
        ignored_files: usize,
    },
    /// A step failed. Its error has been reported, and the takeover has been undone.
    RolledBack(UndoOutcome),
}

pub enum UndoOutcome {
    NothingToUndo,
    DryRun(Vec<Step>),
    CronStarted,
    NoCronToStart,
}

impl Takeover<'_> {
    /// `default_sources` gives the sources that the daemon will have, if none is running yet.
    pub fn run(&self, default_sources: impl FnOnce() -> Result<Sources>) -> Result<Outcome> {
        let masked = self.masked_units()?.unwrap_or_default();
        let daemon_is_running = self.daemon()?.is_some();
        let sources = match LastTable::load(self.state) {
            Some(last) if daemon_is_running => last.sources,
            _ => default_sources()?,
        };
        ensure!(sources.system, "the running daemon was started without --system; add that, and restart it");
        let other_crons = cron::other_crons();
        let mut preview = checks::preview(&sources);
        (self.report)(Progress::Preview(&mut preview));
        let ignored_files = match compare_with_cron(&sources, &preview, !other_crons.is_empty()) {
            Ok(count) => count,
            Err(reason) => return Ok(Outcome::Refused(reason)),
        };
        let TakeoverPlan { preparation, switch, units } = plan::takeover(&other_crons, daemon_is_running)?;
        if self.dry_run {
            return Ok(Outcome::DryRun(preparation.into_iter().chain(switch).collect()));
        }

        perform(self, &preparation)?;
        ensure!(
            self.daemon()?.is_some() && LastTable::load(self.state).is_some_and(|last| last.sources.system),
            "{SERVICE} does not run `daemon --system` on {}, so cron is left as it is",
            self.state.root().display()
        );
        // The record is saved before cron is touched, so that a takeover that is interrupted can be undone.
        let mut masked = [masked, units].concat();
        masked.sort();
        masked.dedup();
        record::save(self.state, &masked)?;
        if let Err(error) = perform(self, &switch) {
            self.warn(format!("{error:#}"));
            return Ok(Outcome::RolledBack(self.restore_cron(&masked)?));
        }
        Ok(Outcome::Done { ignored_files })
    }

    pub fn undo(&self) -> Result<UndoOutcome> {
        match self.masked_units()? {
            Some(masked) => self.restore_cron(&masked),
            None => Ok(UndoOutcome::NothingToUndo),
        }
    }

    fn masked_units(&self) -> Result<Option<Vec<String>>> {
        ensure!(user::uid() == 0, "only root can read and hand over the host's crontabs");
        record::load(self.state)
    }

    fn restore_cron(&self, masked: &[String]) -> Result<UndoOutcome> {
        let UndoPlan { steps, starts_cron } = plan::undo(masked)?;
        if self.dry_run {
            return Ok(UndoOutcome::DryRun(steps));
        }
        perform(self, &steps)?;
        record::remove(self.state)?;
        Ok(if starts_cron { UndoOutcome::CronStarted } else { UndoOutcome::NoCronToStart })
    }
}

//! The output of another host's run, which is in the store once the run has ended, if the job has `store_output`.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;

use super::fleet::{FleetHistory, JobStores, StoredJob, Wanted};
use super::run_output::OutputSink;
use crate::model::text::printable;
use crate::model::{Event, EventKind, Name, RunId};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

pub struct ForeignOutput<'a> {
    pub job: &'a Name,
    pub run: RunId,
    pub host: &'a str,
    /// Has the job's store alone.
    pub stores: JobStores,
}

impl ForeignOutput<'_> {
    /// Copies what the store has kept, with `follow` once the run has ended. `on_wait` is called before a wait for that.
    /// Returns false if the run has printed nothing.
    pub fn copy_to(self, sink: &mut impl OutputSink, follow: bool, on_wait: impl FnOnce()) -> Result<bool> {
        let (Self { job, run, stores, .. }, host) = (&self, printable(self.host));
        let (mut on_wait, wanted) = (Some(on_wait), Wanted { run: Some(*run), ..Wanted::ALL });
        // While it waits, it reads no more than the first batch of settled runs, and that only once.
        let mut fleet = FleetHistory::default();
        loop {
            fleet = fleet.read_again(stores, Wanted { since: Timestamp::MAX, ..Wanted::ALL });
            let records = &self.stored(&fleet)?.records;
            // A lease that has lapsed may still be renewed.
            if records.runs.held_by(*run).is_none() && records.leased_runs(job).iter().all(|it| it.run != *run) {
                break;
            }
            if !follow {
                bail!(
                    "run {run} has not ended, and its output so far is on {host}; with `store_output`, `-f` prints it at the run's end"
                );
            }
            if let Some(on_wait) = on_wait.take() {
                on_wait();
            }
            std::thread::sleep(FOLLOW_INTERVAL);
        }
        let fleet = fleet.read_again(stores, wanted);
        let stored = self.stored(&fleet)?;
        if let Some(pieces) = stored.output(job, *run)? {
            pieces.into_iter().try_for_each(|piece| sink.write(piece))?;
            return Ok(true);
        }
        let is_silent = |event: &Event| {
            !event.kind.is_lost() && matches!(&event.kind, EventKind::Exit(exit) if exit.output_bytes == 0)
        };
        let mut exits = stored.events().filter(|it| it.run == *run && matches!(it.kind, EventKind::Exit(_))).peekable();
        if exits.peek().is_some() && exits.all(is_silent) {
            return Ok(false);
        }
        if stored.events().any(|event| event.run == *run && event.kind.is_lost()) {
            bail!("run {run} was lost with {host}, so any output is only there; the store gets it when a run ends");
        }
        bail!(
            "the output of run {run} is on {host}, and not in the store; `store_output = \"64KiB\"` keeps that much there of a run that ends with no retry owed"
        )
    }

    fn stored<'a>(&self, fleet: &'a FleetHistory) -> Result<&'a StoredJob> {
        let cause = || fleet.error_of(self.job).unwrap_or("the job has no store");
        fleet.job(self.job).ok_or_else(|| anyhow!("run {} is on {}: {}", self.run, printable(self.host), cause()))
    }
}

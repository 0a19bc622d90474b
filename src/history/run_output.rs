//! Finds a run, and reads or follows its output.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::database::History;
use super::fleet::FleetHistory;
use super::query::Selection;
use super::row::Class;
use crate::model::{Event, EventKind, Name, Outcome, RunId, Trigger};
use crate::schedule::Zone;
use crate::state::output::{Piece, Reader};
use crate::state::{Follower, StateDir};
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
/// How long a daemon gets to log the exit of a killed runner, which says whether another attempt follows.
const LOST_EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How many of a job's latest starts and failures are searched for its latest run.
const MAX_EVENTS_SEARCHED: u32 = 200;

/// Where a run's output is copied to.
pub trait OutputSink {
    fn write(&mut self, piece: Piece) -> io::Result<()>;
    /// Called before each wait for more output.
    fn flush(&mut self) -> io::Result<()>;
}

/// The output of a run that has started.
pub struct RunOutput<'a> {
    pub job: Name,
    pub run: RunId,
    state: &'a StateDir,
    log: Follower,
    /// The runner of the attempt that is running. None while the next is owed, which may have another.
    runner: Option<ProcessId>,
    /// The uptime at which that runner was found dead.
    runner_gone_at: Option<Duration>,
    has_ended: bool,
    /// Whether an `exit` event says that it printed something.
    has_printed: bool,
}

pub enum FoundRun<'a> {
    Here(Box<RunOutput<'a>>),
    /// Only the job's store has it.
    Elsewhere {
        job: Name,
        run: RunId,
        host: String,
    },
}

impl<'a> RunOutput<'a> {
    /// Finds `run`, or else the latest run of `job`. None if history has no such run. `zone` is for times in errors.
    pub fn find(
        state: &'a StateDir,
        fleet: &FleetHistory,
        job: Option<&Name>,
        run: Option<RunId>,
        zone: &Zone,
    ) -> Result<Option<FoundRun<'a>>> {
        // Opened before history is queried, so that the run's end is seen in one or the other.
        let log = Follower::from_now(state)?;
        let (events, is_foreign, unlisted) = fleet.query(state, |history| {
            let events = match run {
                Some(run) => history.run(run)?,
                None => latest_run(history, job)?,
            };
            let is_foreign = events.last().is_some_and(|last| history.is_foreign(last.run));
            Ok((events, is_foreign, unlisted_run(history, fleet, job, run)?))
        })?;
        if unlisted.is_some() {
            return Ok(unlisted);
        }
        let Some(last) = events.last() else { return Ok(None) };
        let run = last.run;
        ensure!(job.is_none_or(|job| *job == last.job), "run {run} is a run of {}", last.job);
        ensure!(
            last.trigger != Trigger::Lock,
            "run {run} was made by `solocron lock`, whose output goes to its caller and is not kept"
        );
        ensure!(
            events.iter().any(|event| event.runner().is_some() || is_foreign && is_end_of_attempt(event)),
            "run {run} has not started: {}",
            last.detail(zone)
        );
        if is_foreign {
            let attempt = events.iter().rfind(|event| event.runner().is_some()).unwrap_or(last);
            return Ok(Some(FoundRun::Elsewhere { job: last.job.clone(), run, host: attempt.host.clone() }));
        }
        let runner = last.runner();
        let has_printed =
            events.iter().any(|event| matches!(&event.kind, EventKind::Exit(exit) if exit.output_bytes > 0));
        Ok(Some(FoundRun::Here(Box::new(Self {
            job: last.job.clone(),
            run,
            state,
            log,
            runner,
            runner_gone_at: None,
            has_ended: last.kind.is_final(),
            has_printed,
        }))))
    }

    /// Copies the output so far, or with `follow` until the run has ended. Returns false if the run has printed
    /// nothing. Output that it did print and that is no longer kept is an error.
    pub fn copy_to(mut self, sink: &mut impl OutputSink, follow: bool) -> Result<bool> {
        let mut reader = None;
        loop {
            // Checked before reading, so that nothing written before the end is left unread.
            self.check_for_end()?;
            if reader.is_none() {
                reader = self.open()?;
            }
            if let Some(reader) = &mut reader {
                while let Some(piece) = reader.read()? {
                    sink.write(piece)?;
                }
            }
            if self.has_ended || !follow {
                break;
            }
            sink.flush()?;
            std::thread::sleep(FOLLOW_INTERVAL);
        }
        ensure!(
            reader.is_some() || !self.has_printed,
            "the output of run {} is not kept; see `keep_output`, `keep_history` and `max_state_size`",
            self.run
        );
        Ok(reader.is_some())
    }

    fn check_for_end(&mut self) -> io::Result<()> {
        self.log.read(|event| {
            if event.run == self.run {
                self.has_ended |= event.kind.is_final();
                self.runner = event.runner();
            }
        })?;
        if self.runner.is_none_or(ProcessId::is_alive) {
            self.runner_gone_at = None;
        } else if uptime() >= *self.runner_gone_at.get_or_insert_with(uptime) + LOST_EXIT_TIMEOUT {
            self.has_ended = true;
        }
        Ok(())
    }

    /// None if the run has no output file, as it has none until it prints.
    fn open(&self) -> Result<Option<Reader>> {
        match Reader::open(self.state, self.run) {
            Ok(reader) => Ok(Some(reader)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).context("cannot read the output"),
        }
    }
}

fn is_end_of_attempt(event: &Event) -> bool {
    matches!(&event.kind, EventKind::Exit(exit) if exit.outcome != Outcome::SpawnFailed)
}

/// A run that has a lease and no start in the store: it has only just begun, or its host runs 0.1.0.
fn unlisted_run(
    history: &History,
    fleet: &FleetHistory,
    job: Option<&Name>,
    run: Option<RunId>,
) -> Result<Option<FoundRun<'static>>> {
    let Some((job, stored)) = job.and_then(|job| Some((job, fleet.job(job)?))) else { return Ok(None) };
    for leased in stored.records.leased_runs(job).into_iter().filter(|it| run.is_none_or(|run| run == it.run)) {
        let has_start = stored.events().any(|event| event.run == leased.run && event.runner().is_some());
        if !has_start && (history.is_foreign(leased.run) || history.run(leased.run)?.is_empty()) {
            let host = leased.holder.host.unwrap_or_default();
            return Ok(Some(FoundRun::Elsewhere { job: job.clone(), run: leased.run, host }));
        }
    }
    Ok(None)
}

/// The events of a job's latest run. A run of `solocron lock` under its name is chosen only if there is no other.
fn latest_run(history: &History, job: Option<&Name>) -> Result<Vec<Event>> {
    let mut starts = history.latest(Selection::of(job, &[Class::Start, Class::Failed]), MAX_EVENTS_SEARCHED)?;
    // A command that could not be started has only an exit, which stands in for its start.
    starts.retain(|event| !matches!(&event.kind, EventKind::Exit(exit) if exit.outcome != Outcome::SpawnFailed));
    // So does the exit of another host's run, if the store has no more of it.
    if let Some(exit) = history.last(Selection::of(job, Class::EXITS))?.filter(|exit| history.is_foreign(exit.run))
        && starts.last().is_none_or(|start| start.time < exit.time)
        && history.run(exit.run)?.len() == 1
    {
        return Ok(vec![exit]);
    }
    match starts.iter().rfind(|event| event.trigger != Trigger::Lock).or(starts.last()) {
        Some(start) => history.run(start.run),
        None => Ok(Vec::new()),
    }
}

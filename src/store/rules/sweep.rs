//! What any host does for runs that are not its own: it settles those that are overdue, and asks others to stop.

use std::time::Duration;

use jiff::Timestamp;

use crate::model::{Event, EventKind, Exit, Job, Name, Outcome, Reason, RunId, Skip};
use crate::store::records::{Gap, RecentEnd, Records, RunState, RunningState, UnsettledRun};
use crate::sys::random_generator;

/// MySQL joins at most 61 rows in one statement.
const MAX_SETTLED_AT_ONCE: usize = 20;
/// After an outage, other hosts get this long to report what they have done in it, unless the lease is short.
const REPORT_DELAY: Duration = Duration::from_secs(10);
/// How long a gap waits for a host that has its schedule.
const GAP_TIMEOUT: Duration = Duration::from_secs(600);

/// A host's look at one job's runs.
pub struct Sweep<'a> {
    pub name: &'a Name,
    /// None if this host's table does not have it.
    pub job: Option<&'a Job>,
    pub host: &'a str,
    /// For how long the store has answered this host without a break.
    pub up_for: Duration,
}

impl Sweep<'_> {
    fn is_overdue(&self, entry: &UnsettledRun, now: Timestamp) -> bool {
        match &entry.state {
            // Its host may be about to report a success.
            RunState::Running(RunningState { expires, lease, .. }) => {
                now >= *expires + *lease / 3 && self.up_for >= *lease / 3
            }
            RunState::Owed { settle_at, .. } | RunState::Skipped { settle_at } => {
                now >= *settle_at && self.has_waited()
            }
        }
    }

    /// Only a host with the same schedule can count a gap's slots. If there is none for long, the gap is dropped.
    fn is_gap_overdue(&self, gap: &Gap, now: Timestamp) -> bool {
        let delay = if self.job_of(gap).is_some() { Duration::ZERO } else { GAP_TIMEOUT };
        now >= gap.settle_at + delay && self.has_waited()
    }

    fn job_of(&self, gap: &Gap) -> Option<&Job> {
        self.job.filter(|job| job.schedule_hash() == gap.schedule)
    }

    /// Whether the other hosts have had time to report what they did during an outage.
    pub fn has_waited(&self) -> bool {
        self.up_for >= self.job.map_or(REPORT_DELAY, |job| REPORT_DELAY.min(job.store.lease / 3))
    }
}

impl Records {
    pub fn needs_sweep(&self, sweep: &Sweep) -> bool {
        self.runs.unsettled.iter().any(|entry| sweep.is_overdue(entry, self.now))
            || self.runs.gaps.iter().any(|gap| sweep.is_gap_overdue(gap, self.now))
    }

    /// Settles what is overdue, and returns the events that no host has logged: lost runs, timeouts and missed slots.
    pub fn sweep(&mut self, sweep: &Sweep) -> Vec<Event> {
        let (mut events, now) = (Vec::new(), self.now);
        while self.settled.len() < MAX_SETTLED_AT_ONCE {
            if let Some(position) = self.runs.unsettled.iter().position(|entry| sweep.is_overdue(entry, now)) {
                events.extend(match self.runs.unsettled[position].running().cloned() {
                    Some(running) => self.settle_lost(position, running, sweep),
                    None => self.settle_unstarted(position, sweep),
                });
            } else if let Some(position) = self.runs.gaps.iter().position(|gap| sweep.is_gap_overdue(gap, now)) {
                match sweep.job_of(&self.runs.gaps[position]) {
                    Some(job) => events.extend(self.settle_gap(
                        position,
                        job,
                        sweep.host,
                        RunId::random(&mut random_generator()),
                    )),
                    None => drop(self.runs.gaps.remove(position)),
                }
            } else {
                break;
            }
        }
        events
    }

    fn settle_lost(&mut self, position: usize, running: RunningState, sweep: &Sweep) -> Option<Event> {
        let RunningState { lease, retry, must_stop, .. } = running;
        let entry = &self.runs.unsettled[position];
        let (run, attempt, retry) = (entry.run, entry.attempt, retry.filter(|_| !must_stop));
        let has_failed =
            |event: &Event| matches!(&event.kind, EventKind::Exit(exit) if event.run == run && exit.attempt == attempt);
        // Its host was waiting to retry it.
        let failed = entry.last_exit().filter(|event| has_failed(event) && retry.is_some()).cloned();
        let lost = self.lost_exit(entry, &running, sweep.name);
        let is_news = failed.is_none();
        let last = failed.unwrap_or(lost);
        self.note_end(RecentEnd { run, attempt, is_lost: true });
        self.runs.unsettled[position].add_event(&last);
        if let EventKind::Exit(exit) = &last.kind {
            // The time that it is owed for counts from now, however long ago it failed.
            let timeout = retry.map_or(Duration::ZERO, |(_, timeout)| timeout);
            self.conclude(position, &last, exit, if is_news { timeout } else { timeout + lease * 2 });
        }
        is_news.then_some(last)
    }

    /// The exit of an attempt whose lease has run out. It has no duration, since nobody knows when or how it ended.
    pub(in crate::store) fn lost_exit(&self, entry: &UnsettledRun, running: &RunningState, job: &Name) -> Event {
        let host = running.holder.host.as_deref().unwrap_or_default();
        let lost = Exit {
            outcome: Outcome::Lost,
            attempt: entry.attempt,
            retry_in_ms: running.retry.filter(|_| !running.must_stop).map(|(delay, _)| delay.as_millis() as u64),
            error: Some(format!("{host} stopped renewing its lease; the host has gone, or cannot reach the store")),
            ..Exit::default()
        };
        self.event_of(entry, job, host, EventKind::Exit(lost))
    }

    fn settle_unstarted(&mut self, position: usize, sweep: &Sweep) -> Option<Event> {
        let entry = &self.runs.unsettled[position];
        if entry.attempt == 1 && entry.slot.is_some_and(|slot| self.is_claimed(slot)) {
            // A host of 0.1.0 has run it, or a person, or a host with another name for the job.
            self.drop_overtaken(position);
            return None;
        }
        let error = Some("no host started it in time".to_owned());
        let timeout = EventKind::Skip(Skip { error, ..Skip::because(Reason::QueueTimeout) });
        let timeout = entry.skip.is_none().then(|| self.event_of(entry, sweep.name, sweep.host, timeout));
        if let Some(timeout) = &timeout {
            self.runs.unsettled[position].skip = Some(Box::new(timeout.clone()));
        }
        self.settle(position);
        timeout
    }

    /// Calls off a job's owed slots, and asks its runs to stop. Returns all of those.
    pub fn stop(&mut self, job: &Name, host: &str) -> Vec<UnsettledRun> {
        let mut stopped = Vec::new();
        for position in (0..self.runs.unsettled.len()).rev() {
            let entry = &mut self.runs.unsettled[position];
            match &mut entry.state {
                RunState::Running(running) => {
                    running.must_stop = true;
                    stopped.push(entry.clone());
                }
                RunState::Owed { .. } if self.settled.len() < MAX_SETTLED_AT_ONCE => {
                    stopped.push(entry.clone());
                    self.settle_stopped(position, job, host);
                }
                RunState::Owed { .. } | RunState::Skipped { .. } => {}
            }
        }
        stopped
    }

    pub(super) fn settle_stopped(&mut self, position: usize, job: &Name, host: &str) {
        let skip = self.event_of(&self.runs.unsettled[position], job, host, EventKind::stopped());
        self.runs.unsettled[position].skip = Some(Box::new(skip));
        self.settle(position);
    }

    pub(super) fn event_of(&self, entry: &UnsettledRun, job: &Name, host: &str, kind: EventKind) -> Event {
        let UnsettledRun { run, trigger, slot, .. } = *entry;
        Event { time: self.to_local_time(self.now), kind, job: job.clone(), host: host.to_owned(), run, trigger, slot }
    }
}

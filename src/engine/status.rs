//! Each job's present state, from the registry and the ledger. With the daemon down, the registry is empty.

use std::collections::HashMap;

use jiff::Timestamp;

use super::Engine;
use super::lines::Phase;
use crate::model::{Holder, Job, JobState, JobStatus, Name, Running, Trigger};
use crate::schedule::Searches;
use crate::sys::proc::ProcessId;

impl Engine {
    /// The status of the jobs that are `wanted`. `is_alive` vouches for runners that the registry does not know.
    pub fn status(
        &self,
        now: Timestamp,
        wanted: impl Fn(&Job) -> bool,
        is_alive: impl Fn(ProcessId) -> bool,
    ) -> Vec<JobStatus> {
        let mut running: HashMap<&Name, Vec<Running>> = HashMap::new();
        let mut queued: HashMap<&Name, u32> = HashMap::new();
        for live in self.runs.values() {
            match &live.phase {
                Phase::Running(Holder { pid, since, .. }) => {
                    let run = Running {
                        run: live.spec.run,
                        pid: pid.unwrap_or(0),
                        since: since.unwrap_or(now),
                        trigger: live.spec.trigger,
                        host: None,
                    };
                    running.entry(&live.spec.job).or_default().push(run);
                }
                Phase::Waiting(_) => *queued.entry(&live.spec.job).or_default() += 1,
                Phase::Launched(_) => {}
            }
        }
        for (spec, _) in self.lines.values().flat_map(|line| &line.queue) {
            *queued.entry(&spec.job).or_default() += 1;
        }
        for (run, open) in self.ledger.open_runs() {
            if !self.is_running(*run) && open.start.trigger != Trigger::Lock && is_alive(open.runner) {
                running.entry(&open.start.job).or_default().push(Running {
                    run: *run,
                    pid: open.pid,
                    since: open.start.time,
                    trigger: open.start.trigger,
                    host: None,
                });
            }
        }
        let mut searches = Searches::default();
        let mut statuses = Vec::new();
        for job in self.table.jobs.iter().filter(|job| wanted(job)) {
            let (mut running, queued) =
                (running.remove(&job.name).unwrap_or_default(), queued.remove(&job.name).unwrap_or(0));
            running.sort_by_key(|run| run.since);
            let pause = self.pauses.get(&job.name).copied().filter(|pause| pause.holds_at(now));
            let account = self.ledger.accounts.get(&job.name);
            let delay = job.delay_on(&self.host);
            statuses.push(JobStatus {
                job: job.name.clone(),
                state: match () {
                    () if !running.is_empty() => JobState::Running,
                    () if queued > 0 => JobState::Queued,
                    () if !job.enabled => JobState::Disabled,
                    () if pause.is_some() => JobState::Paused,
                    () => JobState::Idle,
                },
                schedule: job.schedules.iter().map(ToString::to_string).collect(),
                timezone: job.timezone.name().to_owned(),
                description: job.description.as_deref().map(str::to_owned),
                running,
                queued,
                pause,
                last_exit: account.and_then(|account| account.last_exit.as_deref().cloned()),
                blocked: account
                    .and_then(|account| account.blocked.as_deref())
                    .filter(|blocked| blocked.is_alarming())
                    .cloned(),
                next: searches.next(job.timetable(), now - delay).and_then(|slot| slot.checked_add(delay).ok()),
            });
        }
        statuses
    }
}

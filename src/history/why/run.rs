//! Explains a run from its events.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use nix::sys::signal::Signal;

use super::answer::{Answer, Cause};
use super::explainer::Explainer;
use super::job_info::JobInfo;
use crate::history::database::History;
use crate::model::{Event, EventKind, Exit, Holder, Outcome, Reason, RunId, Skip, Trigger};
use crate::units::{format_age, format_duration, format_kibibytes};

/// Explains one run.
pub fn explain_run(history: &History, info: &JobInfo, run: RunId) -> Result<Answer> {
    let mut explainer = Explainer { history, info, answer: Answer::default() };
    explainer.explain_run(run, None)?;
    Ok(explainer.answer)
}

fn format_millis(millis: u64) -> String {
    format_duration(Duration::from_millis(millis))
}

impl Explainer<'_> {
    /// Explains a run. `slot` is the one that was asked about, in case the run stands for several missed slots.
    pub(super) fn explain_run(&mut self, run: RunId, slot: Option<Timestamp>) -> Result<()> {
        let events = self.history.run(run)?;
        let (Some(first), Some(last)) = (events.first(), events.last()) else { return Ok(()) };
        let mut text = self.describe_origin(first);
        if let EventKind::Queue { holder, .. } = &first.kind {
            text += &format!(" It had to wait for its lock, held by {}.", self.describe_holder(holder, first));
        }
        if let Some(start) = events.iter().find(|event| matches!(event.kind, EventKind::Start { .. })) {
            text += &match start.time.duration_since(first.slot.unwrap_or(first.time)).as_secs() {
                ..2 => format!(" It started as run {run}."),
                _ => format!(" It started at {}, as run {run}.", self.format_time(start.time)),
            };
        }
        let ending = match &last.kind {
            EventKind::Missed { count, first, uncertain: true, .. } => {
                self.explain_uncertain(slot.unwrap_or(*first), *count);
                None
            }
            EventKind::Missed { count, first, .. } => {
                self.explain_missed(slot.unwrap_or(*first), *count, last.time)?;
                None
            }
            EventKind::Skip(skip) => Some(self.describe_skip(skip, last)?),
            EventKind::Exit(exit) => Some(self.describe_exit(exit, last)),
            EventKind::Start { runner, pid, .. } if runner.is_alive() => {
                if last.trigger != Trigger::Lock {
                    self.advise(format!(
                        "`solocron logs {0} -f` follows its output, and `solocron stop {0}` ends it.",
                        last.job
                    ));
                }
                Some((
                    Cause::Running,
                    format!("It is still running, as pid {pid}, after {}.", format_age(last.time, self.info.now)),
                ))
            }
            EventKind::Start { .. } => Some((
                Cause::Lost,
                "How it ended is not known: its runner was killed, or the machine went down.".into(),
            )),
            EventKind::Queue { .. } if self.is_waiting(last) => Some((Cause::Queued, "It is still waiting.".into())),
            EventKind::Queue { .. } => Some((Cause::DaemonDown, "It was still waiting when the daemon ended.".into())),
        };
        if let Some((cause, ending)) = ending {
            self.add_cause(cause, format!("{text} {ending}"));
        }
        self.answer.events.extend(events);
        Ok(())
    }

    /// Whether a run whose last event is `queue` can still start. A scheduled one waits in the daemon that queued it.
    fn is_waiting(&self, queued: &Event) -> bool {
        queued.slot.is_none() || self.info.daemon.since.is_some_and(|since| since <= queued.time)
    }

    /// The sentence that says what triggered a run.
    fn describe_origin(&self, event: &Event) -> String {
        let name = &event.job;
        let at = self.format_time(event.slot.unwrap_or(event.time));
        match event.trigger {
            Trigger::Schedule => format!("{name} was due at {at}."),
            Trigger::CatchUp => format!("{name} was due at {at}, and `catch_up` made up for that slot later."),
            Trigger::Boot => format!("{name} was due at {at}, when the daemon first started after a boot."),
            Trigger::After => format!("{name} was due for the slot {at}, by its `after`."),
            Trigger::Always => format!("{name} is a worker, and was started at {at}."),
            Trigger::Manual => format!("Someone asked for a run of {name} at {at}."),
            Trigger::Lock => format!("Someone called `solocron lock` for {name} at {at}."),
        }
    }

    fn describe_holder(&self, holder: &Holder, event: &Event) -> String {
        let who = match (&holder.job, holder.run) {
            (Some(job), Some(run)) if *job == event.job => format!("its own run {run}"),
            (Some(job), Some(run)) => format!("run {run} of {job}"),
            _ if *holder == Holder::default() => return holder.describe(&event.job, event.time),
            _ => "a process that solocron did not start".into(),
        };
        let details = [
            holder.program.clone(),
            holder.pid.map(|pid| format!("pid {pid}")),
            holder.host.as_ref().map(|host| format!("on {host}")),
            holder.since.map(|since| format!("{} old by then", format_age(since, event.time))),
        ];
        let details: Vec<String> = details.into_iter().flatten().collect();
        if details.is_empty() { who } else { format!("{who} ({})", details.join(", ")) }
    }

    fn describe_skip(&mut self, skip: &Skip, event: &Event) -> Result<(Cause, String)> {
        let name = &event.job;
        let holder = skip.holder.clone().unwrap_or_default();
        let other_host = holder.host.as_ref().filter(|host| **host != event.host);
        let held = format!("its lock was held by {}", self.describe_holder(&holder, event));
        let (cause, why) = match (skip.reason, other_host) {
            (Reason::Claimed, Some(host)) => {
                (Cause::Claimed, format!("{host} had already claimed that slot, so the job ran there and not here"))
            }
            (Reason::Claimed, None) => {
                (Cause::Claimed, "that slot had already been claimed, and a slot starts only once".into())
            }
            (Reason::Busy, Some(host))
                if event.slot.is_some() && holder.since >= event.slot && holder.job.as_ref() == Some(name) =>
            {
                (Cause::Claimed, format!("{host} had just started that slot, so the job ran there and not here"))
            }
            (Reason::Busy, _) => (Cause::Busy, held),
            (Reason::QueueFull, _) => (Cause::Busy, format!("{held}, and its queue was full (`queue_limit`)")),
            (Reason::QueueTimeout, _) => {
                (Cause::Busy, format!("when its time to wait ran out at {}, {held}", self.format_time(event.time)))
            }
            (Reason::Paused, _) => (Cause::Paused, "it was paused".into()),
            (Reason::Upstream | Reason::Superseded, _) => (Cause::Shutdown, event.detail(&Default::default())),
            (Reason::Cancelled, _) => {
                (Cause::Shutdown, "it was stopped, or the daemon shut down, before it could start".into())
            }
            (Reason::LockError, _) => (
                Cause::LockError,
                format!("its lock could not be used: {}", skip.error.as_deref().unwrap_or("no cause was given")),
            ),
        };
        let mut text = format!("It was skipped, because {why}.");
        match cause {
            Cause::Busy => text += &self.describe_busy_holder(&holder, event)?,
            Cause::Claimed => {
                if let Some(host) = other_host {
                    self.advise(format!("`solocron why {name}` on {host} tells how it went."));
                }
            }
            Cause::LockError => self.advise(format!("Fix that, and prove the lock with `solocron verify {name}`.")),
            _ => {}
        }
        Ok((cause, text))
    }

    /// Advises on a busy lock, and returns what more there is to say of its holder.
    fn describe_busy_holder(&mut self, holder: &Holder, event: &Event) -> Result<String> {
        let holders_last_event = holder.run.map(|run| self.history.run(run)).transpose()?.unwrap_or_default().pop();
        let mut text = String::new();
        if holder.background {
            text += " That run's command had exited, and left this process behind.";
            self.advise("Set `background` to \"kill\" or \"detach\" if such a process is not part of the work.");
        }
        match holders_last_event.as_ref().map(|last| (last, &last.kind)) {
            Some((last, EventKind::Exit(exit))) if last.kind.is_final() => {
                text += &format!(
                    " That run ended at {}, after {}.",
                    self.format_time(last.time),
                    format_millis(exit.duration_ms)
                );
            }
            Some((last, EventKind::Start { runner, .. })) if runner.is_alive() => {
                text += " That run is still running.";
                if last.trigger != Trigger::Lock {
                    self.advise(format!(
                        "`solocron logs {0} -f` shows what it is doing, and `solocron stop {0}` ends it.",
                        last.job
                    ));
                }
            }
            _ if holder.run.is_none() => {
                self.advise("`solocron doctor` looks for what else starts this program or takes this lock.")
            }
            _ => {}
        }
        if event.slot.is_some() {
            self.advise("`overlap = \"queue\"` has a run wait for its lock, for up to `queue_timeout`; `timeout` ends a run that hangs.");
        }
        Ok(text)
    }

    fn describe_exit(&mut self, exit: &Exit, event: &Event) -> (Cause, String) {
        let after = format_millis(exit.duration_ms);
        let error = exit.error.as_deref().unwrap_or("no cause was given");
        let status = match (exit.code, exit.signal) {
            (None, Some(signal)) => {
                Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.to_string())
            }
            (code, _) => format!("exit status {}", code.unwrap_or_default()),
        };
        let (cause, mut text) = match exit.outcome {
            Outcome::Success => (Cause::Ran, format!("It succeeded after {after}.")),
            Outcome::Failure if exit.oom_killed => {
                (Cause::Failed, format!("It ran out of memory, and failed with {status} after {after}."))
            }
            Outcome::Failure => (Cause::Failed, format!("It failed with {status} after {after}.")),
            Outcome::Timeout => (Cause::TimedOut, format!("It ran into its `timeout`, and was ended after {after}.")),
            Outcome::Stopped if exit.shutdown => {
                (Cause::Stopped, format!("The daemon's shutdown cut it short after {after}."))
            }
            Outcome::Stopped if exit.replaced => {
                (Cause::Stopped, format!("A newer run replaced it after {after} (`overlap = \"replace\"`)."))
            }
            Outcome::Stopped => (
                Cause::Stopped,
                format!("It was stopped after {after}, by `solocron stop`, a signal, or a newer run that replaced it."),
            ),
            Outcome::LockLost => (Cause::LockLost, format!("It lost its lock, and was ended after {after}: {error}.")),
            Outcome::SpawnFailed => (Cause::SpawnFailed, format!("Its command could not be started: {error}.")),
            Outcome::Lost => (Cause::Lost, format!("How it ended is not known: {error}.")),
        };
        if exit.oom_killed && exit.outcome != Outcome::Failure {
            text += " It ran out of memory before that.";
        }
        if let Some(peak) = exit.memory_peak_kb {
            text += &format!(" Its memory peaked at {}.", format_kibibytes(peak));
        }
        if exit.attempt > 1 {
            text += &format!(" That was attempt {}.", exit.attempt);
        }
        if let Some(delay) = exit.retry_in_ms {
            text += &format!(" Another attempt was to follow after {}.", format_millis(delay));
        }
        if exit.detached > 0 {
            text += &format!(" Processes that it left running: {}.", exit.detached);
        }
        self.advise_on_exit(cause, exit, event);
        (cause, text)
    }

    fn advise_on_exit(&mut self, cause: Cause, exit: &Exit, event: &Event) {
        if exit.outcome != Outcome::Success && exit.output_bytes > 0 && event.trigger != Trigger::Lock {
            self.advise(format!("`solocron logs {} --run {}` shows its output.", event.job, event.run));
        }
        match (cause, exit.code, exit.signal) {
            _ if exit.oom_killed => self.advise(
                "Raise `memory_max` if the work needs more. If the job has none, the host or container ran short: see `journalctl -k`.",
            ),
            (Cause::Failed, Some(126 | 127), _) => self
                .advise("A shell exits with that status when it cannot find or run a program: check the job's `PATH`."),
            (Cause::Failed, Some(137), _) | (Cause::Failed, _, Some(9)) => {
                self.advise("The kernel sends SIGKILL when memory runs out: see `journalctl -k`.")
            }
            (Cause::TimedOut, ..) => self.advise("Raise `timeout` if the work needs longer."),
            (Cause::Stopped, ..) if exit.shutdown => self.advise("Raise `shutdown_wait` to let it finish."),
            (Cause::LockLost, ..) => self.advise("Check the store; a longer `lease` rides out longer outages."),
            (Cause::SpawnFailed, ..) => self.advise("`solocron check` looks at its command, user and folder."),
            _ => {}
        }
    }
}

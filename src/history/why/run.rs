//! Explains a run from its events.

use anyhow::Result;
use jiff::Timestamp;

use super::answer::{Answer, Cause};
use super::exit::describe_attempt;
use super::explainer::Explainer;
use super::job_info::JobInfo;
use crate::history::database::History;
use crate::history::fleet::FleetHistory;
use crate::model::{Event, EventKind, Exit, Holder, Reason, RunId, Skip, Trigger};
use crate::units::{format_age, format_millis};

/// Explains one run.
pub fn explain_run(history: &History, fleet: &FleetHistory, info: &JobInfo, run: RunId) -> Result<Answer> {
    let mut explainer = Explainer { history, fleet, info, answer: Answer::default() };
    explainer.explain_run(run, None)?;
    Ok(explainer.answer)
}

/// How many of a run's latest attempts are told one by one, after its first.
const ATTEMPTS_TOLD: usize = 3;

fn last_exit(events: &[Event]) -> Option<&Exit> {
    events.iter().rev().find_map(|event| if let EventKind::Exit(exit) = &event.kind { Some(exit) } else { None })
}

impl Explainer<'_> {
    /// Explains a slot by all of its runs. Its cause and advice are those of the run that says most about how it stands.
    pub(super) fn explain_slot(&mut self, slot: Timestamp, runs: &[RunId]) -> Result<()> {
        let mut answers = Vec::new();
        for run in self.runs_under_other_names(slot)?.iter().chain(runs) {
            let mut explainer = Explainer { answer: Answer::default(), ..*self };
            explainer.explain_run(*run, Some(slot))?;
            answers.push(explainer.answer);
        }
        let events: Vec<Event> = answers.iter().flat_map(|answer| answer.events.clone()).collect();
        if answers.iter().all(|answer| answer.cause != Cause::Ran) && self.explain_start_elsewhere(slot, &events) {
            // A skip or a miss is then only this host's view, but an earlier attempt did happen.
            for answer in answers.into_iter().filter(|answer| last_exit(&answer.events).is_some()) {
                answer.explanation.into_iter().for_each(|paragraph| self.add_paragraph(paragraph));
                self.answer.events.extend(answer.events);
            }
            return Ok(());
        }
        let rank = |answer: &Answer| match answer.cause {
            Cause::Ran => 3,
            Cause::Running | Cause::Queued => 2,
            // A caller who was turned away, or a wait that another run has ended, leaves the slot as it was.
            Cause::Claimed => 0,
            _ => u8::from(answer.events.last().is_some_and(Event::is_about_job)),
        };
        let deciding = answers.iter().enumerate().max_by_key(|(_, answer)| rank(answer)).map(|(index, _)| index);
        for (index, Answer { cause, explanation, advice, events }) in answers.into_iter().enumerate() {
            let is_deciding = Some(index) == deciding;
            for paragraph in explanation {
                if is_deciding { self.add_cause(cause, paragraph) } else { self.add_paragraph(paragraph) }
            }
            if is_deciding {
                advice.into_iter().for_each(|advice| self.advise(advice));
            }
            self.answer.events.extend(events);
        }
        Ok(())
    }

    /// Explains a run. `slot` is the one that was asked about, in case the run stands for several missed slots.
    pub(super) fn explain_run(&mut self, run: RunId, slot: Option<Timestamp>) -> Result<()> {
        let events = self.history.run(run)?;
        let (Some(first), Some(last)) = (events.first(), events.last()) else { return Ok(()) };
        let text = self.describe_course(&events, first);
        let ending = match &last.kind {
            EventKind::Missed { uncertain: true, .. } if events.len() > 1 => {
                self.advise_to_check();
                let text = "Then the machine went down. It may have started just before that, and the start been lost.";
                Some((Cause::Uncertain, text.into()))
            }
            EventKind::Missed { count, first, uncertain: true, .. } => {
                self.explain_uncertain(slot.unwrap_or(*first), *count);
                None
            }
            EventKind::Missed { count, first, .. } => {
                self.explain_missed(slot.unwrap_or(*first), *count, last.time)?;
                None
            }
            EventKind::Skip(skip) => Some(self.describe_skip(skip, last, last_exit(&events))?),
            EventKind::Exit(exit) if exit.retry_in_ms.is_some() => {
                let (_, attempt) = self.describe_exit(exit, last);
                let (cause, owed) = self.describe_owed(&events, last);
                Some((cause, format!("{attempt} {owed}")))
            }
            EventKind::Exit(exit) => Some(self.describe_exit(exit, last)),
            EventKind::Start { .. } if self.history.is_foreign(run) => Some(self.describe_foreign_start(last)),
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
            EventKind::Queue { .. } => Some(self.describe_owed(&events, last)),
        };
        if let Some((cause, ending)) = ending {
            self.add_cause(cause, format!("{text} {ending}"));
            self.advise_on_slot(cause, &events, last);
        }
        self.answer.events.extend(events);
        Ok(())
    }

    /// What happened to a run before its last event: its origin, its waits, its start and its earlier attempts.
    fn describe_course(&self, events: &[Event], first: &Event) -> String {
        let is_exit = |event: &&Event| matches!(event.kind, EventKind::Exit(_));
        let earlier_attempts = events[..events.len() - 1].iter().filter(is_exit).count();
        let mut sentences = vec![self.describe_origin(first)];
        let (mut has_started, mut attempts) = (false, 0);
        for (index, event) in events.iter().enumerate() {
            let is_told = attempts == 0 || attempts + ATTEMPTS_TOLD >= earlier_attempts;
            match &event.kind {
                EventKind::Queue { holder, wait, .. } if is_told => {
                    sentences.push(self.describe_wait(wait, holder, event))
                }
                EventKind::Start { .. } if !has_started => {
                    has_started = true;
                    let place = self.place_of(event);
                    sentences.push(match event.time.duration_since(first.slot.unwrap_or(first.time)).as_secs() {
                        ..2 => format!("It started{place} as run {}.", event.run),
                        _ => format!("It started{place} at {}, as run {}.", self.format_time(event.time), event.run),
                    });
                }
                EventKind::Exit(exit) if index + 1 < events.len() => {
                    sentences.extend(is_told.then(|| describe_attempt(exit)));
                    attempts += 1;
                }
                _ => {}
            }
        }
        if let Some(exit) = events.iter().rfind(is_exit).filter(|it| !has_started && self.history.is_foreign(it.run)) {
            sentences.insert(1, format!("That was run {}{}.", exit.run, self.place_of(exit)));
        }
        sentences.join(" ")
    }

    /// Advises how to run a slot that is settled and has not succeeded.
    fn advise_on_slot(&mut self, cause: Cause, events: &[Event], last: &Event) {
        use Cause::*;
        let Some(slot) = last.slot.filter(|_| last.trigger != Trigger::Boot) else { return };
        let is_refused_caller = !last.is_about_job() && events.len() == 1;
        if is_refused_caller
            || self.is_unsettled(slot)
            || matches!(cause, Ran | Running | Queued | Claimed | Upstream | Superseded)
        {
            return;
        }
        if matches!(cause, Lost | LockLost) || last_exit(events).is_some_and(|exit| exit.shutdown) {
            self.advise_to_check();
        }
        self.advise_to_run(slot);
    }

    /// The sentence that says what triggered a run.
    fn describe_origin(&self, event: &Event) -> String {
        let name = &event.job;
        let at = self.format_time(event.slot.unwrap_or(event.time));
        match event.trigger {
            Trigger::Schedule => format!("{name} was due at {at}."),
            Trigger::CatchUp => format!("{name} was due at {at}, and `catch_up` took that slot up later."),
            Trigger::Boot => format!("{name} was due at {at}, when the daemon first started after a boot."),
            Trigger::After => format!("{name} was due for the slot {at}, by its `after`."),
            Trigger::Always => format!("{name} is a worker, and was started at {at}."),
            Trigger::Manual if event.slot.is_some() => {
                format!("At {}, someone asked for a run of {name} for the slot {at}.", self.format_time(event.time))
            }
            Trigger::Manual => format!("Someone asked for a run of {name} at {at}."),
            Trigger::Lock => format!("Someone called `solocron lock` for {name} at {at}."),
        }
    }

    pub(super) fn describe_holder(&self, holder: &Holder, event: &Event) -> String {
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

    /// `failed` is the run's last attempt, if it is a retry that was skipped.
    fn describe_skip(&mut self, skip: &Skip, event: &Event, failed: Option<&Exit>) -> Result<(Cause, String)> {
        let name = &event.job;
        let holder = skip.holder.clone().unwrap_or_default();
        let other_host = holder.host.as_ref().filter(|host| **host != event.host);
        let held = format!("its lock was held by {}", self.describe_holder(&holder, event));
        let is_wait_for_lock = |event: &Event| !matches!(&event.kind, EventKind::Queue { wait, .. } if !wait.is_lock());
        let is_held = skip.reason != Reason::QueueTimeout
            || skip.holder.is_some()
                && skip.error.is_none()
                && self.history.run(event.run)?.iter().all(is_wait_for_lock);
        let is_for_store = skip.store_down && skip.reason != Reason::LockError;
        let (cause, why) = match (skip.reason, other_host) {
            _ if is_for_store => (
                Cause::LockError,
                "an earlier run was still waiting for the store, which was down or had just restarted".into(),
            ),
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
            (Reason::Busy, _) => (Cause::Busy, skip.error.clone().unwrap_or(held)),
            (Reason::QueueFull, _) => (Cause::Busy, format!("{held}, and its queue was full (`queue_limit`)")),
            (Reason::QueueTimeout, _) => {
                let at = self.format_time(event.time);
                match (&skip.error, is_held) {
                    (Some(reason), _) => (Cause::Busy, format!("its time to wait had run out at {at}: {reason}")),
                    (None, true) => (Cause::Busy, format!("when its time to wait ran out at {at}, {held}")),
                    (None, false) => (Cause::Busy, format!("its time to wait had run out at {at}")),
                }
            }
            (Reason::Paused, _) => {
                let pause = skip.pause.as_deref().or_else(|| self.stored()?.records.pause_at(name, event.slot?));
                let pause = pause.map_or("paused".into(), |pause| pause.describe(&self.info.zone));
                (Cause::Paused, format!("it was {pause}"))
            }
            (Reason::Upstream, _) => (Cause::Upstream, self.describe_upstream(skip, event)?),
            (Reason::Superseded, _) => {
                (Cause::Superseded, "the job had succeeded since that slot, which left nothing to catch up on".into())
            }
            (Reason::Cancelled, _) if skip.stopped => (Cause::Shutdown, "it was stopped while it waited".into()),
            (Reason::Cancelled, _) => (
                Cause::Shutdown,
                "it was stopped, its job was edited, or the daemon shut down, before it could start".into(),
            ),
            (Reason::LockError, _) => (
                Cause::LockError,
                format!("its lock could not be used: {}", skip.error.as_deref().unwrap_or("no cause was given")),
            ),
        };
        let subject = if failed.is_some() { "Its retry" } else { "It" };
        let mut text = format!("{subject} was skipped{}, because {why}.", self.place_of(event));
        match cause {
            _ if is_for_store => {
                self.advise("Check the store. After a restart or a failover of Redis, jobs wait for one `lease`.")
            }
            Cause::Busy if !is_held => self.advise("Raise `queue_timeout` to have a run wait longer."),
            Cause::Busy => text += &self.describe_busy_holder(&holder, event)?,
            Cause::Claimed => {
                if let Some(host) = other_host {
                    self.advise(format!("`solocron why {name}` on {host} tells how it went."));
                }
            }
            Cause::LockError => self.advise(format!("Fix that, and prove the lock with `solocron verify {name}`.")),
            _ => {}
        }
        let Some(exit) = failed.filter(|_| cause != Cause::Claimed) else { return Ok((cause, text)) };
        // The job did run, and so ended as its last attempt did.
        Ok((self.describe_exit(exit, event).0, text))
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
            Some((last, _)) if last.kind.is_lost() => {
                text += &format!(" That run was found to be lost at {}.", self.format_time(last.time));
            }
            Some((last, EventKind::Exit(exit))) if last.kind.is_final() => {
                text += &format!(
                    " That run ended at {}, after {}.",
                    self.format_time(last.time),
                    format_millis(exit.duration_ms)
                );
            }
            Some((last, EventKind::Start { .. })) if self.is_running(last) => {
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
}

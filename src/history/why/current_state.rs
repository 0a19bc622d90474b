//! Ends an answer with what keeps the job from running now, or else when it runs next.

use super::answer::Cause;
use super::explainer::Explainer;
use super::job_info::JobInfo;
use crate::model::Waiting;
use crate::units::format_age;

impl Explainer<'_> {
    pub(super) fn explain_current_state(&mut self) {
        let JobInfo { name, daemon, status, now, timing, .. } = self.info;
        let mut sentences = Vec::new();
        for fault in &daemon.faults {
            sentences.push(format!("There is trouble now: {fault}."));
        }
        if let Some(error) = daemon.problems.iter().find(|problem| problem.is_error()) {
            let in_force = if daemon.pid.is_some() { ", so its last good version is in force" } else { "" };
            sentences.push(format!("The table has an error now{in_force}: {error}."));
            self.advise("`solocron check` shows each error in its place. Fix them and save the file.");
        }
        match status.as_ref().and_then(|status| status.blocked.as_ref()) {
            Some(blocked) if blocked.skips > 1 && !blocked.missed => {
                let since = self.format_time(blocked.since);
                sentences.push(format!("It has been skipped {} times in a row, since {since}.", blocked.skips));
            }
            Some(blocked) => sentences.extend(blocked.summary().map(|summary| format!("Lately, {summary}."))),
            None => {}
        }
        let is_explained = |waiting: &Waiting| self.answer.events.iter().any(|event| event.run == waiting.run.run);
        if let Some(waiting) = self.present_wait(|waiting| !is_explained(waiting))
            && !(self.answer.cause == Cause::Queued && self.answer.events.is_empty())
        {
            sentences.push(format!("Its run {} is owed now: {}.", waiting.run.run, waiting.reason));
        }
        let pause = status.as_ref().and_then(|status| status.pause.clone());
        if let Some(pause) = pause.or_else(|| self.stored()?.records.pause(name)) {
            sentences.push(format!("It is {}.", pause.describe(&self.info.zone)));
            self.advise(format!("`solocron resume {name}` lets it run again."));
        }
        if timing.as_ref().is_some_and(|timing| !timing.enabled) {
            sentences.push("It is disabled now.".into());
            self.advise("Take `enabled = false` out of the table to have it run on schedule.");
        } else if daemon.pid.is_none() && daemon.faults.is_empty() && self.has_store() {
            sentences.push("No daemon is running on this host.".into());
        } else if daemon.pid.is_none()
            && daemon.faults.is_empty()
            && timing.as_ref().is_some_and(|timing| !timing.schedules.is_empty() || !timing.after.is_empty())
        {
            sentences.push("No daemon is running now, so nothing starts on schedule.".into());
            self.advise("Start the daemon: `systemctl start solocron`, or `solocron daemon`.");
        } else if let Some(next) = status.as_ref().and_then(|status| status.next) {
            sentences.push(format!("Its next slot is {}, in {}.", self.format_time(next), format_age(*now, next)));
        }
        if !sentences.is_empty() {
            self.add_paragraph(sentences.join(" "));
        }
    }
}

//! Explains how an attempt ended.

use nix::sys::signal::Signal;

use super::answer::Cause;
use super::explainer::Explainer;
use crate::model::{Event, Exit, Outcome, Trigger};
use crate::units::{format_kibibytes, format_millis};

/// The sentence for an attempt that was not its run's last event.
pub fn describe_attempt(exit: &Exit) -> String {
    describe_outcome(exit, Some(exit.attempt.max(1))).1
}

/// The sentence is about the attempt with that `number`, or else about the run.
fn describe_outcome(exit: &Exit, number: Option<u32>) -> (Cause, String) {
    let [subject, object, owner] = match number {
        Some(number) => [format!("Attempt {number}"), format!("attempt {number}"), format!("At attempt {number}, its")],
        None => ["It", "it", "Its"].map(str::to_owned),
    };
    let after = format_millis(exit.duration_ms);
    let error = exit.error.as_deref().unwrap_or("no cause was given");
    let status = match (exit.code, exit.signal) {
        (None, Some(signal)) => {
            Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.to_string())
        }
        (code, _) => format!("exit status {}", code.unwrap_or_default()),
    };
    match exit.outcome {
        Outcome::Success => (Cause::Ran, format!("{subject} succeeded after {after}.")),
        Outcome::Failure if exit.oom_killed => {
            (Cause::Failed, format!("{subject} ran out of memory, and failed with {status} after {after}."))
        }
        Outcome::Failure => (Cause::Failed, format!("{subject} failed with {status} after {after}.")),
        Outcome::Timeout => {
            (Cause::TimedOut, format!("{subject} ran into its `timeout`, and was ended after {after}."))
        }
        Outcome::Stopped if exit.shutdown => {
            (Cause::Stopped, format!("The daemon's shutdown cut {object} short after {after}."))
        }
        Outcome::Stopped if exit.replaced => {
            (Cause::Stopped, format!("A newer run replaced {object} after {after} (`overlap = \"replace\"`)."))
        }
        Outcome::Stopped => (
            Cause::Stopped,
            format!(
                "{subject} was stopped after {after}, by `solocron stop`, a signal, or a newer run that replaced it."
            ),
        ),
        Outcome::LockLost => {
            (Cause::LockLost, format!("{subject} lost its lock, and was ended after {after}: {error}."))
        }
        Outcome::SpawnFailed => (Cause::SpawnFailed, format!("{owner} command could not be started: {error}.")),
        Outcome::Lost => (Cause::Lost, format!("How {object} ended is not known: {error}.")),
    }
}

impl Explainer<'_> {
    pub(super) fn describe_exit(&mut self, exit: &Exit, event: &Event) -> (Cause, String) {
        let (cause, mut text) =
            describe_outcome(exit, (exit.attempt > 1 && !exit.retry_cancelled).then_some(exit.attempt));
        let mut conflicts = self.info.wrappers.iter().filter_map(|wrapper| wrapper.flock_conflict());
        if cause == Cause::Failed
            && exit.output_bytes == 0
            && let Some((file, status)) = conflicts.find(|(_, status)| exit.code == Some(*status))
        {
            text += &format!(
                " It printed nothing, and flock exits with status {status} when its lock {file} is busy, so another copy may have been running."
            );
            self.advise("With `lock_file` in place of flock, a busy lock is a skip, and its holder is named.");
        }
        if exit.oom_killed && exit.outcome != Outcome::Failure {
            text += " It ran out of memory before that.";
        }
        if let Some(peak) = exit.memory_peak_kb {
            text += &format!(" Its memory peaked at {}.", format_kibibytes(peak));
        }
        if let Some(delay) = exit.retry_in_ms {
            text += &format!(" Another attempt was to follow after {}.", format_millis(delay));
        }
        if exit.detached > 0 {
            text += &format!(" Processes that it left running: {}.", exit.detached);
        }
        if let Some(program) = exit.piled_up.as_ref().and_then(|leftover| leftover.program.as_ref()) {
            text += &format!(" Several earlier runs had each left {program} running.");
        }
        self.advise_on_exit(cause, exit, event);
        (cause, text)
    }

    fn advise_on_exit(&mut self, cause: Cause, exit: &Exit, event: &Event) {
        if exit.outcome != Outcome::Success && exit.output_bytes > 0 && event.trigger != Trigger::Lock {
            let place = if self.history.is_foreign(event.run) {
                format!("On {}, or anywhere if the job has `store_output`, ", event.host)
            } else {
                String::new()
            };
            self.advise(format!("{place}`solocron logs {} --run {}` shows its output.", event.job, event.run));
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

//! Events as lines for people, with the same facts as their JSON.

use jiff::Timestamp;

use super::event::{Event, EventKind, Exit, Outcome, Reason, Skip, Trigger, Upstream};
use super::holder::Holder;
use super::name::Name;
use super::text::printable;
use super::wait::Wait;
use crate::schedule::Zone;
use crate::units::{count, format_kibibytes, format_millis};

impl Event {
    pub fn line(&self, zone: &Zone) -> String {
        format!("{} {:<6} {}  {}", zone.wall_time(self.time), self.kind.name(), self.job, self.detail(zone))
    }

    /// The part of the line after the job's name.
    pub fn detail(&self, zone: &Zone) -> String {
        let text = match &self.kind {
            EventKind::Start { pid, attempt, waited_ms, .. } => self.start_detail(*pid, *attempt, *waited_ms),
            EventKind::Queue { holder, position, wait: Wait::Lock, .. } => {
                format!("run={} position={position} behind {}", self.run, self.describe(holder))
            }
            EventKind::Queue { holder, wait, .. } => {
                format!("run={} {}", self.run, wait.describe(Some(holder), &self.job, self.time))
            }
            EventKind::Skip(skip) => self.skip_detail(skip, zone),
            EventKind::Exit(exit) => self.exit_detail(exit),
            EventKind::Missed { count: slots, first, last, uncertain } => {
                let until = if *slots == 1 { String::new() } else { format!(" to {}", zone.wall_time(*last)) };
                let doubt = if *uncertain { ", which may have run" } else { "" };
                format!("{}, {}{until}{doubt}", count(*slots, "slot"), zone.wall_time(*first))
            }
        };
        printable(&text).into_owned()
    }

    /// The command that runs this event's slot of a job by hand. Its time is in UTC, and so means the same on any host.
    /// None for a run that had no slot.
    pub fn command_to_run_slot(&self, job: &Name) -> Option<String> {
        let slot = self.slot?;
        Some(if self.trigger == Trigger::Boot { format!("solocron run {job}") } else { run_slot_command(job, slot) })
    }

    /// For an exit whose retry was owed when `last` ended the run: that exit, made final. None if the slot was stopped,
    /// or has been taken over by another run.
    pub fn ended_by(&self, last: &Event, zone: &Zone) -> Option<Event> {
        let cause = match &last.kind {
            EventKind::Skip(Skip { stopped: true, .. } | Skip { reason: Reason::Claimed | Reason::Superseded, .. }) => {
                return None;
            }
            EventKind::Skip(skip) if last.is_taken_elsewhere(skip) => return None,
            EventKind::Skip(_) => format!("its retry was skipped: {}", last.detail(zone)),
            EventKind::Missed { .. } => "its retry may have run before the machine went down".to_owned(),
            _ => return None,
        };
        let EventKind::Exit(exit) = &self.kind else { return None };
        let error = Some(exit.error.as_ref().map_or(cause.clone(), |error| format!("{error}; {cause}")));
        let kind = EventKind::Exit(Exit { retry_in_ms: None, error, ..exit.clone() });
        Some(Event { time: last.time, kind, ..self.clone() })
    }

    fn describe(&self, holder: &Holder) -> String {
        holder.describe(&self.job, self.time)
    }

    fn start_detail(&self, pid: i32, attempt: u32, waited_ms: u64) -> String {
        let mut text = format!("pid={pid} run={}", self.run);
        if attempt > 1 {
            text += &format!(" attempt={attempt}");
        }
        if waited_ms >= 100 {
            text += &format!(" waited={}", format_millis(waited_ms));
        }
        if self.trigger != Trigger::Schedule {
            text += &format!(" trigger={}", self.trigger);
        }
        text
    }

    fn skip_detail(&self, skip: &Skip, zone: &Zone) -> String {
        if let Some(pause) = &skip.pause {
            return pause.describe(zone);
        }
        if let (Reason::Busy, Some(error)) = (skip.reason, &skip.error) {
            return format!("busy: {error}");
        }
        let is_held_by_a_run = skip.holder.as_ref().is_some_and(|holder| holder.run.is_some());
        // The second part joins the cause to the holder or the error.
        let (cause, separator) = match skip.reason {
            Reason::Busy if is_held_by_a_run => ("still running", ": "),
            Reason::Busy => ("busy", ", held by "),
            Reason::QueueFull => ("queue full", ", held by "),
            Reason::QueueTimeout => ("waited too long", ", held by "),
            Reason::Claimed => ("this slot already ran", ": "),
            Reason::Paused => ("paused", ": "),
            Reason::Cancelled => ("stopped before it could start", ": "),
            Reason::LockError => ("lock error", ": "),
            Reason::Upstream => ("upstream", ": "),
            Reason::Superseded => ("not caught up on, since the job has succeeded meanwhile", ": "),
        };
        if let Some(Upstream { job, paused, .. }) = &skip.upstream {
            let why = if *paused { ", because of a pause" } else { "" };
            return format!("{cause}{separator}{job} did not succeed for this slot{why}");
        }
        match (&skip.holder, &skip.error) {
            (Some(holder), _) => format!("{cause}{separator}{}", self.describe(holder)),
            (None, Some(error)) => format!("{cause}: {error}"),
            (None, None) => cause.to_owned(),
        }
    }

    fn exit_detail(&self, exit: &Exit) -> String {
        let mut text = exit.outcome.to_string();
        if let Some(code) = exit.code {
            text += &format!(" code={code}");
        } else if let Some(signal) = exit.signal {
            text += &format!(" signal={signal}");
        }
        if exit.outcome != Outcome::Lost || exit.duration_ms > 0 {
            text += &format!(" after {}", format_millis(exit.duration_ms));
        }
        text += &format!(" run={}", self.run);
        if exit.detached > 0 {
            text += &format!(" detached={}", exit.detached);
        }
        if let Some(program) = exit.piled_up.as_ref().and_then(|leftover| leftover.program.as_ref()) {
            text += &format!(" piled_up={program}");
        }
        if let Some(peak) = exit.memory_peak_kb {
            text += &format!(" memory={}", format_kibibytes(peak));
        }
        if exit.shutdown {
            text += " at shutdown";
        }
        if exit.replaced {
            text += ", replaced by a newer run";
        }
        if exit.oom_killed {
            text += ": ran out of memory";
        }
        if let Some(error) = &exit.error {
            text += &format!(": {error}");
        }
        if let Some(delay) = exit.retry_in_ms {
            text += &format!("; retrying in {}", format_millis(delay));
        }
        text
    }
}

pub fn run_slot_command(job: &Name, slot: Timestamp) -> String {
    format!("solocron run {job} --slot {slot:.0}")
}

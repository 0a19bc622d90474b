//! Judges one slot: whether it has succeeded, is running or is still to do. Where that cannot be known it says so.

use jiff::Timestamp;

use super::evidence::{Evidence, SlotLog};
use crate::model::{Outcome, RunId};

pub struct Verdict {
    pub state: SlotState,
    /// The number of the last attempt that has started, or may have. 0 if surely none has.
    pub attempts: u32,
}

pub enum SlotState {
    Succeeded(Place),
    Running(Place),
    /// It has been started, and nothing says how that went. The host is given if it is known.
    OutcomeUnknown(Option<String>),
    /// History no longer reaches back to it.
    Expired,
    /// It was due while solocron did not have the host's crontabs.
    LeftToCron,
    /// It has not succeeded. The text says what became of it.
    ToDo(String),
}

/// A run, and the host that it was on.
pub struct Place {
    pub run: RunId,
    pub host: String,
}

pub fn judge(evidence: &Evidence, slot: Timestamp, this_host: &str) -> Verdict {
    let no_events = SlotLog::default();
    let log = evidence.logged.slots.get(&slot).unwrap_or(&no_events);
    let missed = evidence.logged.missed_at(slot);
    let is_uncertain = log.is_uncertain
        || missed.is_some_and(|stretch| stretch.is_uncertain)
        || missed.is_none() && !log.has_ended && slot <= evidence.uncertain_until;
    let in_store = &evidence.in_store;
    let claim = in_store.iter().rev().find_map(|(_, job)| job.records.claimant(slot));

    let may_have_started = is_uncertain || log.was_claimed || claim.is_some();
    let verdict = |state| Verdict { state, attempts: log.attempts.max(may_have_started.into()) };

    if let Some(run) = log.running {
        return verdict(SlotState::Running(Place { run, host: this_host.to_owned() }));
    }
    // A lease outlasts a runner that was killed. For this host's own runs, the runner is the better witness.
    let mut leased = in_store.iter().flat_map(|(name, job)| job.records.leased_runs(name));
    if let Some(leased) = leased.find(|it| it.slot == Some(slot) && !log.own_runs.contains(&it.run)) {
        return verdict(SlotState::Running(Place { run: leased.run, host: leased.holder.host.unwrap_or_default() }));
    }
    if let Some((run, host)) = log.succeeded.clone() {
        return verdict(SlotState::Succeeded(Place { run, host }));
    }
    // A claim is explained only by an attempt of its host, or by the loss of the events of one.
    let claimant = claim.flatten();
    let is_explained = claimant.map_or(log.attempts > 0, |host| log.hosts.contains(host))
        || claimant == Some(this_host) && is_uncertain;
    if !in_store.is_empty() && (claim.is_some() || log.was_claimed) && !is_explained {
        return verdict(SlotState::OutcomeUnknown(claimant.map(str::to_owned)));
    }
    let has_left_store = !log.has_ended && missed.is_none() && in_store.iter().any(|(_, job)| job.has_expired(slot));
    if (evidence.has_expired(slot) || has_left_store) && !log.has_first_attempt {
        return verdict(SlotState::Expired);
    }
    let is_logged = log.attempts > 0 || log.has_ended || log.was_queued || missed.is_some();
    if !is_logged && evidence.left_to_cron_until.is_some_and(|until| slot <= until) {
        return verdict(SlotState::LeftToCron);
    }
    let place = log.other_host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    verdict(SlotState::ToDo(match (log.outcome, log.skipped) {
        (Some(outcome), _) => format!("{outcome}{place}"),
        _ if log.attempts > 0 => format!("{}{place}", Outcome::Lost),
        _ if may_have_started => "may have run".into(),
        (None, Some(reason)) => format!("skipped: {reason}"),
        _ if log.was_queued && missed.is_none() => "waiting".into(),
        _ => "missed".into(),
    }))
}

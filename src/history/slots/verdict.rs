//! Judges one slot: whether it has succeeded, is running or is still to do. Where that cannot be known it says so.

use jiff::Timestamp;

use super::evidence::{Evidence, SlotLog};
use crate::model::{Event, EventKind, Exit, Name, Outcome, RunId, Trigger};
use crate::store::SlotsInStore;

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
    /// It has not succeeded. The text says what became of it.
    ToDo(String),
}

/// A run, and the host that it was on.
pub struct Place {
    pub run: Option<RunId>,
    pub host: String,
}

pub fn judge(evidence: &Evidence, job: &Name, slot: Timestamp, this_host: &str) -> Verdict {
    let no_events = SlotLog::default();
    let log = evidence.logged.slots.get(&slot).unwrap_or(&no_events);
    let missed = evidence.logged.missed_at(slot);
    let is_uncertain = log.is_uncertain
        || missed.is_some_and(|stretch| stretch.is_uncertain)
        || missed.is_none() && !log.has_ended && slot <= evidence.uncertain_until;
    let store = evidence.in_store.as_ref();
    let claim = store.and_then(|store| store.claim(slot));
    let stored_exit = store.and_then(|store| exit_of(store, slot));

    let may_have_started = is_uncertain || log.was_claimed || claim.is_some();
    let attempts = log.attempts.max(stored_exit.map_or(0, |(_, exit)| exit.attempt)).max(may_have_started.into());
    let verdict = |state| Verdict { state, attempts };
    let here = |run| Place { run: Some(run), host: this_host.to_owned() };

    if let Some(run) = log.running {
        return verdict(SlotState::Running(here(run)));
    }
    if let Some(place) = store.and_then(|store| running_elsewhere(store, job, slot, this_host)) {
        return verdict(SlotState::Running(place));
    }
    if let Some(run) = log.succeeded {
        return verdict(SlotState::Succeeded(here(run)));
    }
    if let Some((event, exit)) = stored_exit {
        return verdict(match exit.outcome {
            Outcome::Success => SlotState::Succeeded(Place { run: Some(event.run), host: event.host.clone() }),
            outcome => SlotState::ToDo(format!("{outcome} on {}", event.host)),
        });
    }
    // A claim is explained only by this host's own attempt, or by this host's loss of the events of one.
    let claimant = claim.flatten();
    let is_explained = claimant.is_none_or(|host| host == this_host) && log.attempts > 0
        || claimant == Some(this_host) && is_uncertain;
    if store.is_some() && (claim.is_some() || log.was_claimed) && !is_explained {
        return verdict(SlotState::OutcomeUnknown(claimant.map(str::to_owned)));
    }
    if evidence.has_expired(slot) && !log.has_first_attempt {
        return verdict(SlotState::Expired);
    }
    verdict(SlotState::ToDo(match (log.outcome, log.skipped) {
        (Some(outcome), _) => outcome.to_string(),
        _ if log.attempts > 0 => Outcome::Lost.to_string(),
        _ if may_have_started => "may have run".into(),
        (None, Some(reason)) => format!("skipped: {reason}"),
        _ if log.was_queued && missed.is_none() => "waiting".into(),
        _ => "missed".into(),
    }))
}

/// The fleet's latest exit, if it is of this slot.
fn exit_of(store: &SlotsInStore, slot: Timestamp) -> Option<(&Event, &Exit)> {
    let event = store.last_exit.as_ref().filter(|event| event.slot == Some(slot))?;
    if let EventKind::Exit(exit) = &event.kind { Some((event, exit)) } else { None }
}

/// A lease does not name its slot. One that a slot falling due has taken belongs to the job's latest claim.
fn running_elsewhere(store: &SlotsInStore, job: &Name, slot: Timestamp, this_host: &str) -> Option<Place> {
    let (holder, trigger) = store.holder.as_ref()?;
    let host = holder.host.as_deref().filter(|host| *host != this_host)?;
    let is_of_slot = holder.job.as_ref() == Some(job)
        && matches!(trigger, Trigger::Schedule | Trigger::CatchUp | Trigger::After)
        && store.latest_claim() == Some(slot)
        && store.claim(slot) == Some(Some(host));
    is_of_slot.then(|| Place { run: holder.run, host: host.to_owned() })
}

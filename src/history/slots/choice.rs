//! Turns a time that a person typed into the slots to run, or into a [`Refusal`] that says why there are none.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::evidence::Evidence;
use super::schedule::JobSchedule;
use super::verdict::{Place, SlotState, Verdict, judge};
use crate::history::fleet::{FleetHistory, JobStores};
use crate::history::time_span::{Shift, TimeSpan};
use crate::model::{Job, MissedSlot, MissedSlots, Refusal, RunSpec, SlotChoice, Table};
use crate::state::StateDir;
use crate::sys::hostname;
use crate::units::{NANOSECOND, count};

/// Bounds the time and memory that one `--missed` can cost the daemon.
const MAX_SLOTS_EXAMINED: usize = 100_000;

/// A slot to run, and the number of the attempt that this will be.
#[derive(Clone, Copy)]
pub struct SlotAttempt {
    slot: Timestamp,
    attempt: u32,
}

impl SlotAttempt {
    pub fn apply(self, spec: &mut RunSpec) {
        (spec.slot, spec.attempt) = (Some(self.slot), self.attempt);
    }
}

/// The slot that was typed, if it may be run.
pub fn choose(state: &StateDir, table: &Table, job: &Job, choice: &SlotChoice) -> Result<SlotAttempt> {
    let fleet = FleetHistory::read_for_slots(&JobStores::of_jobs([job]), table, &job.name);
    let slot = find_slot(state, &fleet, &JobSchedule::of(job, table), job, &choice.time)?;
    // With `--again` it makes no difference how the slot went, and the run applies `on_store_down` itself.
    if !choice.again {
        check_answered(&fleet, job)?;
    }
    let evidence = Evidence::gather(state, table, job, slot..=slot, &fleet)?;
    let Verdict { state, attempts } = judge(&evidence, slot, hostname());
    let fact = match state {
        SlotState::Running(place) => format!("is running {}", describe(&place)),
        _ if choice.again => return Ok(SlotAttempt { slot, attempt: attempts.saturating_add(1).max(2) }),
        SlotState::ToDo(_) => return Ok(SlotAttempt { slot, attempt: attempts.saturating_add(1) }),
        SlotState::Succeeded(place) => format!("has succeeded {}; `--again` repeats it", describe(&place)),
        SlotState::OutcomeUnknown(host) => format!(
            "has been claimed by {}, and the store cannot say how it went; look at that host's history, and add `--again` if it should run",
            host.as_deref().unwrap_or("some host")
        ),
        SlotState::LeftToCron => "was left to cron, which may have run it; add `--again` if it should run".to_owned(),
        SlotState::Expired => {
            "is older than history, so it may have succeeded; add `--again` if it should run".to_owned()
        }
    };
    bail!(Refusal::NotNeeded(format!("the slot {} of {} {fact}", job.timing.timezone.rfc3339(slot), job.name)))
}

/// The slots that were due since the time that was typed, and have not succeeded.
pub fn missed(state: &StateDir, table: &Table, job: &Job, since: &str) -> Result<MissedSlots> {
    let (now, schedule, zone) = (Timestamp::now(), JobSchedule::of(job, table), &job.timing.timezone);
    let since = parse_time(job, since, now)?.from;
    ensure!(since <= now, Refusal::BadTime(format!("{} is in the future", zone.rfc3339(since))));
    ensure!(schedule.first_from(since).is_some(), has_no_slots(job));
    let fleet = FleetHistory::read_for_slots(&JobStores::of_jobs([job]), table, &job.name);
    check_answered(&fleet, job)?;
    let Some(from) = known_since(state, table, job, &fleet, now)?.map(|known| known.max(since)) else {
        let note = format!("no daemon has had {} yet, so none of its slots was due", job.name);
        return Ok(MissedSlots { notes: vec![note], ..MissedSlots::default() });
    };
    let mut slots: BTreeSet<Timestamp> = schedule.between(from, now).take(MAX_SLOTS_EXAMINED + 1).collect();
    if slots.len() > MAX_SLOTS_EXAMINED {
        bail!(Refusal::BadTime(format!(
            "{} has over {MAX_SLOTS_EXAMINED} slots since then; give a later time",
            job.name
        )));
    }
    let evidence = Evidence::gather(state, table, job, from..=now, &fleet)?;
    slots.retain(|slot| may_have_been_due(&evidence, job, *slot));
    // These may be from an earlier schedule.
    slots.extend(evidence.logged.slots.keys());

    let (mut found, mut unknown, mut expired) = (MissedSlots::default(), 0_u64, 0_u64);
    for slot in slots {
        match judge(&evidence, slot, hostname()).state {
            SlotState::Succeeded(_) | SlotState::Running(_) | SlotState::LeftToCron => {}
            SlotState::OutcomeUnknown(_) => unknown += 1,
            SlotState::Expired => expired += 1,
            SlotState::ToDo(_) if found.slots.len() == MissedSlots::LIMIT => found.over_limit += 1,
            SlotState::ToDo(state) => found.slots.push(MissedSlot { slot, local_time: zone.rfc3339(slot), state }),
        }
    }
    for (slots, why) in
        [(unknown, "claimed in the store, which cannot say with what result"), (expired, "older than history")]
    {
        if slots > 0 {
            found.notes.push(format!("left out {} {why}; `--slot TIME --again` runs one", count(slots, "slot")));
        }
    }
    Ok(found)
}

/// Since when the job has existed, on this host or in its fleet.
fn known_since(
    state: &StateDir,
    table: &Table,
    job: &Job,
    fleet: &FleetHistory,
    now: Timestamp,
) -> Result<Option<Timestamp>> {
    let logged = Evidence::gather(state, table, job, now..=now, fleet)?.accounted_for.map(|span| *span.start());
    Ok(logged
        .into_iter()
        .chain(fleet.under_each_name(&job.name).filter_map(|(_, job)| job.records.known_since()))
        .min())
}

/// Whether a slot of the present schedule that has no event of its own counts. If a daemon has dealt with its time and
/// logged nothing, the job was disabled or on another schedule. A job with `after` has no slots for a daemon to log.
fn may_have_been_due(evidence: &Evidence, job: &Job, slot: Timestamp) -> bool {
    !evidence.accounted_for.as_ref().is_some_and(|span| span.contains(&slot))
        || evidence.logged.missed_at(slot).is_some()
        || evidence.has_expired(slot)
        || !job.timing.after.is_empty()
        || evidence.in_store.iter().any(|(_, job)| job.records.claimant(slot).is_some() || job.has_expired(slot))
        || evidence.in_store.last().is_some_and(|(_, job)| job.records.is_undecided(slot))
}

/// The one past slot in the time that was typed. A slot of an earlier schedule counts if history has it.
fn find_slot(
    state: &StateDir,
    fleet: &FleetHistory,
    schedule: &JobSchedule,
    job: &Job,
    typed: &str,
) -> Result<Timestamp> {
    let (now, name) = (Timestamp::now(), &job.name);
    let span = parse_time(job, typed, now)?;
    let mut spans = vec![span];
    if let Some(Shift::Fold(again)) = span.shift {
        spans.push(TimeSpan::lasting(again, span.until.duration_since(span.from)));
    }
    let mut slots = BTreeSet::new();
    for span in spans {
        slots.extend(schedule.between(span.from, span.until - NANOSECOND).take(2));
        for name in fleet.names_of(name) {
            let logged = fleet.query(state, |history| history.due_slot_from(name, span.from))?;
            slots.extend(logged.filter(|slot| *slot < span.until));
        }
    }
    let show = |slot: Timestamp| job.timing.timezone.rfc3339(slot);
    let message = match Vec::from_iter(slots)[..] {
        [slot] if slot <= now => return Ok(slot),
        [first, ..] if first > now => format!("the slot {} of {name} is in the future", show(first)),
        [first, second, ..] => {
            format!("{name} has several slots in {typed:?}; name one, such as {} or {}", show(first), show(second))
        }
        _ => match (schedule.last_until(span.from), schedule.first_from(span.from)) {
            (None, None) => bail!(has_no_slots(job)),
            (Some(before), Some(after)) => {
                format!("{name} has no slot at {typed:?}; the nearest are {} and {}", show(before), show(after))
            }
            (Some(only), None) | (None, Some(only)) => {
                format!("{name} has no slot at {typed:?}; the nearest is {}", show(only))
            }
        },
    };
    bail!(Refusal::BadTime(message))
}

fn parse_time(job: &Job, typed: &str, now: Timestamp) -> Result<TimeSpan, Refusal> {
    if job.is_worker() {
        return Err(has_no_slots(job));
    }
    TimeSpan::parse(typed, &job.timing.timezone, now).map_err(Refusal::BadTime)
}

fn has_no_slots(job: &Job) -> Refusal {
    let why = if job.is_worker() {
        "it is a worker"
    } else if job.timing.after.is_empty() {
        "no schedule gives it a time"
    } else {
        "the jobs that it comes after share none"
    };
    Refusal::BadTime(format!("{} has no slots, since {why}", job.name))
}

fn check_answered(fleet: &FleetHistory, job: &Job) -> Result<(), Refusal> {
    match fleet.names_of(&job.name).find_map(|name| fleet.error_of(name)) {
        Some(error) => Err(Refusal::Store(format!("cannot tell which slots other hosts have run: {error}"))),
        None => Ok(()),
    }
}

fn describe(Place { run, host }: &Place) -> String {
    format!("on {host} (run={run})")
}

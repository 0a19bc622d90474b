//! What the jobs with `after` are owed, as it follows from the events of the jobs that they come after.
//!
//! This is part of the ledger, so it is saved with it and brought up to date from the log. A slot stays pending here
//! until its job has an event for it, so no crash can lose the step from one job to the next.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Event, EventKind, Name, Outcome, Reason, Skip, Table, Trigger, Upstream};

/// For each job, how many slots that succeeded are listed, and how many in all.
const MAX_SUCCESSES: usize = 32;
const MAX_SLOTS: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Chains {
    /// The jobs that have `after`, or that are named in one.
    links: BTreeMap<Name, Link>,
    /// The pending slots that the engine has not been given yet.
    #[serde(skip)]
    fresh: Vec<(Name, Timestamp)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Link {
    upstream: Vec<Name>,
    downstream: Vec<Name>,
    /// Another host may run a slot that this one has skipped.
    #[serde(default)]
    has_store: bool,
    slots: BTreeMap<Timestamp, SlotState>,
    /// A slot up to this one that is not listed counts as having succeeded.
    floor: Option<Timestamp>,
    pending: BTreeMap<Timestamp, Pending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SlotState {
    Waiting,
    /// Here or on another host.
    Started,
    Succeeded,
    /// Settled, having started or possibly started.
    Failed,
    /// Settled without starting.
    Skipped,
}

/// A slot of a job with `after` that has no event yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pending {
    /// When the last job before it was settled.
    pub due: Timestamp,
    /// Set if it is to be skipped.
    pub upstream: Option<Upstream>,
}

impl Chains {
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    /// Follows a new table, and keeps what is known of the jobs that are still in a chain.
    pub fn follow(&mut self, table: &Table) {
        // A file that cannot be read at start-up removes no job.
        let may_return = |job: &Name| table.incomplete && table.job(job).is_none();
        for (job, link) in &mut self.links {
            link.upstream.retain(|_| may_return(job));
            link.downstream.retain(may_return);
        }
        for job in table.jobs.iter().filter(|job| job.timing.enabled && !job.timing.after.is_empty()) {
            self.links.entry(job.name.clone()).or_default().upstream.clone_from(&job.timing.after);
            for upstream in &job.timing.after {
                let link = self.links.entry(upstream.clone()).or_default();
                link.downstream.push(job.name.clone());
                link.has_store = table.job(upstream).is_some_and(|upstream| upstream.has_store());
            }
        }
        // A pending slot stays until the engine has logged what became of it.
        self.links
            .retain(|_, link| !(link.upstream.is_empty() && link.downstream.is_empty() && link.pending.is_empty()));
    }

    /// For an event of this host.
    pub fn apply(&mut self, event: &Event) {
        let has_store = self.links.get(&event.job).is_some_and(|link| link.has_store);
        self.apply_for(event, |_| !has_store || matches!(event.kind, EventKind::Exit(_)));
    }

    /// For an event that speaks for the whole fleet, and may be one of this host's again.
    pub fn apply_from_fleet(&mut self, event: &Event, is_concerned: impl Fn(&Name) -> bool) {
        let state = self.links.get(&event.job).zip(event.slot).and_then(|(link, slot)| link.state(slot));
        if state != Some(SlotState::Succeeded) {
            self.apply_for(event, is_concerned);
        }
    }

    /// `is_concerned` chooses the later jobs that it is passed on to.
    fn apply_for(&mut self, event: &Event, is_concerned: impl Fn(&Name) -> bool) {
        let (Some(slot), Some(link)) = (event.slot, self.links.get_mut(&event.job)) else { return };
        let before = link.state(slot);
        let Some(state) = state_after(before, event) else { return };
        let is_skip_for_upstream = matches!(&event.kind, EventKind::Skip(skip) if skip.reason == Reason::Upstream);
        // A success may have made the slot due again while that skip was on its way into the log.
        if link.pending.get(&slot).is_some_and(|pending| !is_skip_for_upstream || pending.upstream.is_some()) {
            link.pending.remove(&slot);
        }
        link.set(slot, state);
        let upstream = match (state, &event.kind) {
            (SlotState::Waiting | SlotState::Started, _) => return,
            (SlotState::Succeeded, EventKind::Exit(exit)) if exit.outcome == Outcome::Success => None,
            (SlotState::Succeeded, _) => return,
            (SlotState::Failed | SlotState::Skipped, kind) => {
                let paused = matches!(kind, EventKind::Skip(skip)
                    if skip.reason == Reason::Paused || skip.upstream.as_ref().is_some_and(|it| it.paused));
                let (job, earlier) = (event.job.clone(), causes_of(kind));
                Some(Upstream { job, paused: paused && state == SlotState::Skipped, earlier })
            }
        };
        // Nothing after this job can have run for a slot that it has only now started for the first time.
        let is_first_attempt = matches!(&event.kind, EventKind::Exit(exit) if exit.attempt == 1);
        for job in link.downstream.clone().into_iter().filter(is_concerned) {
            self.pass_on(job, slot, Pending { due: event.time, upstream: upstream.clone() }, is_first_attempt);
        }
    }

    /// The clock has been set back to `now`. Later slots must not count as having succeeded for being old.
    pub fn follow_step_back(&mut self, now: Timestamp) {
        for link in self.links.values_mut() {
            link.floor = link.floor.map(|floor| floor.min(now));
        }
    }

    /// The pending slots that are new since the last call.
    pub fn take_fresh(&mut self) -> Vec<(Name, Timestamp, Pending)> {
        let pending = |(job, slot): (Name, Timestamp)| {
            let pending = self.links.get(&job)?.pending.get(&slot)?.clone();
            Some((job, slot, pending))
        };
        let mut fresh = std::mem::take(&mut self.fresh);
        fresh.sort_unstable_by(|one, other| (one.1, &one.0).cmp(&(other.1, &other.0)));
        fresh.dedup();
        fresh.into_iter().filter_map(pending).collect()
    }

    /// Makes every pending slot of the chosen jobs count as new.
    pub fn refresh(&mut self, is_chosen: impl Fn(&Name) -> bool) {
        let slots =
            |(job, link): (&Name, &Link)| link.pending.keys().map(|slot| (job.clone(), *slot)).collect::<Vec<_>>();
        self.fresh.extend(self.links.iter().filter(|(job, _)| is_chosen(job)).flat_map(slots));
    }

    /// Tells a job that one of those before it has been settled for a slot.
    fn pass_on(&mut self, job: Name, slot: Timestamp, news: Pending, is_first_attempt: bool) {
        let link = &self.links[&job];
        let is_pending = |to_run: bool| link.pending.get(&slot).is_some_and(|it| !to_run || it.upstream.is_none());
        let is_due = if news.upstream.is_some() {
            link.state(slot).is_none() && !is_pending(false)
        } else {
            let has_succeeded = |job: &Name| self.links[job].state(slot) == Some(SlotState::Succeeded);
            let state = if is_first_attempt { link.slots.get(&slot).copied() } else { link.state(slot) };
            matches!(state, None | Some(SlotState::Skipped))
                && !is_pending(true)
                && link.upstream.iter().all(has_succeeded)
        };
        if let Some(link) = self.links.get_mut(&job).filter(|_| is_due) {
            link.pending.insert(slot, news);
            self.fresh.push((job, slot));
        }
    }
}

impl Link {
    fn state(&self, slot: Timestamp) -> Option<SlotState> {
        self.slots.get(&slot).copied().or((Some(slot) <= self.floor).then_some(SlotState::Succeeded))
    }

    fn set(&mut self, slot: Timestamp, state: SlotState) {
        self.slots.insert(slot, state);
        let successes = self.slots.iter().rev().filter(|(_, state)| **state == SlotState::Succeeded);
        let surplus =
            (state == SlotState::Succeeded).then(|| successes.map(|(slot, _)| *slot).nth(MAX_SUCCESSES)).flatten();
        let oldest = self.slots.keys().next().copied().filter(|_| self.slots.len() > MAX_SLOTS);
        if let Some(forgotten) = surplus.or(oldest) {
            self.slots.remove(&forgotten);
            self.floor = self.floor.max(Some(forgotten));
        }
    }
}

/// The jobs that an `upstream` skip came through. Of a long chain, only the nearest and the cause are named.
fn causes_of(kind: &EventKind) -> Vec<Name> {
    const MAX_NAMED: usize = 8;
    let EventKind::Skip(Skip { upstream: Some(upstream), .. }) = kind else { return Vec::new() };
    let mut causes: Vec<Name> = upstream.causes().cloned().collect();
    if causes.len() > MAX_NAMED {
        causes.remove(MAX_NAMED - 1);
    }
    causes
}

/// None for an event that says nothing of the slot.
fn state_after(before: Option<SlotState>, event: &Event) -> Option<SlotState> {
    let has_started = matches!(before, Some(SlotState::Started | SlotState::Failed));
    let state = match &event.kind {
        EventKind::Queue { .. } | EventKind::Skip(_) if event.trigger == Trigger::Manual => return None,
        EventKind::Queue { .. } if has_started => return None,
        EventKind::Queue { .. } => SlotState::Waiting,
        EventKind::Start { .. } => SlotState::Started,
        EventKind::Exit(exit) if exit.retry_in_ms.is_some() => SlotState::Started,
        EventKind::Exit(exit) if exit.outcome == Outcome::Success => SlotState::Succeeded,
        EventKind::Exit(_) | EventKind::Missed { uncertain: true, .. } => SlotState::Failed,
        // Whoever has the slot goes on with the chain.
        EventKind::Skip(skip) if skip.reason == Reason::Claimed => {
            before.filter(|_| has_started).unwrap_or(SlotState::Started)
        }
        EventKind::Skip(_) | EventKind::Missed { .. } if has_started => SlotState::Failed,
        EventKind::Skip(_) | EventKind::Missed { .. } => SlotState::Skipped,
    };
    Some(if before == Some(SlotState::Succeeded) { SlotState::Succeeded } else { state })
}

//! The record of a job's runs in the fleet: those that are not settled, and how far the others are accounted for.
//!
//! Each slot up to `through` is listed here, lies in one of the `gaps`, or has become a [`SettledRun`]. The events keep
//! the times of their own hosts. Every other time is on the store's clock.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::format::{Record, days_after};
use super::job::KEEP_JOB_SECONDS;
use crate::model::{Event, EventKind, Holder, Name, RunId, Trigger};

/// The `keep_until` of each record that has something left to settle or send, by which hosts find those records.
pub const WHILE_UNSETTLED: i64 = 999_999_999_999;
/// How many settled runs of a job are kept.
pub const MAX_SETTLED_RUNS: u64 = 1000;
/// Of a run with more events, those in the middle are dropped.
const MAX_EVENTS: usize = 24;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunsRecord {
    /// When a daemon first had the job.
    pub since: Option<Timestamp>,
    /// The names that deploys have given the same job before or since.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub other_names: BTreeSet<Name>,
    pub through: Option<Timestamp>,
    /// The [`crate::model::Job::schedule_hash`] that `through` belongs to.
    pub schedule: u32,
    /// The table's `keep_history`.
    pub keep: Option<Duration>,
    /// How many runs have been settled, which is the number of the next.
    pub settled: u64,
    pub unsettled: Vec<UnsettledRun>,
    pub gaps: Vec<Gap>,
    /// The latest ends of runs and the latest slots settled, so that neither is recorded twice.
    pub recent_ends: Vec<RecentEnd>,
    pub recent_slots: Vec<RecentSlot>,
    /// The first and last slots of the latest `missed` events, so that no host that comes back starts one of them.
    pub recent_missed: Vec<(Timestamp, Timestamp)>,
    /// When the latest run that succeeded began and ended.
    pub last_success: Option<(Timestamp, Timestamp)>,
    /// When the latest run that failed ended.
    pub last_failure: Option<Timestamp>,
    /// The events that the rules for alerts have yet to see, with their times on the store's clock.
    pub unjudged: Vec<Event>,
    /// What those rules remember of the job. It is theirs to read.
    #[serde(skip_serializing_if = "serde_json::Value::is_null")]
    pub trouble: serde_json::Value,
    pub unsent: Vec<UnsentAlert>,
}

/// A slot that is owed or running, with all its attempts on any hosts. A run with no slot has one too.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct UnsettledRun {
    /// The run that has it now, or had it last.
    pub run: RunId,
    pub trigger: Trigger,
    pub slot: Option<Timestamp>,
    /// The attempt that is running, or else the next.
    pub attempt: u32,
    pub state: RunState,
    pub events: Vec<Event>,
    /// How it is settled unless some host starts it.
    pub skip: Option<Box<Event>>,
    /// An attempt that was taken for lost has turned out to have succeeded, so none is owed after the present one.
    pub has_succeeded: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Running(RunningState),
    /// Any host may start it from `not_before` to `until`.
    Owed {
        not_before: Timestamp,
        until: Timestamp,
        settle_at: Timestamp,
    },
    /// A host has skipped it. Another may be about to start it.
    Skipped {
        settle_at: Timestamp,
    },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RunningState {
    pub holder: Holder,
    /// It tells one grant from the next, since a run that was given back keeps its id.
    pub fence: u64,
    pub expires: Timestamp,
    pub lease: Duration,
    /// If the attempt is lost: after what delay the next is owed, and for how long.
    pub retry: Option<(Duration, Duration)>,
    /// `solocron stop` has asked for its end.
    pub must_stop: bool,
}

/// Slots that no host had spoken for when a host looked. Those that none speaks for by `settle_at` are missed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub after: Timestamp,
    pub last: Timestamp,
    pub schedule: u32,
    /// Those that have been spoken for since.
    pub except: Vec<Timestamp>,
    pub found_at: Timestamp,
    pub settle_at: Timestamp,
    pub cause: GapCause,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapCause {
    #[default]
    NoHost,
    /// A host could not reach the store, and has had an alert for that.
    StoreDown,
    /// A host may have run them under `on_store_down = "run"`, just before a power cut.
    Uncertain,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RecentEnd {
    pub run: RunId,
    pub attempt: u32,
    pub is_lost: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RecentSlot {
    pub slot: Timestamp,
    pub was_stopped: bool,
}

/// An alert that one daemon is delivering. Another takes it over if that daemon falls silent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct UnsentAlert {
    pub id: u64,
    pub sender: u64,
    pub expires: Timestamp,
    pub notifications: serde_json::Value,
}

/// A run in the fleet's history. It is written once, and the run [`MAX_SETTLED_RUNS`] later takes its place.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SettledRun {
    pub number: u64,
    /// In order. After an interruption, they can be of several runs and hosts.
    pub events: Vec<Event>,
    /// What `store_output` keeps, which is stored under a name of its own.
    #[serde(skip)]
    pub output: Option<Vec<u8>>,
}

impl Record for RunsRecord {
    const KIND: &str = "runs";

    fn keep_until(&self, now: Timestamp) -> i64 {
        if self.is_settled() { days_after(now.as_second() + KEEP_JOB_SECONDS) } else { WHILE_UNSETTLED }
    }
}

impl Record for SettledRun {
    const KIND: &str = "run";

    /// The job's [`RunsRecord::keep`] is added to this.
    fn keep_until(&self, now: Timestamp) -> i64 {
        now.as_second()
    }
}

impl RunsRecord {
    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty() && self.gaps.is_empty() && self.unjudged.is_empty() && self.unsent.is_empty()
    }

    /// Notes in both records that two names are one job, for longer than the record of its command lasts.
    pub fn link(&mut self, name: &Name, former: &mut Self, former_name: &Name) {
        self.other_names.extend(former.other_names.iter().chain([former_name]).filter(|it| *it != name).cloned());
        former.other_names.insert(name.clone());
    }

    /// The position of the entry that this run is running under.
    pub fn held_by(&self, run: RunId) -> Option<usize> {
        self.unsettled.iter().position(|entry| entry.run == run && entry.running().is_some())
    }

    /// The position of a slot's entry. A manual run has an entry of its own.
    pub fn of_slot(&self, slot: Timestamp) -> Option<usize> {
        self.unsettled.iter().position(|entry| entry.slot == Some(slot) && entry.trigger != Trigger::Manual)
    }

    /// The numbers of the settled runs that may still be in the store.
    pub fn kept_numbers(&self) -> std::ops::Range<u64> {
        self.settled.saturating_sub(MAX_SETTLED_RUNS)..self.settled
    }
}

impl UnsettledRun {
    pub fn running(&self) -> Option<&RunningState> {
        if let RunState::Running(running) = &self.state { Some(running) } else { None }
    }

    /// Adds an event, and returns whether it was new.
    pub fn add_event(&mut self, event: &Event) -> bool {
        if self.events.contains(event) {
            return false;
        }
        if self.events.len() >= MAX_EVENTS {
            self.events.remove(MAX_EVENTS / 4);
        }
        self.events.push(event.clone());
        true
    }

    /// Whether its present attempt is known to have started its command.
    pub fn has_started(&self) -> bool {
        self.events
            .iter()
            .any(|event| matches!(event.kind, EventKind::Start { attempt, .. } if attempt == self.attempt))
    }

    pub fn last_exit(&self) -> Option<&Event> {
        self.events.iter().rfind(|event| matches!(event.kind, EventKind::Exit(_)))
    }
}

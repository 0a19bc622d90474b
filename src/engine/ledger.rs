//! What the daemon must remember across a restart: how far each job's slots are accounted for, and which runs have
//! started without an exit.
//!
//! The ledger is saved only now and then. Applying the events logged since brings it up to date, so a tick costs no
//! write beyond its events, and no crash can set the ledger against the log.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Blocked, Event, Name, RunId, Trigger, What};
use crate::sys::proc::ProcessId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The boot for which `@reboot` jobs have run.
    pub(super) boot: Option<u32>,
    /// The wall time at which slots were last looked for.
    pub(super) clock: Timestamp,
    pub(super) accounts: BTreeMap<Name, Account>,
    /// Slots that fell due and have no start or skip yet.
    pub(super) unsettled: BTreeSet<(Name, Timestamp)>,
    open: BTreeMap<RunId, OpenRun>,
    /// The first and last slots of events that the saved ledger had not reached. Recovery empties it.
    #[serde(skip)]
    pub(super) replayed: BTreeMap<Name, Vec<(Timestamp, Timestamp)>>,
    #[serde(skip)]
    pub(super) recovered: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Account {
    /// None for a job that no daemon has scheduled yet.
    pub slots: Option<SlotAccount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_exit: Option<Box<Event>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<Box<Blocked>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SlotAccount {
    /// When the job entered the table.
    pub since: Timestamp,
    /// Every slot up to this instant has fallen due.
    pub through: Timestamp,
    /// A hash of the schedules and their zone.
    pub schedule: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewound: Option<Box<Rewound>>,
}

/// The clock was set back by over a minute, from `high`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Rewound {
    pub high: Timestamp,
    /// By so much that fixed-time slots come again too.
    pub far: bool,
}

/// A run whose last event has not been logged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenRun {
    /// The start of its latest attempt.
    pub start: Event,
    pub pid: i32,
    pub runner: ProcessId,
}

impl Ledger {
    /// Takes in an event. For a skip, returns the series of skips that it extends.
    pub fn apply(&mut self, event: &Event) -> Option<&Blocked> {
        self.settle(event);
        match &event.what {
            What::Start { pid, runner, .. } => {
                drop(self.open.insert(event.run, OpenRun { start: event.clone(), pid: *pid, runner: *runner }))
            }
            What::Exit(_) if event.what.is_final() => drop(self.open.remove(&event.run)),
            _ => {}
        }
        if !event.is_about_job() {
            return None;
        }
        let account = match self.recovered {
            true => self.accounts.get_mut(&event.job)?,
            false => self.accounts.entry(event.job.clone()).or_default(),
        };
        if let What::Exit(_) = event.what {
            account.last_exit = Some(Box::new(event.clone()));
        }
        Blocked::follow(&mut account.blocked, event)
    }

    fn settle(&mut self, event: &Event) {
        let (first, last) = match (&event.what, event.slot) {
            (What::Missed { first, last, .. }, _) => (*first, *last),
            (_, Some(slot)) => (slot, slot),
            (_, None) => return,
        };
        let was_unsettled = match event.what {
            What::Queue { .. } => !self.unsettled.insert((event.job.clone(), first)),
            _ => self.unsettled.remove(&(event.job.clone(), first)),
        };
        // Only a slot that the ledger has not heard of moves a mark. One that it knows may be from before a step back.
        let is_news = !was_unsettled && !self.open.contains_key(&event.run);
        if !self.recovered && is_news && event.trigger != Trigger::Boot {
            self.replayed.entry(event.job.clone()).or_default().push((first, last));
            self.clock = self.clock.max(last);
        }
    }

    pub fn open_runs(&self) -> &BTreeMap<RunId, OpenRun> {
        &self.open
    }

    /// Takes in a run's last event from a witness other than the log, whose file may have been deleted unread.
    pub fn close(&mut self, last: &Event) {
        self.settle(last);
        self.open.remove(&last.run);
    }
}

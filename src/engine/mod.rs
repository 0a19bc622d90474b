//! The decisions: given the time and an input, what is to be started, stopped and logged.
//!
//! The engine reads no clock, file or random source, so a simulation can drive it through any failure. The `agenda`
//! says when slots are due, the `registry` decides which runs start, and the `ledger` is what survives a restart.

mod agenda;
mod context;
mod interface;
mod ledger;
mod lock_queue;
mod registry;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use agenda::{Agenda, Due};
use context::Context;
use jiff::Timestamp;

use crate::model::{EventKind, Job, Name, Pause, Reason, RunId, RunSpec, Table, Trigger};
use crate::schedule::Slots;
pub use interface::{Action, Input, Now, Wake};
pub use ledger::{Ledger, OpenRun};
pub use registry::{Phase, Registry};

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Before [`Input::Start`].
    Recovering,
    Running,
    /// After [`Input::Shutdown`].
    Stopping,
}

pub struct Engine {
    stage: Stage,
    context: Context,
    agenda: Agenda,
    registry: Registry,
    pauses: BTreeMap<Name, Pause>,
    random: fastrand::Rng,
}

impl Engine {
    pub fn new(table: Arc<Table>, ledger: Ledger, host: &str, random: fastrand::Rng) -> Self {
        let now = Now { wall: Timestamp::UNIX_EPOCH, uptime: Duration::ZERO };
        Self {
            stage: Stage::Recovering,
            context: Context { table, host: host.to_owned(), now, actions: Vec::new() },
            agenda: Agenda::new(ledger),
            registry: Registry::default(),
            pauses: BTreeMap::new(),
            random,
        }
    }

    pub fn step(&mut self, now: Now, input: Input) -> Vec<Action> {
        self.context.now = now;
        let context = &mut self.context;
        match input {
            Input::Start { boot } => {
                self.stage = Stage::Running;
                let due = self.agenda.recover(context, boot);
                self.dispatch(due);
            }
            Input::Tick => {
                self.registry.expire_timers(context);
                self.dispatch_due_slots();
            }
            Input::Table(table) => self.change_table(table),
            Input::Pauses(pauses) => self.change_pauses(pauses),
            Input::Run(spec) => self.admit(spec),
            Input::FleetRan(job, slot) if self.stage == Stage::Running => {
                let due = self.agenda.catch_up_with_fleet(context, &job, slot);
                self.dispatch(due);
            }
            Input::FleetRan(..) => {}
            Input::Waiting(run, holder) => self.registry.set_phase(context, run, Phase::Waiting(holder)),
            Input::Holding(run, holder) => self.registry.set_phase(context, run, Phase::Running(holder)),
            Input::Ended(run) => self.registry.end(context, run),
            Input::Adopt { spec, lock, fingerprints, holder } => {
                let run = spec.run;
                self.registry.adopt(spec, lock, fingerprints, holder);
                self.registry.follow_jobs(context, &self.agenda.ledger, &[run]);
            }
            Input::Stop(run, mode) => self.registry.stop(context, run, mode),
            Input::Shutdown => {
                self.advance_marks();
                self.stage = Stage::Stopping;
                self.agenda.clear();
                self.registry.cancel_waiting(&mut self.context, Reason::Cancelled, |_| true);
            }
        }
        std::mem::take(&mut self.context.actions)
    }

    /// When the engine next needs an [`Input::Tick`].
    pub fn wake(&mut self) -> Wake {
        Wake { wall: self.agenda.next_due(&self.context), uptime: self.registry.next_timer() }
    }

    /// Notes in the ledger that no slot is owed up to the last tick. Call it before the ledger is saved.
    pub fn advance_marks(&mut self) {
        if self.stage == Stage::Running {
            self.agenda.advance_marks(&self.context);
        }
    }

    /// Notes that the daemon is ending in order, so that the slots of its downtime certainly did not start. Call it
    /// after [`Input::Shutdown`], before the ledger is saved for the last time.
    pub fn note_clean_stop(&mut self) {
        self.agenda.ledger.stopped_cleanly = self.stage == Stage::Stopping;
    }

    pub fn new_run(&mut self) -> RunId {
        RunId::random(&mut self.random)
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.context.table
    }

    pub fn host(&self) -> &str {
        &self.context.host
    }

    pub fn pauses(&self) -> &BTreeMap<Name, Pause> {
        &self.pauses
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Every run that is owed and has not started its next attempt, with its job, in the order in which they fell due.
    /// Before [`Input::Start`], these are the runs that the next daemon will take up.
    pub fn waiting(&self, _now: Now) -> Vec<(Name, crate::model::WaitingRun)> {
        let waiting = |spec: &RunSpec| crate::model::WaitingRun {
            run: spec.run,
            trigger: spec.trigger,
            slot: spec.slot,
            wait: Default::default(),
            holder: None,
            until: None,
        };
        self.registry
            .all()
            .filter(|spec| !self.registry.is_running(spec.run))
            .map(|spec| (spec.job.clone(), waiting(spec)))
            .collect()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.agenda.ledger
    }

    /// For the caller to apply each event to, once the event has been logged.
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.agenda.ledger
    }

    /// The first instant after `after` at which jobs are due, and those jobs.
    pub fn due_after(&self, after: Timestamp) -> Option<(Timestamp, impl ExactSizeIterator<Item = &Arc<Job>>)> {
        self.agenda.due_after(&self.context.table, after)
    }

    /// Whether a job that fell due now would be launched at once.
    pub fn is_idle(&self, job: &Job) -> bool {
        self.stage == Stage::Running && self.registry.is_free(&job.lock) && !self.is_paused(&job.name)
    }

    pub fn is_paused(&self, job: &Name) -> bool {
        self.pauses.get(job).is_some_and(|pause| pause.is_active_at(self.context.now.wall))
    }

    fn dispatch_due_slots(&mut self) {
        if self.stage == Stage::Running {
            let due = self.agenda.take_due(&self.context);
            self.dispatch(due);
        }
    }

    /// Acts on what the agenda has found.
    fn dispatch(&mut self, mut found: Vec<Due>) {
        self.doubt_running_slots(&mut found);
        for due in found {
            match due {
                Due::Slot { job, trigger, slot, recurs } => {
                    let spec = RunSpec { recurs, ..self.spec_for(job, trigger, slot) };
                    if self.is_paused(&spec.job) {
                        self.context.log(&spec, EventKind::skip(Reason::Paused, None));
                    } else {
                        self.admit(spec);
                    }
                }
                Due::Missed { job, slots: Slots { count, first, last }, uncertain } => {
                    let spec = self.spec_for(job, Trigger::Schedule, last);
                    self.context.log(&spec, EventKind::Missed { count, first, last, uncertain });
                }
                Due::Checkpoint => self.context.actions.push(Action::Checkpoint),
            }
        }
    }

    /// A run of the last daemon can be running while its `start` still waits for the disk.
    fn doubt_running_slots(&self, found: &mut [Due]) {
        let running: LazyCell<BTreeSet<_>, _> = LazyCell::new(|| {
            self.registry.launched().filter_map(|(spec, _)| Some((spec.job.clone(), spec.slot?))).collect()
        });
        for due in found {
            if let Due::Missed { job, slots, uncertain } = due {
                *uncertain |= running.range((job.clone(), slots.first)..=(job.clone(), slots.last)).next().is_some();
            }
        }
    }

    fn spec_for(&mut self, job: Name, trigger: Trigger, slot: Timestamp) -> RunSpec {
        RunSpec { slot: Some(slot), ..RunSpec::on_request(self.new_run(), job, trigger, self.context.now.uptime, None) }
    }

    /// Passes a run to the registry, unless its job is gone or disabled, or the daemon is stopping.
    fn admit(&mut self, spec: RunSpec) {
        let may_run = |job: &&Arc<Job>| job.timing.enabled || spec.trigger == Trigger::Manual;
        match self.context.table.job(&spec.job).filter(may_run).cloned() {
            Some(job) if self.stage != Stage::Stopping => self.registry.admit(&mut self.context, job, spec),
            _ => self.context.log(&spec, EventKind::skip(Reason::Cancelled, None)),
        }
    }

    fn change_table(&mut self, table: Arc<Table>) {
        // The slots up to now belong to the old table.
        self.dispatch_due_slots();
        self.advance_marks();
        let previous = std::mem::replace(&mut self.context.table, table);
        if self.stage == Stage::Running {
            self.agenda.change_table(&self.context, &previous);
            self.context.actions.push(Action::Checkpoint);
        }
        for displaced in self.registry.change_table(&mut self.context, &self.agenda.ledger) {
            self.admit(displaced);
        }
    }

    fn change_pauses(&mut self, pauses: BTreeMap<Name, Pause>) {
        self.pauses = pauses;
        let paused: HashSet<Name> = self.pauses.keys().filter(|job| self.is_paused(job)).cloned().collect();
        let is_paused = |spec: &RunSpec| spec.trigger != Trigger::Manual && paused.contains(&spec.job);
        self.registry.cancel_waiting(&mut self.context, Reason::Paused, is_paused);
    }
}

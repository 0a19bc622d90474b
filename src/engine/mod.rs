//! The decisions: given the time and an input, what is to be started, stopped and logged.
//!
//! The engine reads no clock, file or random source, so a simulation can drive it through any failure. The `agenda`
//! says when slots are due, `admission` decides which runs start and why the others wait, the `registry` has both
//! kinds, and the `ledger` is what survives a restart.

mod active;
mod admission;
mod agenda;
mod chains;
mod context;
mod dispatch;
mod interface;
mod ledger;
mod owed;
mod registry;
mod wait_list;
mod workers;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

pub use active::Phase;
use agenda::Agenda;
use context::{Context, Stage};
use dispatch::Dispatch;
pub use interface::{Action, Input, Now, OwedSlot, Wake};
use jiff::Timestamp;
pub use ledger::{Ledger, OpenRun};
use owed::Owed;
pub use registry::Registry;
use wait_list::Place;
use workers::Workers;

use crate::model::{
    EventKind, FleetPause, Holder, Job, Name, Pause, Reason, RunId, RunSpec, StopMode, Table, Trigger, Wait, WaitingRun,
};

pub struct Engine {
    context: Context,
    agenda: Agenda,
    registry: Registry,
    workers: Workers,
    /// The runs that someone has asked to stop. No further attempt of theirs is owed.
    stopped: HashSet<RunId>,
    /// The runs that were asked for before [`Input::Start`].
    early_requests: Vec<RunSpec>,
    random: fastrand::Rng,
}

impl Engine {
    pub fn new(table: Arc<Table>, mut ledger: Ledger, host: &str, random: fastrand::Rng) -> Self {
        ledger.follow_renames(&table);
        let now = Now { wall: Timestamp::UNIX_EPOCH, uptime: Duration::ZERO };
        let context = Context {
            stage: Stage::Recovering,
            is_booting: false,
            pauses: BTreeMap::new(),
            fleet_pause: None,
            table,
            host: host.to_owned(),
            now,
            actions: Vec::new(),
        };
        let (agenda, registry, workers) = (Agenda::new(ledger), Registry::default(), Workers::default());
        Self { context, agenda, registry, workers, stopped: HashSet::new(), early_requests: Vec::new(), random }
    }

    pub fn step(&mut self, now: Now, input: Input) -> Vec<Action> {
        self.context.now = now;
        let (context, ledger, registry) = (&mut self.context, &self.agenda.ledger, &mut self.registry);
        let is_running = context.stage == Stage::Running;
        match input {
            Input::Start { boot } => self.start(boot),
            Input::Booting(is_booting) => {
                context.is_booting = is_booting;
                registry.decide_at(context, ledger, &Place::Boot);
            }
            Input::LogRead if is_running => self.follow_log(),
            Input::Tick => {
                registry.expire_timers(context, ledger);
                self.dispatch_due_slots();
            }
            Input::Table(table) => self.change_table(table),
            Input::Pauses(pauses) => {
                // Their file follows an edit a moment after the table.
                context.pauses = under_present_names(ledger, pauses);
                self.follow_pauses();
            }
            Input::FleetPause(pause) => {
                context.fleet_pause = pause;
                self.follow_pauses();
            }
            // Until then the registry lacks the runs of the last daemon.
            Input::Run(spec) if context.stage == Stage::Recovering => self.early_requests.push(spec),
            Input::Run(spec) => registry.admit(context, ledger, spec),
            Input::FleetRan(job, slot) if is_running => {
                let due = self.agenda.catch_up_with_fleet(&self.context, &job, slot);
                self.dispatch().due(due, false);
            }
            Input::FleetOwes(slots) if is_running => self.dispatch().take_up(slots),
            Input::FleetSettled { events, since } if is_running => {
                self.agenda.ledger.apply_from_fleet(&events, &since);
                let chained = self.agenda.ledger.chains.take_fresh();
                self.dispatch().chained(chained, true);
            }
            Input::Retry(run) if is_running => self.retry(run),
            Input::LogRead
            | Input::FleetRan(..)
            | Input::FleetOwes(_)
            | Input::FleetSettled { .. }
            | Input::Retry(_) => {}
            Input::NotNeeded(run, skip) => drop(registry.skip_waiting(context, run, skip)),
            Input::Waiting(run, holder) => {
                registry.note_queue_logged(run);
                registry.set_phase(context, ledger, run, Phase::Waiting(Wait::Lock, holder));
            }
            Input::Delayed(run, wait, holder) => registry.set_phase(context, ledger, run, Phase::Waiting(wait, holder)),
            Input::Holding(run, holder) => registry.set_phase(context, ledger, run, Phase::Running(holder)),
            Input::Blocked { run, wait, holder, queued } => self.take_back(run, (wait, holder), queued),
            Input::Ended(run) => self.end(run),
            Input::Adopt { spec, lock, fingerprints, holder } => {
                let (run, is_worker) = (spec.run, spec.trigger == Trigger::Always);
                registry.adopt(spec, lock, fingerprints, holder);
                registry.active.follow_jobs(context, ledger, &[run]);
                if is_worker && is_running {
                    self.follow_workers();
                }
            }
            Input::Stop(run, mode) => self.stop(run, mode),
            Input::Shutdown => {
                self.advance_marks();
                self.context.stage = Stage::Stopping;
                self.agenda.clear();
                let in_runner = |_: &Context, spec: &RunSpec| {
                    Some(if spec.is_owed() { StopMode::Leave } else { StopMode::IfWaiting })
                };
                self.registry.reconsider(&mut self.context, &self.agenda.ledger, |_| true, in_runner);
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
        if self.context.stage == Stage::Running {
            self.agenda.advance_marks(&self.context);
        }
    }

    /// Notes that the daemon is ending in order, so that the slots of its downtime certainly did not start. Call it
    /// after [`Input::Shutdown`], before the ledger is saved for the last time.
    pub fn note_clean_stop(&mut self) {
        self.agenda.ledger.stopped_cleanly = self.context.stage == Stage::Stopping;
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
        &self.context.pauses
    }

    pub fn fleet_pause(&self) -> Option<&FleetPause> {
        self.context.fleet_pause.as_ref()
    }

    /// The pause that holds a job on this host, which may be the fleet's.
    pub fn pause_at(&self, job: &Name, now: Timestamp) -> Option<&Pause> {
        self.context.pause_at(job, now)
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Every run that is owed and has not started its next attempt, with its job, in the order in which they fell due.
    /// Before [`Input::Start`], these are the runs that the next daemon will take up.
    pub fn waiting(&self, now: Now) -> Vec<(Name, WaitingRun)> {
        let Context { stage, is_booting, table, host, .. } = &self.context;
        let (pauses, actions) = (BTreeMap::new(), Vec::new());
        let context = Context {
            stage: *stage,
            is_booting: *is_booting,
            pauses,
            fleet_pause: None,
            table: table.clone(),
            host: host.clone(),
            now,
            actions,
        };
        let ledger = self.ledger();
        // While a daemon runs, a run that is queued is in its registry, or has just left it.
        let is_listed = |run: RunId| self.registry.contains(run) && !self.registry.is_running(run);
        let mut in_log: Vec<_> = ledger.owed().filter(|event| !is_listed(event.run)).collect();
        in_log.retain(|event| *stage != Stage::Running || matches!(event.kind, EventKind::Exit(_)));
        in_log.sort_by_key(|event| event.time);
        let in_log =
            in_log.into_iter().filter_map(|event| Some((event.job.clone(), Owed::of(&context, event)?.describe())));
        let mut unstarted = self.registry.unstarted(&context, ledger);
        unstarted.sort_unstable_by_key(|(order, ..)| *order);
        in_log.chain(unstarted.into_iter().map(|(_, job, run)| (job, run))).collect()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.agenda.ledger
    }

    /// For the caller to apply each event to, once the event has been logged.
    pub fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.agenda.ledger
    }

    /// The first instant after `after` at which jobs are due, and those jobs.
    pub fn due_after(&self, after: Timestamp) -> Option<(Timestamp, impl Iterator<Item = &Arc<Job>>)> {
        self.agenda.due_after(&self.context.table, after)
    }

    /// Whether a job that fell due now would be launched at once.
    pub fn is_idle(&self, job: &Job) -> bool {
        self.context.stage == Stage::Running
            && self.registry.has_room_for(&self.context, job)
            && !self.is_paused(&job.name)
            // Another host may get its slot.
            && !job.has_store()
    }

    pub fn is_paused(&self, job: &Name) -> bool {
        self.context.pause_of(job).is_some()
    }

    fn dispatch(&mut self) -> Dispatch<'_> {
        Dispatch {
            context: &mut self.context,
            ledger: &self.agenda.ledger,
            registry: &mut self.registry,
            random: &mut self.random,
        }
    }

    fn start(&mut self, boot: u32) {
        self.context.stage = Stage::Running;
        let due = self.agenda.recover(&self.context, boot);
        let (early, slots) = due.into_iter().partition(|due| !matches!(due, agenda::Due::Slot { .. }));
        self.dispatch().due(early, true);
        // What was owed goes before what has fallen due since.
        self.dispatch().resume_queued();
        let chained = self.agenda.ledger.chains.take_fresh();
        self.dispatch().chained(chained, true);
        self.dispatch().due(slots, true);
        for spec in std::mem::take(&mut self.early_requests) {
            self.registry.admit(&mut self.context, &self.agenda.ledger, spec);
        }
        self.follow_workers();
    }

    fn follow_pauses(&mut self) {
        let (context, ledger, registry) = (&mut self.context, &self.agenda.ledger, &mut self.registry);
        let in_runner = |context: &Context, spec: &RunSpec| context.skip_if_paused(spec).map(|_| StopMode::Pause);
        let paused: HashSet<Name> =
            registry.waiting().map(|spec| &spec.job).filter(|job| context.pause_of(job).is_some()).cloned().collect();
        registry.reconsider(context, ledger, |spec| paused.contains(&spec.job), in_runner);
        registry.decide_at(context, ledger, &Place::Pause);
    }

    fn follow_log(&mut self) {
        for run in &self.agenda.ledger.overtaken {
            self.registry.skip_waiting(&mut self.context, *run, EventKind::skip(Reason::Claimed, None));
        }
        let chained = self.agenda.ledger.chains.take_fresh();
        self.dispatch().chained(chained, false);
        self.stopped.retain(|run| self.registry.contains(*run) || self.agenda.ledger.open_runs().contains_key(run));
    }

    fn dispatch_due_slots(&mut self) {
        if self.context.stage == Stage::Running {
            let due = self.agenda.take_due(&self.context);
            self.dispatch().due(due, false);
        }
    }

    fn retry(&mut self, run: RunId) {
        let Some(event) = self.agenda.ledger.owed_run(run).filter(|_| !self.registry.contains(run)).cloned() else {
            return;
        };
        if self.stopped.contains(&run) {
            self.context.log(&RunSpec::of(&event, Duration::ZERO), EventKind::stopped());
        } else {
            self.dispatch().resume(&event);
        }
    }

    fn take_back(&mut self, run: RunId, cause: (Wait, Option<Holder>), queued: bool) {
        match self.registry.spec(run).filter(|_| self.stopped.contains(&run)).cloned() {
            // A worker is never skipped, and is started anew.
            Some(spec) if spec.trigger == Trigger::Always => self.end(run),
            Some(spec) => {
                self.context.log(&spec, EventKind::stopped());
                self.end(run);
            }
            None => self.registry.take_back(&mut self.context, &self.agenda.ledger, run, cause, queued),
        }
    }

    fn end(&mut self, run: RunId) {
        let (context, ledger, registry) = (&mut self.context, &self.agenda.ledger, &mut self.registry);
        if let Some(ended) = registry.end(context, ledger, run) {
            self.workers.restart(Dispatch { context, ledger, registry, random: &mut self.random }, &ended);
        }
    }

    /// Stops a run that has been launched, or skips one that has not.
    fn stop(&mut self, run: RunId, mode: StopMode) {
        if let Some(owed) = self.agenda.ledger.owed_run(run).filter(|_| !self.registry.contains(run)) {
            // It is between two runners, or has been left for the next daemon.
            self.context.log(&RunSpec::of(owed, Duration::ZERO), EventKind::stopped());
        } else if !self.registry.skip_waiting(&mut self.context, run, EventKind::stopped()) {
            self.stopped.insert(run);
            self.context.actions.extend(self.registry.contains(run).then_some(Action::Stop(run, mode)));
        }
    }

    /// Follows a new table, and leaves running runs alone, unless they are those of workers that it no longer has.
    fn change_table(&mut self, table: Arc<Table>) {
        // The slots up to now belong to the old table.
        self.dispatch_due_slots();
        self.advance_marks();
        self.agenda.ledger.forget_unused_names(self.registry.all().map(|spec| &spec.job));
        self.agenda.ledger.follow_renames(&table);
        self.context.pauses = under_present_names(&self.agenda.ledger, std::mem::take(&mut self.context.pauses));
        let previous = std::mem::replace(&mut self.context.table, table);
        if self.context.stage == Stage::Running {
            self.agenda.change_table(&self.context, &previous);
            self.context.actions.push(Action::Checkpoint);
        }
        let (context, ledger, registry) = (&mut self.context, &self.agenda.ledger, &mut self.registry);
        registry.active.follow_jobs(context, ledger, &registry.active.ids(|_| true));
        let in_runner = |context: &Context, spec: &RunSpec| match context.table.job(&spec.job) {
            None if spec.is_owed() && ledger.successor(&context.table, &spec.job).is_some() => Some(StopMode::Leave),
            None => Some(StopMode::IfWaiting),
            // Its runner has the job as it was. The run comes back, and is decided on anew.
            Some(job)
                if spec.trigger != Trigger::Manual && !previous.job(&spec.job).is_some_and(|was| was.same_as(job)) =>
            {
                Some(StopMode::Leave)
            }
            Some(_) => None,
        };
        registry.reconsider(context, ledger, |_| true, in_runner);
        if context.stage == Stage::Running {
            // A file that could not be read at start-up may have been fixed.
            if previous.incomplete {
                self.dispatch().resume_returned(&previous);
                self.agenda.ledger.chains.refresh(|job| previous.job(job).is_none());
                let chained = self.agenda.ledger.chains.take_fresh();
                self.dispatch().chained(chained, true);
            }
            // A job that has returned owes slots, and the checkpoint would move its mark past them.
            self.dispatch_due_slots();
            self.follow_workers();
        }
    }

    fn follow_workers(&mut self) {
        let (context, ledger, registry) = (&mut self.context, &self.agenda.ledger, &mut self.registry);
        self.workers.follow_table(Dispatch { context, ledger, registry, random: &mut self.random });
    }
}

fn under_present_names(ledger: &Ledger, pauses: BTreeMap<Name, Pause>) -> BTreeMap<Name, Pause> {
    pauses.into_iter().map(|(job, pause)| (ledger.present_name(&job).clone(), pause)).collect()
}

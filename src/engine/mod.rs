//! The decisions: given the time and an input, what is to be started, stopped and logged.
//!
//! The engine reads no clock, file or random source, so a simulation can drive the real thing through any mishap.
//! `agenda` says when slots fall due, `lines` decides who runs, and the `ledger` remembers across restarts.

mod agenda;
mod ledger;
mod lines;
mod status;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
pub use ledger::{Ledger, OpenRun};
use lines::{Line, Live, Phase};

use crate::model::{Event, Halt, Holder, Job, Name, Pause, RunId, RunSpec, Table, What};

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall: Timestamp,
    /// Time since boot, which steps of the wall clock do not move.
    pub uptime: Duration,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// The daemon is ready. This accounts for the time it was down. `boot` names the boot of the machine or container.
    Start {
        boot: u32,
    },
    /// An alarm rang, or the clock was stepped.
    Tick,
    Table(Arc<Table>),
    Pauses(BTreeMap<Name, Pause>),
    /// Someone asks for a run now.
    Run(RunSpec),
    /// The fleet last started this job at this slot, which matters if the job catches up and this host is new.
    FleetRan(Name, Timestamp),
    /// A runner found its lock taken by someone outside the registry, and waits.
    Waiting(RunId, Holder),
    Holding(RunId, Holder),
    /// The run is over, and its lock is free.
    Ended(RunId),
    /// A run from before this daemon is still going. `lock` is None under `overlap = "allow"`.
    Adopt {
        spec: RunSpec,
        lock: Option<Name>,
        kin: Vec<u64>,
        holder: Holder,
    },
    Halt(RunId, Halt),
    /// Start nothing more, and turn away what is queued.
    Shutdown,
}

#[derive(Clone, Debug)]
pub enum Action {
    Launch(Arc<Job>, RunSpec),
    Halt(RunId, Halt),
    Log(Event),
    /// Save the ledger before the next action: the log alone could not rebuild what has just changed in it.
    Checkpoint,
}

/// When the engine next needs a `Tick`, on either clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wake {
    pub wall: Option<Timestamp>,
    pub uptime: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Recovering,
    Running,
    Stopping,
}

pub struct Engine {
    table: Arc<Table>,
    pub ledger: Ledger,
    pauses: BTreeMap<Name, Pause>,
    host: String,
    random: fastrand::Rng,
    stage: Stage,
    now: Now,
    /// For each instant, the jobs that are next due then, by their place in the table.
    agenda: BTreeMap<Timestamp, Vec<u32>>,
    /// Jobs that have just fired. Their next slot is worked out after they have been launched.
    unplanned: Vec<u32>,
    /// The run registry.
    runs: HashMap<RunId, Live>,
    lines: HashMap<Name, Line>,
    timers: BTreeSet<(Duration, Name)>,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(table: Arc<Table>, ledger: Ledger, host: &str, random: fastrand::Rng) -> Self {
        Self {
            table,
            ledger,
            pauses: BTreeMap::new(),
            host: host.to_owned(),
            random,
            stage: Stage::Recovering,
            now: Now { wall: Timestamp::UNIX_EPOCH, uptime: Duration::ZERO },
            agenda: BTreeMap::new(),
            unplanned: Vec::new(),
            runs: HashMap::new(),
            lines: HashMap::new(),
            timers: BTreeSet::new(),
            actions: Vec::new(),
        }
    }

    pub fn step(&mut self, now: Now, input: Input) -> Vec<Action> {
        self.now = now;
        match input {
            Input::Start { boot } => self.recover(boot),
            Input::Tick => {
                self.expire();
                self.fire();
            }
            Input::Table(table) => self.change_table(table),
            Input::Pauses(pauses) => {
                self.pauses = pauses;
                self.withdraw_paused();
            }
            Input::Run(spec) => self.admit(spec),
            Input::FleetRan(job, slot) => self.catch_up_with_fleet(&job, slot),
            Input::Waiting(run, holder) => self.advance(run, Phase::Waiting(holder)),
            Input::Holding(run, holder) => self.advance(run, Phase::Running(holder)),
            Input::Ended(run) => self.end(run),
            Input::Adopt { spec, lock, kin, holder } => self.adopt(spec, lock, kin, holder),
            Input::Halt(run, halt) => self.halt(run, halt),
            Input::Shutdown => {
                self.seal();
                self.stage = Stage::Stopping;
                // Both hold positions in the table, which may still be replaced while the daemon waits for its runs.
                self.agenda.clear();
                self.unplanned.clear();
                self.withdraw_all();
            }
        }
        std::mem::take(&mut self.actions)
    }

    pub fn wake(&mut self) -> Wake {
        self.plan();
        let wall = self.agenda.keys().next().copied();
        Wake { wall, uptime: self.timers.first().map(|(at, _)| *at) }
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    pub fn pauses(&self) -> &BTreeMap<Name, Pause> {
        &self.pauses
    }

    pub fn new_run(&mut self) -> RunId {
        RunId::draw(&mut self.random)
    }

    fn is_paused(&self, job: &Name) -> bool {
        self.pauses.get(job).is_some_and(|pause| pause.holds_at(self.now.wall))
    }

    fn log(&mut self, spec: &RunSpec, what: What) {
        self.actions.push(Action::Log(spec.event(self.now.wall, &self.host, what)));
    }
}

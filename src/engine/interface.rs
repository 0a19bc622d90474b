//! What goes into the engine and what comes out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::model::{
    Event, EventKind, FleetPause, Holder, Job, Name, Pause, RunId, RunSpec, StopMode, Table, Trigger, Wait,
};
use crate::schedule::Slots;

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
    /// Whether the machine is still booting. It counts as booted until this says otherwise.
    Booting(bool),
    /// The ledger has been given new events.
    LogRead,
    /// A timer expired, or the clock was stepped.
    Tick,
    Table(Arc<Table>),
    Pauses(BTreeMap<Name, Pause>),
    /// It holds the jobs with no store. The store itself refuses the others.
    FleetPause(Option<FleetPause>),
    /// Someone asks for a run now.
    Run(RunSpec),
    /// The fleet has dealt with this job's slots up to this instant, which matters if this host is new.
    FleetRan(Name, Timestamp),
    /// Slots that are owed in the fleet, and that this host may not know of.
    FleetOwes(Vec<OwedSlot>),
    /// Runs of jobs in chains that the fleet has settled. `since` is when it first had each of its jobs there.
    FleetSettled {
        events: Vec<Event>,
        since: BTreeMap<Name, Timestamp>,
    },
    /// The store says that a run which waits here is not needed, as this skip explains.
    NotNeeded(RunId, EventKind),
    /// A runner found its lock taken by someone outside the registry, and waits.
    Waiting(RunId, Holder),
    /// A run cannot be given a runner yet: there is no room, or its store has not granted it.
    Delayed(RunId, Wait, Holder),
    /// A run has not started after all, holds nothing and has no runner. It is to wait here. `queued` says that its
    /// `queue` event has been logged.
    Blocked {
        run: RunId,
        wait: Wait,
        holder: Option<Holder>,
        queued: bool,
    },
    /// The ledger has this run as owed, and it has no runner or other process left.
    Retry(RunId),
    /// A runner has its lock. This is how to name the run to those who find the lock busy.
    Holding(RunId, Holder),
    /// The run is over, and its lock is free.
    Ended(RunId),
    /// A run from before this daemon is still running. `lock` is None under `overlap = "allow"`.
    Adopt {
        spec: RunSpec,
        lock: Option<Name>,
        fingerprints: Vec<u64>,
        holder: Holder,
    },
    Stop(RunId, StopMode),
    /// Start nothing more. The slots that wait stay owed.
    Shutdown,
}

#[derive(Clone, Debug)]
pub struct OwedSlot {
    pub job: Name,
    pub trigger: Trigger,
    pub slot: Timestamp,
    pub attempt: u32,
    pub not_before: Timestamp,
    pub until: Timestamp,
}

#[derive(Clone, Debug)]
pub enum Action {
    Launch(Arc<Job>, RunSpec),
    Stop(RunId, StopMode),
    Log(Event),
    /// This host has passed over these slots of a job with a store. They are missed unless another host
    /// has spoken for them. `uncertain` is as in [`EventKind::Missed`].
    PassedOver {
        job: Name,
        slots: Slots,
        uncertain: bool,
    },
    /// Save the ledger before the next action: the log alone could not rebuild what has just changed in it.
    Checkpoint,
}

/// When the engine next needs a `Tick`, on either clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wake {
    pub wall: Option<Timestamp>,
    pub uptime: Option<Duration>,
}

//! What goes into the engine and what comes out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::model::{Event, Holder, Job, Name, Pause, RunId, RunSpec, StopMode, Table, Wait};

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
    /// Someone asks for a run now.
    Run(RunSpec),
    /// The fleet last started this job at this slot, which matters if the job catches up and this host is new.
    FleetRan(Name, Timestamp),
    /// A runner found its lock taken by someone outside the registry, and waits.
    Waiting(RunId, Holder),
    /// A run cannot be given a runner yet, for want of what the cause names.
    NoRoom(RunId, String),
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
pub enum Action {
    Launch(Arc<Job>, RunSpec),
    Stop(RunId, StopMode),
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

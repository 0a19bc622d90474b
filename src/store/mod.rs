//! What hosts share in Redis, MySQL or PostgreSQL: locks, claims, the slots that are owed, and history.
//!
//! A `backend` does little: it reads named values together with the server's clock, and replaces them if they are
//! still as read (compare-and-swap). What the values mean (`records`) and how they may change (`rules`) is written once,
//! for all back ends. No transaction on records spans two round trips, so a host that vanishes midway blocks nobody.
//!
//! The daemon applies the rules for all its runs through one `session`. A runner with no daemon takes its own lock in
//! `acquire`. Either way the runner then has a `lease`, which `renewal` keeps alive whenever the daemon does not. A job
//! with a `store_key` also takes a *native lock*: the server's own kind of lock, which is what existing scripts take.
//!
//! To add a kind of store, see `backend`.

mod acquire;
mod address;
mod backend;
mod client;
mod endpoint;
mod lease;
mod lease_state;
mod libpq;
mod output;
mod parameters;
mod permit;
mod queries;
mod records;
mod redis_url;
mod renewal;
mod rules;
mod runtime;
mod security;
mod session;
mod snapshot;
mod url_parts;

pub use acquire::{ACQUIRE_TIMEOUT, AcquireOutcome, RunnerCallbacks, claim_unknown, just_restarted};
pub use client::Store;
pub use lease::Lease;
pub use lease_state::{Expiry, SharedLease};
pub use output::StoredOutput;
pub use permit::{Priority, share_connections};
pub use queries::{LeasedRun, StoreProblem, by_store, group_by_store, key_of, probe};
pub use records::{GapCause, Keys, Records, RunState, RunningState, RunsRecord, SettledRun, UnsentAlert, UnsettledRun};
pub use renewal::HOLDER_UPDATE_DELAY;
pub use rules::{Decision, Grant, Renewal, Request, Sweep};
pub use runtime::with_jitter;
pub use session::Session;

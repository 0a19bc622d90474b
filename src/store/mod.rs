//! Locks across hosts, in Redis, MySQL or PostgreSQL.
//!
//! A back end only reads named values along with its clock, and swaps them if they are still as read
//! (`connection`). What the values mean (`record`) and who may run (`rules`) is written once, above that. No
//! transaction spans two round trips, so a host that vanishes midway blocks nobody.

mod acquire;
mod address;
mod connection;
mod lease;
mod libpq;
mod mysql;
mod overview;
mod parameters;
mod postgres;
mod record;
mod redis;
mod rules;
mod sql;
mod tls;
mod view;

use std::time::Duration;

use address::Address;
use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::{sleep, timeout};

use crate::model::{Secret, Settings};
use crate::sys::clock::uptime;
use crate::units::format_duration;

pub use acquire::{Answer, RunnerCallbacks};
pub use connection::Connection;
pub use lease::{Expiry, Lease};
pub use overview::{JobInStore, StoreProblem, by_store, probe, query, set_pause};
pub use rules::{Decision, Request};

/// With it, every record's name fits an index of MySQL's.
const LONGEST_FLEET: usize = 200;
/// For how long a store that refuses is tried again.
const RETRY: Duration = Duration::from_secs(3);
/// The same for a server that is out of connections, as it is when hundreds of jobs fall due together.
const RETRY_CROWDED: Duration = Duration::from_secs(30);

/// One fleet's part of a store.
#[derive(Clone)]
pub struct Store {
    url: Secret,
    fleet: String,
    /// The kind of server and where it is, with no credentials.
    label: String,
}

impl Store {
    /// The store that these settings name, if any. It is not contacted.
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        let Some(url) = settings.store.lock_store.clone() else { return Ok(None) };
        let fleet = settings.store.fleet.clone().context("there is a store but no fleet; set SOLOCRON_FLEET")?;
        ensure!(fleet.len() <= LONGEST_FLEET, "the fleet's name is longer than the limit of {LONGEST_FLEET} bytes");
        Ok(Some(Self { label: Address::of(&url)?.to_string(), url, fleet }))
    }

    /// Reads the URL afresh, so that a run outlives the rotation of a password.
    pub async fn connect(&self) -> Result<Connection> {
        Connection::open(&Address::of(&self.url)?).await
    }

    /// One try at some work, on the connection that is `open` or a new one. The work is told the uptime at which it
    /// will be dropped. Only a connection that has served well is left open.
    async fn attempt<T>(
        &self,
        open: &mut Option<Connection>,
        limit: Duration,
        work: impl AsyncFnOnce(&mut Connection, Duration) -> Result<T>,
    ) -> Result<T> {
        let until = uptime() + limit;
        let tried = timeout(limit, async {
            let mut connection = match open.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let result = work(&mut connection, until).await?;
            *open = Some(connection);
            Ok(result)
        });
        tried.await.unwrap_or_else(|_| Err(anyhow!("no answer in {}", format_duration(limit))))
    }

    /// Repeats [`Self::attempt`] for a short while.
    async fn retry<T>(
        &self,
        open: &mut Option<Connection>,
        limit: Duration,
        mut work: impl AsyncFnMut(&mut Connection, Duration) -> Result<T>,
    ) -> Result<T> {
        let (began, mut pause) = (uptime(), Duration::from_millis(20));
        loop {
            let error = match self.attempt(open, limit, &mut work).await {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            if uptime() - began >= if sql::is_crowded(&error) { RETRY_CROWDED } else { RETRY } {
                return Err(self.failure(&error));
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }

    /// Only the outermost message is kept: the drivers' errors repeat their causes.
    fn failure(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("cannot use {}: {error}", self.label)
    }
}

/// A runtime on the calling thread, which does not wait for a stalled name look-up when it is dropped.
struct Driver(Option<tokio::runtime::Runtime>);

impl Driver {
    fn new() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self(Some(runtime.context("cannot prepare to reach the store")?)))
    }

    fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("only dropping takes the runtime").block_on(work)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

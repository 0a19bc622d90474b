//! The handle to a store: connecting to it, and trying an operation with a timeout and with retries.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::backend::{Connection, is_out_of_connections};
use super::permit::{Permit, Priority};
use super::records::Epoch;
use super::rules::Grant;
use super::runtime::with_jitter;
use crate::model::{Secret, Settings};
use crate::sys::clock::uptime;
use crate::units::format_duration;

/// A record's name starts with the fleet's. Within this limit, every record's name fits in a MySQL index.
const MAX_FLEET_BYTES: usize = 200;
/// For how long an operation that fails is tried again.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
/// The same for a server that is out of connections, which its other clients may soon free.
const OUT_OF_CONNECTIONS_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// One fleet's part of a store.
#[derive(Clone)]
pub struct Store {
    url: Secret,
    pub(super) fleet: String,
    /// The kind of server and where it is, for messages. It has no credentials.
    pub(super) label: String,
    priority: Priority,
    /// The life of the store's data that this process last saw.
    epoch: Arc<Mutex<Option<Epoch>>>,
}

/// An open connection, and its place among this host's.
pub struct Connected {
    connection: Connection,
    _permit: Permit,
}

impl Connected {
    pub async fn close(cached: &mut Option<Self>) {
        if let Some(Self { connection, _permit }) = cached.take() {
            Connection::close(&mut Some(connection)).await;
        }
    }
}

impl Store {
    /// The store that these settings name, if any. It is not contacted.
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        let Some(url) = settings.store.lock_store.clone() else { return Ok(None) };
        let fleet = settings.store.fleet.clone().context("there is a store but no fleet; set SOLOCRON_FLEET")?;
        ensure!(fleet.len() <= MAX_FLEET_BYTES, "the fleet's name is longer than the limit of {MAX_FLEET_BYTES} bytes");
        let label = Address::of(&url)?.to_string();
        Ok(Some(Self { label, url, fleet, priority: Priority::Ordinary, epoch: Arc::default() }))
    }

    /// The store that has made a grant. This reads no secret, and so cannot hang.
    pub fn of_grant(settings: &Settings, grant: &Grant) -> Option<Self> {
        Some(Self {
            url: settings.store.lock_store.clone()?,
            fleet: settings.store.fleet.clone()?,
            label: grant.store.clone(),
            priority: Priority::Ordinary,
            epoch: Arc::new(Mutex::new(grant.epoch)),
        })
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn with_priority(&self, priority: Priority) -> Self {
        Self { priority, ..self.clone() }
    }

    /// The same store, for the last tries to save a lease.
    pub(super) fn urgent(&self) -> Self {
        self.with_priority(if self.priority == Priority::Ordinary { Priority::Urgent } else { self.priority })
    }

    pub fn epoch(&self) -> Option<Epoch> {
        *self.epoch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn remember(&self, epoch: Option<Epoch>) {
        *self.epoch.lock().unwrap_or_else(PoisonError::into_inner) = epoch;
    }

    /// Reads the URL's secret again each time, so that a run survives the rotation of a password.
    async fn connect(&self) -> Result<Connected> {
        let permit = Permit::take(&self.label, self.priority).await;
        Ok(Connected { connection: Connection::open(&Address::of(&self.url)?).await?, _permit: permit })
    }

    /// Tries an operation once, on the `cached` connection or else a new one. The operation is given its deadline: the
    /// uptime at which it will be cancelled. The connection is left in `cached` only if the operation succeeds.
    pub(super) async fn try_once<T>(
        &self,
        cached: &mut Option<Connected>,
        time_limit: Duration,
        operation: impl AsyncFnOnce(&mut Connection, Duration) -> Result<T>,
    ) -> Result<T> {
        let deadline = uptime() + time_limit;
        let result = timeout(time_limit, async {
            let mut connection = match cached.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let value = operation(&mut connection.connection, deadline).await?;
            *cached = Some(connection);
            Ok(value)
        });
        result.await.unwrap_or_else(|_| Err(anyhow!("no answer in {}", format_duration(time_limit))))
    }

    /// Repeats [`Self::try_once`] until it succeeds or [`RETRY_TIMEOUT`] has passed. `time_limit` is for each try.
    pub(super) async fn retry<T>(
        &self,
        cached: &mut Option<Connected>,
        time_limit: Duration,
        mut operation: impl AsyncFnMut(&mut Connection, Duration) -> Result<T>,
    ) -> Result<T> {
        let began = uptime();
        let mut delay = FIRST_RETRY_DELAY;
        loop {
            let error = match self.try_once(cached, time_limit, &mut operation).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if uptime() - began >= retry_timeout(&error) {
                return Err(self.labelled_error(&error));
            }
            sleep(with_jitter(delay)).await;
            delay = (delay * 2).min(MAX_RETRY_DELAY);
        }
    }

    /// Names the store in an error. Only the outermost message is kept, since the drivers' errors repeat their causes.
    pub fn labelled_error(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("cannot use {}: {error}", self.label)
    }
}

/// For how long an operation that fails in this way is worth trying again.
pub fn retry_timeout(error: &anyhow::Error) -> Duration {
    if is_out_of_connections(error) { OUT_OF_CONNECTIONS_TIMEOUT } else { RETRY_TIMEOUT }
}

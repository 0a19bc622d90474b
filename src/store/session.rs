//! Uses a store from code that blocks, over one connection that is opened when it is needed.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::backend::Connection;
use super::client::{Connected, Store, retry_timeout};
use super::output::StoredOutput;
use super::records::{Keys, Record, Records, RunsRecord, SettledRun, WHILE_UNSETTLED};
use super::runtime::BlockingRuntime;
use super::snapshot::{MAX_SETS_AT_ONCE, Snapshot};
use crate::model::Name;

/// Short, because a person or the daemon is waiting for the answer.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const SETTLED_RUNS_AT_ONCE: usize = 500;

pub struct Session {
    pub store: Store,
    /// For each round trip, with the time to connect.
    pub time_limit: Duration,
    /// Whether a failed operation is tried again for a few seconds.
    pub retries: bool,
    /// For how long the latest error was worth trying again.
    pub retry_timeout: Duration,
    pub(super) runtime: BlockingRuntime,
    pub(super) connection: Option<Connected>,
}

impl Session {
    pub fn new(store: Store) -> Result<Self> {
        let (runtime, retry_timeout) = (BlockingRuntime::new()?, Duration::ZERO);
        Ok(Self { store, time_limit: QUERY_TIMEOUT, retries: false, retry_timeout, runtime, connection: None })
    }

    pub fn with_retries(mut self) -> Self {
        self.retries = true;
        self
    }

    /// The operation is given the uptime at which it will be cancelled.
    pub(super) fn run<T>(
        &mut self,
        mut operation: impl AsyncFnMut(&Store, &mut Connection, Duration) -> Result<T>,
    ) -> Result<T> {
        let Self { store, time_limit, retries, runtime, connection: cached, .. } = self;
        let operation = async |connection: &mut _, deadline| operation(store, connection, deadline).await;
        if *retries {
            return runtime.block_on(store.retry(cached, *time_limit, operation));
        }
        runtime.block_on(store.try_once(cached, *time_limit, operation)).map_err(|error| {
            self.retry_timeout = retry_timeout(&error);
            self.store.labelled_error(&error)
        })
    }

    pub(super) fn snapshots(&mut self, keys: &[Keys]) -> Result<Vec<Result<Snapshot>>> {
        let mut all = Vec::new();
        for keys in keys.chunks(MAX_SETS_AT_ONCE) {
            let keys: Vec<&Keys> = keys.iter().collect();
            all.extend(self.run(async |store, connection, _| store.read(connection, &keys, None).await)?);
        }
        Ok(all.into_iter().map(|snapshot| snapshot.map_err(|error| self.store.labelled_error(&error))).collect())
    }

    /// The records for each of `keys`, or why they cannot be decoded. It writes nothing.
    pub fn read_each(&mut self, keys: &[Keys]) -> Result<Vec<Result<Records>>> {
        Ok(self.snapshots(keys)?.into_iter().map(|snapshot| Ok(snapshot?.records)).collect())
    }

    pub fn read(&mut self, keys: Keys) -> Result<Records> {
        self.read_each(&[keys])?.remove(0)
    }

    /// See [`Store::update`]. After an error, some of the changes may have been made.
    pub fn update_each<T>(
        &mut self,
        keys: &[Keys],
        mut rule: impl FnMut(usize, &mut Records) -> T,
    ) -> Result<Vec<Result<(T, Duration)>>> {
        let mut all = Vec::new();
        for keys in keys.chunks(MAX_SETS_AT_ONCE) {
            let done = all.len();
            all.extend(self.run(async |store, connection, deadline| {
                store.update(connection, keys, deadline, |position, records| rule(done + position, records)).await
            })?);
        }
        Ok(all)
    }

    pub fn update<T>(&mut self, keys: Keys, mut rule: impl FnMut(&mut Records) -> T) -> Result<T> {
        Ok(self.update_each(&[keys], |_, records| rule(records))?.remove(0)?.0)
    }

    /// The fleet's jobs that have something left to settle or send, whether or not this host has them.
    pub fn unsettled_jobs(&mut self) -> Result<Vec<Name>> {
        self.jobs_kept_until(WHILE_UNSETTLED)
    }

    /// The fleet's jobs whose runs have changed since about that day, whether or not this host has them.
    pub fn jobs_used_since(&mut self, time: Timestamp) -> Result<Vec<Name>> {
        self.jobs_kept_until(RunsRecord::default().keep_until(time))
    }

    /// The jobs whose record of runs is kept at least until this second.
    fn jobs_kept_until(&mut self, second: i64) -> Result<Vec<Name>> {
        let names = self.run(async |_, connection, _| connection.kept_until(second, WHILE_UNSETTLED).await)?;
        let prefix = self.store.record_name(RunsRecord::KIND, "");
        Ok(names.iter().filter_map(|name| name.strip_prefix(&prefix)?.parse().ok()).collect())
    }

    /// For each job, those of the settled runs with these numbers that the store still has and this version can read,
    /// oldest first.
    pub fn settled_runs(&mut self, wanted: &[(Name, Range<u64>)]) -> Result<Vec<Vec<SettledRun>>> {
        let numbers =
            |(position, (_, numbers)): (usize, &(Name, Range<u64>))| numbers.clone().map(move |n| (position, n));
        let all: Vec<(usize, u64)> = wanted.iter().enumerate().flat_map(numbers).collect();
        let mut found = vec![Vec::new(); wanted.len()];
        for part in all.chunks(SETTLED_RUNS_AT_ONCE) {
            let name = |(position, number): &(usize, u64)| self.store.settled_run_name(&wanted[*position].0, *number);
            let names: Vec<String> = part.iter().map(name).collect();
            let values = self.run(async |_, connection, _| connection.read(&names).await)?.values;
            for ((position, number), bytes) in part.iter().zip(values).filter(|(_, bytes)| !bytes.is_empty()) {
                found[*position].extend(SettledRun::decode(&bytes).ok().filter(|run| run.number == *number));
            }
        }
        Ok(found)
    }

    /// The output that is stored for a settled run's number. It is an earlier run's if that one had none.
    pub fn output(&mut self, job: &Name, number: u64) -> Result<Option<StoredOutput>> {
        let names = [self.store.output_name(job, number)];
        let bytes = self.run(async |_, connection, _| connection.read(&names).await)?.values.remove(0);
        (!bytes.is_empty()).then(|| StoredOutput::decode(&bytes)).transpose()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.connection.is_some() {
            self.runtime.block_on(Connected::close(&mut self.connection));
        }
    }
}

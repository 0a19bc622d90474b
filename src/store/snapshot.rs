//! Records as they were read at one instant, and writing them back unless someone else has changed them since.

use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::{SignedDuration, Timestamp};

use super::backend::{Change, Connection, ReadResult};
use super::client::Store;
use super::record::{JobRecord, LockRecord, Record};
use crate::model::Name;
use crate::sys::clock::uptime;

/// The lock and the job whose records are wanted.
#[derive(Clone, Copy)]
pub struct RecordKeys<'a> {
    pub lock: Option<&'a Name>,
    pub job: Option<&'a Name>,
}

/// The records of a lock and a job, with all else that the rules decide on. One that was not read is empty.
#[derive(Clone, Default)]
pub struct Records {
    /// The store's clock.
    pub now: Timestamp,
    /// How far the store's clock is ahead of this host's.
    pub clock_offset: SignedDuration,
    /// See [`ReadResult::restarted_at`].
    pub restarted_at: Option<Timestamp>,
    /// See [`ReadResult::is_volatile`].
    pub is_volatile: bool,
    pub lock: LockRecord,
    pub job: JobRecord,
}

/// Records to change, and what they were when they were read.
pub struct Snapshot {
    pub records: Records,
    /// The uptime at which the read was sent. The store read its clock no earlier, so a lease may count from here.
    pub sent_at: Duration,
    pub eviction_warning: Option<String>,
    original_lock: Option<Original<LockRecord>>,
    original_job: Option<Original<JobRecord>>,
}

/// A record as it was read.
struct Original<R> {
    name: String,
    bytes: Vec<u8>,
    record: R,
}

impl<R: Record> Original<R> {
    /// Decodes the next of the values that were read, if this record was asked for.
    fn decode(name: Option<String>, values: &mut impl Iterator<Item = Vec<u8>>) -> Result<Option<Self>> {
        let Some(name) = name else { return Ok(None) };
        let bytes = values.next().unwrap_or_default();
        let record = R::decode(&bytes).map_err(|error| anyhow!("cannot read its record `{name}`: {error}"))?;
        Ok(Some(Self { name, bytes, record }))
    }

    /// The write that makes it `record`. None if that is what it is already, or if it was not read.
    fn change_to(original: Option<Self>, record: &R, now: Timestamp) -> Result<Option<Change>> {
        let Some(Self { name, bytes, .. }) = original.filter(|was| was.record != *record) else { return Ok(None) };
        Ok(Some(Change { name, old: Some(bytes), new: record.encode()?, keep_until: record.keep_until(now) }))
    }
}

impl Store {
    pub(super) async fn read(&self, connection: &mut Connection, keys: RecordKeys<'_>) -> Result<Snapshot> {
        Ok(self.read_many(connection, &[keys]).await?.remove(0))
    }

    /// One snapshot for each of `keys`, in one round trip.
    pub(super) async fn read_many(
        &self,
        connection: &mut Connection,
        keys: &[RecordKeys<'_>],
    ) -> Result<Vec<Snapshot>> {
        let name_pairs: Vec<_> = keys
            .iter()
            .map(|keys| [self.record_name::<LockRecord>(keys.lock), self.record_name::<JobRecord>(keys.job)])
            .collect();
        let names: Vec<String> = name_pairs.iter().flatten().flatten().cloned().collect();
        let sent_at = uptime();
        let ReadResult { now, values, restarted_at, is_volatile, eviction_warning, .. } =
            connection.read(&names).await?;
        let clock_offset = now.duration_since(Timestamp::now());
        let mut values = values.into_iter();
        let mut snapshots = Vec::new();
        for [lock_name, job_name] in name_pairs {
            let original_lock = Original::<LockRecord>::decode(lock_name, &mut values)?;
            let original_job = Original::<JobRecord>::decode(job_name, &mut values)?;
            let records = Records {
                now,
                clock_offset,
                restarted_at,
                is_volatile,
                lock: original_lock.as_ref().map(|lock| lock.record.clone()).unwrap_or_default(),
                job: original_job.as_ref().map(|job| job.record.clone()).unwrap_or_default(),
            };
            let eviction_warning = eviction_warning.as_ref().map(|warning| format!("{} {warning}", self.label));
            snapshots.push(Snapshot { records, sent_at, eviction_warning, original_lock, original_job });
        }
        Ok(snapshots)
    }

    /// `FLEET/KIND/NAME`. A [`Name`] has no slash, so records of two fleets cannot collide, whatever those are called.
    fn record_name<R: Record>(&self, name: Option<&Name>) -> Option<String> {
        name.map(|name| format!("{}/{}/{name}", self.fleet, R::KIND))
    }

    /// Reads records, applies a rule and writes them back, starting over whenever someone else wrote first. Returns the
    /// rule's result, and the [`Snapshot::sent_at`] of the read that it was applied to.
    pub(super) async fn update<T>(
        &self,
        connection: &mut Connection,
        keys: RecordKeys<'_>,
        deadline: Duration,
        rule: impl Fn(&mut Records) -> T,
    ) -> Result<(T, Duration)> {
        loop {
            let mut snapshot = self.read(connection, keys).await?;
            let sent_at = snapshot.sent_at;
            let result = rule(&mut snapshot.records);
            if snapshot.save(connection, deadline).await? {
                return Ok((result, sent_at));
            }
        }
    }
}

impl Snapshot {
    /// Writes the records that have been changed. Returns false, with nothing written, if someone else wrote them first
    /// or the uptime `deadline` has passed.
    pub async fn save(self, connection: &mut Connection, deadline: Duration) -> Result<bool> {
        let Records { now, lock, job, .. } = &self.records;
        let changes =
            [Original::change_to(self.original_lock, lock, *now)?, Original::change_to(self.original_job, job, *now)?];
        let changes: Vec<Change> = changes.into_iter().flatten().collect();
        if changes.is_empty() {
            return Ok(true);
        }
        Ok(connection.compare_and_swap(&[changes], *now + deadline.saturating_sub(uptime())).await?[0])
    }
}

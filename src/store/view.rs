//! Records as they were read at one instant, and writing them back unless someone else has since.

use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::{SignedDuration, Timestamp};

use super::Store;
use super::connection::{Change, Connection, Reading};
use super::record::Record;
use super::record::{JobRecord, LockRecord};
use crate::model::Name;
use crate::sys::clock::uptime;

/// What the rules decide on.
#[derive(Clone, Default)]
pub struct Facts {
    /// The store's clock.
    pub now: Timestamp,
    /// How far that is ahead of this host's.
    pub ahead: SignedDuration,
    pub remembers_from: Option<Timestamp>,
    pub forgetful: bool,
    pub lock: LockRecord,
    pub job: JobRecord,
}

pub struct View {
    pub facts: Facts,
    /// The uptime at which the read was sent, which is no later than the store read its clock.
    pub asked: Duration,
    pub hazard: Option<String>,
    lock: Option<Original<LockRecord>>,
    job: Option<Original<JobRecord>>,
}

struct Original<R> {
    name: String,
    bytes: Vec<u8>,
    record: R,
}

impl<R: Record> Original<R> {
    fn new(name: String, bytes: Vec<u8>) -> Result<Self> {
        let record = R::decode(&bytes).map_err(|error| anyhow!("cannot read its record `{name}`: {error}"))?;
        Ok(Self { name, bytes, record })
    }

    fn change(original: Option<Self>, record: &R, now: Timestamp) -> Result<Option<Change>> {
        let Some(Self { name, bytes, .. }) = original.filter(|was| was.record != *record) else { return Ok(None) };
        Ok(Some(Change { name, old: bytes, new: record.encode()?, keep_until: record.keep_until(now) }))
    }
}

/// The names of a lock and a job whose records are wanted.
pub type Subject<'a> = (Option<&'a Name>, Option<&'a Name>);

impl Store {
    pub(super) async fn view(&self, connection: &mut Connection, subject: Subject<'_>) -> Result<View> {
        Ok(self.views(connection, &[subject]).await?.remove(0))
    }

    pub(super) async fn views(&self, connection: &mut Connection, subjects: &[Subject<'_>]) -> Result<Vec<View>> {
        // A name has no slash, so no fleet's name can make one record pass for another.
        let full = |kind, name: Option<&Name>| name.map(|name| format!("{}/{kind}/{name}", self.fleet));
        let wanted: Vec<_> =
            subjects.iter().map(|(lock, job)| [full(LockRecord::KIND, *lock), full(JobRecord::KIND, *job)]).collect();
        let names: Vec<String> = wanted.iter().flatten().flatten().cloned().collect();
        let asked = uptime();
        let Reading { now, values, remembers_from, forgetful, hazard } = connection.read(&names).await?;
        let ahead = now.duration_since(Timestamp::now());
        let mut values = values.into_iter();
        let view = |[lock, job]: [Option<String>; 2]| {
            let lock =
                lock.map(|name| Original::<LockRecord>::new(name, values.next().unwrap_or_default())).transpose()?;
            let job =
                job.map(|name| Original::<JobRecord>::new(name, values.next().unwrap_or_default())).transpose()?;
            let facts = Facts {
                now,
                ahead,
                remembers_from,
                forgetful,
                lock: lock.as_ref().map(|lock| lock.record.clone()).unwrap_or_default(),
                job: job.as_ref().map(|job| job.record.clone()).unwrap_or_default(),
            };
            let hazard = hazard.as_ref().map(|hazard| format!("{} {hazard}", self.label));
            Ok(View { facts, asked, hazard, lock, job })
        };
        wanted.into_iter().map(view).collect()
    }

    /// Applies a rule to records, again on fresh ones until its changes are written. Returns what it returned, and
    /// the uptime at which those records were asked for.
    pub(super) async fn change<T>(
        &self,
        connection: &mut Connection,
        subject: Subject<'_>,
        until: Duration,
        rule: impl Fn(&mut Facts) -> T,
    ) -> Result<(T, Duration)> {
        loop {
            let mut view = self.view(connection, subject).await?;
            let result = (rule(&mut view.facts), view.asked);
            if view.save(connection, until).await? {
                return Ok(result);
            }
        }
    }
}

impl View {
    /// Writes the records that have been changed, if it can before the uptime `until` and before anyone else does.
    pub async fn save(self, connection: &mut Connection, until: Duration) -> Result<bool> {
        let Facts { now, lock, job, .. } = &self.facts;
        let changes = [Original::change(self.lock, lock, *now)?, Original::change(self.job, job, *now)?];
        let changes: Vec<Change> = changes.into_iter().flatten().collect();
        Ok(changes.is_empty() || connection.swap(&changes, *now + until.saturating_sub(uptime())).await?)
    }
}

//! Records as they were read at one instant, and writing them back unless someone else has changed them since.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;

use super::backend::{Change, Connection, ReadResult};
use super::client::Store;
use super::records::{FleetRecord, FormerRecords, Keys, MAX_SETTLED_RUNS, Record, Records, Server, SettledRun};
use crate::model::{Name, Retention};
use crate::sys::clock::uptime;

/// How many sets of records are read in one round trip, and about how many bytes are written in one.
pub const MAX_SETS_AT_ONCE: usize = 200;
const MAX_BYTES_AT_ONCE: usize = 512 << 10;
const OUTPUT_KIND: &str = "output";
/// The last part of the name of the fleet's record.
const FLEET_RECORD: &str = "all";

/// Records to change, and what they were when they were read.
pub struct Snapshot {
    pub records: Records,
    /// The uptime at which the read was sent. The store read its clock no earlier, so a lease may count from here.
    pub sent_at: Duration,
    pub eviction_warning: Option<String>,
    keys: Keys,
    /// In the order of [`Store::parts`].
    originals: Vec<Vec<u8>>,
}

/// A record of any kind.
trait Part {
    fn kind(&self) -> &'static str;
    fn load(&mut self, bytes: &[u8]) -> Result<()>;
    /// The write that stores it in place of `old`. None if it has not changed.
    fn change(&self, name: String, old: Vec<u8>, now: Timestamp) -> Result<Option<Change>>;
}

impl<R: Record> Part for R {
    fn kind(&self) -> &'static str {
        R::KIND
    }

    fn load(&mut self, bytes: &[u8]) -> Result<()> {
        R::decode(bytes).map(|record| *self = record)
    }

    fn change(&self, name: String, old: Vec<u8>, now: Timestamp) -> Result<Option<Change>> {
        let new = self.encode()?;
        let is_same = if old.is_empty() { new == R::default().encode()? } else { new == old };
        Ok((!is_same).then(|| Change { name, old: Some(old), new, keep_until: self.keep_until(now) }))
    }
}

impl Store {
    /// `FLEET/KIND/NAME`. A [`Name`] has no slash, so records of two fleets cannot collide, whatever those are called.
    pub(super) fn record_name(&self, kind: &str, name: impl std::fmt::Display) -> String {
        format!("{}/{kind}/{name}", self.fleet)
    }

    pub(super) fn settled_run_name(&self, job: &Name, number: u64) -> String {
        self.record_name(SettledRun::KIND, format_args!("{job}#{}", number % MAX_SETTLED_RUNS))
    }

    pub(super) fn output_name(&self, job: &Name, number: u64) -> String {
        self.record_name(OUTPUT_KIND, format_args!("{job}#{}", number % MAX_SETTLED_RUNS))
    }

    /// The records that `keys` ask for, with their names.
    fn parts<'a>(&self, keys: &Keys, records: &'a mut Records) -> Vec<(String, &'a mut dyn Part)> {
        let Records { fleet, lock, job, runs, command, former, .. } = records;
        let FormerRecords { lock: former_lock, job: former_job, runs: former_runs } = former;
        let (own, former) = (|name: &Option<Name>| name.as_ref().map(Name::to_string), keys.former.as_ref());
        let former_name = |present: &Option<Name>| former.filter(|_| present.is_some()).map(|it| it.job.to_string());
        let all: [(Option<String>, &mut dyn Part); 8] = [
            (keys.changes_fleet.then(|| FLEET_RECORD.to_owned()), fleet),
            (own(&keys.lock), lock),
            (own(&keys.job), job),
            (own(&keys.runs), runs),
            (keys.command.map(|hash| format!("{hash:016x}")), command),
            (former.filter(|_| keys.lock.is_some()).and_then(|former| own(&former.lock)), former_lock),
            (former_name(&keys.job), former_job),
            (former_name(&keys.runs), former_runs),
        ];
        all.into_iter().filter_map(|(name, part)| Some((self.record_name(part.kind(), name?), part))).collect()
    }

    fn names(&self, keys: &Keys) -> Vec<String> {
        self.parts(keys, &mut Records::default()).into_iter().map(|(name, _)| name).collect()
    }

    /// One snapshot for each of `keys`, in one round trip. A record that cannot be decoded fails only its own.
    ///
    /// A caller that is going to write gives its `deadline`. The fleet's record is then brought up to date first.
    pub(super) async fn read(
        &self,
        connection: &mut Connection,
        keys: &[&Keys],
        deadline: Option<Duration>,
    ) -> Result<Vec<Result<Snapshot>>> {
        let fleet_name = self.record_name(FleetRecord::KIND, FLEET_RECORD);
        let names: Vec<String> = keys.iter().flat_map(|keys| self.names(keys)).chain([fleet_name.clone()]).collect();
        loop {
            let sent_at = uptime();
            let ReadResult { now, mut values, restarted_at, server_id, is_volatile, eviction_warning } =
                connection.read(&names).await?;
            let clock_offset = now.duration_since(Timestamp::now());
            let server = Server { id: server_id, restarted_at, is_volatile };
            let mut fleet_bytes = values.pop().unwrap_or_default();
            let mut fleet = FleetRecord::decode(&fleet_bytes).map_err(|error| unreadable(&fleet_name, error))?;
            if let Some(deadline) = deadline {
                fleet.follow(&server, self.epoch(), now);
                if let Some(change) = fleet.change(fleet_name.clone(), fleet_bytes.clone(), now)? {
                    fleet_bytes.clone_from(&change.new);
                    if !connection.compare_and_swap(&[vec![change]], store_time(deadline, now)).await?[0] {
                        continue;
                    }
                }
                self.remember(fleet.epoch);
            }
            let eviction_warning = eviction_warning.map(|warning| format!("{} {warning}", self.label));
            let mut values = values.into_iter();
            let snapshot = |keys: &&Keys| {
                let (server, fleet) = (server.clone(), fleet.clone());
                let mut records = Records { now, clock_offset, server, fleet, ..Records::default() };
                let parts = self.parts(keys, &mut records);
                let mut originals: Vec<Vec<u8>> = values.by_ref().take(parts.len()).collect();
                for ((name, part), bytes) in parts.into_iter().zip(&mut originals) {
                    if name == fleet_name {
                        bytes.clone_from(&fleet_bytes);
                    }
                    part.load(bytes).map_err(|error| unreadable(&name, error))?;
                }
                let (keys, eviction_warning) = (Keys::clone(keys), eviction_warning.clone());
                Ok(Snapshot { records, sent_at, eviction_warning, keys, originals })
            };
            return Ok(keys.iter().map(snapshot).collect());
        }
    }

    /// Writes the records that have been changed. For each snapshot it returns false, with nothing of it written, if
    /// someone else wrote them first or the uptime `deadline` has passed.
    pub(super) async fn save(
        &self,
        connection: &mut Connection,
        snapshots: Vec<Snapshot>,
        deadline: Duration,
    ) -> Result<Vec<bool>> {
        let Some(now) = snapshots.first().map(|snapshot| snapshot.records.now) else { return Ok(Vec::new()) };
        let (deadline, mut are_saved) = (store_time(deadline, now), vec![true; snapshots.len()]);
        let (mut positions, mut groups, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (position, snapshot) in snapshots.into_iter().enumerate() {
            let changes = self.changes(snapshot)?;
            if !changes.is_empty() {
                bytes += changes.iter().map(|it| it.new.len() + it.old.as_ref().map_or(0, Vec::len)).sum::<usize>();
                positions.push(position);
                groups.push(changes);
            }
            if !groups.is_empty() && (bytes >= MAX_BYTES_AT_ONCE || position + 1 == are_saved.len()) {
                let results = connection.compare_and_swap(&std::mem::take(&mut groups), deadline).await?;
                positions.drain(..).zip(results).for_each(|(position, is_saved)| are_saved[position] = is_saved);
                bytes = 0;
            }
        }
        Ok(are_saved)
    }

    fn changes(&self, Snapshot { mut records, keys, originals, .. }: Snapshot) -> Result<Vec<Change>> {
        let (now, mut changes) = (records.now, Vec::new());
        for ((name, part), old) in self.parts(&keys, &mut records).into_iter().zip(originals) {
            changes.extend(part.change(name, old, now)?);
        }
        let keep = records.runs.keep.unwrap_or(Retention::default().keep_history).as_secs() as i64;
        // The job's record of runs changes with these, and keeps two hosts from writing the same one.
        for (job, run) in keys.runs.iter().flat_map(|job| records.settled.iter().map(move |run| (job, run))) {
            let write = |name, new| Change { name, old: None, new, keep_until: run.keep_until(now) + keep };
            changes.push(write(self.settled_run_name(job, run.number), run.encode()?));
            changes.extend(run.output.clone().map(|output| write(self.output_name(job, run.number), output)));
        }
        Ok(changes)
    }

    /// For each of `keys`, reads the records, applies the rule and writes them back, starting over whenever someone else
    /// wrote first. Those that share a record are done in order. The rule is given the position in `keys`.
    ///
    /// Each result comes with the [`Snapshot::sent_at`] of the read that the rule was applied to.
    pub(super) async fn update<T>(
        &self,
        connection: &mut Connection,
        keys: &[Keys],
        deadline: Duration,
        mut rule: impl FnMut(usize, &mut Records) -> T,
    ) -> Result<Vec<Result<(T, Duration)>>> {
        let names: Vec<Vec<String>> = keys.iter().map(|keys| self.names(keys)).collect();
        let mut results: Vec<Option<Result<(T, Duration)>>> = keys.iter().map(|_| None).collect();
        loop {
            let mut seen = HashSet::new();
            let mut is_first =
                |position: &usize| names[*position].iter().filter(|name| !seen.insert(*name)).count() == 0;
            let to_do = (0..keys.len()).filter(|position| results[*position].is_none());
            let round: Vec<usize> = to_do.filter(&mut is_first).take(MAX_SETS_AT_ONCE).collect();
            if round.is_empty() {
                return Ok(results.into_iter().flatten().collect());
            }
            let round_keys: Vec<&Keys> = round.iter().map(|position| &keys[*position]).collect();
            let (mut outcomes, mut snapshots) = (Vec::new(), Vec::new());
            for (position, snapshot) in round.into_iter().zip(self.read(connection, &round_keys, Some(deadline)).await?)
            {
                match snapshot {
                    Ok(mut snapshot) => {
                        outcomes.push((position, (rule(position, &mut snapshot.records), snapshot.sent_at)));
                        snapshots.push(snapshot);
                    }
                    Err(error) => results[position] = Some(Err(self.labelled_error(&error))),
                }
            }
            let are_saved = self.save(connection, snapshots, deadline).await?;
            for ((position, outcome), _) in outcomes.into_iter().zip(are_saved).filter(|(_, is_saved)| *is_saved) {
                results[position] = Some(Ok(outcome));
            }
        }
    }
}

fn unreadable(name: &str, error: anyhow::Error) -> anyhow::Error {
    anyhow!("cannot read its record `{name}`: {error}")
}

/// An uptime on the store's clock, which read `now` a moment ago.
fn store_time(at: Duration, now: Timestamp) -> Timestamp {
    now + at.saturating_sub(uptime())
}

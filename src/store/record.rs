//! What a store keeps: a record for each lock and one for each job, in JSON. Times in them are on the store's clock.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{Holder, Pause, RunId, Trigger};

const VERSION: u32 = 1;
const DAY: i64 = 86_400;
/// How many slots are listed with their host. Older ones are covered by [`Claims::floor`].
const MAX_CLAIMS: usize = 1000;
const MAX_CLAIMANTS: usize = 16;

pub trait Record: Clone + Default + PartialEq + Serialize + DeserializeOwned {
    /// The middle part of the record's name.
    const KIND: &str;

    /// The second until which the record is of use, if it is written now.
    fn needed_until(&self, now: Timestamp) -> i64;

    /// The second after which the record may be deleted. It is rounded up to whole days, so that most writes leave the
    /// store's index of these times unchanged.
    fn keep_until(&self, now: Timestamp) -> i64 {
        (self.needed_until(now) / DAY + 2) * DAY
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let Versioned { version, record: Ignored {} } = serde_json::from_slice(bytes)?;
        ensure!(version <= VERSION, "it was written by a later version of solocron; upgrade this host");
        Ok(serde_json::from_slice(bytes)?)
    }

    fn encode(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Versioned { version: VERSION, record: self })?)
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    version: u32,
    #[serde(flatten)]
    record: R,
}

/// Stands in for the record while only its version is read.
#[derive(Deserialize)]
struct Ignored {}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LockRecord {
    /// The fencing token of the latest acquisition.
    pub fence: u64,
    pub lease: Option<LeaseRecord>,
}

/// Who has a lock, and until when.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub run: RunId,
    pub trigger: Trigger,
    pub expires: Timestamp,
    pub holder: Holder,
}

impl Record for LockRecord {
    const KIND: &str = "lock";

    fn needed_until(&self, now: Timestamp) -> i64 {
        self.lease.as_ref().map_or(now, |lease| lease.expires).as_second()
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobRecord {
    /// The fencing token of the job's latest run. Under `overlap = "allow"` there is no lock record to keep it in.
    pub fence: u64,
    pub claims: Claims,
    /// The latest pause. It is kept after it has ended, so that the slots in it are not caught up on.
    pub pause: Option<Pause>,
    /// The latest `exit` event. It is left unparsed, so that an event in another release's format cannot make the
    /// record unreadable and so block the job.
    pub last_exit: Option<serde_json::Value>,
}

impl Record for JobRecord {
    const KIND: &str = "job";

    /// Long enough for a yearly job to catch up.
    fn needed_until(&self, now: Timestamp) -> i64 {
        let resumed = self.pause.as_ref().map_or(now, |pause| pause.until.unwrap_or(Timestamp::MAX));
        now.max(resumed).as_second() + 400 * DAY
    }
}

/// The slots that have started, in seconds since 1970. Each is listed: with only the latest one kept, a host whose
/// clock is fast would make the other hosts' slots count as claimed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "PackedClaims", into = "PackedClaims")]
pub struct Claims {
    /// Every slot up to this one counts as claimed.
    floor: i64,
    /// The host that claimed each slot after `floor`.
    hosts: BTreeMap<i64, String>,
    /// The latest runs to claim a slot. A run that retries after a lost answer finds itself here, and so knows that the
    /// claim is its own.
    claimants: Vec<RunId>,
}

/// Another run's claim on a slot.
#[derive(Debug, PartialEq)]
pub struct Claim<'a> {
    /// None for a slot so old that its host is no longer listed.
    pub host: Option<&'a str>,
}

impl Claims {
    /// The claim on a slot, unless there is none or `run` made it.
    pub fn by_another_run(&self, slot: i64, run: RunId) -> Option<Claim<'_>> {
        self.on(slot).filter(|_| !self.claimants.contains(&run))
    }

    /// A later attempt on another host takes the claim over, since only that host can say how the slot ended.
    pub fn add(&mut self, slot: i64, host: &str, run: RunId) {
        if slot <= self.floor || self.hosts.get(&slot).is_some_and(|claimant| claimant == host) {
            return;
        }
        self.hosts.insert(slot, host.to_owned());
        if self.hosts.len() > MAX_CLAIMS {
            self.floor = self.hosts.pop_first().map_or(self.floor, |(oldest, _)| oldest);
        }
        self.claimants.push(run);
        self.claimants.drain(..self.claimants.len().saturating_sub(MAX_CLAIMANTS));
    }

    /// The claim on a slot, whichever run made it.
    pub fn on(&self, slot: i64) -> Option<Claim<'_>> {
        let host = self.hosts.get(&slot).map(String::as_str);
        (host.is_some() || slot <= self.floor).then_some(Claim { host })
    }

    /// The earliest slot that is known to have been claimed.
    pub fn earliest(&self) -> Option<i64> {
        Some(self.floor).filter(|floor| *floor > 0).or(self.hosts.keys().next().copied())
    }

    pub fn latest(&self) -> Option<i64> {
        self.hosts.keys().next_back().copied()
    }

    /// Drops the claims on slots later than `second`. Made under a wrong clock, they would stop the job until that
    /// date.
    pub fn forget_after(&mut self, second: i64) {
        self.hosts.retain(|slot, _| *slot <= second);
        if self.floor > second {
            self.floor = 0;
        }
    }
}

/// [`Claims`] as stored. Each host has its first slot and then the differences from each to the next, which takes a few
/// bytes a claim.
#[derive(Serialize, Deserialize)]
struct PackedClaims {
    floor: i64,
    steps: BTreeMap<String, Vec<i64>>,
    claimants: Vec<RunId>,
}

impl From<Claims> for PackedClaims {
    fn from(Claims { floor, hosts, claimants }: Claims) -> Self {
        let mut by_host = BTreeMap::<String, (i64, Vec<i64>)>::new();
        for (slot, host) in hosts {
            let (last, steps) = by_host.entry(host).or_default();
            steps.push(slot - *last);
            *last = slot;
        }
        Self { floor, steps: by_host.into_iter().map(|(host, (_, steps))| (host, steps)).collect(), claimants }
    }
}

impl From<PackedClaims> for Claims {
    fn from(PackedClaims { floor, steps, claimants }: PackedClaims) -> Self {
        let mut hosts = BTreeMap::new();
        for (host, steps) in steps {
            let mut slot = 0_i64;
            for step in steps {
                slot = slot.saturating_add(step);
                hosts.insert(slot, host.clone());
            }
        }
        Self { floor, hosts, claimants }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_stay_small_and_none_is_ever_forgotten() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut record, other_run) = (JobRecord::default(), RunId::random(&mut random));
        let mut slots: Vec<i64> = (0..3000).map(|n| 1_800_000_000 + n * 60).collect();
        slots.chunks_mut(200).for_each(|nearby| random.shuffle(nearby));
        for (n, slot) in slots.iter().enumerate() {
            assert_eq!(record.claims.by_another_run(*slot, other_run), None, "a later claim swallowed this slot");
            record.claims.add(*slot, &format!("web-{}", n % 5), RunId::random(&mut random));
        }
        let bytes = record.encode().unwrap();
        assert!(bytes.len() < 6000, "{} bytes", bytes.len());
        let claims = JobRecord::decode(&bytes).unwrap().claims;
        assert_eq!(claims, record.claims);
        assert!(slots.iter().all(|slot| claims.by_another_run(*slot, other_run).is_some()));
        assert_eq!(claims.by_another_run(slots[2999], other_run), Some(Claim { host: Some("web-4") }));
    }
}

//! What a store keeps: a record for each lock and one for each job, in JSON. Times in them are on the store's clock.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{Holder, Pause, RunId, Trigger};

const VERSION: u32 = 1;
const DAY: i64 = 86_400;
const CLAIMS_KEPT: usize = 1000;
const CLAIMANTS_KEPT: usize = 16;

pub trait Record: Clone + Default + PartialEq + Serialize + DeserializeOwned {
    /// The middle part of the record's name.
    const KIND: &str;

    /// The second until which the record is of use, if it is written now.
    fn needed_until(&self, now: Timestamp) -> i64;

    /// Whole days, so that most writes leave an index alone.
    fn keep_until(&self, now: Timestamp) -> i64 {
        (self.needed_until(now) / DAY + 2) * DAY
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let Versioned { version, record: Nothing {} } = serde_json::from_slice(bytes)?;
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

#[derive(Deserialize)]
struct Nothing {}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LockRecord {
    /// That of the latest acquisition.
    pub fence: u64,
    pub lease: Option<Tenancy>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Tenancy {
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
    /// That of the job's latest run, which under `overlap = "allow"` has no lock to keep it.
    pub fence: u64,
    pub claims: Claims,
    /// The latest pause, kept after it has ended: the slots in it are not owed.
    pub pause: Option<Pause>,
    /// An `exit` event. It is left unparsed, so that no change to events can stand in the way of a lock.
    pub last_exit: Option<serde_json::Value>,
}

impl Record for JobRecord {
    const KIND: &str = "job";

    /// Long enough for a yearly job to catch up.
    fn needed_until(&self, now: Timestamp) -> i64 {
        let resumed = self.pause.map_or(now, |pause| pause.until.unwrap_or(Timestamp::MAX));
        now.max(resumed).as_second() + 400 * DAY
    }
}

/// The slots that have started, in seconds. A single high-water mark would let one fast clock swallow the slots of
/// the other hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "PackedClaims", into = "PackedClaims")]
pub struct Claims {
    /// Every slot up to this one counts as claimed.
    floor: i64,
    hosts: BTreeMap<i64, String>,
    /// The latest runs to claim. By this a run whose answer was lost knows its own claim.
    claimants: Vec<RunId>,
}

impl Claims {
    /// Whether a slot is claimed by another run than this, and if known on which host.
    pub fn other_cron(&self, slot: i64, run: RunId) -> Option<Option<&str>> {
        let host = self.hosts.get(&slot).map(String::as_str);
        ((host.is_some() || slot <= self.floor) && !self.claimants.contains(&run)).then_some(host)
    }

    pub fn add(&mut self, slot: i64, host: &str, run: RunId) {
        if slot <= self.floor || self.hosts.contains_key(&slot) {
            return;
        }
        self.hosts.insert(slot, host.to_owned());
        if self.hosts.len() > CLAIMS_KEPT {
            self.floor = self.hosts.pop_first().map_or(self.floor, |(oldest, _)| oldest);
        }
        self.claimants.push(run);
        self.claimants.drain(..self.claimants.len().saturating_sub(CLAIMANTS_KEPT));
    }

    pub fn latest(&self) -> Option<i64> {
        self.hosts.keys().next_back().copied()
    }

    /// Drops the claims after a second, which would otherwise stop the job until a wrong clock's date came round.
    pub fn forget_after(&mut self, second: i64) {
        self.hosts.retain(|slot, _| *slot <= second);
        if self.floor > second {
            self.floor = 0;
        }
    }
}

/// For each host its first slot and then the steps from each to the next, which takes a few bytes a claim.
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
            steps.push(slot - std::mem::replace(last, slot));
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
        let (mut record, stranger) = (JobRecord::default(), RunId::random(&mut random));
        let mut slots: Vec<i64> = (0..3000).map(|n| 1_800_000_000 + n * 60).collect();
        slots.chunks_mut(200).for_each(|nearby| random.shuffle(nearby));
        for (n, slot) in slots.iter().enumerate() {
            assert_eq!(record.claims.other_cron(*slot, stranger), None, "a later claim swallowed this slot");
            record.claims.add(*slot, &format!("web-{}", n % 5), RunId::random(&mut random));
        }
        let bytes = record.encode().unwrap();
        assert!(bytes.len() < 6000, "{} bytes", bytes.len());
        let claims = JobRecord::decode(&bytes).unwrap().claims;
        assert_eq!(claims, record.claims);
        assert!(slots.iter().all(|slot| claims.other_cron(*slot, stranger).is_some()));
        assert_eq!(claims.other_cron(slots[2999], stranger), Some(Some("web-4")));
    }
}

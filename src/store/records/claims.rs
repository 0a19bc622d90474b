//! Which of a job's slots have started, and on which hosts.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::RunId;

/// How many slots are listed with their host. Older ones are covered by [`Claims::floor`].
const MAX_CLAIMS: usize = 1000;
const MAX_CLAIMANTS: usize = 16;

/// The slots that have started, in seconds since 1970. Each is listed: with only the latest one kept, a host whose
/// clock is fast would make the other hosts' slots count as claimed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "PackedClaims", into = "PackedClaims")]
pub struct Claims {
    /// Every slot up to this one counts as claimed.
    floor: i64,
    /// The host that claimed each slot after `floor`.
    hosts: BTreeMap<i64, Arc<str>>,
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
        if slot <= self.floor || self.hosts.get(&slot).is_some_and(|claimant| **claimant == *host) {
            return;
        }
        self.hosts.insert(slot, host.into());
        if self.hosts.len() > MAX_CLAIMS {
            self.floor = self.hosts.pop_first().map_or(self.floor, |(oldest, _)| oldest);
        }
        self.claimants.push(run);
        self.claimants.drain(..self.claimants.len().saturating_sub(MAX_CLAIMANTS));
    }

    /// Takes back the claim that a run has made, once it is sure not to start.
    pub fn withdraw(&mut self, slot: i64, run: RunId) {
        self.hosts.remove(&slot);
        self.disown(run);
    }

    /// Makes a run's claim count against that run too.
    pub fn disown(&mut self, run: RunId) {
        self.claimants.retain(|claimant| *claimant != run);
    }

    /// The stretches of time that are claimed, each as its first and last second.
    pub fn stretches(&self) -> impl Iterator<Item = (i64, i64)> {
        std::iter::once((0, self.floor)).chain(self.hosts.keys().map(|slot| (*slot, *slot)))
    }

    /// The claim on a slot, whichever run made it.
    pub fn on(&self, slot: i64) -> Option<Claim<'_>> {
        let host = self.hosts.get(&slot).map(|host| &**host);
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
    steps: BTreeMap<Arc<str>, Vec<i64>>,
    claimants: Vec<RunId>,
}

impl From<Claims> for PackedClaims {
    fn from(Claims { floor, hosts, claimants }: Claims) -> Self {
        let mut by_host = BTreeMap::<Arc<str>, (i64, Vec<i64>)>::new();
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
    use crate::store::records::{JobRecord, Record};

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

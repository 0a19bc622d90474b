//! The fleet's history as one host gives it, slot by slot.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use jiff::Timestamp;

use crate::*;

pub struct History {
    /// In order, without those that say only that a slot waits or that another host has it.
    by_slot: BTreeMap<(String, Timestamp), Vec<Value>>,
}

impl History {
    /// None if the store was too slow to be asked.
    pub fn on(host: &Host) -> Option<Self> {
        let listed = host.run(&["history", "--json", "--since", "1d"]).expect(0);
        if listed.stderr.contains("may be missing") {
            return None;
        }
        let mut by_slot = BTreeMap::<_, Vec<_>>::new();
        for event in listed.json().into_iter().filter(|it| it["event"] != "queue" && it["reason"] != "claimed") {
            for second in seconds_of(&event) {
                let slot = (event["job"].as_str().unwrap().to_owned(), Timestamp::from_second(second).unwrap());
                by_slot.entry(slot).or_default().push(event.clone());
            }
        }
        Some(Self { by_slot })
    }

    pub fn of_slot(&self, job: &str, slot: Timestamp) -> Vec<&Value> {
        self.by_slot.get(&(job.to_owned(), slot)).into_iter().flatten().collect()
    }
}

/// From the first to the last slot that an event is about. It must have a slot.
pub fn seconds_of(event: &Value) -> RangeInclusive<i64> {
    let [first, last] = if event["event"] == "missed" { ["first", "last"] } else { ["slot", "slot"] };
    time(&event[first]).as_second()..=time(&event[last]).as_second()
}

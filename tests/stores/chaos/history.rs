//! The fleet's history as one host gives it, slot by slot.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::*;

pub struct History {
    by_job: BTreeMap<String, Vec<Value>>,
}

impl History {
    /// None if the store was too slow to be asked.
    pub fn on(host: &Host) -> Option<Self> {
        let listed = host.run(&["history", "--json", "--since", "1d"]).expect(0);
        if listed.stderr.contains("may be missing") {
            return None;
        }
        let mut by_job = BTreeMap::<_, Vec<_>>::new();
        for event in listed.json() {
            by_job.entry(event["job"].as_str().unwrap().to_owned()).or_default().push(event);
        }
        Some(Self { by_job })
    }

    /// A slot's events in order, without those that say only that it waits or that another host has it.
    pub fn of_slot(&self, job: &str, slot: Timestamp) -> Vec<&Value> {
        let events = self.by_job.get(job).into_iter().flatten();
        events.filter(|it| is_about(it, slot) && it["event"] != "queue" && it["reason"] != "claimed").collect()
    }
}

pub fn is_about(event: &Value, slot: Timestamp) -> bool {
    match event["event"] == "missed" {
        true => (time(&event["first"])..=time(&event["last"])).contains(&slot),
        false => event.get("slot").is_some_and(|own| time(own) == slot),
    }
}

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
        let mut by_job = BTreeMap::<_, Vec<_>>::new();
        for event in events_on(host)? {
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

fn events_on(host: &Host) -> Option<Vec<Value>> {
    use solocron::model::{Name, Secret, Settings};
    use solocron::store::{Keys, Session, Store};
    let mut settings = Settings::default();
    settings.store.lock_store = Some(Secret::Text(host.url.clone()));
    settings.store.fleet = Some(host.fleet.into());
    let mut session = Session::new(Store::of(&settings).unwrap().unwrap()).unwrap();
    let table = host.lines("table.toml");
    let names: Vec<Name> =
        table.iter().filter_map(|it| it.strip_prefix("[jobs.")?.strip_suffix(']')?.parse().ok()).collect();
    let records = session.read_each(&names.iter().map(Keys::of_runs).collect::<Vec<_>>()).ok()?;
    let wanted: Vec<_> =
        names.into_iter().zip(records).map(|(name, it)| (name, it.unwrap().runs.kept_numbers())).collect();
    let mut events: Vec<_> =
        session.settled_runs(&wanted).ok()?.into_iter().flatten().flat_map(|run| run.events).collect();
    events.sort_by_key(|event| event.time);
    Some(events.iter().map(|event| serde_json::to_value(event).unwrap()).collect())
}

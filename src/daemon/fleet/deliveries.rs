//! Follows the fleet's alerts that are this daemon's to send, until the store knows that they have been delivered.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::handles::Handles;
use crate::fleet::FleetAlert;
use crate::model::Name;

#[derive(Default)]
pub struct Deliveries {
    /// By id, with [`FleetAlert::record`] and [`FleetAlert::job`].
    in_outbox: HashMap<u64, (Name, Name)>,
    /// The store may still list these.
    delivered: HashSet<u64>,
}

impl Deliveries {
    /// Sends those that are new.
    pub fn add(&mut self, handles: &Handles, alerts: Vec<FleetAlert>) {
        for FleetAlert { id, record, job, notifications } in alerts {
            if !self.delivered.contains(&id) && self.in_outbox.insert(id, (record, job)).is_none() {
                handles.alerts.send(notifications);
            }
        }
    }

    /// The alerts that have left the outbox since the last call, by the job whose record has them.
    pub fn take_delivered(&mut self, handles: &Handles) -> BTreeMap<Name, Vec<u64>> {
        let mut by_job: BTreeMap<Name, Vec<u64>> = BTreeMap::new();
        if !self.in_outbox.is_empty() {
            let undelivered = handles.alerts.jobs_with_alerts();
            for (id, (record, _)) in self.in_outbox.extract_if(|_, (_, job)| !undelivered.contains(job)) {
                self.delivered.insert(id);
                by_job.entry(record).or_default().push(id);
            }
        }
        by_job
    }

    pub fn forget_unless(&mut self, is_listed: impl Fn(&u64) -> bool) {
        self.delivered.retain(is_listed);
    }
}

//! What the stores' tasks have of the rest of the daemon.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::daemon::alerts::Alerts;
use crate::daemon::disk::Disk;
use crate::daemon::reporter::Reporter;
use crate::daemon::scheduler::Scheduler;
use crate::engine::Input;
use crate::model::FleetPause;
use crate::state::{StateDir, pauses};

pub struct Handles {
    pub state: StateDir,
    pub scheduler: Rc<Scheduler>,
    pub alerts: Rc<Alerts>,
    pub reporter: Rc<Reporter>,
    disk: Rc<Disk>,
    /// What each store that has answered says of `pause --all`.
    fleet_pauses: RefCell<BTreeMap<String, Option<FleetPause>>>,
}

impl Handles {
    pub fn new(
        state: &StateDir,
        scheduler: Rc<Scheduler>,
        alerts: Rc<Alerts>,
        disk: Rc<Disk>,
        reporter: Rc<Reporter>,
    ) -> Self {
        Self { state: state.clone(), scheduler, alerts, reporter, disk, fleet_pauses: RefCell::default() }
    }

    pub fn set_fleet_pause(&self, store: &str, pause: Option<FleetPause>) {
        self.fleet_pauses.borrow_mut().insert(store.to_owned(), pause);
        self.apply_fleet_pause();
    }

    /// Forgets the pauses of the stores that have left the table.
    pub fn keep_fleet_pauses(&self, is_in_table: impl Fn(&String) -> bool) {
        self.fleet_pauses.borrow_mut().retain(|store, _| is_in_table(store));
        let has_store = self.scheduler.table().jobs.iter().any(|job| job.has_store());
        // Until a store has answered, the copy from the state folder holds.
        if !has_store || !self.fleet_pauses.borrow().is_empty() {
            self.apply_fleet_pause();
        }
    }

    fn apply_fleet_pause(&self) {
        let pause = self.fleet_pauses.borrow().values().flatten().next().cloned();
        let is_same = match (self.scheduler.engine().fleet_pause(), &pause) {
            (Some(known), Some(pause)) => known.is_same_as(pause),
            (known, pause) => known.is_none() && pause.is_none(),
        };
        if !is_same {
            let copy = pauses::prepare_fleet(&self.state, pause.as_ref());
            // A disk that cannot be written is reported with the next event.
            drop(self.disk.submit(|| copy.save()));
            self.scheduler.input(Input::FleetPause(pause));
        }
    }
}

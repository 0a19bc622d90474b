//! The instants that are slots of a job. A job with `after` has those that all of its upstream jobs share.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::model::{Job, Table};
use crate::schedule::Timetable;
use crate::units::NANOSECOND;

/// Ends the search in schedules that never meet.
const MAX_SEARCH_STEPS: usize = 2000;

/// The timetables of the jobs at the head of the chain, which for most jobs is the job itself. Disabled jobs count.
pub struct JobSchedule<'a>(Vec<Timetable<'a>>);

impl<'a> JobSchedule<'a> {
    pub fn of(job: &'a Job, table: &'a Table) -> Self {
        let (mut timetables, mut seen, mut to_visit) = (Vec::new(), BTreeSet::new(), vec![job]);
        while let Some(job) = to_visit.pop() {
            if job.timing.after.is_empty() {
                timetables.push(Timetable::new(&job.schedules, &job.timing.timezone));
            }
            let upstream = job.timing.after.iter().filter(|name| seen.insert(*name));
            to_visit.extend(upstream.filter_map(|name| table.job(name)).map(|job| &**job));
        }
        Self(timetables)
    }

    /// The first slot at or after an instant.
    pub fn first_from(&self, time: Timestamp) -> Option<Timestamp> {
        self.search(time, |timetable, time| timetable.next(time - NANOSECOND))
    }

    /// The last slot at or before an instant.
    pub fn last_until(&self, time: Timestamp) -> Option<Timestamp> {
        self.search(time, Timetable::last_until)
    }

    /// The slots from one instant to another, both included.
    pub fn between(&self, from: Timestamp, until: Timestamp) -> impl Iterator<Item = Timestamp> {
        let slots = std::iter::successors(self.first_from(from), |slot| self.first_from(*slot + NANOSECOND));
        slots.take_while(move |slot| *slot <= until)
    }

    /// Moves to each timetable's `nearest` slot in turn, until all of them have the same one.
    fn search(
        &self,
        mut time: Timestamp,
        nearest: impl Fn(&Timetable<'a>, Timestamp) -> Option<Timestamp>,
    ) -> Option<Timestamp> {
        let mut agreeing = 0;
        for timetable in self.0.iter().cycle().take(MAX_SEARCH_STEPS * self.0.len()) {
            let slot = nearest(timetable, time)?;
            agreeing = if slot == time { agreeing + 1 } else { 1 };
            time = slot;
            if agreeing == self.0.len() {
                return Some(slot);
            }
        }
        None
    }
}

//! Acts on what the fleet has left unsettled: it takes up owed slots, has overdue ones settled, and follows chains,
//! `stop` and `pause --all`.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::handles::Handles;
use super::jobs::StoreJobs;
use super::runs::StoreRuns;
use crate::engine::{Input, OwedSlot};
use crate::fleet::pause::MAX_VIEW_INTERVAL;
use crate::fleet::{Member, Operation, View, Work, has_alert_work, needs_stand_in, tracker_of};
use crate::model::{Name, RunId, RunSpec, StopMode, Trigger};
use crate::store::{Records, RunState, Sweep, UnsettledRun};
use crate::sys::clock::uptime;
use crate::sys::hostname;

const MIN_VIEW_INTERVAL: Duration = Duration::from_millis(250);
/// With thousands of jobs unsettled, a view is taken less often.
const INTERVAL_PER_JOB: Duration = Duration::from_millis(2);

/// An offer of a slot: its job, its attempt, and the run that last had it.
type Offer = (Name, Timestamp, u32, RunId);

#[derive(Default)]
pub struct Watcher {
    /// The uptime at which the next view is due.
    pub next_view: Duration,
    /// Each is taken up once. A host that has then skipped it would otherwise do so for ever.
    seen_offers: HashSet<Offer>,
    /// For each job in a chain, the number of its first settled run that has not been seen.
    chain_positions: HashMap<Name, u64>,
}

impl Watcher {
    /// The jobs in chains, for [`View::take`].
    pub fn chains(&self, jobs: &StoreJobs) -> Vec<(Name, Option<u64>)> {
        let chained = jobs.table.jobs.iter().filter(|job| !job.timing.after.is_empty());
        let names: BTreeSet<&Name> = chained.flat_map(|job| job.timing.after.iter().chain([&job.name])).collect();
        let of_store = names.into_iter().filter(|name| jobs.get(name).is_some());
        of_store.map(|name| (name.clone(), self.chain_positions.get(name).copied())).collect()
    }

    pub fn plan_next_view(&mut self, jobs: &StoreJobs, unsettled_jobs: usize) {
        let lease = jobs.shortest_lease();
        let usual = (lease / 15).clamp(MIN_VIEW_INTERVAL, MAX_VIEW_INTERVAL);
        self.next_view = uptime() + usual.max((INTERVAL_PER_JOB * unsettled_jobs as u32).min(lease / 3));
    }

    /// Returns the operations that the view calls for.
    pub fn follow(
        &mut self,
        handles: &Handles,
        member: &mut Member,
        (jobs, runs): (&StoreJobs, &StoreRuns),
        view: View,
    ) -> Vec<Operation> {
        let (mut operations, mut offers) = (Vec::new(), Vec::new());
        for (name, records) in &view.unsettled {
            let job = jobs.known_as(name);
            let lease = jobs.shortest_lease();
            let is_abandoned = || member.up_for >= lease / 3 && needs_stand_in(records, member.id, lease);
            let job_or_stand_in = job.cloned().or_else(|| is_abandoned().then(|| jobs.stand_in(name))?);
            let sweep = Sweep { name, job: job_or_stand_in.as_deref(), host: hostname(), up_for: member.up_for };
            let mut needs_sweep = records.needs_sweep(&sweep) || has_alert_work(records, &sweep, member.id);
            for entry in &records.runs.unsettled {
                match &entry.state {
                    RunState::Running(running) if running.holder.host.as_deref() == Some(hostname()) => {
                        // Its own renewal is due, and must come first.
                        needs_sweep &= !(runs.holds(entry.run) && running.expires <= records.now);
                        if running.must_stop && runs.holds(entry.run) {
                            handles.scheduler.input(Input::Stop(entry.run, StopMode::Immediate));
                        }
                        operations.extend(report_logged_end(handles, jobs, name, entry));
                    }
                    _ => offers.extend(job.and_then(|it| offer(&it.name, records, entry))),
                }
            }
            if needs_sweep {
                let work = Work::Sweep { delivered: Vec::new(), former: jobs.former_name(name) };
                operations.push(Operation { name: name.clone(), job: job_or_stand_in, work });
            }
        }
        operations.extend(checks_of_waiting_runs(handles, jobs, &offers));
        self.take_up(handles, offers);
        self.follow_chains(handles, member, view);
        operations
    }

    fn take_up(&mut self, handles: &Handles, offers: Vec<(RunId, OwedSlot)>) {
        let (seen, now) = (std::mem::take(&mut self.seen_offers), Timestamp::now());
        let mut new = Vec::new();
        for (run, owed) in offers {
            let key = (owed.job.clone(), owed.slot, owed.attempt, run);
            new.extend((!seen.contains(&key) && now < owed.until).then_some(owed));
            self.seen_offers.insert(key);
        }
        if !new.is_empty() {
            new.sort_by_key(|owed| owed.slot);
            handles.scheduler.input(Input::FleetOwes(new));
        }
    }

    fn follow_chains(&mut self, handles: &Handles, member: &mut Member, View { chains, chain_events, .. }: View) {
        // Until a job has been accounted for, it is not known which earlier successes concern it.
        if chains.iter().any(|(_, records)| records.runs.since.is_none()) {
            return;
        }
        self.chain_positions = chains.iter().map(|(job, records)| (job.clone(), records.runs.settled)).collect();
        member.chain_trackers =
            Arc::new(chains.iter().map(|(job, records)| (job.clone(), tracker_of(records))).collect());
        if !chain_events.is_empty() {
            let since =
                |(job, records): &(Name, Records)| Some((job.clone(), records.to_local_time(records.runs.since?)));
            let since: BTreeMap<Name, Timestamp> = chains.iter().filter_map(since).collect();
            handles.scheduler.input(Input::FleetSettled { events: chain_events, since });
        }
    }
}

/// The slot that an entry leaves to any host, as a slot of `job`.
fn offer(job: &Name, records: &Records, entry: &UnsettledRun) -> Option<(RunId, OwedSlot)> {
    let RunState::Owed { not_before, until, .. } = entry.state else { return None };
    let (not_before, until) = (records.to_local_time(not_before), records.to_local_time(until));
    let UnsettledRun { run, trigger, attempt, slot, .. } = *entry;
    Some((run, OwedSlot { job: job.clone(), trigger, slot: slot?, attempt, not_before, until }))
}

/// For a run of this host that has ended while neither a daemon nor the store could be told.
fn report_logged_end(handles: &Handles, jobs: &StoreJobs, name: &Name, entry: &UnsettledRun) -> Option<Operation> {
    let exit = handles.scheduler.engine().ledger().last_exit(name)?.clone();
    let has_ended = exit.run == entry.run && exit.kind.is_final() && !handles.scheduler.runs().is_active(entry.run);
    Some(jobs.report(jobs.present_or_previous(name).filter(|_| has_ended)?, exit))
}

/// A run that waits here for a slot that is not on offer may have been started elsewhere, or stopped.
fn checks_of_waiting_runs(handles: &Handles, jobs: &StoreJobs, offers: &[(RunId, OwedSlot)]) -> Vec<Operation> {
    let offered: HashSet<_> = offers.iter().map(|(_, owed)| (&owed.job, Some(owed.slot), owed.attempt)).collect();
    let engine = handles.scheduler.engine();
    let slots = engine.registry().waiting().filter(|spec| spec.trigger.has_slots() && spec.trigger != Trigger::Boot);
    let unlisted = slots.filter(|spec| !offered.contains(&(&spec.job, spec.slot, spec.attempt)));
    let check = |spec: &RunSpec| {
        let job = jobs.get(&spec.job)?;
        Some(Operation::of(job, Work::Check(jobs.request(job, spec).into())))
    };
    unlisted.filter_map(check).collect()
}

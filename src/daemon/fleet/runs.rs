//! The daemon's runs that have one store, from their claim to their release.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::handles::Handles;
use super::jobs::StoreJobs;
use crate::control::{FromStore, RunnerCommand};
use crate::daemon::fleet_message::{Launch, RunnerSocket};
use crate::engine::Input;
use crate::fleet::{Operation, Work};
use crate::model::{
    Event, EventKind, Holder, Job, Name, OnBusy, OnStoreDown, Reason, RunId, StopMode, Trigger, Wait, wall_time_of,
};
use crate::store::{self, Decision, Grant, HOLDER_UPDATE_DELAY, Renewal, Request, Store};
use crate::sys::clock::uptime;

/// How many runs may be claimed and still have no runner. It leaves the rest of a burst to other hosts.
const MAX_UNLAUNCHED: usize = 50;
/// The least and the most time between the tries of a run whose lock is busy.
const BUSY_INTERVAL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));
const SLOW_ANSWER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct StoreRuns {
    /// By the number of their launch.
    claims: BTreeMap<u64, PendingClaim>,
    claim_numbers: HashMap<RunId, u64>,
    held: HashMap<RunId, Held>,
    /// The runs of an earlier daemon, until the store has next answered.
    attached: HashMap<RunId, (Arc<Job>, Grant, RunnerSocket)>,
    /// Where in a burst this host goes on. Each host begins elsewhere, so that they seldom ask for the same slot.
    next_claim: Option<u64>,
}

/// A run that the store has not granted yet.
struct PendingClaim {
    launch: Launch,
    /// Set once it has been sent. The store may then have granted it, even if no answer came.
    request: Option<Request>,
    /// Uptimes.
    next_try: Duration,
    last_answer: Duration,
    has_had_slow_answer: bool,
    /// What the engine has been told that it waits for.
    shown: Option<Wait>,
}

struct Held {
    job: Arc<Job>,
    grant: Grant,
    runner: Option<RunnerSocket>,
    /// False for a run with no lease: it goes without its store, or has lost the lock.
    is_renewed: bool,
    /// The uptime since which it has had something new for the store.
    has_news_since: Option<Duration>,
    /// When it was granted, if the store kept it waiting for that.
    held_up_until: Option<Timestamp>,
}

impl Held {
    /// Early enough that the runner does not begin a renewal of its own.
    fn renewal_due(&self, with_news: bool) -> Option<Duration> {
        let regular = self.grant.renewed_at + self.grant.request.lease / 8;
        let for_news = self.has_news_since.filter(|_| with_news).map_or(regular, |since| since + HOLDER_UPDATE_DELAY);
        self.is_renewed.then_some(regular.min(for_news))
    }
}

impl StoreRuns {
    pub fn count(&self) -> usize {
        self.claims.len() + self.held.len()
    }

    pub fn holds(&self, run: RunId) -> bool {
        self.held.contains_key(&run) || self.attached.contains_key(&run)
    }

    /// Whether a run is held up by a store that has just restarted.
    pub fn is_waiting_for_restart(&self) -> bool {
        self.claims.values().any(|claim| matches!(claim.shown, Some(Wait::Store { .. })))
    }

    /// Whether the store is to blame that this run was in the way of a slot.
    pub fn was_held_up_at(&self, run: RunId, slot: Option<Timestamp>, is_down: bool) -> bool {
        let granted = self.held.get(&run).and_then(|held| held.held_up_until);
        self.is_held_up_by_store(run, is_down) || slot.zip(granted).is_some_and(|(slot, granted)| slot <= granted)
    }

    /// Whether this run has had no answer from the store, or none but that it has just restarted.
    fn is_held_up_by_store(&self, run: RunId, is_down: bool) -> bool {
        let claim = self.claim_numbers.get(&run).map(|number| &self.claims[number]);
        claim.is_some_and(|claim| match claim.shown {
            Some(Wait::Store { .. }) => true,
            Some(_) => false,
            None => is_down || claim.has_had_slow_answer || uptime() - claim.last_answer > SLOW_ANSWER,
        })
    }

    pub fn add(&mut self, launch: Launch) {
        let (now, number) = (uptime(), launch.number);
        self.claim_numbers.insert(launch.spec.run, number);
        self.claims.insert(
            number,
            PendingClaim {
                launch,
                request: None,
                next_try: now,
                last_answer: now,
                has_had_slow_answer: false,
                shown: None,
            },
        );
    }

    /// `attached` is the job and grant of a run that an earlier daemon started.
    pub fn set_runner(&mut self, run: RunId, runner: RunnerSocket, attached: Option<(Arc<Job>, Grant)>) {
        if let Some((job, grant)) = attached {
            self.attached.insert(run, (job, grant, runner));
        } else if let Some(held) = self.held.get_mut(&run) {
            // It may have been renewed while it waited for its runner.
            runner.send(&RunnerCommand::Renewed(held.grant.renewed_at));
            held.runner = Some(runner);
        }
    }

    /// Keeps an event of a run that the store has granted, for its next renewal or its release.
    pub fn add_event(&mut self, event: &Event) {
        if let Some((_, grant, _)) = self.attached.get_mut(&event.run) {
            grant.add_event(event);
        }
        let Some(held) = self.held.get_mut(&event.run) else { return };
        held.grant.add_event(event);
        held.has_news_since.get_or_insert_with(uptime);
    }

    pub fn set_holder(&mut self, run: RunId, holder: Holder) {
        let Some(held) = self.held.get_mut(&run) else { return };
        held.grant.request.holder = holder;
        held.has_news_since.get_or_insert_with(uptime);
    }

    /// Forgets a run that has ended, and returns what the store must be told.
    pub fn end(&mut self, handles: &Handles, run: RunId) -> Option<Operation> {
        // Its skip has been reported, which takes back any grant.
        self.remove_claim(run);
        let Held { job, mut grant, .. } = self.remove_held(run)?;
        // Its runner may have died between logging its exit and reporting that.
        if let Some(exit) = handles.scheduler.engine().ledger().last_exit(&job.name).filter(|exit| exit.run == run)
            && grant.events.last().is_none_or(|last| last.time < exit.time)
            && exit.kind.is_final()
        {
            grant.add_event(exit);
        }
        Some(Operation::of(&job, Work::Release(grant.into())))
    }

    /// The same for a run that waits in the engine again.
    pub fn give_back(&mut self, run: RunId) -> Option<Operation> {
        let claimed = self.remove_claim(run).and_then(|claim| Some((claim.launch.job, claim.request?)));
        let (job, request) = claimed.or_else(|| self.remove_held(run).map(|held| (held.job, held.grant.request)))?;
        Some(Operation::of(&job, Work::GiveBack(request.into())))
    }

    fn remove_claim(&mut self, run: RunId) -> Option<PendingClaim> {
        self.claims.remove(&self.claim_numbers.remove(&run)?)
    }

    fn remove_held(&mut self, run: RunId) -> Option<Held> {
        self.attached.remove(&run);
        let held = self.held.remove(&run)?;
        if let Some(runner) = &held.runner {
            runner.send(&RunnerCommand::Released);
        }
        Some(held)
    }

    /// None until there is room for many, so that a burst is claimed in batches.
    fn room_for_claims(&self) -> usize {
        let room = MAX_UNLAUNCHED.saturating_sub(self.held.values().filter(|held| held.runner.is_none()).count());
        if room < MAX_UNLAUNCHED / 2 { 0 } else { room }
    }

    /// Whether more claims were due than one round could take. A run's news can then wait.
    fn is_in_burst(&self) -> bool {
        self.next_claim.is_some_and(|number| self.claims.contains_key(&number))
    }

    /// The uptime at which a claim or a renewal is next due.
    pub fn next_due(&self) -> Option<Duration> {
        let (has_room, with_news) = (self.room_for_claims() > 0, !self.is_in_burst());
        let claims = self.claims.values().filter(|_| has_room).map(|claim| claim.next_try);
        claims.chain(self.held.values().filter_map(|held| held.renewal_due(with_news))).min()
    }

    /// The renewals that are due, with those that soon would be.
    pub fn renewals(&mut self) -> Vec<Operation> {
        let (now, with_news) = (uptime(), !self.is_in_burst());
        let is_any_old = self.held.values().any(|held| held.renewal_due(false).is_some_and(|due| due <= now));
        let is_due = |held: &&mut Held| {
            let early = if is_any_old { held.grant.request.lease / 16 } else { Duration::ZERO };
            held.renewal_due(with_news).is_some_and(|due| due <= now + early)
        };
        let renew = |held: &mut Held| {
            held.has_news_since = None;
            Operation::of(&held.job, Work::Renew(held.grant.clone().into()))
        };
        self.held.values_mut().filter(is_due).map(renew).collect()
    }

    /// The claims to make now, each with the number of its launch. Those of jobs that are not `is_ready` wait.
    pub fn claims(&mut self, jobs: &StoreJobs, is_ready: impl Fn(&Name) -> bool) -> Vec<(u64, Operation)> {
        let (now, room) = (uptime(), self.room_for_claims());
        if room == 0 {
            return Vec::new();
        }
        let is_due = |(_, claim): &(&u64, &PendingClaim)| claim.next_try <= now && is_ready(&claim.launch.job.name);
        let mut due: Vec<u64> = self.claims.iter().filter(is_due).map(|(number, _)| *number).collect();
        if due.len() > room {
            let resume = |next| due.partition_point(|number| *number < next);
            let first = self.next_claim.map_or_else(|| fastrand::usize(..due.len()), resume);
            due.rotate_left(first);
        }
        self.next_claim = due.get(room).copied();
        let claim = |number: u64| {
            let claim = self.claims.get_mut(&number)?;
            let Launch { job, spec, .. } = &claim.launch;
            let until = spec.wait_until.unwrap_or(spec.due + job.locking.queue_timeout);
            let request = jobs.request(job, spec).owed_until(Some(wall_time_of(until, (Timestamp::now(), now))));
            claim.request = Some(request.clone());
            Some((number, Operation::of(job, Work::Claim(request.into()))))
        };
        due.into_iter().take(room).filter_map(claim).collect()
    }

    /// Takes on the leases that an earlier daemon had from the same store, whose data began at `created`. The runner of
    /// any other keeps its own.
    pub fn adopt_leases(&mut self, created: Option<Timestamp>) {
        for (run, (job, grant, runner)) in self.attached.drain() {
            if grant.epoch.map(|epoch| epoch.created) == created {
                let (runner, has_news_since) = (Some(runner), Some(uptime()));
                self.held
                    .insert(run, Held { job, grant, runner, is_renewed: true, has_news_since, held_up_until: None });
            }
        }
    }

    pub fn on_renewal(&mut self, handles: &Handles, grant: &Grant, renewal: Renewal, sent_at: Duration) {
        let run = grant.request.run;
        let Some(held) = self.held.get_mut(&run).filter(|held| held.grant.fence == grant.fence) else { return };
        match renewal {
            Renewal::Renewed { must_stop } => {
                held.grant.renewed_at = sent_at;
                if let Some(runner) = &held.runner {
                    runner.send(&RunnerCommand::Renewed(sent_at));
                }
                if must_stop {
                    handles.scheduler.input(Input::Stop(run, StopMode::Immediate));
                }
            }
            // The runner finds that out with a renewal of its own.
            Renewal::Lost(_) => held.is_renewed = false,
        }
    }

    /// Launches, skips or keeps a run, as the store has decided.
    pub fn on_decision(
        &mut self,
        handles: &Handles,
        store: &Store,
        number: u64,
        decision: Decision,
        sent_at: Duration,
    ) {
        let (scheduler, now) = (&handles.scheduler, uptime());
        let Some(claim) = self.claims.get_mut(&number).filter(|claim| scheduler.runs().is_pending(&claim.launch))
        else {
            return;
        };
        let (job, spec) = (claim.launch.job.clone(), claim.launch.spec.clone());
        let request = claim.request.take().expect("a claim that is answered has been sent");
        claim.has_had_slow_answer |= now - claim.last_answer > SLOW_ANSWER;
        claim.last_answer = now;
        let has_waited_too_long = || {
            let until = scheduler.engine().registry().spec(spec.run).and_then(|spec| spec.wait_until);
            spec.is_owed() && until.is_some_and(|until| now >= until)
        };
        let skip = match decision {
            // Too little of the lease is left to start a run on. The next round extends it.
            Decision::Granted { .. } if now - sent_at >= job.store.lease / 3 => return claim.request = Some(request),
            Decision::Granted { fence } => {
                let grant = store.grant(request, fence, sent_at);
                return self.launch(handles, spec.run, FromStore::Granted(grant.clone().into()), grant);
            }
            Decision::Busy(holder) => {
                let interval = (now.saturating_sub(spec.due) / 4).clamp(BUSY_INTERVAL.0, BUSY_INTERVAL.1);
                match spec.on_busy(now) {
                    OnBusy::Skip(reason) => EventKind::skip(reason, Some(holder)),
                    OnBusy::TryUntil(deadline) => return claim.next_try = deadline.min(now + interval),
                    // While it waits it must not keep its place in the pool.
                    OnBusy::WaitUntil(_) if job.locking.pool.is_some() => {
                        return scheduler.take_back(spec.run, Wait::Lock, Some(holder), false);
                    }
                    OnBusy::WaitUntil(deadline) => {
                        (claim.next_try, claim.shown) = (deadline.min(now + interval), Some(Wait::Lock));
                        return scheduler.input(Input::Delayed(spec.run, Wait::Lock, holder));
                    }
                }
            }
            // Otherwise it could start after the fleet has settled its slot as skipped.
            Decision::JustRestarted(left) if has_waited_too_long() => {
                EventKind::store_down(store::just_restarted(store.label(), left))
            }
            Decision::JustRestarted(left) => {
                claim.next_try = now + left.min(BUSY_INTERVAL.1);
                if !matches!(claim.shown, Some(Wait::Store { .. })) {
                    let wait = Wait::Store { error: store::just_restarted(store.label(), left) };
                    claim.shown = Some(wait.clone());
                    scheduler.input(Input::Delayed(spec.run, wait, Holder::default()));
                }
                return;
            }
            // A worker is never skipped. The engine tries it again for as long as it wants it.
            Decision::Paused if spec.trigger == Trigger::Always => {
                return scheduler.take_back(spec.run, Wait::Launch, None, false);
            }
            Decision::ClaimUnknown if job.store.on_store_down == OnStoreDown::Run => {
                return self.launch_without_store(handles, spec.run, request, store::claim_unknown(store.label()));
            }
            Decision::ClaimUnknown => EventKind::store_down(store::claim_unknown(store.label())),
            Decision::ClockSkew(skew) => EventKind::store_down(format!("cannot use {}: {skew}", store.label())),
            refusal => skip_for(refusal),
        };
        self.remove_claim(spec.run);
        scheduler.end_unlaunched(&spec, skip);
    }

    /// Gives up on each claim that `is_overdue` picks, by its number, its job and for how long it has had no answer.
    pub fn on_failure(
        &mut self,
        handles: &Handles,
        jobs: &StoreJobs,
        error: &str,
        is_overdue: impl Fn(u64, &Job, Duration) -> bool,
    ) {
        let (scheduler, now) = (&handles.scheduler, uptime());
        let is_given_up = |PendingClaim { launch, last_answer, .. }: &&PendingClaim| {
            is_overdue(launch.number, &launch.job, now - *last_answer) && scheduler.runs().is_pending(launch)
        };
        let overdue: Vec<Launch> = self.claims.values().filter(is_given_up).map(|claim| claim.launch.clone()).collect();
        for Launch { job, spec, .. } in overdue {
            let store_until = scheduler.engine().registry().spec(spec.run).and_then(|spec| spec.store_until);
            if job.store.on_store_down == OnStoreDown::Run {
                self.launch_without_store(handles, spec.run, jobs.request(&job, &spec), error.to_owned());
            } else if spec.trigger == Trigger::Always || store_until.is_some_and(|until| now < until) {
                scheduler.take_back(spec.run, Wait::Store { error: error.to_owned() }, None, false);
            } else {
                scheduler.end_unlaunched(&spec, EventKind::store_down(error.to_owned()));
            }
        }
    }

    /// Its events are kept all the same, for the fleet's history.
    fn launch_without_store(&mut self, handles: &Handles, run: RunId, request: Request, error: String) {
        self.launch(handles, run, FromStore::Unavailable(error), Grant::none(request));
    }

    fn launch(&mut self, handles: &Handles, run: RunId, from_store: FromStore, grant: Grant) {
        let held_up_until = self.is_held_up_by_store(run, false).then(Timestamp::now);
        let Some(PendingClaim { mut launch, .. }) = self.remove_claim(run) else { return };
        if let Some(spec) = handles.scheduler.engine().registry().spec(run) {
            // Its wait may have been logged meanwhile.
            launch.spec = spec.clone();
        }
        let (job, is_renewed) = (launch.job.clone(), matches!(from_store, FromStore::Granted(_)));
        self.held.insert(run, Held { job, grant, runner: None, is_renewed, has_news_since: None, held_up_until });
        handles.scheduler.launch(launch, Some(from_store));
    }
}

/// The skip for a slot that the store says is not to run.
pub fn skip_for(refusal: Decision) -> EventKind {
    match refusal {
        Decision::Claimed(holder) => EventKind::skip(Reason::Claimed, holder),
        Decision::CalledOff(skip) => *skip,
        _ => EventKind::skip(Reason::Paused, None),
    }
}

//! Who may run: the protocol, as functions from records to records.
//!
//! Each may be applied twice for the same run with no harm, since a write whose answer is lost is tried again.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::connection::NativeLock;
use super::record::Tenancy;
use super::view::{Facts, Subject};
use crate::model::{Event, Holder, Job, Name, Overlap, Pause, RunId, RunSpec, Trigger};
use crate::units::format_duration;

/// How far a host's clock may be from the store's.
const TOLERANCE: Duration = Duration::from_secs(600);

/// What a run asks of the store.
#[derive(Clone)]
pub struct Request {
    run: RunId,
    trigger: Trigger,
    /// None under `overlap = "allow"`.
    lock: Option<Name>,
    /// None for `solocron lock`, which is no run of a job. One of the two is always set.
    job: Option<Name>,
    slot: Option<i64>,
    key: Option<String>,
    pub(super) lease: Duration,
    pub(super) holder: Holder,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Granted {
        fence: u64,
    },
    Busy(Holder),
    Claimed(Option<Holder>),
    Paused,
    /// The store has just started, and for this much longer an earlier holder may be running unknown to it.
    TooSoon(Duration),
    /// The slot is from before the store started, and its claim may have been lost.
    Forgotten,
    /// This host's clock is too far off, as the text says.
    Skewed(String),
}

impl Request {
    pub fn new(job: &Job, spec: &RunSpec, holder: &Holder) -> Self {
        let exclusive = job.locking.overlap != Overlap::Allow;
        // `@reboot` belongs to one host.
        let slot = spec.slot.filter(|_| matches!(spec.trigger, Trigger::Schedule | Trigger::CatchUp));
        Self {
            run: spec.run,
            trigger: spec.trigger,
            lock: exclusive.then(|| job.lock.clone()),
            job: (spec.trigger != Trigger::Lock || !exclusive).then(|| job.name.clone()),
            slot: slot.map(Timestamp::as_second),
            key: job.store.store_key.clone().filter(|_| exclusive),
            lease: job.store.lease,
            holder: holder.clone(),
        }
    }

    pub(super) fn subject(&self) -> Subject<'_> {
        (self.lock.as_ref(), self.job.as_ref())
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.lock.is_some()
    }

    pub(super) fn native(&self) -> Option<NativeLock<'_>> {
        self.key.as_deref().map(|key| NativeLock { key, run: self.run, lease: self.lease })
    }
}

impl Facts {
    /// Checks the pause, the claim and the lease, and only if all allow it writes the last two.
    pub fn take(&mut self, request: &Request) -> Decision {
        if let Some(skew) = self.skew() {
            return Decision::Skewed(skew);
        }
        self.job.claims.forget_after((self.now + 2 * TOLERANCE).as_second());
        if !self.is_tenant(request) {
            if let Some(refusal) = self.refusal(request) {
                return refusal;
            }
            // The clock keeps the fence growing when the store has forgotten the last one.
            let fence = self.lock.fence.max(self.job.fence).saturating_add(1).max(self.now.as_microsecond() as u64);
            (self.lock.fence, self.job.fence) = (fence, fence);
        }
        self.claim(request);
        self.extend(request);
        Decision::Granted { fence: self.lock.fence }
    }

    fn refusal(&self, request: &Request) -> Option<Decision> {
        if !matches!(request.trigger, Trigger::Manual | Trigger::Lock) && self.pause().is_some() {
            return Some(Decision::Paused);
        }
        if let Some(host) = request.slot.and_then(|slot| self.job.claims.other_cron(slot, request.run)) {
            return Some(Decision::Claimed(host.map(|host| Holder { host: Some(host.into()), ..Holder::default() })));
        }
        if let Some(tenancy) = self.tenancy() {
            return Some(Decision::Busy(tenancy.holder));
        }
        if self.forgetful && request.slot.zip(self.remembers_from).is_some_and(|(slot, from)| slot < from.as_second()) {
            return Some(Decision::Forgotten);
        }
        let safe_from = self.remembers_from.filter(|_| request.is_exclusive())? + request.lease;
        (self.now < safe_from).then(|| Decision::TooSoon(safe_from.duration_since(self.now).unsigned_abs()))
    }

    /// Extends the lease, or restores one that the store has forgotten or let lapse. It fails if anyone has acquired since.
    pub fn renew(&mut self, request: &Request, fence: u64) -> Result<(), Option<Holder>> {
        if self.lock.fence > fence {
            return Err(self.tenancy().map(|tenancy| tenancy.holder));
        }
        self.lock.fence = fence;
        self.extend(request);
        Ok(())
    }

    /// Ends the lease if it is still this run's, and notes how the run went. The claim stays.
    pub fn release(&mut self, request: &Request, exit: &Event) {
        if self.is_tenant(request) {
            self.lock.lease = None;
        }
        // A restart may have lost it.
        self.claim(request);
        self.job.last_exit = serde_json::to_value(Event { time: exit.time + self.ahead, ..exit.clone() }).ok();
    }

    /// Pauses the job, or with no pause resumes it.
    pub fn set_pause(&mut self, pause: Option<Pause>) {
        match (pause, &mut self.job.pause) {
            (Some(pause), stored) => *stored = Some(shifted(pause, self.ahead)),
            (None, Some(stored)) if stored.is_active_at(self.now) => stored.until = Some(self.now),
            (None, _) => {}
        }
    }

    fn is_tenant(&self, request: &Request) -> bool {
        self.lock.lease.as_ref().is_some_and(|tenancy| tenancy.run == request.run)
    }

    fn claim(&mut self, request: &Request) {
        if let Some(slot) = request.slot {
            self.job.claims.add(slot, request.holder.host.as_deref().unwrap_or_default(), request.run);
        }
    }

    fn extend(&mut self, request: &Request) {
        let holder = Holder { since: request.holder.since.map(|since| since + self.ahead), ..request.holder.clone() };
        let expires = self.now + request.lease;
        self.lock.lease = Some(Tenancy { run: request.run, trigger: request.trigger, expires, holder });
    }

    pub fn skew(&self) -> Option<String> {
        let (size, side) = (self.ahead.unsigned_abs(), if self.ahead.is_positive() { "behind" } else { "ahead of" });
        (size > TOLERANCE).then(|| {
            let (size, limit) = (format_duration(size), format_duration(TOLERANCE));
            format!("this host's clock is {size} {side} the store's, and the limit is {limit}; set the wrong one right")
        })
    }

    /// The lease in force, with its holder's age on this host's clock.
    pub fn tenancy(&self) -> Option<Tenancy> {
        let mut tenancy = self.lock.lease.clone().filter(|tenancy| self.now < tenancy.expires)?;
        tenancy.holder.since = tenancy.holder.since.map(|since| shift(since, -self.ahead));
        Some(tenancy)
    }

    /// The pause in force, on this host's clock.
    pub fn pause(&self) -> Option<Pause> {
        self.job.pause.filter(|pause| pause.is_active_at(self.now)).map(|pause| shifted(pause, -self.ahead))
    }

    /// The job's latest exit, on this host's clock.
    pub fn last_exit(&self) -> Option<Event> {
        let exit: Event = serde_json::from_value(self.job.last_exit.clone()?).ok()?;
        Some(Event { time: shift(exit.time, -self.ahead), ..exit })
    }

    /// The instant up to which the fleet owes the job nothing, if it has ever run a slot.
    pub fn settled_through(&self) -> Option<Timestamp> {
        let claimed = Timestamp::from_second(self.job.claims.latest()?).ok()?;
        let paused = self.job.pause.map(|pause| pause.until.unwrap_or(self.now).min(self.now));
        Some(paused.map_or(claimed, |paused| paused.max(claimed)))
    }
}

fn shift(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(time)
}

fn shifted(pause: Pause, by: SignedDuration) -> Pause {
    Pause { since: shift(pause.since, by), until: pause.until.map(|until| shift(until, by)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{EventKind, Exit};

    const LEASE: Duration = Duration::from_secs(30);
    const NOON: i64 = 1_800_000_000;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(NOON + second).unwrap()
    }

    fn request(slot: i64) -> Request {
        let (run, name) = (RunId::random(&mut crate::sys::random_generator()), "backup".parse().ok());
        let (trigger, slot, holder) = (Trigger::Schedule, Some(NOON + slot), Holder::default());
        Request { run, trigger, lock: name.clone(), job: name, slot, key: None, lease: LEASE, holder }
    }

    fn granted(facts: &mut Facts, request: &Request) -> u64 {
        match facts.take(request) {
            Decision::Granted { fence } => fence,
            refusal => panic!("{refusal:?}"),
        }
    }

    fn release(facts: &mut Facts, request: &Request) {
        let spec = RunSpec::on_request(request.run, request.job.clone().unwrap(), request.trigger, LEASE, None);
        facts.release(request, &spec.event(facts.now, "web-1", EventKind::Exit(Exit::default())));
    }

    #[test]
    fn only_its_owner_renews_or_releases_a_lease() {
        let (mut facts, old, new) = (Facts { now: at(0), ..Facts::default() }, request(0), request(30));
        let stale = granted(&mut facts, &old);
        facts.now = at(29);
        assert!(matches!(facts.take(&new), Decision::Busy(_)));
        facts.now = at(30);
        assert!(granted(&mut facts, &new) > stale);
        assert!(facts.renew(&old, stale).is_err());
        release(&mut facts, &old);
        assert_eq!(facts.tenancy().unwrap().run, new.run);
        release(&mut facts, &new);
        assert!(facts.renew(&old, stale).is_err(), "another has run meanwhile");
    }

    #[test]
    fn after_a_restart_the_holder_restores_its_lease_and_claim_and_others_wait() {
        let holder = request(0);
        let fence = granted(&mut Facts { now: at(0), ..Facts::default() }, &holder);
        let mut facts = Facts { now: at(11), remembers_from: Some(at(10)), ..Facts::default() };
        assert_eq!(facts.take(&request(11)), Decision::TooSoon(Duration::from_secs(29)));
        assert_eq!(facts.renew(&holder, fence), Ok(()));
        assert!(matches!(facts.take(&request(11)), Decision::Busy(_)));
        release(&mut facts, &holder);
        facts.now = at(40);
        assert!(matches!(facts.take(&request(0)), Decision::Claimed(_)));
        assert!(granted(&mut facts, &request(11)) > fence);
    }

    #[test]
    fn a_slot_from_before_a_restart_runs_only_if_the_store_logs_its_writes() {
        let restarted = |forgetful| Facts { now: at(50), remembers_from: Some(at(10)), forgetful, ..Facts::default() };
        assert_eq!(restarted(true).take(&request(9)), Decision::Forgotten);
        granted(&mut restarted(true), &request(10));
        granted(&mut restarted(true), &Request { slot: None, ..request(9) });
        granted(&mut restarted(false), &request(9));
    }

    #[test]
    fn claims_made_while_every_clock_was_a_year_ahead_do_not_stop_the_job() {
        let mut facts = Facts::default();
        for second in (0..1100).map(|n| 365 * 86_400 + n).chain([0]) {
            let (request, before) = (request(second), facts.lock.fence);
            facts.now = at(second);
            assert!(granted(&mut facts, &request) > before);
            release(&mut facts, &request);
        }
    }

    #[test]
    fn slots_in_a_pause_are_not_owed() {
        let mut facts = Facts { now: at(0), ..Facts::default() };
        granted(&mut facts, &request(0));
        facts.set_pause(Some(Pause::starting(at(0), None)));
        facts.now = at(500);
        facts.set_pause(None);
        facts.now = at(900);
        assert_eq!((facts.pause(), facts.settled_through()), (None, Some(at(500))));
    }
}

//! Who may run: the locking protocol, as pure functions that change records.
//!
//! Applying one twice for the same run does no harm. That is needed because a write whose answer is lost is tried
//! again.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::backend::NativeLock;
use super::record::{Claim, LeaseRecord};
use super::snapshot::{RecordKeys, Records};
use crate::model::{Event, EventKind, Holder, Job, Name, Overlap, Pause, RunId, RunSpec, Trigger};
use crate::units::format_duration;

/// How far a host's clock may be from the store's.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(600);

/// What a run asks of the store.
#[derive(Clone)]
pub struct Request {
    run: RunId,
    trigger: Trigger,
    /// None under `overlap = "allow"`.
    lock: Option<Name>,
    /// None for `solocron lock`, which is no run of a job. One of the two is always set.
    job: Option<Name>,
    /// The slot to claim, in seconds since 1970.
    slot: Option<i64>,
    attempt: u32,
    /// The name of the native lock, from `store_key`.
    native_key: Option<String>,
    pub(super) lease: Duration,
    pub(super) holder: Holder,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Granted {
        fence: u64,
    },
    Busy(Holder),
    /// Another run has claimed the slot.
    Claimed(Option<Holder>),
    Paused,
    /// The store has just started and may have lost a lease. Its holder may still be running for this much longer.
    JustRestarted(Duration),
    /// The slot is from before the store started, and its claim may have been lost.
    ClaimUnknown,
    /// This host's clock is too far off, as the text says.
    ClockSkew(String),
}

impl Request {
    pub fn new(job: &Job, spec: &RunSpec, holder: &Holder) -> Self {
        let exclusive = job.locking.overlap != Overlap::Allow;
        // An `@reboot` run belongs to one host, so it claims no slot.
        let slot = spec.slot.filter(|_| spec.trigger != Trigger::Boot);
        // Hosts of 0.1.0 cannot read a lease with a trigger that they do not know.
        let trigger =
            if matches!(spec.trigger, Trigger::After | Trigger::Always) { Trigger::Schedule } else { spec.trigger };
        Self {
            run: spec.run,
            trigger,
            attempt: spec.attempt,
            lock: exclusive.then(|| job.lock.clone()),
            job: (spec.trigger != Trigger::Lock || !exclusive).then(|| job.name.clone()),
            slot: slot.map(Timestamp::as_second),
            native_key: job.store.store_key.clone().filter(|_| exclusive),
            lease: job.store.lease,
            holder: holder.clone(),
        }
    }

    pub(super) fn keys(&self) -> RecordKeys<'_> {
        RecordKeys { lock: self.lock.as_ref(), job: self.job.as_ref() }
    }

    /// Whether the slot has started before, so that its claim is no reason to refuse.
    fn is_repeat(&self) -> bool {
        self.attempt > 1
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.lock.is_some()
    }

    pub(super) fn native_lock(&self) -> Option<NativeLock<'_>> {
        self.native_key.as_deref().map(|key| NativeLock { key, run: self.run, lease: self.lease })
    }
}

impl Records {
    /// Takes the lease and claims the slot, unless a pause, another claim or another lease forbids it.
    pub fn acquire(&mut self, request: &Request) -> Decision {
        if let Some(skew) = self.clock_skew() {
            return Decision::ClockSkew(skew);
        }
        self.job.claims.forget_after((self.now + 2 * MAX_CLOCK_SKEW).as_second());
        if !self.is_leased_to(request)
            && let Some(refusal) = self.refusal(request)
        {
            return refusal;
        }
        // The lease may still be that of the run's last attempt, which needs the lower fence.
        if !self.is_leased_to(request) || request.is_repeat() {
            // The fence is at least the clock in microseconds, so that it still grows after the store has lost the last
            // one.
            let fence = self.lock.fence.max(self.job.fence).saturating_add(1).max(self.now.as_microsecond() as u64);
            self.lock.fence = fence;
            self.job.fence = fence;
        }
        self.claim_slot(request);
        self.extend_lease(request);
        Decision::Granted { fence: self.lock.fence }
    }

    fn refusal(&self, request: &Request) -> Option<Decision> {
        if !matches!(request.trigger, Trigger::Manual | Trigger::Lock) && self.pause().is_some() {
            return Some(Decision::Paused);
        }
        let first_start = request.slot.filter(|_| !request.is_repeat());
        if let Some(slot) = first_start
            && let Some(Claim { host }) = self.job.claims.by_another_run(slot, request.run)
        {
            return Some(Decision::Claimed(host.map(|host| Holder { host: Some(host.into()), ..Holder::default() })));
        }
        if let Some(last) = self.last_exit().filter(|last| request.is_repeat() && last.run != request.run)
            && last.slot.map(Timestamp::as_second) == request.slot
            && matches!(&last.kind, EventKind::Exit(exit) if exit.attempt >= request.attempt)
        {
            return Some(Decision::Claimed(Some(Holder { host: Some(last.host), ..Holder::default() })));
        }
        if let Some(lease) = self.live_lease() {
            return Some(Decision::Busy(lease.holder));
        }
        let restarted_at = self.restarted_at?;
        if self.is_volatile && first_start.is_some_and(|slot| slot < restarted_at.as_second()) {
            return Some(Decision::ClaimUnknown);
        }
        let safe_from = restarted_at + request.lease;
        if request.is_exclusive() && self.now < safe_from {
            return Some(Decision::JustRestarted(safe_from.duration_since(self.now).unsigned_abs()));
        }
        None
    }

    /// Extends the lease, or restores one that the store has lost or let lapse. If another run has acquired the lock
    /// since, it fails with the present holder, if there is one.
    pub fn renew(&mut self, request: &Request, fence: u64) -> Result<(), Option<Holder>> {
        if self.lock.fence > fence {
            return Err(self.live_lease().map(|lease| lease.holder));
        }
        self.lock.fence = fence;
        self.extend_lease(request);
        Ok(())
    }

    /// Ends the lease if it is still this run's, and notes how the run went. The claim stays.
    pub fn release(&mut self, request: &Request, exit: &Event) {
        if self.is_leased_to(request) {
            self.lock.lease = None;
        }
        // The claim is written again, in case a restart of the store has lost it.
        self.claim_slot(request);
        self.job.last_exit = serde_json::to_value(Event { time: exit.time + self.clock_offset, ..exit.clone() }).ok();
    }

    /// Pauses the job, or resumes it if `pause` is None.
    pub fn set_pause(&mut self, pause: Option<Pause>) {
        match (pause, &mut self.job.pause) {
            (Some(pause), stored) => *stored = Some(shift_pause(pause, self.clock_offset)),
            (None, Some(stored)) if stored.is_active_at(self.now) => stored.until = Some(self.now),
            (None, _) => {}
        }
    }

    fn is_leased_to(&self, request: &Request) -> bool {
        self.lock.lease.as_ref().is_some_and(|lease| lease.run == request.run)
    }

    fn claim_slot(&mut self, request: &Request) {
        if let Some(slot) = request.slot {
            self.job.claims.add(slot, request.holder.host.as_deref().unwrap_or_default(), request.run);
        }
    }

    fn extend_lease(&mut self, request: &Request) {
        let holder =
            Holder { since: request.holder.since.map(|since| since + self.clock_offset), ..request.holder.clone() };
        let expires = self.now + request.lease;
        self.lock.lease = Some(LeaseRecord { run: request.run, trigger: request.trigger, expires, holder });
    }

    /// The error to report if this host's clock is too far from the store's.
    pub fn clock_skew(&self) -> Option<String> {
        if self.clock_offset.unsigned_abs() <= MAX_CLOCK_SKEW {
            return None;
        }
        let size = format_duration(self.clock_offset.unsigned_abs());
        let side = if self.clock_offset.is_positive() { "behind" } else { "ahead of" };
        let limit = format_duration(MAX_CLOCK_SKEW);
        Some(format!(
            "this host's clock is {size} {side} the store's, and the limit is {limit}; fix the clock that is wrong"
        ))
    }

    /// The lease in force, with its holder's age on this host's clock.
    pub fn live_lease(&self) -> Option<LeaseRecord> {
        let mut lease = self.lock.lease.clone().filter(|lease| self.now < lease.expires)?;
        lease.holder.since = lease.holder.since.map(|since| shift(since, -self.clock_offset));
        Some(lease)
    }

    /// The pause in force, on this host's clock.
    pub fn pause(&self) -> Option<Pause> {
        self.job
            .pause
            .clone()
            .filter(|pause| pause.is_active_at(self.now))
            .map(|pause| shift_pause(pause, -self.clock_offset))
    }

    /// The job's latest exit, on this host's clock.
    pub fn last_exit(&self) -> Option<Event> {
        let exit: Event = serde_json::from_value(self.job.last_exit.clone()?).ok()?;
        Some(Event { time: shift(exit.time, -self.clock_offset), ..exit })
    }

    /// The latest claimed slot or the end of the latest pause: no slot up to then needs to be caught up on. None if no
    /// slot has been claimed.
    pub fn settled_through(&self) -> Option<Timestamp> {
        let claimed = Timestamp::from_second(self.job.claims.latest()?).ok()?;
        let paused = self.job.pause.as_ref().map(|pause| pause.until.unwrap_or(self.now).min(self.now));
        Some(paused.map_or(claimed, |paused| paused.max(claimed)))
    }
}

fn shift(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(time)
}

fn shift_pause(pause: Pause, by: SignedDuration) -> Pause {
    Pause { since: shift(pause.since, by), until: pause.until.map(|until| shift(until, by)), ..pause }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Exit;

    const LEASE: Duration = Duration::from_secs(30);
    const NOON: i64 = 1_800_000_000;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(NOON + second).unwrap()
    }

    fn request(slot: i64) -> Request {
        let (run, name) = (RunId::random(&mut crate::sys::random_generator()), "backup".parse().ok());
        let (trigger, slot, holder) = (Trigger::Schedule, Some(NOON + slot), Holder::default());
        Request {
            run,
            trigger,
            lock: name.clone(),
            job: name,
            slot,
            attempt: 1,
            native_key: None,
            lease: LEASE,
            holder,
        }
    }

    fn granted(records: &mut Records, request: &Request) -> u64 {
        match records.acquire(request) {
            Decision::Granted { fence } => fence,
            refusal => panic!("{refusal:?}"),
        }
    }

    fn release(records: &mut Records, request: &Request) {
        let spec = RunSpec::on_request(request.run, request.job.clone().unwrap(), request.trigger, LEASE, None);
        records.release(request, &spec.event(records.now, "web-1", EventKind::Exit(Exit::default())));
    }

    #[test]
    fn only_its_owner_renews_or_releases_a_lease() {
        let (mut records, old, new) = (Records { now: at(0), ..Records::default() }, request(0), request(30));
        let stale = granted(&mut records, &old);
        records.now = at(29);
        assert!(matches!(records.acquire(&new), Decision::Busy(_)));
        records.now = at(30);
        assert!(granted(&mut records, &new) > stale);
        assert!(records.renew(&old, stale).is_err());
        release(&mut records, &old);
        assert_eq!(records.live_lease().unwrap().run, new.run);
        release(&mut records, &new);
        assert!(records.renew(&old, stale).is_err(), "another has run meanwhile");
    }

    #[test]
    fn after_a_restart_the_holder_restores_its_lease_and_claim_and_others_wait() {
        let holder = request(0);
        let fence = granted(&mut Records { now: at(0), ..Records::default() }, &holder);
        let mut records = Records { now: at(11), restarted_at: Some(at(10)), ..Records::default() };
        assert_eq!(records.acquire(&request(11)), Decision::JustRestarted(Duration::from_secs(29)));
        assert_eq!(records.renew(&holder, fence), Ok(()));
        assert!(matches!(records.acquire(&request(11)), Decision::Busy(_)));
        release(&mut records, &holder);
        records.now = at(40);
        assert!(matches!(records.acquire(&request(0)), Decision::Claimed(_)));
        assert!(granted(&mut records, &request(11)) > fence);
    }

    #[test]
    fn a_slot_from_before_a_restart_runs_only_if_the_store_logs_its_writes() {
        let restarted =
            |is_volatile| Records { now: at(50), restarted_at: Some(at(10)), is_volatile, ..Records::default() };
        assert_eq!(restarted(true).acquire(&request(9)), Decision::ClaimUnknown);
        granted(&mut restarted(true), &request(10));
        granted(&mut restarted(true), &Request { slot: None, ..request(9) });
        granted(&mut restarted(false), &request(9));
    }

    #[test]
    fn claims_made_while_every_clock_was_a_year_ahead_do_not_stop_the_job() {
        let mut records = Records::default();
        for second in (0..1100).map(|n| 365 * 86_400 + n).chain([0]) {
            let (request, before) = (request(second), records.lock.fence);
            records.now = at(second);
            assert!(granted(&mut records, &request) > before);
            release(&mut records, &request);
        }
    }

    #[test]
    fn slots_in_a_pause_are_not_owed() {
        let mut records = Records { now: at(0), ..Records::default() };
        granted(&mut records, &request(0));
        records.set_pause(Some(Pause::starting(at(0), None)));
        records.now = at(500);
        records.set_pause(None);
        records.now = at(900);
        assert_eq!((records.pause(), records.settled_through()), (None, Some(at(500))));
    }
}

//! Who may run: the protocol, as functions from records to records.
//!
//! Each may be applied twice for the same run with no harm, since a write whose answer is lost is tried again.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::connection::NativeLock;
use super::record::Tenancy;
use super::view::{Facts, Subject};
use crate::model::units::show_duration;
use crate::model::{Event, Holder, Job, Name, Overlap, Pause, RunId, RunSpec, Trigger};

/// How far a host's clock may be from the store's.
const TOLERANCE: Duration = Duration::from_secs(600);

/// What a run asks of the store.
#[derive(Clone)]
pub struct Request {
    run: RunId,
    trigger: Trigger,
    /// None under `overlap = "allow"`.
    lock: Option<Name>,
    /// None for `solocron lock`, which is no run of a job.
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
    /// This host's clock is too far off, as the text says.
    Skewed(String),
}

impl Request {
    pub fn new(job: &Job, spec: &RunSpec, holder: &Holder) -> Self {
        let exclusive = job.overlap != Overlap::Allow;
        // `@reboot` belongs to one host.
        let slot = spec.slot.filter(|_| matches!(spec.trigger, Trigger::Schedule | Trigger::CatchUp));
        Self {
            run: spec.run,
            trigger: spec.trigger,
            lock: exclusive.then(|| job.lock.clone()),
            job: (spec.trigger != Trigger::Lock || !exclusive).then(|| job.name.clone()),
            slot: slot.map(Timestamp::as_second),
            key: job.store_key.clone().filter(|_| exclusive),
            lease: job.lease,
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
        if let Some(host) = request.slot.and_then(|slot| self.job.claims.rival(slot, request.run)) {
            return Some(Decision::Claimed(host.map(|host| Holder { host: Some(host.into()), ..Holder::default() })));
        }
        if let Some(tenancy) = self.tenancy() {
            return Some(Decision::Busy(tenancy.holder));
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
            (None, Some(stored)) if stored.holds_at(self.now) => stored.until = Some(self.now),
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
            let (size, limit) = (show_duration(size), show_duration(TOLERANCE));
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
        self.job.pause.filter(|pause| pause.holds_at(self.now)).map(|pause| shifted(pause, -self.ahead))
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

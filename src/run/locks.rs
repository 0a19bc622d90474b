//! Takes all of a job's locks as one: the lock on this host, the checks for other copies, and the lease in the store.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::context::RunContext;
use super::store_lease::{ask_store, end_lease};
use super::waiting::{Interrupted, Step};
use crate::lock::leftovers::{Leftover, find_pile};
use crate::lock::{Conflict, Handoff, HeldLock, LocalLock, LockRequest, LockResult, external_copy};
use crate::model::{Background, Holder, Job, Level, Marker, OnStoreDown, Overlap, Trigger};
use crate::state::{StateDir, log, unlogged};
use crate::store::{AcquireOutcome, Expiry, Lease, Session, Store};
use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::user::Account;
use crate::sys::worker::unless_stalled;

/// The least and the most time between a waiting run's tries at the store, each of which is a new connection.
const STORE_RETRY_INTERVAL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));

pub struct Locks {
    account: Option<Account>,
    local: LocalLock,
    /// The holder that the store last named, and the uptime until which the store is not asked again.
    busy_in_store: Option<(Holder, Duration)>,
}

/// Everything that a run holds.
pub struct HeldLocks {
    local: HeldLock,
    lease: Option<Lease>,
}

impl Locks {
    pub fn of(state: &StateDir, job: &Job, account: Option<&Account>) -> Self {
        Self { account: account.cloned(), local: LocalLock::of(state, job, account), busy_in_store: None }
    }

    /// One try at all of them. With a store it can take seconds, and a run that is cancelled meanwhile gets `Busy`.
    pub fn try_acquire(&mut self, context: &mut RunContext) -> Result<LockResult<HeldLocks, Conflict>, Interrupted> {
        let now = uptime();
        let is_last_try = context.spec.wait_until.or(context.spec.grace_until).is_none_or(|until| now >= until);
        if let Some((holder, _)) = self.busy_in_store.as_ref().filter(|(_, until)| now < *until && !is_last_try) {
            return Ok(LockResult::Busy(Conflict::Known(holder.clone())));
        }
        let request = LockRequest {
            spec: context.spec.clone(),
            runner: context.me,
            holder: context.holder(context.me.pid),
            exclusive: context.job.locking.overlap != Overlap::Allow,
            detaches: context.job.supervision.background == Background::Detach,
        };
        let local = match self.try_local(context, &request)? {
            LockResult::Granted(local) => local,
            LockResult::Busy(obstacle) => return Ok(LockResult::Busy(obstacle)),
            LockResult::Claimed(_) if request.spec.is_resumed => return Err(Interrupted::MayHaveRun),
            LockResult::Claimed(holder) => return Ok(LockResult::Claimed(holder)),
            LockResult::CalledOff(skip) => return Ok(LockResult::CalledOff(skip)),
            LockResult::Paused => return Ok(LockResult::Paused),
        };
        let refusal = match self.try_rest(context, &request, &local) {
            Ok(LockResult::Granted(lease)) => return Ok(LockResult::Granted(HeldLocks { local, lease })),
            Ok(LockResult::Busy(holder)) => Ok(LockResult::Busy(Conflict::Known(holder))),
            Ok(LockResult::Claimed(holder)) => Ok(LockResult::Claimed(holder)),
            Ok(LockResult::CalledOff(skip)) => Ok(LockResult::CalledOff(skip)),
            Ok(LockResult::Paused) => Ok(LockResult::Paused),
            Err(interrupted) => Err(interrupted),
        };
        give_back(context, local, HeldLock::abandon);
        refusal
    }

    /// If the state disk has stalled, this goes on without writing to it, and the lock's record is written later.
    fn try_local(
        &self,
        context: &mut RunContext,
        request: &LockRequest,
    ) -> Result<LockResult<HeldLock, Conflict>, Interrupted> {
        let mut step = Step::new(&context.job, format!("cannot lock {}", self.local.path().display()));
        let handoff = Arc::new(Handoff::default());
        let task = context.worker.submit({
            let (local, request, handoff) = (self.local.clone(), request.clone(), handoff.clone());
            move || local.try_acquire(&request, &handoff)
        });
        let waited = match self.local.works_read_only(request) {
            true => step.until_stalled(context, &task),
            false => step.finish(context, &task).map(Some),
        };
        let tried = match waited {
            Ok(Some(tried)) => return Ok(tried?),
            Ok(None) => match handoff.take_or_abandon() {
                Some(granted) => Ok(LockResult::Granted(granted)),
                None => self.try_read_only(context, request, &mut step, handoff),
            },
            Err(interrupted) => match handoff.take_or_abandon() {
                Some(granted) => {
                    give_back(context, granted, HeldLock::abandon);
                    return Err(interrupted);
                }
                None => Err(interrupted),
            },
        };
        match &tried {
            // The worker may hang on the job's own `lock_file`, and the skip has yet to be logged.
            Err(_) => context.replace_busy_worker(),
            // Should this runner be killed before the disk answers, nothing else would show that the slot has started.
            Ok(LockResult::Granted(_)) if request.spec.slot.is_some() => {
                let state = context.state.clone();
                unless_stalled(move || unlogged::note(&state));
            }
            Ok(_) => {}
        }
        tried
    }

    /// `stalled` is the handoff of the try that has been abandoned.
    fn try_read_only(
        &self,
        context: &mut RunContext,
        request: &LockRequest,
        step: &mut Step,
        stalled: Arc<Handoff>,
    ) -> Result<LockResult<HeldLock, Conflict>, Interrupted> {
        let (local, own_request) = (self.local.clone(), request.clone());
        let try_again = move || {
            stalled.free_taken();
            local.try_acquire_read_only(&own_request)
        };
        let tried = step.run_aside(context, try_again, |_| {})??;
        if let LockResult::Granted(granted) = &tried {
            let (granted, holder) = (granted.clone(), request.holder.clone());
            context.worker.submit(move || granted.enter_late(&holder));
        }
        Ok(tried)
    }

    /// These come after the local lock, so that a run of our own is named as such and not as a stray copy. The store
    /// comes last, so that a run with no daemon need never give back its claim.
    fn try_rest(
        &mut self,
        context: &mut RunContext,
        request: &LockRequest,
        local: &HeldLock,
    ) -> Result<LockResult<Option<Lease>>, Interrupted> {
        let job = context.job.clone();
        if request.exclusive && external_copy::is_possible(&job) {
            let (own_job, account) = (job.clone(), self.account.clone());
            let look = move || external_copy::holder(&own_job, account.as_ref());
            if let Some(copy) = Step::new(&job, external_copy::CANNOT_LOOK).run_aside(context, look, |_| {})?? {
                return Ok(LockResult::Busy(copy));
            }
        }
        // After a power cut, these are the runs that the next daemon would start again.
        let spec = &request.spec;
        let is_owed_in_log = spec.is_owed() && (spec.queued || spec.trigger == Trigger::After);
        if is_owed_in_log || job.timing.catch_up.is_some() && spec.slot.is_some() {
            const FAILURE: &str = "cannot save that this slot has started, so a power cut could repeat it";
            // A record keeps only the latest claims, so the starts of earlier runs have to be safe in the log.
            let (local, state) = (local.clone(), context.state.clone());
            let sync = context.worker.submit(move || local.sync().and_then(|()| log::sync(&state)));
            if let Err(error) = Step::new(&job, FAILURE).finish(context, &sync)? {
                context.notice(Level::Warning, format!("{FAILURE}: {error}"));
            }
        }
        if let Some(reason) = context.signals.cancel_reason() {
            return Err(Interrupted::Cancelled(reason));
        }
        if job.store.lock_store.is_none() {
            return Ok(LockResult::Granted(None));
        }
        Ok(match ask_store(context, &request.holder)? {
            None => LockResult::Granted(None),
            Some(AcquireOutcome::Decided(LockResult::Granted(lease))) => {
                context.lease = Some(lease.shared.clone());
                LockResult::Granted(Some(lease))
            }
            Some(AcquireOutcome::Decided(LockResult::Busy(holder))) => {
                let now = uptime();
                let waited = now.saturating_sub(request.spec.due);
                let interval = (waited / 4).clamp(STORE_RETRY_INTERVAL.0, STORE_RETRY_INTERVAL.1);
                self.busy_in_store = Some((holder.clone(), now + interval));
                LockResult::Busy(holder)
            }
            Some(AcquireOutcome::Decided(LockResult::Claimed(holder))) => LockResult::Claimed(holder),
            Some(AcquireOutcome::Decided(LockResult::CalledOff(skip))) => LockResult::CalledOff(skip),
            Some(AcquireOutcome::Decided(LockResult::Paused)) => LockResult::Paused,
            Some(AcquireOutcome::Cancelled) => LockResult::Busy(Holder::default()),
            Some(AcquireOutcome::Unavailable(error) | AcquireOutcome::ClaimUnknown(error))
                if job.store.on_store_down == OnStoreDown::Run =>
            {
                let warning = format!("running under this host's lock alone, as `on_store_down` allows: {error}");
                context.notice(Level::Warning, warning);
                LockResult::Granted(None)
            }
            Some(AcquireOutcome::Unavailable(error)) => return Err(Interrupted::StoreDown(error)),
            Some(AcquireOutcome::ClaimUnknown(error)) => return Err(error.into()),
        })
    }
}

/// Has the worker `release` a local lock. If the disk has stalled, the lock is freed now and its record changed later.
fn give_back(context: &mut RunContext, local: HeldLock, release: fn(&HeldLock) -> io::Result<()>) {
    let released = context.worker.submit({
        let local = local.clone();
        move || release(&local)
    });
    let result = context.wait_unless_stalled(&released);
    context.has_stale_record |= !matches!(result, Some(Ok(())));
    if result.is_none() {
        // It may be the lock file's own mount that hangs.
        unless_stalled(move || local.unlock());
    }
}

impl HeldLocks {
    pub fn marker(&self) -> Marker {
        self.local.marker
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.local.descriptor()
    }

    pub fn fence(&self) -> Option<u64> {
        self.lease.as_ref().map(Lease::fence)
    }

    pub fn proof(&self) -> u64 {
        self.local.proof
    }

    /// Is ready when [`Self::expiry`] has changed, until that is next called.
    pub fn expiry_changed(&self) -> Option<PollFd<'_>> {
        self.lease.as_ref().map(|lease| PollFd::new(lease.changed_fd(), PollFlags::POLLIN))
    }

    pub fn has_expired(&self) -> bool {
        self.expiry().is_some_and(|expiry| uptime() >= expiry.term)
    }

    /// By when the run must end, unless its lease is renewed.
    pub fn expiry(&self) -> Option<Expiry> {
        self.lease.as_ref()?.expiry()
    }

    /// Tells the store of a retry, and returns whether it may start. [`Self::expiry_changed`] is ready when that changes.
    pub fn announce_attempt(&self, number: u32) -> bool {
        self.lease.as_ref().is_none_or(|lease| lease.shared.announce_attempt(number))
    }

    /// The cause to give for a `lock_lost`.
    pub fn loss_reason(&self) -> Option<String> {
        self.lease.as_ref().map(Lease::loss_reason)
    }

    /// Sets whom the locks and the daemon name to anyone who finds this run's lock busy.
    pub fn set_holder(&self, context: &mut RunContext, holder: Holder) {
        let (local, own_holder) = (self.local.clone(), holder.clone());
        context.worker.submit(move || local.set_holder(&own_holder));
        if let Some(lease) = &self.lease {
            lease.shared.set_holder(&holder);
        }
        context.report_holding(holder);
    }

    /// Notes the processes that an attempt has detached, oldest first.
    pub fn add_leftovers(&self, context: &RunContext, processes: &[Process]) {
        if let Some(leftover) = Leftover::of(processes) {
            let local = self.local.clone();
            context.worker.submit(move || local.add_leftover(leftover));
        }
    }

    /// See [`crate::model::Exit::piled_up`].
    pub fn piled_up(&self) -> Option<Box<Holder>> {
        find_pile(&self.local.earlier_leftovers).map(Box::new)
    }

    /// The store goes first, so that this host's next run does not find it busy.
    pub fn release(self, context: &mut RunContext) {
        if let Some(lease) = self.lease {
            end_lease(context, lease);
        }
        give_back(context, self.local, HeldLock::release);
    }
}

/// Whether this process is inside a run that holds the lock. A run with another state folder, as a job of another
/// user has, shares only the lock in the store.
pub fn is_held_by_caller(state: &StateDir, job: &Job) -> bool {
    let Ok(markers) = std::env::var(Marker::VARIABLE) else { return false };
    let in_store = || Session::new(Store::of(job).ok()??).ok()?.holder_of(&job.lock).ok()??.run;
    LocalLock::of(state, job, None).is_held_by_caller()
        || in_store().is_some_and(|run| Marker::parse_list(&markers).any(|marker| marker.run == run))
}

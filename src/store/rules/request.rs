//! What a run asks of its store, and what it has been granted.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Event, EventKind, FormerName, Holder, Job, Name, RunId, RunSpec, Supervision, Trigger};
use crate::store::backend::NativeLock;
use crate::store::records::{Epoch, Keys};

/// How long other hosts get to speak for a slot before it is settled without having run, unless the lease is short.
const SETTLE_DELAY: Duration = Duration::from_secs(5);

/// It has all that the rules need of the run's job, which may be edited or removed while the run lasts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub run: RunId,
    pub job: Name,
    pub(super) trigger: Trigger,
    /// None under `overlap = "allow"`.
    pub(super) lock: Option<Name>,
    pub(super) former: Option<FormerName>,
    pub(super) slot: Option<Timestamp>,
    pub(in crate::store) attempt: u32,
    /// Up to when the slot is owed if it has to wait, on this host's clock.
    pub(super) owed_until: Option<Timestamp>,
    /// The name of the native lock, from `store_key`.
    native_key: Option<String>,
    pub lease: Duration,
    pub(super) jitter: Duration,
    pub(super) queue_timeout: Duration,
    retries: u32,
    retry_delay: Duration,
    pub store_output: u64,
    pub holder: Holder,
}

/// A run's lease and claim. The daemon and the run's runner each have a copy, and either can renew or release it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub request: Request,
    /// The fencing token: a number that is greater for each later acquisition.
    pub fence: u64,
    /// The uptime from which the lease counts.
    pub renewed_at: Duration,
    /// The store's label, and the life of its data in which this was granted.
    pub store: String,
    pub epoch: Option<Epoch>,
    /// The run's events since.
    pub events: Vec<Event>,
}

impl Request {
    pub fn new(job: &Job, spec: &RunSpec, holder: Holder) -> Self {
        let lock = job.exclusive_lock().cloned();
        Self {
            run: spec.run,
            job: job.name.clone(),
            trigger: spec.trigger,
            former: spec.former.clone().map(|former| FormerName {
                lock: former.lock.filter(|former| lock.as_ref().is_some_and(|lock| lock != former)),
                ..former
            }),
            // An `@reboot` run belongs to one host, so it claims no slot.
            slot: spec.slot.filter(|_| spec.trigger != Trigger::Boot),
            attempt: spec.attempt,
            owed_until: None,
            native_key: job.store.store_key.clone().filter(|_| lock.is_some()),
            lock,
            lease: job.store.lease,
            jitter: job.timing.jitter.unwrap_or_default(),
            queue_timeout: job.locking.queue_timeout,
            retries: job.supervision.retries,
            retry_delay: job.supervision.retry_delay,
            store_output: job.store.store_output,
            holder,
        }
    }

    pub fn owed_until(self, owed_until: Option<Timestamp>) -> Self {
        Self { owed_until, ..self }
    }

    pub fn keys(&self) -> Keys {
        // A shared `solocron lock` has no lock record to keep its fence in.
        let job = (self.is_of_job() || !self.is_exclusive()).then(|| self.job.clone());
        Keys { job, ..self.keys_to_renew() }
    }

    pub fn keys_to_renew(&self) -> Keys {
        let runs = self.is_of_job().then(|| self.job.clone());
        Keys { lock: self.lock.clone(), runs, former: self.former.clone(), ..Keys::default() }
    }

    /// `solocron lock` is no run of a job.
    pub fn is_of_job(&self) -> bool {
        self.trigger != Trigger::Lock
    }

    pub fn is_exclusive(&self) -> bool {
        self.lock.is_some()
    }

    /// Whether the slot has started before, so that its claim is no reason to refuse.
    pub(super) fn is_repeat(&self) -> bool {
        self.attempt > 1
    }

    /// The slot, if it fell due by itself, so that any host may run it.
    pub(super) fn due_slot(&self) -> Option<Timestamp> {
        self.slot.filter(|_| self.trigger.has_slots())
    }

    /// The delay before the attempt after this one, and for how long that is owed. None if there is to be none.
    pub fn retry_after(&self, attempt: u32) -> Option<(Duration, Duration)> {
        let supervision = Supervision { retries: self.retries, retry_delay: self.retry_delay, ..Default::default() };
        self.due_slot().and(supervision.delay_before_retry(attempt)).map(|delay| (delay, self.queue_timeout))
    }

    /// Whether the run must end when its lease does, since another host may then start the job or retry the slot.
    pub fn depends_on_lease(&self) -> bool {
        self.is_exclusive() || self.retry_after(self.attempt).is_some()
    }

    pub(in crate::store) fn native_lock(&self) -> Option<NativeLock<'_>> {
        self.native_key.as_deref().map(|key| NativeLock { key, run: self.run, lease: self.lease })
    }
}

pub(super) fn settle_delay(lease: Duration) -> Duration {
    SETTLE_DELAY.min(lease / 3)
}

impl Grant {
    /// For a run that holds nothing, and whose end is to be recorded all the same.
    pub fn none(request: Request) -> Self {
        Self { request, fence: 0, renewed_at: Duration::ZERO, store: String::new(), epoch: None, events: Vec::new() }
    }

    /// A run with many retries keeps only its latest events.
    pub fn add_event(&mut self, event: &Event) {
        const MAX_EVENTS: usize = 12;
        if !matches!(event.kind, EventKind::Queue { .. }) && !self.events.contains(event) {
            self.events.push(event.clone());
            self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
        }
    }

    /// The number of the run's latest attempt.
    pub(super) fn attempt(&self) -> u32 {
        let attempts = self.events.iter().filter_map(|event| match &event.kind {
            EventKind::Start { attempt, .. } => Some(*attempt),
            EventKind::Exit(exit) => Some(exit.attempt),
            _ => None,
        });
        attempts.fold(self.request.attempt, u32::max)
    }
}

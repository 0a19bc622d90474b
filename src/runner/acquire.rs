//! Gets the run its locks, waiting for them if it may.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use super::locks::Holds;
use super::{Prepared, Runner};
use crate::control::Report;
use crate::lock::Attempt;
use crate::lock::store::Listener;
use crate::model::{Level, Notice, Outcome, Reason, Trigger, What};
use crate::sys::clock::uptime;

impl Runner<'_> {
    /// Breaks with the skip to log, or with None when the daemon that queued the run has gone. The next daemon counts
    /// such a run as missed.
    pub(super) fn acquire(&mut self) -> ControlFlow<Option<What>, Holds> {
        // A wait is a series of tries, since a PID file or a store has nothing to block on.
        let mut pause = Duration::from_millis(5);
        let mut announced = false;
        loop {
            self.ready.signals.read();
            if self.ready.signals.wants_no_wait() {
                return Break(Some(What::skip(Reason::Shutdown, None)));
            }
            let holder = self.holder(self.ready.me.pid);
            let Self { ready: Prepared { locks, signals, me, .. }, link, spec, .. } = self;
            let listener = Listener {
                warn: &mut |text| link.report(Report::Notice(Notice::new(Level::Warning, Some(&spec.job), text))),
                is_called_off: &mut || {
                    signals.read();
                    signals.wants_no_wait()
                },
            };
            let tried = locks.try_acquire(spec, *me, &holder, listener);
            let obstacle = match tried {
                Ok(Attempt::Granted(holds)) => return Continue(holds),
                Ok(Attempt::Busy(_)) if self.ready.signals.wants_no_wait() => continue,
                Ok(Attempt::Busy(obstacle)) => obstacle,
                Ok(Attempt::Claimed(holder)) => return Break(Some(What::skip(Reason::Claimed, holder))),
                Ok(Attempt::Paused) => return Break(Some(What::skip(Reason::Paused, None))),
                Err(error) => return Break(Some(What::lock_error(format!("{error:#}")))),
            };
            let now = uptime();
            let Some(until) = self.spec.wait_until.filter(|until| now < *until) else {
                let reason = if self.spec.wait_until.is_some() { Reason::QueueTimeout } else { Reason::Busy };
                return Break(Some(What::skip(reason, Some(obstacle.holder()))));
            };
            if !std::mem::replace(&mut announced, true) {
                let holder = obstacle.holder();
                if !self.spec.queued {
                    self.record(What::Queue { holder: holder.clone(), position: 1 });
                }
                self.link.report(Report::Waiting(holder));
            }
            self.wait(Some(until.min(now + pause)), None);
            pause = (pause * 3 / 2).min(Duration::from_millis(100));
            if self.link.has_lost_daemon() {
                return Break((self.spec.trigger == Trigger::Manual).then(|| What::skip(Reason::Shutdown, None)));
            }
        }
    }

    /// Waits between attempts. Returns the run's outcome if it must end instead.
    pub(super) fn rest(&mut self, holds: &Holds, until: Duration) -> Option<Outcome> {
        loop {
            let (now, expiry) = (uptime(), holds.expiry().map(|expiry| expiry.term));
            if self.ready.signals.wants_no_more() {
                return Some(Outcome::Stopped);
            } else if expiry.is_some_and(|expiry| now >= expiry) {
                return Some(Outcome::LockLost);
            } else if now >= until {
                return None;
            }
            self.wait(Some(expiry.map_or(until, |expiry| expiry.min(until))), Some(holds));
        }
    }
}

//! The keys that do not fit the way in which a job is started: as a worker, or `after` other jobs.
//!
//! A reader first sets the job's `schedule` or `after`, then calls [`drop_inherited`], and then calls [`revert_unfit`]
//! after each of the job's own keys. So only what the job itself says is an error.

use crate::model::{Background, Job, Overlap};

/// Drops the values from `[defaults]`, or from a crontab's variables, that are not meant for such a job.
pub fn drop_inherited(job: &mut Job) {
    while revert_unfit(job).is_some() {}
    if job.is_worker() {
        let settings = job.settings_mut();
        // A limit that is meant for runs that end would hit every worker.
        settings.supervision.timeout = None;
        settings.alerts.warn_after = None;
        // A command that puts itself in the background would gain one more copy at each restart.
        if settings.supervision.background == Background::Detach {
            settings.supervision.background = Background::Wait;
        }
    }
}

/// Reverts one setting that such a job cannot have, and returns the error message for it.
pub fn revert_unfit(job: &mut Job) -> Option<String> {
    macro_rules! require {
        ($group:ident.$key:ident == $fitting:expr, $kind:expr, $reason:literal) => {
            if job.$group.$key != $fitting {
                job.settings_mut().$group.$key = $fitting;
                return Some(format!("`{}` does not apply to {}, {}; remove it", stringify!($key), $kind, $reason));
            }
        };
    }
    if job.is_worker() {
        let kind = "an `@always` job";
        require!(locking.overlap == Overlap::Skip, kind, "of which exactly one copy runs");
        require!(supervision.retries == 0, kind, "which is started again whenever it ends");
        require!(timing.catch_up == None, kind, "which has no slots");
        require!(timing.jitter == None, kind, "which has no slots");
        require!(locking.pool == None, kind, "which would never give up its place");
    } else if !job.timing.after.is_empty() {
        let kind = "a job with `after`";
        require!(timing.catch_up == None, kind, "which catches up when the jobs before it do");
        require!(timing.jitter == None, kind, "which starts when the jobs before it have succeeded");
    }
    None
}

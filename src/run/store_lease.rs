//! A run's dealings with its store. Under a daemon the lease is taken before the runner exists, and released by the daemon.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::anyhow;

use super::context::RunContext;
use super::waiting::{Interrupted, Step};
use crate::model::{Holder, Level};
use crate::store::{AcquireOutcome, Lease, Request, RunnerCallbacks, Session, Store};
use crate::sys::clock::uptime;

/// How long the daemon gets to say that it will release the lease.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(1);

/// Takes what the run does not have yet of its lease and its native lock. None if the job turns out to have no store.
pub fn ask_store(context: &mut RunContext, holder: &Holder) -> Result<Option<AcquireOutcome>, Interrupted> {
    if let Some(error) = &context.store_error {
        return Ok(Some(AcquireOutcome::Unavailable(anyhow!("{error}"))));
    }
    let (is_cancelled, (warn, warnings)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let ask = {
        let (job, granted, is_cancelled) = (context.job.clone(), context.lease.clone(), is_cancelled.clone());
        let request = Request::new(&job, &context.spec, holder.clone());
        move || {
            let callbacks = RunnerCallbacks {
                warn: &mut |message| drop(warn.send(message)),
                is_cancelled: &mut || is_cancelled.load(Ordering::Relaxed),
            };
            let store = match &granted {
                Some(lease) => Store::of_grant(&job, &lease.grant()),
                None => Store::of(&job)?,
            };
            store.map(|store| store.acquire(&job, request, granted, callbacks)).transpose()
        }
    };
    // With nothing left to ask for, it cannot hang.
    if context.lease.is_some() && context.job.store.store_key.is_none() {
        return Ok(ask()?);
    }
    let pass_on = |context: &mut RunContext| {
        is_cancelled.store(context.signals.cancel_reason().is_some(), Ordering::Relaxed);
        warnings.try_iter().for_each(|warning| context.notice(Level::Warning, warning));
    };
    let mut step = Step::new(&context.job, "cannot use the store").taking_up_to(context.job.store.lease * 2);
    let answer = step.run_aside(context, ask, pass_on);
    pass_on(context);
    Ok(answer??)
}

/// Stops renewing, and releases the lease now if there is no daemon to do it.
pub fn end_lease(context: &mut RunContext, lease: Lease) {
    // The exit is to be in the log before another host can start.
    let logged = context.worker.submit(|| ());
    context.wait_unless_stalled(&logged);
    let is_left_to_daemon = lease.shared.is_from_daemon && context.link.has_daemon();
    let session = lease.stop();
    if !is_left_to_daemon {
        release(context, session);
    }
}

/// For the end of the runner's work, whether or not the run has started.
pub fn release_unless_daemon_does(context: &mut RunContext) {
    let give_up_at = uptime() + DAEMON_TIMEOUT;
    while context.lease.is_some() && !context.link.is_released && context.link.has_daemon() && uptime() < give_up_at {
        context.wait(Some(give_up_at), [None, None]);
    }
    if !context.link.is_released {
        release(context, None);
    }
}

fn release(context: &mut RunContext, session: Option<Session>) {
    let Some(grant) = context.lease.take().map(|lease| lease.grant()) else { return };
    // Should this fail, a daemon finds the exit in the log, or else the lease runs out.
    if let Some(session) = session.or_else(|| Session::new(Store::of_grant(&context.job, &grant)?).ok()) {
        session.release(&context.state, &grant);
    }
}

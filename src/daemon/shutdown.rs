//! The daemon's signals, and its orderly end.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signalfd::SignalFd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep_until, timeout};

use super::runners::Handle;
use super::{Daemon, alerts, systemd};
use crate::engine::Input;
use crate::model::{Halt, Level, Milestone, RunId};
use crate::sys::signal::Signal;
use crate::units::count;

pub async fn serve(daemon: &Rc<Daemon>, signals: AsyncFd<SignalFd>) -> Result<()> {
    let signal = end_signal(daemon, &signals).await?;
    systemd::stopping();
    daemon.input(Input::Shutdown);
    daemon.armed.borrow_mut().clear();
    let going = count(daemon.runs.borrow().len() as u64, "run");
    if !daemon.options.detach_runs && !daemon.runs.borrow().is_empty() {
        daemon.notice(
            Level::Info,
            None,
            format!("{signal}: starting nothing new, and waiting for {going}; a second signal ends them now"),
        );
        end_runs(daemon, &signals).await?;
    }
    // The next daemon would count as missed a slot whose runner has not logged its start yet.
    let mut stepped = daemon.stepped.subscribe();
    let _ = timeout(
        Duration::from_secs(2),
        stepped.wait_for(|()| !daemon.options.detach_runs || !daemon.engine.borrow().is_launching()),
    )
    .await;
    daemon.read_log();
    daemon.checkpoint();
    let left = daemon.runs.borrow().len() as u64;
    daemon.milestone(
        Milestone::DaemonStopped,
        format!(
            "stopped by {signal}{}",
            if left > 0 { format!(", leaving {} going", count(left, "run")) } else { String::new() }
        ),
    );
    tokio::select! {
        () = alerts::finish(daemon) => {}
        _ = end_signal(daemon, &signals) => {}
    }
    // Callers of `run` get their last frames.
    tokio::task::yield_now().await;
    Ok(())
}

async fn end_runs(daemon: &Rc<Daemon>, signals: &AsyncFd<SignalFd>) -> Result<()> {
    let mut stepped = daemon.stepped.subscribe();
    let (mut halt, mut told) = (Halt::Shutdown, std::collections::HashSet::<RunId>::new());
    // A runner that hangs before its start, on a name service say, is not waited for long. It will start nothing.
    let patience = Instant::now() + Duration::from_secs(5);
    let is_awaited = |(run, handle): (&RunId, &Handle)| {
        !matches!(handle, Handle::Runner { stuck: true, .. })
            && (Instant::now() < patience || daemon.engine.borrow().is_running(*run))
    };
    // A runner of an earlier daemon may still attach, so each look tells those not yet told.
    while daemon.runs.borrow().iter().any(is_awaited) {
        let runs: Vec<RunId> = daemon.runs.borrow().keys().copied().filter(|run| told.insert(*run)).collect();
        runs.into_iter().for_each(|run| daemon.halt(run, halt));
        tokio::select! {
            _ = stepped.changed() => {}
            () = sleep_until(patience), if Instant::now() < patience => {}
            signal = end_signal(daemon, signals) => {
                signal?;
                if std::mem::replace(&mut halt, Halt::Stop) == Halt::Stop {
                    break;
                }
                told.clear();
            }
        }
    }
    Ok(())
}

/// Serves the other signals until one comes that asks the daemon to end.
async fn end_signal(daemon: &Rc<Daemon>, signals: &AsyncFd<SignalFd>) -> io::Result<Signal> {
    loop {
        let info = signals
            .async_io(Interest::READABLE, |signals| signals.read_signal()?.ok_or(io::ErrorKind::WouldBlock.into()))
            .await?;
        match Signal::try_from(info.ssi_signo as i32)? {
            Signal::SIGCHLD => daemon.children.reap(),
            Signal::SIGHUP | Signal::SIGUSR2 => drop(daemon.reloads.send(tokio::sync::oneshot::channel().0)),
            Signal::SIGUSR1 => {}
            signal => return Ok(signal),
        }
    }
}

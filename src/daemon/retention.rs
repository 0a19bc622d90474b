//! Runs `solocron tidy` whenever enough has been written to the state folder since it last ran.

use std::cell::Cell;
use std::io::{self, Seek};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tokio::time::sleep;

use super::children::Children;
use super::event_feed::EventFeed;
use super::ledger_sync::LedgerSync;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::history::retention::{self, TidyRecord, UnreadLogs};
use crate::model::{Event, EventKind, Level, Retention, Table};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::fd;
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::thread::run_blocking;

pub async fn run(
    state: StateDir,
    scheduler: Rc<Scheduler>,
    ledger: Rc<LedgerSync>,
    events: Rc<EventFeed>,
    children: Rc<Children>,
    reporter: Rc<Reporter>,
) {
    let output_bytes = Rc::new(Cell::new(0));
    let mut bytes_read = events.subscribe(output_counter(scheduler.tables(), output_bytes.clone()));
    // Each load of the table replaces its problems, and may change its limits.
    let mut reloads = reporter.problems();
    let (own_state, limits) = (state.clone(), scheduler.table().retention);
    let (mut log_bytes, mut last) = run_blocking(move || {
        let last = TidyRecord::current(&own_state, || limits);
        let since = |last: &TidyRecord| retention::event_log_bytes(&own_state, last.time).saturating_sub(last.logged);
        (last.as_ref().map_or(0, since), last)
    })
    .await;
    let mut counted_up_to = *bytes_read.borrow();
    loop {
        let limits = scheduler.table().retention;
        if last.as_ref().is_none_or(|last| last.retention != limits || last.is_due(log_bytes, output_bytes.get())) {
            // What is written from here on counts towards the next time.
            log_bytes = 0;
            output_bytes.set(0);
            let began = uptime();
            if let Err(error) = tidy(&state, limits, &ledger, &children).await {
                reporter.notice(Level::Warning, None, format!("cannot tidy the state folder: {error:#}"));
            }
            let state = state.clone();
            last = Some(run_blocking(move || TidyRecord::new(&state, limits, None)).await);
            // Under a flood of events, tidying takes no more than half of one processor.
            sleep(uptime() - began).await;
        }
        tokio::select! {
            _ = bytes_read.changed() => {}
            _ = reloads.changed() => {}
        }
        let total = *bytes_read.borrow();
        log_bytes += total - counted_up_to;
        counted_up_to = total;
    }
}

/// A subscriber that adds up the room that runs' output takes on disk.
fn output_counter(tables: watch::Receiver<Arc<Table>>, total: Rc<Cell<u64>>) -> impl Fn(&Event) {
    move |event| {
        if let (EventKind::Exit(exit), Some(job)) = (&event.kind, tables.borrow().job(&event.job)) {
            let kept = exit.output_bytes.min(job.supervision.keep_output);
            total.update(|total| total + kept.next_multiple_of(retention::BLOCK_BYTES));
        }
    }
}

async fn tidy(state: &StateDir, limits: Retention, ledger: &LedgerSync, children: &Children) -> Result<()> {
    // A file of the log may go only once the checkpoint is past it.
    if tidy_in_child(state, limits, UnreadLogs::Keep, children).await? {
        ledger.checkpoint().await;
        tidy_in_child(state, limits, UnreadLogs::Remove, children).await?;
    }
    Ok(())
}

/// Returns whether the child has spared files that the checkpoint has not reached.
async fn tidy_in_child(state: &StateDir, limits: Retention, unread: UnreadLogs, children: &Children) -> Result<bool> {
    let arguments = serde_json::to_string(&(state, limits, unread))?;
    let mut error_message = fd::memory_file(b"")?;
    let mut command = children.command();
    command.args(["tidy", "--for-daemon", &arguments]).stdout(error_message.try_clone()?);
    let pid = spawn::start(&mut command, ProcessGroup::New)?;
    let status = children.exit_of(pid).await?;
    error_message.rewind()?;
    ensure!(status.code() != Some(1), io::read_to_string(error_message)?);
    Ok(status.code() == Some(retention::EXIT_UNREAD_LOGS.into()))
}

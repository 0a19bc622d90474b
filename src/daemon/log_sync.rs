//! Syncs the log soon after each event, on a thread that nothing else waits for.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};

use super::event_feed::EventFeed;
use super::reporter::Reporter;
use crate::state::{StateDir, log};
use crate::sys::thread::run_blocking;

/// A sync comes this long after an event, so that it does not compete with the start of jobs.
const DELAY: Duration = Duration::from_millis(50);
/// After a sync, events are gathered for this long.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// A disk that takes longer than this over a sync is reported.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(state: StateDir, events: Rc<EventFeed>, reporter: Rc<Reporter>) {
    loop {
        events.needs_sync.notified().await;
        sleep(DELAY).await;
        let mut synced = std::pin::pin!(sync(&state));
        let result = match timeout(STALL_TIMEOUT, &mut synced).await {
            Ok(result) => result,
            Err(_) => {
                let folder = state.root().display();
                let stall = format!("the disk of {folder} does not answer; jobs go on, and are logged when it does");
                reporter.set_fault("the state disk", Some(stall));
                synced.await
            }
        };
        if result.is_err() {
            events.needs_sync.notify_one();
        }
        reporter.set_fault("the state disk", result.err().map(|error| error.to_string()));
        sleep(MIN_INTERVAL).await;
    }
}

pub async fn sync(state: &StateDir) -> io::Result<()> {
    let state = state.clone();
    run_blocking(move || {
        // A frozen disk has taken no event, so there is nothing to sync. This write waits for it, and shows the stall.
        let _ = File::open(state.log_dir()).and_then(|folder| folder.set_modified(SystemTime::now()));
        log::sync(&state)
    })
    .await
}

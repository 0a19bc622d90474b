//! Keeps history fed and the state folder within its limits.
//!
//! [`tidy`] does the work, whenever enough has happened since it last did. The daemon leaves it to a child, and so
//! never opens the database for it. With no daemon, `lock` and `run` do it themselves once their command has ended.

mod index;
mod logs;
mod space;
mod tidy;

use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::ensure;
pub use index::{ask, peek};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
pub use tidy::{Tidied, Unread, tidy};
use tokio::time::Instant;

use super::{Daemon, remembered};
use crate::journal::{self, Cursor};
use crate::model::{Event, Level, Retention, StateDir, What};
use crate::sys;
use crate::sys::spawn::Standing;

/// The exit status of `tidy` when it has spared files that the daemon has not finished with.
pub const SPARED: u8 = 75;
/// The most of the log that waits to be indexed, which bounds the time that a question takes.
const BACKLOG: u64 = 128 << 10;

/// What the last tidying left, in `tidy.json`.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    time: Timestamp,
    retention: Retention,
    /// The size that the folder is kept under, which the file system may make smaller than `max_state_size`.
    limit: u64,
    /// The length of the day's event log.
    logged: u64,
    /// Up to here, only each job's last runs are left.
    horizon: Option<Timestamp>,
}

impl Note {
    const FILE: &str = "tidy.json";
    const VERSION: u32 = 1;

    fn load(state: &StateDir) -> Option<Self> {
        state.load::<Self>(Self::FILE).ok().flatten().filter(|note| note.version == Self::VERSION)
    }

    fn new(state: &StateDir, retention: Retention, horizon: Option<Timestamp>) -> Self {
        let (time, limit) = (Timestamp::now(), space::limit(state, retention));
        Self { version: Self::VERSION, time, retention, limit, logged: logs::logged_on(state, time), horizon }
    }

    /// The note, or one for a folder so new that nothing in it can have expired. None calls for tidying.
    fn current(state: &StateDir, retention: impl Fn() -> Retention) -> Option<Self> {
        Self::load(state).or_else(|| {
            let note = Self { logged: 0, ..Self::new(state, retention(), None) };
            let is_new = journal::files::<Event>(state).keys().all(|name| *name == logs::name::<Event>(note.time));
            is_new.then_some(note)
        })
    }

    fn save(&self, state: &StateDir) -> anyhow::Result<()> {
        state.save(Self::FILE, self)
    }

    /// Whether it is time again, once the event log has grown by `logged` bytes and output by `printed`.
    fn is_due(&self, logged: u64, printed: u64) -> bool {
        let interval = (self.retention.keep_history / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        // An event takes about three times its length, with its place in the database.
        logged >= BACKLOG
            || logged * 3 + printed >= space::headroom(self.limit) / 2
            || Timestamp::now().duration_since(self.time).unsigned_abs() >= interval
    }
}

/// The instant up to which only each job's last runs are left, once anything has been removed.
pub fn horizon(state: &StateDir) -> Option<Timestamp> {
    Note::load(state)?.horizon
}

/// The limits of the last table that a daemon ran here.
pub fn retention(state: &StateDir) -> Retention {
    remembered(state).map(|last| last.retention).unwrap_or_default()
}

/// Called after a run that no daemon started. Nearly always, this reads one small file and the length of another.
pub fn after_run(state: &StateDir) {
    let now = Timestamp::now();
    let note = Note::load(state).or_else(|| {
        Note::current(state, || retention(state)).inspect(|note| drop(state.root().exists().then(|| note.save(state))))
    });
    let grown = |note: &Note| {
        let logged = logs::logged_on(state, now);
        logged.checked_sub(note.logged).unwrap_or(logged)
    };
    // Half of the growth, so that where a daemon is at work it gets there first.
    if note.is_none_or(|note| note.is_due(grown(&note) / 2, 0)) {
        after_output(state);
    }
}

/// Called after a run that no daemon started, and whose output is kept.
pub fn after_output(state: &StateDir) {
    // The command's own status and output are all that its caller is to see.
    let _ = tidy(state, retention(state), Unread::Delay);
}

pub(super) async fn serve(daemon: Rc<Daemon>) {
    let (state, mut grew, mut table) = (&daemon.state, daemon.log_grew.subscribe(), daemon.table.subscribe());
    let mut note = Note::current(state, || daemon.table().retention);
    let mut cursor = Cursor::near_end::<Event>(state, 0);
    let mut logged = note.as_ref().map_or(0, |note| logs::logged_on(state, note.time).saturating_sub(note.logged));
    let mut printed = 0;
    loop {
        let retention = daemon.table().retention;
        if note.as_ref().is_none_or(|note| note.retention != retention || note.is_due(logged, printed)) {
            let start = Instant::now();
            if in_child(&daemon, retention, Unread::Spare).await {
                daemon.checkpoint();
                in_child(&daemon, retention, Unread::Remove).await;
            }
            (note, logged, printed) = (Some(Note::new(state, retention, None)), 0, 0);
            // Under a flood, tidying takes no more than half of one processor.
            tokio::time::sleep(start.elapsed()).await;
        }
        tokio::select! {
            _ = grew.changed() => {}
            _ = table.changed() => {}
        }
        let table = daemon.table();
        logged += cursor.unread::<Event>(state);
        cursor.read(state, |event: Event| {
            if let (What::Exit(exit), Some(job)) = (&event.what, table.job(&event.job)) {
                printed += exit.output_bytes.min(job.keep_output).next_multiple_of(space::BLOCK);
            }
        });
    }
}

/// Runs `solocron tidy`, and says whether it has spared files that the daemon has not finished with.
async fn in_child(daemon: &Daemon, retention: Retention, unread: Unread) -> bool {
    let run = async {
        let order = serde_json::to_string(&(&daemon.state, retention, unread))?;
        let mut complaint = sys::fd::memory_file(b"")?;
        let stdio = [None, Some(complaint.as_fd())];
        let pid = daemon.children.start(&["tidy", "--for-daemon", &order], stdio, Standing::OwnGroup)?;
        let status = daemon.children.exit_of(pid).await?;
        complaint.rewind()?;
        ensure!(status.code() != Some(1), io::read_to_string(complaint)?);
        Ok(status.code() == Some(SPARED.into()))
    };
    run.await.unwrap_or_else(|error: anyhow::Error| {
        daemon.notice(Level::Warning, None, format!("cannot tidy the state folder: {error:#}"));
        false
    })
}

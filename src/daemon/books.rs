//! Keeps the ledger in step with the event log, and saves it with the place in the log that it has reached.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Daemon, survivors};
use crate::engine::{Engine, Ledger};
use crate::journal::Cursor;
use crate::model::{Blocked, Event, Level, Outcome, RunId, RunSpec, StateDir, Table, What};
use crate::sys::{self, hostname};
use crate::units::show_age;

const FILE: &str = "ledger.json";
const VERSION: u32 = 1;
/// How many events pass between saves, at least. It bounds what a restart or `status` must read again.
const SAVE_EVERY: usize = 2000;
/// How much of the log stands in for a ledger that is missing.
const RECENT_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Saved<C, L> {
    version: u32,
    cursor: C,
    ledger: L,
}

pub struct Books {
    cursor: Cursor,
    unsaved: usize,
    /// Events that the log did not take.
    unlogged: Vec<Event>,
    /// Runs' last events, as they were witnessed.
    last: Vec<Event>,
}

/// An engine that knows all that the state folder does, and has not been started. This writes nothing.
pub fn open(state: &StateDir, table: Arc<Table>) -> (Books, Engine) {
    let saved = state.load::<Saved<Cursor, Ledger>>(FILE).ok().flatten().filter(|saved| saved.version == VERSION);
    let (mut cursor, mut ledger) = saved.map_or_else(
        || (Cursor::near_end::<Event>(state, RECENT_BYTES), Ledger::default()),
        |saved| (saved.cursor, saved.ledger),
    );
    cursor.read(state, |event: Event| _ = ledger.apply(&event));
    (
        Books { cursor, unsaved: 0, unlogged: Vec::new(), last: Vec::new() },
        Engine::new(table, ledger, hostname(), RunId::generator()),
    )
}

impl Books {
    pub(super) fn witness(&mut self, event: &Event, unlogged: bool) {
        if unlogged {
            self.unlogged.push(event.clone());
        } else if event.what.is_final() {
            self.last.push(event.clone());
        }
    }
}

pub(super) async fn follow(daemon: Rc<Daemon>) {
    loop {
        daemon.log_is_ahead.notified().await;
        // The wait gathers events, and keeps this work away from the instant at which jobs start.
        tokio::time::sleep(Duration::from_millis(50)).await;
        daemon.read_log();
        if daemon.books.borrow().unsaved >= SAVE_EVERY.max(daemon.table().jobs.len() * 2) {
            daemon.checkpoint();
        }
        if daemon.runs.borrow().is_empty() && daemon.armed.borrow().is_empty() {
            sys::shrink();
        }
    }
}

impl Daemon {
    /// Brings the ledger up to date, and closes the runs whose runner has vanished while nobody followed it.
    pub(super) fn read_log(self: &Rc<Self>) {
        self.read_new_events();
        let unfollowed = |run: &RunId| !self.runs.borrow().contains_key(run);
        let engine = self.engine.borrow();
        let dead = engine.ledger.open_runs().iter().filter(|(run, open)| unfollowed(run) && !open.runner.is_alive());
        let dead: Vec<RunId> = dead.map(|(run, _)| *run).collect();
        drop(engine);
        if dead.is_empty() {
            return;
        }
        // A runner logs its exit before it exits, so only a look after its death can tell that there is none.
        self.read_new_events();
        for run in dead {
            let start =
                self.engine.borrow().ledger.open_runs().get(&run).map(|open| RunSpec::of(&open.start, Duration::ZERO));
            if let Some(spec) = start {
                self.log_lost(&spec);
                survivors::adopt_soon(self);
            }
        }
        self.read_new_events();
    }

    pub(super) fn log_lost(self: &Rc<Self>, spec: &RunSpec) {
        self.log_for(spec, What::failed(Outcome::Lost, "its runner was killed, or the machine went down".into()));
    }

    pub(super) fn read_new_events(self: &Rc<Self>) {
        let (mut books, mut engine) = (self.books.borrow_mut(), self.engine.borrow_mut());
        let Books { cursor, unsaved, unlogged, last } = &mut *books;
        let mut read = 0;
        let mut apply = |event: &Event| {
            read += 1;
            if let Some(blocked) = engine.ledger.apply(event) {
                self.raise(blocked);
            }
            if event.what.is_final() {
                self.finished_in_log(event.run);
            }
        };
        cursor.read(&self.state, |event| apply(&event));
        for event in unlogged.drain(..) {
            apply(&event);
            let _ = self.unlogged.send(event);
        }
        std::mem::take(last).iter().for_each(|event| engine.ledger.close(event));
        *unsaved += read;
        if read > 0 {
            self.log_grew.send_modify(|entries| *entries += read as u64);
        }
    }

    /// Logs as an error each lock error, the third busy skip in a row, and then ever fewer.
    fn raise(&self, blocked: &Blocked) {
        let Blocked { skips, since, latest } = blocked;
        let is_busy = matches!(&latest.what, What::Skip(skip) if skip.reason.is_busy());
        if blocked.is_alarming() && (!is_busy || skips % 3 == 0 && (skips / 3).is_power_of_two()) {
            let series = if *skips > 1 {
                format!("skipped {skips} times in a row, for {}", show_age(*since, latest.time))
            } else {
                "did not run".into()
            };
            self.notice(Level::Error, Some(&latest.job), format!("{series}: {}", latest.detail(self.console.zone())));
        }
    }

    pub(super) fn checkpoint(self: &Rc<Self>) {
        self.read_new_events();
        let (mut books, mut engine) = (self.books.borrow_mut(), self.engine.borrow_mut());
        engine.seal();
        books.unsaved = 0;
        // Should this fail, the last save and the log still hold all but the jobs added since. A disk that stays full
        // shows in the event log.
        if let Err(error) =
            self.state.save(FILE, &Saved { version: VERSION, cursor: &books.cursor, ledger: &engine.ledger })
        {
            self.notice(Level::Warning, None, format!("{error:#}"));
        }
    }
}

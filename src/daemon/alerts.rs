//! Turns events into alerts, pings and mail, and has `solocron deliver` send each.
//!
//! The place in the log, the policy's memory and the outbox are saved as one file, so after a crash they agree: the
//! events since the save are judged again, and at worst a letter is sent twice.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{BufReader, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{broadcast, watch};
use tokio::time::{sleep, timeout};

use super::Daemon;
use crate::journal::Cursor;
use crate::model::{Command, Event, Job, Level, Name, Notify, Origin, RunId, Table, What};
use crate::notify::{self, Address, Channel, Failure, Letter, Loss, Message, Order, Outbox, Policy, mail};
use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::signal::Signal;
use crate::sys::spawn::Standing;
use crate::sys::{fd, hostname};
use crate::units::count;

const FILE: &str = "alerts.json";
const VERSION: u32 = 1;
/// Changes are gathered this long before they are saved, and as long again for each 200 letters to be written.
const SAVE_AFTER: Duration = Duration::from_millis(200);
/// How many events that called for no letter may pass between saves.
const SAVE_EVERY: usize = 2000;
/// How much of the log is searched, at a first start, for what this daemon has already logged.
const RECENT_BYTES: u64 = 1 << 20;
/// `deliver` has shorter limits of its own. This one is for a name look-up that hangs.
const PATIENCE: Duration = Duration::from_secs(120);
/// What is left of `docker stop`'s ten seconds once the runs have had theirs.
const LAST_TRY: Duration = Duration::from_secs(1);
/// A command that fails may have done its work all the same, so it is not repeated for a day.
const COMMAND_TRIES: u32 = 6;

#[derive(Serialize, Deserialize)]
struct Saved<C, P, L> {
    version: u32,
    cursor: C,
    policy: P,
    outbox: Vec<L>,
}

pub struct Office {
    daemon: Rc<Daemon>,
    desk: RefCell<Desk>,
    /// Changes whenever a delivery ends.
    settled: watch::Sender<()>,
}

#[derive(Default)]
struct Desk {
    table: Arc<Table>,
    /// None while nobody in the table is to be told anything.
    cursor: Option<Cursor>,
    policy: Policy,
    outbox: Outbox,
    /// The jobs of the runs that are going, for a run whose job leaves the table.
    running: HashMap<RunId, Arc<Job>>,
    unsaved_events: usize,
    /// The uptime at which to save.
    save_at: Option<Duration>,
    has_missed_sendmail: bool,
}

pub async fn serve(daemon: Rc<Daemon>) {
    let (mut log_grew, mut table) = (daemon.log_grew.subscribe(), daemon.table.subscribe());
    let mut unlogged = daemon.unlogged.subscribe();
    let office = Office::of(&daemon);
    let mut settled = office.settled.subscribe();
    let mut reads = true;
    loop {
        if reads {
            office.read();
        }
        let wake = office.send();
        let listens = office.desk.borrow().cursor.is_some();
        reads = tokio::select! {
            _ = log_grew.changed(), if listens => true,
            _ = table.changed() => true,
            event = unlogged.recv() => {
                match event {
                    Ok(event) => office.desk.borrow_mut().judge(&event),
                    Err(broadcast::error::RecvError::Lagged(lost)) if listens => {
                        let message = format!("no alerts for {} that the log did not take", count(lost, "event"));
                        daemon.notice(Level::Error, None, message);
                    }
                    Err(_) => {}
                }
                false
            }
            _ = settled.changed() => false,
            () = sleep(wake.unwrap_or_default().saturating_sub(uptime())), if wake.is_some() => false,
        };
    }
}

/// The daemon's last act before it exits. What this leaves undelivered is the next daemon's.
pub async fn finish(daemon: &Rc<Daemon>) {
    let office = Office::of(daemon);
    let mut settled = office.settled.subscribe();
    office.read();
    if office.desk.borrow().cursor.is_none() && office.desk.borrow().outbox.is_empty() {
        return;
    }
    office.desk.borrow_mut().outbox.hurry();
    office.save();
    let last_try = async {
        office.send();
        while office.desk.borrow().outbox.is_sending() {
            let _ = settled.changed().await;
            office.send();
        }
    };
    let _ = timeout(LAST_TRY, last_try).await;
    office.save();
    let left = office.desk.borrow().outbox.size() as u64;
    if left > 0 {
        daemon.notice(Level::Warning, None, format!("{} left for the next start", count(left, "notification")));
    }
}

impl Office {
    fn of(daemon: &Rc<Daemon>) -> Rc<Self> {
        daemon.alerts.get_or_init(|| Rc::new(Self::open(daemon))).clone()
    }

    fn open(daemon: &Rc<Daemon>) -> Self {
        let mut desk = Desk::default();
        match daemon.state.load::<Saved<Cursor, Policy, Letter>>(FILE) {
            Ok(Some(Saved { version: VERSION, cursor, policy, outbox })) => {
                (desk.cursor, desk.policy) = (Some(cursor), policy);
                outbox.into_iter().for_each(|letter| desk.outbox.add(letter));
            }
            Ok(None) => {}
            _ => {
                let path = daemon.state.join(FILE);
                let message = format!("{} is damaged or from a later version, so alerts start afresh", path.display());
                daemon.notice(Level::Warning, None, message);
            }
        }
        Self { daemon: daemon.clone(), desk: RefCell::new(desk), settled: watch::Sender::new(()) }
    }

    /// Judges what has been added to the log, and the table's problems.
    fn read(&self) {
        let (desk, table, state) = (&mut *self.desk.borrow_mut(), self.daemon.table(), &self.daemon.state);
        let mut horizon = Timestamp::MIN;
        if !Arc::ptr_eq(&table, &desk.table) {
            desk.policy.reloaded(&desk.table, &table, &self.daemon.problems.borrow());
            let is_wanted = table.jobs.iter().any(|job| notify::is_wanted(job))
                || desk.policy.has_lost_jobs()
                || notify::is_wanted(&table.defaults);
            if is_wanted && desk.cursor.is_none() {
                // Nobody wants to hear of what happened before they asked.
                let is_first = desk.table.jobs.is_empty();
                horizon = if is_first { self.daemon.since } else { Timestamp::now() - Duration::from_secs(1) };
                desk.cursor = Some(Cursor::near_end::<Event>(state, RECENT_BYTES));
            } else if !is_wanted && desk.running.is_empty() && desk.cursor.take().is_some() {
                desk.policy = Policy::default();
                let _ = std::fs::remove_file(state.join(FILE));
            }
            (desk.table, desk.save_at) = (table.clone(), Some(Duration::ZERO));
        }
        let Some(mut cursor) = desk.cursor.take() else { return };
        cursor.read(state, |event: Event| {
            if event.time >= horizon {
                desk.judge(&event);
            }
        });
        desk.cursor = Some(cursor);
        let letters = desk.policy.table(&table, &self.daemon.problems.borrow(), hostname(), Timestamp::now());
        desk.post(letters);
    }

    /// Starts the deliveries that are due, and returns the uptime at which to look again.
    fn send(self: &Rc<Self>) -> Option<Duration> {
        let now = uptime();
        let mut desk = self.desk.borrow_mut();
        let Desk { table, outbox, has_missed_sendmail, .. } = &mut *desk;
        let was_empty = outbox.is_empty();
        let has_sendmail = std::cell::LazyCell::new(|| mail::sendmail().is_some());
        let taken = outbox.take(Timestamp::now(), now, |letter| {
            // Like cron, a host with no mail system drops a crontab's mail.
            if letter.channel == Channel::Mailto && !*has_sendmail {
                if !std::mem::replace(has_missed_sendmail, true) {
                    let message =
                        "there is no sendmail, so crontab jobs' output is not mailed; `solocron logs` shows it";
                    self.daemon.notice(Level::Info, None, message);
                }
                return None;
            }
            let (job, address) = route(table, letter)?;
            Some((address.destination(&job), (job, address)))
        });
        for Loss { letter, cause } in outbox.losses() {
            let address = route(table, &letter).map(|(_, address)| address.label());
            let message = format!("gave up sending {}: {cause}", describe(&letter, &address.unwrap_or_default()));
            self.daemon.notice(Level::Error, letter.owner.as_ref(), message);
        }
        if !was_empty && outbox.is_empty() {
            desk.changed();
        }
        for (letter, (job, address)) in taken {
            tokio::task::spawn_local(self.clone().deliver(letter, job, address));
        }
        let (retry, save_at) = (desk.outbox.wake(now), desk.save_at);
        drop(desk);
        if save_at.is_some_and(|at| at <= now) {
            self.save();
            return retry;
        }
        retry.into_iter().chain(save_at).min()
    }

    async fn deliver(self: Rc<Self>, letter: Letter, job: Arc<Job>, address: Address) {
        let most_tries = if matches!(address, Address::Notify(Notify::Command(_))) { COMMAND_TRIES } else { u32::MAX };
        let label = address.label();
        let order = Order { state: self.daemon.state.clone(), job, address, message: letter.message.clone() };
        let result = self.hand_over(&order).await.unwrap_or_else(|error| Err(Failure::for_now(format!("{error:#}"))));
        let mut desk = self.desk.borrow_mut();
        if desk.outbox.settle(&letter, result.clone(), most_tries, uptime())
            && let Err(Failure { cause, .. }) = result
        {
            let message = format!("cannot send {}, and will try again: {cause}", describe(&letter, &label));
            self.daemon.notice(Level::Warning, letter.owner.as_ref(), message);
        }
        desk.changed();
        self.settled.send_replace(());
    }

    async fn hand_over(&self, order: &Order) -> Result<Result<(), Failure>> {
        let (input, mut answer) = (fd::memory_file(&serde_json::to_vec(order)?)?, fd::memory_file(b"")?);
        let stdio = [Some(input.as_fd()), Some(answer.as_fd())];
        let pid = self.daemon.children.start(&["deliver"], stdio, Standing::OwnSession)?;
        let (exit, child) = (self.daemon.children.exit_of(pid), Process::of(pid));
        drop(input);
        if timeout(PATIENCE, exit).await.is_err() {
            child.map(|child| child.id.signal(Signal::SIGKILL));
        }
        answer.rewind()?;
        serde_json::from_reader(BufReader::new(answer)).ok().context("the process that sends it hung or was killed")
    }

    fn save(&self) {
        let desk = &mut *self.desk.borrow_mut();
        (desk.save_at, desk.unsaved_events) = (None, 0);
        if let Some(cursor) = &desk.cursor {
            let outbox = desk.outbox.letters().collect();
            // Letters still go out from memory, and a full disk is reported by the event log.
            let _ = self.daemon.state.save(FILE, &Saved { version: VERSION, cursor, policy: &desk.policy, outbox });
        }
    }
}

impl Desk {
    fn judge(&mut self, event: &Event) {
        let earlier = match event.what.is_final() {
            true => self.running.remove(&event.run),
            false => self.running.get(&event.run).cloned(),
        };
        self.unsaved_events += 1;
        if self.unsaved_events >= SAVE_EVERY {
            self.changed();
        }
        let Some(job) = self.table.job(&event.job).cloned().or(earlier).filter(|job| notify::is_wanted(job)) else {
            return;
        };
        if matches!(event.what, What::Start { .. }) {
            self.running.insert(event.run, job.clone());
        }
        let letters = self.policy.event(&job, event);
        self.post(letters);
    }

    fn post(&mut self, letters: Vec<Letter>) {
        for letter in letters {
            self.outbox.add(letter);
            self.changed();
        }
    }

    fn changed(&mut self) {
        self.save_at.get_or_insert_with(|| uptime() + SAVE_AFTER + SAVE_AFTER * (self.outbox.size() / 200) as u32);
    }
}

/// The job on whose behalf a letter is sent, and the address that it has now.
fn route(table: &Table, letter: &Letter) -> Option<(Arc<Job>, Address)> {
    let job = match &letter.owner {
        Some(name) => table.job(name).or(letter.job.as_ref())?.clone(),
        None => {
            let origin = Origin { file: Path::new("").into(), line: 0, crontab: false };
            Arc::new(Job::new(Name::from_lossy("defaults"), Command::Shell("".into()), origin, table.defaults.clone()))
        }
    };
    letter.channel.address(&job).map(|address| (job, address))
}

fn describe(letter: &Letter, address: &str) -> String {
    let what = match letter.message {
        Message::Alert(_) => "an alert",
        Message::Ping(_) => "a ping",
        Message::Output(_) => "the output",
    };
    if address.is_empty() { what.into() } else { format!("{what} to {address}") }
}

//! Decides when another run may be launched: only a few start at a time, and only while there is room for them.
//!
//! The processors are kept busy by a few, and each more would only hold memory while it waited for its turn.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

use super::launcher::Launcher;
use crate::sys::capacity::{Capacity, Room};
use crate::sys::clock::uptime;

const STARTS_PER_PROCESSOR: usize = 4;
/// A run that has not started by then waits for something other than a processor, and gives up its place.
const START_TIME: Duration = Duration::from_millis(50);
/// What a run is taken to need: a runner with its worker, a shell, and one program.
const BYTES_PER_RUN: u64 = 1 << 20;
const TASKS_PER_RUN: u64 = 4;
/// This much of each limit, or an eighth of it, is left for the daemon and for the runs that are running.
const RESERVED_BYTES: u64 = 64 << 20;
const RESERVED_TASKS: u64 = 64;
/// The room is measured again after this many launches, or this much time.
const MAX_LAUNCHES_PER_MEASUREMENT: u64 = 256;
const MEASUREMENT_LIFE: Duration = Duration::from_secs(1);
/// Limits are looked for again after this long.
const LIMITS_LIFE: Duration = Duration::from_secs(10);
/// Without room, runs are launched one at a time: each when the last has ended, or has run for this long. The
/// measurement may be wrong, and what uses up the room may never end.
const INTERVAL_WITHOUT_ROOM: Duration = Duration::from_secs(10);
/// After a failed launch the next one waits. The wait doubles between these.
const RETRY_INTERVAL: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(500));

pub struct Pacer {
    launcher: Rc<Launcher>,
    /// How many runs may be starting at a time.
    pub window: usize,
    last_ticket: Cell<u64>,
    /// By ticket, the uptime of each launch whose runner is alive, and of those that have a place in the window.
    live: RefCell<BTreeMap<u64, Duration>>,
    starting: RefCell<BTreeMap<u64, Duration>>,
    /// The launches whose run has yet to start, however long ago they were.
    unstarted: RefCell<BTreeSet<u64>>,
    /// The runs that hold their lock and cannot create their command, with the cause.
    cannot_fork: RefCell<BTreeMap<u64, String>>,
    last_failure: RefCell<Option<Failure>>,
    /// The limits, for which process they were found, and when.
    limits: RefCell<Option<(Capacity, i32, Duration)>>,
    /// How many more launches the last measurement allows, and until when.
    budget: Cell<(u64, Duration)>,
    /// Notified when a run has started or ended.
    pub changed: Notify,
}

struct Failure {
    cause: String,
    interval: Duration,
    retry_at: Duration,
}

pub enum Turn {
    Now,
    /// Ask again at this uptime, or when something has changed.
    Later(Duration),
    /// Something has run short.
    Short(String),
}

/// Stands for one launch, for as long as its runner is alive.
pub struct Ticket {
    pacer: Rc<Pacer>,
    number: u64,
}

impl Pacer {
    pub fn new(launcher: Rc<Launcher>) -> Self {
        Self {
            launcher,
            window: std::thread::available_parallelism().map_or(1, usize::from) * STARTS_PER_PROCESSOR,
            last_ticket: Cell::new(0),
            live: RefCell::default(),
            starting: RefCell::default(),
            unstarted: RefCell::default(),
            cannot_fork: RefCell::default(),
            last_failure: RefCell::default(),
            limits: RefCell::default(),
            budget: Cell::default(),
            changed: Notify::new(),
        }
    }

    /// Whether the next run may be launched. One that `has_runner` has been given its room already.
    pub fn turn(&self, has_runner: bool) -> Turn {
        let now = uptime();
        if let Some(cause) = self.cannot_fork.borrow().values().next() {
            return Turn::Short(cause.clone());
        }
        let mut starting = self.starting.borrow_mut();
        starting.retain(|_, since| now < *since + START_TIME);
        if let Some(oldest) = starting.values().next().filter(|_| starting.len() >= self.window) {
            return Turn::Later(*oldest + START_TIME);
        }
        drop(starting);
        if has_runner {
            return Turn::Now;
        }
        if let Some(failure) = &*self.last_failure.borrow()
            && (now < failure.retry_at || !self.starting.borrow().is_empty())
        {
            return Turn::Short(failure.cause.clone());
        }
        let has_recent_run =
            self.live.borrow().values().next_back().is_some_and(|at| now < *at + INTERVAL_WITHOUT_ROOM);
        // With no run going the answer is yes whatever the room is, so it is not measured.
        match has_recent_run.then(|| self.take_room(0)) {
            Some(Err(resource)) => Turn::Short(format!("the limit on {resource} has nearly been reached")),
            Some(Ok(())) | None => Turn::Now,
        }
    }

    /// Takes the room for one run, if there is enough for that and for `spare` others. The error names what is short.
    pub fn take_room(&self, spare: u64) -> Result<(), &'static str> {
        let (now, (mut launches, mut until)) = (uptime(), self.budget.get());
        if launches == 0 || now >= until {
            let (runs, resource) = self.measure(now);
            // What the runs that are starting will use does not show yet.
            let runs = runs.saturating_sub(self.unstarted.borrow().len() as u64 + spare);
            (launches, until) = (runs.div_ceil(4).min(MAX_LAUNCHES_PER_MEASUREMENT), now + MEASUREMENT_LIFE);
            if launches == 0 {
                return Err(resource);
            }
        }
        self.budget.set((launches - 1, until));
        Ok(())
    }

    /// For how many runs there is room, and of what there is least.
    fn measure(&self, now: Duration) -> (u64, &'static str) {
        let (pid, mut limits) = (self.launcher.runners_parent(), self.limits.borrow_mut());
        limits.take_if(|(_, its_pid, found)| *its_pid != pid || now >= *found + LIMITS_LIFE);
        let (capacity, ..) = limits.get_or_insert_with(|| (Capacity::of(pid), pid, now));
        let runs = |room: Room, reserved: u64, each| room.free.saturating_sub(reserved.min(room.limit / 8)) / each;
        let memory = capacity.memory().map(|room| (runs(room, RESERVED_BYTES, BYTES_PER_RUN), "memory"));
        // What else the user runs is not counted. A failed fork shows that.
        let own_tasks = (self.live.borrow().len() as u64 + 2) * TASKS_PER_RUN;
        let tasks = capacity
            .tasks()
            .chain(Room::of_user_tasks(own_tasks))
            .map(|room| (runs(room, RESERVED_TASKS, TASKS_PER_RUN), "processes"));
        memory.chain(tasks).min().unwrap_or((u64::MAX, ""))
    }

    pub fn begin_launch(self: &Rc<Self>) -> Ticket {
        self.last_ticket.update(|last| last + 1);
        let (number, now) = (self.last_ticket.get(), uptime());
        self.live.borrow_mut().insert(number, now);
        self.starting.borrow_mut().insert(number, now);
        self.unstarted.borrow_mut().insert(number);
        Ticket { pacer: self.clone(), number }
    }

    /// Notes whether a launch has got its runner, and if not, why.
    pub fn note_launch(&self, failure: Option<String>) {
        let last = self.last_failure.take();
        let interval = last.map_or(RETRY_INTERVAL.0, |last| (last.interval * 2).min(RETRY_INTERVAL.1));
        self.last_failure.replace(failure.map(|cause| Failure { cause, interval, retry_at: uptime() + interval }));
    }
}

impl Ticket {
    /// The run has started, or waits for something that no later launch competes for.
    pub fn note_started(&self) {
        self.pacer.starting.borrow_mut().remove(&self.number);
        let was_starting = self.pacer.unstarted.borrow_mut().remove(&self.number);
        if self.pacer.cannot_fork.borrow_mut().remove(&self.number).is_some() || was_starting {
            self.pacer.changed.notify_one();
        }
    }

    /// Until this run has started, no other is launched to take the process that it waits for.
    pub fn note_cannot_fork(&self, cause: String) {
        self.pacer.cannot_fork.borrow_mut().insert(self.number, cause);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.note_started();
        self.pacer.live.borrow_mut().remove(&self.number);
        self.pacer.changed.notify_one();
    }
}

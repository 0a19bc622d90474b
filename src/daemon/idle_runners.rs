//! Keeps the runners that have finished a run for a moment, since another run can have one for far less than a fork.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

/// Long enough for a burst, a queue or a chain of jobs. An idle daemon keeps none.
const KEEP_TIME: Duration = Duration::from_secs(2);
const MAX_RUNNERS: usize = 64;

/// A runner exits when it is dropped.
pub struct IdleRunners<Runner> {
    /// With the time at which each is dropped, the earliest first.
    runners: RefCell<VecDeque<(Instant, Runner)>>,
    has_runner: Notify,
}

impl<Runner: 'static> IdleRunners<Runner> {
    pub fn start() -> Rc<Self> {
        let idle = Rc::new(Self { runners: RefCell::default(), has_runner: Notify::new() });
        tokio::task::spawn_local(idle.clone().drop_unused());
        idle
    }

    pub fn add(&self, runner: Runner) {
        let mut runners = self.runners.borrow_mut();
        if runners.len() < MAX_RUNNERS {
            runners.push_back((Instant::now() + KEEP_TIME, runner));
            self.has_runner.notify_one();
        }
    }

    /// The latest, so that those that are not needed run out of time.
    pub fn take(&self) -> Option<Runner> {
        self.runners.borrow_mut().pop_back().map(|(_, runner)| runner)
    }

    pub fn clear(&self) {
        self.runners.take();
    }

    async fn drop_unused(self: Rc<Self>) {
        loop {
            self.runners.borrow_mut().retain(|(until, _)| Instant::now() < *until);
            let next = self.runners.borrow().front().map(|(until, _)| *until);
            match next {
                Some(until) => sleep_until(until).await,
                None => self.has_runner.notified().await,
            }
        }
    }
}

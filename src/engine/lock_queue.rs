//! The runs that have one lock or want it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::{RunId, RunSpec};

#[derive(Default)]
pub struct LockQueue {
    /// The launched runs that count against the lock. A reload can make them more than one.
    pub active: Vec<RunId>,
    /// The runs that wait for their turn, the next first.
    pub waiting: VecDeque<WaitingRun>,
    /// Runs that arrived while the active one had yet to say whether it got the lock.
    pub undecided: VecDeque<RunSpec>,
    /// The uptime at which the queue next needs a decision.
    pub timer: Option<Duration>,
}

pub struct WaitingRun {
    pub spec: RunSpec,
    /// The uptime at which it gives up.
    pub deadline: Duration,
    /// It waits for a run that `overlap = "replace"` is stopping. Such a wait logs no `queue` event.
    pub is_replacement: bool,
}

impl LockQueue {
    /// The next run to launch, if the lock is free.
    pub fn take_next(&mut self) -> Option<RunSpec> {
        if !self.active.is_empty() {
            return None;
        }
        self.waiting.pop_front().map(|waiting| waiting.spec).or_else(|| self.undecided.pop_front())
    }

    pub fn take_waiting(&mut self, is_chosen: impl Fn(&WaitingRun) -> bool) -> VecDeque<WaitingRun> {
        take_matching(&mut self.waiting, is_chosen)
    }

    /// Removes the chosen runs that have not been launched, whether they wait or are undecided.
    pub fn take_unlaunched(&mut self, is_chosen: impl Fn(&RunSpec) -> bool) -> Vec<RunSpec> {
        let waiting = self.take_waiting(|waiting| is_chosen(&waiting.spec)).into_iter().map(|waiting| waiting.spec);
        waiting.chain(take_matching(&mut self.undecided, &is_chosen)).collect()
    }
}

fn take_matching<T>(items: &mut VecDeque<T>, is_chosen: impl Fn(&T) -> bool) -> VecDeque<T> {
    // Nearly always there is none, and then nothing is moved.
    if !items.iter().any(&is_chosen) {
        return VecDeque::new();
    }
    let (taken, kept) = items.drain(..).partition(is_chosen);
    *items = kept;
    taken
}

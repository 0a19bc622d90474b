//! Judges a simulated history by the guarantees, knowing nothing of how the engine works.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use solocron::model::{Event, EventKind, Job, Name, Outcome, Overlap, RunId, RunSpec, Table, Trigger};
use solocron::schedule::Zone;

pub const HOST: &str = "simulated";

#[derive(Default)]
pub struct History {
    pub log: Vec<Event>,
    /// The events that power cuts took from the end of the log.
    pub lost: Vec<Event>,
    /// The first and last of the slots that were left to a job's store.
    pub passed_over: Vec<(Name, Timestamp, Timestamp)>,
    pub work: Vec<Work>,
    pub tenures: Vec<Tenure>,
    pub rewinds: Vec<Rewind>,
    pub last_table: Arc<Table>,
    pub calm_from: Timestamp,
    pub end: Timestamp,
}

/// A command at work, in the order of starts.
pub struct Work {
    pub job: Arc<Job>,
    pub spec: RunSpec,
    pub from: u64,
    pub to: u64,
}

/// The time for which a job stood in the table with one schedule.
pub struct Tenure {
    pub job: Arc<Job>,
    pub after: Timestamp,
    pub until: Option<Timestamp>,
}

/// The clock was set to `to`, having been as far as `from`.
pub struct Rewind {
    pub to: Timestamp,
    pub from: Timestamp,
}

impl History {
    fn slots<'a>(&self, tenure: &'a Tenure) -> impl Iterator<Item = Timestamp> + use<'a> {
        let until = tenure.until.unwrap_or(self.end) - tenure.job.jitter_on(HOST);
        tenure.job.timetable().after(tenure.after).take_while(move |slot| *slot <= until)
    }

    /// How many times a slot may come again, by the rule for steps back.
    fn repeats(&self, job: &Job, slot: Timestamp) -> usize {
        let over = |rewind: &&Rewind| rewind.to - job.jitter_on(HOST) <= slot && slot <= rewind.from;
        // A job that is given a wildcard schedule later goes back over this slot's time with that schedule.
        let later = self
            .tenures
            .iter()
            .filter(|tenure| tenure.job.name == job.name && tenure.until.is_none_or(|until| until >= slot));
        let is_fixed = |job: &Job| job.timetable().after(slot).take(40).all(|slot| job.timetable().is_fixed_time(slot));
        let fixed = || later.clone().all(|tenure| is_fixed(&tenure.job));
        let counts = |rewind: &&Rewind| {
            rewind.from.duration_since(rewind.to) > SignedDuration::from_mins(if fixed() { 180 } else { 1 })
        };
        self.rewinds.iter().filter(over).filter(counts).count()
    }
}

/// Returns how many slots there were.
pub fn check(history: &History) -> u64 {
    no_overlap(history);
    pools_keep_their_size(history);
    no_start_is_denied(history);
    progress(history);
    let slots = each_slot_once(history);
    every_start_exits(history);
    only_retries_repeat(history);
    nothing_waits_for_ever(history);
    chains_follow(history);
    slots
}

fn no_overlap(history: &History) {
    let mut busy_until: HashMap<(bool, &Name), u64> = HashMap::new();
    for Work { job, from, to, .. } in history.work.iter().filter(|work| work.job.locking.overlap != Overlap::Allow) {
        for key in [(true, &job.lock), (false, &job.name)] {
            assert!(
                busy_until.insert(key, *to).is_none_or(|until| until < *from),
                "overlap of {} under {}",
                job.name,
                key.1
            );
        }
    }
}

/// A slot that started is never called missed without `uncertain`, unless the clock brought it round again.
fn no_start_is_denied(history: &History) {
    let is_start = |event: &&Event| matches!(event.kind, EventKind::Start { .. }) && event.trigger != Trigger::Manual;
    let starts = history.log.iter().chain(&history.lost).filter(is_start);
    let started: BTreeSet<(&Name, Timestamp)> = starts.filter_map(|start| Some((&start.job, start.slot?))).collect();
    for event in &history.log {
        let EventKind::Missed { first, last, uncertain: false, .. } = event.kind else { continue };
        // The slot of `@reboot`, which is never a whole second here, can lie between two that were missed.
        let is_covered = |slot: &Timestamp| first == last || slot.subsec_nanosecond() == 0;
        for (name, slot) in started.range((&event.job, first)..=(&event.job, last)).filter(|(_, slot)| is_covered(slot))
        {
            let job = &history.tenures.iter().find(|tenure| tenure.job.name == **name).unwrap().job;
            let came_again = |rewind: &Rewind| rewind.to - job.jitter_on(HOST) <= *slot && *slot <= rewind.from;
            assert!(
                history.rewinds.iter().any(came_again),
                "{name} at {slot} started, and is called missed: {event:?}"
            );
        }
    }
}

fn each_slot_once(history: &History) -> u64 {
    // For each slot: its job, its starts, and how often it is accounted for.
    let mut slots: BTreeMap<(&Name, Timestamp), (&Job, usize, usize)> = BTreeMap::new();
    for tenure in &history.tenures {
        slots.extend(history.slots(tenure).map(|slot| ((&tenure.job.name, slot), (&*tenure.job, 0, 0))));
    }
    let is_settled = |slot: Timestamp| {
        slot < history.end - SignedDuration::from_mins(1)
            && !history
                .rewinds
                .iter()
                .any(|rewind| rewind.to - SignedDuration::from_mins(1) <= slot && slot <= rewind.from)
    };
    // Only a run's first attempt, or its skip without one, accounts for its slot.
    let mut has_started = BTreeSet::new();
    for event in history.log.iter().filter(|event| !matches!(event.trigger, Trigger::Manual | Trigger::After)) {
        match event.kind {
            EventKind::Start { attempt: 1, .. } => _ = has_started.insert(event.run),
            _ if has_started.contains(&event.run) => continue,
            _ => {}
        }
        // The slot of `@reboot` is the instant the daemon started, which here is never a whole second.
        let Some(slot) = event.slot.filter(|slot| slot.subsec_nanosecond() == 0) else { continue };
        match event.kind {
            EventKind::Missed { count, first, last, .. } => {
                let covered =
                    slots.range_mut((&event.job, first)..=(&event.job, last)).map(|(_, slot)| slot.2 += 1).count();
                assert!(
                    covered as u64 == count || !is_settled(first) || !is_settled(last),
                    "{covered} slots are in {event:?}"
                );
            }
            EventKind::Start { .. } | EventKind::Skip(_) => {
                let started = matches!(event.kind, EventKind::Start { .. });
                assert!(slot <= event.time || !is_settled(slot), "early: {event:?}");
                match slots.get_mut(&(&event.job, slot)) {
                    Some((_, starts, accounted)) => {
                        (*starts, *accounted) = (*starts + usize::from(started), *accounted + 1)
                    }
                    None => assert!(!is_settled(slot), "not a slot: {event:?}"),
                }
            }
            _ => {}
        }
    }
    // The store settles those of them that no host has spoken for.
    for (job, first, last) in &history.passed_over {
        slots.range_mut((job, *first)..=(job, *last)).for_each(|(_, slot)| slot.2 = slot.2.max(1));
    }
    for ((name, slot), (job, starts, accounted)) in &slots {
        let most = if *accounted > 1 { 1 + history.repeats(job, *slot) } else { 1 };
        let near = |event: &&Event| {
            event.job == **name && event.slot.is_some_and(|other| other.duration_since(*slot).abs().as_mins() < 3)
        };
        let story = || {
            history
                .log
                .iter()
                .filter(near)
                .map(|event| format!("\n{} {:?} {}", event.time, event.slot, event.line(&Zone::default())))
                .collect::<String>()
        };
        assert!(*starts <= most, "{name} at {slot} started twice:{}", story());
        assert!((1..=most).contains(accounted), "{name} at {slot} is accounted for {accounted} times:{}", story());
    }
    slots.len() as u64
}

fn every_start_exits(history: &History) {
    let mut open = BTreeSet::new();
    // A worker is still running at the end.
    for event in history.log.iter().filter(|event| event.trigger != Trigger::Always || event.time < history.calm_from) {
        match event.kind {
            EventKind::Start { .. } if event.time < history.end => assert!(open.insert(event.run)),
            EventKind::Exit(_) => {
                assert!(open.remove(&event.run) || event.time >= history.end, "an exit too many: {event:?}")
            }
            _ => {}
        }
    }
    open.retain(|run| !history.log.iter().any(|event| event.run == *run && event.kind.is_final()));
    assert!(open.is_empty(), "no exit for {open:?}");
}

fn pools_keep_their_size(history: &History) {
    let mut ends: HashMap<&Name, Vec<u64>> = HashMap::new();
    for work in &history.work {
        let Some(pool) = &work.job.locking.pool else { continue };
        let ends = ends.entry(pool).or_default();
        ends.retain(|end| *end > work.from);
        ends.push(work.to);
        assert!(
            ends.len() <= history.last_table.pools[pool] as usize,
            "{pool} is over its size, with {}",
            work.job.name
        );
    }
}

/// By the commands' own witness, which no power cut can shorten.
fn only_retries_repeat(history: &History) {
    let mut started = BTreeSet::new();
    for Work { job, spec, .. } in history.work.iter().filter(|work| work.spec.trigger.has_slots()) {
        let slot = spec.slot.unwrap();
        assert!(spec.attempt <= job.supervision.retries + 1, "{} at {slot} is repeated without `retries`", job.name);
        let came_again =
            history.rewinds.iter().any(|rewind| rewind.to - job.jitter_on(HOST) <= slot && slot <= rewind.from);
        assert!(started.insert((&job.name, slot, spec.attempt)) || came_again, "attempt started twice: {spec:?}");
    }
}

/// Every run that was owed before the calm has ended by its end.
fn nothing_waits_for_ever(history: &History) {
    let mut latest: BTreeMap<RunId, &Event> = BTreeMap::new();
    latest.extend(history.log.iter().map(|event| (event.run, event)));
    for event in latest.values().filter(|event| event.time < history.calm_from) {
        let is_owed = match &event.kind {
            EventKind::Queue { until, .. } => until.is_some(),
            EventKind::Exit(exit) => exit.retry_in_ms.is_some(),
            _ => false,
        };
        assert!(!is_owed, "it waits for ever: {event:?}");
    }
}

/// A job with `after` starts a slot only when all before it have succeeded for that slot, and then has an event for it.
fn chains_follow(history: &History) {
    let is_success = |event: &&Event| matches!(&event.kind, EventKind::Exit(exit) if exit.outcome == Outcome::Success);
    let key = |event: &Event| Some((event.job.clone(), event.slot?));
    let logged: BTreeSet<_> = history.log.iter().filter(is_success).filter_map(key).collect();
    let ever: BTreeSet<_> = history.log.iter().chain(&history.lost).filter(is_success).filter_map(key).collect();
    let has_event: BTreeSet<_> = history.log.iter().filter_map(key).collect();
    for job in history.last_table.jobs.iter().filter(|job| !job.timing.after.is_empty()) {
        let is_ready =
            |successes: &BTreeSet<_>, slot| job.timing.after.iter().all(|it| successes.contains(&(it.clone(), slot)));
        for work in history.work.iter().filter(|work| work.job.name == job.name && work.spec.trigger == Trigger::After)
        {
            assert!(is_ready(&ever, work.spec.slot.unwrap()), "too early: {:?}", work.spec);
        }
        for (_, slot) in logged.iter().filter(|(name, slot)| *name == job.timing.after[0] && *slot < history.end) {
            assert!(
                !is_ready(&logged, *slot) || has_event.contains(&(job.name.clone(), *slot)),
                "{slot} is not followed by {}",
                job.name
            );
        }
    }
}

/// In the calm a worker is running, and every slot starts, unless it meets another job's run under a shared lock.
fn progress(history: &History) {
    let starts = history.log.iter().filter(|event| {
        matches!(event.kind, EventKind::Start { .. }) && event.time >= history.calm_from - SignedDuration::from_mins(1)
    });
    let starts: Vec<&Event> = starts.collect();
    for job in &history.last_table.jobs {
        assert!(!job.is_worker() || starts.iter().any(|start| start.job == job.name), "no progress: {}", job.name);
        let mates: Vec<&Name> = history
            .last_table
            .jobs
            .iter()
            .filter(|other| other.lock == job.lock && other.name != job.name)
            .map(|other| &other.name)
            .collect();
        for slot in job.timetable().after(history.calm_from).take_while(|slot| *slot < history.end) {
            let due = slot + job.jitter_on(HOST);
            let is_own = |start: &Event| start.job == job.name && start.slot == Some(slot);
            let is_rival =
                |start: &Event| mates.contains(&&start.job) && start.time.duration_since(due).abs().as_secs() < 8;
            assert!(starts.iter().any(|start| is_own(start) || is_rival(start)), "no progress: {} at {slot}", job.name);
        }
    }
}

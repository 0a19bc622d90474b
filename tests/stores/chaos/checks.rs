//! Compares what the jobs have witnessed with what each host's history says.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::fleet::Fleet;
use super::history::History;
use super::jobs::{Slot, Witness};
use crate::*;

const MAX_PROBLEMS_SHOWN: usize = 12;

/// Waits until nothing is wrong with any of the slots, on any host. Returns a summary of how they ended.
pub fn await_settled_and_check(fleet: &Fleet, shared: &Sandbox, slots: &[Slot]) -> String {
    let began = Instant::now();
    loop {
        let histories: Vec<_> =
            fleet.hosts().map(|host| (host.name, until("the fleet's history", || History::on(host)))).collect();
        // It is read last, so that it has all that the histories have.
        let witness = Witness::read(shared);
        assert_eq!(shared.lines("overlaps"), [""; 0]);
        check_attempts(&witness);
        let problems: Vec<String> = slots.iter().filter_map(|slot| problem_of(slot, &witness, &histories)).collect();
        if problems.is_empty() {
            return summary(slots, &witness, &histories[0].1);
        }
        println!("after {:.0?} of calm, {} slots are still open or wrong", began.elapsed(), problems.len());
        let shown = problems[..problems.len().min(MAX_PROBLEMS_SHOWN)].join("\n");
        assert!(began.elapsed() < DEADLINE, "{} slots are wrong:\n{shown}", problems.len());
        sleep(Duration::from_secs(2));
    }
}

/// No attempt starts twice, and each has its slot's key and a fence that is no lower than the last.
fn check_attempts(witness: &Witness) {
    for attempts in witness.started.values() {
        let follows = |earlier: &Attempt, later: &Attempt| {
            earlier.number < later.number && earlier.key == later.key && earlier.fence <= later.fence
        };
        assert!(attempts.is_sorted_by(follows), "{attempts:#?}");
    }
}

fn problem_of(slot: &Slot, witness: &Witness, histories: &[(&str, History)]) -> Option<String> {
    let first_outcome = outcome(&histories[0].1.of_slot(&slot.0, slot.1));
    histories.iter().find_map(|(host, history)| {
        let events = history.of_slot(&slot.0, slot.1);
        let problem = match outcome(&events) {
            None => "it is not settled".to_owned(),
            own if own != first_outcome => format!("{} says {first_outcome:?}", histories[0].0),
            _ => contradiction(slot, witness, &events)?,
        };
        let events: String = events.iter().map(|event| format!("\n    {event}")).collect();
        Some(format!("{slot:?} on {host}: {problem}\n    {:?}{events}", witness.started.get(slot)))
    })
}

fn is_success(event: &Value) -> bool {
    event["outcome"] == "success"
}

fn is_last_exit(event: &Value) -> bool {
    event["event"] == "exit" && event["retry_in_ms"].is_null()
}

/// How a slot was settled, if it is: its success, or else the cause in its last event.
fn outcome(events: &[&Value]) -> Option<String> {
    let last = events.iter().find(|event| is_success(event)).or(events.last())?;
    match last["event"].as_str()? {
        "exit" if is_last_exit(last) => Some(last["outcome"].as_str()?.to_owned()),
        "skip" => Some(format!("skip: {}", last["reason"].as_str()?)),
        "missed" => Some("missed".to_owned()),
        _ => None,
    }
}

/// What a settled slot's events say that the jobs' witness belies.
fn contradiction(slot: &Slot, witness: &Witness, events: &[&Value]) -> Option<String> {
    let has_completed = |number: u32| witness.completed.contains(&(slot.clone(), number));
    let exits = || events.iter().filter(|event| event["event"] == "exit");
    if exits().any(|exit| is_success(exit) && !has_completed(exit["attempt"].as_u64().unwrap() as u32)) {
        return Some("a success has no witness".into());
    }
    let attempts = witness.started.get(slot)?;
    for (position, Attempt { number, .. }) in attempts.iter().enumerate() {
        let mut own_exits = exits().filter(|exit| exit["attempt"] == *number).peekable();
        if own_exits.peek().is_none() {
            return Some(format!("attempt {number} ran, and has no exit"));
        }
        // Work that was done is repeated only if the fleet could not learn of that in time.
        let is_repeated = has_completed(*number) && position + 1 < attempts.len();
        if is_repeated && own_exits.all(|exit| is_success(exit)) {
            return Some(format!("it started again after the success of attempt {number}"));
        }
    }
    if events.iter().any(|event| event["event"] == "missed") {
        return Some("it ran, and is called missed".into());
    }
    // A skip may end a slot that ran only by calling off a retry.
    let is_skipped = events.last().is_some_and(|last| last["event"] == "skip");
    (is_skipped && exits().any(|exit| is_last_exit(exit))).then(|| "it ran to its end, and is called skipped".into())
}

fn summary(slots: &[Slot], witness: &Witness, history: &History) -> String {
    let (mut outcomes, mut exits, mut attempts) = (BTreeMap::<_, u32>::new(), BTreeMap::<_, u32>::new(), 0);
    for slot in slots {
        let events = history.of_slot(&slot.0, slot.1);
        *outcomes.entry(outcome(&events).unwrap()).or_default() += 1;
        for exit in events.iter().filter_map(|event| event["outcome"].as_str()) {
            *exits.entry(exit).or_default() += 1;
        }
        attempts += witness.started.get(slot).map_or(0, Vec::len);
    }
    format!("{attempts} attempts; exits {exits:?}; slots settled as {outcomes:?}")
}

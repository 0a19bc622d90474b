//! Finds work that more than one trigger starts, and work that stands under two different locks.
//!
//! Two triggers do the same work when all of one's work is among the other's. Two scripts that merely share a helper
//! are no duplicates.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use jiff::Timestamp;

use super::finding::{Finding, Kind};
use super::plan::Step;
use super::triggers::Trigger;
use crate::schedule::Zone;

/// How many triggers with the same program and arguments each is compared with. It keeps the cost linear.
const MOST_COMPARED: usize = 16;

/// A step, and the wrapper script that it stands in.
#[derive(Clone, Copy)]
struct Work<'a> {
    step: &'a Step,
    via: Option<&'a str>,
}

impl Work<'_> {
    fn is_same(&self, other: &Self) -> bool {
        let agrees = |(name, value)| other.step.context.get(name).is_none_or(|theirs| theirs == value);
        // One script under different arguments may do different things with the same lines.
        self.step.words == other.step.words
            && (self.via.is_none() || self.via != other.via)
            && self.step.context.iter().all(agrees)
    }
}

fn work<'a>(steps: &'a [Step], via: Option<&'a str>) -> Vec<Work<'a>> {
    let only_errands = steps.iter().all(|step| step.is_errand);
    steps.iter().filter(|step| only_errands || !step.is_errand).map(|step| Work { step, via }).collect()
}

/// A trigger's work as it is written, and with each wrapper script replaced by its content.
fn views(trigger: &Trigger) -> [Vec<Work<'_>>; 2] {
    let written = if trigger.when.recurs() { work(&trigger.plan.steps, None) } else { Vec::new() };
    let mut unwrapped = Vec::new();
    for outer in &written {
        let inner = work(&outer.step.inner, Some(&outer.step.words[0]));
        unwrapped.extend(if inner.is_empty() { vec![*outer] } else { inner });
    }
    [written, unwrapped]
}

pub fn find(triggers: &[Trigger], zone: &Zone, now: Timestamp) -> Vec<Finding> {
    let views: Vec<_> = triggers.iter().map(views).collect();
    let mut doers: HashMap<&[String], BTreeSet<usize>> = HashMap::new();
    for (at, views) in views.iter().enumerate() {
        views.iter().flatten().for_each(|work| _ = doers.entry(&work.step.words).or_default().insert(at));
    }
    // Ten copies of a line are nine findings against the first, not forty-five.
    let (mut findings, mut reported) = (Vec::new(), BTreeSet::new());
    for (at, view) in views.iter().enumerate().flat_map(|(at, views)| views.iter().map(move |view| (at, view))) {
        let Some(first) = view.first() else { continue };
        for &other in doers[&first.step.words[..]].iter().filter(|other| **other != at).take(MOST_COMPARED) {
            let is_among = |ours: &Work| views[other].iter().flatten().any(|theirs| ours.is_same(theirs));
            if reported.contains(&at.max(other)) || !view.iter().all(is_among) {
                continue;
            }
            let (pair, program) = ([&triggers[at.min(other)], &triggers[at.max(other)]], &first.step.words[0]);
            let found: Vec<_> =
                [duplicate(pair, program, zone, now), split_lock(pair, program)].into_iter().flatten().collect();
            reported.extend((!found.is_empty()).then_some(at.max(other)));
            findings.extend(found);
        }
    }
    findings
}

fn locks(trigger: &Trigger) -> BTreeSet<&PathBuf> {
    trigger.plan.locks.iter().filter_map(|lock| lock.path.as_ref()).collect()
}

fn duplicate([one, other]: [&Trigger; 2], program: &str, zone: &Zone, now: Timestamp) -> Option<Finding> {
    // Lines of one file that take turns are one schedule, written in parts.
    let is_one_file = one.place.file == other.place.file;
    if one.guard.is_some() && one.guard == other.guard || is_one_file && one.plan.delay != other.plan.delay {
        return None;
    }
    let next_collision = one.when.collision(&other.when, now);
    let drifts = one.when.drifts || other.when.drifts;
    let timing = match next_collision {
        Some(at) => {
            format!("both next fire at {}", zone.wall_time(at).trim_end_matches(|c| c != ':').trim_end_matches(':'))
        }
        None if drifts => "one keeps no fixed time, so they can meet at any run".into(),
        None if is_one_file => return None,
        None => "they do not fire together, but a long run meets the next".into(),
    };
    let remedy = match locks(one).is_disjoint(&locks(other)) {
        true => {
            "remove one of them; if both are meant, put them under one lock, as with `solocron lock NAME -- COMMAND`"
        }
        false => "remove one of them: their lock keeps the runs apart, but the work can still be done twice",
    };
    let message = format!("{program} is triggered from two places; {timing}");
    let places = vec![one.place.clone(), other.place.clone()];
    Some(Finding { next_collision, ..Finding::new(Kind::DuplicateTrigger, message, places, remedy) })
}

fn split_lock([one, other]: [&Trigger; 2], program: &str) -> Option<Finding> {
    let (ours, theirs) = (locks(one), locks(other));
    let (our, their) = (ours.first()?.display(), theirs.first()?.display());
    let message = format!("{program} runs under two locks that do not exclude each other, {our} and {their}");
    let places = vec![one.place.clone(), other.place.clone()];
    let remedy = "use one lock file in both places; a job names it with `lock_file`";
    ours.is_disjoint(&theirs).then(|| Finding::new(Kind::SplitLock, message, places, remedy))
}

//! The changes that a daemon makes in its store. Any number go in one batch, and each is atomic by itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;

use super::alerts::{FleetAlert, Judge, alerts_of};
use crate::model::{Event, FormerName, Job, Name, Table};
use crate::notify::{Dependents, IncidentTracker};
use crate::state::StateDir;
use crate::store::{Decision, GapCause, Grant, Keys, Records, Renewal, Request, Session, StoredOutput, Sweep};
use crate::sys::hostname;

/// A daemon as a member of its fleet.
#[derive(Clone)]
pub struct Member {
    /// Random, since hosts may share a name.
    pub id: u64,
    pub state: StateDir,
    pub table: Arc<Table>,
    pub dependents: Arc<Dependents>,
    /// The fleet's trackers of the jobs in chains, as they were last seen.
    pub chain_trackers: Arc<BTreeMap<Name, IncidentTracker>>,
    /// For how long the store has answered without a break.
    pub up_for: Duration,
}

pub struct Operation {
    pub name: Name,
    /// None only for a sweep of a job that this host does not have.
    pub job: Option<Arc<Job>>,
    pub work: Work,
}

pub enum Work {
    /// Enters the job under this [`Job::identity`], and finds its former name. An edited line also gets the pause of its
    /// `earlier_name`. It does not share that name's slots, since other hosts may keep the old line as another job.
    EnterName {
        identity: u64,
        earlier_name: Option<Name>,
    },
    /// Accounts for the slots up to now. `after` is where this host's own knowledge ends.
    Account {
        after: Timestamp,
        cause: GapCause,
        former: Option<FormerName>,
    },
    Claim(Box<Request>),
    /// Asks whether a run that waits is still needed.
    Check(Box<Request>),
    Renew(Box<Grant>),
    Release(Box<Grant>),
    GiveBack(Box<Request>),
    Report(Box<Request>, Box<Event>),
    /// The timer for alerts has expired of the run with this start.
    Timer {
        start: Box<Event>,
        former: Option<FormerName>,
    },
    /// Settles what is overdue, and notes that these alerts have been delivered.
    Sweep {
        delivered: Vec<u64>,
        former: Option<FormerName>,
    },
}

pub struct OperationResult {
    pub answer: Answer,
    /// The uptime from which a lease counts.
    pub sent_at: Duration,
    pub alerts: Vec<FleetAlert>,
}

pub enum Answer {
    Done,
    FormerName(Option<FormerName>),
    /// See [`Records::dealt_with_until`], before the operation.
    Accounted(Option<Timestamp>),
    Claimed(Decision),
    Checked(Option<Decision>),
    Renewed(Renewal),
    /// See [`Records::sweep`].
    Swept(Vec<Event>),
}

/// A result for each operation, or why its records cannot be read. After an error of the whole batch some may have
/// been carried out, and it does no harm to repeat them.
pub fn carry_out(
    session: &mut Session,
    member: &Member,
    operations: &[Operation],
) -> Result<Vec<Result<OperationResult>>> {
    let output = |operation: &Operation| match &operation.work {
        Work::Release(grant) => StoredOutput::encode(&member.state, &grant.request),
        _ => None,
    };
    let outputs: Vec<Option<Vec<u8>>> = operations.iter().map(output).collect();
    let (keys, groups) = group(operations, &outputs);
    let results = session.update_each(&keys, |group, records| {
        let apply = |position: &usize| {
            let operation = &operations[*position];
            let answer = operation.apply(records, member, outputs[*position].as_deref());
            let alerts = operation.job.as_ref().map(|job| alerts_of(records, &operation.name, job, member.id));
            (answer, alerts.unwrap_or_default())
        };
        groups[group].iter().map(apply).collect::<Vec<_>>()
    })?;
    let mut by_position = BTreeMap::new();
    for (positions, result) in groups.into_iter().zip(results) {
        match result {
            Ok((answers, sent_at)) => {
                let results =
                    answers.into_iter().map(|(answer, alerts)| Ok(OperationResult { answer, sent_at, alerts }));
                by_position.extend(positions.into_iter().zip(results));
            }
            Err(error) => {
                by_position.extend(positions.into_iter().map(|position| (position, Err(anyhow!("{error:#}")))))
            }
        }
    }
    Ok(by_position.into_values().collect())
}

/// The positions of the operations that share one read and write, and their keys. After an outage, a job has many
/// reports in a row. One with output is written alone, since a statement's size is limited.
fn group(operations: &[Operation], outputs: &[Option<Vec<u8>>]) -> (Vec<Keys>, Vec<Vec<usize>>) {
    const MAX_REPORTS_AT_ONCE: usize = 10;
    let is_report = |position: usize| {
        matches!(operations[position].work, Work::Report(..) | Work::GiveBack(_) | Work::Release(_))
            && outputs[position].is_none()
    };
    let (mut all_keys, mut groups) = (Vec::new(), Vec::<Vec<usize>>::new());
    for (position, operation) in operations.iter().enumerate() {
        let keys = operation.keys();
        let follows_its_like = all_keys.last() == Some(&keys) && is_report(position) && is_report(position - 1);
        match groups.last_mut().filter(|group| follows_its_like && group.len() < MAX_REPORTS_AT_ONCE) {
            Some(group) => group.push(position),
            None => {
                all_keys.push(keys);
                groups.push(vec![position]);
            }
        }
    }
    (all_keys, groups)
}

impl Operation {
    pub fn of(job: &Arc<Job>, work: Work) -> Self {
        Self { name: job.name.clone(), job: Some(job.clone()), work }
    }

    fn keys(&self) -> Keys {
        match &self.work {
            Work::EnterName { identity, earlier_name } => Keys {
                command: Some(*identity),
                job: earlier_name.is_some().then(|| self.name.clone()),
                former: earlier_name.clone().map(|job| FormerName { job, lock: None }),
                ..Keys::default()
            },
            Work::Account { former, .. } | Work::Sweep { former, .. } => {
                Keys { former: former.clone(), ..Keys::of_slots(&self.name) }
            }
            Work::Claim(request) | Work::Check(request) | Work::GiveBack(request) | Work::Report(request, _) => {
                request.keys()
            }
            Work::Renew(grant) => grant.request.keys_to_renew(),
            Work::Release(grant) => grant.request.keys(),
            Work::Timer { former, .. } => Keys { former: former.clone(), ..Keys::of_runs(&self.name) },
        }
    }

    fn apply(&self, records: &mut Records, member: &Member, output: Option<&[u8]>) -> Answer {
        let Member { id, table, dependents, chain_trackers, up_for, .. } = member;
        let (judge, job) = (Judge { sender: *id, table, dependents, chain_trackers }, self.job.as_deref());
        // A host whose clock is wrong would account for the wrong slots.
        let with_good_clock = job.filter(|_| records.clock_skew().is_none());
        if let (Work::Claim(request) | Work::Report(request, _), Some(job)) = (&self.work, with_good_clock) {
            records.account_before(job, request);
        }
        let mut answer = Answer::Done;
        match (&self.work, with_good_clock) {
            (Work::EnterName { .. }, _) => {
                records.inherit_pause();
                records.command.enter(&self.name, job.and_then(Job::exclusive_lock), records.now);
                return Answer::FormerName(records.command.former_name(|name| table.job(name).is_some(), records.now));
            }
            (Work::Account { after, cause, former }, Some(job)) => {
                if let Some(former) = former {
                    records.runs.link(&job.name, &mut records.former.runs, &former.job);
                }
                answer = Answer::Accounted(records.dealt_with_until(job));
                records.runs.keep = Some(table.retention.keep_history);
                records.account(job, *after, records.now.min(Timestamp::now()), *cause);
            }
            (Work::Claim(request), _) => answer = Answer::Claimed(records.acquire(request)),
            (Work::Check(request), _) => return Answer::Checked(records.slot_refusal(request)),
            (Work::Renew(grant), _) => answer = Answer::Renewed(records.renew(grant)),
            (Work::Release(grant), _) => records.release(grant, output),
            (Work::GiveBack(request), _) => records.give_back(request),
            (Work::Report(request, event), Some(_)) => records.report(request, event),
            (Work::Sweep { delivered, .. }, _) => {
                let sweep = Sweep { name: &self.name, job, host: hostname(), up_for: *up_for };
                judge.tend(records, &sweep, delivered);
                answer = Answer::Swept(records.sweep(&sweep));
            }
            (Work::Account { .. } | Work::Report(..) | Work::Timer { .. }, _) => {}
        }
        if let Some(job) = &self.job {
            judge.judge(records, job, if let Work::Timer { start, .. } = &self.work { Some(start) } else { None });
        }
        answer
    }
}

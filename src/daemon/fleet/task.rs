//! One store's task: it gathers operations, has a thread carry them out, and passes the answers on.

use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::backoff::Backoff;
use super::deliveries::Deliveries;
use super::handles::Handles;
use super::jobs::StoreJobs;
use super::outage::Outage;
use super::reports::Reports;
use super::round::{Plan, Round, RoundResult};
use super::runs::{StoreRuns, skip_for};
use super::task_handle::{TaskHandle, ToTask};
use super::unrecorded::{self, UnrecordedEnd};
use super::watcher::Watcher;
use crate::daemon::fleet_message::ToFleet;
use crate::engine::Input;
use crate::fleet::{Answer, Member, Operation, OperationResult, View, Work, alerts_of};
use crate::model::{Event, EventKind, Job, Level, Name, OnStoreDown, Reason, Settings, Trigger, is_infrequent};
use crate::notify::Dependents;
use crate::store::{ACQUIRE_TIMEOUT, GapCause, Renewal, Session, Store, StoreProblem};
use crate::sys::clock::uptime;
use crate::sys::thread::run_blocking;

/// How many of these go in one round.
const MAX_REPORTS: usize = 1000;
const MAX_CHORES: usize = 200;
/// For how long claims can put off a view.
const MAX_VIEW_DELAY: Duration = Duration::from_secs(1);
/// With so many runs, looking through them costs more than gathering messages for a moment.
const MANY_RUNS: usize = 500;
const GATHER_TIME: Duration = Duration::from_millis(5);

pub struct StoreTask {
    handles: Rc<Handles>,
    key: String,
    /// Those of any job with this store.
    settings: Arc<Settings>,
    member: Member,
    has_started: bool,
    is_stopping: bool,
    jobs: StoreJobs,
    runs: StoreRuns,
    reports: Reports,
    /// What the latest view has called for. It can be dropped, since the next one calls for it again.
    chores: VecDeque<Operation>,
    watcher: Watcher,
    deliveries: Deliveries,
    outage: Outage,
    waiting_for_idle: Vec<oneshot::Sender<()>>,
    waiting_for_record: Vec<oneshot::Sender<()>>,
    /// Those that the round in progress is taking to the store.
    ends_in_round: Vec<UnrecordedEnd>,
    backoff: Backoff,
    /// When the store's data began, as of the latest view.
    created: Option<Timestamp>,
}

impl StoreTask {
    pub fn start(handles: Rc<Handles>, key: String, settings: Arc<Settings>, has_started: bool) -> TaskHandle {
        let member = Member {
            id: crate::sys::random_generator().u64(..),
            state: handles.state.clone(),
            table: Arc::default(),
            dependents: Arc::default(),
            chain_trackers: Arc::default(),
            up_for: Duration::ZERO,
        };
        let label = format!("the store of the fleet {}", settings.store.fleet.as_deref().unwrap_or_default());
        let task = Self {
            outage: Outage::new(&handles, label),
            handles,
            key,
            settings,
            member,
            has_started,
            is_stopping: false,
            jobs: StoreJobs::default(),
            runs: StoreRuns::default(),
            reports: Reports::default(),
            chores: VecDeque::new(),
            watcher: Watcher::default(),
            deliveries: Deliveries::default(),
            waiting_for_idle: Vec::new(),
            waiting_for_record: Vec::new(),
            ends_in_round: Vec::new(),
            backoff: Backoff::default(),
            created: None,
        };
        let (sender, inbox) = mpsc::unbounded_channel();
        spawn_local(task.run(inbox));
        TaskHandle(sender)
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<ToTask>) {
        let (mut session, mut outbox_changes) = (None, self.handles.alerts.outbox_changes());
        loop {
            while let Ok(message) = inbox.try_recv() {
                self.receive(message);
            }
            self.confirm_deliveries();
            if !self.waiting_for_record.is_empty() && self.unrecorded_ends().is_empty() {
                self.waiting_for_record.clear();
            }
            let due = self.next_due();
            if due.is_none_or(|due| due > uptime()) {
                // After one failure, a new connection is tried first.
                if self.backoff.failures != 1 {
                    self.waiting_for_idle.clear();
                }
                if let Some(unused) = session.take_if(|_| due.is_none() && self.runs.count() == 0) {
                    run_blocking(move || drop::<Session>(unused)).await;
                    self.outage.clear(&self.handles);
                }
                tokio::select! {
                    Some(message) = inbox.recv() => self.receive(message),
                    _ = outbox_changes.changed() => {}
                    () = sleep(due.unwrap_or_default().saturating_sub(uptime())), if due.is_some() => {}
                }
                if self.runs.count() > MANY_RUNS {
                    sleep(GATHER_TIME).await;
                }
                continue;
            }
            let (plan, claim_numbers) = self.plan();
            if plan.operations.is_empty() && plan.chains.is_none() {
                self.backoff.retry_at = None;
                sleep(GATHER_TIME).await;
                continue;
            }
            self.ends_in_round = plan.operations.iter().filter_map(UnrecordedEnd::of).collect();
            let (began, own_session) = (uptime(), session.take());
            let mut round = std::pin::pin!(run_blocking(move || plan.carry_out(own_session)));
            let round = loop {
                tokio::select! {
                    round = &mut round => break round,
                    Some(message) = inbox.recv() => self.receive(message),
                }
            };
            self.ends_in_round.clear();
            session = self.conclude(round, &claim_numbers, began);
        }
    }

    fn receive(&mut self, message: ToTask) {
        match message {
            ToTask::Message(message) => self.receive_message(message),
            ToTask::Table(table, jobs) => {
                (self.member.dependents, self.member.table) = (Arc::new(Dependents::of(&table)), table.clone());
                self.jobs.change(table, jobs);
                if self.jobs.all.is_empty() {
                    self.outage.clear(&self.handles);
                }
            }
            ToTask::Started => {
                (self.has_started, self.watcher.next_view) = (true, Duration::ZERO);
                // The last daemon may not have been able to say that these wait.
                let queued: Vec<Event> = self.handles.scheduler.engine().ledger().owed().cloned().collect();
                queued
                    .into_iter()
                    .filter(|it| matches!(it.kind, EventKind::Queue { .. }))
                    .for_each(|it| self.report(it));
            }
            ToTask::Stopping => self.is_stopping = true,
            ToTask::TellWhenIdle(sender) => {
                self.backoff.retry_at = None;
                self.waiting_for_idle.push(sender);
            }
            ToTask::TellWhenRecorded(_) if self.unrecorded_ends().is_empty() => {}
            ToTask::TellWhenRecorded(sender) => self.waiting_for_record.push(sender),
            ToTask::ReportUnrecorded(_sender) => self.report_unrecorded(),
        }
    }

    fn unrecorded_ends(&self) -> Vec<UnrecordedEnd> {
        self.ends_in_round.iter().cloned().chain(self.reports.operations().filter_map(UnrecordedEnd::of)).collect()
    }

    fn report_unrecorded(&self) {
        let ends = self.unrecorded_ends();
        if !ends.is_empty() {
            let (label, detail) = (&self.outage.label, unrecorded::describe(ends));
            self.handles.reporter.notice(Level::Warning, None, format!("{label} cannot be used: {detail}"));
            self.handles.alerts.add_unrecorded_runs(&self.jobs.all, label, detail);
        }
    }

    fn receive_message(&mut self, message: ToFleet) {
        match message {
            ToFleet::Claim(launch) => self.runs.add(launch),
            ToFleet::Runner(run, socket, grant) => {
                let adopted = grant.and_then(|grant| Some((self.jobs.get(&grant.request.job)?.clone(), *grant)));
                self.runs.set_runner(run, socket, adopted);
            }
            ToFleet::Event(event) if self.runs.holds(event.run) && !matches!(event.kind, EventKind::Queue { .. }) => {
                self.note_store_skip(&event);
                self.runs.add_event(&event);
            }
            ToFleet::Event(event) => self.report(*event),
            ToFleet::Holding(run, holder) => self.runs.set_holder(run, holder),
            ToFleet::Ended(run) => self.reports.extend(self.runs.end(&self.handles, run)),
            ToFleet::Returned(run) => self.reports.extend(self.runs.give_back(run)),
            ToFleet::PassedOver { job, first, uncertain } => {
                let may_have_run = self.jobs.get(&job).is_some_and(|job| job.store.on_store_down == OnStoreDown::Run);
                let cause = if uncertain && may_have_run { GapCause::Uncertain } else { GapCause::NoHost };
                self.reports.extend(self.jobs.account(&job, first - SignedDuration::from_nanos(1), cause));
            }
            ToFleet::Timer(start) => {
                let (job, former) = (self.jobs.get(&start.job), self.jobs.former_name(&start.job));
                self.reports.extend(job.map(|job| Operation::of(job, Work::Timer { start, former })));
            }
        }
    }

    /// Passes on an event of a run that holds nothing in the store, if the fleet needs to know of it.
    fn report(&mut self, mut event: Event) {
        let Some(job) = self.jobs.present_or_previous(&event.job).cloned() else { return };
        let is_news = match &mut event.kind {
            EventKind::Start { .. } => false,
            EventKind::Queue { until, .. } => until.is_some() && event.trigger.has_slots(),
            EventKind::Skip(skip) => {
                let holder = skip.holder.as_ref().and_then(|holder| holder.run);
                skip.store_down |=
                    holder.is_some_and(|run| self.runs.was_held_up_at(run, event.slot, self.outage.is_down()));
                skip.reason != Reason::Claimed && (event.trigger != Trigger::Manual || skip.store_down || skip.stopped)
            }
            // Before any other, the run's own runner goes on.
            EventKind::Exit(_) => event.kind.is_final() || event.kind.is_lost(),
            EventKind::Missed { .. } => true,
        };
        self.note_store_skip(&event);
        if is_news {
            self.reports.add(self.jobs.report(&job, event));
        }
    }

    fn note_store_skip(&mut self, event: &Event) {
        let (EventKind::Skip(skip), Some(job)) = (&event.kind, self.jobs.get(&event.job)) else { return };
        if skip.store_down && event.trigger.has_slots() {
            let needs_attention = skip.reason == Reason::LockError || is_infrequent(job, &self.jobs.table, event);
            self.outage.note_skip(&self.handles, &self.jobs.all, event, needs_attention);
        }
    }

    fn confirm_deliveries(&mut self) {
        for (name, delivered) in self.deliveries.take_delivered(&self.handles) {
            let (job, former) = (self.jobs.known_as(&name).cloned(), self.jobs.former_name(&name));
            self.reports.add(Operation { name, job, work: Work::Sweep { delivered, former } });
        }
    }

    fn is_watching(&self) -> bool {
        !self.is_stopping && !self.jobs.all.is_empty()
    }

    /// The uptime at which there is something to do.
    fn next_due(&self) -> Option<Duration> {
        let has_chores = self.is_watching() && (!self.chores.is_empty() || self.jobs.has_work(self.has_started));
        let now = (has_chores || !self.reports.is_empty()).then_some(Duration::ZERO);
        let view = self.is_watching().then_some(self.watcher.next_view);
        let due = [now, view, self.runs.next_due()].into_iter().flatten().min()?;
        Some(self.backoff.retry_at.unwrap_or(due))
    }

    /// Returns the next round, whose last operations are the claims with these numbers.
    fn plan(&mut self) -> (Plan, Vec<u64>) {
        let mut operations = self.reports.take(MAX_REPORTS, &self.jobs);
        // A job's run must be released before its next is claimed.
        let is_ready = |job: &Name| self.jobs.knows_former_name(job) && !self.reports.has_any_of(job);
        let claims = self.runs.claims(&self.jobs, is_ready);
        operations.extend(self.runs.renewals());
        // All else would delay the claims' answers, and so waits for a round without any, within limits.
        let is_urgent = !claims.is_empty();
        let view_at = self.watcher.next_view + if is_urgent { MAX_VIEW_DELAY } else { Duration::ZERO };
        let wants_view = self.is_watching() && (uptime() >= view_at || self.outage.is_down());
        if self.is_watching() && (!is_urgent || wants_view || self.jobs.has_names_to_look_up()) {
            operations.extend(self.chores.drain(..MAX_CHORES.min(self.chores.len())));
            operations.extend(self.jobs.take_work(self.has_started, MAX_CHORES));
        }
        let (claim_numbers, claims): (Vec<u64>, Vec<Operation>) = claims.into_iter().unzip();
        operations.extend(claims);
        self.member.up_for = self.outage.up_for();
        let plan = Plan {
            settings: self.settings.clone(),
            time_limit: self.backoff.time_limit(self.jobs.shortest_lease()),
            member: self.member.clone(),
            operations,
            chains: wants_view.then(|| self.watcher.chains(&self.jobs)),
            to_probe: if wants_view && !is_urgent { std::mem::take(&mut self.jobs.to_probe) } else { Vec::new() },
        };
        (plan, claim_numbers)
    }

    /// Acts on a round that began at the uptime given, and returns its session.
    fn conclude(&mut self, round: Round, claim_numbers: &[u64], began: Duration) -> Option<Session> {
        let Round { session, plan, result } = round;
        if let Some(session) = &session {
            self.outage.rename(&self.handles, session.store.label());
        }
        match (result, &session) {
            (Ok(RoundResult { outcomes, view, problems }), Some(session)) => {
                self.backoff.note_success(uptime() - began);
                let first_claim = plan.operations.len() - claim_numbers.len();
                for (position, (operation, outcome)) in plan.operations.into_iter().zip(outcomes).enumerate() {
                    let number = position.checked_sub(first_claim).map(|position| claim_numbers[position]);
                    self.apply(&session.store, operation, outcome, number);
                }
                for StoreProblem { job, level, message } in problems {
                    self.handles.reporter.notice(level, Some(&job.name), message);
                }
                self.runs.adopt_leases(session.store.epoch().map(|epoch| epoch.created));
                match view {
                    Some(Ok(view)) => self.follow(&session.store, view, began),
                    Some(Err(error)) => {
                        self.outage.note_failure(&self.handles, &self.jobs.all, format!("{error:#}"), began);
                        self.watcher.plan_next_view(&self.jobs, 0);
                    }
                    None => {}
                }
            }
            (result, _) => {
                let error = result.err().map(|error| format!("{error:#}")).unwrap_or_default();
                self.fail(plan, &error, session.as_ref().map_or(Duration::ZERO, |it| it.retry_timeout), began);
            }
        }
        session
    }

    /// `claim` is the number of the launch, if the operation is a claim.
    fn apply(&mut self, store: &Store, operation: Operation, outcome: Result<OperationResult>, claim: Option<u64>) {
        let (handles, Operation { name, work, .. }) = (&*self.handles, operation);
        let OperationResult { answer, sent_at, alerts } = match outcome {
            Ok(outcome) => outcome,
            Err(error) => {
                match work {
                    Work::EnterName { .. } => self.jobs.set_former_name(&name, None),
                    Work::Renew(grant) => self.runs.on_renewal(handles, &grant, Renewal::Lost(None), uptime()),
                    _ => {}
                }
                let error = format!("{error:#}");
                return self.runs.on_failure(handles, &self.jobs, &error, |number, _, _| Some(number) == claim);
            }
        };
        self.deliveries.add(handles, alerts);
        match (answer, work) {
            (Answer::FormerName(former), _) => self.jobs.set_former_name(&name, former),
            (Answer::Accounted(Some(until)), _) => handles.scheduler.input(Input::FleetRan(name, until)),
            (Answer::Claimed(decision), _) => {
                self.runs.on_decision(handles, store, claim.unwrap_or_default(), decision, sent_at);
            }
            (Answer::Checked(Some(refusal)), Work::Check(request)) => {
                handles.scheduler.input(Input::NotNeeded(request.run, skip_for(refusal)));
            }
            (Answer::Renewed(renewal), Work::Renew(grant)) => self.runs.on_renewal(handles, &grant, renewal, sent_at),
            (Answer::Swept(events), _) => {
                for event in events {
                    // In this host's log, another host's run must not count as owed.
                    match event.kind.is_final() {
                        true => handles.scheduler.log_here(event),
                        false => handles.reporter.console.event(&event),
                    }
                }
            }
            _ => {}
        }
    }

    fn follow(&mut self, store: &Store, view: View, began: Duration) {
        let handles = &*self.handles;
        self.watcher.plan_next_view(&self.jobs, view.unsettled.len());
        if let Some(skew) = view.fleet.clock_skew() {
            return self.outage.note_failure(
                handles,
                &self.jobs.all,
                format!("cannot use {}: {skew}", store.label()),
                began,
            );
        }
        self.outage.note_success(handles, &self.jobs.all, self.runs.is_waiting_for_restart());
        handles.set_fleet_pause(&self.key, view.fleet.fleet_pause());
        let created = view.fleet.fleet.epoch.map(|epoch| epoch.created);
        if std::mem::replace(&mut self.created, created).is_some_and(|before| Some(before) != created) {
            self.jobs.start_over();
        }
        if !self.has_started {
            return;
        }
        let mut listed = HashSet::new();
        for (name, records) in &view.unsettled {
            listed.extend(records.runs.unsent.iter().map(|alert| alert.id));
            let alerts = self.jobs.known_as(name).map(|job| alerts_of(records, name, job, self.member.id));
            self.deliveries.add(handles, alerts.unwrap_or_default());
        }
        self.deliveries.forget_unless(|id| listed.contains(id));
        self.chores = self.watcher.follow(handles, &mut self.member, (&self.jobs, &self.runs), view).into();
    }

    /// `retry_timeout` is for how long the error is worth trying again.
    fn fail(&mut self, plan: Plan, error: &str, retry_timeout: Duration, began: Duration) {
        let has_timed_out = uptime() - began >= plan.time_limit;
        self.backoff.note_failure(has_timed_out, self.jobs.shortest_lease());
        // A connection that the server has closed while it was idle is no outage.
        if self.backoff.failures > 1 || has_timed_out {
            self.outage.note_failure(&self.handles, &self.jobs.all, error.to_owned(), began);
        }
        self.jobs.to_probe.extend(plan.to_probe);
        self.reports.put_back(plan.operations);
        let is_overdue = |_, job: &Job, unanswered| {
            unanswered >= if has_timed_out { ACQUIRE_TIMEOUT.min(job.store.lease) } else { retry_timeout }
        };
        self.runs.on_failure(&self.handles, &self.jobs, error, is_overdue);
    }
}

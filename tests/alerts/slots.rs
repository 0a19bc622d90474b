//! The policy for lost slots, interrupted attempts, chains, slow runs and workers, with a made-up clock.

use std::sync::Arc;
use std::time::Duration;

use solocron::model::*;
use solocron::notify::AlertState::{New, Recovered};
use solocron::notify::{Alert, AlertState, Channel, Message, Policy};

use crate::policy::{at, busy, event, exit, notifying, start};

/// A policy and its table. The policy is saved and read back at each step, as if the daemon were restarted.
struct Host {
    table: Table,
    policy: Policy,
    sent: Vec<(Channel, Message)>,
}

impl Host {
    fn with(mut jobs: Vec<Job>) -> Self {
        jobs.sort_by(|a, b| a.name.cmp(&b.name));
        let table = Table { jobs: jobs.into_iter().map(Arc::new).collect(), ..Table::default() };
        Self { table, policy: Policy::default(), sent: Vec::new() }
    }

    fn restart(&mut self) {
        self.policy = serde_json::from_value(serde_json::to_value(&self.policy).unwrap()).unwrap();
        self.policy.on_reload(&Table::default(), &self.table, &[]);
    }

    fn log_as(&mut self, job: &str, minute: i64, kind: EventKind, change: impl FnOnce(&mut Event)) {
        self.restart();
        let job = self.table.job(&job.parse().unwrap()).unwrap();
        let mut event = event(job, minute, kind);
        if job.is_worker() {
            (event.trigger, event.slot) = (Trigger::Always, None);
        }
        change(&mut event);
        self.sent.extend(self.policy.on_event(&self.table, job, &event).into_iter().map(|it| (it.channel, it.message)));
    }

    fn log(&mut self, job: &str, minute: i64, kind: EventKind) {
        self.log_as(job, minute, kind, |_| {});
    }

    fn wake(&mut self, minute: i64) {
        self.restart();
        let due = self.policy.on_time(&self.table, at(minute), |_| true);
        self.sent.extend(due.into_iter().map(|it| (it.channel, it.message)));
    }

    fn alerts(&self) -> Vec<&Alert> {
        self.sent
            .iter()
            .filter_map(|(_, it)| if let Message::Alert(alert) = it { Some(&**alert) } else { None })
            .collect()
    }

    fn told(&self) -> Vec<(AlertState, Trouble)> {
        self.alerts().iter().map(|alert| (alert.state, alert.trouble)).collect()
    }
}

/// Minute 0 is 08:00 UTC on 15 January 2027.
const NIGHTLY: &str = "0 8 * * *";
const MINUTELY: &str = "* * * * *";

fn scheduled(name: &str, schedule: &str) -> Job {
    Job { schedules: [schedule.parse().unwrap()].into(), ..Job::clone(&notifying(name)) }
}

fn after(name: &str, upstream: &str) -> Job {
    let mut job = Job { schedules: Box::default(), ..Job::clone(&notifying(name)) };
    job.settings_mut().timing.after = vec![upstream.parse().unwrap()];
    job
}

fn upstream(job: &str, paused: bool) -> EventKind {
    let upstream = Some(Upstream { job: job.parse().unwrap(), paused, earlier: Vec::new() });
    EventKind::Skip(Skip { upstream, ..Skip::because(Reason::Upstream) })
}

fn missed(count: u64, uncertain: bool) -> EventKind {
    EventKind::Missed { count, first: at(0), last: at(0), uncertain }
}

fn to_be_retried(outcome: Outcome) -> EventKind {
    EventKind::Exit(Exit { outcome, attempt: 1, output_bytes: 9, retry_in_ms: Some(1), ..Exit::default() })
}

/// A host with one job, which has had these events, one a minute.
fn after_events(schedule: &str, series: impl IntoIterator<Item = EventKind>) -> Host {
    let mut host = Host::with(vec![scheduled("a", schedule)]);
    (0..).zip(series).for_each(|(minute, kind)| host.log("a", minute, kind));
    host
}

#[test]
fn the_first_lost_slot_of_an_infrequent_job_is_alerted_with_its_command() {
    let skips = [Reason::Busy, Reason::QueueFull, Reason::QueueTimeout, Reason::Cancelled];
    for kind in skips.map(|reason| EventKind::skip(reason, None)).into_iter().chain([missed(1, false)]) {
        let host = after_events(NIGHTLY, [kind.clone()]);
        let [alert] = host.alerts()[..] else { panic!("{kind:?}") };
        assert!(
            alert.text(&notifying("a")).ends_with("To run that slot: `solocron run a --slot 2027-01-15T08:00:00Z`"),
            "{alert:?}"
        );
        assert_eq!(after_events(MINUTELY, [kind.clone(), kind.clone()]).told(), []);
        assert_eq!(after_events(MINUTELY, vec![kind; 3]).told().len(), 1);
    }
    let mut hourly = Host::with(vec![scheduled("a", "0 * * * *"), scheduled("b", "*/30 * * * *")]);
    for job in ["a", "b"] {
        hourly.log_as(job, 0, busy(), |event| event.time += Duration::from_secs(2));
    }
    assert_eq!(hourly.alerts().iter().map(|alert| alert.headline()).collect::<Vec<_>>(), ["a was skipped on web-1"]);
}

#[test]
fn slots_that_were_meant_not_to_run_are_quiet() {
    let skips = [Reason::Paused, Reason::Superseded, Reason::Claimed].map(|reason| EventKind::skip(reason, None));
    for kind in skips.into_iter().chain([upstream("b", true), EventKind::stopped()]) {
        assert_eq!(after_events(NIGHTLY, vec![kind; 5]).told(), []);
    }
}

#[test]
fn a_slot_that_may_have_run_is_alerted_with_a_caution() {
    let host = after_events(MINUTELY, [missed(1, true)]);
    assert!(
        host.alerts()[0]
            .text(&notifying("a"))
            .contains("check its work first. If that was not done: `solocron run a --slot")
    );
}

#[test]
fn losing_every_other_slot_is_one_alert_until_it_ends() {
    let ran = [start(1), exit(Outcome::Success)];
    let alternating = |rounds| vec![[&[busy()][..], &ran].concat(); rounds].concat();
    assert_eq!(after_events(MINUTELY, alternating(4)).told(), []);
    let host = after_events(MINUTELY, alternating(15));
    assert_eq!(host.told(), [(New, Trouble::Blocked)]);
    assert!(host.alerts()[0].detail.starts_with("5 of its last 10 slots were skipped or missed"));
    let healed = after_events(MINUTELY, [alternating(15), ran.into()].concat());
    assert_eq!(healed.told(), [(New, Trouble::Blocked), (Recovered, Trouble::Blocked)]);
}

#[test]
fn a_lost_slot_is_recovered_by_running_it_and_not_by_the_end_of_the_run_that_was_in_its_way() {
    let mut host = after_events(NIGHTLY, [start(1), busy(), exit(Outcome::Success)]);
    assert_eq!(host.told(), [(New, Trouble::Skipped)]);
    for kind in [start(1), exit(Outcome::Success)] {
        host.log_as("a", 9, kind, |event| (event.trigger, event.slot) = (Trigger::Manual, Some(at(1))));
    }
    assert_eq!((host.told()[1], &host.alerts()[1].rerun), ((Recovered, Trouble::Skipped), &None));
}

#[test]
fn an_interrupted_attempt_is_alerted_only_when_no_retry_is_left() {
    let cut_short = Exit { outcome: Outcome::Stopped, shutdown: true, ..Exit::default() };
    let lost = |outcome| Exit { outcome, ..Exit::default() };
    for last in [cut_short, lost(Outcome::Lost), lost(Outcome::LockLost)] {
        let retried = EventKind::Exit(Exit { retry_in_ms: Some(0), ..last.clone() });
        assert_eq!(after_events(MINUTELY, [start(1), retried, start(2), exit(Outcome::Success)]).told(), []);
        let host = after_events(MINUTELY, [start(1), EventKind::Exit(last)]);
        assert!(
            host.alerts()[0]
                .text(&notifying("a"))
                .contains("To run that slot again: `solocron run a --slot 2027-01-15T08:01:00Z`")
        );
    }
}

#[test]
fn a_retry_that_is_skipped_makes_a_failure_that_is_alerted_pinged_and_mailed_once() {
    let sent_for = |last: EventKind| {
        let mut job = scheduled("a", MINUTELY);
        job.settings_mut().alerts.ping = Some(Secret::Env("URL".into()));
        job.settings_mut().alerts.mail =
            Some(Mail { to: "me".into(), from: None, content_type: None, only_on_failure: true });
        let mut host = Host::with(vec![job]);
        host.log("a", 0, start(1));
        host.sent.clear();
        host.log("a", 1, to_be_retried(Outcome::Failure));
        host.log("a", 2, last);
        host
    };
    let skip = |reason| EventKind::skip(reason, None);
    for last in [skip(Reason::QueueTimeout), skip(Reason::Paused), skip(Reason::Cancelled), skip(Reason::LockError)] {
        let host = sent_for(last);
        let [(_, Message::Ping(ping)), (_, Message::Output(_)), (_, Message::Alert(alert))] = &host.sent[..] else {
            panic!("{:?}", host.sent)
        };
        assert!(ping.kind.is_final() && ping.kind.exit_status(0) != 0);
        assert!(alert.trouble == Trouble::Failure && alert.detail.contains("its retry was skipped"), "{alert:?}");
    }
    assert_eq!(sent_for(EventKind::stopped()).sent, []);
    assert_eq!(sent_for(skip(Reason::Claimed)).sent, []);
}

#[test]
fn a_failure_at_the_head_of_a_chain_is_one_alert_for_each_address() {
    let chain = |upload_notifies: &str, compress_notifies: bool| {
        let (mut compress, mut upload) = (after("compress", "dump"), after("upload", "compress"));
        compress.settings_mut().alerts.notify.truncate(compress_notifies.into());
        upload.settings_mut().alerts.notify = vec![Notify::mail(upload_notifies)];
        let mut host = Host::with(vec![scheduled("dump", NIGHTLY), compress, upload]);
        host.log("dump", 0, exit(Outcome::Failure));
        host.log("compress", 0, upstream("dump", false));
        let cause =
            Upstream { job: "compress".parse().unwrap(), paused: false, earlier: vec!["dump".parse().unwrap()] };
        host.log("upload", 0, EventKind::Skip(Skip { upstream: Some(cause), ..Skip::because(Reason::Upstream) }));
        host
    };
    for compress_notifies in [true, false] {
        let host = chain("ops", compress_notifies);
        assert_eq!(host.told(), [(New, Trouble::Failure)]);
        assert!(host.alerts()[0].text(&notifying("a")).contains("\nThis holds up compress, upload.\n"));
    }
    let host = chain("storage", false);
    assert_eq!(host.told(), [(New, Trouble::Failure), (New, Trouble::Skipped)]);
    assert_eq!(host.alerts()[1].rerun.as_deref(), Some("solocron run dump --slot 2027-01-15T08:00:00Z"));
}

#[test]
fn a_job_in_a_chain_is_as_frequent_as_its_head() {
    for (schedule, alerts) in [(NIGHTLY, 1), (MINUTELY, 0)] {
        let mut host = Host::with(vec![scheduled("a", schedule), after("b", "a"), after("c", "b")]);
        host.log("c", 0, busy());
        assert_eq!(host.told().len(), alerts);
    }
}

#[test]
fn a_command_that_is_replaced_every_time_is_alerted() {
    let replaced = [start(1), EventKind::Exit(Exit { outcome: Outcome::Stopped, replaced: true, ..Exit::default() })];
    let ran = [start(1), exit(Outcome::Success)];
    let now_and_then = [&replaced, &replaced, &ran, &replaced, &replaced].map(Clone::clone).concat();
    assert_eq!(after_events(MINUTELY, now_and_then).told(), []);
    assert_eq!(after_events(MINUTELY, vec![replaced.clone(); 9].concat()).told(), [(New, Trouble::Replaced)]);
    assert_eq!(after_events(NIGHTLY, replaced).told(), [(New, Trouble::Replaced)]);
}

#[test]
fn a_slow_run_is_alerted_once_and_has_a_timer_only_while_it_runs() {
    let mut job = scheduled("a", NIGHTLY);
    job.settings_mut().alerts.warn_after = Some(Duration::from_secs(7200));
    let mut host = Host::with(vec![job]);
    host.log("a", 0, start(1));
    assert_eq!(host.policy.next_timer(), Some(at(120)));
    host.log("a", 1, to_be_retried(Outcome::Failure));
    assert_eq!(host.policy.next_timer(), None);
    host.log("a", 2, start(2));
    host.wake(119);
    assert_eq!(host.told(), []);
    host.wake(120);
    host.wake(900);
    assert_eq!((host.told(), host.policy.next_timer()), (vec![(New, Trouble::Slow)], None));
    host.log("a", 901, exit(Outcome::Success));
    host.log("a", 1440, start(1));
    assert!(host.policy.on_time(&host.table, at(2000), |_| false).is_empty(), "its runner is dead");
    host.log("a", 1441, exit(Outcome::Success));
    assert_eq!((host.told()[1..].to_vec(), host.policy.next_timer()), (vec![(Recovered, Trouble::Slow)], None));
}

#[test]
fn a_workers_crash_loop_is_one_alert_and_one_recovery() {
    let mut host = Host::with(vec![scheduled("a", "@always")]);
    for outcome in [Outcome::Failure, Outcome::Success, Outcome::Lost, Outcome::Timeout, Outcome::Failure] {
        host.log("a", 0, start(1));
        host.log("a", 0, exit(outcome));
    }
    host.log("a", 1, start(1));
    host.wake(1);
    assert_eq!(host.told(), [(New, Trouble::Failure)]);
    host.wake(2);
    assert_eq!((host.told()[1], host.policy.next_timer()), ((Recovered, Trouble::Failure), None));

    // One that crashes again so soon must then run for an hour.
    host.log("a", 5, exit(Outcome::Failure));
    host.log("a", 5, start(1));
    assert_eq!(host.policy.next_timer(), Some(at(65)));
}

#[test]
fn a_worker_may_be_shut_down_or_exit_now_and_then() {
    let shut_down = EventKind::Exit(Exit { outcome: Outcome::Stopped, shutdown: true, ..Exit::default() });
    let recycled = EventKind::Exit(Exit { duration_ms: 3_600_000, ..Exit::default() });
    for end in [shut_down, recycled] {
        let host = after_events("@always", vec![[start(1), end]; 4].concat());
        assert_eq!((host.told(), host.policy.next_timer()), (vec![], None));
    }
    let quitting = after_events("@always", vec![[start(1), exit(Outcome::Success)]; 6].concat());
    assert_eq!(quitting.told(), [(New, Trouble::CrashLoop)]);
}

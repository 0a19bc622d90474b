//! The policy and the outbox, with no processes and a made-up clock.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use solocron::model::*;
use solocron::notify::{AlertState, Channel, Failure, Message, Notification, Outbox, Policy};

pub fn job(name: &str, change: impl FnOnce(&mut Settings)) -> Arc<Job> {
    let mut settings = Settings::default();
    change(&mut settings);
    let origin = Origin { file: Path::new("/table").into(), line: 1, crontab: false };
    let job = Job::new(name.parse().unwrap(), Command::Shell("true".into()), origin, settings.into());
    Arc::new(Job { schedules: ["* * * * *".parse().unwrap()].into(), ..job })
}

pub fn notifying(name: &str) -> Arc<Job> {
    job(name, |settings| settings.alerts.notify = vec![Notify::mail("ops")])
}

fn pinging(name: &str) -> Arc<Job> {
    job(name, |settings| settings.alerts.ping = Some(Secret::Env("URL".into())))
}

pub fn at(minute: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + minute * 60).unwrap()
}

pub fn event(job: &Job, minute: i64, kind: EventKind) -> Event {
    let (time, run) = (at(minute), "k3f9x2a0bc".parse().unwrap());
    Event { time, kind, job: job.name.clone(), host: "web-1".into(), run, trigger: Trigger::Schedule, slot: Some(time) }
}

pub fn exit(outcome: Outcome) -> EventKind {
    EventKind::Exit(Exit { outcome, attempt: 1, ..Exit::default() })
}

pub fn start(attempt: u32) -> EventKind {
    EventKind::Start {
        pid: 1,
        attempt,
        waited_ms: 0,
        user: None,
        runner: solocron::sys::proc::ProcessId { pid: 1, stamp: 1 },
    }
}

pub fn busy() -> EventKind {
    EventKind::skip(Reason::Busy, None)
}

/// The notifications for a series of events, one a minute, with the policy saved and read back between any two.
fn notifications(job: &Arc<Job>, series: impl IntoIterator<Item = EventKind>) -> Vec<(i64, Notification)> {
    let (mut policy, mut notifications) = (Policy::default(), Vec::new());
    for (minute, kind) in (0..).zip(series) {
        notifications.extend(
            policy
                .on_event(&Table::default(), job, &event(job, minute, kind))
                .into_iter()
                .map(|notification| (minute, notification)),
        );
        policy = serde_json::from_value(serde_json::to_value(&policy).unwrap()).unwrap();
    }
    notifications
}

fn alerts(job: &Arc<Job>, series: impl IntoIterator<Item = EventKind>) -> Vec<(i64, AlertState, Trouble)> {
    let alert = |(minute, notification): (i64, Notification)| match notification.message {
        Message::Alert(alert) => Some((minute, alert.state, alert.trouble)),
        _ => None,
    };
    notifications(job, series).into_iter().filter_map(alert).collect()
}

fn minutes(job: &Arc<Job>, series: impl IntoIterator<Item = EventKind>) -> Vec<i64> {
    notifications(job, series).into_iter().map(|(minute, _)| minute).collect()
}

#[test]
fn two_days_of_failing_every_minute_make_one_alert_three_reminders_and_a_recovery() {
    let series = std::iter::repeat_n(exit(Outcome::Failure), 2880).chain(vec![exit(Outcome::Success); 5]);
    let stages: Vec<_> =
        alerts(&notifying("a"), series).into_iter().map(|(minute, stage, _)| (minute, stage)).collect();
    use AlertState::*;
    assert_eq!(stages, [(0, New), (60, Reminder), (300, Reminder), (1620, Reminder), (2880, Recovered)]);
}

#[test]
fn a_job_that_flaps_recovers_only_after_an_hour_of_success() {
    let flapping = [Outcome::Failure, Outcome::Success].into_iter().cycle().take(40);
    let series = flapping.chain([Outcome::Success; 100]).map(exit);
    assert_eq!(minutes(&notifying("a"), series), [0, 1, 2, 98]);
}

#[test]
fn each_kind_of_trouble_is_alerted_once() {
    let missed = EventKind::Missed { count: 3, first: at(0), last: at(0), uncertain: false };
    let cut_short = EventKind::Exit(Exit { outcome: Outcome::Stopped, shutdown: true, ..Exit::default() });
    let kinds = [missed, exit(Outcome::Timeout), exit(Outcome::LockLost), exit(Outcome::Lost), cut_short];
    let reported: Vec<_> =
        alerts(&notifying("a"), [kinds.clone(), kinds].concat()).iter().map(|alert| alert.2).collect();
    assert_eq!(reported, [Trouble::Missed, Trouble::Timeout, Trouble::LockLost, Trouble::Lost, Trouble::Shutdown]);
}

#[test]
fn retries_stops_pauses_claims_and_short_series_of_skips_are_no_trouble() {
    let retried = EventKind::Exit(Exit { outcome: Outcome::Failure, retry_in_ms: Some(1), ..Exit::default() });
    let (paused, claimed) = (EventKind::skip(Reason::Paused, None), EventKind::skip(Reason::Claimed, None));
    let series = [retried, exit(Outcome::Stopped), busy(), busy(), start(1), busy(), paused, busy(), claimed, start(1)];
    assert_eq!(alerts(&notifying("a"), series), []);
    assert_eq!(alerts(&notifying("a"), vec![busy(); 5]), [(2, AlertState::New, Trouble::Blocked)]);
}

/// 0.1.0 kept every job's trouble on its host, as this version does until a job is given a store.
#[test]
fn a_job_that_was_blocked_before_it_had_a_store_recovers() {
    let before = notifying("a");
    let after = job("a", |settings| {
        settings.alerts.notify = vec![Notify::mail("ops")];
        settings.store.lock_store = Some(Secret::Env("URL".into()));
    });
    let skips = std::iter::repeat_n((&before, busy()), 3);
    let holders_end = (&after, exit(Outcome::Success));
    let next_run = [(&after, start(1)), (&after, exit(Outcome::Success))];
    let (mut policy, mut sent) = (Policy::default(), Vec::new());
    for (minute, (job, kind)) in (0..).zip(skips.chain([holders_end]).chain(next_run)) {
        for notification in policy.on_event(&Table::default(), job, &event(job, minute, kind)) {
            let Message::Alert(alert) = notification.message else { panic!("only alerts are expected") };
            sent.push((minute, alert.state, alert.trouble));
        }
    }
    assert_eq!(sent, [(2, AlertState::New, Trouble::Blocked), (5, AlertState::Recovered, Trouble::Blocked)]);
}

#[test]
fn a_lock_command_and_a_refused_manual_run_notify_nobody() {
    let job = notifying("a");
    for (trigger, kind) in
        [(Trigger::Lock, exit(Outcome::Failure)), (Trigger::Manual, EventKind::lock_error("x".into()))]
    {
        assert!(
            Policy::default().on_event(&Table::default(), &job, &Event { trigger, ..event(&job, 0, kind) }).is_empty()
        );
    }
}

#[test]
fn a_run_pings_twice_whatever_its_attempts_and_another_hosts_slot_never_pings() {
    let retried = EventKind::Exit(Exit { outcome: Outcome::Failure, retry_in_ms: Some(1), ..Exit::default() });
    let (claimed, unusable) = (EventKind::skip(Reason::Claimed, None), EventKind::lock_error("x".into()));
    let series = [start(1), retried, start(2), exit(Outcome::Success), busy(), claimed, unusable];
    assert_eq!(minutes(&pinging("a"), series.clone()), [0, 3, 6]);
    let mut in_fleet = Job::clone(&pinging("a"));
    in_fleet.settings_mut().store.lock_store = Some(Secret::Env("STORE".into()));
    assert_eq!(minutes(&in_fleet.into(), series), [0, 3]);
}

#[test]
fn mailto_gets_output_and_the_trouble_that_leaves_none() {
    let mail = |only_on_failure| Mail { to: "me".into(), from: None, content_type: None, only_on_failure };
    let printing = |outcome| EventKind::Exit(Exit { outcome, attempt: 1, output_bytes: 1, ..Exit::default() });
    let quiet = [exit(Outcome::Failure), exit(Outcome::Success)];
    let series =
        [&quiet[..], &[printing(Outcome::Success), printing(Outcome::Failure), busy(), busy(), busy()]].concat();
    assert_eq!(minutes(&job("a", |settings| settings.alerts.mail = Some(mail(false))), series.clone()), [2, 3, 6]);
    assert_eq!(minutes(&job("a", |settings| settings.alerts.mail = Some(mail(true))), series), [3, 6]);
}

#[test]
fn a_bad_file_is_reported_to_the_defaults_and_once_to_each_address_of_its_own_jobs() {
    let mut elsewhere = Job::clone(&job("d", |settings| settings.alerts.notify = vec![Notify::mail("other")]));
    elsewhere.origin.file = Path::new("/other").into();
    let own = |name| job(name, |settings| settings.alerts.notify = vec![Notify::mail("team")]);
    let jobs = vec![notifying("a"), own("b"), own("c"), elsewhere.into()];
    let table = Table { jobs, defaults: notifying("x").settings.clone(), ..Table::default() };
    let (mut policy, problems) = (Policy::default(), [Problem::error(Path::new("/table"), "bad")]);
    let mut owners = |problems: &[Problem], minute| -> Vec<Option<String>> {
        let notifications = policy.check_files(&table, problems, "web-1", at(minute));
        notifications.iter().map(|notification| notification.owner.as_ref().map(Name::to_string)).collect()
    };
    assert_eq!(owners(&problems, 0), [None, Some("b".into())]);
    assert_eq!(owners(&problems, 1), []);
    assert_eq!(owners(&[], 2), [None, Some("b".into())]);
}

#[test]
fn a_waiting_notification_follows_its_address_through_a_reordering_and_a_correction() {
    let with = |list: [&str; 2]| job("a", |settings| settings.alerts.notify = list.map(Notify::mail).into());
    let channel = notifications(&with(["ops", "dba"]), [exit(Outcome::Failure)])[0].1.channel;
    let label_among = |addresses| channel.address(&with(addresses)).unwrap().label(&with(addresses));
    assert_eq!(label_among(["dba", "ops"]), "notify 2 (ops)");
    assert_eq!(label_among(["oops", "dba"]), "notify 1 (oops)");
}

fn notification(job: &Arc<Job>, minute: i64) -> Notification {
    Policy::default().on_event(&Table::default(), job, &event(job, minute, exit(Outcome::Failure))).remove(0)
}

fn take(outbox: &mut Outbox, second: u64) -> Vec<Notification> {
    let wall = at(0) + Duration::from_secs(second);
    outbox
        .take_due(wall, Duration::from_secs(second), |_| Some((0, ())))
        .into_iter()
        .map(|(notification, ())| notification)
        .collect()
}

#[test]
fn a_notification_is_retried_ever_more_slowly_and_given_up_after_a_day() {
    let (mut outbox, mut tries, mut now) = (Outbox::default(), Vec::new(), Duration::ZERO);
    outbox.add(notification(&notifying("a"), 0));
    while let [notification] = &take(&mut outbox, now.as_secs())[..] {
        tries.push(now.as_secs());
        outbox.finish(notification, Err(Failure::temporary("down")), u32::MAX, now);
        assert!(take(&mut outbox, now.as_secs()).is_empty());
        now = outbox.next_retry(now).unwrap();
    }
    assert_eq!(tries[..5], [0, 1, 3, 7, 15]);
    assert!((85_800..=86_400).contains(tries.last().unwrap()));
    assert_eq!(outbox.take_dropped()[0].cause, "down");
    assert!(outbox.is_empty() && outbox.next_retry(now).is_none());
}

#[test]
fn a_queue_keeps_its_order_and_its_newest_notifications() {
    let (mut outbox, job) = (Outbox::default(), notifying("a"));
    (0..150).for_each(|minute| outbox.add(notification(&job, minute)));
    assert_eq!(outbox.take_dropped().len(), 50);
    for minute in 50..150 {
        let [sent] = &take(&mut outbox, 0)[..] else { panic!("a queue sends one notification at a time") };
        assert_eq!(sent.message, notification(&job, minute).message);
        outbox.finish(sent, Ok(()), 1, Duration::ZERO);
    }
    assert!(outbox.is_empty());
}

#[test]
fn a_flood_of_pings_is_bounded_and_leaves_room_for_an_alert() {
    let mut outbox = Outbox::default();
    for job in (0..200).map(|number| pinging(&format!("j{number}"))) {
        (0..60).for_each(|_| outbox.add(notification(&job, 0)));
    }
    outbox.add(notification(&notifying("z"), 1));
    assert!(outbox.notifications().count() <= 10_201);
    let mut destinations = 0..;
    let taken = outbox.take_due(at(1), Duration::ZERO, |_| Some((destinations.next()?, ())));
    let pings = taken.iter().filter(|(notification, ())| notification.channel == Channel::Ping).count();
    assert_eq!((pings, taken.len()), (24, 25));
}

#[test]
fn an_old_ping_is_dropped_but_an_old_alert_gets_its_try() {
    let mut outbox = Outbox::default();
    outbox.add(notification(&pinging("a"), 0));
    outbox.add(notification(&notifying("b"), 0));
    let taken = take(&mut outbox, 7 * 86_400);
    assert!(matches!(&taken[..], [Notification { message: Message::Alert(_), .. }]));
}

#[test]
fn another_host_excuses_a_skip_only_by_running_the_same_job() {
    let held_by = |name: &str| {
        let holder = |minute| Holder {
            host: Some("web-2".into()),
            since: Some(at(minute)),
            job: name.parse().ok(),
            ..Holder::default()
        };
        alerts(&notifying("a"), (0..3).map(|minute| EventKind::skip(Reason::Busy, Some(holder(minute)))))
    };
    assert_eq!((held_by("a"), held_by("b")), (vec![], vec![(2, AlertState::New, Trouble::Blocked)]));
}

#[test]
fn an_alert_says_that_the_run_ran_out_of_memory() {
    let killed = Exit {
        outcome: Outcome::Failure,
        signal: Some(9),
        oom_killed: true,
        memory_peak_kb: Some(2048),
        ..Exit::default()
    };
    let (_, notification) = notifications(&notifying("a"), [EventKind::Exit(killed)]).remove(0);
    let Message::Alert(alert) = notification.message else { panic!("no alert") };
    assert_eq!((alert.trouble, &*alert.headline()), (Trouble::Failure, "a ran out of memory on web-1"));
    assert!(alert.text(&notifying("a")).contains("memory=2.0MiB"), "{}", alert.text(&notifying("a")));
}

#[test]
fn a_retry_that_is_called_off_is_a_failure_only_if_a_newer_run_did_that() {
    let mut job = Job::clone(&notifying("a"));
    job.settings_mut().locking.overlap = Overlap::Replace;
    let job = Arc::new(job);
    for (retry_cancelled, replaced, count) in [(true, true, 1), (true, false, 0), (false, true, 0)] {
        let exit = Exit { outcome: Outcome::Stopped, retry_cancelled, replaced, ..Exit::default() };
        assert_eq!(alerts(&job, [EventKind::Exit(exit)]).len(), count, "{retry_cancelled} {replaced}");
    }
}

//! `why`, `status`, `logs` and retention for runs that wait, are retried, follow others or are run by hand.

use std::fs::{self, File};
use std::io::Write;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::past::*;
use crate::support::*;

const TABLE: &str = "[defaults]\ntimezone = 'UTC'\n[pools]\nheavy = 1
    [jobs.dump]\ncommand = 'true'\nschedule = '0 3 * * *'\nretries = 2\npool = 'heavy'
    [jobs.compress]\ncommand = 'true'\nafter = 'dump'
    [jobs.upload]\ncommand = 'true'\nafter = 'compress'
    [jobs.consumer]\ncommand = 'true'\nschedule = '@always'";
const SLOT: &str = "2026-03-02T03:00:00Z";

/// A log made to order, with an event each second.
struct Log {
    sandbox: Sandbox,
    time: Timestamp,
}

impl Log {
    fn from(time: Timestamp) -> Self {
        let sandbox = Sandbox::with_table(TABLE);
        fs::create_dir_all(sandbox.path("state/log")).unwrap();
        Self { sandbox, time }
    }

    fn new() -> Self {
        Self::from(SLOT.parse().unwrap())
    }

    /// Adds a run's events. They are for `SLOT` and by schedule, unless `common` says otherwise.
    fn run(&mut self, job: &str, number: u32, common: Value, events: &[Value]) {
        for event in events {
            let mut line = json!({"job": job, "host": "web-1", "run": format!("r{number:09}"), "trigger": "schedule", "slot": SLOT});
            for fields in [&common, event] {
                line.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            }
            let path = self.sandbox.path(&format!("state/log/events.{}.jsonl", self.time.strftime("%F")));
            let mut file = File::options().create(true).append(true).open(path).unwrap();
            writeln!(file, "{{\"time\":\"{}\",{}", self.time, &line.to_string()[1..]).unwrap();
            self.time += SignedDuration::from_secs(1);
        }
    }

    /// Checks the cause, and that the explanation or the advice has each part. Returns both as text.
    #[track_caller]
    fn why(&self, job: &str, at: &str, cause: &str, parts: &[&str]) -> String {
        let answer = self.sandbox.run(&["why", job, "--json", "--at", at]).expect(0).json().remove(0);
        let text = format!("{} {}", answer["explanation"], answer["advice"]);
        assert!(
            answer["cause"] == cause && parts.iter().all(|part| text.contains(part)),
            "{}: {text}",
            answer["cause"]
        );
        text
    }
}

fn start(attempt: u32) -> Value {
    json!({"event": "start", "pid": 2, "attempt": attempt, "waited_ms": 0, "runner": {"pid": 2, "stamp": attempt}})
}

fn exit(outcome: &str, attempt: u32) -> Value {
    json!({"event": "exit", "outcome": outcome, "code": u8::from(outcome != "success"), "attempt": attempt})
}

fn lost_and_owed() -> Value {
    json!({"event": "exit", "outcome": "lost", "attempt": 1, "error": "its runner got SIGKILL", "retry_in_ms": 10_000})
}

fn queue_for_pool(until: Timestamp) -> Value {
    let wait = json!({"for": "pool", "pool": "heavy"});
    json!({"event": "queue", "holder": {"job": "export"}, "position": 1, "wait": wait, "until": until})
}

fn skip(reason: &str) -> Value {
    json!({"event": "skip", "reason": reason})
}

fn in_an_hour() -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(1)
}

const RUN_SLOT: &str = "`solocron run dump --slot 2026-03-02T03:00:00Z`";

#[test]
fn a_run_is_explained_through_its_waits_and_attempts_however_it_ends() {
    let missed = json!({"event": "missed", "count": 1, "first": SLOT, "last": SLOT, "uncertain": true});
    let cases: [(&[Value], _, &[&str]); 4] = [
        (&[start(2), exit("success", 2)], "ran", &["Attempt 2 succeeded"]),
        (&[skip("queue_timeout")], "lost", &["Its retry was skipped", RUN_SLOT]),
        (&[missed], "uncertain", &["may have started", "Check whether", RUN_SLOT]),
        (&[], "queued", &["still owed"]),
    ];
    for (ending, cause, parts) in cases {
        let mut log = Log::new();
        log.run("dump", 1, json!({}), &[&[queue_for_pool(in_an_hour()), start(1), lost_and_owed()], ending].concat());
        let text = log.why("dump", SLOT, cause, parts);
        assert!(text.contains("pool heavy, behind export") && text.contains("its runner got SIGKILL"), "{text}");
        assert_eq!(text.contains("--slot"), parts.contains(&RUN_SLOT), "{text}");
        log.sandbox.run(&["logs", "dump"]).expect(0);
    }
}

#[test]
fn a_slot_that_failed_or_was_missed_and_was_then_run_by_hand_has_run() {
    let by_hand = json!({"trigger": "manual"});
    let mut log = Log::new();
    log.run("dump", 1, json!({}), &[start(1), exit("failure", 1)]);
    log.run("dump", 2, by_hand.clone(), &[skip("busy")]);
    log.why("dump", SLOT, "failed", &[RUN_SLOT]);
    log.run("dump", 3, by_hand.clone(), &[start(2), exit("success", 2)]);
    assert!(!log.why("dump", SLOT, "ran", &["It failed", "someone asked"]).contains("--slot"));

    let (mut log, last) = (Log::new(), "2026-03-03T03:00:00Z");
    let missed = json!({"event": "missed", "count": 3, "first": "2026-03-01T03:00:00Z", "last": last});
    log.run("dump", 1, json!({"slot": last}), &[missed]);
    log.run("dump", 2, by_hand, &[start(1), exit("success", 1)]);
    log.why("dump", SLOT, "ran", &["3 slots were missed"]);
    for day in ["2026-03-01", "2026-03-03"] {
        log.why("dump", day, "clock_jumped", &[&format!("--slot {day}T03:00:00Z")]);
    }
}

#[test]
fn a_chain_is_explained_back_to_the_job_at_fault() {
    let mut log = Log::new();
    log.why("upload", SLOT, "not_due", &["It runs after compress"]);
    log.run("dump", 1, json!({}), &[start(1)]);
    log.why("upload", SLOT, "not_yet", &["until compress has succeeded"]);
    log.run("dump", 1, json!({}), &[exit("failure", 1)]);
    for (number, job, upstream) in [(2, "compress", "dump"), (3, "upload", "compress")] {
        log.run(job, number, json!({"trigger": "after", "upstream": {"job": upstream}}), &[skip("upstream")]);
    }
    log.why("upload", SLOT, "upstream", &["after compress", "since dump had not", RUN_SLOT]);
    log.run("upload", 4, json!({"trigger": "after"}), &[start(1), exit("success", 1)]);
    log.why("upload", SLOT, "ran", &[]);
}

#[test]
fn workers_superseded_slots_and_pauses_are_explained() {
    let mut log = Log::new();
    log.run("consumer", 1, json!({"trigger": "always", "slot": null}), &[start(1), exit("failure", 1)]);
    log.why("consumer", "2026-03-02 04:00", "failed", &["was not running at", "is a worker"]);
    log.run("dump", 2, json!({"trigger": "catch_up"}), &[skip("superseded")]);
    assert!(!log.why("dump", SLOT, "superseded", &["nothing to catch up on"]).contains("--slot"));
    let pause = json!({"since": SLOT, "until": null, "by": {"user": "alice", "host": "web-1"}, "reason": "disk swap"});
    log.run("compress", 3, json!({"trigger": "after", "pause": pause}), &[skip("paused")]);
    log.why("compress", SLOT, "paused", &["paused by alice on web-1", "disk swap"]);
}

#[test]
fn ten_thousand_owed_runs_are_counted_and_only_the_first_are_listed() {
    let mut log = Log::from(Timestamp::now());
    // A ledger that was never saved is made from the end of the log alone.
    log.sandbox.daemon().stop();
    for number in 0..10_000 {
        log.run("dump", number, json!({"slot": log.time}), &[queue_for_pool(in_an_hour())]);
    }
    let status = log.sandbox.run(&["status", "dump", "--json"]).expect(0);
    let job = status.json().remove(0);
    assert_eq!((&job["queued"], job["waiting"].as_array().unwrap().len()), (&10_000.into(), 100));
    assert!(status.stdout.len() < 100_000);
    let text = log.sandbox.run(&["status", "dump"]).expect(0).stdout;
    assert!(text.contains("10000 queued") && text.contains("9990 more") && text.lines().count() < 50, "{text}");
    log.why("dump", &format!("@{}", log.time.as_second() - 1), "queued", &["the next daemon takes it up"]);
}

#[test]
fn the_events_of_an_owed_run_do_not_expire() {
    let mut log = Log::from(days_ago(100));
    log.run("dump", 1, json!({}), &[queue_for_pool(in_an_hour())]);
    log.run("dump", 2, json!({}), &[start(1), lost_and_owed()]);
    log.run("dump", 3, json!({}), &[start(1), lost_and_owed(), skip("queue_timeout")]);
    log_runs(&log.sandbox, "dump", days_ago(1), (11, 1), 0);
    log.sandbox.run(&["tidy"]).expect(0);
    fs::remove_file(log.sandbox.path("state/history.db")).unwrap();
    let events = log.sandbox.run(&["history", "--json"]).expect(0).json();
    let kept = [1, 2, 3].map(|number| events.iter().filter(|event| event["run"] == format!("r{number:09}")).count());
    assert_eq!(kept, [1, 2, 0]);
}

fn status_of(sandbox: &Sandbox, job: &str) -> Value {
    sandbox.run(&["status", job, "--json"]).expect(0).json().remove(0)
}

#[test]
fn status_gives_each_waits_reason_and_lists_the_run_of_a_removed_job() {
    let export = "[jobs.export]\nschedule = '@reboot'\ncommand = '{dir}/work'\npool = 'heavy'\n";
    let rest = "[pools]\nheavy = 1\n[jobs.report]\nschedule = '@reboot'\ncommand = 'true'\npool = 'heavy'
        [jobs.flaky]\nschedule = '@reboot'\ncommand = 'false'\nretries = 1\nretry_delay = '30m'\n";
    let sandbox = Sandbox::with_table(&format!("{rest}{export}"));
    let mut daemon = sandbox.daemon();
    let start = sandbox.first("start", "export");
    sandbox.first("exit", "flaky");
    sandbox.first("queue", "report");
    assert_eq!(status_of(&sandbox, "report")["waiting"][0]["reason"], "waiting for pool heavy, behind export");
    assert!(sandbox.run(&["why", "report", "--json"]).stdout.contains("still owed: waiting for pool heavy"));
    sandbox.table(rest);
    sandbox.run(&["reload"]).expect(0);
    for has_daemon in [true, false] {
        if !has_daemon {
            daemon.kill();
        }
        let flaky = status_of(&sandbox, "flaky");
        assert_eq!((&flaky["running"], &flaky["waiting_for"]), (&json!([]), &json!({"retry": 1})), "{flaky}");
        let export = status_of(&sandbox, "export");
        assert_eq!((&export["removed"], &export["running"][0]["run"]), (&json!(true), &start["run"]));
        let text = sandbox.run(&["status"]).expect(0).stdout;
        assert!(["retry 1 in ", "no longer in the table", "waiting for "].iter().all(|it| text.contains(it)), "{text}");
    }
}

#[test]
fn logs_follows_a_run_into_the_attempt_of_its_next_runner() {
    let command = "echo attempt $SOLOCRON_ATTEMPT; test $SOLOCRON_ATTEMPT = 2 || exec sleep 600";
    let sandbox = Sandbox::with_table(&format!(
        "[jobs.a]\nschedule = '@reboot'\ncommand = '{command}'\nretries = 1\nretry_delay = '1s'\nshutdown_wait = '0s'"
    ));
    let mut first = sandbox.daemon();
    sandbox.first("start", "a");
    let mut logs = sandbox.start(&["logs", "a", "-f"]);
    logs.await_output("attempt 1");
    first.stop();
    let _second = sandbox.daemon();
    assert_eq!((logs.wait(), logs.output().as_str()), (0, "attempt 1\nattempt 2\n"));
}

#[test]
fn an_ordinary_user_sees_only_their_own_run_of_a_removed_job() {
    if !as_root() {
        return;
    }
    let job = |name, user| format!("[jobs.{name}]\nschedule = '@reboot'\ncommand = 'sleep 600'\nuser = '{user}'\n");
    let sandbox = Sandbox::with_table(&(job("mine", "nobody") + &job("secret", "root")));
    let script = "for folder in /run /var/lib /dev/shm; do mount -t tmpfs none $folder || exit; done
                  cp $(command -v solocron) copy; unset SOLOCRON_STATE_DIR; solocron daemon >/dev/null & unset SOLOCRON_CONFIG
                  until test $(solocron status | grep -c 'running.*s, pid') = 2; do sleep 0.1; done
                  printf '[jobs.other]\\ncommand = \"true\"' >new; mv new table.toml; solocron reload >/dev/null
                  setpriv --reuid nobody --regid nogroup --clear-groups ./copy status --json
                  solocron stop --all >/dev/null 2>&1; kill $!; wait";
    let mut shell = sandbox.spawn(sandbox.program("unshare").args(["--mount", "sh", "-c", script]));
    shell.wait();
    let seen = shell.output();
    assert!(
        seen.contains(r#""job":"mine""#) && seen.contains(r#""removed":true"#) && !seen.contains("secret"),
        "{seen}"
    );
}

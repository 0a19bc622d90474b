//! `run --slot`, `run --missed` and `run --detach`.

use jiff::Timestamp;

use crate::*;

const SLOT: [&str; 5] = ["run", "job", "--slot", "2024-02-29", "03:00"];
const MISSED: [&str; 5] = ["run", "job", "--missed", "--since", "2020-01-01"];

fn rarely(command: &str, keys: &str) -> String {
    on_request(command, &format!("schedule = '{RARELY}'\n{keys}"))
}

fn with<'a>(args: &[&'a str], more: &[&'a str]) -> Vec<&'a str> {
    [args, more].concat()
}

fn with_and_without_daemon(table: &str, test: impl Fn(&Sandbox)) {
    for has_daemon in [false, true] {
        println!("with a daemon: {has_daemon}");
        let sandbox = Sandbox::with_table(table);
        let _daemon = has_daemon.then(|| sandbox.daemon());
        test(&sandbox);
    }
}

#[track_caller]
fn assert_says(ran: Ran, code: i32, text: &str) {
    assert!(ran.code == code && ran.stderr.contains(text), "{ran:#?}");
}

fn numbers(sandbox: &Sandbox) -> Vec<u32> {
    sandbox.attempts().iter().map(|attempt| attempt.number).collect()
}

fn listed(sandbox: &Sandbox) -> Vec<(Timestamp, String)> {
    let list = sandbox.run(&with(&MISSED, &["--dry-run"])).expect(0).stdout;
    let lines = list.lines().map(|line| line.split_once("  ").unwrap());
    lines.map(|(slot, state)| (slot.parse().unwrap(), state.to_owned())).collect()
}

/// Has a pause skip at least three slots of `job`, whose schedule then changes so that no more come. Returns them.
fn skip_some_slots(sandbox: &Sandbox, command: &str) -> Vec<Timestamp> {
    sandbox.run(&["pause", "job"]).expect(0);
    sandbox.table(&every_second(command, ""));
    let mut daemon = sandbox.daemon();
    sandbox.nth(3, "skip", "job");
    sandbox.table(&rarely(command, ""));
    sandbox.run(&["reload"]).expect(0);
    assert_eq!(daemon.stop(), 0);
    let slots: Vec<Timestamp> = listed(sandbox).into_iter().map(|(slot, _)| slot).collect();
    assert!(slots.is_sorted() && sandbox.all("skip", "job").iter().all(|skip| slots.contains(&time(&skip["slot"]))));
    slots
}

#[test]
fn a_slot_runs_under_its_own_key_until_it_has_succeeded_and_then_only_with_again() {
    with_and_without_daemon(&rarely(&format!("{WITNESS}; test -e {{dir}}/fixed"), ""), |sandbox| {
        sandbox.run(&SLOT).expect(1);
        sandbox.write("fixed", "");
        sandbox.run(&SLOT).expect(0);
        assert_says(sandbox.run(&SLOT), 75, "has succeeded");
        sandbox.run(&with(&SLOT, &["--again"])).expect(0);
        sandbox.run(&["run", "job", "--slot", "2020-02-29"]).expect(0);

        assert_eq!(numbers(sandbox), [1, 2, 3, 1]);
        let attempts = sandbox.attempts();
        let slot: Timestamp = "2024-02-29T03:00:00Z".parse().unwrap();
        assert!(attempts[..3].iter().all(|attempt| attempt.slot == slot && attempt.key == attempts[0].key));
        assert_ne!(attempts[3].key, attempts[0].key);
    });
}

#[test]
fn a_slot_that_is_running_is_refused_even_with_again_and_where_overlap_is_allowed() {
    with_and_without_daemon(&rarely("{dir}/work", "overlap = 'allow'"), |sandbox| {
        let mut first = sandbox.start(&SLOT);
        sandbox.first("start", "job");
        assert_says(sandbox.run(&SLOT), 75, "is running");
        assert_says(sandbox.run(&with(&SLOT, &["--again"])), 75, "is running");
        sandbox.release();
        assert_eq!((first.wait(), sandbox.lines("entered").len()), (0, 1));
    });
}

#[test]
fn of_callers_who_wait_to_repeat_the_same_failed_slot_one_runs_it() {
    with_and_without_daemon(&rarely(&format!("{WITNESS}; test -e {{dir}}/release"), ""), |sandbox| {
        sandbox.run(&SLOT).expect(1);
        let _holder = sandbox.start(&["lock", "job", "--", "./work"]);
        sandbox.entered(1);
        let mut callers = [(); 2].map(|()| sandbox.start(&with(&SLOT, &["--wait", "1h"])));
        sandbox.nth(2, "queue", "job");
        sandbox.release();
        let mut codes = callers.each_mut().map(Background::wait);
        codes.sort();
        assert_eq!((codes, numbers(sandbox)), ([0, 75], vec![1, 2]));
    });
}

#[test]
fn a_time_that_is_not_one_past_slot_is_an_error_that_says_why() {
    let others = "[jobs.plain]\ncommand = 'true'\n\
        [jobs.worker]\nschedule = '@always'\nenabled = false\ncommand = 'true'\n\
        [jobs.folded]\nschedule = '30 * * 10 *'\ntimezone = 'Europe/Berlin'\nenabled = false\ncommand = 'true'";
    with_and_without_daemon(&rarely("true", others), |sandbox| {
        for (job, time, text) in [
            ("job", "2022-06-01 03:00", "the nearest are 2020-02-29T03:00:00+00:00 and 2024-02-29T03:00:00+00:00"),
            ("job", "2096-02-29 03:00", "in the future"),
            ("job", "teatime", "is not a time"),
            ("plain", "03:00", "has no slots"),
            ("worker", "03:00", "it is a worker"),
            ("folded", "2024-10-26", "several slots"),
            ("folded", "2024-10-27 02:30", "2024-10-27T02:30:00+02:00 or 2024-10-27T02:30:00+01:00"),
        ] {
            assert_says(sandbox.run(&["run", job, "--slot", time]), 2, text);
        }
        assert_says(sandbox.run(&["run", "worker", "--missed", "--since", "1h"]), 2, "it is a worker");
        assert_says(sandbox.run(&["run", "job", "--missed", "--since", "tomorrow"]), 2, "in the future");
        for flags in [&["--again"][..], &["--missed"], &["--dry-run"], &["--slot", "2024-02-29", "--dry-run"]] {
            sandbox.run(&with(&["run", "job"], flags)).expect(2);
        }
        assert!(sandbox.events().is_empty());
    });
}

#[test]
fn a_job_that_comes_after_others_has_the_slots_that_they_share() {
    let table = format!(
        "[jobs.rare]\nschedule = '{RARELY}'\ncommand = 'true'\n[jobs.often]\nschedule = '0 * * 2 *'\ncommand = 'true'\n\
         [jobs.middle]\nafter = 'rare'\ncommand = 'true'\n{}",
        on_request(WITNESS, "after = ['middle', 'often']")
    );
    let sandbox = Sandbox::with_table(&table);
    let nearest = "the nearest are 2020-02-29T03:00:00+00:00 and 2024-02-29T03:00:00+00:00";
    assert_says(sandbox.run(&["run", "job", "--slot", "2024-02-28 03:00"]), 2, nearest);
    sandbox.run(&SLOT).expect(0);
    assert_eq!(sandbox.attempts()[0].slot.to_string(), "2024-02-29T03:00:00Z");
}

#[test]
fn a_slot_that_may_have_started_is_a_second_attempt_and_one_older_than_history_needs_again() {
    let sandbox = Sandbox::with_table(&rarely(WITNESS, ""));
    sandbox.run(&["resume", "job"]).expect(0);
    let event = |time: &str, fields: &str| {
        let line = format!(r#"{{"time":"{time}T04:00:00Z",{fields},"host":"h","trigger":"schedule"}}"#);
        sandbox.write(&format!("state/log/events.{time}.jsonl"), &format!("{line}\n"));
    };
    let stretch = r#""first":"2020-02-29T03:00:00Z","last":"2024-02-29T03:00:00Z","slot":"2024-02-29T03:00:00Z""#;
    event(
        "2024-02-29",
        &format!(r#""event":"missed","count":2,{stretch},"uncertain":true,"job":"job","run":"aaaaaaaaaa""#),
    );
    assert_eq!(listed(&sandbox).into_iter().map(|(_, state)| state).take(1).collect::<Vec<_>>(), ["may have run"]);
    sandbox.run(&["run", "job", "--slot", "2020-02-29"]).expect(0);
    assert_eq!(numbers(&sandbox), [2]);

    sandbox.run(&["tidy"]).expect(0);
    assert_says(sandbox.run(&["run", "job", "--slot", "2016-02-29"]), 75, "older than history");
    assert_says(sandbox.run(&with(&MISSED, &["--dry-run"])), 0, "older than history");
    sandbox.run(&["run", "job", "--slot", "2016-02-29", "--again"]).expect(0);
    assert_eq!(numbers(&sandbox), [2, 2]);
}

#[test]
fn missed_slots_run_oldest_first_up_to_a_failure_and_each_succeeds_once() {
    for has_daemon in [false, true] {
        let command = format!("{WITNESS}; ! grep -sqx $SOLOCRON_SLOT {{dir}}/broken");
        let sandbox = Sandbox::with_table(&rarely(&command, ""));
        assert_eq!(listed(&sandbox), [], "no daemon has had the job");
        let slots = skip_some_slots(&sandbox, &command);
        let _daemon = has_daemon.then(|| sandbox.daemon());
        let ran = || sandbox.attempts().iter().map(|attempt| attempt.slot).collect::<Vec<_>>();
        assert_eq!(ran(), []);

        sandbox.write("broken", &format!("{}\n", slots[1]));
        assert_says(sandbox.run(&MISSED), 1, "stopped at the slot");
        assert_eq!(ran(), slots[..2]);
        assert_eq!(listed(&sandbox)[0], (slots[1], "failure".into()));
        sandbox.write("broken", "");
        sandbox.run(&MISSED).expect(0);
        assert_says(sandbox.run(&MISSED), 0, "no slot to run");
        assert_eq!(ran(), [&slots[..2], &slots[1..]].concat());
    }
}

#[test]
fn missed_leaves_out_a_slot_that_is_running_by_its_turn_and_ends_at_a_signal() {
    let command = format!("{WITNESS}; until [ -e {{dir}}/go-$SOLOCRON_SLOT ]; do sleep 0.05; done");
    let sandbox = Sandbox::with_table(&rarely(&command, ""));
    let slots = skip_some_slots(&sandbox, &command);
    sandbox.table(&rarely(&command, "overlap = 'allow'"));
    let mut all = sandbox.start(&MISSED);
    sandbox.first("start", "job");
    sandbox.run(&["run", "job", "--detach", "--slot", &slots[1].to_string()]).expect(0);
    sandbox.write(&format!("go-{}", slots[0]), "");
    let third = sandbox.nth(3, "start", "job");
    assert_eq!(time(&third["slot"]), slots[2]);

    assert_ne!(all.stop(), 0);
    assert!(all.output().contains("is running") && !is_alive(pid(&third["pid"])));
    assert_eq!(sandbox.all("start", "job").len(), 3);
}

#[test]
fn slots_that_pass_with_no_daemon_are_listed_up_to_the_limit() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    sandbox.run(&["resume", "job"]).expect(0);
    let skip_at = |seconds_ago: i64, run: &str| {
        let slot = Timestamp::from_second(Timestamp::now().as_second() - seconds_ago).unwrap();
        let fields = format!(r#""job":"job","host":"h","run":"{run}","trigger":"schedule","slot":"{slot}""#);
        let line = format!("{{\"time\":\"{slot}\",\"event\":\"skip\",\"reason\":\"busy\",{fields}}}\n");
        sandbox.write(&format!("state/log/events.{}.jsonl", slot.strftime("%F")), &line);
        slot
    };
    let first = skip_at(1500, "aaaaaaaaaa");
    let list = listed(&sandbox);
    assert_eq!((list.len(), &list[0], list[1].1.as_str()), (1000, &(first, "skipped: busy".into()), "missed"));
    assert_eq!(list[999].0.as_second(), first.as_second() + 999);
    assert_says(sandbox.run(&with(&MISSED, &["--dry-run"])), 0, "over the limit of 1000");
    skip_at(200_000, "bbbbbbbbbb");
    assert_says(sandbox.run(&MISSED), 2, "give a later time");
}

#[test]
fn a_detached_run_prints_its_id_and_outlives_its_caller_and_a_skipped_one_exits_75() {
    with_and_without_daemon(&rarely("{dir}/work; echo done", ""), |sandbox| {
        // The pipes of the command reach their end, and its process group is then hung up on.
        let script = "solocron run job --detach --slot 2024-02-29 3>&1; kill -HUP 0";
        let id = Ran::of(sandbox.program("setsid").args(["--wait", "sh", "-c", script])).stdout;
        assert_eq!(sandbox.all("start", "job")[0]["run"], id.trim_end());
        assert_eq!(sandbox.run(&["run", "job", "--detach"]).expect(75).stdout, "");
        assert_says(sandbox.run(&with(&SLOT, &["--detach"])), 75, "is running");

        let mut waiting = sandbox.start(&["run", "job", "--detach", "--wait", "1h"]);
        let queued = sandbox.first("queue", "job");
        sandbox.release();
        assert_eq!(waiting.wait(), 0);
        assert!(waiting.output().ends_with(&format!("{}\n", queued["run"].as_str().unwrap())));
        for count in [1, 2] {
            assert_eq!(sandbox.nth(count, "exit", "job")["outcome"], "success");
        }
        assert!(sandbox.run(&["logs", "job"]).expect(0).stdout.contains("done"));
    });
}

#[test]
fn a_detached_run_that_is_queued_returns_and_waits_through_the_loss_of_its_daemon() {
    for is_holder_known in [true, false] {
        let other = "[jobs.other]\nlock = 'job'\ncommand = '{dir}/work'";
        let sandbox = Sandbox::with_table(&on_request("echo $SOLOCRON_RUN >>{dir}/ran", other));
        let mut daemon = sandbox.daemon();
        let _holder = sandbox.start(if is_holder_known { &["run", "other"] } else { &["lock", "job", "--", "./work"] });
        sandbox.entered(1);
        let mut caller = sandbox.start(&["run", "job", "--detach", "--wait", "1h"]);
        assert_eq!(caller.wait(), 0);
        daemon.kill();
        let _daemon = sandbox.daemon();
        sandbox.release();
        assert_eq!(sandbox.first("exit", "job")["outcome"], "success");
        assert_eq!(sandbox.read("ran"), caller.output());
    }
}

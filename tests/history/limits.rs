//! `keep_history` and `max_state_size`, with a daemon and without one.

use std::fs::{self, File};

use crate::past::*;
use crate::support::*;

const MIB: u64 = 1 << 20;

fn names_in(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(sandbox.path("state").join(folder)).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

fn has_output(sandbox: &Sandbox, run: &str) -> bool {
    sandbox.path("state/output").join(run).exists()
}

/// Has a daemon note this table's limits in the state folder.
fn with_limits(table: &str) -> Sandbox {
    let sandbox = Sandbox::with_table(table);
    sandbox.daemon().stop();
    fs::remove_file(sandbox.path("state/ledger.json")).unwrap();
    sandbox
}

#[test]
fn what_is_older_than_keep_history_goes_except_each_jobs_last_ten_runs_which_also_outlast_the_database() {
    let sandbox = Sandbox::with_table("[jobs.monthly]\ncommand = \"true\"");
    let monthly = log_runs(&sandbox, "monthly", days_ago(500), (14, 31 * 86_400), 100);
    let daily = log_runs(&sandbox, "daily", days_ago(45) + jiff::SignedDuration::from_hours(12), (45, 86_400), 100);
    let _daemon = sandbox.daemon();
    eventually("tidying", || sandbox.path("state/tidy.json").exists());

    for _ in 0..2 {
        assert_eq!(runs_in_history(&sandbox, "monthly"), monthly[4..]);
        assert!(runs_in_history(&sandbox, "daily").ends_with(&daily[15..]));
        assert!(runs_in_history(&sandbox, "daily").len() <= 31, "a day's file goes when all of it has expired");
        fs::remove_file(sandbox.path("state/history.db")).unwrap();
    }
    assert_eq!(names_in(&sandbox, "output").len(), 10 + 30);
    assert_eq!(sandbox.run(&["logs", "monthly", "--run", &monthly[4]]).expect(0).stdout.len(), 100);
    assert!(sandbox.events().iter().all(|event| event["time"].as_str().unwrap() > days_ago(31).to_string().as_str()));
}

#[test]
fn a_reload_that_shortens_keep_history_takes_effect_and_a_series_of_skips_does_not_push_out_the_last_runs() {
    let table = "[jobs.tick]\nschedule = \"* * * * * *\"\ncommand = \"true\"";
    let sandbox = Sandbox::with_table(table);
    let runs = log_runs(&sandbox, "tick", days_ago(5), (30, 1), 10);
    sandbox.run(&["pause", "tick"]).expect(0);
    let _daemon = sandbox.daemon();
    sandbox.nth(3, "skip", "tick");
    assert_eq!(runs_in_history(&sandbox, "tick"), runs);

    sandbox.table(&format!("keep_history = \"1s\"\n{table}"));
    let first = sandbox.first("skip", "tick");
    eventually("the first skip to expire", || {
        !sandbox.run(&["history", "--json", "--skipped"]).json().contains(&first)
    });
    assert_eq!(runs_in_history(&sandbox, "tick"), runs[20..]);
    assert_eq!(names_in(&sandbox, "output").len(), 10);
}

#[test]
fn a_loud_job_stays_within_max_state_size_and_costs_neither_a_quiet_job_nor_a_live_run_its_output() {
    let sandbox = Sandbox::with_table(
        "max_state_size = \"2MiB\"\n[jobs.loud]\nschedule = \"* * * * * *\"\ncommand = \"head -c 400000 /dev/zero\"\n\
         [jobs.live]\nschedule = \"@reboot\"\ncommand = \"head -c 500000 /dev/zero; {dir}/work\"",
    );
    let monthly = log_runs(&sandbox, "monthly", days_ago(400), (10, 31 * 86_400), 2000);
    sandbox.write("state/locks/old.lock", "");
    let _daemon = sandbox.daemon_from(&mut sandbox.shell("exec solocron daemon >/dev/null"));
    sandbox.nth(8, "exit", "loud");
    sandbox.run(&["pause", "loud"]).expect(0);
    eventually("the folder to fit", || size_of(&sandbox.path("state")) <= 2 * MIB);

    assert!(monthly.iter().all(|run| has_output(&sandbox, run)));
    assert_eq!(sandbox.run(&["logs", "live"]).expect(0).stdout.len(), 500_000);
    let last = runs_in_history(&sandbox, "loud").pop().unwrap();
    assert!(has_output(&sandbox, &last), "the newest stays");
    assert_eq!(names_in(&sandbox, "locks").len(), 3);
}

#[test]
fn todays_log_is_bounded_while_the_ledger_and_the_metrics_see_each_event_once() {
    let job = |number| format!("[jobs.j{number}]\nschedule = \"* * * * * *\"\ncommand = \"true\"\n");
    let table =
        format!("max_state_size = \"1280KiB\"\nlisten = \"127.0.0.1:0\"\n{}", (0..100).map(job).collect::<String>());
    let sandbox = Sandbox::with_table(&table);
    let monthly = log_runs(&sandbox, "monthly", days_ago(400), (10, 31 * 86_400), 0);
    log_runs(&sandbox, "earlier", days_ago(0), (750, 0), 0);
    sandbox.run(&["pause", "--all"]).expect(0);
    let daemon = sandbox.daemon();
    let site = crate::http::Site::of(&sandbox);
    let skips = |text: &str| text.matches("skip   j7 ").count() as f64;
    let oldest_part =
        || names_in(&sandbox, "log").into_iter().filter(|name| name.starts_with("events.") && name.len() > 30).min();
    let first = until("today's log to be closed", oldest_part);
    eventually("its first part to be removed", || oldest_part().is_some_and(|part| part != first));

    let (before, counted) = (daemon.output(), site.metric(r#"skips_total{job_name="j7",reason="paused"}"#).unwrap());
    assert!(counted >= skips(&before));
    let slots = jiff::Timestamp::now().as_second() as f64 - site.metric("start_time_seconds").unwrap();
    assert!(counted <= slots + 1.0, "{counted} skips in {slots} s");
    eventually("the folder to fit", || size_of(&sandbox.path("state")) <= 1280 << 10);
    assert_eq!(runs_in_history(&sandbox, "monthly"), monthly);

    // A ledger that had lost part of the log would take those slots for missed.
    let since = jiff::Timestamp::from_second(jiff::Timestamp::now().as_second() - 1).unwrap();
    sandbox.run(&["status", "j7"]).expect(0);
    drop(daemon);
    let _daemon = sandbox.daemon();
    let missed = sandbox.run(&["history", "--json", "--since", "1h"]).json();
    let mut firsts = missed.iter().filter_map(|event| event["first"].as_str()?.parse::<jiff::Timestamp>().ok());
    assert!(firsts.all(|first| first >= since));
}

#[test]
fn a_file_that_a_killed_daemon_has_not_read_outlasts_keep_history() {
    let sandbox = Sandbox::with_table("[jobs.tick]\ncommand = \"true\"");
    sandbox.daemon().kill();
    log_runs(&sandbox, "tick", days_ago(40), (20, 1), 0);
    sandbox.run(&["tidy"]).expect(0);
    assert_eq!((sandbox.events().len(), runs_in_history(&sandbox, "tick").len()), (40, 10));
    sandbox.daemon().stop();
    sandbox.run(&["tidy"]).expect(0);
    assert_eq!((sandbox.events().len(), runs_in_history(&sandbox, "tick").len()), (0, 10));
}

#[test]
fn someone_who_only_uses_lock_stays_within_a_tenth_of_the_file_system() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::new();
    log_runs(&sandbox, "deploy", days_ago(0), (3000, 0), 0);
    let script = "mv state old && mkdir state && mount -t tmpfs -o size=6m none state && cp -r old/* state || exit
                  for run in $(seq 150); do solocron lock deploy -- true || exit; du -sB1 state | cut -f1; done
                  solocron history deploy -n 20 --json | grep -c '\"lock\"'";
    let ran = Ran::of(sandbox.program("unshare").args(["--mount", "sh", "-c", script])).expect(0);
    let mut numbers: Vec<u64> = ran.stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!((numbers.pop(), ran.stderr.as_str()), (Some(20), ""));
    assert!(numbers.iter().all(|size| *size <= 6 * MIB / 10), "{numbers:?}");
}

#[test]
fn lock_expires_old_events_records_and_drafts_and_otherwise_leaves_the_database_alone() {
    let sandbox = Sandbox::new();
    for name in ["idle", "deploy"] {
        sandbox.run(&["lock", name, "--", "true"]).expect(0);
    }
    let _holder = sandbox.start(&["lock", "held", "--", "{dir}/work"]);
    sandbox.entered(1);
    sandbox.first("start", "held");
    assert!(!sandbox.path("state/history.db").exists());

    let old = log_runs(&sandbox, "old", days_ago(40), (20, 1), 0);
    sandbox.write("state/ledger.json.99.new", "{");
    sandbox.write("state/notes.new", "not solocron's");
    sandbox.write("state/log/events.mine.jsonl", "");
    let records = || names_in(&sandbox, "records").into_iter().filter(|name| !name.contains('.')).collect::<Vec<_>>();
    let aged = records().into_iter().map(|name| format!("records/{name}"));
    for name in aged.chain(["ledger.json.99.new", "notes.new", "locks/idle.lock"].map(String::from)) {
        File::open(sandbox.path("state").join(name)).unwrap().set_modified(system_time(days_ago(40))).unwrap();
    }
    let mut note: Value = serde_json::from_str(&sandbox.read("state/tidy.json")).unwrap();
    note["time"] = days_ago(1).to_string().into();
    sandbox.write("state/tidy.json", &note.to_string());
    sandbox.run(&["lock", "deploy", "--", "true"]).expect(0);

    assert_eq!(runs_in_history(&sandbox, "old"), old[10..]);
    assert_eq!((records().len(), names_in(&sandbox, "locks").len()), (2, 3));
    let is_left = ["ledger.json.99.new", "notes.new", "log/events.mine.jsonl"]
        .map(|name| sandbox.path("state").join(name).exists());
    assert_eq!(is_left, [false, true, true]);
    sandbox.run(&["lock", "held", "--", "true"]).expect(75);
}

#[test]
fn run_with_no_daemon_keeps_its_output_within_the_limit() {
    let sandbox = with_limits("max_state_size = \"1MiB\"\n[jobs.loud]\ncommand = \"head -c 300000 /dev/zero\"");
    for _ in 0..6 {
        sandbox.run(&["run", "loud"]).expect(0);
        assert!(size_of(&sandbox.path("state")) <= MIB);
    }
    assert_eq!(sandbox.run(&["logs", "loud"]).expect(0).stdout.len(), 300_000);
}

#[test]
fn when_the_last_runs_alone_do_not_fit_every_job_keeps_its_newest() {
    let sandbox = with_limits("max_state_size = \"1MiB\"");
    let runs: Vec<_> = (0..200).map(|job| log_runs(&sandbox, &format!("j{job}"), days_ago(3), (10, 60), 0)).collect();
    sandbox.run(&["tidy"]).expect(0);
    assert!(size_of(&sandbox.path("state")) <= MIB);
    for job in [0, 99, 199] {
        let left = runs_in_history(&sandbox, &format!("j{job}"));
        assert!(!left.is_empty() && runs[job].ends_with(&left), "{left:?}");
    }
}

#[test]
fn a_daemon_without_listen_never_opens_the_database_and_sleeps_after_tidying() {
    let sandbox = Sandbox::with_table("keep_history = \"1s\"\n[jobs.once]\nschedule = \"@reboot\"\ncommand = \"true\"");
    log_runs(&sandbox, "old", days_ago(40), (2000, 1), 0);
    let daemon = sandbox.daemon();
    let wakes = || {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
        status.lines().find(|line| line.starts_with("voluntary_ctxt")).unwrap().to_owned()
    };
    eventually("tidying", || {
        let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten();
        assert!(!open.filter_map(|fd| fs::read_link(fd.path()).ok()).any(|file| file.ends_with("history.db")));
        sandbox.path("state/tidy.json").exists()
    });
    eventually("three quiet seconds, though keep_history has passed", || {
        let before = wakes();
        std::thread::sleep(std::time::Duration::from_secs(3));
        wakes() == before
    });
}

#[test]
fn a_cursor_sees_each_event_once_while_todays_file_is_renamed_again_and_again() {
    use solocron::model::Event;
    use solocron::state::{Cursor, StateDir, log};
    let sandbox = morning();
    let model: Event = serde_json::from_value(sandbox.events().remove(0)).unwrap();
    let state = StateDir::locate(Some(&sandbox.path("other"))).unwrap();
    let (mut cursor, mut seen) = (Cursor::default(), Vec::new());
    let mut read = || cursor.read(&state, |event: Event| seen.push(event.host.parse::<usize>().unwrap())).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for number in 0..3000 {
                log::append(&state, &Event { host: number.to_string(), ..model.clone() }).unwrap();
                if number % 20 == 0 {
                    let today = state.log_dir().join(log::files::<Event>(&state).unwrap().pop_last().unwrap().0);
                    fs::rename(&today, today.with_extension(format!("{number:012}.jsonl"))).unwrap();
                }
            }
        });
        while !writer.is_finished() {
            read();
        }
    });
    read();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..3000));
}

#[test]
fn neither_a_strangers_large_files_nor_a_log_from_the_future_cost_a_job_its_last_runs() {
    let sandbox = with_limits("max_state_size = \"1MiB\"");
    let monthly = log_runs(&sandbox, "monthly", days_ago(400), (10, 31 * 86_400), 100);
    log_runs(&sandbox, "tick", days_ago(-900), (3000, 1), 0);
    let strangers = ["state/dump.sql", "state/log/events.old.gz"].map(|name| sandbox.write(name, &"x".repeat(2 << 20)));
    sandbox.run(&["tidy"]).expect(0);
    assert_eq!(runs_in_history(&sandbox, "monthly"), monthly);
    assert!(monthly.iter().all(|run| has_output(&sandbox, run)));
    strangers.iter().for_each(|file| fs::remove_file(file).unwrap());
    assert!(size_of(&sandbox.path("state")) <= MIB);
}

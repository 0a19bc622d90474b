//! The stored formats, and history's database: damaged, shared, on a full disk, and large.

use std::fs;
use std::os::unix::fs::FileExt;

use solocron::history;
use solocron::state::StateDir;

use crate::past::*;
use crate::support::*;

#[test]
fn a_database_of_schema_1_is_read_without_its_logs() {
    let sandbox = Sandbox::new();
    sandbox.write("state/log/none", "");
    fs::copy(format!("{FIXTURES}/history-1.db"), sandbox.path("state/history.db")).unwrap();
    assert_eq!(sandbox.run(&["history", "--json"]).expect(0).stdout, morning().run(&["history", "--json"]).stdout);
    let why = sandbox.run(&["why", "backup", "--at", "2026-03-02 07:00"]).expect(0).stdout;
    assert!(why.contains("SIGTERM"), "{why}");
}

#[test]
fn a_ledger_and_pauses_of_version_1_are_read_without_the_logs() {
    let sandbox = morning();
    fs::remove_dir_all(sandbox.path("state/log")).unwrap();
    fs::copy(format!("{FIXTURES}/ledger-1.json"), sandbox.path("state/ledger.json")).unwrap();
    let status = |job| sandbox.run(&["status", job, "--json"]).expect(0).json().remove(0);
    assert_eq!(
        (&status("backup")["last_exit"]["run"], &status("backup")["blocked"]["skips"]),
        (&"b0000spawn".into(), &3.into())
    );
    assert_eq!(status("report")["pause"]["since"], "2026-03-02T11:50:00Z");
}

#[test]
fn a_jobs_trend_has_its_exits_and_its_series_of_skips_and_looking_writes_nothing() {
    let sandbox = morning();
    let state = StateDir::locate(Some(&sandbox.path("state"))).unwrap();
    let trend = |job: &str| history::query_read_only(&state, |history| history.trend(&job.parse().unwrap())).unwrap();
    assert_eq!((trend("backup").exits.len(), trend("backup").blocked.unwrap().skips), (5, 3));
    assert!(trend("deploy").exits.is_empty() && trend("report").blocked.is_none());
    assert!(!sandbox.path("state/history.db").exists() && !sandbox.path("state/history.lock").exists());
}

#[test]
fn a_damaged_database_is_rebuilt_from_the_log() {
    let sandbox = morning();
    let (path, expected) = (sandbox.path("state/history.db"), sandbox.run(&["history"]).expect(0).stdout);
    let good = fs::read(&path).unwrap();
    let check = |what: &str, damage: &dyn Fn(&fs::File)| {
        fs::write(&path, &good).unwrap();
        damage(&fs::File::options().write(true).open(&path).unwrap());
        let ran = sandbox.run(&["history"]).expect(0);
        assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), (expected.as_str(), ""), "{what}");
    };
    for page in 0..good.len() as u64 / 4096 {
        check(&format!("page {page} overwritten"), &|file| file.write_all_at(&[0xa5; 4096], page * 4096).unwrap());
    }
    check("emptied", &|file| file.set_len(0).unwrap());
    check("a later schema", &|file| file.write_all_at(&[0, 0, 0, 9], 60).unwrap());
    check("cut short", &|file| file.set_len(10_000).unwrap());
    assert_eq!(fs::metadata(&path).unwrap().len(), good.len() as u64, "the new one is saved");
}

#[test]
fn torn_lines_and_a_log_restored_from_a_backup_lose_and_repeat_nothing() {
    let sandbox = morning();
    let (name, expected) = ("state/log/events.2026-03-02.jsonl", sandbox.run(&["history"]).expect(0).stdout);
    let torn = sandbox.read(name).replacen('\n', "\n\0\0\0\nnot json\n{\"time\":\"2026-03-02T00:0", 1);
    fs::rename(sandbox.write("restored", &torn), sandbox.path(name)).unwrap();
    assert_eq!(sandbox.run(&["history"]).expect(0).stdout, expected);
    fs::remove_file(sandbox.path("state/history.db")).unwrap();
    assert_eq!(sandbox.run(&["history"]).expect(0).stdout, expected);
}

#[test]
fn jobs_run_while_the_database_is_unusable_and_locked() {
    let sandbox =
        Sandbox::with_table("keep_history = \"1s\"\n[jobs.tick]\nschedule = \"* * * * * *\"\ncommand = \"true\"");
    sandbox.write("state/history.db/in-the-way", "");
    let daemon = sandbox.daemon();
    daemon.await_output("cannot tidy the state folder");
    sandbox.next("exit", "tick");
    assert!(!runs_in_history(&sandbox, "tick").is_empty(), "the log alone answers");
    let turn = fs::File::open(sandbox.path("state/history.lock")).unwrap();
    turn.lock().unwrap();
    (0..3).for_each(|_| drop(sandbox.next("exit", "tick")));
    sandbox.run(&["status", "--health"]).expect(0);
}

#[test]
fn readers_that_all_find_the_database_damaged_agree() {
    let sandbox = Sandbox::new();
    let runs = log_runs(&sandbox, "tick", days_ago(1), (500, 1), 0);
    sandbox.write("state/history.db", &"garbage ".repeat(1000));
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(runs_in_history(&sandbox, "tick"), runs));
        }
    });
}

#[test]
fn a_reader_that_stalls_keeps_no_other_waiting() {
    let sandbox = Sandbox::new();
    log_runs(&sandbox, "tick", days_ago(1), (3000, 1), 0);
    let _pager = sandbox.spawn(&mut sandbox.shell("solocron history --since 2d | { head -1 >first; sleep 600; }"));
    eventually("the first line", || !sandbox.read("first").is_empty());
    assert!(fs::File::open(sandbox.path("state/history.lock")).unwrap().try_lock().is_ok());
}

#[test]
fn history_is_complete_on_a_full_disk_and_on_a_read_only_one() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::new();
    log_runs(&sandbox, "tick", days_ago(3), (200, 1), 0);
    sandbox.run(&["history"]).expect(0);
    log_runs(&sandbox, "tick", days_ago(2), (300, 1), 0);
    let script = "mv state old && mkdir state && mount -t tmpfs -o size=2m none state && cp -r old/* state || exit
                  cat /dev/zero >state/filler 2>/dev/null; solocron history --since 9d | wc -l
                  mount -o remount,ro state; solocron history --since 9d | wc -l";
    let ran = Ran::of(sandbox.program("unshare").args(["--mount", "sh", "-c", script])).expect(0);
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("1000\n1000\n", ""));
}

#[test]
fn root_leaves_no_file_in_another_users_state_folder() {
    if !as_root() {
        return;
    }
    let sandbox = morning();
    let ran = Ran::of(&mut sandbox.shell("chown -R nobody state && solocron history -n 1 && find state -user root"));
    assert_eq!(ran.expect(0).stdout.lines().count(), 1);
}

/// `SOLOCRON_TEST_EVENTS=1000000` makes it the size that the docs speak of.
#[test]
fn a_question_reads_a_small_part_of_a_large_history() {
    let events: i64 = std::env::var("SOLOCRON_TEST_EVENTS").map_or(40_000, |count| count.parse().unwrap());
    let table = "[jobs.tick]\nschedule = \"* * * * * *\"\ncommand = \"true\"\n[jobs.monthly]\nschedule = \"@monthly\"\ncommand = \"true\"";
    let sandbox = Sandbox::with_table(table);
    log_runs(&sandbox, "monthly", days_ago(20), (1, 0), 10);
    let runs = log_runs(&sandbox, "tick", days_ago(10), (events / 2, 1), 0);
    sandbox.run(&["tidy"]).expect(0);
    assert!(size_of(&sandbox.path("state/history.db")) > 10_000_000);
    let middle = format!("why tick --at @{}", days_ago(10).as_second() + events / 4);
    let by_id = format!("logs tick --run {}", runs[7]);
    let bytes_read = |question: &str| {
        // A shell's counters include those of the children that it has waited for.
        let io = Ran::of(&mut sandbox.shell(&format!("solocron {question} >/dev/null; grep rchar /proc/$$/io"))).stdout;
        io.trim().strip_prefix("rchar: ").unwrap().parse::<i64>().unwrap()
    };
    for question in ["history", "history monthly", "history --failed --skipped", "history tick --skipped --since 30d"]
        .into_iter()
        .chain(["history nothing", "logs monthly", "logs tick", "why monthly", "why tick", &middle, &by_id])
    {
        // `why` also reads what `status` does: the recent log, and /proc, whose size varies from one look to the next.
        let most = if question.starts_with("why") { bytes_read("status") + 1_500_000 } else { 400_000 };
        assert!(bytes_read(question) < most, "{question}");
    }
}

//! Each slot once and each slot accounted for, through crashes, restarts and shutdowns.

use std::fs;

use solocron::sys::proc::Process;

use crate::*;

pub fn await_seconds(seconds: i64) {
    let until = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds);
    eventually("slots to pass", || jiff::Timestamp::now() > until);
}

#[test]
fn through_restarts_no_slot_is_early_repeated_or_lost() {
    let sandbox = Sandbox::with_table(&every_second("echo $SOLOCRON_SLOT $(date -u +%FT%T.%NZ) >>slots", ""));
    for down in [0, 0, 3, 0] {
        let mut daemon = sandbox.daemon();
        sandbox.next("exit", "job");
        assert_eq!(daemon.stop(), 0);
        await_seconds(down);
    }
    assert_each_slot_once(&sandbox);
    assert!(sandbox.first("missed", "job")["count"].as_u64() >= Some(1));
    let lines = sandbox.lines("slots");
    let times: Vec<Vec<jiff::Timestamp>> =
        lines.iter().map(|line| line.split(' ').map(|time| time.parse().unwrap()).collect()).collect();
    assert!(times.iter().all(|pair| pair[0] <= pair[1]) && times.is_sorted_by(|a, b| a[0] < b[0]), "{lines:?}");
}

#[test]
fn a_slot_that_a_lost_ledger_offers_again_is_skipped_as_claimed() {
    let sandbox =
        Sandbox::with_table(&on_request("echo $SOLOCRON_SLOT >>slots", "schedule = '@every 1d'\ncatch_up = '2d'"));
    sandbox.daemon().kill();
    let mut ledger: Value = serde_json::from_str(&sandbox.read("state/ledger.json")).unwrap();
    ledger["ledger"]["accounts"]["job"]["slots"]["through"] =
        (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(24)).to_string().into();
    for event in ["exit", "skip"] {
        sandbox.write("state/ledger.json", &ledger.to_string());
        let _ = fs::remove_dir_all(sandbox.path("state/log"));
        let _daemon = sandbox.daemon();
        sandbox.first(event, "job");
    }
    assert_eq!((&sandbox.first("skip", "job")["reason"], sandbox.lines("slots").len()), (&"claimed".into(), 1));
}

#[test]
fn a_run_outlives_its_daemon_with_its_output_its_timeout_and_its_true_status() {
    let sandbox = Sandbox::with_table(
        "[defaults]\ndirectory = '.'\n[jobs.job]\nschedule = '@reboot'\ncommand = './work; echo afterwards; exit 7'\n\
         [jobs.slow]\nschedule = '@reboot'\ncommand = 'sleep 600'\ntimeout = '5s'",
    );
    let mut daemon = sandbox.daemon();
    let run = sandbox.first("start", "job")["run"].as_str().unwrap().to_owned();
    sandbox.first("start", "slow");
    daemon.kill();
    sandbox.release();
    assert_eq!(sandbox.first("exit", "job")["code"], 7);
    assert_eq!(sandbox.first("exit", "slow")["outcome"], "timeout");
    assert!(sandbox.read(&format!("state/output/{run}")).ends_with("afterwards\n"));

    let mut daemon = sandbox.daemon();
    assert_eq!(sandbox.run(&["status", "job", "--json"]).json()[0]["last_exit"]["code"], 7);
    assert_eq!(daemon.stop(), 0);
    assert_eq!(sandbox.events().len(), 4, "a restart is no reboot");
}

#[test]
fn the_next_daemon_follows_a_run_again() {
    let sandbox = Sandbox::with_table(&on_request("{dir}/work; echo afterwards", "schedule = '@reboot'"));
    let mut daemon = sandbox.daemon();
    sandbox.entered(1);
    daemon.kill();
    let daemon = sandbox.daemon();
    eventually("the runner to attach", || {
        fs::read_dir(format!("/proc/{}/fd", sandbox.first("start", "job")["runner"]["pid"]))
            .unwrap()
            .flatten()
            .any(|fd| fs::read_link(fd.path()).is_ok_and(|target| target.to_string_lossy().starts_with("socket:")))
    });
    sandbox.release();
    daemon.await_output("stdout: afterwards");
    daemon.await_output("exit   job  success");
}

#[test]
fn retries_keep_the_lock_and_the_key_and_double_their_delay() {
    let command = "echo $SOLOCRON_ATTEMPT $SOLOCRON_IDEMPOTENCY_KEY; [ $SOLOCRON_ATTEMPT = 3 ] || { [ $SOLOCRON_ATTEMPT = 1 ] && exit 3; exec sleep 600; }";
    let sandbox = Sandbox::with_table(&on_request(command, "retries = 5\nretry_delay = '100ms'\ntimeout = '3s'"));
    let mut run = sandbox.start(&["run", "job"]);
    sandbox.first("start", "job");
    // A blocked flock takes the lock in the first instant that it is free.
    let seen =
        Ran::of(&mut sandbox.shell("flock state/locks/job.lock sh -c 'cat state/log/events.* | grep -c \\\"exit\\\"'"))
            .stdout;
    assert_eq!((run.wait(), seen.as_str()), (0, "3\n"));
    let exits: Vec<String> =
        sandbox.all("exit", "job").iter().map(|exit| format!("{} {}", exit["outcome"], exit["retry_in_ms"])).collect();
    assert_eq!(exits, ["\"failure\" 100", "\"timeout\" 200", "\"success\" null"]);
    let key = format!("job:{}", sandbox.first("start", "job")["run"].as_str().unwrap());
    assert!((1..=3).all(|attempt| run.output().contains(&format!("{attempt} {key}\n"))), "{}", run.output());
}

#[test]
fn a_stopping_daemon_lets_runs_finish_leaves_the_queue_owed_and_stops_the_rest() {
    let sandbox = Sandbox::with_table(&format!(
        "{}[jobs.endless]\nschedule = '@reboot'\ncommand = 'sleep 600'\nshutdown_wait = '100ms'",
        every_second("{dir}/work", "overlap = 'queue'\nshutdown_wait = 'forever'")
    ));
    let mut daemon = sandbox.daemon();
    sandbox.first("queue", "job");
    daemon.signal(Signal::SIGINT);
    let cut_short = sandbox.first("exit", "endless");
    assert_eq!((&cut_short["outcome"], &cut_short["shutdown"]), (&"stopped".into(), &true.into()));
    sandbox.release();
    assert_eq!(daemon.wait(), 0);
    assert_eq!((&sandbox.first("exit", "job")["outcome"], sandbox.lines("entered").len()), (&"success".into(), 1));
    assert!(sandbox.all("skip", "job").iter().all(|skip| skip["reason"] != "shutdown"));
    assert_eq!(sandbox.run(&["status", "job", "--json"]).stdout.matches(r#""for":"daemon""#).count(), 1);
    eventually("no process to be left", || sandbox.processes().is_empty());
}

#[test]
fn a_second_signal_skips_the_wait() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work", "shutdown_wait = 'forever'"));
    let mut daemon = sandbox.daemon();
    sandbox.entered(1);
    daemon.signal(Signal::SIGQUIT);
    daemon.await_output("waiting for 1 run");
    assert_eq!((daemon.stop(), &sandbox.first("exit", "job")["outcome"]), (0, &"stopped".into()));
}

#[test]
fn a_pause_survives_a_restart_and_ends_by_resume_or_by_itself() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    sandbox.run(&["pause", "job"]).expect(0);
    for _ in 0..2 {
        let _daemon = sandbox.daemon();
        assert_eq!(sandbox.next("skip", "job")["reason"], "paused");
    }
    let _daemon = sandbox.daemon();
    assert!(sandbox.all("start", "job").is_empty());
    assert_eq!(sandbox.run(&["status", "--json"]).json()[0]["state"], "paused");
    sandbox.run(&["resume", "--all"]).expect(0);
    sandbox.first("exit", "job");
    sandbox.run(&["pause", "job", "--for", "2s"]).expect(0);
    let skipped = time(&sandbox.next("skip", "job")["slot"]);
    eventually("a later start", || sandbox.all("start", "job").iter().any(|start| time(&start["slot"]) > skipped));
}

#[test]
fn a_pause_is_named_as_the_reason_when_it_ends_a_wait_for_an_outside_holder() {
    let keys = "overlap = 'queue'\nlock_file = '{dir}/job.lock'";
    let sandbox = Sandbox::with_table(&format!("[jobs.job]\nschedule = '@reboot'\ncommand = 'true'\n{keys}"));
    let holder = std::fs::File::create(sandbox.path("job.lock")).unwrap();
    holder.lock().unwrap();
    let _daemon = sandbox.daemon();
    sandbox.first("queue", "job");
    eventually("the daemon to know of the wait", || sandbox.run(&["status", "--json"]).json()[0]["queued"] == 1);
    sandbox.run(&["pause", "job"]).expect(0);
    assert_eq!(sandbox.first("skip", "job")["reason"], "paused");
}

#[test]
fn a_prestarted_runner_holds_nothing_and_goes_with_its_daemon() {
    let sandbox = Sandbox::with_table("[jobs.job]\nschedule = '*/4 * * * * *'\ncommand = 'true'\n");
    let mut daemon = sandbox.daemon();
    // A job's first run makes its lock file.
    sandbox.first("exit", "job");
    let server = stalls::fork_server(&daemon);
    let runner = || Process::descendants(server, &[]).into_iter().next();
    // Freezing the daemon keeps a runner waiting.
    let prestarted = until("a prestarted runner", || {
        daemon.signal(Signal::SIGCONT);
        eventually("the last run's runner to go", || runner().is_none());
        let starts = sandbox.all("start", "job").len();
        // It is started only a few ms ahead of the slot.
        let found = (0..10_000).find_map(|_| {
            std::thread::sleep(std::time::Duration::from_micros(500));
            runner()
        })?;
        daemon.signal(Signal::SIGSTOP);
        await_seconds(2);
        (found.id.is_alive() && sandbox.all("start", "job").len() == starts).then_some(found)
    });
    let events = sandbox.events().len();
    Ran::of(&mut sandbox.shell("for lock in state/locks/*; do flock -n $lock true || exit; done")).expect(0);
    daemon.kill();
    eventually("the runner to go", || !prestarted.id.is_alive());
    assert_eq!(sandbox.events().len(), events);
}

#[test]
fn preparing_a_new_lock_ahead_of_its_slot_does_not_hide_the_holder_of_a_deleted_file() {
    let sandbox = Sandbox::with_table(&every_second("true", "lock_file = 'job.lock'"));
    let holder = std::fs::File::create(sandbox.path("job.lock")).unwrap();
    holder.lock().unwrap();
    std::fs::remove_file(sandbox.path("job.lock")).unwrap();
    let _daemon = sandbox.daemon();
    assert_eq!(pid(&sandbox.nth(2, "skip", "job")["holder"]["pid"]), std::process::id() as i32);
    assert!(sandbox.all("start", "job").is_empty());
    drop(holder);
    sandbox.first("start", "job");
}

#[test]
fn a_plain_command_runs_once_for_each_start_and_never_while_its_runner_waits_for_the_slot() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work 0", "shutdown_wait = 'forever'"));
    let mut daemon = sandbox.daemon();
    sandbox.nth(3, "exit", "job");
    assert_eq!(daemon.stop(), 0);
    assert_eq!(
        sandbox.lines("entered"),
        sandbox.all("start", "job").iter().map(|start| start["pid"].to_string()).collect::<Vec<_>>()
    );
}

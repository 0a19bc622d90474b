//! Never two at once on a host. The job is its own witness, and each scenario is shown to fail under `overlap = "allow"`.

use std::fs;

use crate::*;

/// Runs a scenario guarded and unguarded. It must leave one copy of `work` running, and return the daemon if it has one.
fn never_overlaps(command: &str, keys: &str, scenario: impl Fn(&Sandbox, &str) -> Background) {
    for policy in ["skip", "allow"] {
        let keys = format!("overlap = '{policy}'\n{keys}");
        let sandbox = Sandbox::with_table(&every_second(command, &keys));
        let _daemon = scenario(&sandbox, &keys);
        if policy == "allow" {
            eventually("the witness to see an overlap", || sandbox.overlaps() > 0);
            continue;
        }
        let skips = || {
            sandbox.events().iter().filter(|event| event["reason"] == "busy" && event["trigger"] == "schedule").count()
        };
        let before = skips();
        eventually("two more slots", || skips() >= before + 2 || sandbox.overlaps() > 0);
        assert_eq!((sandbox.overlaps(), sandbox.lines("entered").len()), (0, 1));
        sandbox.release();
        sandbox.entered(2);
        assert_eq!(sandbox.overlaps(), 0);
    }
}

fn running(sandbox: &Sandbox) -> (Background, i32) {
    let daemon = sandbox.daemon();
    sandbox.entered(1);
    (daemon, pid(&sandbox.first("start", "job")["runner"]["pid"]))
}

#[test]
fn a_run_that_outlasts_its_interval() {
    never_overlaps("{dir}/work", "", |sandbox, _| running(sandbox).0);
}

#[test]
fn with_the_registry_alone_and_through_a_restart() {
    never_overlaps("{dir}/work", "lock_file = false", |sandbox, _| {
        running(sandbox).0.kill();
        assert!(!sandbox.path("state/locks/job.lock").exists());
        sandbox.daemon()
    });
}

#[test]
fn a_slot_that_meets_a_manual_run_a_lock_or_a_flock() {
    for first in ["solocron run job", "solocron lock job -- ./work", "flock shared.lock ./work"] {
        let keys = if first.starts_with("flock") { "lock_file = 'shared.lock'" } else { "" };
        never_overlaps("{dir}/work", keys, |sandbox, _| {
            Ran::of(&mut sandbox.shell(&format!("{first} >/dev/null 2>&1 &"))).expect(0);
            sandbox.entered(1);
            sandbox.daemon()
        });
    }
}

#[test]
fn a_manual_run_a_lock_and_a_flock_that_meet_a_scheduled_run() {
    for (policy, codes) in [("skip", [75, 75, 1]), ("allow", [0, 0, 0])] {
        let sandbox = Sandbox::with_table(&every_second(
            "{dir}/work $([ -n \"$SOLOCRON_SLOT\" ] || echo 0)",
            &format!("overlap = '{policy}'"),
        ));
        let _daemon = running(&sandbox);
        fs::create_dir_all(sandbox.path("state/locks")).unwrap();
        for (second, code) in
            ["solocron run job", "solocron lock job -- ./work 0", "flock -n state/locks/job.lock ./work 0"]
                .into_iter()
                .zip(codes)
        {
            Ran::of(&mut sandbox.shell(second)).expect(code);
        }
        assert_eq!(sandbox.overlaps() >= 3, policy == "allow");
        assert_eq!(sandbox.lines("entered").len() == 1, policy == "skip");
    }
}

#[test]
fn two_hundred_contenders_at_once_give_one_winner() {
    for (policy, winners) in [("skip", 1), ("allow", 200)] {
        let sandbox = Sandbox::with_table(&on_request(
            if winners == 1 { "{dir}/work" } else { "{dir}/work 2" },
            &format!("overlap = '{policy}'"),
        ));
        // Each contender blocks on the gate, and one unlock frees them all.
        let gate = fs::File::create(sandbox.path("gate")).unwrap();
        gate.lock().unwrap();
        let contend =
            |index| if index % 2 == 0 || winners > 1 { "solocron run job" } else { "solocron lock job -- ./work" };
        let mut contenders: Vec<_> = (0..200)
            .map(|index| sandbox.spawn(&mut sandbox.shell(&format!("flock -s gate true; exec {}", contend(index)))))
            .collect();
        gate.unlock().unwrap();
        eventually("every contender", || sandbox.all("skip", "job").len() + sandbox.lines("entered").len() == 200);
        sandbox.release();
        let codes: Vec<i32> = contenders.iter_mut().map(Background::wait).collect();
        assert_eq!([0, 75].map(|code| codes.iter().filter(|found| **found == code).count()), [winners, 200 - winners]);
        assert_eq!(sandbox.overlaps() == 0, winners == 1);
    }
}

#[test]
fn the_daemon_is_killed_mid_run() {
    never_overlaps("{dir}/work", "", |sandbox, _| {
        running(sandbox).0.kill();
        sandbox.daemon()
    });
}

#[test]
fn the_daemon_is_upgraded_and_restarted_mid_run() {
    never_overlaps("{dir}/work", "", |sandbox, _| {
        let install = || Ran::of(sandbox.program("install").args([SOLOCRON, "solocron"])).expect(0);
        let start = || sandbox.daemon_from(sandbox.program("./solocron").args(["daemon", "--detach-runs"]));
        install();
        let mut old = start();
        install();
        sandbox.entered(1);
        assert_eq!(old.stop(), 0);
        start()
    });
}

/// A command that closes every descriptor, as Python's subprocess and sudo do, leaves only its environment as witness.
const CLOSING: &str = "bash -c 'exec 256<&-; exec {dir}/work >/dev/null 2>&1'";

#[test]
fn the_runner_is_killed() {
    for command in ["{dir}/work", CLOSING, "env -i PATH=/usr/bin:/bin {dir}/work"] {
        never_overlaps(command, "", |sandbox, _| {
            let (daemon, runner) = running(sandbox);
            signal(runner, Signal::SIGKILL);
            eventually("the loss", || sandbox.all("exit", "job").iter().any(|exit| exit["outcome"] == "lost"));
            daemon
        });
    }
}

#[test]
fn the_daemon_and_the_runner_are_both_killed() {
    for (command, keys) in
        [("{dir}/work", ""), (CLOSING, ""), (CLOSING, "background = 'detach'"), (CLOSING, "lock_file = false")]
    {
        let command = if keys.contains("detach") { format!("exec {command}") } else { command.to_owned() };
        never_overlaps(&command, keys, |sandbox, keys| {
            let (mut daemon, runner) = running(sandbox);
            daemon.kill();
            signal(runner, Signal::SIGKILL);
            eventually("the runner to die", || !is_alive(runner));
            if !keys.contains("allow") {
                sandbox.run(&["run", "job"]).expect(75);
            }
            sandbox.daemon()
        });
    }
}

#[test]
fn the_command_puts_its_work_in_the_background() {
    for command in [
        "{dir}/work &",
        "nohup {dir}/work >/dev/null 2>&1 &",
        "setsid -f {dir}/work",
        "( ( {dir}/work & ) & ) &",
        "setsid -f env -i PATH=/usr/bin:/bin bash -c 'exec 256<&- <&- >&- 2>&-; exec {dir}/work'",
    ] {
        never_overlaps(command, "", |sandbox, keys| {
            let (daemon, _) = running(sandbox);
            if !keys.contains("allow") {
                daemon.await_output("see `background`");
            }
            daemon
        });
    }
}

#[test]
fn the_lock_file_is_deleted_mid_run() {
    never_overlaps("{dir}/work", "lock_file = 'job.lock'", |sandbox, keys| {
        running(sandbox).0.kill();
        let _ = fs::remove_file(sandbox.path("job.lock"));
        if !keys.contains("allow") {
            sandbox.run(&["lock", "./job.lock", "--", "./work", "0"]).expect(75);
        }
        sandbox.daemon()
    });
}

#[test]
fn the_file_that_a_flock_holds_is_deleted() {
    never_overlaps("{dir}/work", "lock_file = 'job.lock'", |sandbox, _| {
        Ran::of(&mut sandbox.shell("flock job.lock ./work >/dev/null 2>&1 &")).expect(0);
        sandbox.entered(1);
        fs::remove_file(sandbox.path("job.lock")).unwrap();
        sandbox.daemon()
    });
}

#[test]
fn the_state_folder_is_deleted_mid_run_and_the_daemon_restarted() {
    for (command, kill_runner) in [("{dir}/work", false), (CLOSING, true)] {
        never_overlaps(command, "", |sandbox, _| {
            let (mut daemon, runner) = running(sandbox);
            daemon.kill();
            if kill_runner {
                signal(runner, Signal::SIGKILL);
            }
            eventually("the folder to go", || fs::remove_dir_all(sandbox.path("state")).is_ok());
            sandbox.daemon()
        });
    }
}

#[test]
fn a_reload_changes_removes_re_adds_or_renames_the_running_job() {
    for edit in ["change", "re-add", "rename"] {
        never_overlaps("{dir}/work", "", |sandbox, keys| {
            let (daemon, _) = running(sandbox);
            let tables = match edit {
                "change" => vec![every_second("true; {dir}/work", &format!("{keys}\nlock = 'another'"))],
                "re-add" => vec![String::new(), every_second("{dir}/work", keys)],
                _ => vec![every_second("{dir}/work", keys).replace("jobs.job", "jobs.renamed")],
            };
            for table in tables {
                sandbox.table(&table);
                sandbox.run(&["reload"]).expect(0);
            }
            daemon
        });
    }
}

#[test]
fn jobs_that_share_a_lock_queue_first_in_first_out() {
    let job = |name| format!("[jobs.{name}]\ncommand = '{{dir}}/work'\nlock = 'shared'\n");
    let sandbox = Sandbox::with_table(&["a", "b", "c"].map(job).concat());
    let _daemon = sandbox.daemon();
    let _first = sandbox.start(&["run", "b"]);
    sandbox.entered(1);
    let mut waiting =
        ["c", "a"].map(|name| (sandbox.start(&["run", name, "--wait", "5m"]), sandbox.first("queue", name)));
    assert_eq!((&waiting[1].1["position"], &waiting[1].1["holder"]["job"]), (&2.into(), &"b".into()));
    sandbox.release();
    assert_eq!(waiting.each_mut().map(|(run, _)| run.wait()), [0, 0]);
    let starts: Vec<Value> = sandbox
        .events()
        .into_iter()
        .filter(|event| event["event"] == "start")
        .map(|event| event["job"].clone())
        .collect();
    assert_eq!((starts, sandbox.overlaps()), (vec!["b".into(), "c".into(), "a".into()], 0));
}

#[test]
fn a_queue_behind_an_outsider_is_limited_in_length_and_time_and_then_runs() {
    let sandbox = Sandbox::with_table(&every_second(
        "{dir}/work 0",
        "overlap = 'queue'\nqueue_timeout = '3500ms'\nlock_file = 'job.lock'",
    ));
    let _outsider = sandbox.spawn(&mut sandbox.shell("exec flock job.lock ./work"));
    sandbox.entered(1);
    let _daemon = sandbox.daemon();
    assert_eq!(sandbox.first("queue", "job")["holder"]["program"], "work");
    for reason in ["queue_full", "queue_timeout"] {
        eventually(reason, || sandbox.all("skip", "job").iter().any(|skip| skip["reason"] == reason));
    }
    sandbox.release();
    sandbox.entered(2);
    assert_eq!(sandbox.overlaps(), 0);
}

#[test]
fn replace_ends_the_old_run_before_the_new_one_starts() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work", "overlap = 'replace'"));
    let _daemon = sandbox.daemon();
    sandbox.entered(3);
    assert_eq!((&sandbox.first("exit", "job")["outcome"], sandbox.overlaps()), (&"stopped".into(), 0));
}

#[test]
fn a_copy_started_by_hand_is_found_by_its_pid_file_or_command_line() {
    for keys in ["unless_pidfile = 'job.pid'", "unless_process = '{dir}/wor[k]'"] {
        never_overlaps("{dir}/work", keys, |sandbox, _| {
            Ran::of(&mut sandbox.shell("{dir}/work >/dev/null 2>&1 & printf '\\357\\273\\277 %s\\r\\n' $! >job.pid"))
                .expect(0);
            sandbox.entered(1);
            sandbox.daemon()
        });
    }
}

#[test]
fn editing_its_crontab_line_starts_no_second_copy_of_a_running_job() {
    for (keys, overlaps) in [("", false), ("# solocron: overlap = 'allow'", true)] {
        let sandbox = Sandbox::new();
        let save = |command: &str| sandbox.write("crontab", &format!("{keys}\n* * * * * * * {command}\n"));
        save("exec {dir}/work");
        let daemon =
            sandbox.daemon_from(&mut sandbox.solocron(&["daemon", "--crontab", "crontab", "--dialect", "supercronic"]));
        sandbox.entered(1);
        save("cd / && nice {dir}/work >/dev/null");
        daemon.await_output("removed work-");
        let count = |kind: &str| sandbox.events().iter().filter(|event| event["event"] == kind).count();
        let before = count("skip");
        eventually("two more slots", || count("skip") >= before + 2 || sandbox.overlaps() > 0);
        assert_eq!(sandbox.overlaps() > 0, overlaps);
    }
}

//! Never stuck.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use crate::*;

/// Leaves two processes that ignore TERM, one of them in another session, and notes their PIDs.
const STUBBORN: &str = "trap '' TERM; setsid sh -c 'echo $$ >>{dir}/entered; exec sleep 600' & {dir}/work";

fn all_gone(sandbox: &Sandbox) -> bool {
    sandbox.lines("entered").iter().all(|pid| !is_alive(pid.parse().unwrap()))
}

#[test]
fn after_the_job_is_killed_the_next_slot_runs() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work", ""));
    let _daemon = sandbox.daemon();
    signal(sandbox.entered(1), Signal::SIGKILL);
    sandbox.entered(2);
    let exit = sandbox.first("exit", "job");
    assert_eq!((&exit["outcome"], &exit["signal"]), (&"failure".into(), &9.into()));
}

#[test]
fn after_everything_dies_at_once_the_next_slot_runs_and_the_run_is_logged_lost() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work", ""));
    let mut daemon = sandbox.daemon();
    sandbox.entered(1);
    let start = sandbox.first("start", "job");
    daemon.kill();
    signal(pid(&start["runner"]["pid"]), Signal::SIGKILL);
    eventually("all to die", || {
        sandbox.processes().iter().filter(|process| process.id.signal(Signal::SIGKILL)).count() == 0
    });
    // The runner's PID now belongs to another process: this one.
    let record = fs::read_dir(sandbox.path("state/records"))
        .unwrap()
        .flatten()
        .find(|entry| entry.file_name().len() == 16)
        .unwrap()
        .path();
    let text = fs::read_to_string(&record).unwrap();
    let reused =
        text.replace(&format!("\"pid\":{}", start["runner"]["pid"]), &format!("\"pid\":{}", std::process::id()));
    assert_ne!(text, reused);
    fs::write(record, reused).unwrap();
    let _daemon = sandbox.daemon();
    sandbox.entered(2);
    let exit = sandbox.first("exit", "job");
    assert_eq!((&exit["outcome"], &exit["run"]), (&"lost".into(), &start["run"]));
}

#[test]
fn a_timeout_ends_every_process_of_the_run() {
    let sandbox = Sandbox::with_table(&on_request(STUBBORN, "timeout = '3s'\nkill_after = '200ms'"));
    sandbox.run(&["run", "job"]).expect(124);
    assert!(sandbox.lines("entered").len() == 2 && all_gone(&sandbox));
    let exit = sandbox.first("exit", "job");
    assert_eq!((&exit["outcome"], &exit["signal"]), (&"timeout".into(), &9.into()));
}

#[test]
fn stop_ends_every_process_with_the_daemon_up_or_down_and_the_runner_alive_or_not() {
    for (daemon_up, runner_alive) in [(true, true), (false, true), (true, false), (false, false)] {
        let sandbox = Sandbox::with_table(&on_request(STUBBORN, "kill_after = '200ms'"));
        let daemon = daemon_up.then(|| sandbox.daemon());
        let _run = sandbox.start(&["run", "job"]);
        sandbox.entered(2);
        let runner = pid(&sandbox.first("start", "job")["runner"]["pid"]);
        if !runner_alive {
            signal(runner, Signal::SIGKILL);
            eventually("the runner to die", || !is_alive(runner));
            daemon.iter().for_each(|daemon| daemon.await_output("lost"));
        }
        assert_eq!(sandbox.run(&["status", "job", "--json"]).json()[0]["state"], "running");
        assert_eq!(sandbox.run(&["stop", "job"]).expect(0).stdout, "stopped 1 run\n");
        assert!(all_gone(&sandbox), "daemon up: {daemon_up}, runner alive: {runner_alive}");
    }
}

#[test]
fn the_timeout_still_fires_when_the_runner_has_been_killed() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work", "timeout = '4s'"));
    let _daemon = sandbox.daemon();
    let work = sandbox.entered(1);
    signal(pid(&sandbox.first("start", "job")["runner"]["pid"]), Signal::SIGKILL);
    sandbox.entered(2);
    assert!(!is_alive(work) && sandbox.overlaps() == 0);
}

#[test]
fn a_process_that_cannot_be_ended_keeps_the_lock_and_is_named() {
    if !as_root() {
        return;
    }
    // Root without the right to signal other users is in the position of a user whose job has called sudo.
    let sandbox = Sandbox::with_table(&on_request("setpriv --reuid=65534 sleep 600", "kill_after = '100ms'"));
    let run = sandbox.spawn(sandbox.program("setpriv").args([
        "--bounding-set=-kill",
        "--inh-caps=-kill",
        SOLOCRON,
        "run",
        "job",
    ]));
    let stuck = pid(&sandbox.first("start", "job")["pid"]);
    eventually("the change of user", || {
        sandbox.processes().iter().any(|process| process.id.pid == stuck && process.name == "sleep")
    });
    run.signal(Signal::SIGTERM);
    run.await_output(&format!("pid={stuck} (sleep) could not be ended"));
    assert!(sandbox.run(&["run", "job"]).expect(75).stderr.contains(&format!("pid={stuck}")));
}

#[test]
fn background_kill_ends_what_is_left_and_detach_frees_the_lock_and_keeps_reading() {
    let sandbox = Sandbox::with_table(&on_request(
        "{dir}/work & until [ -s entered ]; do sleep 0.05; done",
        "background = 'kill'",
    ));
    sandbox.run(&["run", "job"]).expect(0);
    assert!(all_gone(&sandbox));

    for daemon_up in [false, true] {
        let sandbox = Sandbox::with_table(&on_request(
            "( {dir}/work; echo late; echo late; touch survived ) &",
            "background = 'detach'",
        ));
        let _daemon = daemon_up.then(|| sandbox.daemon());
        sandbox.run(&["run", "job"]).expect(0);
        assert!(sandbox.first("exit", "job")["detached"].as_u64() >= Some(1));
        Ran::of(&mut sandbox.shell("flock -n state/locks/job.lock true")).expect(0);
        fs::remove_dir_all(sandbox.path("state/records")).unwrap();
        sandbox.run(&["lock", "job", "--", "true"]).expect(0);
        sandbox.release();
        eventually("the detached process to finish", || sandbox.path("survived").exists());
    }
}

#[test]
fn three_busy_skips_in_a_row_are_an_error_in_the_log_and_in_status_until_the_job_runs() {
    let sandbox = Sandbox::with_table(&every_second("true", "lock_file = 'job.lock'"));
    let outsider = sandbox.spawn(&mut sandbox.shell("exec flock job.lock ./work"));
    sandbox.entered(1);
    let mut daemon = sandbox.daemon();
    daemon.await_output("error  job  skipped 3 times in a row");
    let holder = &sandbox.first("skip", "job")["holder"];
    assert_eq!((pid(&holder["pid"]), &holder["program"]), (outsider.pid(), &"work".into()));
    assert!(time(&holder["since"]) < time(&sandbox.first("skip", "job")["time"]));
    daemon.kill();
    assert!(sandbox.run(&["status"]).stdout.contains("times in a row"));
    sandbox.release();
    let _daemon = sandbox.daemon();
    sandbox.first("exit", "job");
    assert!(!sandbox.run(&["status"]).stdout.contains("times in a row"));
}

#[test]
fn a_lock_that_cannot_be_used_is_an_error_naming_path_user_and_cause() {
    let sandbox = Sandbox::with_table(&every_second("{dir}/work 0", "lock_file = 'work/job.lock'"));
    let daemon = sandbox.daemon();
    daemon.await_output("error  job  did not run");
    let skip = sandbox.first("skip", "job");
    let user = solocron::sys::user::name_of(solocron::sys::user::uid());
    assert_eq!(skip["reason"], "lock_error");
    assert!(
        skip["error"]
            .as_str()
            .unwrap()
            .starts_with(&sandbox.fill(&format!("cannot lock {{dir}}/work/job.lock as user {user}: Not a directory"))),
        "{skip}"
    );
    sandbox.run(&["run", "job"]).expect(125);
    assert!(sandbox.run(&["status"]).stdout.contains("Not a directory") && sandbox.lines("entered").is_empty());
}

#[test]
fn a_lock_file_is_left_as_it_was_and_a_missing_folder_is_made() {
    let sandbox = Sandbox::new();
    let before = (sandbox.read("work"), fs::metadata(sandbox.path("work")).unwrap().modified().unwrap());
    sandbox.run(&["lock", "./work", "--", "./work", "0"]).expect(0);
    assert_eq!((sandbox.read("work"), fs::metadata(sandbox.path("work")).unwrap().modified().unwrap()), before);
    sandbox.run(&["lock", "new/folder/x.lock", "--", "true"]).expect(0);
    assert!(sandbox.path("new/folder/x.lock").exists());
}

#[test]
fn another_users_lock_file_works_and_its_holder_is_named() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::new();
    let holder = sandbox.spawn(&mut sandbox.shell("umask 022; exec solocron lock ./shared.lock -- ./work"));
    sandbox.entered(1);
    let contend = || Ran::of(&mut as_nobody(&sandbox, &["lock", "./shared.lock", "--", "true"]));
    assert!(contend().expect(75).stderr.contains(&format!("pid={}", holder.pid())));
    sandbox.release();
    eventually("the lock", || contend().code == 0);
    fs::set_permissions(sandbox.path("shared.lock"), fs::Permissions::from_mode(0o600)).unwrap();
    assert!(contend().expect(125).stderr.contains("Permission denied"));
}

#[test]
fn another_user_can_neither_take_a_jobs_lock_nor_pose_as_its_run() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&on_request("echo $SOLOCRON_HOLDS", "unless_process = '^sleep 777'"));
    let marker = sandbox.run(&["run", "job"]).expect(0).stdout;
    let as_other =
        |text: &str| sandbox.shell(&format!("exec setpriv --reuid=65534 --regid=65534 --clear-groups {text}"));
    assert!(Ran::of(&mut as_other("flock -n state/locks/job.lock true")).stderr.contains("Permission denied"));
    let impostor = sandbox.spawn(as_other("sleep 777").env("SOLOCRON_HOLDS", marker.trim()).env("SOLOCRON_JOB", "job"));
    eventually("the impostor", || {
        sandbox.processes().iter().any(|process| process.id.pid == impostor.pid() && process.name == "sleep")
    });
    fs::remove_dir_all(sandbox.path("state")).unwrap();
    sandbox.run(&["run", "job"]).expect(0);
}

#[test]
fn a_stale_pid_file_a_reused_pid_and_solocrons_own_command_line_never_count() {
    let sandbox =
        Sandbox::with_table(&on_request("true", "unless_pidfile = 'job.pid'\nunless_process = '{dir}/tabl[e]'"));
    let run = || Ran::of(&mut sandbox.shell("solocron run job -c {dir}/table.toml; exit $?"));
    let _daemon = sandbox.daemon_from(&mut sandbox.solocron(&["daemon", "-c", "{dir}/table.toml"]));
    for text in ["", "4194303\n", "0", "-1"] {
        sandbox.write("job.pid", text);
        run().expect(0);
    }
    let path = sandbox.write("job.pid", &sandbox.spawn(&mut sandbox.shell("exit")).pid().to_string());
    run().expect(0);
    let bystander = sandbox.spawn(&mut sandbox.shell("exec sleep 600"));
    sandbox.write("job.pid", &bystander.pid().to_string());
    run().expect(75);
    File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(600)).unwrap();
    run().expect(0);
    sandbox.write("job.pid", "running");
    assert!(run().expect(125).stderr.contains("does not start with a process id"));
}

#[test]
fn a_job_that_takes_its_own_lock_does_not_block_itself() {
    let sandbox = Sandbox::with_table(&on_request("solocron lock --held job && solocron lock job -- echo inside", ""));
    let mut run = sandbox.solocron(&["run", "job", "--state-dir", "state"]);
    assert_eq!(Ran::of(run.env_remove("SOLOCRON_STATE_DIR")).expect(0).stdout, "inside\n");
    sandbox.table(&on_request("cd /; flock -n {dir}/job.lock true", "lock_file = 'job.lock'"));
    assert!(sandbox.run(&["check"]).expect(78).stderr.contains("flocks its own lock file"));
}

#[test]
fn what_a_finished_run_left_behind_is_not_taken_for_a_run_by_the_next_daemon() {
    // timeout(1) leads a process group, as a command does. The second case stands for `at`, which copies the environment.
    for (command, keys) in
        [("timeout 600 {dir}/work >/dev/null 2>&1 &", "background = 'detach'"), ("export -p >{dir}/saved", "")]
    {
        let sandbox = Sandbox::with_table(&on_request(command, keys));
        let mut daemon = sandbox.daemon();
        sandbox.run(&["run", "job"]).expect(0);
        let _handed_over = keys.is_empty().then(|| sandbox.spawn(&mut sandbox.shell(". ./saved; exec ./work")));
        let work = sandbox.entered(1);
        daemon.kill();
        signal(pid(&sandbox.first("start", "job")["runner"]["pid"]), Signal::SIGKILL);
        if !keys.is_empty() {
            fs::remove_dir_all(sandbox.path("state")).unwrap();
        }
        let mut daemon = sandbox.daemon();
        sandbox.run(&["run", "job"]).expect(0);
        assert!(daemon.stop() == 0 && is_alive(work));
    }
}

#[test]
fn survivors_are_stopped_although_their_environment_cannot_be_read() {
    let mut cases = vec![("env -i /bin/sh -c 'sleep 600 & sleep 600'", "", vec![])];
    if as_root() {
        // Docker's root lacks this capability.
        cases.push((
            "sleep 600 & sleep 600",
            "user = 65534",
            vec!["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"],
        ));
    }
    for (command, keys, wrapper) in cases {
        let sandbox = Sandbox::with_table(&on_request(
            &format!("exec sh -c \"{command}\""),
            &format!("schedule = '@reboot'\n{keys}"),
        ));
        let solocron = |args: &[&str]| {
            let mut command = sandbox.program("env");
            command.args(&wrapper).arg(SOLOCRON).args(args);
            command
        };
        let daemon = sandbox.daemon_from(&mut solocron(&["daemon"]));
        let sleeps = until("both", || {
            Some(sandbox.processes().into_iter().filter(|process| process.name == "sleep").collect::<Vec<_>>())
                .filter(|sleeps| sleeps.len() == 2)
        });
        eventually("the holder to be named", || {
            sandbox.run(&["run", "job"]).stderr.contains(&format!("pid={}", sandbox.first("start", "job")["pid"]))
        });
        signal(pid(&sandbox.first("start", "job")["runner"]["pid"]), Signal::SIGKILL);
        daemon.await_output("lost");
        fs::remove_file(sandbox.path("state/locks/job.lock")).unwrap();
        let refused = Ran::of(&mut solocron(&["lock", "job", "--", "true"]));
        let stopped = Ran::of(&mut solocron(&["stop", "job"]));
        let left = sleeps.iter().filter(|sleep| sleep.id.signal(Signal::SIGKILL)).count();
        assert_eq!((refused.code, stopped.stdout.as_str(), left), (75, "stopped 1 run\n", 0));
    }
}

#[test]
fn stop_finds_a_run_whose_log_has_been_deleted() {
    let sandbox = Sandbox::with_table(&on_request("{dir}/work", ""));
    let mut run = sandbox.start(&["run", "job"]);
    sandbox.entered(1);
    sandbox.first("start", "job");
    fs::remove_dir_all(sandbox.path("state")).unwrap();
    assert_eq!((sandbox.run(&["stop", "job"]).stdout.as_str(), run.wait()), ("stopped 1 run\n", 143));
}

#[test]
fn a_job_that_reads_its_own_output_cannot_hang_its_runner() {
    let sandbox = Sandbox::with_table(&on_request(
        "cat 3</proc/$$/fd/1 <&3 >/dev/null & while echo line; do :; done",
        "timeout = '1s'",
    ));
    sandbox.run(&["run", "job"]).expect(124);
}

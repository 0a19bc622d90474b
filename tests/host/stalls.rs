//! A timeout and `stop` take effect, and other jobs' slots start, whatever else is stalled or stopped.

use std::collections::HashSet;
use std::io::Write;

use nix::fcntl::{FcntlArg, fcntl};
use solocron::model::{FORK_SERVER_NAME, RUNNER_NAME};
use solocron::sys::proc::Process;

use crate::*;

/// Only KILL ends it, and it has output to save all the time.
const NOISY: &str = "trap '' TERM; while echo output; do sleep 0.05; done & exec {dir}/work";

/// Writes a table of [`TICK`] and `job`, which starts once, with the daemon.
fn one_long_run(sandbox: &Sandbox, keys: &str) {
    sandbox.table(&(on_request(NOISY, &format!("schedule = '@reboot'\nkill_after = '200ms'\n{keys}")) + TICK));
}

pub fn fork_server(daemon: &Background) -> i32 {
    // A runner has the same name for a moment, but another parent.
    let is_server = |process: &Process| process.name == FORK_SERVER_NAME && process.parent == daemon.pid();
    until("the fork server", || Process::descendants(daemon.pid(), &[]).into_iter().find(is_server)).id.pid
}

#[track_caller]
fn assert_outcome(sandbox: &Sandbox, job: &str, outcome: &str) {
    let exit = sandbox.first("exit", job);
    assert_eq!(exit["outcome"], outcome, "{exit}");
}

/// A timeout, and then `stop`, each end a run during the stall. The log has it all afterwards.
fn runs_end_on_a_stalled_disk(disk: fn(&Sandbox) -> Option<StateDisk>) {
    let sandbox = Sandbox::new();
    let Some(disk) = disk(&sandbox) else { return };
    let other = "[jobs.other]\nschedule = '@reboot'\ncommand = 'echo $$ >{dir}/other; while echo output; do sleep 0.05; done'\n";
    one_long_run(&sandbox, &format!("timeout = '3s'\n{other}"));
    let daemon = sandbox.daemon();
    let work = sandbox.entered(1);
    let other = until("the other run", || sandbox.read("other").trim().parse().ok());
    let stall = disk.stall();
    await_end("the run that timed out", work);
    let mut stop = sandbox.start(&["stop", "other"]);
    await_end("the run that was stopped", other);
    drop(stall);
    assert_eq!(stop.wait(), 0);
    assert_outcome(&sandbox, "job", "timeout");
    assert_outcome(&sandbox, "other", "stopped");
    await_ticks(&sandbox, 1);
    assert_log_is_whole(&sandbox, daemon, &["tick"]);
}

#[test]
fn a_timeout_and_stop_end_runs_while_the_state_disk_is_frozen() {
    runs_end_on_a_stalled_disk(StateDisk::that_freezes);
}

#[test]
fn a_timeout_and_stop_end_runs_while_the_state_disk_hangs() {
    runs_end_on_a_stalled_disk(StateDisk::that_hangs);
}

/// Of two jobs that are due every second, one outlasts its interval.
fn slots_start_on_a_stalled_disk(disk: fn(&Sandbox) -> Option<StateDisk>) {
    let sandbox = Sandbox::with_table(&(every_second("echo output; {dir}/work 1.2", "") + TICK));
    let Some(disk) = disk(&sandbox) else { return };
    let daemon = sandbox.daemon();
    sandbox.first("exit", "tick");
    sandbox.first("start", "job");
    let stall = disk.stall();
    let before = sandbox.lines("entered").len();
    await_ticks(&sandbox, 3);
    sandbox.entered(before + 2);
    drop(stall);
    assert_log_is_whole(&sandbox, daemon, &["job", "tick"]);
    assert_eq!((sandbox.overlaps(), sandbox.all("start", "job").len()), (0, sandbox.lines("entered").len()));
}

#[test]
fn slots_start_without_overlap_while_the_state_disk_is_frozen_and_are_logged_afterwards() {
    slots_start_on_a_stalled_disk(StateDisk::that_freezes);
}

#[test]
fn slots_start_without_overlap_while_the_state_disk_hangs_and_are_logged_afterwards() {
    slots_start_on_a_stalled_disk(StateDisk::that_hangs);
}

#[test]
fn a_run_is_logged_although_its_runner_is_killed_while_it_waits_for_the_state_disk() {
    let sandbox = Sandbox::with_table(TICK);
    let Some(disk) = StateDisk::that_freezes(&sandbox) else { return };
    let daemon = sandbox.daemon();
    sandbox.first("exit", "tick");
    let stall = disk.stall();
    let exits = || daemon.output().matches("exit   tick").count();
    let before = exits();
    eventually("runs to end during the stall", || exits() >= before + 3);
    // The newest runners are spared, since one that is killed just as its command starts has told nobody of that.
    let mut runners = Process::descendants(fork_server(&daemon), &[]);
    runners.retain(|process| process.name == RUNNER_NAME);
    runners.iter().take(2).for_each(|runner| _ = runner.id.signal(Signal::SIGKILL));
    drop(stall);
    await_ticks(&sandbox, 1);
    assert_log_is_whole(&sandbox, daemon, &["tick"]);
}

#[test]
fn stop_needs_no_daemon_while_the_state_disk_is_frozen() {
    let sandbox = Sandbox::with_table(&on_request(NOISY, "kill_after = '200ms'"));
    let Some(disk) = StateDisk::that_freezes(&sandbox) else { return };
    let mut run = sandbox.start(&["run", "job"]);
    let work = sandbox.entered(1);
    sandbox.first("start", "job");
    let stall = disk.stall();
    let mut stop = sandbox.start(&["stop", "job"]);
    await_end("the run", work);
    drop(stall);
    assert_eq!((stop.wait(), run.wait()), (0, 137));
    assert_outcome(&sandbox, "job", "stopped");
}

#[test]
fn a_timeout_ends_a_run_while_no_path_in_the_state_folder_can_be_looked_up() {
    if !private_mounts() {
        return;
    }
    let sandbox = Sandbox::new();
    one_long_run(&sandbox, "timeout = '3s'");
    let _daemon = sandbox.daemon();
    let work = sandbox.entered(1);
    let Some(_mount) = DeadMount::at(&sandbox.path("state")) else { return };
    await_end("the run", work);
}

#[test]
fn a_flock_on_an_unrelated_hung_mount_blocks_nothing() {
    for sandbox in Sandbox::each_way() {
        let Some(mount) = FailingMount::at(&sandbox.path("share")) else { return };
        let _holder = sandbox.spawn(&mut sandbox.shell("exec 9<share/file; flock 9 && touch held; exec sleep 600"));
        eventually("the flock", || sandbox.path("held").exists());
        mount.hang();
        let mut look = sandbox.spawn(&mut sandbox.shell("exec stat share/file"));

        // Each of these looks at other processes: a new lock, a busy one, and the survivor of a killed runner.
        one_long_run(&sandbox, "");
        let _daemon = sandbox.daemon();
        await_ticks(&sandbox, 2);
        let work = sandbox.entered(1);
        assert_eq!(sandbox.start(&["lock", "new", "--", "true"]).wait(), 0);
        kill("the runner", sandbox.runner("job"));
        assert_outcome(&sandbox, "job", "lost");
        assert_eq!(sandbox.start(&["lock", "job", "--", "true"]).wait(), 75);
        stop_run(&sandbox, "job");
        assert!(!is_alive(work));
        assert!(look.child.try_wait().unwrap().is_none(), "the mount did not hang");
    }
}

/// A job for each path that it can name. The path is on a mount that hangs, which has the job's name.
const HUNG_PATHS: [(&str, &str); 4] = [
    ("directory", "command = 'true'\ndirectory = 'directory/folder'"),
    ("env_file", "command = 'true'\nenv_file = 'env_file/variables'"),
    ("program", "command = ['{dir}/program/file']"),
    ("path", "command = ['program']\nenv.PATH = '{dir}/path:/bin'"),
];

/// Starts a daemon, and then a run of each job of [`HUNG_PATHS`].
fn with_hung_paths(keys: &str, check: impl FnOnce(&Sandbox, [(&str, Background); HUNG_PATHS.len()])) {
    let jobs: String = HUNG_PATHS.iter().map(|(job, path)| format!("[jobs.{job}]\n{path}\n{keys}\n")).collect();
    let sandbox = Sandbox::with_table(&(jobs + TICK));
    // On one mount, the second look-up would wait for the first where not even KILL ends it.
    let mounts: Option<Vec<_>> = HUNG_PATHS.iter().map(|(job, _)| DeadMount::at(&sandbox.path(job))).collect();
    let Some(_mounts) = mounts else { return };
    let _daemon = sandbox.daemon();
    let runs = HUNG_PATHS.map(|(job, _)| (job, sandbox.start(&["run", job])));
    await_ticks(&sandbox, 2);
    check(&sandbox, runs);
}

/// How many of a sandbox's processes wait in the kernel where no ordinary signal wakes them.
fn hung_processes(sandbox: &Sandbox) -> usize {
    let is_hung = |pid: &i32| {
        let threads = procfs::process::Process::new(*pid).and_then(|process| process.tasks());
        threads.into_iter().flatten().flatten().any(|thread| thread.stat().is_ok_and(|stat| stat.state == 'D'))
    };
    let pids: HashSet<i32> = sandbox.processes().iter().map(|process| process.id.pid).collect();
    pids.into_iter().filter(is_hung).count()
}

#[test]
fn a_timeout_ends_a_run_whose_directory_env_file_or_program_hangs() {
    with_hung_paths("timeout = '2s'", |sandbox, runs| {
        for (job, mut run) in runs {
            assert_eq!(run.wait(), 124, "{job}");
            assert_outcome(sandbox, job, "timeout");
        }
    });
}

#[test]
fn stop_ends_a_run_whose_directory_env_file_or_program_hangs() {
    with_hung_paths("", |sandbox, runs| {
        eventually("every run to hang", || hung_processes(sandbox) >= runs.len());
        for (job, mut run) in runs {
            stop_run(sandbox, job);
            run.wait();
            assert_outcome(sandbox, job, "stopped");
        }
        eventually("no process to be left hanging", || hung_processes(sandbox) == 0);
    });
}

/// Starts a command whose output and errors go to a pipe that is full, and that nobody reads.
fn with_full_console(sandbox: &Sandbox, args: &str) -> (Background, std::fs::File) {
    Ran::of(&mut sandbox.shell("mkfifo console")).expect(0);
    let mut console = std::fs::File::options().read(true).write(true).open(sandbox.path("console")).unwrap();
    let size = fcntl(&console, FcntlArg::F_GETPIPE_SZ).unwrap();
    console.write_all(&vec![b'\n'; size as usize]).unwrap();
    (sandbox.spawn(&mut sandbox.shell(&format!("exec solocron {args} >console 2>&1"))), console)
}

#[test]
fn a_console_that_nobody_reads_delays_no_timeout_no_stop_and_no_slot() {
    let sandbox = Sandbox::new();
    one_long_run(&sandbox, "[jobs.flood]\nschedule = '@reboot'\ncommand = 'yes'\ntimeout = '1s'\n");
    let (daemon, _console) = with_full_console(&sandbox, "daemon");
    let work = sandbox.entered(1);
    assert_outcome(&sandbox, "flood", "timeout");
    await_ticks(&sandbox, 2);
    stop_run(&sandbox, "job");
    assert!(!is_alive(work));
    assert_log_is_whole(&sandbox, daemon, &["tick"]);
}

#[test]
fn a_console_that_nobody_reads_delays_no_timeout_of_a_run_without_a_daemon() {
    let sandbox = Sandbox::new();
    let (_run, _console) = with_full_console(&sandbox, "lock name --timeout 1s -- sh -c './work & yes'");
    await_end("the run", pid(&sandbox.first("start", "name")["pid"]));
    assert_outcome(&sandbox, "name", "timeout");
}

#[test]
fn a_timeout_and_stop_end_runs_while_the_daemon_is_stopped() {
    let sandbox = Sandbox::new();
    // The flood fills the socket to the daemon.
    let flood = "[jobs.flood]\nschedule = '@reboot'\ntimeout = '3s'\n\
                 command = 'until [ -e {dir}/stopped ]; do sleep 0.05; done; exec yes'\n";
    one_long_run(&sandbox, flood);
    let daemon = sandbox.daemon();
    let work = sandbox.entered(1);
    sandbox.first("start", "job");
    let flood = pid(&sandbox.first("start", "flood")["pid"]);
    daemon.signal(Signal::SIGSTOP);
    sandbox.write("stopped", "");
    await_end("the run that timed out", flood);
    stop_run(&sandbox, "job");
    assert!(!is_alive(work));
    daemon.signal(Signal::SIGCONT);
    assert_outcome(&sandbox, "flood", "timeout");
    assert_outcome(&sandbox, "job", "stopped");
    await_ticks(&sandbox, 1);
    assert_log_is_whole(&sandbox, daemon, &["tick"]);
}

#[derive(Clone, Copy, PartialEq)]
enum Daemon {
    Running,
    Killed,
    /// `solocron run` is itself the runner.
    Never,
}

/// Starts `job` and sends its runner SIGSTOP. Returns the work's PID, and the daemon or the `run` command.
fn stop_the_runner(sandbox: &Sandbox, daemon: Daemon, keys: &str) -> (i32, Background) {
    one_long_run(sandbox, keys);
    let mut starter = if daemon == Daemon::Never { sandbox.start(&["run", "job"]) } else { sandbox.daemon() };
    let (work, runner) = (sandbox.entered(1), sandbox.runner("job"));
    if daemon == Daemon::Killed {
        starter.kill();
    }
    signal(runner, Signal::SIGSTOP);
    (work, starter)
}

#[test]
fn a_timeout_ends_a_run_whose_runner_is_stopped() {
    for daemon in [Daemon::Running, Daemon::Killed, Daemon::Never] {
        let sandbox = Sandbox::new();
        let (work, _starter) = stop_the_runner(&sandbox, daemon, "timeout = '2s'");
        await_end("the run", work);
        assert_outcome(&sandbox, "job", "timeout");
    }
}

#[test]
fn stop_ends_a_run_whose_runner_is_stopped() {
    for daemon in [Daemon::Running, Daemon::Killed, Daemon::Never] {
        let sandbox = Sandbox::new();
        let (work, _starter) = stop_the_runner(&sandbox, daemon, "");
        stop_run(&sandbox, "job");
        assert!(!is_alive(work));
        assert_outcome(&sandbox, "job", "stopped");
    }
}

#[test]
fn the_daemon_kills_a_run_at_its_timeout_when_its_runner_is_frozen() {
    for sandbox in Sandbox::each_way() {
        let Some(freezer) = Cgroup::freezer() else { return };
        sandbox.table(&(every_second(NOISY, "timeout = '3s'\nkill_after = '200ms'") + TICK));
        let daemon = sandbox.daemon();
        let work = sandbox.entered(1);
        freezer.freeze(sandbox.runner("job"));
        await_end("the run", work);
        await_ticks(&sandbox, 1);
        freezer.thaw();
        sandbox.entered(2);
        assert_ne!(sandbox.first("exit", "job")["outcome"], "success");
        assert_log_is_whole(&sandbox, daemon, &["job", "tick"]);
        assert_eq!(sandbox.overlaps(), 0);
    }
}

#[test]
fn stop_ends_a_run_whose_runner_is_frozen() {
    for daemon_up in [true, false] {
        let sandbox = Sandbox::new();
        let Some(freezer) = Cgroup::freezer() else { return };
        one_long_run(&sandbox, "");
        let _starter = if daemon_up { sandbox.daemon() } else { sandbox.start(&["run", "job"]) };
        let work = sandbox.entered(1);
        freezer.freeze(sandbox.runner("job"));
        stop_run(&sandbox, "job");
        assert!(!is_alive(work), "daemon up: {daemon_up}");
    }
}

#[test]
fn a_fork_server_that_is_stopped_or_killed_costs_no_run_and_no_slot() {
    let sandbox = Sandbox::new();
    one_long_run(&sandbox, &every_second_with_a_new_runner("").replace("jobs.job", "jobs.forks"));
    let daemon = sandbox.daemon();
    let work = sandbox.entered(1);
    for fault in [Signal::SIGSTOP, Signal::SIGKILL] {
        signal(fork_server(&daemon), fault);
        // Each of the two jobs may have a runner ready.
        sandbox.nth(sandbox.all("start", "forks").len() + 4, "start", "forks");
    }
    assert!(is_alive(work) && sandbox.all("exit", "job").is_empty());
    stop_run(&sandbox, "job");
    assert_outcome(&sandbox, "job", "stopped");
    assert_log_is_whole(&sandbox, daemon, &["tick"]);
}

#[test]
fn a_run_still_times_out_when_its_runner_is_killed_after_the_fork_server() {
    let sandbox = Sandbox::new();
    one_long_run(&sandbox, "timeout = '3s'");
    let daemon = sandbox.daemon();
    let work = sandbox.entered(1);
    kill("the fork server", fork_server(&daemon));
    kill("the runner", sandbox.runner("job"));
    await_end("the run", work);
    sandbox.first("exit", "job");
}

#[test]
fn a_slot_that_ran_on_a_frozen_disk_does_not_start_again_after_everything_is_killed() {
    let sandbox = Sandbox::new();
    let Some(disk) = StateDisk::that_freezes(&sandbox) else { return };
    let second = (jiff::Timestamp::now().as_second() + 6) % 60;
    sandbox.table(&(on_request("echo $SOLOCRON_SLOT >>{dir}/ran", &format!("schedule = '{second} * * * * *'")) + TICK));
    let daemon = sandbox.daemon();
    sandbox.first("exit", "tick");
    let stall = disk.stall();
    // On a very slow machine the slot has come already, and the next is waited for.
    let before = sandbox.lines("ran").len();
    eventually("the slot", || sandbox.lines("ran").len() > before);
    daemon.signal(Signal::SIGKILL);
    sandbox.processes().iter().for_each(|process| signal(process.id.pid, Signal::SIGKILL));
    drop((stall, daemon));
    let _daemon = sandbox.daemon();
    let (missed, ran) = (sandbox.first("missed", "job"), sandbox.lines("ran"));
    assert_eq!((&missed["uncertain"], missed["last"].as_str()), (&true.into(), Some(&*ran[before])));
    await_ticks(&sandbox, 2);
    assert_eq!(sandbox.lines("ran").len(), before + 1);
}

#[test]
fn a_frozen_disk_does_not_hold_up_a_job_with_much_output() {
    let command = "{dir}/work; seq 1000000; touch {dir}/done";
    let sandbox = Sandbox::with_table(&on_request(command, "schedule = '@reboot'\nkeep_output = '64KiB'"));
    let Some(disk) = StateDisk::that_freezes(&sandbox) else { return };
    let _daemon = sandbox.daemon_from(&mut sandbox.shell("exec solocron daemon | grep -v ' output '"));
    sandbox.first("start", "job");
    let stall = disk.stall();
    sandbox.release();
    eventually("the output to be taken", || sandbox.path("done").exists());
    drop(stall);
    assert_outcome(&sandbox, "job", "success");
    let kept = sandbox.run(&["logs", "job"]).expect(0).stdout;
    assert!(kept.starts_with("1\n2\n") && kept.ends_with("999999\n1000000\n"));
}

#[test]
fn a_run_keeps_its_own_grace_when_the_table_has_since_shortened_it() {
    let cleans_up = "trap 'sleep 2; exit 3' TERM; echo $$ >>{dir}/entered; while :; do sleep 0.05; done";
    for has_daemon in [true, false] {
        let sandbox = Sandbox::with_table(&on_request(cleans_up, "schedule = '@reboot'\nkill_after = '1m'"));
        let mut first = sandbox.daemon();
        sandbox.entered(1);
        sandbox.first("start", "job");
        first.kill();
        sandbox.table(&on_request(cleans_up, "kill_after = '1ms'"));
        let _second = has_daemon.then(|| sandbox.daemon());
        stop_run(&sandbox, "job");
        assert_eq!(sandbox.first("exit", "job")["code"], 3);
    }
}

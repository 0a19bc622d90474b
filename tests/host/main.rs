//! The guarantees on one host, and the commands, with real processes.

#[path = "../support/mod.rs"]
mod support;

mod by_hand;
mod chaos;
mod clock;
mod commands;
mod emulation;
mod environment;
mod fleet;
mod floods;
mod interruptions;
mod limits;
mod lock;
mod overlap;
mod pauses;
mod pools;
mod reload;
mod restarts;
mod reuse;
mod shortages;
mod slots;
mod stalls;
mod state;
mod stuck;
mod survivors;
mod syscalls;
mod upgrade;
mod waiting;
mod workers;

use restarts::{DaemonEnd, assert_nothing_is_owed, kinds};
use support::*;

/// A table whose one job, `job`, is due every second.
fn every_second(command: &str, keys: &str) -> String {
    format!("[jobs.job]\nschedule = '* * * * * *'\ncommand = '''{command}'''\n{keys}\n")
}

/// The same, for a job that leaves a process behind, so that each of its runs needs a new runner.
fn every_second_with_a_new_runner(keys: &str) -> String {
    every_second("sleep 0.3 &", &format!("background = 'detach'\n{keys}"))
}

/// A table whose one job, `job`, runs only when asked to.
fn on_request(command: &str, keys: &str) -> String {
    format!("[jobs.job]\ncommand = '''{command}'''\n{keys}\n")
}

/// A job, `tick`, that is due every second and notes each run in `ticks`, which can be read when the log cannot.
const TICK: &str = "[jobs.tick]\nschedule = '* * * * * *'\ncommand = 'echo $SOLOCRON_SLOT >>{dir}/ticks'\n";

/// Waits for so many more runs of [`TICK`].
#[track_caller]
fn await_ticks(sandbox: &Sandbox, count: usize) {
    let before = sandbox.lines("ticks").len();
    eventually("another job's slots to start", || sandbox.lines("ticks").len() >= before + count);
}

/// Runs `solocron stop`, which must end in time and stop one run.
#[track_caller]
fn stop_run(sandbox: &Sandbox, job: &str) {
    let mut stop = sandbox.start(&["stop", job]);
    assert_eq!(stop.wait(), 0);
    // A slot that is giving the holder a moment to finish is stopped with it.
    assert!(["stopped 1 run", "stopped 2 runs"].iter().any(|text| stop.output().contains(text)), "{}", stop.output());
}

#[track_caller]
fn kill(what: &str, pid: i32) {
    signal(pid, Signal::SIGKILL);
    await_end(what, pid);
}

/// Sets the soft limit on a process's descriptors, and returns the one that it had.
fn limit_descriptors(pid: i32, limit: &str) -> String {
    let prlimit = |args: &[&str]| {
        Ran::of(std::process::Command::new("prlimit").arg(format!("--pid={pid}")).args(args)).expect(0).stdout
    };
    let before = prlimit(&["--nofile", "--output=SOFT", "--noheadings"]);
    prlimit(&[&format!("--nofile={limit}:")]);
    before.trim().to_owned()
}

fn strace_is_available() -> bool {
    let traced = std::process::Command::new("strace").args(["-o", "/dev/null", "true"]).status();
    as_root() && available("strace", traced.is_ok_and(|status| status.success()))
}

/// The program as an unprivileged user, from a copy in the sandbox, since the build folder may be private.
fn as_nobody(sandbox: &Sandbox, args: &[&str]) -> std::process::Command {
    if !sandbox.path("solocron").exists() {
        Ran::of(sandbox.program("install").args([SOLOCRON, "solocron"])).expect(0);
        Ran::of(&mut sandbox.shell("install -d -o 65534 nobody")).expect(0);
    }
    let mut command = sandbox.program("setpriv");
    command
        .args(["--reuid=65534", "--regid=65534", "--clear-groups", "./solocron"])
        .args(args.iter().map(|arg| sandbox.fill(arg)));
    command.env("SOLOCRON_STATE_DIR", sandbox.path("nobody/state"));
    command
}

fn time(value: &Value) -> jiff::Timestamp {
    value.as_str().expect("a time").parse().unwrap()
}

/// How often each second of a job that is due every second is accounted for, from its first slot to its last.
fn accounts(events: &[Value], job: &str) -> std::collections::BTreeMap<i64, usize> {
    let (mut counts, mut runs) = (std::collections::BTreeMap::new(), std::collections::HashSet::new());
    for event in
        events.iter().filter(|event| event["job"] == job && event["slot"].is_string() && event["event"] != "queue")
    {
        let ends = if event["event"] == "missed" { ["first", "last"] } else { ["slot", "slot"] };
        let [first, last] = ends.map(|end| time(&event[end]).as_second());
        if runs.insert(event["run"].as_str()) {
            (first..=last).for_each(|second| *counts.entry(second).or_insert(0) += 1);
        }
    }
    let (first, last) = (*counts.first_key_value().expect("some slots").0, *counts.last_key_value().unwrap().0);
    (first..=last).map(|second| (second, counts.get(&second).copied().unwrap_or(0))).collect()
}

#[track_caller]
fn assert_each_slot_once(sandbox: &Sandbox) {
    let events = sandbox.events();
    let accounts = accounts(&events, "job");
    assert!(
        accounts.values().all(|count| *count == 1),
        "{accounts:?}\n{}",
        events.iter().map(|event| format!("{event}\n")).collect::<String>()
    );
}

/// Stops the daemon, and checks that the log has each slot of these jobs once and an exit for each start.
#[track_caller]
fn assert_log_is_whole(sandbox: &Sandbox, mut daemon: Background, jobs: &[&str]) {
    sandbox.release();
    assert_eq!(daemon.stop(), 0);
    eventually("no process to be left", || sandbox.processes().is_empty());
    let events = sandbox.events();
    let log: String = events.iter().map(|event| format!("{event}\n")).collect();
    for job in jobs {
        let accounts = accounts(&events, job);
        assert!(accounts.values().all(|count| *count == 1), "{job}: {accounts:?}\n{log}");
    }
    for start in events.iter().filter(|event| event["event"] == "start") {
        let exits = events.iter().filter(|event| event["event"] == "exit" && event["run"] == start["run"]);
        assert_eq!(exits.count(), 1, "the exits of {start}\n{log}");
    }
    let started: Vec<Value> = sandbox.all("start", "tick").into_iter().map(|start| start["slot"].clone()).collect();
    for slot in sandbox.lines("ticks") {
        assert!(started.contains(&slot.as_str().into()), "the run of {slot} has no start\n{log}");
    }
}

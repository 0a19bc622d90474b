//! The guarantees on one host, and the commands, with real processes.

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod clock;
mod commands;
mod environment;
mod fleet;
mod floods;
mod lock;
mod overlap;
mod reload;
mod slots;
mod state;
mod stuck;
mod syscalls;

use support::*;

/// A table whose one job, `job`, is due every second.
fn every_second(command: &str, keys: &str) -> String {
    format!("[jobs.job]\nschedule = '* * * * * *'\ncommand = '''{command}'''\n{keys}\n")
}

/// A table whose one job, `job`, runs only when asked to.
fn on_request(command: &str, keys: &str) -> String {
    format!("[jobs.job]\ncommand = '''{command}'''\n{keys}\n")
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

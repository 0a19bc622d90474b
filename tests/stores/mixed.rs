//! Hosts of 0.1.0 and of this version side by side, as while a fleet is upgraded.
//!
//! These tests run only when `SOLOCRON_RELEASED_BINARY` is the absolute path of a `solocron` of 0.1.0.

use std::collections::BTreeSet;
use std::path::PathBuf;

use jiff::Timestamp;

use crate::chaos::history::{History, seconds_of};
use crate::*;

on_each_store!(no_slot_runs_twice_while_a_fleet_is_upgraded, each_version_honours_the_others_locks_records_and_pauses);

const JOBS: usize = 4;
/// A host whose clock is so many seconds ahead is the first to ask for most slots.
const HEAD_START: f64 = 0.5;

/// The job's parent is its runner, whose program says which version has started it.
const COMMAND: &str = "
    exec 9>>{dir}/witness.$SOLOCRON_JOB; flock -n 9 || echo $SOLOCRON_JOB >>{dir}/overlaps
    echo $SOLOCRON_JOB $SOLOCRON_SLOT $(readlink /proc/$PPID/exe) >>{dir}/ran; sleep 0.2";

fn released_binary() -> Option<PathBuf> {
    let path = std::env::var_os("SOLOCRON_RELEASED_BINARY");
    if path.is_none() {
        eprintln!("skipped: this test needs SOLOCRON_RELEASED_BINARY");
    }
    path.map(|path| std::fs::canonicalize(path).expect("SOLOCRON_RELEASED_BINARY names a file"))
}

/// One start of a job, by its own witness.
#[derive(Debug)]
struct Start {
    job: String,
    slot: Timestamp,
    is_by_new: bool,
}

fn starts(shared: &Sandbox) -> Vec<Start> {
    let new = std::fs::canonicalize(SOLOCRON).unwrap();
    let parse = |line: &String| {
        let words: Vec<&str> = line.splitn(3, ' ').collect();
        Start { job: words[0].into(), slot: words[1].parse().unwrap(), is_by_new: new.as_os_str() == words[2] }
    };
    shared.lines("ran").iter().map(parse).collect()
}

/// Waits for this many more starts, of those that `is_counted` picks.
#[track_caller]
fn await_starts(shared: &Sandbox, count: usize, is_counted: impl Fn(&Start) -> bool) {
    let before = starts(shared).len();
    eventually("more starts", || starts(shared)[before..].iter().filter(|start| is_counted(start)).count() >= count);
}

fn no_slot_runs_twice_while_a_fleet_is_upgraded(kind: Kind) {
    let Some(released) = released_binary() else { return };
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let job = |number| format!("[jobs.job-{number}]\nschedule = '* * * * * *'\ncommand = '''{COMMAND}'''\n");
    let table = format!("[defaults]\nlease = '6s'\n{}", (0..JOBS).map(job).collect::<String>());
    let mut hosts = ["web-1", "web-2", "web-3", "web-4"].map(|name| Host::new(name, server.url(), &shared, &table));
    hosts.iter_mut().for_each(|host| host.binary = released.clone());
    let mut daemons = hosts.each_ref().map(Host::daemon);
    let mut restart = |hosts: &[Host], position: usize, meanwhile: &dyn Fn()| {
        assert_eq!(daemons[position].stop(), 0);
        meanwhile();
        daemons[position] = hosts[position].daemon();
    };
    let await_old = || await_starts(&shared, 4 * JOBS, |start| !start.is_by_new);
    let await_new = || await_starts(&shared, 4 * JOBS, |start| start.is_by_new);
    await_old();

    // The only new host gets the slots. Then it is away while old hosts run them, and comes back to lose them.
    (hosts[0].binary, hosts[0].ahead) = (SOLOCRON.into(), HEAD_START);
    restart(&hosts, 0, &|| ());
    await_new();
    hosts[0].ahead = -HEAD_START;
    restart(&hosts, 0, &await_old);
    await_old();
    // With equal clocks the versions race for each slot. One host is replaced, and the others keep their folders.
    hosts[0].ahead = 0.0;
    restart(&hosts, 0, &|| ());
    let retired = std::mem::replace(&mut hosts[1], Host::new("web-5", server.url(), &shared, &table));
    for position in 1..hosts.len() {
        await_starts(&shared, 8 * JOBS, |_| true);
        hosts[position].binary = SOLOCRON.into();
        restart(&hosts, position, &|| ());
    }
    await_new();

    let history = until("the fleet's history", || History::on(&hosts[1]));
    daemons.iter_mut().for_each(|daemon| assert_eq!(daemon.stop(), 0));
    let (starts, mut seen) = (starts(&shared), BTreeSet::new());
    assert_eq!(shared.lines("overlaps"), [""; 0]);
    let is_missed = |event: &Value| event["event"] == "missed";
    let logged: Vec<Value> = hosts.iter().flat_map(|host| host.events()).filter(is_missed).collect();
    for start @ Start { job, slot, .. } in &starts {
        assert!(seen.insert((job, slot)), "{start:?} ran twice");
        let in_logs =
            logged.iter().filter(|event| event["job"] == *job && seconds_of(event).contains(&slot.as_second()));
        let missed = in_logs.chain(history.of_slot(job, *slot)).find(|event| is_missed(event));
        assert_eq!(missed, None, "{start:?}");
    }
    let by_new = starts.iter().filter(|start| start.is_by_new).count();
    println!("{kind:?}: {} slots on old hosts and {by_new} on new ones, none twice", starts.len() - by_new);
    drop(retired);
}

fn each_version_honours_the_others_locks_records_and_pauses(kind: Kind) {
    let Some(released) = released_binary() else { return };
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[defaults]\nlease = '6s'\n[jobs.report]\ncommand = '{dir}/work'\n\
        [jobs.tick]\nschedule = '* * * * * *'\ncommand = 'true'";
    let [mut old, new] = Host::pair(&server, &shared, table);
    old.binary = released;
    let _daemons = [old.daemon(), new.daemon()];
    for (round, (one, other)) in [(&old, &new), (&new, &old)].into_iter().enumerate() {
        let mut run = one.start(&["run", "report"]);
        shared.entered(round + 1);
        assert_has(&other.run(&["run", "report"]).expect(75).stderr, one.name);
        // 0.1.0 lists a run once the store has its PID, which is a moment after its start.
        eventually("the run to be listed", || other.status("report")["running"][0]["host"] == one.name);
        shared.release();
        assert_eq!(run.wait(), 0);
        std::fs::remove_file(shared.path("release")).unwrap();
        let last = until("the exit to be listed", || {
            Some(other.status("report")["last_exit"].clone()).filter(|last| last["host"] == one.name)
        });
        assert_eq!(last["outcome"], "success");

        for pause in ["tick", "--all"] {
            one.run(&["pause", pause]).expect(0);
            let paused_at = Timestamp::now();
            assert!(other.status("tick")["pause"].is_object());
            let is_later = |event: &Value| time(&event["slot"]) > paused_at;
            eventually("a slot in the pause", || other.skips("tick", "paused").iter().any(is_later));
            let has_started = || [one, other].iter().any(|host| host.all("start", "tick").iter().any(is_later));
            assert!(!has_started());
            // 0.1.0 knows no pause of the whole fleet, so only a new host can end one.
            let resumer = if pause == "--all" { &new } else { other };
            resumer.run(&["resume", pause]).expect(0);
            assert_eq!([one, other].map(|host| host.status("tick")["pause"].clone()), [Value::Null, Value::Null]);
            eventually("a slot after the pause", has_started);
        }
    }
    assert_eq!(shared.overlaps(), 0);
}

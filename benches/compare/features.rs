//! Pools, running missed slots and cgroups, each at a usual size and at ten times that.

use crate::commands::{await_daemon, once, timed, write_log};
use crate::schedulers::{Scheduler, solocron};
use crate::{Folder, now, sleep_until, target, within};

/// The ms that so many take.
type Measure = fn(usize) -> f64;

pub fn all() {
    println!("Features, ms in all: the usual size, and ten times that");
    let cases: [(&str, usize, Measure); 4] = [
        ("jobs due at once in a pool of 2", 100, pool),
        ("slots for `run --missed`", 24, missed),
        ("runs by hand, each in a cgroup", 20, |runs| by_hand(runs, "")),
        ("runs by hand, with no cgroup", 20, |runs| by_hand(runs, "none")),
    ];
    for (name, usual, measure) in cases {
        let (small, large) = (measure(usual), measure(usual * 10));
        println!("  {usual:4} {name:32}{small:10.1}{large:10.1}");
        target("the second against the first", Some(large / small), 15.0);
    }
}

/// From the slot until the last job has started.
fn pool(jobs: usize) -> f64 {
    let (due, folder) = (now() as u64 + 3, Folder::new());
    let keys = format!("schedule = '{} * * * * *'\npool = 'heavy'\ncommand = '{}'", due % 60, folder.stamp());
    let table: String = (0..jobs).map(|index| format!("[jobs.job-{index}]\n{keys}\n")).collect();
    folder.write("table.toml", &format!("[pools]\nheavy = 2\n{table}"));
    let running = Scheduler::start_table(folder);
    sleep_until(due as f64 + 3.0);
    assert!(within(45.0, || running.folder.stamps().len() >= jobs));
    (running.folder.stamps().into_iter().fold(0.0, f64::max) - due as f64) * 1000.0
}

/// The job is hourly, and its last run was that many slots ago.
fn missed(slots: usize) -> f64 {
    let folder = Folder::new();
    let last_run = now() as usize / 60 * 60 - 1800 - slots * 3600;
    write_log(&folder, 2, 1, last_run);
    // The daemon then makes its ledger from the log. With none at all, the job would count as new.
    folder.write("state/ledger.json", "");
    let minute = last_run / 60 % 60;
    let keys = format!("schedule = '{minute} * * * *'\ntimezone = 'UTC'\ncommand = '{}'", folder.stamp());
    folder.write("table.toml", &format!("[jobs.job-0]\n{keys}\n"));
    let running = Scheduler::start_table(folder);
    await_daemon(&running.folder);
    let time = once(solocron(&running.folder).args(["run", "job-0", "--missed", "--since", &format!("{slots}h")]));
    assert_eq!(running.folder.stamps().len(), slots);
    time
}

/// With no daemon, so that each run finds the machine's cgroups for itself.
fn by_hand(runs: usize, cgroup: &str) -> f64 {
    let folder = Folder::new();
    folder.write("table.toml", "[jobs.job]\nschedule = '@yearly'\ncommand = ['true']\n");
    let mut run = solocron(&folder);
    run.args(["run", "job", "-c", "table.toml"]).env("SOLOCRON_CGROUP", cgroup);
    timed(|| (0..runs).map(|_| once(&mut run)).sum())
}

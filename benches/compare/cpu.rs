//! The processor time that one run of a trivial job costs the whole machine.

use crate::schedulers::{Job, Running, Scheduler, When};
use crate::{Folder, now, sleep_until, target, within};

const SECONDS: f64 = 24.0;

/// For how many seconds the processors have been busy, plus a constant. It is derived from their idle time, which the
/// kernel measures exactly, while it only samples the rest.
fn busy_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let processors = stat.lines().filter(|line| line.starts_with("cpu")).count() - 1;
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|ticks| ticks.parse().unwrap()).collect();
    let [_, _, _, idle, waiting, _, _, stolen] = ticks[..] else { panic!("{stat}") };
    now() * processors as f64 - (idle + waiting + stolen) / 100.0
}

/// It begins and ends between two slots.
fn busy_in_period() -> f64 {
    let start = now().ceil() + 2.7;
    sleep_until(start);
    let before = busy_seconds();
    sleep_until(start + SECONDS);
    busy_seconds() - before
}

/// In the first case a run gets the runner of an earlier one. In the second each needs a new runner.
pub fn per_run() {
    let at_rest = busy_in_period();
    measure(1, 50, 1, at_rest);
    // One scheduler's runs would be too few to tell from the machine's noise.
    measure(12, 4, 3, at_rest);
}

fn measure(copies: u64, jobs: usize, interval: u64, at_rest: f64) {
    println!(
        "Processor time of the whole machine for each run, ms, with {copies} x {jobs} jobs due every {interval} s"
    );
    let mut costs = Vec::new();
    for scheduler in Scheduler::present().filter(|scheduler| scheduler.has_seconds()) {
        let start_copy = |copy: u64| {
            let (folder, when) = (Folder::new(), When::Seconds { remainder: copy % interval, of: interval });
            let jobs: Vec<Job> = (0..jobs).map(|_| Job { when, command: folder.stamp() }).collect();
            scheduler.start(folder, &jobs)
        };
        let running: Vec<Running> = (0..copies).map(start_copy).collect();
        assert!(within(60.0, || running.iter().all(|copy| !copy.folder.stamps().is_empty())));
        let busy = busy_in_period() - at_rest;
        let start = now() - SECONDS;
        let runs = running.iter().flat_map(|copy| copy.folder.stamps()).filter(|stamp| *stamp > start).count();
        let cost = busy * 1000.0 / runs as f64;
        println!("  {:12}{cost:10.2}{runs:8} runs", format!("{scheduler:?}"));
        costs.push((scheduler, cost));
    }
    let of = |wanted| costs.iter().find(|(scheduler, _)| *scheduler == wanted).map(|(_, cost)| *cost);
    target("against supercronic", of(Scheduler::Solocron).zip(of(Scheduler::Supercronic)).map(|(a, b)| a / b), 0.7);
}

//! How late jobs start, alone and thousands at once.

use crate::schedulers::{Job, Running, Scheduler, When};
use crate::{Folder, median, now, quantile, sleep_until, target, within};

fn of(figures: &[(Scheduler, f64)], scheduler: Scheduler) -> Option<f64> {
    figures.iter().find(|(other, _)| *other == scheduler).map(|(_, figure)| *figure)
}

fn ratio(figures: &[(Scheduler, f64)], other: Option<f64>) -> Option<f64> {
    Some(of(figures, Scheduler::Solocron)? / other?)
}

/// All run at once for two minutes and take turns by the second, so they meet the same machine and not each other.
pub fn lateness(shell: bool) {
    println!(
        "Lateness of {}, ms: median, 90th percentile, samples",
        if shell { "a command that needs a shell" } else { "a plain command" }
    );
    let start = |(turn, scheduler): (usize, Scheduler)| {
        let folder = Folder::new();
        let command = format!("{}{}", folder.stamp(), if shell { " >/dev/null 2>&1" } else { "" });
        scheduler.start(folder, &[Job { when: When::Seconds { remainder: turn as u64 % 4, of: 4 }, command }])
    };
    let running: Vec<Running> = Scheduler::present().enumerate().map(start).collect();
    sleep_until(now() + 125.0);
    let mut medians = Vec::new();
    for Running { scheduler, folder, .. } in &running {
        let late: Vec<f64> = folder
            .stamps()
            .iter()
            .map(|stamp| stamp % if scheduler.has_seconds() { 1.0 } else { 60.0 } * 1000.0)
            .collect();
        println!(
            "  {:12}{:10.2}{:10.2}{:6}",
            format!("{scheduler:?}"),
            median(&late),
            quantile(&late, 0.9),
            late.len()
        );
        medians.push((*scheduler, median(&late)));
    }
    target("against the floor", ratio(&medians, of(&medians, Scheduler::Floor)), if shell { 1.2 } else { 1.25 });
    if !shell {
        target("against supercronic", ratio(&medians, of(&medians, Scheduler::Supercronic)), 0.5);
    }
}

/// Each burst is a new daemon's first, in an empty state folder.
pub fn burst() {
    const JOBS: usize = 1000;
    println!("{JOBS} jobs due at once, seconds until the last starts: median, then each try");
    let mut medians = Vec::new();
    for scheduler in Scheduler::present() {
        let attempt = |_| {
            if !scheduler.has_seconds() && now() % 60.0 > 55.0 {
                sleep_until(now() + 6.0);
            }
            let due = if scheduler.has_seconds() { now() as u64 + 12 } else { (now() as u64 / 60 + 1) * 60 };
            let folder = Folder::new();
            let jobs: Vec<Job> = (0..JOBS)
                .map(|_| Job { when: When::Seconds { remainder: due % 60, of: 60 }, command: folder.stamp() })
                .collect();
            let running = scheduler.start(folder, &jobs);
            sleep_until(due as f64 + 3.0);
            let all_ran = within(45.0, || running.folder.stamps().len() >= JOBS);
            if all_ran { running.folder.stamps().into_iter().fold(0.0, f64::max) - due as f64 } else { f64::INFINITY }
        };
        let tries: Vec<f64> = (0..if scheduler.has_seconds() { 3 } else { 1 }).map(attempt).collect();
        println!("  {:12}{:10.2}  {tries:.2?}", format!("{scheduler:?}"), median(&tries));
        medians.push((scheduler, median(&tries)));
    }
    target("against the floor", ratio(&medians, of(&medians, Scheduler::Floor)), 1.25);
    target("against supercronic", ratio(&medians, of(&medians, Scheduler::Supercronic)), 0.5);
}

/// None of the jobs has run before, so each needs its lock's files made, and to know that no process holds the lock.
pub fn flood() {
    const JOBS: usize = 10_000;
    println!("{JOBS} new jobs due at once: seconds until the last starts, and the peak of private MB");
    let (due, folder) = (now() as u64 + 6, Folder::new());
    let job = |_| Job { when: When::Seconds { remainder: due % 60, of: 60 }, command: folder.stamp() };
    let jobs: Vec<Job> = (0..JOBS).map(job).collect();
    let running = Scheduler::Solocron.start(folder, &jobs);
    let mut peak = 0.0_f64;
    let all_ran = within(55.0, || {
        sleep_until(now() + 0.1);
        peak = peak.max(running.memory().1);
        running.folder.stamps().len() >= JOBS
    });
    let last = running.folder.stamps().into_iter().fold(0.0, f64::max);
    let seconds = if all_ran { last - due as f64 } else { f64::INFINITY };
    println!("  {:12}{seconds:10.2}{peak:10.1}", "Solocron");
    target("seconds", Some(seconds), 15.0);
    target("MB", Some(peak), 200.0);
}

//! Real steps of the clock and a real suspend, of which only the kernel tells the daemon.

use crate::guest::{Guest, slot};
use crate::support::*;

const TABLE: &str = "
[jobs.wild]
schedule = '0 * * * *'
command = '{witness}'
[jobs.fixed]
schedule = '0 3 * * *'
command = '{witness}'
";

const EVERY_SECOND: &str = "[jobs.second]\nschedule = '* * * * * *'\ncommand = '{witness}'\n";

fn held(job: &str, timeout: &str) -> String {
    let command = format!("echo $$ >{job}; until [ -e release ]; do sleep 1; done");
    format!("[jobs.{job}]\nschedule = '@reboot'\ntimeout = '{timeout}'\ncommand = '{command}'\n")
}

/// What the docs promise when the clock goes from 02:30 to 05:30, by a step or a suspend.
fn assert_three_hours_passed(guest: &Guest) {
    guest.first("exit", "fixed");
    let missed = guest.first("missed", "wild");
    assert_eq!(missed["count"], 3, "{missed}");
    assert_eq!([&missed["first"], &missed["last"]], [&slot("03:00:00"), &slot("05:00:00")]);
    assert_ne!(missed["uncertain"], true, "{missed}");
    assert_eq!(guest.why("wild --at 04:00")["cause"], "clock_jumped");

    guest.set_clock("05:59:58");
    guest.first("exit", "wild");
    assert_eq!(guest.all_of_kind("missed").len(), 1);
    assert_eq!((guest.slots("fixed"), guest.slots("wild")), (vec![slot("03:00:00")], vec![slot("06:00:00")]));
}

#[test]
fn a_real_step_forward_gives_one_missed_and_moves_no_timeout() {
    let Some(guest) = Guest::with_daemon(&format!("{TABLE}{}", held("long", "1h"))) else { return };
    guest.pid_in("long");
    guest.set_clock("05:30:00");
    assert_three_hours_passed(&guest);
    guest.ok("touch release");
    let exit = guest.first("exit", "long");
    assert!(exit["outcome"] == "success" && exit["duration_ms"].as_u64() < Some(3_600_000), "{exit}");
}

#[test]
fn a_real_suspend_gives_one_missed_and_counts_towards_a_timeout() {
    let table = format!("{TABLE}{}{}", held("expires", "1h"), held("lasts", "4h"));
    let Some(guest) = Guest::with_daemon(&table) else { return };
    let [expires, _] = ["expires", "lasts"].map(|job| guest.pid_in(job));
    guest.suspend_until(5);
    assert_eq!(guest.first("exit", "expires")["outcome"], "timeout");
    guest.await_gone(expires);
    assert_three_hours_passed(&guest);
    guest.ok("touch release");
    let exit = guest.first("exit", "lasts");
    assert!(exit["outcome"] == "success" && exit["duration_ms"].as_u64() > Some(10_000_000), "{exit}");
}

#[test]
fn a_real_step_back_of_seconds_repeats_nothing() {
    let Some(guest) = Guest::with_daemon(EVERY_SECOND) else { return };
    eventually("four slots", || guest.slots("second").len() >= 4);
    let before = guest.ok("date -u +%FT%TZ; date -s @$(($(date +%s) - 4)) >/dev/null");
    eventually("the clock to catch up", || guest.slots("second").iter().filter(|slot| **slot > before).count() >= 2);
    let slots = guest.slots("second");
    assert!(slots.is_sorted_by(|earlier, later| earlier < later), "{slots:?}");
}

#[test]
fn after_a_real_step_back_of_half_an_hour_only_wildcard_jobs_run_again() {
    let Some(guest) = Guest::with_daemon(&format!("{TABLE}{EVERY_SECOND}")) else { return };
    let await_slot = |from: &str, to: &str| {
        let range = slot(from)..slot(to);
        let seen = guest.slots("second").len();
        eventually(&format!("a slot in {range:?}"), || guest.slots("second")[seen..].iter().any(|s| range.contains(s)));
    };
    guest.set_clock("02:59:58");
    let _ = ["wild", "fixed"].map(|job| guest.first("exit", job));
    guest.set_clock("02:30:00");
    await_slot("02:30:00", "02:59:00");
    guest.set_clock("02:59:58");
    eventually("the wildcard job to run again", || guest.slots("wild").len() == 2);
    await_slot("03:00:03", "04:00:00");
    assert_eq!((guest.slots("fixed"), guest.slots("wild")), (vec![slot("03:00:00")], vec![slot("03:00:00"); 2]));
}

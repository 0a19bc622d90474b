//! The rules for late slots, downtime and clock steps, one case each.

use std::time::Duration;

use jiff::SignedDuration;
use solocron::engine::{Input, Ledger};
use solocron::model::{EventKind, RunSpec, Trigger};
use solocron::sys::proc::ProcessId;

use crate::policies::{Bench, name};

const HOUR: i64 = 3600;

fn job(schedule: &str, more: &str) -> String {
    format!("[jobs.a]\nschedule = '{schedule}'\ncommand = 'a'\noverlap = 'allow'\n{more}")
}

/// What a daemon does on starting `down` seconds after the last one saved its ledger, `up` seconds into a boot.
pub fn restart(bench: &mut Bench, text: &str, down: i64, up: u64, boot: u32) -> String {
    bench.engine.advance_marks();
    let ledger = serde_json::from_str(&serde_json::to_string(bench.engine.ledger()).unwrap()).unwrap();
    (bench.now.wall, bench.now.uptime) = (bench.now.wall + SignedDuration::from_secs(down), Duration::from_secs(up));
    *bench = Bench::stopped(text, ledger, bench.now);
    bench.input(Input::Start { boot })
}

#[test]
fn after_downtime_only_the_latest_slot_runs_and_only_if_it_is_fresh_or_caught_up() {
    for (schedule, more, down, up, expected) in [
        ("*/10 * * * * *", "", 45, 9999, "missed-3 launch"),
        ("0 3 * * *", "", HOUR + 59, 9999, "launch"),
        ("0 3 * * *", "", HOUR + 60, 9999, "missed-1"),
        ("0 3 * * *", "", HOUR + 30, 20, "missed-1"),
        ("0 3 * * *", "catch_up = '2h'", HOUR + 30, 20, "catch-up"),
        ("0 3 * * *", "catch_up = '2h'", 50 * HOUR, 20, "missed-2 catch-up"),
        ("0 3 * * *", "catch_up = '2h'", 52 * HOUR, 20, "missed-3"),
        ("0 3 * * *", "enabled = false", 52 * HOUR, 20, ""),
    ] {
        let text = job(schedule, more);
        let mut bench = Bench::new(&text, "2027-01-01T02:00:00Z");
        assert_eq!(restart(&mut bench, &text, down, up, 1), expected, "{schedule} {more}, down {down}s");
    }
}

#[test]
fn a_new_job_or_a_new_schedule_owes_no_earlier_slots() {
    let mut bench = Bench::new("", "2027-01-01T02:00:00Z");
    assert_eq!(restart(&mut bench, &job("0 3 * * *", "catch_up = '1d'"), HOUR + 5, 9999, 1), "");
    assert_eq!(
        [bench.pass(600), bench.input(Input::Table(crate::table(&job("* * * * *", "")))), bench.pass(55)],
        ["", "", "launch"]
    );
}

#[test]
fn reboot_jobs_run_once_for_each_boot() {
    let text = job("@reboot", "");
    let mut bench = Bench::new(&text, "2027-01-01T02:00:00Z");
    assert_eq!(bench.launched.len(), 1);
    bench.engine.ledger_mut().apply(&bench.launched[0].event(
        bench.now.wall,
        "here",
        solocron::model::EventKind::lock_error(String::new()),
    ));
    assert_eq!([restart(&mut bench, &text, 5, 99, 1), restart(&mut bench, &text, 5, 9, 2)], ["", "launch"]);
}

#[test]
fn a_step_forward_gives_no_burst_and_a_fixed_time_jumped_over_runs_once() {
    for (schedule, step, expected) in [
        ("*/5 * * * *", 2 * HOUR + 90, "missed-24"),
        ("*/5 * * * *", 2 * HOUR + 30, "missed-23 launch"),
        ("0,30 3 * * *", 4 * HOUR, "missed-1 launch"),
        ("0 3 * * *", 4 * HOUR, "missed-1"),
    ] {
        assert_eq!(
            Bench::new(&job(schedule, ""), "2027-01-01T02:00:00Z").step_clock(step),
            expected,
            "{schedule} by {step}s"
        );
    }
}

#[test]
fn a_step_back_repeats_only_wildcard_slots_and_those_only_beyond_a_minute() {
    for (schedule, step, again) in [
        ("0 * * * *", 55, ""),
        ("0 * * * *", 600, "launch"),
        ("0 3 * * *", 2 * HOUR, ""),
        ("0 3 * * *", 4 * HOUR, "launch"),
    ] {
        let mut bench = Bench::new(&job(schedule, ""), "2027-01-01T02:59:59Z");
        assert_eq!(
            [bench.pass(1), bench.step_clock(-step), bench.pass(step as u64)],
            ["launch", "", again],
            "{schedule} by {step}s"
        );
    }
}

#[test]
fn a_slot_run_by_hand_after_a_step_back_makes_no_future_slot_missed() {
    let text = job("*/5 * * * *", "");
    let mut bench = Bench::new(&text, "2027-01-01T01:00:01Z");
    let mut ledger: Ledger = serde_json::from_value(serde_json::json!(bench.engine.ledger())).unwrap();
    let spec = RunSpec::on_request(bench.engine.new_run(), name("a"), Trigger::Manual, bench.now.uptime, None);
    let spec = RunSpec { slot: Some("2027-01-01T01:25:00Z".parse().unwrap()), ..spec };
    let start =
        EventKind::Start { pid: 2, attempt: 2, waited_ms: 0, user: None, runner: ProcessId { pid: 1, stamp: 0 } };
    ledger.apply(&spec.event(bench.now.wall, "host", start));
    assert_eq!(Bench::stopped(&text, ledger, bench.now).input(Input::Start { boot: 1 }), "");
}

#[test]
fn jitter_delays_every_slot_by_the_same_amount_and_leaves_the_slot_itself() {
    let mut bench = Bench::new(&job("0 * * * *", "jitter = '30m'"), "2027-01-01T02:45:00Z");
    let delay = bench.engine.table().jobs[0].jitter_on("here");
    assert!(
        !delay.is_zero()
            && delay <= Duration::from_secs(1800)
            && delay != bench.engine.table().jobs[0].jitter_on("there")
    );
    for hour in ["03", "04"] {
        bench.now.wall = bench.engine.wake().wall.unwrap();
        assert_eq!(bench.input(Input::Tick), "launch");
        let slot = bench.launched.last().unwrap().slot.unwrap();
        assert_eq!((slot.to_string(), slot + delay), (format!("2027-01-01T{hour}:00:00Z"), bench.now.wall));
    }
}

#[test]
fn a_new_host_catches_up_on_the_slot_that_its_fleet_has_not_run() {
    for (last_run, expected) in [("2027-01-01T03:00:00Z", "catch-up"), ("2027-01-02T03:00:00Z", "")] {
        let mut bench = Bench::new(&job("0 3 * * *", "catch_up = '2h'"), "2027-01-02T04:00:00Z");
        assert_eq!(bench.input(Input::FleetRan(name("a"), last_run.parse().unwrap())), expected);
    }
}

#[test]
fn a_boot_with_a_wrong_clock_repeats_nothing_once_the_clock_is_put_right() {
    let text = job("0 3 * * *", "");
    let mut bench = Bench::new(&text, "2027-01-05T02:59:59Z");
    assert_eq!(bench.pass(1), "launch");
    bench.engine.ledger_mut().apply(&bench.launched[0].event(
        bench.now.wall,
        "here",
        solocron::model::EventKind::lock_error(String::new()),
    ));
    assert_eq!(
        [restart(&mut bench, &text, -72 * HOUR, 9, 2), bench.step_clock(73 * HOUR), bench.pass(23 * 3600)],
        ["", "", "launch"]
    );
}

#[test]
fn a_job_whose_file_was_broken_at_start_up_still_has_its_slots_accounted_for() {
    let text = job("0 * * * *", "");
    let mut bench = Bench::new(&text, "2027-01-01T02:30:00Z");
    let broken = std::sync::Arc::new(solocron::model::Table { incomplete: true, ..Default::default() });
    bench.engine =
        solocron::engine::Engine::new(broken, bench.engine.ledger().clone(), "here", fastrand::Rng::with_seed(1));
    assert_eq!([bench.input(Input::Start { boot: 1 }), bench.pass(3 * 3600)], ["", ""]);
    assert_eq!([bench.input(Input::Table(crate::table(&text))), bench.pass(0)], ["missed-3", ""]);
}

#[test]
fn missed_slots_are_uncertain_only_from_an_unclean_stop_to_the_next_boot_of_the_kernel() {
    let text = job("0 * * * *", "");
    for (is_clean, up, boot, expected) in [
        (false, 2 * 3600, 2, "uncertain-3 missed-2"),
        (false, 10, 2, "uncertain-5"),
        (true, 10, 2, "missed-5"),
        (false, 99_999, 1, "missed-5"),
        // A container is started again on a kernel that stayed up.
        (false, 99_999, 2, "missed-5"),
    ] {
        let mut bench = Bench::new(&text, "2027-01-01T02:30:00Z");
        if is_clean {
            bench.input(Input::Shutdown);
            bench.engine.note_clean_stop();
        }
        assert_eq!(restart(&mut bench, &text, 5 * HOUR, up, boot), expected, "clean: {is_clean}, up {up}s");
    }
}

#[test]
fn slots_before_a_boot_are_uncertain_also_when_the_clock_is_only_corrected_later() {
    let text = job("0 * * * *", "");
    let mut bench = Bench::new(&text, "2027-01-01T02:30:00Z");
    assert_eq!(restart(&mut bench, &text, 0, 10, 2), "");
    assert_eq!([bench.step_clock(2 * HOUR), bench.pass(2 * 3600)], ["uncertain-2", "missed-2"]);
}

#[test]
fn a_slot_whose_run_is_adopted_with_no_start_in_the_log_is_uncertain() {
    let text = job("0 * * * *", "");
    let mut bench = Bench::new(&text, "2027-01-01T02:30:00Z");
    let ledger = bench.engine.ledger().clone();
    assert_eq!([bench.pass(1800), bench.pass(600)], ["launch", ""]);
    let spec = bench.launched.remove(0);
    let mut bench = Bench::stopped(&text, ledger, bench.now);
    bench.input(Input::Adopt { spec, lock: None, fingerprints: Vec::new(), holder: Default::default() });
    assert_eq!(bench.input(Input::Start { boot: 1 }), "uncertain-1");
}

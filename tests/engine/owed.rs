//! What becomes of work that is owed: waits, retries, pools, chains and workers, one case each.

use std::collections::BTreeMap;
use std::time::Duration;

use solocron::engine::Input;
use solocron::model::{EventKind, Exit, Holder, Outcome, Pause, RunSpec, StopMode, Trigger, Wait};
use solocron::sys::proc::ProcessId;

use crate::policies::{Bench, name};
use crate::slots::restart;

const BEFORE_THREE: &str = "2027-01-01T02:59:59Z";
const HOUR: i64 = 3600;

fn nightly(job: &str, keys: &str) -> String {
    format!("[jobs.{job}]\nschedule = '0 3 * * *'\ncommand = '{job}'\n{keys}\n")
}

impl Bench {
    fn run_of(&self, job: &str) -> RunSpec {
        self.launched.iter().rfind(|spec| spec.job == name(job)).unwrap().clone()
    }

    /// Applies a runner's event, as the daemon does when it has read it.
    fn log(&mut self, spec: &RunSpec, kind: EventKind) -> String {
        self.engine.ledger_mut().apply(&spec.event(self.now.wall, "here", kind));
        self.input(Input::LogRead)
    }

    fn start(&mut self, job: &str) -> RunSpec {
        let (spec, runner) = (self.run_of(job), ProcessId { pid: 1, stamp: 0 });
        self.log(&spec, EventKind::Start { pid: 7, attempt: spec.attempt, waited_ms: 0, user: None, runner });
        self.input(Input::Holding(spec.run, Holder::default()));
        spec
    }

    /// Starts and ends a job's latest run, and returns what follows.
    fn finish(&mut self, job: &str, exit: Exit) -> String {
        let spec = self.start(job);
        let read = self.log(&spec, EventKind::Exit(Exit { attempt: spec.attempt, ..exit }));
        [read, self.input(Input::Ended(spec.run))].join(" ").trim().to_owned()
    }

    fn succeed(&mut self, job: &str) -> String {
        self.finish(job, Exit::default())
    }

    fn waits(&self) -> Vec<String> {
        let waiting = self.engine.waiting(self.now).into_iter().filter(|(_, run)| run.wait != Wait::Launch);
        waiting
            .map(|(job, run)| format!("{job}: {}", run.wait.describe(run.holder.as_ref(), &job, self.now.wall)))
            .collect()
    }
}

fn failure() -> Exit {
    Exit { outcome: Outcome::Failure, ..Exit::default() }
}

#[test]
fn a_queued_run_is_owed_through_a_restart_or_a_reboot_until_its_timeout() {
    let text = nightly("a", "lock = 'x'") + &nightly("b", "lock = 'x'\noverlap = 'queue'");
    for (down, up, boot, expected) in
        [(5, 9999, 1, "launch"), (HOUR - 5, 20, 2, "launch"), (HOUR, 9999, 1, "queue_timeout")]
    {
        let mut bench = Bench::new(&text, BEFORE_THREE);
        bench.pass(1);
        bench.start("a");
        assert_eq!(bench.input(Input::Shutdown), "");
        let queued = bench.engine.waiting(bench.now)[0].1.clone();
        assert_eq!(restart(&mut bench, &text, down, up, boot), expected);
        assert!(bench.launched.iter().all(|spec| (spec.run, spec.slot) == (queued.run, queued.slot)));
    }
}

#[test]
fn a_slot_gives_the_holder_two_seconds_or_a_twentieth_of_its_interval() {
    for (schedule, interval, grace_ms) in [("* * * * *", 60, 2000), ("*/10 * * * * *", 10, 500)] {
        for (overrun_ms, expected) in [(grace_ms - 1, "launch"), (grace_ms, "busy")] {
            let mut bench = Bench::new(&format!("[jobs.a]\nschedule = '{schedule}'\ncommand = 'a'"), BEFORE_THREE);
            bench.pass(1);
            let run = bench.start("a").run;
            assert_eq!(bench.pass(interval), "");
            bench.now.uptime += Duration::from_millis(overrun_ms);
            assert_eq!(bench.input(Input::Ended(run)), expected);
        }
    }
}

#[test]
fn a_slot_waits_for_its_store_until_its_next_slot_or_its_timeout() {
    for (schedule, keys, seconds) in
        [("*/5 * * * *", "", 300), ("0 3 * * *", "", 3600), ("0 3 * * *", "catch_up = '2h'", 7200)]
    {
        let job = format!("schedule = '{schedule}'\ncommand = 'a'\nlock_store = 'redis://store'\n{keys}");
        let mut bench = Bench::new(&format!("fleet = 'f'\n[jobs.a]\n{job}"), BEFORE_THREE);
        bench.pass(1);
        let run = bench.latest();
        let down =
            || Input::Blocked { run, wait: Wait::Store { error: "refused".into() }, holder: None, queued: false };
        assert_eq!([bench.input(down()), bench.pass(seconds - 1), bench.input(down())], ["queue", "launch", ""]);
        assert_eq!(bench.waits(), ["a: waiting for its store: refused"]);
        assert!(bench.pass(1).starts_with("lock_error"));
    }
}

#[test]
fn a_catch_up_waits_for_the_boot_and_its_jitter_and_yields_to_a_later_success() {
    let text = nightly("a", "catch_up = '1d'\njitter = '10m'");
    let jitter = crate::table(&text).jobs[0].jitter_on("here").as_secs() + 1;
    let booting = || {
        let mut bench = Bench::new(&text, BEFORE_THREE);
        bench.now.wall += jiff::SignedDuration::from_hours(5);
        let mut bench = Bench::stopped(&text, bench.engine.ledger().clone(), bench.now);
        bench.input(Input::Booting(true));
        assert_eq!(bench.input(Input::Start { boot: 1 }), "queue");
        assert_eq!(bench.waits(), ["a: waiting for the boot to finish"]);
        bench
    };
    let mut bench = booting();
    assert_eq!([bench.input(Input::Booting(false)), bench.pass(jitter - 2), bench.pass(2)], ["", "", "catch-up"]);
    let mut bench = booting();
    assert_eq!([bench.pass(299), bench.pass(1), bench.pass(jitter)], ["", "", "catch-up"]);
    let mut bench = booting();
    bench.manual("a", None);
    bench.succeed("a");
    assert_eq!(bench.input(Input::Booting(false)), "superseded");
}

#[test]
fn a_slot_of_a_schedule_that_was_edited_during_the_downtime_is_not_caught_up_on() {
    let mut bench = Bench::new(&nightly("a", "catch_up = '1d'").replace("0 3", "0 9"), BEFORE_THREE);
    assert_eq!(restart(&mut bench, &nightly("a", "catch_up = '1d'"), HOUR, 9999, 1), "missed-1");
}

#[test]
fn an_interrupted_attempt_is_followed_by_the_next_unless_it_was_stopped() {
    for (is_stopped, expected) in [(false, ["", "", "launch"]), (true, ["shutdown", "", ""])] {
        let mut bench = Bench::new(&nightly("a", "retries = 2"), BEFORE_THREE);
        bench.pass(1);
        let first = bench.run_of("a");
        if is_stopped {
            bench.input(Input::Stop(first.run, StopMode::Graceful));
        }
        bench.finish("a", Exit { outcome: Outcome::Lost, retry_in_ms: Some(40_000), ..Exit::default() });
        assert_eq!(bench.waits(), ["a: retry 1 in 40s"]);
        assert_eq!([bench.input(Input::Retry(first.run)), bench.pass(39), bench.pass(1)], expected);
        let last = bench.run_of("a");
        assert_eq!((last.run, last.slot, last.attempt), (first.run, first.slot, if is_stopped { 1 } else { 2 }));
    }
}

#[test]
fn a_pool_is_filled_in_order_and_its_waiting_runs_hold_no_lock() {
    let jobs = ["a", "b", "c", "d"].map(|job| nightly(job, "pool = 'heavy'")).concat();
    let table = |size| format!("[pools]\nheavy = {size}\n{jobs}[jobs.other]\ncommand = 'o'\nlock = 'c'");
    let mut bench = Bench::new(&table(2), BEFORE_THREE);
    assert_eq!(bench.pass(1), "launch launch queue queue");
    assert_eq!(bench.waits(), ["c: waiting for pool heavy, behind a", "d: waiting for pool heavy, behind a"]);
    assert_eq!([bench.manual("d", None), bench.manual("other", None)], ["busy", "launch"]);
    bench.start("other");
    // The lock of `c` is busy now, so it passes its turn on.
    assert_eq!([bench.succeed("a"), bench.succeed("other")], ["launch", ""]);
    assert_eq!(bench.launched.last().unwrap().job, name("d"));
    assert_eq!(bench.input(Input::Table(crate::table(&table(3)))), "launch");
    assert_eq!(bench.launched.last().unwrap().job, name("c"));
}

#[test]
fn a_chain_follows_each_slot_and_goes_on_after_a_later_success() {
    let text = nightly("a", "")
        + &nightly("b", "")
        + "[jobs.c]\nafter = ['a', 'b']\ncommand = 'c'\n[jobs.d]\nafter = 'c'\ncommand = 'd'";
    let mut bench = Bench::new(&text, BEFORE_THREE);
    bench.pass(1);
    let slot = bench.run_of("a").slot;
    assert_eq!(
        [bench.succeed("a"), bench.finish("b", failure()), bench.input(Input::LogRead)],
        ["", "upstream", "upstream"]
    );
    bench.manual("b", None);
    assert_eq!(bench.succeed("b"), "", "a manual run with no slot starts nothing");
    let by_hand = |bench: &mut Bench, attempt| {
        let spec = RunSpec::on_request(bench.engine.new_run(), name("b"), Trigger::Manual, bench.now.uptime, None);
        bench.input(Input::Run(RunSpec { slot, attempt, ..spec }));
        bench.succeed("b")
    };
    assert_eq!([by_hand(&mut bench, 2), bench.succeed("c")], ["launch", "launch"]);
    assert_eq!((bench.run_of("d").slot, bench.run_of("d").trigger), (slot, Trigger::After));
    // The daemon is killed before `d` has an event.
    assert_eq!(restart(&mut bench, &text, 600, 9999, 1), "launch");
    bench.succeed("d");
    assert_eq!(by_hand(&mut bench, 3), "", "what has run is not run again");
}

#[test]
fn a_slot_that_is_run_by_hand_is_no_longer_owed() {
    let mut bench = Bench::new(&nightly("a", "retries = 1"), BEFORE_THREE);
    bench.pass(1);
    let owed = bench.run_of("a");
    bench.finish("a", Exit { retry_in_ms: Some(40_000), ..failure() });
    bench.input(Input::Retry(owed.run));
    let spec = RunSpec::on_request(bench.engine.new_run(), name("a"), Trigger::Manual, bench.now.uptime, None);
    bench.input(Input::Run(RunSpec { slot: owed.slot, attempt: 2, ..spec }));
    bench.succeed("a");
    assert_eq!((bench.waits(), bench.pass(60)), (vec![], String::new()));
}

#[test]
fn a_worker_is_restarted_ever_more_slowly_until_it_lasts_a_minute() {
    let mut bench = Bench::new("[jobs.w]\nschedule = '@always'\ncommand = 'w'", BEFORE_THREE);
    for (lasts, delay) in [(0, 1), (0, 2), (59, 4), (0, 8), (0, 16), (0, 32), (0, 60), (0, 60), (60, 1), (0, 2)] {
        let run = bench.start("w").run;
        bench.pass(lasts);
        assert_eq!([bench.input(Input::Ended(run)), bench.pass(delay - 1), bench.pass(1)], ["", "", "launch"]);
    }
    let run = bench.start("w").run;
    let pause = Pause::starting(bench.now.wall, Some(Duration::from_secs(100)));
    bench.input(Input::Pauses(BTreeMap::from([(name("w"), pause)])));
    assert_eq!([bench.input(Input::Ended(run)), bench.pass(99), bench.pass(2)], ["", "", "launch"]);
    assert_eq!(bench.input(Input::Table(crate::table(""))), "stop");
    assert_eq!([bench.input(Input::Ended(bench.latest())), bench.pass(100)], ["", ""]);
}

#[test]
fn a_chain_goes_on_once_the_file_of_its_next_job_can_be_read() {
    let (head, whole) = (nightly("dump", ""), nightly("dump", "") + "[jobs.upload]\nafter = 'dump'\ncommand = 'u'");
    let mut bench = Bench::new(&whole, BEFORE_THREE);
    bench.pass(1);
    let dump = bench.start("dump");
    let mut next =
        Bench::stopped("", serde_json::from_value(serde_json::json!(bench.engine.ledger())).unwrap(), bench.now);
    let mut incomplete = std::sync::Arc::into_inner(crate::table(&head)).unwrap();
    incomplete.incomplete = true;
    next.input(Input::Table(incomplete.into()));
    next.input(Input::Start { boot: 1 });
    assert_eq!(next.log(&dump, EventKind::Exit(Exit { attempt: 1, ..Exit::default() })), "");
    assert_eq!(next.input(Input::Table(crate::table(&whole))), "launch");
    assert_eq!(next.run_of("upload").slot, dump.slot);
}

#[test]
fn a_slot_behind_a_run_that_waits_for_its_store_is_not_told_that_it_is_running() {
    let mut bench = Bench::new("[jobs.a]\nschedule = '* * * * *'\ncommand = 'a'", BEFORE_THREE);
    assert_eq!(bench.pass(1), "launch");
    let first = bench.latest();
    bench.input(Input::Delayed(first, Wait::Store { error: "it has just started".into() }, Holder::default()));
    assert_eq!([bench.pass(60), bench.pass(3)], ["", "busy"]);
    let skip = &bench.engine.ledger().blocked(&name("a")).unwrap().latest;
    let zone = &bench.engine.table().jobs[0].timing.timezone;
    assert_eq!(skip.detail(zone), format!("busy: the earlier run {first} is still waiting for its store"));
}

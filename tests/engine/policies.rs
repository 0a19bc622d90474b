//! What the engine does for every policy, in every state of the lock, on every input.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use solocron::engine::{Action, Engine, Input, Ledger, Now};
use solocron::model::{EventKind, Holder, Name, Pause, RunId, RunSpec, StopMode, Trigger};

use crate::table;

/// An engine with a clock of its own, whose actions come back as words.
pub struct Bench {
    pub engine: Engine,
    pub now: Now,
    pub launched: Vec<RunSpec>,
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

impl Bench {
    pub fn new(text: &str, start: &str) -> Self {
        let mut bench = Self::stopped(
            text,
            Ledger::default(),
            Now { wall: start.parse().unwrap(), uptime: Duration::from_secs(1_000_000) },
        );
        bench.input(Input::Start { boot: 1 });
        bench
    }

    pub fn stopped(text: &str, ledger: Ledger, now: Now) -> Self {
        Self {
            engine: Engine::new(table(text), ledger, "here", fastrand::Rng::with_seed(now.wall.as_second() as u64)),
            now,
            launched: Vec::new(),
        }
    }

    pub fn input(&mut self, input: Input) -> String {
        let actions = self.engine.step(self.now, input);
        let word = |action| match action {
            Action::Launch(_, spec) => {
                self.launched.push(spec.clone());
                Some(if spec.trigger == Trigger::CatchUp { "catch-up".into() } else { "launch".to_owned() })
            }
            Action::Stop(_, StopMode::Immediate | StopMode::Replace) => Some("stop".into()),
            Action::Stop(_, StopMode::Graceful | StopMode::Hurried) => Some("shutdown".into()),
            Action::Stop(_, StopMode::IfWaiting | StopMode::Pause | StopMode::Leave) => Some("withdraw".into()),
            Action::Log(event) => {
                self.engine.ledger_mut().apply(&event);
                Some(match event.kind {
                    EventKind::Skip(skip) => skip.reason.to_string(),
                    EventKind::Missed { count, uncertain: true, .. } => format!("uncertain-{count}"),
                    EventKind::Missed { count, .. } => format!("missed-{count}"),
                    what => what.name().to_owned(),
                })
            }
            Action::PassedOver { .. } => Some("passed-over".into()),
            Action::Checkpoint => None,
        };
        actions.into_iter().filter_map(word).collect::<Vec<_>>().join(" ")
    }

    pub fn pass(&mut self, seconds: u64) -> String {
        self.now.uptime += Duration::from_secs(seconds);
        self.step_clock(seconds as i64)
    }

    pub fn step_clock(&mut self, seconds: i64) -> String {
        self.now.wall += SignedDuration::from_secs(seconds);
        self.input(Input::Tick)
    }

    pub fn manual(&mut self, job: &str, wait: Option<u64>) -> String {
        let spec = RunSpec::on_request(
            self.engine.new_run(),
            name(job),
            Trigger::Manual,
            self.now.uptime,
            wait.map(Duration::from_secs),
        );
        self.input(Input::Run(spec))
    }

    pub fn latest(&self) -> RunId {
        self.launched.last().unwrap().run
    }

    pub fn hold(&mut self) -> String {
        self.input(Input::Holding(self.latest(), Holder { pid: Some(7), ..Holder::default() }))
    }
}

const POLICIES: [&str; 4] = ["skip", "queue", "replace", "allow"];

fn two_jobs(policy: &str) -> String {
    format!(
        "[jobs.a]\nschedule = '* * * * *'\ncommand = 'a'\noverlap = '{policy}'\nqueue_timeout = '90s'\n[jobs.b]\ncommand = 'b'\nlock = 'a'"
    )
}

/// A bench one second before a slot of `a`, with the lock in the state named.
fn in_state(policy: &str, state: &str) -> Bench {
    let mut bench = Bench::new(&two_jobs(policy), "2027-01-01T00:00:01Z");
    bench.pass(58);
    match state {
        "free" => return bench,
        "own" | "starting" | "outside" | "queued" => bench.manual("a", Some(3600)),
        _ => bench.manual("b", None),
    };
    match state {
        "starting" => String::new(),
        "outside" => bench.input(Input::Waiting(bench.latest(), Holder { pid: Some(9), ..Holder::default() })),
        _ => bench.hold(),
    };
    if state == "queued" {
        bench.pass(1);
        bench.pass(2);
        bench.pass(57);
    }
    bench
}

#[test]
fn every_policy_in_every_state_of_the_lock_on_every_input() {
    // The lock is free; held by a run of this job; held by another job; wanted by a runner that has not reported;
    // held by an outsider for whom a runner waits; or held by this job with its last slot already dealt with.
    #[rustfmt::skip]
    let expected = [
        // state     input        skip             queue              replace            allow
        ("free",     "slot",     ["launch",        "launch",          "launch",          "launch"]),
        ("own",      "slot",     ["busy",          "queue",           "stop",            "launch"]),
        ("other",    "slot",     ["busy",          "queue",           "busy",            "launch"]),
        ("starting", "slot",     ["",              "",                "",                "launch"]),
        ("outside",  "slot",     ["busy",          "queue",           "busy",            "launch"]),
        ("queued",   "slot",     ["busy",          "queue_full",      "stop",            "launch"]),
        ("free",     "run",      ["launch",        "launch",          "launch",          "launch"]),
        ("own",      "run",      ["busy",          "busy",            "busy",            "launch"]),
        ("other",    "run",      ["busy",          "busy",            "busy",            "launch"]),
        ("starting", "run",      ["",              "",                "",                "launch"]),
        ("outside",  "run",      ["busy",          "busy",            "busy",            "launch"]),
        ("queued",   "run",      ["busy",          "busy",            "busy",            "launch"]),
        ("free",     "wait",     ["launch",        "launch",          "launch",          "launch"]),
        ("own",      "wait",     ["queue",         "queue",           "queue",           "launch"]),
        ("other",    "wait",     ["queue",         "queue",           "queue",           "launch"]),
        ("starting", "wait",     ["",              "",                "",                "launch"]),
        ("outside",  "wait",     ["queue",         "queue",           "queue",           "launch"]),
        ("queued",   "wait",     ["queue",         "queue",           "queue",           "launch"]),
        ("own",      "end",      ["",              "",                "",                ""]),
        ("other",    "end",      ["",              "",                "",                ""]),
        ("starting", "end",      ["",              "",                "",                ""]),
        ("outside",  "end",      ["",              "",                "",                ""]),
        ("queued",   "end",      ["",              "launch",          "",                ""]),
        ("free",     "paused",   ["paused",        "paused",          "paused",          "paused"]),
        ("own",      "paused",   ["paused",        "paused",          "paused",          "paused"]),
        ("other",    "paused",   ["paused",        "paused",          "paused",          "paused"]),
        ("starting", "paused",   ["paused",        "paused",          "paused",          "paused"]),
        ("outside",  "paused",   ["paused",        "paused",          "paused",          "paused"]),
        ("queued",   "paused",   ["paused",        "paused paused",   "paused",          "paused"]),
        ("free",     "removed",  ["",              "",                "",                ""]),
        ("own",      "removed",  ["",              "",                "",                ""]),
        ("other",    "removed",  ["",              "",                "",                ""]),
        ("starting", "removed",  ["",              "",                "",                ""]),
        ("outside",  "removed",  ["withdraw",      "withdraw",        "withdraw",        "withdraw"]),
        ("queued",   "removed",  ["",              "shutdown",        "",                ""]),
        ("free",     "shutdown", ["",              "",                "",                ""]),
        ("own",      "shutdown", ["",              "",                "",                ""]),
        ("other",    "shutdown", ["",              "",                "",                ""]),
        ("starting", "shutdown", ["",              "",                "",                ""]),
        ("outside",  "shutdown", ["withdraw",      "withdraw",        "withdraw",        "withdraw"]),
        ("queued",   "shutdown", ["",              "",                "",                ""]),
    ];
    for (state, input, actions) in expected {
        for (policy, expected) in POLICIES.into_iter().zip(actions) {
            let mut bench = in_state(policy, state);
            let steps = match input {
                // A slot that finds its lock busy gives the holder two seconds.
                "slot" => vec![bench.pass(1), bench.pass(2)],
                "run" => vec![bench.manual("a", None)],
                "wait" => vec![bench.manual("a", Some(10))],
                "end" => vec![bench.input(Input::Ended(bench.launched[0].run))],
                "paused" => vec![
                    bench.input(Input::Pauses(BTreeMap::from([(name("a"), Pause::starting(Timestamp::MIN, None))]))),
                    bench.pass(1),
                ],
                "removed" => vec![bench.input(Input::Table(table(""))), bench.pass(1)],
                _ => vec![bench.input(Input::Shutdown), bench.pass(1)],
            };
            assert_eq!(steps.join(" ").trim(), expected, "overlap = {policy}, lock {state}, input {input}");
        }
    }
}

#[test]
fn a_slot_behind_a_starting_runner_is_decided_by_what_becomes_of_that_runner() {
    for (policy, when_it_holds) in POLICIES.into_iter().zip(["busy", "queue", "stop"]) {
        let waiting = || {
            let mut bench = in_state(policy, "starting");
            bench.pass(1);
            bench
        };
        let mut bench = waiting();
        assert_eq!([bench.hold(), bench.pass(2)].concat(), when_it_holds);
        let mut bench = waiting();
        assert_eq!(bench.input(Input::Ended(bench.latest())), "launch");
        assert_eq!(waiting().pass(5), if policy == "queue" { "queue" } else { "busy" });
    }
}

#[test]
fn a_replacement_starts_when_the_old_run_has_ended_and_gives_up_if_it_does_not() {
    let mut bench = in_state("replace", "own");
    bench.pass(1);
    assert_eq!(bench.input(Input::Ended(bench.latest())), "launch");
    bench.hold();
    assert_eq!([bench.pass(60), bench.pass(14), bench.pass(1)], ["stop", "", "busy"]);
}

#[test]
fn queued_runs_start_in_order_and_time_out_on_a_clock_that_steps_do_not_move() {
    let mut bench = in_state("queue", "other");
    assert_eq!([bench.manual("b", Some(500)), bench.pass(1), bench.manual("b", Some(20))], ["queue", "queue", "queue"]);
    assert_eq!(
        [bench.step_clock(40), bench.step_clock(-40), bench.pass(19), bench.pass(1)],
        ["", "", "", "queue_timeout"]
    );
    for job in ["b", "a"] {
        assert_eq!(bench.input(Input::Ended(bench.latest())), "launch");
        assert_eq!(bench.launched.last().unwrap().job, name(job));
    }
}

#[test]
fn a_running_job_stays_busy_through_any_edit() {
    let job = |name: &str, more: &str| format!("[jobs.{name}]\nschedule = '* * * * *'\n{more}\n");
    for (edits, expected) in [
        (vec![job("a", "command = 'changed'")], "busy"),
        (vec![job("a", "command = 'a'\nlock = 'moved'")], "busy"),
        (vec![String::new(), job("a", "command = 'changed'")], "busy"),
        (vec![job("renamed", "command = 'a'")], "busy"),
        (vec![job("renamed", "command = 'a'"), job("again", "command = 'a'")], "busy"),
        (vec![job("renamed", "command = 'a'\noverlap = 'replace'")], "stop"),
        (vec![job("unrelated", "command = 'other'")], "launch"),
    ] {
        let mut bench = in_state("skip", "own");
        edits.iter().for_each(|text| drop(bench.input(Input::Table(table(text)))));
        assert_eq!([bench.pass(1), bench.pass(2)].concat(), expected, "{edits:?}");
    }
}

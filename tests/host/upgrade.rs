//! A state folder that 0.1.0 wrote, opened after an upgrade and a reboot, on a clock that is set to just after it.

use std::fs;
use std::path::Path;
use std::process::Command;

use jiff::Timestamp;

use crate::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/host/fixtures/0.1.0");
/// The minute in which the fixture's jobs were due. It was copied five seconds later.
const MINUTE: &str = "2027-01-04T22:43";
/// A lock's record is named after its path, so the folder has to be where it was.
const STATE: &str = "/var/lib/solocron";

/// Notes each attempt in `ran`, which comes with the lines of those that 0.1.0 started.
const JOB: &str = r#"#!/bin/sh
echo $SOLOCRON_JOB $SOLOCRON_SLOT $SOLOCRON_ATTEMPT >>ran
echo "output of $SOLOCRON_JOB, attempt $SOLOCRON_ATTEMPT"
eval "$1"
"#;

struct Upgraded {
    _mount: Mount,
    sandbox: Sandbox,
    /// How many seconds its clock is ahead.
    ahead: i64,
}

impl Upgraded {
    fn new() -> Option<Self> {
        if !available("libfaketime", faketime().is_some()) {
            return None;
        }
        let sandbox = Sandbox::new();
        Ran::of(sandbox.program("cp").args(["-rT", "--no-preserve=mode", FIXTURE, "."])).expect(0);
        sandbox.script("job", JOB);
        let mount = Mount::tmpfs(Path::new("/var/lib"), "mode=755")?;
        Ran::of(&mut sandbox.shell(&format!("mv state {STATE} && chmod -R go= {STATE} && ln -s {STATE} state")))
            .expect(0);
        let ahead = slot(20).parse::<Timestamp>().unwrap().duration_since(Timestamp::now()).as_secs();
        Some(Self { _mount: mount, sandbox, ahead })
    }

    fn solocron(&self, args: &[&str]) -> Command {
        let mut command = self.sandbox.solocron(args);
        command.env("SOLOCRON_STATE_DIR", STATE).env("LD_PRELOAD", faketime().unwrap());
        command.env("FAKETIME", format!("{:+}", self.ahead));
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1");
        command
    }

    fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.solocron(args))
    }

    fn daemon(&self) -> Background {
        self.sandbox.daemon_from(&mut self.solocron(&["daemon"]))
    }

    fn cause(&self, job: &str, second: u32) -> Value {
        self.run(&["why", job, "--at", &slot(second), "--json"]).expect(0).json()[0]["cause"].clone()
    }

    /// Waits for a later slot of each paused job, by when the daemon has dealt with all that it found due.
    fn await_paused_slots(&self) {
        for job in ["paused", "paused-timed"] {
            assert_eq!(self.sandbox.next("skip", job)["reason"], "paused");
        }
    }

    /// The attempts that have started since the upgrade, by their own witness.
    fn new_attempts(&self) -> Vec<String> {
        let before = fs::read_to_string(format!("{FIXTURE}/ran")).unwrap().lines().count();
        self.sandbox.lines("ran").split_off(before)
    }
}

fn slot(second: u32) -> String {
    format!("{MINUTE}:{second:02}Z")
}

#[test]
fn every_event_output_and_pause_of_0_1_0_is_there() {
    let Some(host) = Upgraded::new() else { return };
    let logged = host.sandbox.events();
    let history = host.run(&["history", "--json", "-n", "1000"]).expect(0).json();
    assert_eq!(history.len(), logged.len());
    for event in &logged {
        assert!(history.contains(event), "{event} is not in {history:#?}");
    }

    let starts: Vec<&Value> = logged.iter().filter(|event| event["event"] == "start").collect();
    assert_eq!(starts.len(), host.sandbox.lines("ran").len());
    for start in starts {
        let (job, run) = (start["job"].as_str().unwrap(), start["run"].as_str().unwrap());
        let output = host.run(&["logs", job, "--run", run]).expect(0).stdout;
        assert!(output.contains(&format!("output of {job}, attempt {}\n", start["attempt"])), "{start}: {output}");
    }
    let truncated = host.run(&["logs", "done"]).expect(0).stdout;
    assert!(truncated.contains("\n1\n2\n") && truncated.ends_with("\n999\n1000\n") && !truncated.contains("\n500\n"));

    for (job, second, cause) in [
        ("done", 0, "ran"),
        ("failed", 0, "failed"),
        ("retried", 0, "ran"),
        ("skipped", 3, "busy"),
        ("paused", 2, "paused"),
    ] {
        assert_eq!(host.cause(job, second), cause, "{job}");
    }
    let pause = |job| host.run(&["status", job, "--json"]).expect(0).json()[0]["pause"].clone();
    let (untimed, timed) = (pause("paused"), pause("paused-timed"));
    assert!(untimed["since"].is_string() && untimed["until"].is_null(), "{untimed}");
    assert_eq!(time(&timed["until"]).duration_since(time(&timed["since"])).as_secs(), 3600);
}

#[test]
fn the_daemon_retries_or_reports_what_0_1_0_left_and_repeats_nothing() {
    let Some(host) = Upgraded::new() else { return };
    let (mut daemon, sandbox) = (host.daemon(), &host.sandbox);
    assert_eq!(sandbox.first("exit", "running")["outcome"], "lost");
    // 0.1.0 did not keep a wait through a reboot.
    assert_eq!(sandbox.first("missed", "queued")["slot"], slot(3));
    let retry = sandbox.nth(2, "exit", "retrying");
    assert_eq!((&retry["attempt"], &retry["outcome"]), (&2.into(), &"success".into()));
    host.await_paused_slots();
    assert_eq!(host.new_attempts(), [format!("retrying {} 2", slot(0))]);
    host.run(&["run", "done", "--slot", &slot(0)]).expect(75);

    // 0.1.0 has sent the alert for `failed`, so only its recovery is news.
    host.run(&["run", "failed"]).expect(1);
    sandbox.write("mended", "");
    host.run(&["run", "failed"]).expect(0);
    let alerts = |job| sandbox.lines("alerts").into_iter().filter(|it| it.starts_with(job)).collect::<Vec<_>>();
    eventually("the alerts", || alerts("failed").len() >= 2 && !alerts("running").is_empty());
    assert_eq!(daemon.stop(), 0);
    assert_eq!(alerts("failed"), ["failed new failure", "failed recovered failure"]);
    assert_eq!(alerts("running"), ["running new lost"]);
}

/// The ledger is from before the last two slots of `frequent`, so only its lock's record knows that they have run.
#[test]
fn a_claim_of_0_1_0_keeps_a_slot_from_starting_when_the_log_has_lost_it() {
    let Some(host) = Upgraded::new() else { return };
    let log = "state/log/events.2027-01-04.jsonl";
    let is_saved = |line: &&str| time(&serde_json::from_str::<Value>(line).unwrap()["time"]).as_second() % 60 < 2;
    host.sandbox.write(log, &host.sandbox.read(log).split_inclusive('\n').take_while(is_saved).collect::<String>());
    let mut daemon = host.daemon();
    let skip = host.sandbox.first("skip", "frequent");
    assert_eq!((&skip["reason"], &skip["slot"]), (&"claimed".into(), &slot(3).into()));
    assert_eq!(daemon.stop(), 0);
    assert!(!host.new_attempts().iter().any(|attempt| attempt.starts_with("frequent")));
}

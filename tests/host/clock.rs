//! Clock steps, on a clock faked for the daemon and its runners alone.
//!
//! A fake step does not ring the kernel's timer as a true one does, so each is followed by a reload, which has the
//! daemon look at the clock.

use crate::*;

struct Faked {
    daemon: Background,
    sandbox: Sandbox,
}

impl Faked {
    fn start(table: &str, at: &str) -> Option<Self> {
        let library = faketime();
        if !available("libfaketime", library.is_some()) {
            return None;
        }
        let sandbox = Sandbox::with_table(table);
        set(&sandbox, at);
        let mut command = sandbox.solocron(&["daemon"]);
        command
            .env("LD_PRELOAD", library?)
            .env("FAKETIME_TIMESTAMP_FILE", sandbox.path("clock"))
            .env("FAKETIME_NO_CACHE", "1");
        command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1");
        Some(Self { daemon: sandbox.daemon_from(&mut command), sandbox })
    }

    fn step(&self, to: &str) {
        set(&self.sandbox, to);
        self.sandbox.run(&["reload"]).expect(0);
    }

    fn slots(&self, job: &str) -> Vec<String> {
        self.sandbox.all("start", job).iter().map(|start| start["slot"].as_str().unwrap()[11..16].to_owned()).collect()
    }
}

fn set(sandbox: &Sandbox, time: &str) {
    let offset =
        format!("2031-05-05T{time}Z").parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
    std::fs::rename(sandbox.write("clock.new", &format!("{:+}", offset.as_secs())), sandbox.path("clock")).unwrap();
}

const TABLE: &str =
    "[jobs.wild]\nschedule = '0 * * * *'\ncommand = 'true'\n[jobs.fixed]\nschedule = '0 3 * * *'\ncommand = 'true'\n";

#[test]
fn a_step_forward_gives_one_missed_and_the_fixed_time_job_runs_once() {
    let Some(faked) = Faked::start(TABLE, "02:30:00") else { return };
    faked.step("05:30:00");
    faked.sandbox.first("exit", "fixed");
    assert_eq!(faked.sandbox.all("missed", "wild").iter().map(|missed| &missed["count"]).collect::<Vec<_>>(), [3]);
    assert_eq!((faked.slots("wild"), faked.slots("fixed")), (vec![], vec!["03:00".to_owned()]));
}

#[test]
fn after_a_step_back_only_the_wildcard_job_runs_again_and_only_beyond_a_minute() {
    let Some(mut faked) = Faked::start(TABLE, "02:30:00") else { return };
    faked.step("03:00:02");
    let _ = ["wild", "fixed"].map(|job| faked.sandbox.first("exit", job));
    faked.step("02:59:55");
    faked.step("03:20:00");
    faked.step("02:30:00");
    faked.step("03:00:02");
    faked.sandbox.nth(2, "exit", "wild");
    assert_eq!(faked.daemon.stop(), 0);
    assert_eq!((faked.slots("wild").len(), faked.slots("fixed").len(), faked.sandbox.events().len()), (2, 1, 6));
}

#[test]
fn a_step_does_not_move_a_timeout() {
    let Some(faked) = Faked::start(&on_request("{dir}/work", "schedule = '@reboot'\ntimeout = '1h'"), "02:30:00")
    else {
        return;
    };
    faked.sandbox.entered(1);
    faked.step("20:30:00");
    faked.sandbox.release();
    let exit = faked.sandbox.first("exit", "job");
    assert!(
        exit["outcome"] == "success"
            && exit["duration_ms"].as_u64() < Some(3_600_000)
            && exit["time"].as_str().unwrap().contains("T20:"),
        "{exit}"
    );
}

//! The ways in which a daemon ends, and what the next one then owes.

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DaemonEnd {
    Shutdown,
    /// A shutdown under `--detach-runs`.
    Upgrade,
    Kill,
}

impl DaemonEnd {
    pub const ALL: [Self; 3] = [Self::Shutdown, Self::Upgrade, Self::Kill];

    /// Starts a daemon that is to end in this way.
    #[track_caller]
    pub fn start(self, sandbox: &Sandbox) -> Background {
        let args: &[&str] = if self == Self::Upgrade { &["daemon", "--detach-runs"] } else { &["daemon"] };
        sandbox.daemon_from(&mut sandbox.solocron(args))
    }

    #[track_caller]
    pub fn apply(self, daemon: &mut Background) {
        match self {
            Self::Shutdown | Self::Upgrade => assert_eq!(daemon.stop(), 0),
            Self::Kill => daemon.kill(),
        }
    }
}

/// The kinds of a job's events, in order. Those of `solocron lock` under its name are left out.
pub fn kinds(sandbox: &Sandbox, job: &str) -> Vec<String> {
    let events = sandbox.events().into_iter().filter(|event| event["job"] == job && event["trigger"] != "lock");
    events.map(|event| event["event"].as_str().unwrap().to_owned()).collect()
}

/// Checks that a new daemon neither starts a job nor has a run of it waiting, by the time that another job has run twice.
#[track_caller]
pub fn assert_nothing_is_owed(sandbox: &Sandbox, job: &str) {
    let (table, starts) = (sandbox.read("table.toml"), sandbox.all("start", job));
    sandbox.table(&format!("{table}\n[jobs.clock]\nschedule = '* * * * * *'\ncommand = ':'\n"));
    let mut daemon = sandbox.daemon();
    for _ in 0..2 {
        sandbox.next("exit", "clock");
    }
    let status = sandbox.run(&["status", "--json", job]).expect(0).json().remove(0);
    assert!(status["state"] == "idle" && status["queued"] == 0, "{status}");
    assert_eq!(sandbox.all("start", job), starts);
    assert_eq!(daemon.stop(), 0);
    sandbox.table(&table);
}

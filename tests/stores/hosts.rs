//! Hosts, as far as solocron can tell one from another: each has its own name, clock, table and state folder.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use crate::*;

pub fn hosts_are_available() -> bool {
    as_root()
        && available("libfaketime", faketime().is_some())
        && available(
            "UTS namespaces",
            Command::new("unshare").args(["--uts", "true"]).status().is_ok_and(|status| status.success()),
        )
}

pub struct Host {
    sandbox: Sandbox,
    pub name: &'static str,
    /// The `solocron` that it runs.
    pub binary: PathBuf,
    pub url: String,
    pub fleet: &'static str,
    /// By how many seconds its clock is ahead.
    pub ahead: f64,
}

impl Deref for Host {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Host {
    /// In the table, `{dir}` is the `shared` folder, whose `work` is the witness for all hosts.
    pub fn new(name: &'static str, url: String, shared: &Sandbox, table: &str) -> Self {
        let sandbox = Sandbox::with_table(&shared.fill(table));
        Self { sandbox, name, binary: SOLOCRON.into(), url, fleet: "shop", ahead: 0.0 }
    }

    /// Two hosts with one table.
    pub fn pair(server: &Server, shared: &Sandbox, table: &str) -> [Self; 2] {
        ["web-1", "web-2"].map(|name| Self::new(name, server.url(), shared, table))
    }

    pub fn solocron(&self, args: &[&str]) -> Command {
        let mut command = self.program("unshare");
        command.args(["--uts", "sh", "-c", "hostname $0 && exec env \"$@\"", self.name]);
        if self.ahead != 0.0 {
            command.arg(format!("LD_PRELOAD={}", faketime().unwrap().display()));
            command.env("FAKETIME", format!("{:+}", self.ahead));
            command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1");
        }
        command.arg(&self.binary).args(args).env("SOLOCRON_LOCK_STORE", &self.url).env("SOLOCRON_FLEET", self.fleet);
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.solocron(args))
    }

    pub fn start(&self, args: &[&str]) -> Background {
        self.spawn(&mut self.solocron(args))
    }

    #[track_caller]
    pub fn daemon(&self) -> Background {
        self.daemon_from(&mut self.solocron(&["daemon"]))
    }

    /// Ends all of its processes, like a machine that is lost. None gets to act on the end of another.
    pub fn power_off(&self) {
        // The second round stops those that were forked during the first.
        for _ in 0..2 {
            self.processes().iter().for_each(|process| _ = process.id.signal(Signal::SIGSTOP));
        }
        eventually("the host's processes to end", || {
            self.processes().iter().filter(|process| process.id.signal(Signal::SIGKILL)).count() == 0
        });
    }

    /// Asks again if the store was too slow for `status` to wait.
    pub fn status(&self, job: &str) -> Value {
        until("a full status", || {
            let status = self.run(&["status", "--json", job]).expect(0);
            (!status.stderr.contains("not shown")).then(|| status.json().remove(0))
        })
    }

    pub fn skips(&self, job: &str, reason: &str) -> Vec<Value> {
        self.all("skip", job).into_iter().filter(|skip| skip["reason"] == reason).collect()
    }

    /// Waits for a skip with this reason, beyond those there are now.
    #[track_caller]
    pub fn next_skip(&self, job: &str, reason: &str) -> Value {
        let seen = self.skips(job, reason).len();
        until(&format!("a skip as {reason}"), || self.skips(job, reason).into_iter().nth(seen))
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text:?}");
}

pub fn time(value: &Value) -> jiff::Timestamp {
    value.as_str().expect("a time").parse().unwrap()
}

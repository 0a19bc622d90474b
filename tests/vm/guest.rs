//! solocron in a virtual machine, with its default table and state folder.

use std::ops::{Deref, DerefMut};

use crate::image::Image;
use crate::machine::{Machine, WITNESS};
use crate::support::*;

/// The day on which [`Guest::set_clock`] puts the guest.
pub const DAY: &str = "2031-05-05";

pub struct Guest(pub Machine);

impl Guest {
    /// Boots at 02:30 with this table and no daemon, or returns `None` if the test has to be skipped.
    pub fn with_table(table: &str) -> Option<Self> {
        let guest = Self(Machine::boot(Image::get()?, None));
        guest.set_clock("02:30:00");
        guest.table(table);
        Some(guest)
    }

    pub fn with_daemon(table: &str) -> Option<Self> {
        Self::with_table(table).inspect(Self::daemon)
    }

    /// In a command, `{witness}` tells the host that this job has started this slot.
    pub fn table(&self, table: &str) {
        let table = table.replace("{witness}", &format!("echo $SOLOCRON_JOB $SOLOCRON_SLOT >{WITNESS}"));
        self.ok(&format!("cat >/etc/solocron/solocron.toml <<'END'\n{table}\nEND"));
    }

    /// Starts a daemon as the systemd units do: in one cgroup, with its runs under another.
    #[track_caller]
    pub fn daemon(&self) {
        self.spawn_daemon("SOLOCRON_CGROUP=../runs");
        self.await_daemon();
    }

    /// Starts a daemon with these variables in the cgroup `/daemon`. Its PID is in `/run/daemon`.
    pub fn spawn_daemon(&self, variables: &str) {
        self.ok(&format!(
            "(echo 0 >/sys/fs/cgroup/daemon/cgroup.procs; {variables} exec setsid solocron daemon --detach-runs) \
             >>/run/console 2>&1 & echo $! >/run/daemon"
        ));
    }

    #[track_caller]
    pub fn await_daemon(&self) {
        self.await_ok("solocron status --health");
    }

    /// Sends the daemon a signal that ends it, and waits until it has gone.
    #[track_caller]
    pub fn end_daemon(&self, signal: &str) {
        self.kill(signal, self.ok("cat /run/daemon").parse().unwrap());
    }

    #[track_caller]
    pub fn kill(&self, signal: &str, pid: i32) {
        self.ok(&format!("kill -{signal} {pid}"));
        self.await_gone(pid);
    }

    #[track_caller]
    pub fn await_gone(&self, pid: i32) {
        self.await_ok(&format!("test ! -e /proc/{pid}"));
    }

    /// Waits until a job has written a PID to this file.
    #[track_caller]
    pub fn pid_in(&self, file: &str) -> i32 {
        self.await_ok(&format!("grep . {file}")).parse().expect("one PID")
    }

    /// Asks the daemon for a run, and does not wait for it.
    pub fn start(&self, job: &str) {
        self.ok(&format!("solocron run {job} >/dev/null 2>&1 &"));
    }

    pub fn set_clock(&self, time: &str) {
        self.ok(&format!("date -u -s '{DAY} {time}'"));
    }

    /// The events of one kind for one job.
    pub fn all(&self, event: &str, job: &str) -> Vec<Value> {
        self.all_of_kind(event).into_iter().filter(|found| found["job"] == job).collect()
    }

    pub fn all_of_kind(&self, event: &str) -> Vec<Value> {
        // A line that is still being written has no closing brace yet.
        let select = format!(r#"grep -sh '"event":"{event}".*}}$' /var/lib/solocron/log/events.* || true"#);
        self.sh(&select).expect(0).json()
    }

    /// Waits for a job's first event of a kind.
    #[track_caller]
    pub fn first(&self, event: &str, job: &str) -> Value {
        self.await_ok(&format!(r#"grep -h '"event":"{event}"' /var/lib/solocron/log/events.* | grep '"job":"{job}"'"#));
        until(&format!("{event} of {job}"), || self.all(event, job).into_iter().next())
    }

    /// The slots that a job says it has started in this boot, in RFC 3339.
    pub fn slots(&self, job: &str) -> Vec<String> {
        self.witnessed().iter().filter_map(|line| line.strip_prefix(&format!("{job} ")).map(str::to_owned)).collect()
    }

    #[track_caller]
    pub fn why(&self, job_and_options: &str) -> Value {
        self.sh(&format!("solocron why --json {job_and_options}")).expect(0).json().remove(0)
    }

    /// Waits until no run has a cgroup.
    #[track_caller]
    pub fn await_no_cgroups(&self) {
        self.await_ok("test -z \"$(find /sys/fs/cgroup -name 'solocron-*@*')\"");
    }
}

/// A slot on [`DAY`], as jobs and events give it.
pub fn slot(time: &str) -> String {
    format!("{DAY}T{time}Z")
}

impl Deref for Guest {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Machine {
        &mut self.0
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report("tail -n 60 /run/console; ps | grep -v ']$'; find /sys/fs/cgroup -type d");
        }
    }
}

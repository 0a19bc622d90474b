//! A cgroup that a test makes, and that is emptied and removed when it is dropped.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use procfs::process::Process;

use super::{DEADLINE, SOLOCRON, Sandbox, Signal, available, eventually, signal};

pub struct Cgroup {
    /// The path as `/proc/PID/cgroup` gives it.
    pub name: PathBuf,
    pub folder: PathBuf,
}

impl Cgroup {
    /// A cgroup v2, if the test may make one.
    pub fn v2() -> Option<Self> {
        let (name, folder) = Self::own(None)?;
        Self::create(&name, &folder)
    }

    /// A cgroup to freeze processes in, or `None` if the test has to be skipped.
    pub fn freezer() -> Option<Self> {
        let cgroup = Self::v2().filter(|cgroup| cgroup.folder.join("cgroup.freeze").exists());
        available("the cgroup v2 freezer", cgroup.is_some());
        cgroup
    }

    /// A cgroup that can limit `memory` or `pids`, or `None` if the test has to be skipped.
    pub fn with_controller(controller: &str) -> Option<Self> {
        let in_v1 = || Self::own(Some(controller)).and_then(|(name, folder)| Self::create(&name, &folder));
        // In v2 a cgroup with processes cannot give its children a controller, so the nearest one that does is used.
        let in_v2 = || {
            let (name, folder) = Self::own(None)?;
            let (name, folder) = name.ancestors().zip(folder.ancestors()).find(|(_, folder)| {
                let enabled = fs::read_to_string(folder.join("cgroup.subtree_control")).unwrap_or_default();
                enabled.split_whitespace().any(|enabled| enabled == controller)
            })?;
            Self::create(name, folder)
        };
        let cgroup = in_v1().or_else(in_v2);
        available(&format!("a cgroup with the {controller} controller"), cgroup.is_some());
        cgroup
    }

    /// The name and folder of the test's own cgroup: in v2, or in the v1 hierarchy that has a controller.
    fn own(controller: Option<&str>) -> Option<(PathBuf, PathBuf)> {
        let me = Process::myself().ok()?;
        let own = me.cgroups().ok()?.into_iter().find(|own| match controller {
            Some(controller) => own.controllers.iter().any(|name| name == controller),
            None => own.hierarchy == 0,
        })?;
        let mount = me.mountinfo().ok()?.into_iter().find(|mount| match controller {
            Some(controller) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        })?;
        let name = PathBuf::from(own.pathname);
        let folder = mount.mount_point.join(name.strip_prefix(&mount.root).ok()?);
        Some((name, folder))
    }

    fn create(parent_name: &Path, parent_folder: &Path) -> Option<Self> {
        let leaf = format!("solocron-test-{}-{:08x}", std::process::id(), fastrand::u32(..));
        fs::create_dir(parent_folder.join(&leaf)).ok()?;
        Some(Self { name: parent_name.join(&leaf), folder: parent_folder.join(&leaf) })
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap_or_default()
    }

    #[track_caller]
    pub fn write(&self, file: &str, value: impl ToString) {
        fs::write(self.folder.join(file), value.to_string()).expect(file);
    }

    /// Limits its memory, and keeps it out of swap.
    pub fn limit_memory(&self, bytes: u64) {
        let is_v2 = self.folder.join("memory.max").exists();
        self.write(if is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, bytes);
        let _ = fs::write(self.folder.join(if is_v2 { "memory.swap.max" } else { "memory.swappiness" }), "0");
    }

    /// How many of its processes the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> u64 {
        let counts = self.read("memory.events") + &self.read("memory.oom_control");
        counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).expect("a count of kills")
    }

    /// A sandbox's daemon, which is in this cgroup from its start.
    pub fn daemon_command(&self, sandbox: &Sandbox) -> Command {
        let mut command = sandbox.shell(r#"echo $$ >"$0/cgroup.procs" && exec "$1" daemon"#);
        command.arg(&self.folder).arg(SOLOCRON);
        command
    }

    /// Moves a process into this cgroup v2 and freezes it. No SIGCONT continues it, but SIGKILL still ends it.
    pub fn freeze(&self, pid: i32) {
        self.write("cgroup.procs", pid);
        self.write("cgroup.freeze", 1);
        eventually("the cgroup to freeze", || self.read("cgroup.events").contains("frozen 1"));
    }

    pub fn thaw(&self) {
        self.write("cgroup.freeze", 0);
    }

    /// The folders of all the cgroups below this one, each before its parent.
    pub fn descendants(&self) -> Vec<PathBuf> {
        fn below(folder: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            children.flat_map(|child| below(&child.path()).into_iter().chain([child.path()])).collect()
        }
        below(&self.folder)
    }

    /// The processes in this cgroup and below it.
    pub fn pids(&self) -> Vec<i32> {
        let folders = self.descendants().into_iter().chain([self.folder.clone()]);
        let lists: String = folders.filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok()).collect();
        // A process in a PID namespace that cannot be seen from here is listed as 0.
        lists.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 0).collect()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let start = Instant::now();
        loop {
            if fs::write(self.folder.join("cgroup.kill"), "1").is_err() {
                self.pids().into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
            }
            self.descendants().iter().for_each(|folder| _ = fs::remove_dir(folder));
            if fs::remove_dir(&self.folder).is_ok() || !self.folder.exists() {
                return;
            }
            if start.elapsed() > DEADLINE {
                assert!(std::thread::panicking(), "cannot remove {}", self.folder.display());
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

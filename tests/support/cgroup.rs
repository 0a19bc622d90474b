//! A cgroup that a test makes under its own, and that is emptied and removed when it is dropped.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use procfs::process::Process;

use super::{DEADLINE, Signal, signal};

pub struct Cgroup {
    /// The path as `/proc/PID/cgroup` gives it.
    pub name: PathBuf,
    pub folder: PathBuf,
}

impl Cgroup {
    /// A cgroup v2, if the test may make one.
    pub fn v2() -> Option<Self> {
        Self::create(None)
    }

    /// With a controller, in the v1 hierarchy that has it.
    fn create(controller: Option<&str>) -> Option<Self> {
        let me = Process::myself().ok()?;
        let own = me.cgroups().ok()?.into_iter().find(|own| match controller {
            Some(controller) => own.controllers.iter().any(|name| name == controller),
            None => own.hierarchy == 0,
        })?;
        let mount = me.mountinfo().ok()?.into_iter().find(|mount| match controller {
            Some(controller) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        })?;
        let name = Path::new(&own.pathname).join(format!("solocron-test-{}-{:08x}", me.pid, fastrand::u32(..)));
        let folder = mount.mount_point.join(name.strip_prefix(&mount.root).ok()?);
        fs::create_dir(&folder).ok()?;
        Some(Self { name, folder })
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

//! Control groups: finding a process's own, and reading and writing their files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use procfs::process::MountInfos;
use procfs::{FromRead, ProcessCGroups};

/// One cgroup, by its folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Cgroup(pub PathBuf);

/// The tree of cgroup v2, or a tree of cgroup v1 by one of its controllers.
#[derive(Clone, Copy)]
pub enum Hierarchy {
    V2,
    V1(&'static str),
}

/// Where a hierarchy is mounted.
pub struct Mount {
    /// The name of the cgroup that is at the mount point.
    root: PathBuf,
    point: PathBuf,
}

impl Hierarchy {
    /// The name of a process's cgroup, which is a path from the root of this process's cgroup namespace.
    pub fn name_of(self, pid: i32) -> io::Result<Option<PathBuf>> {
        let text = fs::read(format!("/proc/{pid}/cgroup"))?;
        let Ok(ProcessCGroups(cgroups)) = ProcessCGroups::from_read(&text[..]) else { return Ok(None) };
        let found = cgroups.into_iter().find(|cgroup| match self {
            Self::V2 => cgroup.hierarchy == 0,
            Self::V1(controller) => cgroup.controllers.iter().any(|name| name == controller),
        });
        Ok(found.map(|cgroup| cgroup.pathname.into()))
    }

    pub fn mount(self) -> io::Result<Option<Mount>> {
        // A mount point need not be UTF-8.
        let text = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
        let Ok(mounts) = MountInfos::from_read(text.as_bytes()) else { return Ok(None) };
        // A later mount may hide an earlier one.
        let found = mounts.into_iter().rfind(|mount| match self {
            Self::V2 => mount.fs_type == "cgroup2",
            Self::V1(controller) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
        });
        Ok(found.map(|mount| Mount { root: mount.root.into(), point: mount.mount_point }))
    }

    /// A process's cgroup and those above it, as far up as they are mounted.
    pub fn cgroups_around(self, pid: i32) -> io::Result<Vec<Cgroup>> {
        let Some(name) = self.name_of(pid)? else { return Ok(Vec::new()) };
        let Some(mount) = self.mount()? else { return Ok(Vec::new()) };
        Ok(name.ancestors().map_while(|name| mount.cgroup(name)).collect())
    }
}

impl Mount {
    /// None for a cgroup that is outside of what is mounted.
    pub fn cgroup(&self, name: &Path) -> Option<Cgroup> {
        let below = name.strip_prefix(&self.root).ok().filter(|below| !below.starts_with(".."))?;
        Some(Cgroup(self.point.join(below).components().collect()))
    }
}

impl Cgroup {
    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn children(&self) -> io::Result<Vec<Self>> {
        let mut children = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                children.push(Self(entry.path()));
            }
        }
        Ok(children)
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        fs::read_to_string(self.0.join(file))
    }

    pub fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        File::options().write(true).open(self.0.join(file))?.write_all(value.to_string().as_bytes())
    }

    /// The number in a file. None if there is no such file, or if it says `max`.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.read(file).ok()?.trim().parse().ok()
    }

    /// The sum of the numbers after these names, in a file that has a name and a number on each line.
    pub fn sum_of_fields(&self, file: &str, names: &[&str]) -> Option<u64> {
        let text = self.read(file).ok()?;
        let fields = text.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| names.contains(name));
        fields.map(|(_, number)| number.parse::<u64>().ok()).sum()
    }

    /// The processes that are directly in it.
    pub fn pids(&self) -> io::Result<Vec<i32>> {
        // One that is outside of this PID namespace is listed as 0.
        Ok(self.read("cgroup.procs")?.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid != 0).collect())
    }

    /// The processes in it and below it. A cgroup that has been removed has none.
    pub fn all_pids(&self) -> io::Result<Vec<i32>> {
        let list = || {
            let mut pids = self.pids()?;
            for child in self.children()? {
                pids.extend(child.all_pids()?);
            }
            io::Result::Ok(pids)
        };
        // The threads of a threaded cgroup are listed as processes in the cgroup above it.
        let is_empty = |code| [libc::ENOENT, libc::ENODEV, libc::EOPNOTSUPP].contains(&code);
        list().or_else(|error| if error.raw_os_error().is_some_and(is_empty) { Ok(Vec::new()) } else { Err(error) })
    }

    /// Moves a process into it. The PID 0 means this process.
    pub fn add(&self, pid: i32) -> io::Result<()> {
        self.write("cgroup.procs", pid)
    }

    /// Kills all that is in it and below it, however fast that forks. Kernels before 5.14 cannot.
    pub fn kill(&self) {
        let _ = self.write("cgroup.kill", 1);
    }

    /// Removes it and those below it, unless a process is in one of them. Says whether it is gone.
    pub fn remove_if_empty(&self) -> bool {
        let remove = || fs::remove_dir(&self.0).is_ok() || !self.0.exists();
        remove()
            || self.sum_of_fields("cgroup.events", &["populated"]) == Some(0)
                && self.children().is_ok_and(|children| children.iter().all(Self::remove_if_empty))
                && remove()
    }

    /// Whether systemd has handed it over, with `Delegate=`.
    pub fn is_delegated(&self) -> bool {
        let Ok(folder) = File::open(&self.0) else { return false };
        [c"trusted.delegate", c"user.delegate"].into_iter().any(|name| {
            let mut value = 0u8;
            let fd = std::os::fd::AsRawFd::as_raw_fd(&folder);
            // SAFETY: the name is a C string, and the value has room for the one byte asked for.
            let length = unsafe { libc::fgetxattr(fd, name.as_ptr(), (&raw mut value).cast(), 1) };
            length == 1 && value == b'1'
        })
    }
}

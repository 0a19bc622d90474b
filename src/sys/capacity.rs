//! How much more memory, and how many more processes, a process and its children can have.

use nix::sys::resource::{Resource, getrlimit};
use procfs::{Current, LoadAverage, Meminfo};

use super::cgroup::{Cgroup, Hierarchy};

/// The limits that apply to a process: the machine's, and those of its cgroup and of each above it.
pub struct Capacity {
    memory: Vec<(Cgroup, &'static MemoryFiles)>,
    tasks: Vec<Cgroup>,
}

/// A limit, and how much of it is unused.
#[derive(Clone, Copy)]
pub struct Room {
    pub limit: u64,
    pub free: u64,
}

struct MemoryFiles {
    limit: &'static str,
    used: &'static str,
    /// The fields of `memory.stat` that count as used, but that the kernel frees when it needs to.
    caches: &'static [&'static str],
}

const V2: MemoryFiles = MemoryFiles {
    limit: "memory.max",
    used: "memory.current",
    caches: &["active_file", "inactive_file", "slab_reclaimable"],
};
const V1: MemoryFiles = MemoryFiles {
    limit: "memory.limit_in_bytes",
    used: "memory.usage_in_bytes",
    caches: &["total_active_file", "total_inactive_file"],
};
/// cgroup v1 gives a number above this for no limit.
const NO_LIMIT: u64 = 1 << 62;

impl Capacity {
    /// A limit that cannot be read is left out. Reaching it then shows as a failed fork.
    pub fn of(pid: i32) -> Self {
        let around = |hierarchy: Hierarchy| hierarchy.cgroups_around(pid).unwrap_or_default().into_iter();
        let v2: Vec<Cgroup> = around(Hierarchy::V2).collect();
        let memory = v2.iter().map(|cgroup| (cgroup.clone(), &V2));
        let memory = memory.chain(around(Hierarchy::V1("memory")).map(|cgroup| (cgroup, &V1)));
        Self {
            memory: memory.filter(|(it, files)| it.number(files.limit).is_some_and(|limit| limit < NO_LIMIT)).collect(),
            tasks: around(Hierarchy::V1("pids")).chain(v2).filter(|it| it.number("pids.max").is_some()).collect(),
        }
    }

    /// Each limit on memory, in bytes.
    pub fn memory(&self) -> impl Iterator<Item = Room> {
        let machine =
            Meminfo::current().ok().and_then(|it| Some(Room { limit: it.mem_total, free: it.mem_available? }));
        let cgroups = self.memory.iter().filter_map(|(cgroup, files)| {
            let caches = cgroup.sum_of_fields("memory.stat", files.caches)?;
            Some(Room::of(cgroup.number(files.limit)?, cgroup.number(files.used)?.saturating_sub(caches)))
        });
        cgroups.chain(machine)
    }

    /// Each limit on processes and threads together.
    pub fn tasks(&self) -> impl Iterator<Item = Room> {
        let machine = || {
            let limit = (procfs::sys::kernel::pid_max().ok()? as u32).min(procfs::sys::kernel::threads_max().ok()?);
            Some(Room::of(limit.into(), LoadAverage::current().ok()?.max.into()))
        };
        let cgroups =
            self.tasks.iter().filter_map(|it| Some(Room::of(it.number("pids.max")?, it.number("pids.current")?)));
        cgroups.chain(machine())
    }
}

impl Room {
    /// Under this process's `RLIMIT_NPROC`, which does not apply to root.
    pub fn of_user_tasks(used: u64) -> Option<Self> {
        let (limit, _) = getrlimit(Resource::RLIMIT_NPROC).ok().filter(|_| super::user::uid() != 0)?;
        Some(Self::of(limit, used))
    }

    fn of(limit: u64, used: u64) -> Self {
        Self { limit, free: limit.saturating_sub(used) }
    }
}

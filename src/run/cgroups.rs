//! Gives each attempt a cgroup, with its job's limits, wherever cgroup v2 can be written.

use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::lock::cgroup_name;
use crate::model::{Exit, Job, Limits, Marker, Outcome};
use crate::sys::cgroup::{Cgroup, Hierarchy};

/// The cgroup for solocron's own processes, since a cgroup that gives limits to its children can have none itself.
const LEAF: &str = "solocron-runners";
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// The cgroup under which those of runs are made.
#[derive(Clone)]
pub struct Cgroups {
    /// The error says why there is none.
    parent: Result<Cgroup, String>,
    /// It was named in the variable, and so is there for solocron alone.
    is_named: bool,
}

/// The cgroup of one attempt.
pub struct AttemptCgroup {
    pub cgroup: Cgroup,
    pub folder: File,
    /// It has limits, so the command must not start outside of it.
    pub is_required: bool,
}

/// A key of the job that a controller enforces.
struct Limit {
    key: &'static str,
    controller: &'static str,
    file: &'static str,
    value: String,
}

impl Cgroups {
    pub const VARIABLE: &str = "SOLOCRON_CGROUP";

    pub fn find() -> Self {
        let named = std::env::var_os(Self::VARIABLE).filter(|name| !name.is_empty()).map(PathBuf::from);
        Self { parent: find_parent(named.as_deref()).map_err(|error| format!("{error:#}")), is_named: named.is_some() }
    }

    /// Moves this process, and so the runners that it forks, to a parent that was named. They then outlive the daemon's
    /// own cgroup. Turns on memory accounting there, so that every exit can give a peak.
    pub fn take_charge(&self) {
        if let (Ok(parent), true) = (&self.parent, self.is_named) {
            // Whatever fails here fails again for a job with limits, which reports it.
            let _ = create_leaf(parent).and_then(|leaf| leaf.add(0));
            let _ = enable(parent, "memory");
        }
    }

    /// Why runs get no cgroup although one was named for them.
    pub fn problem(&self) -> Option<String> {
        let is_wanted = self.is_named && std::env::var_os(Self::VARIABLE).is_some_and(|name| name != "none");
        let cause = match &self.parent {
            Ok(parent) => check_writable(parent).err().map(|error| format!("{error:#}")),
            Err(cause) => Some(cause.clone()),
        };
        cause.filter(|_| is_wanted)
    }

    /// None if there is no cgroup to be had, and the job needs none.
    pub fn create(&self, job: &Job, attempt: u32, marker: Marker) -> Result<Option<AttemptCgroup>> {
        let limits = limits_of(&job.limits);
        let create = || {
            let parent = self.parent.as_ref().map_err(|cause| anyhow!("{cause}"))?;
            let cgroup = parent.child(&cgroup_name::format(&job.name, attempt, marker));
            let folder = fs::create_dir(&cgroup.0).and_then(|()| File::open(&cgroup.0));
            let folder = folder.with_context(|| format!("cannot create a cgroup in {}", parent.0.display()))?;
            anyhow::Ok((parent, AttemptCgroup { cgroup, folder, is_required: !limits.is_empty() }))
        };
        let (parent, created) = match (create(), limits.first()) {
            (Ok(created), _) => created,
            (Err(_), None) => return Ok(None),
            (Err(error), Some(limit)) => return Err(error.context(cannot_enforce(limit))),
        };
        for limit in &limits {
            let set = enable(parent, limit.controller).and_then(|()| Ok(limit.set(&created.cgroup)?));
            set.inspect_err(|_| _ = created.cgroup.remove_if_empty()).with_context(|| cannot_enforce(limit))?;
        }
        Ok(Some(created))
    }

    /// Removes the empty cgroups that runners have left: because they were killed, or their command detached something.
    pub fn remove_stale(&self) {
        for cgroup in self.parent.iter().flat_map(|parent| parent.children().unwrap_or_default()) {
            let marker = cgroup.0.file_name().and_then(cgroup_name::parse);
            if marker.is_some_and(|(_, marker)| !marker.runner.is_alive()) {
                cgroup.remove_if_empty();
            }
        }
    }
}

impl AttemptCgroup {
    /// Adds to an exit what only the cgroup knows. Its CPU time includes processes that nobody waited for.
    pub fn account(&self, exit: &mut Exit) {
        let cpu = self.cgroup.sum_of_fields("cpu.stat", &["usage_usec"]);
        exit.cpu_ms = exit.cpu_ms.max(cpu.unwrap_or_default() / 1000);
        exit.memory_peak_kb = self.cgroup.number("memory.peak").map(|bytes| bytes / 1024).filter(|peak| *peak > 0);
        exit.oom_killed = matches!(exit.outcome, Outcome::Failure | Outcome::SpawnFailed)
            && self.cgroup.sum_of_fields("memory.events", &["oom_kill"]).is_some_and(|kills| kills > 0);
    }
}

impl Limit {
    fn set(&self, cgroup: &Cgroup) -> io::Result<()> {
        cgroup.write(self.file, &self.value)?;
        if self.controller == "memory" {
            // Half of a pipeline must not go on with half of its input.
            cgroup.write("memory.oom.group", 1)?;
            // The file is missing where swap is not accounted for.
            let _ = cgroup.write("memory.swap.max", 0);
        }
        Ok(())
    }
}

/// Fails if this machine has no cgroup at all that could enforce a job's limits.
pub fn check_controllers(limits: &Limits) -> Result<()> {
    for limit in limits_of(limits) {
        let check = || {
            let around = Hierarchy::V2.cgroups_around(std::process::id() as i32)?;
            check_offers(around.last().context(NOT_MOUNTED)?, limit.controller)
        };
        check().with_context(|| cannot_enforce(&limit))?;
    }
    Ok(())
}

const NOT_MOUNTED: &str = "cgroup v2 is not mounted";

fn cannot_enforce(limit: &Limit) -> String {
    format!("cannot enforce `{}`, which needs cgroup v2 with the {} controller", limit.key, limit.controller)
}

fn limits_of(limits: &Limits) -> Vec<Limit> {
    let limit = |key, controller, file, value: Option<String>| Some(Limit { key, controller, file, value: value? });
    let quota = |percent| format!("{} {CPU_PERIOD_MICROSECONDS}", u64::from(percent) * CPU_PERIOD_MICROSECONDS / 100);
    let limits = [
        limit("memory_max", "memory", "memory.max", limits.memory_max.map(|bytes| bytes.to_string())),
        limit("cpu_max", "cpu", "cpu.max", limits.cpu_max.map(quota)),
        limit("processes_max", "pids", "pids.max", limits.processes_max.map(|count| count.to_string())),
    ];
    limits.into_iter().flatten().collect()
}

fn find_parent(named: Option<&Path>) -> Result<Cgroup> {
    ensure!(named != Some("none".as_ref()), "{} is set to none", Cgroups::VARIABLE);
    let mount = Hierarchy::V2.mount()?.context(NOT_MOUNTED)?;
    let mut name = Hierarchy::V2.name_of(std::process::id() as i32)?.context(NOT_MOUNTED)?;
    if name.ends_with(LEAF) {
        name.pop();
    }
    for step in named.iter().flat_map(|named| named.components()) {
        match step {
            Component::ParentDir => drop(name.pop()),
            step => name.push(step),
        }
    }
    let parent = mount.cgroup(&name).with_context(|| format!("the cgroup {} is not mounted", name.display()))?;
    if named.is_none() {
        // systemd owns every cgroup that it has not delegated.
        if Path::new("/run/systemd/system").exists() && !parent.is_delegated() {
            bail!("systemd has not delegated the cgroup {}; run the job through solocron.service", name.display());
        }
        check_writable(&parent)?;
    }
    Ok(parent)
}

fn check_writable(parent: &Cgroup) -> Result<()> {
    nix::unistd::access(&parent.0, nix::unistd::AccessFlags::W_OK)
        .map_err(io::Error::from)
        .with_context(|| format!("cannot write to {}", parent.0.display()))
}

fn lists(cgroup: &Cgroup, file: &str, controller: &str) -> io::Result<bool> {
    Ok(cgroup.read(file)?.split_whitespace().any(|name| name == controller))
}

fn check_offers(cgroup: &Cgroup, controller: &str) -> Result<()> {
    ensure!(lists(cgroup, "cgroup.controllers", controller)?, "{} does not have it", cgroup.0.display());
    Ok(())
}

/// Turns a controller on for the children of a cgroup.
fn enable(parent: &Cgroup, controller: &str) -> Result<()> {
    if lists(parent, "cgroup.subtree_control", controller)? {
        return Ok(());
    }
    check_offers(parent, controller)?;
    let enable = || {
        // Only the machine's root, which has no such file, may have both processes and controllers.
        if parent.0.join("cgroup.type").exists() {
            move_processes_to_leaf(parent)?;
        }
        parent.write("cgroup.subtree_control", format!("+{controller}"))
    };
    enable().with_context(|| format!("cannot turn it on in {}", parent.0.display()))
}

fn move_processes_to_leaf(parent: &Cgroup) -> io::Result<()> {
    // A process can fork while the others are being moved.
    for _ in 0..100 {
        let pids = parent.pids()?;
        if pids.is_empty() {
            break;
        }
        let leaf = create_leaf(parent)?;
        for pid in pids {
            leaf.add(pid)
                .or_else(|error| if error.raw_os_error() == Some(libc::ESRCH) { Ok(()) } else { Err(error) })?;
        }
    }
    Ok(())
}

fn create_leaf(parent: &Cgroup) -> io::Result<Cgroup> {
    let leaf = parent.child(LEAF);
    match fs::create_dir(&leaf.0) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(leaf),
    }
}

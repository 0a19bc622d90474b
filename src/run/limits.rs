//! Applies to the command's process the keys that limit each single process: `limits`, `io_class` and `nice`.

use std::io;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use crate::model::{IoClass, Job, Rlimit};
use crate::sys::fork;

/// Call it before becoming the job's user, since only root may raise a limit. `uid` is that user's.
pub fn apply(job: &Job, uid: u32) -> Result<()> {
    check(job, uid)?;
    if let Some(nice) = job.process.nice {
        fork::set_nice(nice).context("cannot set its niceness")?;
    }
    if let Some(class) = job.limits.io_class {
        // Within a class, 4 is the level of a process that is not niced.
        let (number, level) = match class {
            IoClass::Realtime => (1, 4),
            IoClass::BestEffort => (2, 4),
            IoClass::Idle => (3, 0),
        };
        let needs = if class == IoClass::Realtime { ", which needs CAP_SYS_NICE" } else { "" };
        fork::set_io_priority(number, level)
            .with_context(|| format!("cannot enforce `io_class = \"{class}\"`{needs}"))?;
    }
    for (name, value) in &job.limits.rlimits {
        set_rlimit(*name, *value, job.limits.only_lower).with_context(|| format!("cannot enforce `limits.{name}`"))?;
    }
    Ok(())
}

/// Fails for a limit that could be set, and that the kernel would then ignore.
pub fn check(job: &Job, uid: u32) -> Result<()> {
    ensure!(
        uid != 0 || !matches!(job.limits.rlimits.get(&Rlimit::Processes), Some(Some(_))),
        "cannot enforce `limits.nproc`: Linux does not apply it to root; set `processes_max`, or a `user`"
    );
    Ok(())
}

fn set_rlimit(name: Rlimit, value: Option<u64>, only_lower: bool) -> Result<()> {
    let resource = resource(name);
    let wanted = match value {
        Some(value) => value,
        // The kernel refuses infinity for this one.
        None if name == Rlimit::OpenFiles => std::fs::read_to_string("/proc/sys/fs/nr_open")?.trim().parse()?,
        None => RLIM_INFINITY,
    };
    let (_, hard) = getrlimit(resource)?;
    ensure!(!only_lower || wanted <= hard, "a user's crontab cannot raise it above {hard}");
    setrlimit(resource, wanted, wanted).map_err(io::Error::from).with_context(|| {
        let also = if name == Rlimit::OpenFiles { ", and fs.nr_open at least as high" } else { "" };
        format!("raising it above {hard} needs CAP_SYS_RESOURCE{also}")
    })
}

fn resource(name: Rlimit) -> Resource {
    match name {
        Rlimit::AddressSpace => Resource::RLIMIT_AS,
        Rlimit::Core => Resource::RLIMIT_CORE,
        Rlimit::Cpu => Resource::RLIMIT_CPU,
        Rlimit::Data => Resource::RLIMIT_DATA,
        Rlimit::FileSize => Resource::RLIMIT_FSIZE,
        Rlimit::LockedMemory => Resource::RLIMIT_MEMLOCK,
        Rlimit::MessageQueues => Resource::RLIMIT_MSGQUEUE,
        Rlimit::Nice => Resource::RLIMIT_NICE,
        Rlimit::OpenFiles => Resource::RLIMIT_NOFILE,
        Rlimit::Processes => Resource::RLIMIT_NPROC,
        Rlimit::RealtimePriority => Resource::RLIMIT_RTPRIO,
        Rlimit::PendingSignals => Resource::RLIMIT_SIGPENDING,
        Rlimit::Stack => Resource::RLIMIT_STACK,
    }
}

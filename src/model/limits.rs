//! The limits on what a job's processes may use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::string_enum::string_enum;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    /// In bytes, for all of the run's processes together.
    pub memory_max: Option<u64>,
    /// In percent of one processor.
    pub cpu_max: Option<u32>,
    pub processes_max: Option<u32>,
    pub io_class: Option<IoClass>,
    /// The key `limits`. Each value is both the soft and the hard limit, in the unit of setrlimit(2). None is unlimited.
    pub rlimits: BTreeMap<Rlimit, Option<u64>>,
    /// This is no key. It is set for the jobs of users' crontabs, whose runner must refuse an entry of `rlimits` that
    /// is above the limit that the job would otherwise have.
    pub only_lower: bool,
}

string_enum!(IoClass {
    Realtime = "realtime",
    BestEffort = "best-effort",
    Idle = "idle",
});

string_enum!(
    /// A limit on each single process, under its name in limits.conf(5).
    Rlimit {
        AddressSpace = "as",
        Core = "core",
        Cpu = "cpu",
        Data = "data",
        FileSize = "fsize",
        LockedMemory = "memlock",
        MessageQueues = "msgqueue",
        Nice = "nice",
        OpenFiles = "nofile",
        Processes = "nproc",
        RealtimePriority = "rtprio",
        PendingSignals = "sigpending",
        Stack = "stack",
    }
);

/// What a plain number means for a limit in limits.conf(5).
#[derive(Clone, Copy, PartialEq)]
pub enum RlimitUnit {
    Kibibytes,
    Bytes,
    Minutes,
    /// The lowest niceness allowed. setrlimit(2) takes 20 minus that.
    Niceness,
    Count,
}

impl Rlimit {
    pub fn unit(self) -> RlimitUnit {
        match self {
            Self::AddressSpace | Self::Core | Self::Data | Self::FileSize | Self::LockedMemory | Self::Stack => {
                RlimitUnit::Kibibytes
            }
            Self::MessageQueues => RlimitUnit::Bytes,
            Self::Cpu => RlimitUnit::Minutes,
            Self::Nice => RlimitUnit::Niceness,
            Self::OpenFiles | Self::Processes | Self::RealtimePriority | Self::PendingSignals => RlimitUnit::Count,
        }
    }
}

//! A fault, with its places and its remedy. None of it repeats a command's arguments, which often hold secrets.

use std::fmt;
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use crate::model::Job;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    TwoCronDaemons,
    DuplicateTrigger,
    SplitLock,
    DeletedLock,
    LockUnusable,
    LockRemoved,
    SelfLock,
    OneShotLock,
    LockOnNfs,
    LockCleaned,
    FlockWaits,
    WaitersPileUp,
    Store,
    Skipped,
    SlowJob,
    DetachedPileUp,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    #[serde(rename = "finding")]
    pub kind: FindingKind,
    pub message: String,
    pub places: Vec<Place>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_collision: Option<Timestamp>,
    pub remedy: String,
}

/// A line, a file or a process, and a few words on what it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Place {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    pub what: String,
}

impl Finding {
    pub fn new(kind: FindingKind, message: impl Into<String>, places: Vec<Place>, remedy: impl Into<String>) -> Self {
        Self { kind, message: message.into(), places, next_collision: None, remedy: remedy.into() }
    }
}

impl Place {
    pub fn file(file: &Path, line: Option<u32>, what: impl Into<String>) -> Self {
        Self { file: Some(file.display().to_string()), line, pid: None, what: what.into() }
    }

    pub fn job(job: &Job) -> Self {
        Self::file(&job.origin.file, Some(job.origin.line), format!("job {}", job.name))
    }

    pub fn process(pid: i32, what: impl Into<String>) -> Self {
        Self { pid: Some(pid), what: what.into(), ..Self::default() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.file, self.line, self.pid) {
            (Some(file), Some(line), _) => write!(f, "{file}:{line} ({})", self.what),
            (Some(file), ..) => write!(f, "{file} ({})", self.what),
            (.., Some(pid)) => write!(f, "pid {pid} ({})", self.what),
            _ => f.write_str(&self.what),
        }
    }
}

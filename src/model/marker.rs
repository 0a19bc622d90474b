//! The mark that a run's processes carry in their environment.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::name::RunId;
use crate::sys::proc::ProcessId;
use crate::sys::spawn::PID_PLACEHOLDER;

/// Marks a process as part of a run, through a variable that the command's descendants inherit. It still identifies
/// them after the runner has been killed and the lock file deleted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    /// The lock's id, which is a hash of its file's path.
    pub lock: u64,
    pub run: RunId,
    pub runner: ProcessId,
    /// False under `overlap = "allow"`.
    pub exclusive: bool,
    /// Under `background = "detach"`, where only the command itself keeps the run alive.
    pub detaches: bool,
}

impl Marker {
    /// The variable that lists the markers of the runs that a process is inside.
    pub const VARIABLE: &str = "SOLOCRON_HOLDS";

    pub fn parse_list(list: &str) -> impl Iterator<Item = Self> {
        list.split(',').filter_map(Self::parse).map(|(marker, _)| marker)
    }

    /// The markers in a process's list whose runs it keeps alive. If a run detaches, only its command does that.
    pub fn kept_alive_by(pid: i32, list: &str) -> impl Iterator<Item = Self> {
        let markers = list.split(',').filter_map(Self::parse);
        markers.filter(move |(marker, command)| !marker.detaches || *command == pid).map(|(marker, _)| marker)
    }

    /// Returns the marker, and the PID of the command that it was made for.
    fn parse(text: &str) -> Option<(Self, i32)> {
        let [lock, run, pid, stamp, exclusive, detaches, command] = text.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let marker = Self {
            lock: u64::from_str_radix(lock, 16).ok()?,
            run: run.parse().ok()?,
            runner: ProcessId { pid: pid.parse().ok()?, stamp: stamp.parse().ok()? },
            exclusive: exclusive == "1",
            detaches: detaches == "1",
        };
        Some((marker, command.parse().ok()?))
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { lock, run, runner: ProcessId { pid, stamp }, exclusive, detaches } = *self;
        // The command overwrites the last field with its PID as it starts.
        write!(f, "{lock:x}.{run}.{pid}.{stamp}.{}.{}.{PID_PLACEHOLDER}", u8::from(exclusive), u8::from(detaches))
    }
}

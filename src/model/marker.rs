//! The mark that a run's processes carry in their environment.

use serde::{Deserialize, Serialize};

use super::name::RunId;
use crate::sys::proc::ProcessId;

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
    /// Under `background = "detach"`, where a run that ends cleanly lets go of what its command leaves running.
    pub detaches: bool,
}

impl Marker {
    /// The variable that lists the markers of the runs that a process is inside.
    pub const VARIABLE: &str = "SOLOCRON_HOLDS";

    pub fn parse_list(list: &str) -> impl Iterator<Item = Self> {
        Self::parse_with_commands(list).map(|(marker, _)| marker)
    }

    /// The markers in a process's list, each with the PID of its run's command.
    pub fn parse_with_commands(list: &str) -> impl Iterator<Item = (Self, i32)> {
        list.split(',').filter_map(Self::parse)
    }

    /// The entries that a run adds to the variable, for the command with this PID.
    ///
    /// `proof` is a secret that only the lock's record and the run's processes have. Any user can copy a marker from
    /// what `ps` shows, so a process of a user other than the job's counts only if it has the proof too.
    pub fn entries(self, command: i32, proof: u64) -> String {
        format!("{},{proof:x}", self.text(command))
    }

    /// The proofs in a process's list.
    pub fn proofs_in(list: &str) -> impl Iterator<Item = u64> {
        list.split(',').filter_map(|entry| u64::from_str_radix(entry, 16).ok())
    }

    pub fn text(self, command: i32) -> String {
        let Self { lock, run, runner: ProcessId { pid, stamp }, exclusive, detaches } = self;
        format!("{lock:x}.{run}.{pid}.{stamp}.{}.{}.{command}", u8::from(exclusive), u8::from(detaches))
    }

    /// Returns the marker, and the PID of the command that it was made for.
    pub fn parse(text: &str) -> Option<(Self, i32)> {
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

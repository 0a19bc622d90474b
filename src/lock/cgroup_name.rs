//! The name of an attempt's cgroup, `solocron-JOB.ATTEMPT@MARKER@PID_NAMESPACE`.
//!
//! With the marker in it, `/proc` alone shows which run a process belongs to, even after the state folder has been
//! deleted. The namespace keeps a container's runs apart from its host's, whose locks can have the same paths.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use crate::model::{Marker, Name};
use crate::sys::cgroup::{Cgroup, Hierarchy, Mount};
use crate::sys::proc::{self, if_visible};
use crate::sys::user;

const PREFIX: &str = "solocron-";
/// A longer job name is cut, to keep the whole within the 255 bytes that a folder's name may have.
const MAX_JOB_BYTES: usize = 150;

/// A run's cgroup, and what its name says.
pub struct RunCgroup {
    pub cgroup: Cgroup,
    pub marker: Marker,
    pub job: Option<Name>,
}

pub fn format(job: &Name, attempt: u32, marker: Marker) -> String {
    let job = &job.as_str()[..job.as_str().floor_char_boundary(MAX_JOB_BYTES)];
    format!("{PREFIX}{job}.{attempt}@{}@{}", marker.text(0), proc::own_pid_namespace().unwrap_or_default())
}

/// None unless it is the name of a run in this PID namespace.
pub fn parse(name: &OsStr) -> Option<(Option<Name>, Marker)> {
    let [attempt, marker, namespace] = name.to_str()?.strip_prefix(PREFIX)?.split('@').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (job, marker) = (attempt.rsplit_once('.')?.0.parse().ok(), Marker::parse(marker)?.0);
    (namespace.parse() == Ok(proc::own_pid_namespace().unwrap_or_default())).then_some((job, marker))
}

/// The cgroups of the runs that a process is inside. A cgroup that another user has made could have any name, and is
/// left out.
pub fn around(pid: i32) -> io::Result<Vec<RunCgroup>> {
    let mut found = Vec::new();
    let path = if_visible(Hierarchy::V2.name_of(pid))?.flatten().unwrap_or_default();
    for path in path.ancestors() {
        if let Some((job, marker)) = path.file_name().and_then(parse)
            && let Some(cgroup) = mount()?.and_then(|mount| mount.cgroup(path))
            && if_visible(cgroup.0.metadata())?.is_some_and(|folder| [0, user::uid()].contains(&folder.uid()))
        {
            found.push(RunCgroup { cgroup, marker, job });
        }
    }
    Ok(found)
}

fn mount() -> io::Result<Option<&'static Mount>> {
    static MOUNT: OnceLock<Option<Mount>> = OnceLock::new();
    if MOUNT.get().is_none() {
        let _ = MOUNT.set(Hierarchy::V2.mount()?);
    }
    Ok(MOUNT.get().and_then(Option::as_ref))
}

//! Who holds a lock.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::name::{Name, RunId};
use crate::units::format_age;

/// Each field is given as far as it can be known. None of them carries a command's arguments.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<RunId>,
    /// The command has exited, and `pid` is a process it left behind.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub background: bool,
}

impl Holder {
    /// As `pid=4711 on web-1 for 15m (backup.sh, run=k3f9x2a0bc)`. The holder's job is named unless it is `own_job`.
    pub fn describe(&self, own_job: &Name, now: Timestamp) -> String {
        let is_starting = self.run.is_some() && self.host.is_some();
        let place = [
            self.pid.map(|pid| format!("pid={pid}")).or(is_starting.then(|| "a run".to_owned())),
            self.host.as_ref().map(|host| format!("on {host}")),
            self.since.map(|since| format!("for {}", format_age(since, now))),
        ];
        let work = [
            self.program.clone(),
            self.job.as_ref().filter(|job| *job != own_job).map(|job| format!("job={job}")),
            self.run.map(|run| format!("run={run}")),
        ];
        let join =
            |parts: [Option<String>; 3], separator| parts.into_iter().flatten().collect::<Vec<_>>().join(separator);
        let mut text = match (join(place, " "), join(work, ", ")) {
            (place, work) if place.is_empty() && work.is_empty() => {
                "a process that cannot be seen from here".to_owned()
            }
            (place, work) if place.is_empty() || work.is_empty() => place + &work,
            (place, work) => format!("{place} ({work})"),
        };
        if self.background {
            text += "; the command left it running, see `background`";
        }
        text
    }
}

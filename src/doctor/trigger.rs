//! A trigger: one crontab line, timer, script or job that starts a command at set times.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::analysis::{Analysis, ScriptLine};
use super::finding::Place;
use super::host_files::HostFiles;
use super::timing::FiringTimes;
use crate::shell::scope::Scope;

/// Where BT and aaPanel keep their tasks' scripts.
const CONTROL_PANEL_FOLDER: &str = "/www/server/cron/";

pub struct Trigger {
    pub place: Place,
    pub user: String,
    pub times: FiringTimes,
    /// The lock or service that lets only one of its runs be running at a time. Plain cron has none.
    pub exclusion: Option<String>,
    pub analysis: Analysis,
}

/// A trigger as it is written, before its command has been analyzed.
pub struct TriggerDefinition<'a> {
    pub place: Place,
    pub user: &'a str,
    pub times: FiringTimes,
    pub exclusion: Option<String>,
    pub text: &'a str,
    pub stdin: &'a str,
    pub variables: BTreeMap<String, String>,
    /// By default the user's home.
    pub directory: Option<PathBuf>,
}

impl TriggerDefinition<'_> {
    pub fn analyze(self, host: &HostFiles) -> Trigger {
        let Self { mut place, user, times, exclusion, mut variables, .. } = self;
        let home = host.account(user).map_or_else(|| "/".into(), |account| account.home);
        variables.entry("HOME".into()).or_insert_with(|| home.display().to_string());
        // No real variable has this name. It keeps commands with different input from counting as the same.
        variables.insert("standard input".into(), self.stdin.into());
        let directory = host.resolve_links(self.directory.unwrap_or(home));
        let analysis = Analysis::of(host, user, self.text, &Scope { variables, arguments: Vec::new(), directory });
        if analysis.steps.iter().any(|step| step.words[0].starts_with(CONTROL_PANEL_FOLDER)) {
            place.what = format!("control panel task, {}", place.what);
        }
        Trigger { place, user: user.into(), times, exclusion, analysis }
    }
}

impl Trigger {
    /// The places to report for something that was found: its line, if it is in a script, and then the trigger's own place.
    pub fn places(&self, script_line: &ScriptLine, what: &str) -> Vec<Place> {
        let line = script_line.as_ref().map(|(script, line)| Place::file(script, Some(*line), what));
        line.into_iter().chain([self.place.clone()]).collect()
    }
}

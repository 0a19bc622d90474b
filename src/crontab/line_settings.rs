//! Turns what a crontab line says into its job's settings: variables such as `SHELL` and `MAILTO`, and its command.

use std::sync::Arc;

use super::parsed::{Entry, Variables};
use super::rules::Rules;
use super::syntax::{self, is_safe_address, random_delay};
use crate::model::{Background, Dialect, Job, Mail, Overlap, Secret, Settings};
use crate::schedule::Zone;
use crate::shell::background::ends_in_unconditional_ampersand;
use crate::shell::calls::Call;
use crate::sys::hostname;

/// What the lines of one user in one kind of crontab start from.
#[derive(Clone, Default)]
pub struct Base {
    pub settings: Arc<Settings>,
    /// The table does not set `background`, so it goes by each line's command.
    pub chooses_background: bool,
    /// The crontab is one of the host's.
    pub is_of_host: bool,
}

/// Changes the defaults that do not suit this line.
pub fn apply_defaults_for_command(job: &mut Job, entry: &Entry, calls: &[Call], base: &Base) {
    let Base { chooses_background, is_of_host, .. } = *base;
    if calls.iter().any(runs_laravel_scheduler) {
        // Laravel starts whichever tasks are due in this minute, so a skipped slot would lose them.
        job.settings_mut().locking.overlap = Overlap::Allow;
    }
    // An `@reboot` line has no next slot to overlap, and what it starts is usually a daemon.
    if entry.schedule.is_reboot() {
        if is_of_host {
            let settings = job.settings_mut();
            (settings.supervision.timeout, settings.alerts.warn_after, settings.locking.pool) = (None, None, None);
        }
    } else if chooses_background && ends_in_unconditional_ampersand(&entry.command) {
        job.settings_mut().supervision.background = Background::Wait;
    }
}

/// Whether a call has `artisan schedule:run`, also with `$ARTISAN` or inside a word that it gives to another shell.
fn runs_laravel_scheduler(call: &Call) -> bool {
    let mut words = call.words.iter().flat_map(|word| word.split_whitespace());
    let mut previous = "";
    while let Some(word) = words.next() {
        match word {
            "schedule:run" if previous.to_ascii_lowercase().contains("artisan") => return true,
            "--env" => drop(words.next()),
            _ if word.starts_with('-') => {}
            _ => previous = word,
        }
    }
    false
}

/// Also applies the line's standard input and cronie's `-n`.
pub fn apply_variables(job: &mut Job, entry: &Entry, rules: Rules) {
    // With nothing to change, the job keeps sharing its settings with others.
    if entry.variables.is_empty() && entry.stdin.is_empty() && !entry.mail_only_on_failure {
        return;
    }
    let settings = job.settings_mut();
    let variable = |name: &str| entry.variables.get(name).filter(|value| !value.is_empty());
    let variables = entry.variables.iter().filter(|(name, _)| rules.passes_on(name));
    settings.process.env.extend(variables.map(|(name, value)| (name.clone(), Secret::Text(value.clone()))));
    if !entry.stdin.is_empty() {
        settings.process.stdin.clone_from(&entry.stdin);
    }
    if let Some(shell) = variable("SHELL") {
        settings.process.shell = shell.into();
    }
    if let Some(home) = variable("HOME").filter(|home| rules.is_vixie() && home.starts_with('/')) {
        settings.process.directory = Some(home.into());
    }
    if let Some(zone) = variable("CRON_TZ").filter(|_| rules.reads_zone()).and_then(|zone| Zone::named(zone).ok()) {
        settings.timing.timezone = zone;
    }
    if let Some(delay) = variable("RANDOM_DELAY").filter(|_| rules.is_cronie()).and_then(|text| random_delay(text)) {
        settings.timing.jitter = Some(delay).filter(|delay| !delay.is_zero());
    }
    apply_mail_variables(settings, &entry.variables, rules);
    if let Some(mail) = &mut settings.alerts.mail {
        mail.only_on_failure = entry.mail_only_on_failure;
    }
}

pub fn apply_mail_variables(settings: &mut Settings, variables: &Variables, rules: Rules) {
    let variable = |name: &str| variables.get(name).filter(|value| !value.is_empty());
    if rules.dialect == Dialect::Busybox && variable("MAILTO").is_some() {
        settings.alerts.mail = Some(Mail { to: String::new(), from: None, content_type: None, only_on_failure: false });
    }
    if variables.get("MAILTO").is_some_and(|to| to.trim().is_empty() || !is_safe_address(to)) {
        settings.alerts.mail = None;
    }
    if let Some(mail) = &mut settings.alerts.mail {
        let header = |name| variable(name).filter(|value| is_safe_address(value)).cloned();
        let owner = std::mem::take(&mut mail.to);
        // The daemon's own variables are left out, since they may be secrets.
        let value_of = |name: &str| match name {
            "USER" | "LOGNAME" => owner.as_str(),
            "HOSTNAME" => hostname(),
            _ => variables.get(name).map_or("", String::as_str),
        };
        let address = |name| match header(name) {
            Some(text) if rules.is_cronie() && text.contains('$') => {
                syntax::expand(&text, value_of).filter(|text| !text.trim().is_empty() && is_safe_address(text))
            }
            text => text,
        };
        mail.to = address("MAILTO").unwrap_or_else(|| owner.clone());
        mail.from = address("MAILFROM");
        mail.content_type = header("CONTENT_TYPE");
    }
}

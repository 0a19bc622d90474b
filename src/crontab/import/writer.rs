//! Writes the jobs of crontabs as a TOML table that does the same.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::Path;

use toml::Value;

use super::keys::{changed_keys, secret};
use super::schedule::table_expression;
use super::wrappers;
use crate::crontab::jobs::MergedJob;
use crate::crontab::parsed::Crontab;
use crate::crontab::syntax;
use crate::model::text::printable;
use crate::model::{Command, Dialect, Job, Name, Notify, Settings, Timing};
use crate::schedule::Zone;
use crate::table::is_variable_name;

/// The table, with the crontabs' comments where they stood. It has only `[jobs.*]`, so it can also be included.
/// Lines that could not be imported are kept as comments. `zone` is the one that a job has unless it names another.
pub fn to_toml(crontabs: &[Crontab], mut jobs: Vec<MergedJob>, zone: &Zone) -> String {
    shorten_names(&mut jobs);
    // For each line, its job and whether the job is written at that line.
    let mut by_line: HashMap<(&Path, u32), (&Job, bool)> = HashMap::new();
    for MergedJob { job, other_lines, .. } in &jobs {
        by_line.extend(other_lines.iter().map(|origin| ((&*origin.file, origin.line), (job, false))));
        by_line.insert((&job.origin.file, job.origin.line), (job, true));
    }
    let defaults = Settings { timing: Timing { timezone: zone.clone(), ..Timing::default() }, ..Settings::default() };
    let mut out = String::new();
    for crontab in crontabs {
        comment(&mut out, &format!("From {}. Remove these jobs there, or they run twice.", crontab.path.display()));
        blank_line(&mut out);
        for (text, number) in crontab.text.lines().map(syntax::trim_line).zip(1..) {
            match by_line.get(&(&*crontab.path, number)) {
                Some((job, true)) => write_job(&mut out, (*job).clone(), crontab.rules.dialect, &defaults),
                Some((job, false)) => comment(&mut out, &format!("Line {number} is part of the job {}.", job.name)),
                None if text.is_empty() => blank_line(&mut out),
                None if !crontab.is_rejected && syntax::comment_keys(text).is_some() => {}
                None if text.starts_with('#') => out += &format!("{}\n", printable(text)),
                None if !crontab.is_rejected && syntax::assignment(text).is_some() => {}
                None => comment(&mut out, &format!("Not imported: {text}")),
            }
        }
        blank_line(&mut out);
    }
    out.truncate(out.trim_end().len());
    out + "\n"
}

fn comment(out: &mut String, text: &str) {
    let _ = writeln!(out, "# {}", printable(text));
}

fn blank_line(out: &mut String) {
    if !out.ends_with("\n\n") {
        out.push('\n');
    }
}

/// Names each job that has no `name` after what it does, and numbers those that are then the same.
fn shorten_names(jobs: &mut [MergedJob]) {
    let explicit_names =
        jobs.iter().filter(|merged| !merged.job.has_generated_name).map(|merged| merged.job.name.clone());
    let shared_locks: HashSet<Name> =
        jobs.iter().map(|merged| &merged.job).filter(|job| job.lock != job.name).map(|job| job.lock.clone()).collect();
    let mut taken: HashSet<Name> = explicit_names.chain(shared_locks.iter().cloned()).collect();
    let mut counts: HashMap<String, u32> = HashMap::new();
    let needs_name =
        |merged: &&mut MergedJob| merged.job.has_generated_name && !shared_locks.contains(&merged.job.name);
    for MergedJob { job, summary, .. } in jobs.iter_mut().filter(needs_name) {
        let user = job
            .process
            .user
            .as_ref()
            .filter(|user| *user != "root")
            .map(|user| format!("{user:.30}-"))
            .unwrap_or_default();
        let base = Name::from_lossy(&format!("{user}{}", summary.name_parts().join("-").replace('.', "-")));
        // There must be room for the number.
        let base = format!("{base:.56}");
        let count = counts.entry(base.clone()).or_default();
        let name = loop {
            *count += 1;
            let name = Name::from_lossy(&if *count == 1 { base.clone() } else { format!("{base}-{count}") });
            if taken.insert(name.clone()) {
                break name;
            }
        };
        if job.lock == job.name {
            job.lock = name.clone();
        }
        job.name = name;
    }
}

fn write_job(out: &mut String, mut job: Job, dialect: Dialect, defaults: &Settings) {
    if let Some(remark) = wrappers::convert_to_keys(&mut job) {
        comment(out, remark);
    }
    if let Some(mail) = job.alerts.mail.clone().filter(|_| job.process.env.contains_key("MAILTO")) {
        comment(out, "MAILTO got all output. `notify` reports only trouble, and `solocron logs` has the output.");
        let addresses = mail.to.split([',', ' ']).filter(|address| !address.is_empty());
        job.settings_mut().alerts.notify.extend(addresses.map(Notify::mail));
    }
    let _ = writeln!(out, "[jobs.{}]", quote_key(job.name.as_str()));
    let schedules: Vec<Value> =
        job.schedules.iter().map(|schedule| table_expression(schedule, dialect).into()).collect();
    let mut keys = vec![("schedule", if let [only] = &schedules[..] { only.clone() } else { schedules.into() })];
    if let Command::Shell(text) = &job.command {
        // A trailing blank is kept if it may be escaped.
        keys.push(("command", text.trim_end_matches(|c| c == ' ' && !text.contains("\\ ")).into()));
    }
    if let Some(description) = job.description.as_deref() {
        keys.push(("description", description.into()));
    }
    if job.lock != job.name {
        keys.push(("lock", job.lock.as_str().into()));
    }
    keys.extend(changed_keys(&job, defaults));
    for (name, value) in keys {
        let _ = writeln!(out, "{name} = {value}");
    }
    for (name, value) in &job.process.env {
        if is_variable_name(name) {
            let _ = writeln!(out, "env.{} = {}", quote_key(name), secret(value));
        } else {
            comment(out, &format!("Not imported: the variable `{name}`. In a table its name cannot have a blank."));
        }
    }
    blank_line(out);
}

fn quote_key(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    // A TOML value may be put in triple quotes, which a key cannot have.
    if is_bare { name.into() } else { format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"")) }
}

//! Writes the jobs of crontabs as a TOML table that does the same.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use toml::Value;

use super::jobs::MergedJob;
use super::{Crontab, syntax, wrappers};
use crate::model::text::printable;
use crate::model::{Command, Dialect, Job, LockFile, Name, Notify, Secret, Settings, Timing};
use crate::schedule::{Schedule, Timetable, Zone};

/// The table, with the crontabs' comments where they stood. It has only `[jobs.*]`, so it can also be included.
/// Lines that are no job's are kept as comments. `zone` is the one that a job has unless it names another.
pub fn to_toml(crontabs: &[Crontab], mut jobs: Vec<MergedJob>, zone: &Zone) -> String {
    rename(&mut jobs);
    let mut by_line: HashMap<(&Path, u32), (&Job, bool)> = HashMap::new();
    for MergedJob { job, also, .. } in &jobs {
        by_line.extend(also.iter().map(|origin| ((&*origin.file, origin.line), (job, false))));
        by_line.insert((&job.origin.file, job.origin.line), (job, true));
    }
    let defaults = Settings { timing: Timing { timezone: zone.clone(), ..Timing::default() }, ..Settings::default() };
    let mut out = String::new();
    for crontab in crontabs {
        comment(&mut out, &format!("From {}. Remove these jobs there, or they run twice.", crontab.path.display()));
        gap(&mut out);
        for (text, number) in crontab.text.lines().map(syntax::tidy).zip(1..) {
            match by_line.get(&(&*crontab.path, number)) {
                Some((job, true)) => section(&mut out, (*job).clone(), crontab.rules.dialect, &defaults),
                Some((job, false)) => comment(&mut out, &format!("Line {number} is part of the job {}.", job.name)),
                None if text.is_empty() => gap(&mut out),
                None if !crontab.held && syntax::keys_of(text).is_some() => {}
                None if text.starts_with('#') => out += &format!("{}\n", printable(text)),
                None if !crontab.held && syntax::assignment(text).is_some() => {}
                None => comment(&mut out, &format!("Not imported: {text}")),
            }
        }
        gap(&mut out);
    }
    out.truncate(out.trim_end().len());
    out + "\n"
}

fn comment(out: &mut String, text: &str) {
    let _ = writeln!(out, "# {}", printable(text));
}

fn gap(out: &mut String) {
    if !out.ends_with("\n\n") {
        out.push('\n');
    }
}

/// Drops the hash from names, and numbers those that are then the same.
fn rename(jobs: &mut [MergedJob]) {
    let given = jobs.iter().filter(|merged| merged.stem.is_none()).map(|merged| merged.job.name.clone());
    let shared: HashSet<Name> =
        jobs.iter().map(|merged| &merged.job).filter(|job| job.lock != job.name).map(|job| job.lock.clone()).collect();
    let mut taken: HashSet<Name> = given.chain(shared.iter().cloned()).collect();
    let mut counts: HashMap<String, u32> = HashMap::new();
    for MergedJob { job, stem, .. } in jobs.iter_mut().filter(|merged| !shared.contains(&merged.job.name)) {
        let Some(stem) = stem else { continue };
        let is_script = |ending: &&str| stem.ends_with(*ending);
        let ending = [".sh", ".py", ".php", ".pl", ".rb", ".js"].into_iter().find(is_script).unwrap_or_default();
        let user = job
            .process
            .user
            .as_ref()
            .filter(|user| *user != "root")
            .map(|user| format!("{user:.30}-"))
            .unwrap_or_default();
        let base = format!("{user}{}", stem[..stem.len() - ending.len()].replace('.', "-"));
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

fn section(out: &mut String, mut job: Job, dialect: Dialect, defaults: &Settings) {
    if let Some(remark) = wrappers::unwrap(&mut job) {
        comment(out, remark);
    }
    if let Some(mail) = job.alerts.mail.clone().filter(|_| job.process.env.contains_key("MAILTO")) {
        comment(out, "MAILTO got all output. `notify` tells of trouble only, and `solocron logs` has the output.");
        let addresses = mail.to.split([',', ' ']).filter(|address| !address.is_empty());
        job.settings_mut().alerts.notify.extend(addresses.map(|address| Notify::Mail(address.into())));
    }
    let _ = writeln!(out, "[jobs.{}]", key(job.name.as_str()));
    let schedules: Vec<Value> = job.schedules.iter().map(|schedule| portable(schedule, dialect).into()).collect();
    let mut keys = vec![("schedule", if let [only] = &schedules[..] { only.clone() } else { schedules.into() })];
    if let Command::Shell(text) = &job.command {
        keys.push(("command", text.trim_end_matches(|c| c == ' ' && !text.contains("\\ ")).into()));
    }
    keys.extend(job.description.as_deref().map(|text| ("description", text.into())));
    keys.extend((job.lock != job.name).then(|| ("lock", job.lock.as_str().into())));
    settings(&job, defaults, &mut keys);
    for (name, value) in keys {
        let _ = writeln!(out, "{name} = {value}");
    }
    for (name, value) in &job.process.env {
        let _ = writeln!(out, "env.{} = {}", key(name), secret(value));
    }
    gap(out);
}

/// The expression that gives a schedule's slots in a TOML table.
fn portable(schedule: &Schedule, dialect: Dialect) -> String {
    let text = schedule.as_str().replace('?', "*");
    let mut fields: Vec<&str> = text.split(' ').collect();
    if fields.len() == 6 {
        fields.insert(0, "0");
    }
    let day = fields.len().saturating_sub(if fields.len() == 7 { 4 } else { 3 });
    if fields.len() < 5 || matches!(dialect, Dialect::User | Dialect::System) {
        return fields.join(" ");
    }
    // The other dialects differ in which day fields count as `*`, and busybox counts days of the month from 0.
    let restate = |field: &str, whole: &str, from_zero: bool| {
        let item = |item: &str| match item.replace('*', whole).strip_prefix("0-").filter(|_| from_zero) {
            Some(rest) => format!("{}-{rest}", rest.split_once('/').map_or("1", |(_, step)| step)),
            None => item.replace('*', whole),
        };
        if field == "*" { field.to_owned() } else { field.split(',').map(item).collect::<Vec<_>>().join(",") }
    };
    let busybox = dialect == Dialect::Busybox;
    let of_month = restate(fields[day], if busybox { "0-31" } else { "1-31" }, busybox);
    let of_week = restate(fields[day + 2], "0-6", false);
    let every_weekday = busybox && weekdays(&of_week) == 7;
    let every_day = busybox && ["*/1", "0-31", "0-31/1"].contains(&fields[day]);
    (fields[day], fields[day + 2]) =
        (if every_day { "*" } else { &of_month }, if every_weekday { "*" } else { &of_week });
    fields.join(" ")
}

/// How many days of the week a field takes in.
fn weekdays(field: &str) -> u64 {
    let [from, until] = [0, 7 * 86_400].map(|second| Timestamp::constant(second, 0));
    let schedules: Vec<Schedule> = format!("0 12 * * {field}").parse().into_iter().collect();
    Timetable::new(&schedules, &Zone::default()).between(from, until).map_or(0, |slots| slots.count)
}

fn key(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    // A TOML value may be put in triple quotes, which a key cannot have.
    if is_bare { name.into() } else { format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\"")) }
}

/// Adds the keys in which a job differs from one that sets none.
fn settings(job: &Settings, defaults: &Settings, keys: &mut Vec<(&'static str, Value)>) {
    macro_rules! keys {
        ($($group:ident.$field:ident $(as $name:ident)?: $value:expr,)*) => {
            $(keys!(@one $group.$field, $($name)? $field, $value);)*
        };
        (@one $group:ident.$field:ident, $name:ident $($unused:ident)?, $value:expr) => {
            if job.$group.$field != defaults.$group.$field {
                keys.extend(Option::<Value>::from($value(&job.$group.$field)).map(|value| (stringify!($name), value)));
            }
        };
    }
    let text = |text: &Option<String>| text.as_deref().map(Value::from);
    let path = |path: &Path| Value::from(path.to_string_lossy().as_ref());
    let some_path = |some: &Option<std::path::PathBuf>| some.as_deref().map(path);
    let duration = |duration: &Duration| {
        let signed = jiff::SignedDuration::try_from(*duration).unwrap_or_default();
        Value::from(format!("{signed:#}").replace(' ', ""))
    };
    let some_duration = |some: &Option<Duration>| some.as_ref().map(duration);
    let some_secret = |some: &Option<Secret>| some.as_ref().map(secret);
    let choice = |choice: &dyn std::fmt::Debug| Value::from(format!("{choice:?}").to_lowercase());
    let number = |number: &u32| Value::from(*number);
    keys! {
        timing.timezone: |zone: &Zone| Value::from(zone.name()),
        timing.enabled: |enabled: &bool| Value::from(*enabled),
        process.user: text,
        process.group: text,
        process.directory: some_path,
        process.shell: path,
        process.stdin: |input: &str| Value::from(input),
        process.env_files as env_file: |files: &[std::path::PathBuf]| Value::Array(files.iter().map(|file| path(file)).collect()),
        process.nice: |nice: &Option<i32>| nice.map(Value::from),
        process.umask: |mask: &Option<u32>| mask.map(|mask| Value::from(format!("{mask:03o}"))),
        locking.overlap: choice,
        locking.queue_timeout: duration,
        locking.queue_limit: number,
        supervision.timeout: some_duration,
        supervision.kill_after: some_duration,
        supervision.background: choice,
        supervision.shutdown_wait: |wait| some_duration(wait).unwrap_or("forever".into()),
        locking.lock_file: |file: &LockFile| if let LockFile::At(file) = file { path(file) } else { false.into() },
        locking.unless_pidfile: some_path,
        locking.unless_process: text,
        store.lock_store: some_secret,
        store.lease: duration,
        store.store_key: text,
        store.on_store_down: choice,
        supervision.retries: number,
        supervision.retry_delay: duration,
        timing.catch_up: some_duration,
        timing.jitter: some_duration,
        supervision.keep_output: |size: &u64| Value::from(if size.is_multiple_of(1024) { format!("{}KiB", size / 1024) } else { format!("{size}B") }),
        alerts.notify: |all: &[Notify]| Value::Array(all.iter().map(notify).collect()),
        alerts.ping: some_secret,
    }
}

fn table<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Table(entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

fn secret(secret: &Secret) -> Value {
    match secret {
        Secret::Text(text) => text.as_str().into(),
        Secret::Env(name) => table([("env", name.as_str().into())]),
        Secret::File(path) => table([("file", path.to_string_lossy().as_ref().into())]),
    }
}

fn notify(notify: &Notify) -> Value {
    match notify {
        Notify::Webhook { url, output: false } => table([("webhook", secret(url))]),
        Notify::Webhook { url, output: true } => table([("webhook", secret(url)), ("output", true.into())]),
        Notify::Mail(address) => table([("mail", address.as_str().into())]),
        Notify::Command(argv) => table([("command", argv.clone().into())]),
    }
}

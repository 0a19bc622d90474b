//! Makes jobs of the lines of crontabs: applies variables and `# solocron:` keys, merges equal lines, and names them.

use std::collections::hash_map::Entry as Slot;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Crontab, Entry, Rules, Variables, command, is_address, random_delay, restrict, syntax};
use crate::model::{Command, Dialect, Job, Mail, Name, Origin, Overlap, Problem, Secret, Settings};
use crate::schedule::{Schedule, Zone};
use crate::shell::words;
use crate::sys::{hostname, stable_hash};
use crate::table::{Reader, Source};

/// The variables in which the lines of one job may differ.
const ASIDE: [&str; 4] = ["PATH", "SHELL", "MAILTO", "MAILFROM"];

/// The jobs of any number of crontabs.
#[derive(Default)]
pub struct Jobs {
    drafts: Vec<Draft>,
    /// The first job of each kind, and those that have been given a name.
    index: HashMap<(Kind, Option<Name>), usize>,
}

/// Lines of one kind are one job.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind {
    /// Empty for root and for the daemon's own user.
    user: Arc<str>,
    command: Arc<str>,
    stdin: Arc<str>,
    /// A hash of the variables and of the keys that bear on the schedule. None where there are none.
    variant: Option<u64>,
}

struct Draft {
    line: Line,
    schedules: Vec<Schedule>,
    also: Vec<Origin>,
}

struct Line {
    job: Job,
    kind: Kind,
    stem: String,
    named: bool,
    /// The text of its `# solocron:` comments.
    keys: String,
    variables: Variables,
    restricted: bool,
}

/// A job, and what else is known of the lines that it comes from.
pub struct MergedJob {
    pub job: Job,
    /// The readable part of its name, unless it was given one.
    pub stem: Option<String>,
    /// Its other lines.
    pub also: Vec<Origin>,
}

impl Jobs {
    /// `base` gives the settings that a line starts from, for the user in its user column.
    pub fn add(
        &mut self,
        crontab: &Crontab,
        mut base: impl FnMut(Option<&str>) -> Arc<Settings>,
        problems: &mut Vec<Problem>,
    ) {
        let source = Source::new(&crontab.path, &crontab.text);
        let mut mistakes = Vec::new();
        let mut reader = Reader::new(&source, &mut mistakes);
        for entry in &crontab.entries {
            let origin = Origin { file: crontab.path.clone(), line: entry.line, crontab: true };
            let mut job = plain_job(entry, crontab.rules, origin, base(entry.user.as_deref()));
            let stem = stem(&mut job);
            (job.lock, job.name) = (placeholder(), placeholder());
            let zone = job.timing.timezone.clone();
            for span in &entry.keys {
                let (before, own_lock) = (job.settings.clone(), (job.lock != job.name).then(|| job.lock.clone()));
                reader.inline_keys(span.clone(), &mut job, restrict::refused_keys(crontab.rules.restricted));
                job.lock = own_lock.filter(|_| job.lock == job.name).unwrap_or(job.lock);
                if crontab.rules.restricted {
                    let excesses = restrict::curb(job.settings_mut(), &before);
                    problems.extend(excesses.into_iter().map(|text| source.error(span.clone(), text)));
                }
            }
            reader.share(&mut job);
            let kind = kind(&job, entry, job.timing.timezone != zone);
            if crontab.rules.restricted {
                for name in [&mut job.name, &mut job.lock].into_iter().filter(|name| **name != placeholder()) {
                    *name = within(&kind.user, name.as_str());
                }
            }
            let keys = entry.keys.iter().map(|span| &crontab.text[span.clone()]).collect();
            let named = job.name != placeholder();
            let (variables, restricted) = (entry.variables.clone(), crontab.rules.restricted);
            self.merge(Line { job, kind, stem, named, keys, variables, restricted }, &entry.schedule, problems);
        }
        problems.append(&mut mistakes);
    }

    fn merge(&mut self, mut line: Line, schedule: &Schedule, problems: &mut Vec<Problem>) {
        let name = line.named.then(|| line.job.name.clone());
        let first = *self.index.entry((line.kind.clone(), None)).or_insert(self.drafts.len());
        let unclaimed = self.drafts.get(first).is_none_or(|first| !first.line.named);
        let at =
            *self.index.entry((line.kind.clone(), name)).or_insert(if unclaimed { first } else { self.drafts.len() });
        let Some(draft) = self.drafts.get_mut(at) else {
            self.drafts.push(Draft { line, schedules: vec![schedule.clone()], also: Vec::new() });
            return;
        };
        draft.schedules.push(schedule.clone());
        let outranks = draft.line.keys.is_empty() || draft.line.restricted && !line.restricted;
        if outranks && !line.keys.is_empty() {
            std::mem::swap(&mut draft.line, &mut line);
        }
        draft.also.push(line.job.origin.clone());
        if !line.keys.is_empty() && line.keys != draft.line.keys {
            let text = format!(
                "this line is one job with {}, whose keys apply and not these; set the keys once, or give each line its own `name`",
                draft.line.job.origin
            );
            problems.push(warning(&line.job, text));
        }
        let differs = |name: &&str| line.variables.get(*name) != draft.line.variables.get(*name);
        let differing: Vec<&str> = ASIDE.into_iter().filter(differs).collect();
        if !differing.is_empty() {
            let text = format!(
                "this line is one job with {}, and runs with that line's {}; to keep them apart, give each line its own `name`",
                draft.line.job.origin,
                differing.join(" and ")
            );
            problems.push(warning(&line.job, text));
        }
    }

    /// Names the jobs. `others` are the rest of the table. Users' own jobs come last, so that they yield in any conflict.
    pub fn finish(mut self, others: &[Arc<Job>], problems: &mut Vec<Problem>) -> Vec<MergedJob> {
        // Of the users `a` and `a.b`, the second has the better claim to the name `a.b.c`.
        self.drafts.sort_by_key(|Draft { line, .. }| line.restricted.then(|| std::cmp::Reverse(line.kind.user.len())));
        self.warn_of_twins(problems);
        let mut variants: HashMap<Kind, u32> = HashMap::with_capacity(self.drafts.len());
        let invariant = |kind: &Kind| Kind { variant: None, ..kind.clone() };
        for draft in self.drafts.iter().filter(|draft| !draft.line.named) {
            *variants.entry(invariant(&draft.line.kind)).or_default() += 1;
        }
        let mut owners: HashMap<Name, Arc<str>> = HashMap::with_capacity(self.drafts.len() + others.len());
        for job in others {
            owners.extend([&job.name, &job.lock].map(|name| (name.clone(), user_of(job).into())));
        }
        let mut drawn = HashSet::with_capacity(self.drafts.len());
        let mut merged = Vec::with_capacity(self.drafts.len());
        for Draft { line: Line { mut job, kind, stem, named, restricted, .. }, mut schedules, also } in self.drafts {
            if !named {
                let variant = kind.variant.filter(|_| variants[&invariant(&kind)] > 1);
                let names = (0..).map(|round| name(&kind, &stem, variant, round));
                job.name = names.into_iter().find(|name| drawn.insert(name.clone())).expect("the range has no end");
            }
            if job.lock == placeholder() {
                job.lock = job.name.clone();
            }
            let mut is_taken = |name: &&Name| *owners.entry((*name).clone()).or_insert(kind.user.clone()) != kind.user;
            if let Some(taken) = [&job.name, &job.lock].into_iter().filter(&mut is_taken).last().filter(|_| restricted)
            {
                let text =
                    format!("`{taken}` is another user's job or lock, so this line does not run; choose another name");
                problems.push(Problem::error(job.origin.file.clone(), text).on_line(job.origin.line));
                continue;
            }
            let mut seen = HashSet::new();
            if schedules.len() > 1 {
                schedules.retain(|schedule| seen.insert(schedule.as_str().to_owned()));
            }
            job.schedules = schedules.into();
            merged.push(MergedJob { job, stem: (!named).then_some(stem), also });
        }
        merged
    }

    fn warn_of_twins(&self, problems: &mut Vec<Problem>) {
        let mut by_command = HashMap::with_capacity(self.drafts.len());
        for Draft { line, .. } in &self.drafts {
            match by_command.entry((&line.kind.command, &line.kind.stdin)) {
                Slot::Vacant(slot) => drop(slot.insert(line)),
                Slot::Occupied(first) if first.get().kind.user != line.kind.user => problems.push(warning(
                    &line.job,
                    "another user runs this command too, under another lock; if the two must not meet, remove one or give both one `lock_file`",
                )),
                Slot::Occupied(_) => {}
            }
        }
    }
}

fn warning(job: &Job, text: impl std::fmt::Display) -> Problem {
    Problem::warning(job.origin.file.clone(), text).on_line(job.origin.line)
}

/// Stands for a name or lock that no key has set.
fn placeholder() -> Name {
    static NAME: std::sync::LazyLock<Name> = std::sync::LazyLock::new(|| Name::from_lossy("unnamed-crontab-line"));
    NAME.clone()
}

/// The job that a line is before its keys apply.
fn plain_job(entry: &Entry, rules: Rules, origin: Origin, base: Arc<Settings>) -> Job {
    let mut job = Job::new(placeholder(), Command::Shell(entry.command.as_str().into()), origin, base);
    if entry.variables.is_empty() && entry.stdin.is_empty() && !entry.mail_only_on_failure {
        return job;
    }
    let settings = job.settings_mut();
    let variable = |name: &str| entry.variables.get(name).filter(|value| !value.is_empty());
    // Cron lets no crontab change these.
    let is_fixed = |name: &str| rules.is_vixie() && name == "LOGNAME";
    let variables = entry.variables.iter().filter(|(name, _)| !is_fixed(name));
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
    if rules.dialect == Dialect::Busybox && variable("MAILTO").is_some() {
        settings.alerts.mail = Some(Mail { to: String::new(), from: None, content_type: None, only_on_failure: false });
    }
    if entry.variables.get("MAILTO").is_some_and(|to| to.trim().is_empty() || !is_address(to)) {
        settings.alerts.mail = None;
    }
    if let Some(mail) = &mut settings.alerts.mail {
        let header = |name| variable(name).filter(|value| is_address(value)).cloned();
        let owner = std::mem::take(&mut mail.to);
        // The daemon's own variables are left out, since they may be secrets.
        let value_of = |name: &str| match name {
            "USER" | "LOGNAME" => owner.as_str(),
            "HOSTNAME" => hostname(),
            _ => entry.variables.get(name).map_or("", String::as_str),
        };
        let address = |name| match header(name) {
            Some(text) if rules.is_cronie() && text.contains('$') => {
                syntax::expand(&text, value_of).filter(|text| !text.trim().is_empty() && is_address(text))
            }
            text => text,
        };
        mail.to = address("MAILTO").unwrap_or_else(|| owner.clone());
        mail.from = address("MAILFROM");
        mail.content_type = header("CONTENT_TYPE");
        mail.only_on_failure = entry.mail_only_on_failure;
    }
    job
}

/// The readable part of a job's name. A job that turns out to be Laravel's scheduler is let overlap.
fn stem(job: &mut Job) -> String {
    let mut stem = job.program();
    let Command::Shell(text) = &job.command else { return stem };
    if stem == "run-parts" || text.contains("schedule:run") {
        for call in job.calls() {
            match &call.words[..] {
                [program, .., folder] if words::base_name(program) == "run-parts" && !folder.starts_with('-') => {
                    stem = words::base_name(folder.trim_end_matches('/')).to_owned()
                }
                // It starts whichever tasks are due in this minute, so a skipped tick would lose them.
                words if words.iter().any(|word| word == "schedule:run") => {
                    job.settings_mut().locking.overlap = Overlap::Allow
                }
                _ => {}
            }
        }
    }
    stem.truncate(stem.char_indices().nth(24).map_or(stem.len(), |(at, _)| at));
    Name::from_lossy(&stem).to_string()
}

fn user_of(job: &Job) -> &str {
    job.process.user.as_deref().filter(|user| *user != "root").unwrap_or_default()
}

fn kind(job: &Job, entry: &Entry, own_zone: bool) -> Kind {
    let variables = entry.variables.iter().filter(|(name, _)| !ASIDE.contains(&name.as_str()));
    let mut parts: Vec<&str> = variables.flat_map(|(name, value)| [name.as_str(), value]).collect();
    parts.extend(own_zone.then(|| job.timing.timezone.name()));
    parts.extend((!job.timing.enabled).then_some("disabled"));
    Kind {
        user: user_of(job).into(),
        command: command::essence(&entry.command).into(),
        stdin: entry.stdin.as_str().into(),
        variant: (!parts.is_empty()).then(|| stable_hash(parts)),
    }
}

/// A name in a user's own part of the table, as `alice.backup`.
fn within(user: &str, name: &str) -> Name {
    let prefix = format!("{:.32}.", Name::from_lossy(user));
    Name::from_lossy(&if user.is_empty() || name.starts_with(&prefix) { name.to_owned() } else { prefix + name })
}

/// `round` gives other names, for the rare job whose first choice is another's.
fn name(kind: &Kind, stem: &str, variant: Option<u64>, round: u64) -> Name {
    let extra = [variant.unwrap_or(0), round].map(u64::to_le_bytes).concat();
    let mut hash = stable_hash([kind.user.as_bytes(), kind.command.as_bytes(), kind.stdin.as_bytes(), &extra]);
    let mut name = format!("{stem}-");
    for _ in 0..6 {
        name.extend(char::from_digit((hash % 36) as u32, 36));
        hash /= 36;
    }
    if kind.user.is_empty() {
        Name::from_lossy(&name)
    } else {
        Name::from_lossy(&format!("{:.32}.{name}", Name::from_lossy(&kind.user)))
    }
}

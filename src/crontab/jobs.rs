//! Makes jobs of the lines of crontabs: applies variables and `# solocron:` keys, merges equal lines, and names them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use super::job_identity::{IGNORED_VARIABLES, Identity, base_name_of, qualified_name, user_of};
use super::line_settings::{Base, apply_defaults_for_command, apply_variables};
use super::parsed::{Crontab, Entry, Variables};
use super::rules::Rules;
use super::{restrict, similar_lines};
use crate::model::{Command, Job, Name, Origin, Problem};
use crate::schedule::Schedule;
use crate::shell::summary::Summary;
use crate::table::{Reader, Source, start_rules};

/// The jobs of any number of crontabs.
#[derive(Default)]
pub struct Jobs {
    pending: Vec<PendingJob>,
    /// Indexes into `pending`: with None for the first job of each identity, and with its name for each that was given one.
    index: HashMap<(Identity, Option<Name>), usize>,
}

/// A job to which further lines may still be added.
struct PendingJob {
    /// The line whose settings apply.
    line: Line,
    schedules: Vec<Schedule>,
    schedule_texts: BTreeSet<String>,
    other_lines: Vec<Origin>,
}

struct Line {
    job: Job,
    identity: Identity,
    base_name: String,
    summary: Summary,
    has_explicit_name: bool,
    /// The text of its `# solocron:` comments.
    keys: String,
    variables: Variables,
    restricted: bool,
}

/// A job, and what else is known of the lines that it comes from.
pub struct MergedJob {
    pub job: Job,
    pub summary: Summary,
    pub other_lines: Vec<Origin>,
}

impl Jobs {
    /// `base` gives the settings that a line starts from, for the user in its user column.
    pub fn add(&mut self, crontab: &Crontab, mut base: impl FnMut(Option<&str>) -> Base, problems: &mut Vec<Problem>) {
        let source = Source::new(&crontab.path, &crontab.text);
        let mut key_problems = Vec::new();
        let mut reader = Reader::new(&source, &mut key_problems);
        for entry in &crontab.entries {
            let origin = Origin { file: crontab.path.clone(), line: entry.line, crontab: true };
            let command = Command::Shell(entry.command.as_str().into());
            let base = base(entry.user.as_deref());
            let mut job = Job::new(placeholder(), command, origin, base.settings.clone());
            job.is_of_host = base.is_of_host;
            apply_variables(&mut job, entry, crontab.rules);
            if crontab.rules.restricted {
                job.settings_mut().limits.only_lower = true;
            }
            let (base_name, calls) = (base_name_of(&job, entry), job.calls());
            apply_defaults_for_command(&mut job, entry, &calls, &base);
            let summary = job.summary(&calls);
            if entry.schedule.is_always() {
                job.schedules = [entry.schedule.clone()].into();
                start_rules::drop_inherited(&mut job);
            }
            let zone = job.timing.timezone.clone();
            apply_keys(&mut job, entry, crontab.rules, &source, &mut reader, problems);
            reader.share_settings(&mut job);
            let identity = Identity::of(&job, entry, job.timing.timezone != zone);
            if crontab.rules.restricted {
                for name in [&mut job.name, &mut job.lock].into_iter().filter(|name| **name != placeholder()) {
                    *name = qualified_name(&identity.user, name.as_str());
                }
            }
            let keys = entry.keys.iter().map(|span| &crontab.text[span.clone()]).collect();
            let has_explicit_name = job.name != placeholder();
            let (variables, restricted) = (entry.variables.clone(), crontab.rules.restricted);
            self.merge(
                Line { job, identity, base_name, summary, has_explicit_name, keys, variables, restricted },
                &entry.schedule,
                problems,
            );
        }
        problems.append(&mut key_problems);
    }

    /// Adds the line's schedule to the job with its identity and name, or starts a new job.
    fn merge(&mut self, mut line: Line, schedule: &Schedule, problems: &mut Vec<Problem>) {
        let name = line.has_explicit_name.then(|| line.job.name.clone());
        let first = *self.index.entry((line.identity.clone(), None)).or_insert(self.pending.len());
        // A line with a name joins the first job of its identity, unless that job already has a name.
        let first_is_unnamed = self.pending.get(first).is_none_or(|first| !first.line.has_explicit_name);
        let if_new = if first_is_unnamed { first } else { self.pending.len() };
        let at = *self.index.entry((line.identity.clone(), name)).or_insert(if_new);
        let Some(pending) = self.pending.get_mut(at) else {
            let (schedules, schedule_texts) = (vec![schedule.clone()], [schedule.as_str().to_owned()].into());
            self.pending.push(PendingJob { line, schedules, schedule_texts, other_lines: Vec::new() });
            return;
        };
        if schedule.is_always() != pending.line.job.is_worker() {
            let text = format!(
                "this line does not run: it is one job with {}, and `@always` cannot be mixed with other schedules; remove one of the lines",
                pending.line.job.origin
            );
            problems.push(Problem::error(line.job.origin.file.clone(), text).on_line(line.job.origin.line));
            return;
        }
        let is_repeated = !pending.schedule_texts.insert(schedule.as_str().to_owned());
        if !is_repeated {
            pending.schedules.push(schedule.clone());
        }
        let repeated = is_repeated.then(|| similar_lines::repeated(&line.job, &pending.line.job));
        // The first line that has keys decides the settings, except that root's keys override a user's.
        let can_be_overridden = pending.line.keys.is_empty() || pending.line.restricted && !line.restricted;
        if can_be_overridden && !line.keys.is_empty() {
            std::mem::swap(&mut pending.line, &mut line);
        }
        pending.other_lines.push(line.job.origin.clone());
        if !line.keys.is_empty() && line.keys != pending.line.keys {
            let text = format!(
                "this line is one job with {}, whose keys apply and not these; set the keys once, or give each line its own `name`",
                pending.line.job.origin
            );
            problems.push(line.job.origin.warning(text));
        }
        let differs = |name: &&str| line.variables.get(*name) != pending.line.variables.get(*name);
        let differing: Vec<&str> = IGNORED_VARIABLES.into_iter().filter(differs).collect();
        if differing.is_empty() {
            problems.extend(repeated);
        } else {
            let text = format!(
                "this line is one job with {}, and runs with that line's {}; to keep them apart, give each line its own `name`",
                pending.line.job.origin,
                differing.join(" and ")
            );
            problems.push(line.job.origin.warning(text));
        }
    }

    /// Names the jobs. `others` are the rest of the table. Users' own jobs come last, so that they lose any conflict.
    pub fn finish(mut self, others: &[Arc<Job>], problems: &mut Vec<Problem>) -> Vec<MergedJob> {
        // Longer user names come first: of the users `a` and `a.b`, the second gets the name `a.b.c`.
        self.pending.sort_by_key(|PendingJob { line, .. }| {
            line.restricted.then(|| std::cmp::Reverse(line.identity.user.len()))
        });
        self.warn_of_shared_commands(problems);
        // The variables enter a name's hash only where jobs differ in nothing else, so editing one seldom renames a job.
        let mut variants: HashMap<Identity, u32> = HashMap::with_capacity(self.pending.len());
        let without_variant = |identity: &Identity| Identity { variant: None, ..identity.clone() };
        for pending in self.pending.iter().filter(|pending| !pending.line.has_explicit_name) {
            *variants.entry(without_variant(&pending.line.identity)).or_default() += 1;
        }
        let mut owners: HashMap<Name, Arc<str>> = HashMap::with_capacity(self.pending.len() + others.len());
        for job in others {
            owners.extend([&job.name, &job.lock].map(|name| (name.clone(), user_of(job).into())));
        }
        let mut generated_names = HashSet::with_capacity(self.pending.len());
        let mut merged = Vec::with_capacity(self.pending.len());
        for PendingJob { line, schedules, other_lines, .. } in self.pending {
            let Line { mut job, identity, base_name, summary, has_explicit_name, restricted, .. } = line;
            if !has_explicit_name {
                let variant = identity.variant.filter(|_| variants[&without_variant(&identity)] > 1);
                let names = (0..).map(|salt| identity.generate_name(&base_name, variant, salt));
                job.name =
                    names.into_iter().find(|name| generated_names.insert(name.clone())).expect("the range has no end");
                job.has_generated_name = true;
            }
            if job.lock == placeholder() {
                job.lock = job.name.clone();
            }
            let taken = claim_names(&mut owners, &job, &identity.user);
            if restricted && let Some(taken) = taken {
                let text =
                    format!("`{taken}` is another user's job or lock, so this line does not run; choose another name");
                problems.push(Problem::error(job.origin.file.clone(), text).on_line(job.origin.line));
                continue;
            }
            job.schedules = schedules.into();
            merged.push(MergedJob { job, summary, other_lines });
        }
        problems.extend(similar_lines::sleep_pairs(merged.iter().map(|merged| &merged.job)));
        merged
    }

    fn warn_of_shared_commands(&self, problems: &mut Vec<Problem>) {
        let (mut by_command, mut warned) = (HashMap::with_capacity(self.pending.len()), HashSet::new());
        for PendingJob { line, .. } in &self.pending {
            let first = by_command.entry((&line.identity.command, &line.identity.stdin)).or_insert(line);
            // A user sees the warnings of their own crontab, which must not confirm a guess at another's command.
            let roots_line = [line, *first].into_iter().find(|line| !line.restricted);
            if let Some(shown) = roots_line.filter(|_| first.identity.user != line.identity.user)
                && warned.insert((&shown.job.origin.file, shown.job.origin.line))
            {
                let text = "another user runs this command too, under another lock; if the two must not meet, remove one or give both one `lock_file`";
                problems.push(shown.job.origin.warning(text));
            }
        }
    }
}

/// Records `user` as the owner of the job's name and lock, where they have none. Returns one that another user owns.
fn claim_names<'a>(owners: &mut HashMap<Name, Arc<str>>, job: &'a Job, user: &Arc<str>) -> Option<&'a Name> {
    let mut taken = None;
    for name in [&job.name, &job.lock] {
        if owners.entry(name.clone()).or_insert(user.clone()) != user {
            taken = Some(name);
        }
    }
    taken
}

/// The name and lock of a job until a key sets them or [`Jobs::finish`] generates them.
fn placeholder() -> Name {
    static NAME: LazyLock<Name> = LazyLock::new(|| Name::from_lossy("unnamed-crontab-line"));
    NAME.clone()
}

/// Applies a line's `# solocron:` comments to its job.
fn apply_keys(
    job: &mut Job,
    entry: &Entry,
    rules: Rules,
    source: &Source,
    reader: &mut Reader,
    problems: &mut Vec<Problem>,
) {
    for span in &entry.keys {
        let before = job.settings.clone();
        let explicit_lock = (job.lock != job.name).then(|| job.lock.clone());
        reader.inline_keys(span.clone(), job, restrict::refused_keys(rules.restricted));
        // `name` also sets the lock, which must not undo the `lock` of an earlier comment.
        if let Some(lock) = explicit_lock
            && job.lock == job.name
        {
            job.lock = lock;
        }
        if rules.restricted {
            for message in restrict::revert_forbidden(job.settings_mut(), &before) {
                problems.push(source.error(span.clone(), message));
            }
        }
    }
}

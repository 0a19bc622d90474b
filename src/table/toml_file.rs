//! Reads a TOML table, finding every mistake in one pass.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::keys::{FOREIGN_KEYS, KEYS, OWN_KEYS, Shape};
use super::source::Source;
use super::value::{Mistake, Parsed, Value};
use crate::model::text::nearest;
use crate::model::{Command, Job, Name, Origin, Problem, Settings, Table};
use crate::schedule::{Schedule, Syntax};

/// The keys of the main file besides `defaults` and `jobs`.
pub const TOP_KEYS: &[(&str, Shape, &str)] = &[
    ("include", Shape::TextOrList, "Further files of [jobs.*], as patterns relative to this file."),
    ("fleet", Shape::Text, "Hosts with the same fleet name share locks in a store."),
    ("listen", Shape::Text, "The address for /health, /metrics and the status page."),
    ("keep_history", Shape::Text, "How long events and output are kept."),
    ("max_state_size", Shape::Text, "The most that the state folder may hold."),
];

/// The main file. Its table's jobs are in no order yet.
#[derive(Default)]
pub struct Main {
    pub table: Table,
    pub include: Vec<Included>,
}

/// A pattern of `include`, and the line that it stands on.
pub struct Included {
    pub pattern: PathBuf,
    pub line: u32,
}

type KeyName<'a> = &'a Spanned<DeString<'a>>;

/// Reads one file, adding what is wrong with it to `problems`.
pub struct Reader<'a> {
    source: &'a Source<'a>,
    problems: &'a mut Vec<Problem>,
    /// Where in the file the TOML being read starts.
    offset: usize,
    schedules: HashMap<String, Schedule>,
    /// The settings of the latest jobs, for others to share.
    recent: Vec<Arc<Settings>>,
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a Source<'a>, problems: &'a mut Vec<Problem>) -> Self {
        Self { source, problems, offset: 0, schedules: HashMap::new(), recent: Vec::new() }
    }

    /// Reads the main file, whose `[defaults]` start from `base`.
    pub fn main(mut self, base: Settings) -> Main {
        let (document, folder) = (self.document(), self.folder());
        let mut main = Main::default();
        let mut defaults = self.blank(Name::from_lossy("defaults"), 0, Arc::new(base));
        for (key, toml) in document.iter().filter(|(key, _)| key.get_ref() != "jobs") {
            let read = self.top_key(key, Value { toml, folder }, &mut main, &mut defaults);
            self.note(read);
        }
        main.table.jobs = self.jobs(&document, &defaults);
        main.table.defaults = defaults.settings;
        main
    }

    /// Reads an included file.
    pub fn included(mut self, defaults: &Arc<Settings>) -> Vec<Arc<Job>> {
        let document = self.document();
        for key in document.keys().filter(|key| key.get_ref() != "jobs") {
            let misplaced = key.get_ref() == "defaults" || TOP_KEYS.iter().any(|(name, ..)| name == key.get_ref());
            let text = "an included file holds only [jobs.NAME]; move this to the main table";
            self.note(Err(if misplaced { (key.span(), text.into()) } else { unknown(key, ["jobs"]) }));
        }
        self.jobs(&document, &self.blank(Name::from_lossy("defaults"), 0, defaults.clone()))
    }

    /// Applies the inside of an inline table, at these bytes of the file, to a job. `name` is a key here, and the keys
    /// in `refused` are errors, for the reason given.
    pub fn inline_keys(&mut self, span: Range<usize>, job: &mut Job, refused: &[(&str, &str)]) {
        let text = format!("{{{}}}", &self.source.text[span.clone()]);
        self.offset = span.start.saturating_sub(1);
        match DeValue::parse(&text) {
            Err(error) => self.note(Err((
                error.span().unwrap_or(0..0),
                format!("{}; write key = \"value\", with commas between", error.message()),
            ))),
            Ok(inline) => {
                let folder = self.folder();
                let mut keys: Vec<_> = inline.get_ref().as_table().into_iter().flatten().collect();
                keys.sort_by_key(|(key, _)| key.get_ref() != "name");
                for (key, toml) in keys {
                    let value = Value { toml, folder };
                    let read = match refused.iter().find(|(name, _)| name == key.get_ref()) {
                        Some((name, reason)) => Err((key.span(), format!("`{name}` cannot be set here; {reason}"))),
                        None if key.get_ref() == "name" => {
                            value.parse(str::parse).map(|name: Name| (job.lock, job.name) = (name.clone(), name))
                        }
                        None => self.job_key(key, value, job),
                    };
                    self.note(read);
                }
            }
        }
        self.offset = 0;
    }

    fn folder(&self) -> &'a Path {
        self.source.path.parent().unwrap_or(Path::new("/"))
    }

    fn note(&mut self, read: Parsed<()>) {
        if let Err((span, text)) = read {
            self.problems.push(self.source.error(span.start + self.offset..span.end + self.offset, text));
        }
    }

    fn document(&mut self) -> DeTable<'a> {
        let (document, errors) = DeTable::parse_recoverable(self.source.text);
        // One slip can set off several errors on its line, of which the first is the true one.
        let mut lines = std::collections::HashSet::new();
        for error in &errors {
            let span = error.span().unwrap_or(0..0);
            if lines.insert(self.source.line_of(span.start)) {
                let problem = self.source.error(span, error.message());
                let remedy = syntax_remedy(problem.excerpt.as_ref().map_or("", |(line, _)| line), error.message());
                self.problems.push(Problem { remedy: Some(remedy.into()), ..problem });
            }
        }
        document.into_inner()
    }

    fn blank(&self, name: Name, offset: usize, settings: Arc<Settings>) -> Job {
        let origin = Origin { file: self.source.path.clone(), line: self.source.line_of(offset), crontab: false };
        Job::new(name, Command::Argv(Box::default()), origin, settings)
    }

    fn top_key(&mut self, key: KeyName, value: Value, main: &mut Main, defaults: &mut Job) -> Parsed<()> {
        let table = &mut main.table;
        match key.get_ref().as_ref() {
            "include" => {
                let line = |item: Value| self.source.line_of(item.toml.span().start);
                let folder = PathBuf::from(glob::Pattern::escape(&value.folder.to_string_lossy()));
                main.include = value.each(|item| {
                    Ok(Included { pattern: Value { folder: &folder, ..item }.path()?, line: line(item) })
                })?;
            }
            "fleet" => defaults.settings_mut().store.fleet = Some(value.text()?.trim().to_owned()),
            "listen" => table.listen = Some(value.parse(crate::units::parse_address)?),
            "keep_history" => table.retention.keep_history = value.duration_from(Duration::from_secs(1))?,
            "max_state_size" => match value.size()? {
                ..0x10_0000 => return value.wrong("this is too small; use at least \"1MiB\""),
                size => table.retention.max_state_size = size,
            },
            "defaults" => {
                table.background_is_set = value.toml.get_ref().get("background").is_some();
                for (key, toml) in value.table("[defaults]")? {
                    let read = match key.get_ref().as_ref() {
                        own if OWN_KEYS.contains(&own) => {
                            Err((key.span(), format!("`{own}` cannot be a default; set it in each job")))
                        }
                        _ => self.job_key(key, value.inner(toml), defaults),
                    };
                    self.note(read);
                }
            }
            name if KEYS.iter().any(|key| key.name == name) => {
                return Err((key.span(), format!("`{name}` is a job's key; put it under [defaults] or [jobs.NAME]")));
            }
            name if value.toml.get_ref().get("command").is_some() && !name.eq_ignore_ascii_case("job") => {
                return Err((key.span(), format!("unknown section `{name}`; a job is written [jobs.{name}]")));
            }
            _ => return Err(unknown(key, TOP_KEYS.iter().map(|(name, ..)| *name).chain(["defaults", "jobs"]))),
        }
        Ok(())
    }

    fn jobs(&mut self, document: &DeTable, defaults: &Job) -> Vec<Arc<Job>> {
        let Some(jobs) = document.get("jobs") else { return Vec::new() };
        let refusal = match jobs.get_ref().as_table() {
            Some(jobs) if jobs.len() <= Table::MAX_JOBS => {
                let folder = self.folder();
                return jobs
                    .iter()
                    .filter_map(|(name, toml)| self.job(name, Value { toml, folder }, defaults))
                    .collect();
            }
            Some(_) => "there are more jobs than the limit of 100,000; split them between daemons",
            None => {
                "jobs are not a list; give each a section of its own, as [jobs.backup], with its name in place of a `name` key"
            }
        };
        self.note(Err((jobs.span(), refusal.into())));
        Vec::new()
    }

    fn job(&mut self, name: KeyName, value: Value, defaults: &Job) -> Option<Arc<Job>> {
        let Some(keys) = value.toml.get_ref().as_table() else {
            self.note(Err((name.span(), "a job needs a section of its own; write [jobs.NAME] above its keys".into())));
            return None;
        };
        let valid = name.get_ref().parse::<Name>().map_err(|error| self.note(Err((name.span(), error))));
        let mut job =
            self.blank(valid.unwrap_or_else(|()| defaults.name.clone()), name.span().start, defaults.settings.clone());
        job.description.clone_from(&defaults.description);
        let mut explained = false;
        for (key, toml) in keys {
            let read = if toml.get_ref().get("command").is_some() && !matches!(key.get_ref().as_ref(), "env" | "notify")
            {
                Err((
                    key.span(),
                    format!("a dot splits a section's name; write [jobs.\"{}.{}\"]", name.get_ref(), key.get_ref()),
                ))
            } else {
                self.job_key(key, value.inner(toml), &mut job)
            };
            explained |= read.as_ref().is_err_and(|(_, text)| text.contains("`command`") || text.starts_with("a dot"));
            self.note(read);
        }
        if !keys.contains_key("command") && !explained {
            self.note(Err((name.span(), format!("job `{}` has no command; add command = \"…\"", name.get_ref()))));
        }
        self.share(&mut job);
        Some(Arc::new(job))
    }

    /// Lets a job share its settings with a recent job that has the same.
    pub fn share(&mut self, job: &mut Job) {
        if Arc::strong_count(&job.settings) > 1 {
            return;
        }
        match self.recent.iter().position(|settings| *settings == job.settings) {
            Some(index) => job.settings = self.recent.remove(index),
            None => self.recent.truncate(31),
        }
        self.recent.insert(0, job.settings.clone());
    }

    fn job_key(&mut self, key: KeyName, value: Value, job: &mut Job) -> Parsed<()> {
        match KEYS.iter().find(|known| known.name == key.get_ref()).map(|known| known.set) {
            Some(Some(set)) => set(job, value),
            Some(None) => {
                let read = |item| self.schedule(item, &job.name).map_err(|mistake| self.note(Err(mistake))).ok();
                job.schedules = value.items().into_iter().filter_map(read).collect();
                Ok(())
            }
            None if TOP_KEYS.iter().any(|(name, ..)| name == key.get_ref()) => Err((
                key.span(),
                format!("`{}` belongs to the whole table; move it above the first section", key.get_ref()),
            )),
            None if key.get_ref() == "name" => {
                Err((key.span(), "a job is named by its section; write [jobs.NAME] and remove this".into()))
            }
            None => Err(unknown(key, KEYS.iter().map(|known| known.name))),
        }
    }

    fn schedule(&mut self, value: Value, job: &Name) -> Parsed<Schedule> {
        let text = value.text()?;
        if let Some(known) = self.schedules.get(text) {
            return Ok(known.clone());
        }
        let (schedule, warnings) = value.parse(|text| Schedule::parse(text, Syntax::Solocron))?;
        if warnings.is_empty() {
            self.schedules.insert(text.to_owned(), schedule.clone());
        }
        self.problems.extend(
            warnings.iter().map(|warning| self.source.warning(value.toml.span(), format!("job `{job}`: {warning}"))),
        );
        Ok(schedule)
    }
}

fn unknown<'k>(key: KeyName, known: impl IntoIterator<Item = &'k str> + Clone) -> Mistake {
    let typed = key.get_ref().to_lowercase().replace('-', "_");
    let foreign = FOREIGN_KEYS
        .iter()
        .find(|(ours, theirs)| theirs.contains(&typed.as_str()) && known.clone().into_iter().any(|name| name == *ours));
    let remedy = match foreign.map(|(ours, _)| *ours).or_else(|| nearest(&typed, known)) {
        Some("jobs") => "did you mean `jobs`, as in [jobs.NAME]?".to_owned(),
        Some(name) => format!("did you mean `{name}`?"),
        None => "`solocron schema` lists the keys".to_owned(),
    };
    (key.span(), format!("unknown key `{}`; {remedy}", key.get_ref()))
}

fn syntax_remedy(line: &str, message: &str) -> &'static str {
    let code = line.trim_start();
    if line.contains(['“', '”', '‘', '’', '„', '«', '»']) {
        "this line has typographic quotes; replace them with plain ones (\")"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "this line has a non-breaking or wide space; replace it with a plain one"
    } else if code.starts_with(|c: char| c == '*' || c == '@' || c.is_ascii_digit())
        && code.split_whitespace().count() > 1
    {
        "this looks like a crontab; name it with --crontab, or convert it with `solocron import`"
    } else if message.contains("duplicate") {
        "each job and key may stand once; remove or rename one of them"
    } else if code.starts_with('[') && !code.is_ascii() {
        "put a name with other letters than A to Z in quotes, as [jobs.\"名称\"]"
    } else if message.contains("escape") {
        "double the backslash, or put the text in single quotes"
    } else {
        "write key = \"value\", with text in quotes"
    }
}

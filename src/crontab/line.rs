//! Reads the lines of one crontab: comments, variables and jobs.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use super::command::{self, TYPOGRAPHIC_QUOTES};
use super::syntax::{assignment, draw, keys_of, tidy, unquote, word, words};
use super::{Crontab, Entry, MOST_PROBLEMS, Rules, Variables, debian};
use crate::model::{Dialect, Job, Problem, Table};
use crate::schedule::{Schedule, Syntax, Zone};
use crate::sys::stable_hash;
use crate::table::Source;

pub struct Reader<'a> {
    source: &'a Source<'a>,
    rules: Rules,
    entries: Vec<Entry>,
    problems: Vec<Problem>,
    held: bool,
    ignored_by_cron: bool,
    past_limit: bool,
    variables: Variables,
    /// The bytes that the variables take now, and that they have taken for all jobs so far.
    weight: (usize, usize),
    /// Variables whose value could not be used. A job that ran without one might do harm, or run at the wrong time.
    broken: BTreeMap<&'a str, u32>,
    keys: Vec<Range<usize>>,
    schedules: HashMap<String, Schedule>,
}

/// The text at fault, which is part of the file's, and what is wrong with it.
type Slip<'a> = (&'a str, String);

impl<'a> Reader<'a> {
    pub fn new(source: &'a Source<'a>, rules: Rules) -> Self {
        Self {
            source,
            rules,
            entries: Vec::new(),
            problems: Vec::new(),
            held: false,
            ignored_by_cron: false,
            past_limit: false,
            variables: Arc::default(),
            weight: (0, 0),
            broken: BTreeMap::new(),
            keys: Vec::new(),
            schedules: HashMap::new(),
        }
    }

    /// `raw` is a line of the source with its ending, and `intact` says that it was valid UTF-8.
    pub fn read(&mut self, number: u32, raw: &'a str, intact: bool) {
        let line = tidy(raw);
        if self.past_limit {
            return;
        } else if self.rules.debian && number == debian::MOST_LINES + 1 {
            self.refuse(line, "more than 10,000 lines");
        }
        let is_debian_variable = self.rules.debian && debian::is_assignment(raw, self.rules.empty_values);
        let is_inert = !is_debian_variable && (line.is_empty() || line.starts_with('#'));
        let variable = match is_debian_variable {
            true => assignment(raw.trim_start_matches(debian::BLANKS)),
            false => assignment(line).filter(|_| !is_inert),
        };
        let is_refusable = self.rules.debian && !is_debian_variable && (is_inert || variable.is_some());
        if is_refusable && let Some(cause) = debian::refuses_other(raw, variable.map(|(_, value)| value)) {
            return self.refuse(line, cause);
        }
        if is_inert {
            return self.keys.extend(keys_of(line).map(|keys| self.span(keys)));
        } else if self.rules.debian && !raw.ends_with('\n') {
            self.refuse(&line[line.len()..], "a last line with no newline");
        }
        let read = match variable {
            _ if line.contains('\0') => Err((line, "this line has a NUL byte; save the file as UTF-8 text".into())),
            Some((name, value)) => self.variable(number, name, value, intact),
            None if is_debian_variable => {
                Err((line, "this variable's name is empty or has an invisible character; type the name again".into()))
            }
            None => {
                let keys = std::mem::take(&mut self.keys);
                self.entry(number, raw, intact).map(|entry| self.add(line, entry.map(|entry| Entry { keys, ..entry })))
            }
        };
        if let Err((part, text)) = read {
            self.note(|source, span| source.error(span, text), part);
        }
    }

    /// The result, but for its text.
    pub fn finish(mut self) -> Crontab {
        for span in std::mem::take(&mut self.keys) {
            self.warn(&self.source.text[span], "no job follows these keys; put the comment above its line");
        }
        if self.rules.dialect == Dialect::Supercronic {
            self.entries.iter_mut().for_each(|entry| entry.variables = self.variables.clone());
            self.weight.1 = self.weight.0 * self.entries.len();
            self.weigh(&self.source.text[..0]);
            if let Some(line) = self.broken.values().next() {
                self.hold(&self.source.text[..0], format!("no job here can run without the variable on line {line}"));
            }
        }
        let Self { source, rules, entries, problems, held, ignored_by_cron, .. } = self;
        Crontab { path: source.path.clone(), rules, text: String::new(), entries, problems, held, ignored_by_cron }
    }

    fn span(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.source.text.as_ptr().addr();
        start..start + part.len()
    }

    fn note(&mut self, problem: impl FnOnce(&Source, Range<usize>) -> Problem, part: &str) {
        if self.problems.len() < MOST_PROBLEMS {
            self.problems.push(problem(self.source, self.span(part)));
        } else if self.problems.len() == MOST_PROBLEMS {
            let text = "this file has more than 1,000 problems; fix these to see the others";
            self.problems.push(Problem::error(self.source.path.clone(), text));
        }
    }

    fn warn(&mut self, part: &str, text: impl Display) {
        self.note(|source, span| source.warning(span, text), part);
    }

    /// Keeps the whole file from running.
    pub fn hold(&mut self, part: &str, text: impl Display) {
        self.held = true;
        self.note(|source, span| source.error(span, text), part);
    }

    fn refuse(&mut self, part: &str, cause: impl Display) {
        self.ignored_by_cron = true;
        self.hold(part, debian::refusal(cause));
    }

    fn stop(&mut self, part: &str, text: &str) {
        if !std::mem::replace(&mut self.past_limit, true) {
            self.held = true;
            self.problems.push(self.source.error(self.span(part), text));
        }
    }

    /// Each job may need its own copy of the variables, so a small file could otherwise fill the daemon's memory.
    fn weigh(&mut self, part: &str) {
        let most = self.rules.largest_file() as usize * 4;
        if self.weight.1 > most {
            let limit = format!("the variables, counted once for each job, pass the limit of {} MiB", most >> 20);
            self.stop(part, &format!("{limit}; move them to an `env_file`"));
        }
    }

    fn add(&mut self, line: &str, entry: Option<Entry>) {
        self.entries.extend(entry);
        self.weight.1 += self.weight.0;
        self.weigh(line);
        if self.rules.restricted && self.entries.len() > 1000 {
            self.stop(line, "there are more jobs than a user's limit of 1,000; let one script do the work of several");
        } else if self.entries.len() > Table::MAX_JOBS {
            self.stop(line, "there are more jobs than the limit of 100,000; split them between daemons");
        }
    }

    fn variable(&mut self, number: u32, name: &'a str, written: &'a str, intact: bool) -> Result<(), Slip<'a>> {
        let is_supercronic = self.rules.dialect == Dialect::Supercronic;
        let quoted = unquote(written).filter(|inner| is_supercronic || !inner.contains(&written[..1]));
        if quoted.is_none() && written.starts_with(['"', '\'']) && !is_supercronic {
            let text = "the quotes do not enclose the whole value; close them, and put any comment on its own line";
            return Err((name, text.into()));
        }
        // Debian's cron drops blanks at the end even inside quotes.
        let value = quoted.map_or(written, |inner| if self.rules.debian { inner.trim_end() } else { inner });
        let zone = (name == "CRON_TZ" && self.rules.reads_zone() && !value.is_empty()).then(|| Zone::named(value));
        let unusable = match zone {
            _ if !intact => Some("this value is not UTF-8; save the file as UTF-8".into()),
            _ if name.len() + value.len() >= Job::MAX_COMMAND_BYTES => {
                Some("this variable reaches the limit of 128 KiB; put the value in a file".into())
            }
            zone => zone.and_then(Result::err),
        };
        if let Some(text) = unusable {
            self.broken.insert(name, number);
            return Err((name, text));
        }
        self.broken.remove(name);
        if let Some(doubt) = self.doubt(name, written) {
            self.warn(name, doubt);
        }
        let weight = |value: &str| name.len() + value.len() + 64;
        let earlier = Arc::make_mut(&mut self.variables).insert(name.to_owned(), value.to_owned());
        self.weight.0 = self.weight.0 + weight(value) - earlier.map_or(0, |earlier| weight(&earlier));
        match name {
            "RANDOM_DELAY" if self.rules.is_cronie() && super::random_delay(value).is_none() => {
                Err((name, "this is not a number of minutes, so there is no delay; use 0 to 1440".into()))
            }
            "MAILTO" | "MAILFROM" if !is_supercronic && !super::is_address(value) => {
                Err((name, "this is not a mail address; write one such as ops@example.com".into()))
            }
            _ => Ok(()),
        }
    }

    fn doubt(&self, name: &str, written: &str) -> Option<&'static str> {
        let is_reference = |rest: &str| rest.starts_with(|next: char| next.is_ascii_uppercase() || "{(".contains(next));
        let is_expanded = self.rules.is_cronie() && matches!(name, "MAILTO" | "MAILFROM");
        Some(if !is_expanded && written.split('$').skip(1).any(is_reference) && !written.starts_with('\'') {
            "`$` is not expanded in a crontab's variables; write the value out, or put it in single quotes if it is meant"
        } else if written.starts_with(TYPOGRAPHIC_QUOTES) {
            "typographic quotes become part of the value; use plain ones"
        } else if unquote(written).is_none() && written.contains(" #") {
            "this comment becomes part of the value; put it on its own line"
        } else if name.starts_with('\u{feff}') {
            "Debian's cron takes the byte order mark for part of this name, so the variable has no effect; save the file without the mark"
        } else if name == "CRON_TZ" && self.rules.debian {
            "Debian's cron takes CRON_TZ for a plain variable, so schedules stay in the host's zone; to move a job, put `# solocron: timezone = \"ZONE\"` above it"
        } else {
            return None;
        })
    }

    /// None is a line that has been reported.
    fn entry(&mut self, number: u32, raw: &'a str, intact: bool) -> Result<Option<Entry>, Slip<'a>> {
        let Rules { dialect, debian, .. } = self.rules;
        let mut line = tidy(raw);
        let as_debian_reads = match debian.then(|| debian::schedule(raw, dialect == Dialect::System)).transpose() {
            Ok(read) => read,
            Err(cause) => {
                self.refuse(word(line).0, cause);
                return Ok(None);
            }
        };
        if self.rules.is_cronie() {
            line = line.strip_prefix('-').unwrap_or(line).trim_start();
        }
        if word(line).0 == "export" {
            return Err((word(line).0, "a crontab is not a shell script; write NAME=value, without `export`".into()));
        }
        let (times, mut rest) = words(line, self.count_fields(line));
        let mut user = None;
        if dialect == Dialect::System {
            user = Some(word(rest).0).filter(|user| !user.is_empty());
            rest = word(rest).1;
        }
        let mail_only_on_failure = self.rules.is_cronie() && word(rest).0 == "-n";
        if mail_only_on_failure {
            rest = word(rest).1;
        }
        if !intact && line.find('\u{fffd}') < Some(line.len() - rest.len() + command::code(rest).len()) {
            return Err((line, "this line is not UTF-8; save the file as UTF-8".into()));
        }
        let expression = match as_debian_reads {
            Some(Some(read)) => self.as_debian(times, read),
            Some(None) => {
                self.warn(times, "Debian's cron never runs a range that wraps round, so this line does not run; split the range, as in `22-23,0-2`, and end a week with 7");
                return Ok(None);
            }
            None if self.rules.is_cronie() && times.contains('~') => {
                draw(times, stable_hash([user.unwrap_or(""), rest]))
            }
            None => times.to_owned(),
        };
        let schedule = self.schedule(times, expression)?;
        if let Some(user) = user.filter(|user| rest.is_empty() || user.contains(['/', '=', '*'])) {
            let text = "a user and then a command must follow the schedule; add the user, or use --dialect user for a file without them";
            return Err((user, text.into()));
        }
        let (command, stdin) = self.command(rest)?;
        if let Some(line) = self.broken.values().next().filter(|_| dialect != Dialect::Supercronic) {
            return Err((times, format!("this job cannot run without the variable on line {line}; fix that line")));
        }
        let (user, variables) = (user.map(str::to_owned), self.variables.clone());
        Ok(Some(Entry {
            line: number,
            schedule,
            user,
            command,
            stdin,
            variables,
            mail_only_on_failure,
            keys: Vec::new(),
        }))
    }

    fn count_fields(&self, line: &str) -> usize {
        // The most fields that make a schedule and leave a command, which is how supercronic tells.
        let fits = |count: &usize| {
            let (times, command) = words(line, *count);
            let is_field =
                |field: &str| field.starts_with(|first: char| first.is_ascii_digit() || "*?".contains(first));
            !command.is_empty()
                && times.split_whitespace().next_back().is_some_and(is_field)
                && Schedule::parse(times, Syntax::Supercronic).is_ok()
        };
        match word(line).0 {
            first if first.eq_ignore_ascii_case("@every") => 2,
            first if first.starts_with('@') => 1,
            _ if self.rules.dialect == Dialect::Supercronic => [7, 6].into_iter().find(fits).unwrap_or(5),
            _ => 5,
        }
    }

    fn as_debian(&mut self, times: &'a str, read: String) -> String {
        if !read.split(' ').eq(times.split_whitespace()) {
            self.warn(
                times,
                format!("Debian's cron reads this as `{read}`, and so it runs; write that if it is meant"),
            );
        }
        read
    }

    fn schedule(&mut self, times: &'a str, expression: String) -> Result<Schedule, Slip<'a>> {
        if let Some(known) = self.schedules.get(&expression) {
            return Ok(known.clone());
        }
        // The parser would join such a field to its neighbour, and count too few.
        if let Some(field) = times.split_whitespace().find(|field| field.starts_with(['/', '.', '-', ','])) {
            let text =
                "this is not a time field; a line has five (minute, hour, day, month, weekday) and then the command";
            return Err((field, text.into()));
        }
        let syntax = match self.rules.dialect {
            Dialect::User | Dialect::System => Syntax::Solocron,
            Dialect::Supercronic => Syntax::Supercronic,
            Dialect::Busybox => Syntax::Busybox,
        };
        let (schedule, warnings) = Schedule::parse(&expression, syntax).map_err(|error| {
            let remedy = "write five time fields (minute, hour, day, month, weekday), with no blank inside one, and then the command";
            let count = error.message.starts_with("a schedule has");
            (times, if count { format!("{}; {remedy}", error.message) } else { error.to_string() })
        })?;
        warnings.iter().for_each(|warning| self.warn(times, warning));
        if times.ends_with('*') && times.split_whitespace().count() == 6 {
            self.warn(times, "to supercronic a sixth field is the year; for seconds in front, write seven fields");
        } else if warnings.is_empty() {
            self.schedules.insert(expression, schedule.clone());
        }
        Ok(schedule)
    }

    fn command(&mut self, text: &'a str) -> Result<(String, String), Slip<'a>> {
        let (first, arguments) = word(text);
        if !arguments.is_empty() && first.chars().all(|c| c.is_ascii_digit() || "*?,-/".contains(c)) {
            let remedy = match self.rules.dialect {
                Dialect::Supercronic => "to supercronic a sixth field is the year, and seven start with seconds",
                _ => "remove it, or use --dialect supercronic for a file with years or seconds",
            };
            if !first.starts_with(['/', '-']) {
                return Err((first, format!("the command starts with another time field; {remedy}")));
            }
        }
        if text.len() > Job::MAX_COMMAND_BYTES {
            return Err((first, "this command reaches the limit of 128 KiB; put it in a script".into()));
        }
        let (command, stdin) = match self.rules.is_vixie() {
            true => command::split_at_percent(text, self.rules.debian),
            false => (text.to_owned(), None),
        };
        if command.trim().is_empty() {
            return Err((text, "this line has no command; add one after the schedule".into()));
        }
        if stdin.is_some() && command::code(&command) == command {
            let at = text.match_indices('%').map(|(at, _)| at).find(|at| !text[..*at].ends_with('\\')).unwrap_or(0);
            self.warn(
                &text[at..],
                "`%` ends the command, and the rest is its standard input; write `\\%` for a percent sign",
            );
        }
        if let Some((at, remark)) = command::lookalike(text) {
            self.warn(word(&text[at..]).0, remark);
        }
        Ok((command, stdin.unwrap_or_default()))
    }
}

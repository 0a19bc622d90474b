//! Reads shell text for the commands that it may reach, with the variables that can be known filled in.
//!
//! It runs nothing. Conditions are weighed only where the answer is the same at every run, which is what tells
//! `test -d /run/systemd/system || job` from a second trigger of `job`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use Truth::*;
use regex_lite::{Captures, Regex};

use super::files::{Files, is_packaged};
use super::words::{self, Statement, base_name};

/// Keeps variables that are built from one another from growing without end.
const LONGEST_VALUE: usize = 4096;
pub const LARGEST_SCRIPT: u64 = 256 << 10;
const MOST_SOURCED: usize = 4;

#[derive(Clone, Default)]
pub struct Scope {
    pub variables: BTreeMap<String, String>,
    /// `$0` and on.
    pub arguments: Vec<String>,
    pub directory: PathBuf,
}

/// A command that may run. What could not be filled in keeps its `$`.
pub struct Reached {
    pub line: u32,
    pub words: Vec<String>,
    pub redirections: Vec<(String, String)>,
    /// The words of the commands that are piped into it.
    pub piped: Vec<String>,
    pub directory: PathBuf,
    /// It is in a `case`, so it is one choice among several.
    pub is_choice: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Truth {
    No,
    Maybe,
    Yes,
}

impl std::ops::Not for Truth {
    type Output = Self;

    fn not(self) -> Self {
        [Yes, Maybe, No][self as usize]
    }
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Yes } else { No }
    }
}

/// The `a && b || c` being read: its status so far, and the operator before the next command.
#[derive(Clone, Copy)]
struct List {
    status: Truth,
    joint: Option<bool>,
}

impl List {
    const NEW: Self = Self { status: Yes, joint: None };

    fn goes_on(self) -> Truth {
        self.joint.map_or(Yes, |is_and| if is_and { self.status } else { !self.status })
    }

    fn take(&mut self, result: Truth) {
        self.status = match self.joint.take() {
            Some(true) => self.status.min(result),
            Some(false) => self.status.max(result),
            None => result,
        };
    }
}

/// A compound command being read.
struct Block {
    opener: String,
    entered: Truth,
    /// Whether the present branch runs, and whether an earlier one was taken.
    runs: Truth,
    taken: Truth,
    around: List,
    directory: PathBuf,
}

/// The variables whose values are good enough to name a file by, but not to decide a condition on.
#[derive(Default)]
struct Doubts {
    all: bool,
    names: BTreeSet<String>,
}

impl Doubts {
    fn touch(&self, word: &str) -> bool {
        let mut names = word.split(|c: char| !c.is_alphanumeric() && c != '_');
        word.contains('$') && (self.all || names.any(|name| self.names.contains(name)))
    }
}

struct Reader<'a> {
    files: &'a dyn Files,
    scope: Scope,
    blocks: Vec<Block>,
    list: List,
    functions: BTreeSet<String>,
    doubts: Doubts,
    sourced: usize,
    /// The next block is a function's body.
    defining: bool,
    /// The depth of the block that an `exit` has left.
    exited: Option<usize>,
}

pub fn reach(files: &dyn Files, text: &str, scope: Scope) -> Vec<Reached> {
    let (blocks, functions, doubts) = Default::default();
    Reader { files, scope, blocks, list: List::NEW, functions, doubts, sourced: 0, defining: false, exited: None }
        .read(text)
}

impl Reader<'_> {
    fn read(&mut self, text: &str) -> Vec<Reached> {
        let (mut reached, mut piped) = (Vec::new(), Vec::new());
        let mut statements = words::statements(&without_documents(text)).into_iter().peekable();
        while let Some(mut statement) = statements.next() {
            let is_definition = statement.end == "("
                && !statement.words.is_empty()
                && statements.next_if(|next| next.words.is_empty() && next.end == ")").is_some();
            if is_definition && !statement.words.concat().ends_with('=') {
                self.functions.extend(statement.words.pop());
                self.defining = true;
            }
            if is_definition {
                continue;
            }
            let (end, before) = (statement.end.clone(), self.list);
            if let Some(command) = self.statement(statement) {
                let fed = if end == "|" { command.words.clone() } else { Vec::new() };
                reached.push(Reached { piped: std::mem::replace(&mut piped, fed), ..command });
            }
            match end.as_str() {
                "&&" | "||" => self.list.joint = Some(end == "&&"),
                "|" => self.list = before,
                "(" => self.open("("),
                ")" if self.is_in("(") => self.close(),
                _ => {}
            }
        }
        reached
    }

    /// Takes in the variables and functions of a file of settings.
    fn source(&mut self, file: &str) {
        self.sourced += 1;
        let text = (self.sourced <= MOST_SOURCED && !file.contains('$'))
            .then(|| self.files.read(&self.scope.directory.join(file), LARGEST_SCRIPT));
        let Some(text) = text.flatten() else { return self.doubts.all = true };
        let depth = self.blocks.len();
        self.open("{");
        self.read(&String::from_utf8_lossy(&text));
        while self.blocks.len() > depth {
            self.close();
        }
    }

    fn runs(&self) -> Truth {
        let outer = self.blocks.last().map_or(Yes, |block| block.runs);
        if self.exited.is_some() { No } else { outer.min(self.list.goes_on()) }
    }

    fn is_in(&self, opener: &str) -> bool {
        self.blocks.last().is_some_and(|block| block.opener == opener)
    }

    fn open(&mut self, opener: &str) {
        let is_certain = !std::mem::take(&mut self.defining) && matches!(opener, "(" | "{" | "if");
        let entered = self.runs().min(if is_certain { Yes } else { Maybe });
        let (around, directory) = (std::mem::replace(&mut self.list, List::NEW), self.scope.directory.clone());
        self.blocks.push(Block { opener: opener.into(), entered, runs: entered, taken: No, around, directory });
    }

    fn close(&mut self) {
        let Some(block) = self.blocks.pop() else { return };
        if block.opener == "(" {
            self.scope.directory = block.directory;
            self.exited.take_if(|depth| *depth > self.blocks.len());
        }
        self.list = block.around;
        self.list.take(Maybe);
    }

    /// Follows a keyword, and says whether it was one.
    fn keyword(&mut self, word: &str) -> bool {
        match (word, self.blocks.last_mut()) {
            ("{" | "if" | "while" | "until", _) => self.open(word),
            ("}" | "fi" | "done" | "esac", _) => self.close(),
            ("then", Some(block)) => {
                block.runs = block.entered.min(!block.taken).min(self.list.status);
                block.taken = block.taken.max(self.list.status);
            }
            ("elif" | "else", Some(block)) => block.runs = block.entered.min(!block.taken),
            ("do", _) => {}
            _ => return false,
        }
        true
    }

    fn statement(&mut self, Statement { line, words, redirections, end }: Statement) -> Option<Reached> {
        let mut words = &words[..];
        if let [first, name, rest @ ..] = words
            && first == "function"
        {
            self.functions.insert(name.clone());
            (self.defining, words) = (true, rest);
        }
        while words.first().is_some_and(|word| self.keyword(word)) {
            words = &words[1..];
        }
        if let Some(opener @ ("for" | "case")) = words.first().map(String::as_str) {
            self.open(opener);
            return None;
        } else if words.is_empty() && redirections.is_empty() || end == ")" && self.is_in("case") {
            return None;
        }
        let is_guess = words.iter().any(|word| self.doubts.touch(word));
        let negated = words.first().is_some_and(|word| word == "!");
        let words: Vec<String> = words[usize::from(negated)..].iter().flat_map(|word| self.split(word)).collect();
        let (runs, directory) = (self.runs(), self.scope.directory.clone());
        let result = if runs == No { Maybe } else { self.command(&words, runs, is_guess) };
        if !words.is_empty() {
            self.list.take(if negated { !result } else { result });
        }
        let is_own = words.first().is_some_and(|word| self.functions.contains(word))
            || words.last().is_some_and(|word| word == "]]");
        let redirections =
            redirections.into_iter().map(|(operator, target)| (operator, self.expand(&target))).collect();
        let is_choice = self.blocks.iter().take(64).any(|block| block.opener == "case");
        (runs != No && !is_own).then_some(Reached {
            line,
            words,
            redirections,
            piped: Vec::new(),
            directory,
            is_choice,
        })
    }

    /// Carries out what a command does to the shell, and returns its status.
    fn command(&mut self, words: &[String], runs: Truth, is_guess: bool) -> Truth {
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let assignments = match words[..] {
            ["test", ref rest @ ..] | ["[", ref rest @ .., "]"] | ["[[", ref rest @ .., "]]"] => {
                return if is_guess { Maybe } else { self.test(rest) };
            }
            ["true" | ":"] => return Yes,
            ["false"] => return No,
            ["exit", ..] if runs == Yes => {
                self.exited = Some(self.blocks.iter().rposition(|block| block.opener == "(").map_or(0, |at| at + 1));
                &[]
            }
            ["cd" | "pushd", .., folder] => {
                self.scope.directory = self.files.resolve(&self.scope.directory.join(folder));
                &[]
            }
            ["." | "source", file, ..] => {
                self.source(file);
                &[]
            }
            ["eval" | "read" | "shift" | "getopts", ..] => {
                self.doubts.all = true;
                &[]
            }
            ["export" | "readonly" | "local" | "declare", ref rest @ ..] => rest,
            ref all if all.iter().all(|word| assignment(word).is_some()) => all,
            _ => &[],
        };
        for (name, value) in assignments.iter().filter_map(|word| assignment(word)) {
            self.doubts.names.extend((is_guess || runs != Yes).then(|| name.into()));
            self.scope.variables.insert(name.into(), value.into());
        }
        Maybe
    }

    fn test(&self, words: &[&str]) -> Truth {
        if words.len() > 32 {
            return Maybe;
        }
        let is_known = |text: &str| !text.contains(['$', '`', '*']);
        let sides =
            |joint: &str| words.iter().position(|word| *word == joint).map(|at| (&words[..at], &words[at + 1..]));
        match (words, sides("-o"), sides("-a")) {
            (_, Some((left, right)), _) => self.test(left).max(self.test(right)),
            (_, _, Some((left, right))) => self.test(left).min(self.test(right)),
            (["!", rest @ ..], ..) => !self.test(rest),
            (["-d" | "-e", path], ..) if Path::new(path) == "/run/systemd/system" => {
                self.files.exists(Path::new(path)).into()
            }
            // Whether a package is installed stays the same from run to run; a flag file or a lock does not.
            (["-x" | "-e" | "-f", path], ..) if !path.contains(['$', '`']) && is_stable(path.as_ref()) => {
                if words[0] == "-x" {
                    self.files.is_executable(Path::new(path))
                } else {
                    self.files.exists(Path::new(path))
                }
                .into()
            }
            ([left, operator @ ("=" | "==" | "!="), right], ..) if is_known(left) && is_known(right) => {
                ((left == right) == (*operator != "!=")).into()
            }
            _ => Maybe,
        }
    }

    /// A word as the words that it becomes. Quotes are gone by now, so only a word that is one variable is split.
    fn split(&self, word: &str) -> Vec<String> {
        let expanded = self.expand(word);
        match word {
            "$@" | "$*" | "${@}" => self.scope.arguments.iter().skip(1).cloned().collect(),
            _ if word.starts_with('$')
                && !word.contains('/')
                && expanded.contains(' ')
                && !expanded.contains(['$', '`']) =>
            {
                expanded.split_whitespace().map(str::to_owned).collect()
            }
            _ => vec![expanded],
        }
    }

    fn expand(&self, word: &str) -> String {
        static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
            let own = r"(?:\$\(|`)[^`]*(dirname|basename)[^`]*(?:\$\{?0|BASH_SOURCE)[^`/.]*[)`]";
            Regex::new(&format!(r"{own}|\$(\d|[A-Za-z_]\w*)|\$\{{(\w+)(?::?[-=]([^}}]*))?\}}|^~(?:/|$)"))
                .expect("a regex")
        });
        let Scope { variables, arguments, .. } = &self.scope;
        let value = |found: &Captures| {
            let script = arguments.first().map_or("", String::as_str);
            let name = match (found.get(1).map(|part| part.as_str()), found.get(2).or(found.get(3))) {
                (Some("basename"), _) => return base_name(script).to_owned(),
                (Some(_), _) => return Path::new(script).parent().unwrap_or("".as_ref()).display().to_string(),
                (None, Some(name)) => name.as_str(),
                (None, None) => return variables.get("HOME").map_or("~/".into(), |home| format!("{home}/")),
            };
            let given = name.parse().ok().map(|at: usize| arguments.get(at).cloned().unwrap_or_default());
            let known = given.or_else(|| variables.get(name).cloned()).filter(|value| value.len() <= LONGEST_VALUE);
            match found.get(4) {
                Some(default) => known.filter(|value| !value.is_empty()).unwrap_or_else(|| default.as_str().into()),
                None => known.unwrap_or_else(|| format!("${name}")),
            }
        };
        if word.contains(['$', '`', '~']) { REFERENCE.replacen(word, 32, value).into_owned() } else { word.into() }
    }
}

fn is_stable(path: &Path) -> bool {
    is_packaged(path) || path.starts_with("/etc/default") || path.starts_with("/etc/sysconfig")
}

pub fn assignment(word: &str) -> Option<(&str, &str)> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    word.split_once('=').filter(|(name, _)| is_name(name))
}

/// Puts each here-document on its command's line, as a quoted word, and keeps the numbers of the lines after it.
fn without_documents(text: &str) -> String {
    static OPENING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?:^|[^<])(<<-? *\\?['"]?([A-Za-z_]\w*)['"]?)"#).expect("a regex"));
    let (mut lines, mut kept) = (text.lines(), String::new());
    while let Some(line) = lines.next() {
        let may_open = line.contains("<<") && !line.trim_start().starts_with('#');
        match may_open.then(|| OPENING.captures(line)).flatten() {
            Some(found) => {
                let body: Vec<&str> = lines.by_ref().take_while(|line| line.trim() != &found[2]).collect();
                let word = format!("<<<'{}'", body.join(" ").replace('\'', "\""));
                kept += &(line.replacen(&found[1], &word, 1) + &"\n".repeat(body.len() + 2));
            }
            None => kept.extend([line, "\n"]),
        }
    }
    kept
}

//! Reads the options of one program that runs another, and finds where the other's command line begins.

use super::syntax::{Kind, Syntax, lists};
use super::words::base_name;

/// A shell, interpreter or wrapper at the front of a command.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wrapper {
    pub name: String,
    /// Each as `-w` or `--wait`, however it was written, with its value.
    pub options: Vec<(String, Option<String>)>,
    /// Its subcommand and operands, such as the file of flock.
    pub operands: Vec<String>,
    /// The shell text or code that it was given to run.
    pub text: Option<String>,
}

impl Wrapper {
    /// Reads the wrapper that `words` begin with, if it is among the `known`. Also returns the command that follows it.
    pub fn read(words: &[String], known: &'static [Syntax]) -> Option<(&'static Syntax, Self, Vec<String>)> {
        let name = base_name(words.first()?);
        known.iter().filter(|syntax| syntax.is_named(name)).find_map(|syntax| {
            let mut wrapper = Self { name: name.to_owned(), ..Self::default() };
            let command = wrapper.read_arguments(syntax, &words[1..])?;
            Some((syntax, wrapper, command))
        })
    }

    /// Whether it has one of the options in a list. A long option may have been abbreviated.
    pub fn has(&self, spellings: &str) -> bool {
        self.options.iter().any(|(name, _)| is_spelling(name, spellings))
    }

    pub fn value(&self, spellings: &str) -> Option<&str> {
        self.options.iter().rfind(|(name, _)| is_spelling(name, spellings))?.1.as_deref()
    }

    /// Whether it has no option but those in a list.
    pub fn has_only(&self, spellings: &str) -> bool {
        self.options.iter().all(|(name, _)| is_spelling(name, spellings))
    }

    /// Whether it lets only one copy of its command run at a time.
    pub fn is_lock(&self) -> bool {
        lists("flock solocron run-one run-this-one setlock with-lock-ex", &self.name)
    }

    /// For a flock(1) that gives up on a busy lock: the file, and the status with which it then exits.
    pub fn flock_conflict(&self) -> Option<(&str, i32)> {
        let gives_up = self.name == "flock" && self.has("-n --nb --nonblocking -w --wait --timeout");
        let file = self.operands.first().filter(|_| gives_up)?;
        Some((file, self.value("-E --conflict-exit-code").unwrap_or("1").parse().ok()?))
    }

    /// Returns the command that follows. None if the words have another subcommand than this syntax is for.
    fn read_arguments(&mut self, syntax: &Syntax, mut words: &[String]) -> Option<Vec<String>> {
        let verbs: Vec<&str> = syntax.verbs.split_ascii_whitespace().collect();
        while let Some((word, rest)) = words.split_first() {
            if !word.starts_with('-') {
                let operands = if self.has(syntax.instead_of_operands) { 0 } else { syntax.operands };
                if self.operands.len() >= verbs.len() + operands {
                    break;
                }
                self.operands.push(word.clone());
                words = rest;
                continue;
            }
            words = rest;
            // A shell's `-c` is a flag, which may stand anywhere in a group.
            if syntax.kind == Kind::Shell && !word.starts_with("--") && word.contains('c') {
                self.text = words.first().cloned();
                return Some(Vec::new());
            }
            for (name, mut value) in split_options(word, syntax) {
                if value.is_none() && takes_value(&name, syntax) {
                    value = words.split_off_first().cloned();
                }
                if lists(syntax.with_program, &name) {
                    return Some(value.into_iter().chain(words.iter().cloned()).collect());
                } else if !lists(syntax.with_text, &name) {
                    self.options.push((name, value));
                } else if self.text.is_none() {
                    self.text = value;
                }
            }
        }
        self.operands.iter().take(verbs.len()).eq(&verbs).then(|| words.to_vec())
    }
}

/// An option that is named for a secret has one, whether or not it is listed. That must not be taken for the command.
fn takes_value(name: &str, syntax: &Syntax) -> bool {
    let is_for_secret = ["key", "token", "password", "secret"].iter().any(|ending| name.ends_with(ending));
    syntax.options_with_values().any(|option| option == name)
        || syntax.is_getopt && is_for_secret && !name.starts_with("--no-")
}

fn is_spelling(name: &str, spellings: &str) -> bool {
    let is_abbreviation = |spelling: &str| name.len() > 3 && name.starts_with("--") && spelling.starts_with(name);
    spellings.split_ascii_whitespace().any(|spelling| spelling == name || is_abbreviation(spelling))
}

/// The options in one word, with any value that is in the word too.
fn split_options(word: &str, syntax: &Syntax) -> Vec<(String, Option<String>)> {
    if !syntax.is_getopt {
        return vec![(word.to_owned(), None)];
    }
    if word == "--" {
        return Vec::new();
    }
    if word.starts_with("--") {
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value.to_owned())));
        let in_full = syntax.options_with_values().find(|option| is_spelling(name, option));
        return vec![(in_full.unwrap_or(name).to_owned(), value)];
    }
    let (mut options, mut letters) = (Vec::new(), word[1..].chars());
    while let Some(letter) = letters.next() {
        let name = format!("-{letter}");
        if syntax.options_with_values().any(|option| option == name) {
            options.push((name, Some(letters.as_str().to_owned()).filter(|value| !value.is_empty())));
            break;
        }
        options.push((name, None));
    }
    options
}

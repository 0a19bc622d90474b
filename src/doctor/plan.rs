//! What a command does, as far as reading can tell: the programs that it runs and the locks that it takes, in its own
//! text and in the shell scripts that it calls.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::Regex;

use super::tree::Tree;
use crate::shell::evaluate::{self, LARGEST_SCRIPT, Reached, Scope, assignment};
use crate::shell::files::is_packaged;
use crate::shell::words::{self, Call, base_name};

/// How many scripts deep locks are looked for, and in how many scripts at most.
const DEEPEST: usize = 2;
const MOST_SCRIPTS: usize = 32;
const SEARCH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Programs that tidy up around the work, and are never the work.
#[rustfmt::skip]
const TRIVIAL: &[&str] = &[
    "awk", "basename", "break", "cat", "chmod", "chown", "continue", "cut", "date", "declare", "dirname", "eval", "false", "grep",
    "head", "hostname", "id", "local", "logger", "ls", "mkdir", "mktemp", "pgrep", "popd", "pushd", "pwd", "read", "readonly",
    "return", "sed", "shift", "shopt", "sort", "tail", "tee", "touch", "tr", "ts", "unset", "wait", "wc", "which",
];
/// Programs that are the work only where there is nothing else.
#[rustfmt::skip]
const ERRANDS: &[&str] =
    &["cp", "curl", "gzip", "kill", "ln", "mail", "mailx", "mv", "rm", "sendmail", "service", "systemctl", "wget", "xargs"];
/// Variables that do not change what a program works on.
const INCIDENTAL: &[&str] = &["PATH", "SHELL", "HOME", "USER", "LOGNAME", "LANG", "TZ", "CRON_TZ", "RANDOM_DELAY"];

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub locks: Vec<Lock>,
    pub removals: Vec<(PathBuf, Spot)>,
    /// Where a database lock is taken by a client that exits at once, and that client's name.
    pub one_shots: Vec<(Spot, &'static str)>,
    pub makes_folders: bool,
    /// It begins with a `sleep`, as the lines do that split a minute.
    pub delay: Option<String>,
    scripts: usize,
}

/// The line of a script, or None for the trigger's own command.
pub type Spot = Option<(PathBuf, u32)>;

pub struct Step {
    /// The real path of the program, then its arguments and its input.
    pub words: Vec<String>,
    /// The variables and the folder, where they are known to be set.
    pub context: BTreeMap<String, String>,
    pub is_errand: bool,
    /// The steps of the shell script that it is.
    pub inner: Vec<Step>,
}

pub struct Lock {
    /// None where it cannot be worked out. It may hold a `$`.
    pub path: Option<PathBuf>,
    pub taker: Taker,
    pub spot: Spot,
    pub user: String,
    pub waits: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Taker {
    Solocron,
    Flock,
    /// A redirection opens the file for flock.
    Shell {
        writes: bool,
    },
}

/// Where some shell text stands.
struct Site<'a> {
    tree: &'a Tree,
    user: &'a str,
    scope: &'a Scope,
    script: Option<&'a Path>,
    depth: usize,
}

impl Plan {
    pub fn of(tree: &Tree, user: &str, text: &str, scope: &Scope) -> Self {
        let mut plan = Self::default();
        plan.steps = plan.read(&Site { tree, user, scope, script: None, depth: 0 }, text);
        plan
    }

    fn read(&mut self, site: &Site, text: &str) -> Vec<Step> {
        let commands = evaluate::reach(site.tree, text, site.scope.clone());
        let mut steps = Vec::new();
        for (at, command) in commands.iter().enumerate() {
            let spot = site.script.map(|script| (script.to_owned(), command.line));
            self.one_shots.extend(one_shot(command).map(|client| (spot.clone(), client)));
            // An empty variable, as in `$NICE job`, makes no word.
            let words: Vec<String> = command.words.iter().filter(|word| !word.is_empty()).cloned().collect();
            let (mut directory, mut locked) = (command.directory.clone(), Vec::new());
            for mut call in words::calls(&words).into_iter().flat_map(through_solocron) {
                let user = self.take_locks(site, &call, &spot, &mut locked, |target| match target {
                    target if target.contains('/') || !target.starts_with('$') && target.parse::<u32>().is_err() => {
                        Some((site.tree.real(directory.join(target)), None))
                    }
                    descriptor => {
                        opened(site.tree, &commands, at, descriptor).map(|(path, writes)| (path, Some(writes)))
                    }
                });
                match call.words.first().map_or("", |word| base_name(word)) {
                    "cd" if !call.wrappers.is_empty() => directory.extend(call.words.get(1)),
                    "sleep" if site.depth == 0 && steps.is_empty() => self.delay = call.words.get(1).cloned(),
                    "mkdir" | "install" => self.makes_folders = true,
                    "rm" | "unlink" | "trap" => {
                        let removed = removed(&call.words).into_iter();
                        self.removals.extend(removed.map(|path| (site.tree.real(directory.join(path)), spot.clone())));
                    }
                    "run-parts" => call.words.retain(|word| !word.starts_with('-')),
                    _ => {}
                }
                let step = self.step(&Site { user: &user, ..*site }, command, &call, &directory);
                steps.extend(step.filter(|_| !command.is_choice));
            }
        }
        steps
    }

    /// Notes the locks among a call's wrappers, and returns the user that the call runs as. The calls of one
    /// `flock FILE -c 'a; b'` share their wrapper, which `seen` keeps from counting twice.
    fn take_locks(
        &mut self,
        site: &Site,
        call: &Call,
        spot: &Spot,
        seen: &mut Vec<Vec<String>>,
        locate: impl Fn(&str) -> Option<(PathBuf, Option<bool>)>,
    ) -> String {
        let (mut user, mut is_bounded) = (site.user.to_owned(), false);
        for wrapper in &call.wrappers {
            let (name, options) = (base_name(&wrapper[0]), &wrapper[1..]);
            let has = |chars: &[char], long: &[&str]| {
                options.iter().any(|word| match word.strip_prefix("--") {
                    Some(word) => long.iter().any(|long| word.starts_with(long)),
                    None => word.starts_with('-') && word.contains(chars),
                })
            };
            let named = || options.iter().skip_while(|word| !matches!(word.as_str(), "-u" | "--user")).nth(1).cloned();
            match (name, options.last()) {
                ("timeout", _) => is_bounded = true,
                ("sudo", _) => user = named().unwrap_or_else(|| "root".into()),
                ("su" | "runuser", _) => {
                    let operand = options.iter().rfind(|word| !word.starts_with(['-', '/'])).cloned();
                    user = named().or(operand).unwrap_or_else(|| "root".into());
                }
                ("flock" | "solocron", Some(target)) if !seen.contains(wrapper) && !has(&['u', 's'], &["un", "sh"]) => {
                    seen.push(wrapper.clone());
                    let (path, writes) = locate(target).unzip();
                    let taker = match writes.flatten() {
                        _ if name == "solocron" => Taker::Solocron,
                        Some(writes) => Taker::Shell { writes },
                        None => Taker::Flock,
                    };
                    let waits = name == "flock" && !is_bounded && !has(&['n', 'w'], &["nb", "non", "wait", "timeout"]);
                    self.locks.push(Lock { path, taker, spot: spot.clone(), user: user.clone(), waits });
                }
                _ => {}
            }
        }
        user
    }

    fn step(&mut self, site: &Site, command: &Reached, call: &Call, directory: &Path) -> Option<Step> {
        let (name, arguments) = call.words.split_first().filter(|_| words::is_work(call))?;
        let script = site.script.map(|script| script.to_string_lossy());
        // A wrapper's bookkeeping, such as a control panel's look at the task's log, names files after the wrapper.
        let is_bookkeeping = script.is_some_and(|script| arguments.iter().any(|word| word.starts_with(&*script)));
        if TRIVIAL.contains(&base_name(name)) || is_bookkeeping {
            return None;
        }
        let program = find(site, name, directory, !call.wrappers.is_empty());
        let mut scope = Scope { directory: directory.to_owned(), ..site.scope.clone() };
        let prefix = command.words.iter().take_while(|word| *word != name).filter_map(|word| assignment(word));
        scope.variables.extend(prefix.map(|(name, value)| (name.into(), value.into())));
        scope.arguments = [program.display().to_string()].into_iter().chain(arguments.iter().cloned()).collect();
        let inputs = command.redirections.iter().filter(|(operator, _)| operator.starts_with('<'));
        let inputs = inputs.map(|(_, source)| source).filter(|source| *source != "/dev/null").chain(&command.piped);
        let mut words: Vec<String> = scope.arguments.iter().chain(inputs).cloned().collect();
        if name.contains("$(") || name.contains('`') {
            // The first word is printed, and this one has arguments in it.
            words.insert(0, "a computed command".into());
        }
        words.iter_mut().filter(|word| word.len() > 1 && word.ends_with('/')).for_each(|word| _ = word.pop());
        // What one script leaves open cannot be compared with what another does.
        words.extend(site.script.filter(|_| words.concat().contains('$')).map(|script| script.display().to_string()));
        let mut step = Step {
            context: context(site, &scope),
            words,
            is_errand: ERRANDS.contains(&base_name(name)),
            inner: vec![],
        };
        if site.depth < DEEPEST
            && self.scripts < MOST_SCRIPTS
            && site.script != Some(&program)
            && let Some(text) = shell_script(site.tree, &program)
        {
            self.scripts += 1;
            step.inner =
                self.read(&Site { scope: &scope, script: Some(&program), depth: site.depth + 1, ..*site }, &text);
        }
        Some(step)
    }
}

/// Takes `solocron lock NAME --` for one more wrapper, whose last word is its lock's file.
fn through_solocron(call: Call) -> Vec<Call> {
    let [program, verb, rest @ ..] = &call.words[..] else { return vec![call] };
    if base_name(program) != "solocron" || verb != "lock" {
        return vec![call];
    }
    let takes_value = |word: &str| ["-w", "--wait", "-E", "--timeout", "--background"].contains(&word);
    let is_operand = |at: &usize| !rest[*at].starts_with('-') && (*at == 0 || !takes_value(&rest[at - 1]));
    let mut operands = (0..rest.len()).filter(is_operand);
    let (Some(name), Some(command)) = (operands.next().map(|at| &rest[at]), operands.next()) else { return Vec::new() };
    let file = if name.contains('/') { name.clone() } else { named_lock(name).display().to_string() };
    let wrappers = [&call.wrappers[..], &[vec!["solocron".into(), file]]].concat();
    let inner = words::calls(&rest[command..]).into_iter();
    inner.map(|inner| Call { wrappers: [&wrappers[..], &inner.wrappers].concat(), ..inner }).collect()
}

/// The file of a lock name in root's state folder. It stands for that name in any other state folder too.
pub fn named_lock(name: &str) -> PathBuf {
    format!("/var/lib/solocron/locks/{name}.lock").into()
}

/// The file behind a descriptor: the latest opened on it, or the one that a block's redirection opens further down.
fn opened(tree: &Tree, commands: &[Reached], at: usize, descriptor: &str) -> Option<(PathBuf, bool)> {
    let by_name = descriptor.strip_prefix('$').map(|name| format!("{{{name}}}"));
    let opens = |command: &Reached| {
        let number = if by_name.is_some() && command.words.last() == by_name.as_ref() { "" } else { descriptor };
        let (operator, file) = command.redirections.iter().find(|(operator, _)| {
            operator.strip_prefix(number).is_some_and(|rest| matches!(rest, "<" | ">" | ">>" | "<>"))
        })?;
        Some((tree.real(command.directory.join(file)), operator.contains('>')))
    };
    let (before, after) = commands.split_at(at + 1);
    before.iter().rev().take(500).chain(after.iter().take(500)).find_map(opens)
}

/// The operands of `rm`, also where it is the text of a `trap`.
fn removed(words: &[String]) -> Vec<String> {
    let is_trap = words[0] == "trap";
    let commands =
        if is_trap { words::commands(words.get(1).map_or("", String::as_str)) } else { vec![words.to_vec()] };
    let removals = commands.into_iter().filter(|words| matches!(base_name(&words[0]), "rm" | "unlink"));
    removals.flat_map(|words| words.into_iter().skip(1)).filter(|word| !word.starts_with('-')).collect()
}

/// The client, if a command asks a database for a session lock and has no SQL after that for the lock to guard.
fn one_shot(command: &Reached) -> Option<&'static str> {
    static ASKS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\b(get_lock|pg_(try_)?advisory_lock) *\(").expect("a regex"));
    static GOES_ON: LazyLock<Regex> = LazyLock::new(|| {
        let verbs = "select|call|do|insert|update|delete|replace|with|load|truncate|create|alter|drop|optimize|analyze\
            |vacuum|refresh|begin|start|set|source|system";
        Regex::new(&format!(r";\s*(({verbs})\b|[\\$])|sleep\(")).expect("a regex")
    });
    let documents = command.redirections.iter().filter(|(operator, _)| operator == "<<<").map(|(_, text)| text);
    let parts: Vec<String> =
        command.words.iter().chain(&command.piped).chain(documents).map(|part| part.to_lowercase()).collect();
    let is_last_act = |part: &String| ASKS.find(part).is_some_and(|ask| !GOES_ON.is_match(&part[ask.end()..]));
    let client =
        ["mysql", "mariadb", "psql"].into_iter().find(|client| parts.iter().any(|part| part.contains(client)))?;
    let only_prints = command.words.first().is_some_and(|word| word == "echo" || word == "printf");
    let asks = parts.iter().position(is_last_act).filter(|_| !only_prints)?;
    // psql takes any number of commands in one session.
    (client != "psql" || !parts[asks..].iter().any(|part| part == "-c" || part == "-f")).then_some(client)
}

/// The real path of a program. An interpreter takes a bare name from the folder, and anything else from `PATH`.
fn find(site: &Site, name: &str, directory: &Path, is_wrapped: bool) -> PathBuf {
    let (tree, here) = (site.tree, directory.join(name));
    if name.contains('/') || is_wrapped && tree.metadata(&here).is_some_and(|file| file.is_file()) {
        return tree.real(here);
    }
    let search = site.scope.variables.get("PATH").map_or("", String::as_str).split(':').chain(SEARCH.split(':'));
    let mut files = search.filter(|folder| folder.starts_with('/')).map(|folder| Path::new(folder).join(name));
    let Some(file) = files.find(|file| tree.is_program(file)) else { return name.into() };
    // busybox and its like are a different program under each name.
    let real = tree.real(&file);
    if is_packaged(&real) { tree.real(file.parent().unwrap_or(&file)).join(name) } else { real }
}

fn context(site: &Site, scope: &Scope) -> BTreeMap<String, String> {
    let mut context = scope.variables.clone();
    context.retain(|name, _| {
        !INCIDENTAL.contains(&name.as_str()) && !name.starts_with("MAIL") && !name.starts_with("LC_")
    });
    let home = site.tree.account(site.user).map(|account| site.tree.real(account.home));
    let is_default = scope.directory == Path::new("/") || Some(&scope.directory) == home.as_ref();
    let program = Path::new(&scope.arguments[0]);
    // `make` or `fetchmail` with no path to work on works on its folder, or on its user's own things.
    let is_tool = (is_packaged(program) || program.is_relative())
        && !scope.arguments[1..].iter().any(|word| word.starts_with('/') || word.contains("://"));
    if !is_default {
        context.insert("PWD".into(), scope.directory.display().to_string());
    } else if is_tool {
        context.insert("PWD".into(), format!("~{}", site.user));
    }
    context
}

/// The text of a script that a shell runs. Those that packages install are their makers' concern.
fn shell_script(tree: &Tree, program: &Path) -> Option<String> {
    static SHELL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^#!.*[/ ](ba|da|a|z|k)?sh\b").expect("a regex"));
    if program.is_relative() || is_packaged(program) {
        return None;
    }
    let text = String::from_utf8_lossy(&tree.bytes(program, LARGEST_SCRIPT)?).trim_start_matches('\u{feff}').to_owned();
    let is_unmarked = !text.starts_with("#!") && !text.starts_with("<?") && !text.contains('\0');
    let is_shell =
        SHELL.is_match(text.lines().next()?) || is_unmarked && program.extension().is_none_or(|end| end == "sh");
    is_shell.then_some(text)
}

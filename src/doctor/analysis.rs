//! What a command does, as far as reading can tell: the programs that it runs and the locks that it takes, in its own
//! text and in the shell scripts that it calls.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::Regex;

use super::database_lock::one_shot_client;
use super::host_files::HostFiles;
use crate::run::DEFAULT_PATH;
use crate::shell::calls::{self, Call};
use crate::shell::evaluate::{self, MAX_SCRIPT_BYTES, ReachableCommand};
use crate::shell::files::is_packaged;
use crate::shell::role::Role;
use crate::shell::scope::Scope;
use crate::shell::words::{self, assignment, base_name};
use crate::shell::wrapper::Wrapper;

/// How many scripts deep locks are looked for, and in how many scripts at most.
const MAX_DEPTH: usize = 2;
const MAX_SCRIPTS: usize = 32;
/// Variables that do not change what a program works on.
const IGNORED_VARIABLES: &[&str] =
    &["PATH", "SHELL", "HOME", "USER", "LOGNAME", "LANG", "TZ", "CRON_TZ", "RANDOM_DELAY"];

#[derive(Default)]
pub struct Analysis {
    pub steps: Vec<Step>,
    pub locks: Vec<Lock>,
    /// The files that it deletes.
    pub removals: Vec<(PathBuf, ScriptLine)>,
    /// Where a database lock is taken by a client that exits at once, and that client's name.
    pub one_shots: Vec<(ScriptLine, &'static str)>,
    pub creates_folders: bool,
    /// The argument of the `sleep` that it begins with, as do crontab lines that run several times a minute.
    pub delay: Option<String>,
    scripts: usize,
}

/// The line of a script, or None for the trigger's own command.
pub type ScriptLine = Option<(PathBuf, u32)>;

/// One program that a command runs.
pub struct Step {
    /// The real path of the program, then its arguments and its input.
    pub words: Vec<String>,
    /// The variables and the folder, where they are known to be set.
    pub context: BTreeMap<String, String>,
    /// Its program is [`Role::Auxiliary`].
    pub is_auxiliary: bool,
    /// If the program is a shell script, its steps.
    pub inner: Vec<Step>,
}

pub struct Lock {
    /// None where it cannot be worked out. It may hold a `$`.
    pub path: Option<PathBuf>,
    pub tool: LockTool,
    pub script_line: ScriptLine,
    pub user: String,
    /// It waits for the lock with no time limit.
    pub waits: bool,
}

/// What opens and locks the file.
#[derive(Clone, Copy, PartialEq)]
pub enum LockTool {
    Solocron,
    Flock,
    /// A redirection opens the file for flock.
    Shell {
        writes: bool,
    },
}

/// Where some shell text runs: on which host, as whom, and in which script.
struct Location<'a> {
    host: &'a HostFiles,
    user: &'a str,
    scope: &'a Scope,
    script: Option<&'a Path>,
    depth: usize,
}

impl Analysis {
    pub fn of(host: &HostFiles, user: &str, text: &str, scope: &Scope) -> Self {
        let mut analysis = Self::default();
        analysis.steps = analysis.read(&Location { host, user, scope, script: None, depth: 0 }, text);
        analysis
    }

    fn read(&mut self, location: &Location, text: &str) -> Vec<Step> {
        let commands = evaluate::reachable_commands(location.host, text, location.scope.clone());
        let mut steps = Vec::new();
        for (at, command) in commands.iter().enumerate() {
            let script_line = location.script.map(|script| (script.to_owned(), command.line));
            if let Some(client) = one_shot_client(command) {
                self.one_shots.push((script_line.clone(), client));
            }
            // An empty variable, as in `$NICE job`, makes no word.
            let words: Vec<String> = command.words.iter().filter(|word| !word.is_empty()).cloned().collect();
            let (mut directory, mut locked) = (command.directory.clone(), Vec::new());
            for mut call in calls::of_argv(&words) {
                let user = self.record_locks(location, &call, &script_line, &mut locked, |target| match target {
                    target if target.contains('/') || !target.starts_with('$') && target.parse::<u32>().is_err() => {
                        Some((location.host.resolve_links(directory.join(target)), None))
                    }
                    descriptor => file_of_descriptor(location.host, &commands, at, descriptor)
                        .map(|(path, writes)| (path, Some(writes))),
                });
                match call.words.first().map_or("", |word| base_name(word)) {
                    "cd" if !call.wrappers.is_empty() => directory.extend(call.words.get(1)),
                    "sleep" if location.depth == 0 && steps.is_empty() => self.delay = call.words.get(1).cloned(),
                    "mkdir" | "install" => self.creates_folders = true,
                    "rm" | "unlink" | "trap" => {
                        for path in removed_files(&call.words) {
                            self.removals
                                .push((location.host.resolve_links(directory.join(path)), script_line.clone()));
                        }
                    }
                    "run-parts" => call.words.retain(|word| !word.starts_with('-')),
                    _ => {}
                }
                let step = self.step(&Location { user: &user, ..*location }, command, &call, &directory);
                if !command.is_in_case {
                    steps.extend(step);
                }
            }
        }
        steps
    }

    /// Notes the locks among a call's wrappers, and returns the user that the call runs as. The calls of one
    /// `flock FILE -c 'a; b'` share their wrapper, which `seen` keeps from counting twice.
    ///
    /// `locate` gives the file that an operand of flock stands for, and for a descriptor whether it is open for writing.
    fn record_locks(
        &mut self,
        location: &Location,
        call: &Call,
        script_line: &ScriptLine,
        seen: &mut Vec<Wrapper>,
        locate: impl Fn(&str) -> Option<(PathBuf, Option<bool>)>,
    ) -> String {
        let (mut user, mut is_bounded) = (location.user.to_owned(), false);
        for wrapper in &call.wrappers {
            let (name, operand) = (wrapper.name.as_str(), wrapper.operands.last());
            match (name, operand) {
                ("timeout", _) => is_bounded = true,
                ("sudo" | "doas" | "su" | "runuser" | "gosu" | "su-exec", _) => {
                    user = wrapper.value("-u --user").or(operand.map(String::as_str)).unwrap_or("root").to_owned();
                }
                ("flock" | "solocron", Some(target))
                    if !seen.contains(wrapper) && !wrapper.has("-u --unlock -s --shared") =>
                {
                    seen.push(Wrapper::clone(wrapper));
                    let is_named = name == "solocron" && !target.contains('/');
                    let target = if is_named { &named_lock(target).display().to_string() } else { target };
                    let (path, writes) = locate(target).unzip();
                    let tool = match writes.flatten() {
                        _ if name == "solocron" => LockTool::Solocron,
                        Some(writes) => LockTool::Shell { writes },
                        None => LockTool::Flock,
                    };
                    let waits =
                        name == "flock" && !is_bounded && !wrapper.has("-n --nb --nonblocking -w --wait --timeout");
                    self.locks.push(Lock { path, tool, script_line: script_line.clone(), user: user.clone(), waits });
                }
                _ => {}
            }
        }
        user
    }

    fn step(&mut self, location: &Location, command: &ReachableCommand, call: &Call, directory: &Path) -> Option<Step> {
        let (name, arguments) = call.words.split_first().filter(|_| call.role() >= Role::Auxiliary)?;
        let script = location.script.map(|script| script.to_string_lossy());
        // A wrapper's bookkeeping, such as a control panel's look at the task's log, names files after the wrapper.
        let is_bookkeeping = script.is_some_and(|script| arguments.iter().any(|word| word.starts_with(&*script)));
        if is_bookkeeping {
            return None;
        }
        let program = find_program(location, name, directory, !call.wrappers.is_empty());
        let mut scope = Scope { directory: directory.to_owned(), ..location.scope.clone() };
        let prefix = command.words.iter().take_while(|word| *word != name).filter_map(|word| assignment(word));
        scope.variables.extend(prefix.map(|(name, value)| (name.into(), value.into())));
        scope.arguments = [program.display().to_string()].into_iter().chain(arguments.iter().cloned()).collect();
        let inputs = command.redirections.iter().filter(|(operator, _)| operator.starts_with('<'));
        let inputs = inputs.map(|(_, source)| source).filter(|source| *source != "/dev/null").chain(&command.piped);
        let mut words: Vec<String> = scope.arguments.iter().chain(inputs).cloned().collect();
        if name.contains("$(") || name.contains('`') {
            // Findings show the first word, and this one has arguments in it, which may be secrets.
            words.insert(0, "a computed command".into());
        }
        for word in &mut words {
            if word.len() > 1 && word.ends_with('/') {
                word.pop();
            }
        }
        // A variable that could not be expanded may differ between scripts, so the script's path keeps their steps apart.
        if let Some(script) = location.script
            && words.concat().contains('$')
        {
            words.push(script.display().to_string());
        }
        let mut step = Step {
            context: context(location, &scope),
            words,
            is_auxiliary: call.role() == Role::Auxiliary,
            inner: vec![],
        };
        if location.depth < MAX_DEPTH
            && self.scripts < MAX_SCRIPTS
            && location.script != Some(&program)
            && let Some(text) = shell_script(location.host, &program)
        {
            self.scripts += 1;
            step.inner = self.read(
                &Location { scope: &scope, script: Some(&program), depth: location.depth + 1, ..*location },
                &text,
            );
        }
        Some(step)
    }
}

/// The file of a lock name in root's state folder. It stands for that name in any other state folder too.
pub fn named_lock(name: &str) -> PathBuf {
    format!("/var/lib/solocron/locks/{name}.lock").into()
}

/// The file behind a descriptor: the latest opened on it, or the one that a block's redirection opens further down.
fn file_of_descriptor(
    host: &HostFiles,
    commands: &[ReachableCommand],
    at: usize,
    descriptor: &str,
) -> Option<(PathBuf, bool)> {
    let by_name = descriptor.strip_prefix('$').map(|name| format!("{{{name}}}"));
    let opens = |command: &ReachableCommand| {
        let number = if by_name.is_some() && command.words.last() == by_name.as_ref() { "" } else { descriptor };
        let (operator, file) = command.redirections.iter().find(|(operator, _)| {
            operator.strip_prefix(number).is_some_and(|rest| matches!(rest, "<" | ">" | ">>" | "<>"))
        })?;
        Some((host.resolve_links(command.directory.join(file)), operator.contains('>')))
    };
    let (before, after) = commands.split_at(at + 1);
    before.iter().rev().take(500).chain(after.iter().take(500)).find_map(opens)
}

/// The operands of `rm`, also where it is the text of a `trap`.
fn removed_files(words: &[String]) -> Vec<String> {
    let is_trap = words[0] == "trap";
    let commands =
        if is_trap { words::commands(words.get(1).map_or("", String::as_str)) } else { vec![words.to_vec()] };
    let removals = commands.into_iter().filter(|words| matches!(base_name(&words[0]), "rm" | "unlink"));
    removals.flat_map(|words| words.into_iter().skip(1)).filter(|word| !word.starts_with('-')).collect()
}

/// The real path of a program. An interpreter takes a bare name from the folder, and anything else from `PATH`.
fn find_program(location: &Location, name: &str, directory: &Path, is_wrapped: bool) -> PathBuf {
    let (host, here) = (location.host, directory.join(name));
    if name.contains('/') || is_wrapped && host.metadata(&here).is_some_and(|file| file.is_file()) {
        return host.resolve_links(here);
    }
    let search =
        location.scope.variables.get("PATH").map_or("", String::as_str).split(':').chain(DEFAULT_PATH.split(':'));
    let mut files = search.filter(|folder| folder.starts_with('/')).map(|folder| Path::new(folder).join(name));
    let Some(file) = files.find(|file| host.is_program(file)) else { return name.into() };
    // busybox and its like are a different program under each name.
    let real = host.resolve_links(&file);
    if is_packaged(&real) { host.resolve_links(file.parent().unwrap_or(&file)).join(name) } else { real }
}

/// The variables and the folder that decide what a program works on.
fn context(location: &Location, scope: &Scope) -> BTreeMap<String, String> {
    let mut context = scope.variables.clone();
    context.retain(|name, _| {
        !IGNORED_VARIABLES.contains(&name.as_str()) && !name.starts_with("MAIL") && !name.starts_with("LC_")
    });
    let home = location.host.account(location.user).map(|account| location.host.resolve_links(account.home));
    let is_default = scope.directory == Path::new("/") || Some(&scope.directory) == home.as_ref();
    let program = Path::new(&scope.arguments[0]);
    // `make` or `fetchmail` with no path to work on works on its folder, or on its user's own things.
    let is_tool = (is_packaged(program) || program.is_relative())
        && !scope.arguments[1..].iter().any(|word| word.starts_with('/') || word.contains("://"));
    if !is_default {
        context.insert("PWD".into(), scope.directory.display().to_string());
    } else if is_tool {
        context.insert("PWD".into(), format!("~{}", location.user));
    }
    context
}

/// The text of a script that a shell runs. Scripts that packages install are not examined.
fn shell_script(host: &HostFiles, program: &Path) -> Option<String> {
    static SHELL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^#!.*[/ ](ba|da|a|z|k)?sh\b").expect("a regex"));
    if program.is_relative() || is_packaged(program) {
        return None;
    }
    let text =
        String::from_utf8_lossy(&host.bytes(program, MAX_SCRIPT_BYTES)?).trim_start_matches('\u{feff}').to_owned();
    let is_unmarked = !text.starts_with("#!") && !text.starts_with("<?") && !text.contains('\0');
    let is_shell =
        SHELL.is_match(text.lines().next()?) || is_unmarked && program.extension().is_none_or(|end| end == "sh");
    is_shell.then_some(text)
}

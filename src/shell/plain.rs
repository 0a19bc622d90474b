//! Tells which commands need no shell. Starting those directly, as make does, halves their lateness.

use std::path::Path;

/// Words that `sh` would not look up in `PATH`, whether it is dash, bash or busybox.
#[rustfmt::skip]
const BUILT_IN: &[&str] = &[
    ".", ":", "alias", "bg", "bind", "break", "builtin", "caller", "case", "cd", "chdir", "command", "compgen", "complete",
    "compopt", "continue", "coproc", "declare", "dirs", "disown", "do", "done", "echo", "elif", "else", "enable", "esac",
    "eval", "exec", "exit", "export", "false", "fc", "fg", "fi", "for", "function", "getopts", "hash", "help", "history",
    "if", "in", "jobs", "kill", "let", "local", "logout", "mapfile", "popd", "printf", "pushd", "pwd", "read", "readarray",
    "readonly", "return", "select", "set", "shift", "shopt", "source", "suspend", "test", "then", "time", "times", "trap",
    "true", "type", "typeset", "ulimit", "umask", "unalias", "unset", "until", "wait", "while",
];

/// The words of a command in which `sh` would find nothing to do but split it at blanks and run the first.
pub fn plain_words<'a>(shell: &Path, text: &'a str) -> Option<Vec<&'a str>> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " \t/._-+,:=@%".contains(c);
    let words: Vec<&str> = text.split_ascii_whitespace().collect();
    let program = words.first()?;
    let names_a_program =
        !program.contains(['=', '%']) && !program.starts_with(['-', '+']) && !BUILT_IN.contains(program);
    (shell == Path::new("/bin/sh") && text.chars().all(is_plain) && names_a_program).then_some(words)
}

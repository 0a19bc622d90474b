//! Looks into command lines, without running them, for the program that does the work.
//!
//! The result is used to name jobs and holders, and in warnings. It never decides how a command is run.

/// A simple command as it is written, with its words unquoted and not expanded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statement {
    pub line: u32,
    pub words: Vec<String>,
    /// Each operator with its descriptor, as `9>>`, and its target.
    pub redirections: Vec<(String, String)>,
    /// What ends it: one of `; & | ( )`, one of `;; && ||`, or a newline. It is empty at the end of the text.
    pub end: String,
}

/// Splits shell text at its operators, leaving out comments. A statement between two operators is empty.
pub fn statements(text: &str) -> Vec<Statement> {
    let line = std::cell::Cell::new(1);
    let mut chars = text.chars().inspect(|c| line.update(|line| line + u32::from(*c == '\n'))).peekable();
    let (mut found, mut current) = (Vec::new(), Statement::default());
    let mut operator = String::new();
    while let Some(&c) = chars.peek() {
        match c {
            '#' => while chars.next_if(|c| *c != '\n').is_some() {},
            '<' | '>' => operator.extend(std::iter::from_fn(|| chars.next_if(|c| "<>&|".contains(*c)))),
            _ if ";&|()\n".contains(c) => {
                current.end.extend(chars.next());
                // `&>` is a redirection, and ends nothing.
                if c == '&' && chars.peek() == Some(&'>') {
                    current.end.clear();
                    continue;
                }
                if ";&|".contains(c) && chars.next_if_eq(&c).is_some() {
                    current.end.push(c);
                }
                operator.clear();
                found.push(std::mem::take(&mut current));
            }
            _ if c.is_whitespace() => {
                chars.next();
            }
            _ => {
                if current.line == 0 {
                    current.line = line.get();
                }
                let word = read_word(&mut chars);
                if !operator.is_empty() {
                    current.redirections.push((std::mem::take(&mut operator), word));
                } else if matches!(chars.peek(), Some('<' | '>')) && word.parse::<u8>().is_ok() {
                    operator = word;
                } else if !word.is_empty() {
                    current.words.push(word);
                }
            }
        }
    }
    found.push(current);
    found
}

/// Splits shell text into simple commands, each a list of unquoted words, leaving out redirections and comments.
pub fn commands(text: &str) -> Vec<Vec<String>> {
    statements(text).into_iter().map(|statement| statement.words).filter(|words| !words.is_empty()).collect()
}

/// Reads one word and removes its quotes. `$(…)` stays part of the word.
fn read_word(chars: &mut std::iter::Peekable<impl Iterator<Item = char>>) -> String {
    let (mut word, mut quote, mut depth) = (String::new(), None, 0);
    let ends = |c: char| c.is_whitespace() || ";&|()<>".contains(c);
    while let Some(c) = chars.next_if(|c| quote.is_some() || depth > 0 || !ends(*c) || *c == '(' && word.ends_with('$'))
    {
        match (c, quote) {
            ('\'' | '"' | '`', None) => quote = Some(c),
            (_, Some(open)) if c == open => quote = None,
            ('\\', None | Some('"')) => word.extend(chars.next().filter(|escaped| *escaped != '\n')),
            _ => {
                match (c, quote) {
                    ('(', None) => depth += 1,
                    (')', None) => depth -= 1,
                    _ => {}
                }
                word.push(c);
            }
        }
    }
    word
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Programs that run another: the name, the options that take a value, and how many operands precede the command.
const WRAPPERS: &[(&str, &[&str], usize)] = &[
    ("flock", &["-w", "--wait", "--timeout", "-E", "--conflict-exit-code"], 1),
    ("timeout", &["-k", "--kill-after", "-s", "--signal"], 1),
    ("nice", &["-n", "--adjustment"], 0),
    ("ionice", &["-c", "--class", "-n", "--classdata"], 0),
    ("chrt", &[], 1),
    ("taskset", &[], 1),
    ("env", &["-u", "--unset", "-C", "--chdir"], 0),
    ("sudo", &["-u", "--user", "-g", "--group"], 0),
    ("su", &["-s", "--shell"], 1),
    ("runuser", &["-u", "--user", "-g", "--group"], 0),
    ("systemd-cat", &["-t", "-p"], 0),
    ("setsid", &[], 0),
    ("nohup", &[], 0),
    ("exec", &[], 0),
    ("time", &["-f", "-o"], 0),
    ("stdbuf", &[], 0),
    ("chronic", &[], 0),
    ("cronic", &[], 0),
    ("run-one", &[], 0),
    ("nocache", &[], 0),
];
/// Keeps the cost linear on a line that is nothing but wrappers.
const MAX_WRAPPERS: usize = 16;
const SHELLS: &[&str] = &["sh", "bash", "dash", "ash", "zsh", "ksh"];
const INTERPRETERS: &[&str] = &["python", "php", "perl", "ruby", "node", "nodejs", "btpython", "lua", "Rscript"];
/// Words that may stand before a command.
const KEYWORDS: &[&str] = &["{", "}", "!", "if", "then", "else", "elif", "fi", "while", "until", "do", "done"];
/// Commands that prepare for the work or decide on it, and are seldom the work.
#[rustfmt::skip]
const SETUP_COMMANDS: &[&str] = &[
    "cd", "test", "[", "[[", "export", "set", ".", "source", "umask", "ulimit", "sleep", "command", "for", "exit", "trap",
    "true", ":", "echo", "printf",
];

/// A simple command with its wrappers and interpreter taken off.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// The program or script, then its arguments. Empty where there are only wrappers, as in `flock -n 9`.
    pub words: Vec<String>,
    /// Each wrapper's own words, outermost first.
    pub wrappers: Vec<Vec<String>>,
}

impl Call {
    /// The files that flock(1) is told to lock around this call.
    pub fn flocked(&self) -> impl Iterator<Item = &str> {
        self.wrappers
            .iter()
            .filter(|words| base_name(&words[0]) == "flock")
            .filter_map(|words| words[1..].last().map(String::as_str))
    }
}

/// What an argv list runs. It can be several things, through `sh -c`.
pub fn calls(argv: &[String]) -> Vec<Call> {
    strip_wrappers(argv, Vec::new())
}

fn strip_wrappers(mut words: &[String], mut wrappers: Vec<Vec<String>>) -> Vec<Call> {
    let is_assignment = |word: &str| {
        word.split_once('=').is_some_and(|(name, _)| name.chars().all(|c| c.is_alphanumeric() || c == '_'))
    };
    while wrappers.len() < MAX_WRAPPERS {
        words =
            &words[words.iter().take_while(|word| is_assignment(word) || KEYWORDS.contains(&word.as_str())).count()..];
        let Some(name) = words.first().map(|word| base_name(word)) else { break };
        let is_shell = SHELLS.contains(&name);
        let is_interpreter =
            is_shell || INTERPRETERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'));
        let (options_with_value, mut operands) = match WRAPPERS.iter().find(|(wrapper, ..)| *wrapper == name) {
            Some((_, options_with_value, operands)) => (*options_with_value, *operands),
            None if is_interpreter => (&["-o", "-d", "-W", "-X"][..], 0),
            None => break,
        };
        let mut at = 1;
        while let Some(word) = words.get(at) {
            let takes_text = is_shell && word.starts_with('-') && !word.starts_with("--") && word.contains('c')
                || matches!(name, "flock" | "su" | "runuser") && matches!(word.as_str(), "-c" | "--command");
            if let Some(text) = words.get(at + 1).filter(|_| takes_text) {
                wrappers.push(words[..at].to_vec());
                return commands(text).iter().flat_map(|command| strip_wrappers(command, wrappers.clone())).collect();
            } else if is_interpreter && !is_shell && matches!(word.as_str(), "-c" | "-e" | "-r") {
                // The next word is program text, which has no name.
                return vec![Call { words: words.to_vec(), wrappers }];
            } else if word.starts_with('-') {
                at += 1 + usize::from(options_with_value.contains(&word.as_str()));
            } else if operands > 0 {
                at += 1;
                operands -= 1;
            } else {
                break;
            }
        }
        if is_interpreter && at >= words.len() {
            break;
        }
        let (wrapper, rest) = words.split_at(at.min(words.len()));
        wrappers.push(wrapper.to_vec());
        words = rest;
    }
    vec![Call { words: words.to_vec(), wrappers }]
}

/// Whether a call does work of its own, unlike `cd` or `test`.
pub fn is_work(call: &Call) -> bool {
    call.words.first().is_some_and(|word| !SETUP_COMMANDS.contains(&base_name(word)))
}

/// The name of the program or script that an argv list is about, with none of its arguments.
pub fn program(argv: &[String]) -> String {
    let calls = calls(argv);
    let call = calls.iter().find(|call| is_work(call)).or(calls.iter().find(|call| !call.words.is_empty()));
    let word = call.map(|call| &call.words[0]).or(argv.first());
    // A process may rewrite its first argument into a whole sentence.
    let path = word
        .map_or("", |word| if word.starts_with(['/', '.']) { word } else { word.split(' ').next().unwrap_or(word) });
    base_name(path).chars().take(64).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(text: &str) -> Vec<String> {
        ["/bin/sh", "-c", text].map(str::to_owned).to_vec()
    }

    #[test]
    fn the_program_is_found_behind_preludes_wrappers_and_interpreters() {
        for (text, expected) in [
            ("/opt/backup.sh --password hunter2 >/dev/null 2>&1", "backup.sh"),
            ("cd '/srv/my app' && FOO=1 /usr/bin/php8.2 -d memory_limit=1G artisan schedule:run", "artisan"),
            ("flock -w 5 /run/lock/x nice -n 10 timeout -k 1 30 python3 /a/sync.py", "sync.py"),
            ("flock -n /tmp/x -c 'bash /opt/x.sh'", "x.sh"),
            ("test -x /usr/sbin/anacron || { cd / && run-parts --report /etc/cron.daily; }", "run-parts"),
            ("python3 -c 'print(\"secret\")'", "python3"),
            ("X=$(date +%s) 2>err sleep 5", "sleep"),
            ("# nothing", "sh"),
        ] {
            assert_eq!(program(&shell(text)), expected, "{text}");
        }
    }

    #[test]
    fn flocked_files_are_found() {
        let calls = calls(&shell("cd /; sudo -u app /usr/bin/flock -w 5 \"/run/lock/a b\" -c 'x; y'"));
        assert_eq!(calls.iter().flat_map(Call::flocked).collect::<Vec<_>>(), ["/run/lock/a b", "/run/lock/a b"]);
    }
}

//! Crontabs: the parser, the host's files, crontab(1), `import`, `takeover`, the links, and Debian's cron beside it all.

#[path = "../support/mod.rs"]
mod support;

mod background;
mod command;
mod debian;
mod descriptions;
mod edits;
mod import;
mod journal;
mod keys;
mod links;
mod lost_slots;
mod machine;
mod named;
mod originals;
mod pam;
mod parser;
mod supercronic;
mod system;
mod takeover;
mod users;

use machine::*;
use support::*;

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The names of the jobs that `check --json` lists, each without its hash.
fn job_stems(checked: &Ran) -> Vec<String> {
    let names = checked.json().into_iter().filter_map(|line| line["job"].as_str().map(str::to_owned));
    names.map(|name| name.rsplit_once('-').map_or(&*name, |(stem, _)| stem).to_owned()).collect()
}

/// The problems that `check --json` lists, as `FILE:LINE level: message; remedy` with the file's base name.
fn problems(checked: &Ran) -> String {
    let line = |problem: &Value| {
        let text = |key: &str| problem[key].as_str().unwrap_or_default().to_owned();
        let (file, line) = (text("file"), problem["line"].as_u64().unwrap_or(0));
        format!(
            "{}:{line} {}: {}; {}\n",
            file.rsplit('/').next().unwrap(),
            text("level"),
            text("message"),
            text("remedy")
        )
    };
    checked.json().iter().filter(|line| line["message"].is_string()).map(line).collect()
}

//! Finds the rules of `limits.conf` and `access.conf` that cron applies through PAM, which solocron does not use.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::Group;

use crate::model::Problem;
use crate::sys::user::Account;

struct Rule {
    file: PathBuf,
    line: u32,
    text: String,
}

/// A warning for each rule that bears on the jobs of these users.
pub fn unapplied_rules(accounts: &[Account]) -> Vec<Problem> {
    let stack = ["cron", "crond"].map(|service| stack(service, 4)).concat();
    let uses = |module: &str| stack.iter().any(|line| line.contains(module));
    let mut problems = Vec::new();
    let mut warn =
        |rule: &Rule, text: String| problems.push(Problem::warning(rule.file.clone(), text).on_line(rule.line));
    for rule in rules("limits").iter().filter(|_| uses("pam_limits.so")) {
        let [domain, _, item, value] = rule.text.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let users: Vec<&str> =
            accounts.iter().filter(|user| is_limited(domain, user)).map(|user| &*user.name).collect();
        if !users.is_empty() && !item.ends_with("logins") {
            let users = users.join(", ");
            warn(
                rule,
                format!(
                    "cron sets the limit `{item} {value}` for the jobs of {users}, and solocron does not; use prlimit(1) in the command, or a `Limit…=` setting of solocron.service"
                ),
            );
        }
    }
    let access = if uses("pam_access.so") { rules("access") } else { Vec::new() };
    let mut denied: BTreeMap<usize, Vec<&str>> = BTreeMap::new();
    for account in accounts {
        if let Some(first) = access.iter().position(|rule| decides(&rule.text, account)) {
            denied.entry(first).or_default().push(&account.name);
        }
    }
    for (rule, users) in denied.into_iter().map(|(index, users)| (&access[index], users.join(", "))) {
        if rule.text.starts_with('-') {
            warn(
                rule,
                format!(
                    "this rule keeps cron from running the jobs of {users}, and solocron runs them; remove those jobs, or expire the account"
                ),
            );
        }
    }
    problems
}

fn lines(file: &Path) -> Vec<Rule> {
    let text = String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
    let rule = |(text, line): (&str, u32)| {
        let text = text.split('#').next()?.trim();
        (!text.is_empty()).then(|| Rule { file: file.to_owned(), line, text: text.to_owned() })
    };
    text.lines().zip(1..).filter_map(rule).collect()
}

/// The lines of a PAM service, with those that it includes.
fn stack(service: &str, depth: u32) -> Vec<String> {
    let expand = |Rule { text, .. }| match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["@include", other] | [_, "include" | "substack", other] if depth > 0 => stack(other, depth - 1),
        _ => vec![text],
    };
    lines(&Path::new("/etc/pam.d").join(service)).into_iter().flat_map(expand).collect()
}

fn rules(kind: &str) -> Vec<Rule> {
    let more = glob::glob(&format!("/etc/security/{kind}.d/*.conf")).into_iter().flatten().flatten();
    std::iter::once(format!("/etc/security/{kind}.conf").into()).chain(more).flat_map(|file| lines(&file)).collect()
}

fn in_group(name: &str, account: &Account) -> bool {
    Group::from_name(name).ok().flatten().is_some_and(|group| account.groups.contains(&group.gid.as_raw()))
}

fn is_limited(domain: &str, account: &Account) -> bool {
    let within = |range: &str, id: u32| match range.split_once(':') {
        Some(("", only)) => only.parse() == Ok(id),
        Some((least, most)) => {
            least.parse().is_ok_and(|least: u32| least <= id) && id <= most.parse().unwrap_or(u32::MAX)
        }
        None => false,
    };
    // Debian's module leaves root out of wildcards and groups.
    let is_covered = account.uid != 0 || !Path::new("/etc/debian_version").exists();
    match domain.strip_prefix('@') {
        Some(group) => is_covered && (within(group, account.gid) || in_group(group, account)),
        None => domain == account.name || within(domain, account.uid) || is_covered && domain == "*",
    }
}

/// Whether a line of `access.conf` is about this user's cron jobs.
fn decides(rule: &str, account: &Account) -> bool {
    let [_, users, origins] = rule.splitn(3, ':').collect::<Vec<_>>()[..] else { return false };
    let is_user =
        |word: &str| word == "ALL" || word == account.name || in_group(word.trim_matches(['(', ')']), account);
    lists(users, &is_user) && lists(origins, &|word| ["ALL", "LOCAL", "cron", "crond"].contains(&word))
}

fn lists(list: &str, matches: &dyn Fn(&str) -> bool) -> bool {
    let any = |part: &str| part.split([' ', '\t', ',']).any(|word| !word.is_empty() && matches(word));
    list.rsplit("EXCEPT").fold(false, |excepted, part| any(part) && !excepted)
}

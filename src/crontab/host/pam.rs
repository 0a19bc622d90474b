//! Finds the PAM service of the host's cron. For a build that cannot use PAM, it also finds the rules of `limits.conf` and
//! `access.conf` that are then not applied.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::Group;

use super::distribution::is_debian;
use crate::model::{PamService, Problem};
use crate::sys::pam::SERVICE_FOLDERS;
use crate::sys::user::Account;

/// Debian's cron has the first, and cronie one of the others.
const SERVICES: [&str; 3] = ["cron", "crond", "cronie"];
const MAX_INCLUDE_DEPTH: u32 = 4;

/// The files of which one makes a host have such a service.
pub fn service_files() -> impl Iterator<Item = PathBuf> {
    SERVICES.into_iter().map(|service| Path::new("/").join(SERVICE_FOLDERS[0]).join(service))
}

/// The service of the host under `root`, if it has one.
pub fn service(root: &Path) -> Option<PamService> {
    SERVICES.into_iter().find_map(|name| {
        let stack = stack(root, name, MAX_INCLUDE_DEPTH);
        let sets_login_uid = stack.iter().any(|line| line.contains("pam_loginuid.so"));
        (!stack.is_empty()).then(|| PamService { name: name.to_owned(), sets_login_uid })
    })
}

struct Rule {
    file: PathBuf,
    line: u32,
    text: String,
}

/// A warning for each rule that affects the jobs of these users.
pub fn unapplied_rules(service: &PamService, accounts: &[Account]) -> Vec<Problem> {
    let stack = stack(Path::new("/"), &service.name, MAX_INCLUDE_DEPTH);
    let uses = |module: &str| stack.iter().any(|line| line.contains(module));
    let mut problems = Vec::new();
    if uses("pam_limits.so") {
        problems.extend(rules("limits").iter().filter_map(|rule| limit_warning(rule, accounts)));
    }
    if uses("pam_access.so") {
        problems.extend(access_warnings(&rules("access"), accounts));
    }
    problems
}

impl Rule {
    fn warning(&self, text: String) -> Problem {
        Problem::warning(self.file.clone(), text).on_line(self.line)
    }
}

fn limit_warning(rule: &Rule, accounts: &[Account]) -> Option<Problem> {
    let [domain, _, item, value] = rule.text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let users: Vec<&str> = accounts.iter().filter(|user| is_limited(domain, user)).map(|user| &*user.name).collect();
    if users.is_empty() || item.ends_with("logins") {
        return None;
    }
    let users = users.join(", ");
    Some(rule.warning(format!(
        "cron sets the limit `{item} {value}` for the jobs of {users}, and this solocron cannot use PAM; install a dynamically linked build, or set `limits` in [system_defaults]"
    )))
}

/// The first rule that matches a user decides, and one that starts with `-` denies.
fn access_warnings(rules: &[Rule], accounts: &[Account]) -> Vec<Problem> {
    let mut denied: BTreeMap<usize, Vec<&str>> = BTreeMap::new();
    for account in accounts {
        if let Some(first) = rules.iter().position(|rule| applies_to(&rule.text, account))
            && rules[first].text.starts_with('-')
        {
            denied.entry(first).or_default().push(&account.name);
        }
    }
    let warning = |(index, users): (usize, Vec<&str>)| {
        let users = users.join(", ");
        rules[index].warning(format!(
            "this rule keeps cron from running the jobs of {users}, and this solocron cannot use PAM and runs them; install a dynamically linked build, or expire the account"
        ))
    };
    denied.into_iter().map(warning).collect()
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
fn stack(root: &Path, service: &str, depth: u32) -> Vec<String> {
    let expand = |Rule { text, .. }| match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["@include", other] | [_, "include" | "substack", other] if depth > 0 => stack(root, other, depth - 1),
        _ => vec![text],
    };
    let file = SERVICE_FOLDERS.iter().map(|folder| root.join(folder).join(service)).find(|file| file.exists());
    file.iter().flat_map(|file| lines(file)).flat_map(expand).collect()
}

fn rules(kind: &str) -> Vec<Rule> {
    let more = glob::glob(&format!("/etc/security/{kind}.d/*.conf")).into_iter().flatten().flatten();
    std::iter::once(format!("/etc/security/{kind}.conf").into()).chain(more).flat_map(|file| lines(&file)).collect()
}

fn in_group(name: &str, account: &Account) -> bool {
    Group::from_name(name).ok().flatten().is_some_and(|group| account.groups.contains(&group.gid.as_raw()))
}

fn is_limited(domain: &str, account: &Account) -> bool {
    let in_range = |range: &str, id: u32| match range.split_once(':') {
        Some(("", only)) => only.parse() == Ok(id),
        Some((min, max)) => min.parse().is_ok_and(|min: u32| min <= id) && id <= max.parse().unwrap_or(u32::MAX),
        None => false,
    };
    // Debian's module leaves root out of wildcards and groups.
    let is_covered = account.uid != 0 || !is_debian(Path::new("/"));
    match domain.strip_prefix('@') {
        Some(group) => is_covered && (in_range(group, account.gid) || in_group(group, account)),
        None => domain == account.name || in_range(domain, account.uid) || is_covered && domain == "*",
    }
}

/// Whether a line of `access.conf` is about this user's cron jobs.
fn applies_to(rule: &str, account: &Account) -> bool {
    let [_, users, origins] = rule.splitn(3, ':').collect::<Vec<_>>()[..] else { return false };
    let is_user =
        |word: &str| word == "ALL" || word == account.name || in_group(word.trim_matches(['(', ')']), account);
    list_matches(users, &is_user) && list_matches(origins, &|word| ["ALL", "LOCAL", "cron", "crond"].contains(&word))
}

/// Whether a list such as `A B EXCEPT C` matches. `EXCEPT` groups to the right.
fn list_matches(list: &str, matches: &dyn Fn(&str) -> bool) -> bool {
    let any = |part: &str| part.split([' ', '\t', ',']).any(|word| !word.is_empty() && matches(word));
    list.rsplit("EXCEPT").fold(false, |excepted, part| any(part) && !excepted)
}

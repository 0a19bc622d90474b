//! Everything on a host that starts commands at set times.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::calendar::When;
use super::finding::Place;
use super::plan::{Lock, Plan, Spot, Taker, named_lock};
use super::timers;
use super::tree::Tree;
use crate::crontab::host::Layout;
use crate::crontab::host::cron;
use crate::crontab::{self, host_rules};
use crate::model::{Command, Job, LockFile, Overlap, Secret, Sources, Table};
use crate::schedule::Zone;
use crate::shell::evaluate::Scope;
use crate::shell::words::base_name;
use crate::sys::user;

/// Where BT and aaPanel keep their tasks' scripts.
const PANEL: &str = "/www/server/cron/";

pub struct Trigger {
    pub place: Place,
    pub user: String,
    pub when: When,
    /// The lock or service that lets only one of its runs go at a time. Plain cron has none.
    pub guard: Option<String>,
    pub plan: Plan,
}

/// A trigger as it is written.
pub struct Source<'a> {
    pub place: Place,
    pub user: &'a str,
    pub when: When,
    pub guard: Option<String>,
    pub text: &'a str,
    pub stdin: &'a str,
    pub variables: BTreeMap<String, String>,
    /// By default the user's home.
    pub directory: Option<PathBuf>,
}

impl Source<'_> {
    pub fn read(self, tree: &Tree) -> Trigger {
        let Self { mut place, user, when, guard, mut variables, .. } = self;
        let home = tree.account(user).map_or_else(|| "/".into(), |account| account.home);
        variables.entry("HOME".into()).or_insert_with(|| home.display().to_string());
        variables.insert("standard input".into(), self.stdin.into());
        let directory = tree.real(self.directory.unwrap_or(home));
        let plan = Plan::of(tree, user, self.text, &Scope { variables, arguments: Vec::new(), directory });
        if plan.steps.iter().any(|step| step.words[0].starts_with(PANEL)) {
            place.what = format!("control panel task, {}", place.what);
        }
        Trigger { place, user: user.into(), when, guard, plan }
    }
}

impl Trigger {
    /// The line of a script, if that is where something stands, and the trigger's own place.
    pub fn places(&self, spot: &Spot, what: &str) -> Vec<Place> {
        let line = spot.as_ref().map(|(script, line)| Place::file(script, Some(*line), what));
        line.into_iter().chain([self.place.clone()]).collect()
    }
}

pub fn all(tree: &Tree, table: &Table, sources: &Sources) -> Vec<Trigger> {
    // A host's crontab that solocron was given is a second trigger only where cron runs it too.
    let is_alone = tree.is_live() && cron::other_crons().is_empty();
    let own: Vec<PathBuf> = sources.crontabs.iter().filter(|_| is_alone).map(|path| tree.real(path)).collect();
    let mut triggers = if sources.system { Vec::new() } else { crontabs(tree, &own) };
    triggers.extend(anacron(tree));
    triggers.extend(timers::all(tree));
    triggers.extend(table.jobs.iter().filter(|job| job.timing.enabled).map(|job| of_job(tree, job)));
    let mut expanded = BTreeSet::new();
    let parts: Vec<Trigger> = triggers.iter().flat_map(|trigger| parts(tree, trigger, &mut expanded)).collect();
    triggers.extend(parts);
    triggers
}

fn crontabs(tree: &Tree, except: &[PathBuf]) -> Vec<Trigger> {
    let layout = Layout::of(tree.root(), None, None);
    let (files, unreadable) = layout.files();
    unreadable.iter().for_each(|(folder, error)| tree.miss(&tree.inside(folder), error));
    let mut triggers = Vec::new();
    for file in files.iter().filter(|file| file.ignored.is_none() && !except.contains(&tree.real(&file.path))) {
        let (path, rules) = (tree.inside(&file.path), host_rules(&layout, file.dialect, 0));
        let crontab = crontab::parse(&path, &tree.bytes(&path, rules.largest_file()).unwrap_or_default(), rules);
        for entry in crontab.entries.iter().filter(|_| !crontab.held) {
            let user = entry.user.as_ref().or(file.owner.as_ref()).map_or("root", String::as_str);
            let zone = entry.variables.get("CRON_TZ").filter(|_| !rules.debian).and_then(|name| Zone::named(name).ok());
            let source = Source {
                place: Place::file(&path, Some(entry.line), format!("{}, as {user}", entry.schedule)),
                user,
                when: When::of(std::slice::from_ref(&entry.schedule), zone.as_ref().unwrap_or(tree.zone())),
                guard: None,
                text: &entry.command,
                stdin: &entry.stdin,
                variables: BTreeMap::clone(&entry.variables),
                directory: None,
            };
            triggers.push(source.read(tree));
        }
    }
    triggers
}

fn anacron(tree: &Tree) -> Vec<Trigger> {
    let file = Path::new("/etc/anacrontab");
    let text = if tree.is_program("/usr/sbin/anacron") { tree.text(file) } else { String::new() };
    let trigger = |(line, number): (&str, u32)| {
        let [period, _delay, name, command @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let period = match period.parse::<u32>() {
            Ok(1) => "daily".into(),
            Ok(days) => format!("every {days} days"),
            Err(_) => period.strip_prefix('@')?.to_owned(),
        };
        let source = Source {
            place: Place::file(file, Some(number), format!("anacron, {period}")),
            user: "root",
            when: When { clocks: Vec::new(), drifts: true },
            guard: Some(format!("anacron {name}")),
            text: &command.join(" "),
            stdin: "",
            variables: BTreeMap::new(),
            directory: Some("/".into()),
        };
        Some(source.read(tree))
    };
    text.lines().zip(1..).filter_map(trigger).collect()
}

fn of_job(tree: &Tree, job: &Job) -> Trigger {
    let own = || if tree.is_live() { user::name_of(user::uid()) } else { "root".into() };
    let user = job.process.user.clone().unwrap_or_else(own);
    let text = match &job.command {
        Command::Shell(text) => text.to_string(),
        Command::Argv(argv) => {
            argv.iter().map(|word| quoted(&tree.inside(word.as_ref()))).collect::<Vec<_>>().join(" ")
        }
    };
    let value = |secret: &Secret| match secret {
        Secret::Text(text) => text.clone(),
        Secret::Env(name) => format!("${name}"),
        Secret::File(path) => format!("$(cat {})", path.display()),
    };
    let mut variables: BTreeMap<_, _> =
        job.process.env.iter().map(|(name, secret)| (name.clone(), value(secret))).collect();
    variables.extend(job.process.env_files.last().map(|file| ("env_file".into(), file.display().to_string())));
    let schedules: Vec<&str> = job.schedules.iter().map(|schedule| schedule.as_str()).collect();
    let schedules = if schedules.is_empty() { "manual".into() } else { schedules.join("; ") };
    let is_locked = job.locking.overlap != Overlap::Allow;
    let source = Source {
        place: Place::file(
            &tree.inside(&job.origin.file),
            Some(job.origin.line),
            format!("job {}, {schedules}", job.name),
        ),
        user: &user,
        when: When::of(
            &job.schedules,
            if tree.is_live() || job.timing.timezone != own_zone() { &job.timing.timezone } else { tree.zone() },
        ),
        guard: is_locked.then(|| format!("lock {}", job.lock)),
        text: &text,
        stdin: &job.process.stdin,
        variables,
        directory: job.process.directory.as_ref().map(|folder| tree.inside(folder)),
    };
    let mut trigger = source.read(tree);
    let path = match &job.locking.lock_file {
        LockFile::At(path) => Some(tree.real(tree.inside(path))),
        // A crontab job's own lock is none that its writer chose.
        _ => (!job.origin.crontab).then(|| tree.real(named_lock(job.lock.as_str()))),
    };
    if is_locked && path.is_some() {
        trigger.plan.locks.insert(0, Lock { path, taker: Taker::Solocron, spot: None, user, waits: false });
    }
    trigger
}

/// The zone that a table's jobs get where it names none, which is this machine's even for another tree's table.
fn own_zone() -> Zone {
    static ZONE: std::sync::LazyLock<Zone> = std::sync::LazyLock::new(|| Zone::host().unwrap_or_default());
    ZONE.clone()
}

fn quoted(word: &Path) -> String {
    format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))
}

/// The scripts that a trigger starts through run-parts. A folder that is run twice is one duplicate, not many.
fn parts(tree: &Tree, trigger: &Trigger, expanded: &mut BTreeSet<PathBuf>) -> Vec<Trigger> {
    let runs = trigger.plan.steps.iter().filter(|step| base_name(&step.words[0]) == "run-parts");
    let folders = runs.filter_map(|step| step.words.get(1)).filter(|folder| expanded.insert(tree.real(folder)));
    let is_run = |script: &PathBuf| {
        let name = base_name(script.to_str().unwrap_or("."));
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        // Debian's run-parts takes only plain names. The others pass over leftovers.
        let is_leftover =
            name.starts_with('.') || ["~", ",", ".rpm", ".swp", ".cfsaved"].iter().any(|end| name.contains(end));
        tree.is_program(script) && (is_plain || !is_leftover && tree.metadata("/etc/debian_version").is_none())
    };
    let part = |script: PathBuf| {
        let source = Source {
            place: Place::file(&script, None, trigger.place.what.clone()),
            user: &trigger.user,
            when: trigger.when.clone(),
            guard: trigger.guard.as_ref().map(|guard| format!("{guard} {}", script.display())),
            text: &quoted(&script),
            stdin: "",
            variables: BTreeMap::new(),
            directory: Some("/".into()),
        };
        source.read(tree)
    };
    folders.flat_map(|folder| tree.list(folder)).filter(is_run).map(part).collect()
}

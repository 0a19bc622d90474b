//! Finds another cron daemon that runs the host's crontabs now or will after a reboot, and the jobs that it is running.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use jiff::Timestamp;

use super::debian_version;
use super::layout::Flavour;
use crate::shell::words::base_name;
use crate::sys::file;
use crate::sys::proc::Process;
use crate::sys::spawn::SELF;

/// The units of Debian's cron, cronie, dcron, busybox and systemd-cron.
pub const UNITS: [&str; 6] =
    ["cron.service", "crond.service", "cronie.service", "dcron.service", "busybox-crond.service", "cron.target"];
/// Those of them that follow neither Debian's rules nor cronie's.
const OTHER_UNITS: [&str; 3] = ["dcron.service", "busybox-crond.service", "cron.target"];
const UNIT_FOLDERS: [&str; 4] =
    ["etc/systemd/system", "usr/local/lib/systemd/system", "lib/systemd/system", "usr/lib/systemd/system"];
const WANTS: &str = "etc/systemd/system/multi-user.target.wants";
/// Debian's cron and cronie run `@reboot` lines unless their file here exists.
pub const REBOOT_MARKERS: [&str; 2] = ["/run/crond.reboot", "/run/cron.reboot"];

#[derive(Clone, Debug, PartialEq)]
pub enum OtherCron {
    Running {
        name: String,
        pid: i32,
    },
    /// A unit of systemd, or a script of another init system, starts it at boot.
    Enabled(String),
}

impl fmt::Display for OtherCron {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Running { name, pid } => write!(f, "{name} is running (pid {pid})"),
            Self::Enabled(name) => write!(f, "{name} is enabled"),
        }
    }
}

/// The cron daemons of this host, other than solocron under their names.
pub fn other_crons() -> Vec<OtherCron> {
    let root = Path::new("/");
    let running = processes().filter(|(_, program)| !program.starts_with("CRON"));
    let running = running.map(|(process, _)| OtherCron::Running { name: process.name, pid: process.id.pid });
    // A container may have the links that enable cron, but no init system that follows them.
    let has_init = has_systemd() || ["/run/openrc", "/run/initctl"].iter().any(|path| Path::new(path).exists());
    let mut crons = if has_init { enabled(root) } else { Vec::new() };
    crons.extend(running);
    crons
}

/// Why the host's cron may run files that solocron leaves out under the rules of `flavour`. None if it runs none.
pub fn unknown_rules(flavour: Flavour) -> Option<String> {
    let root = Path::new("/");
    match flavour {
        Flavour::Debian => match debian_version::revision(root, "cron") {
            None => Some("this host's cron is not Debian's cron 3.0pl1".into()),
            Some(revision) if revision > debian_version::NEWEST_KNOWN_REVISION => {
                Some(format!("cron 3.0pl1-{revision} is newer than the versions that solocron knows"))
            }
            Some(_) => runs_with_option('l').then(|| "cron runs with -l, and so reads other file names".into()),
        },
        Flavour::Cronie => {
            if let Some(unit) = units(root).find(|unit| OTHER_UNITS.contains(unit) && !is_masked(root, unit)) {
                return Some(format!("{unit} is not cronie"));
            }
            runs_with_option('p').then(|| "crond runs with -p, and so reads files of any mode".into())
        }
        Flavour::Busybox => None,
    }
}

/// Whether a cron daemon was started with this option, alone or in a group such as `-fl`.
fn runs_with_option(c: char) -> bool {
    let mut arguments = processes().flat_map(|(process, _)| process.arguments());
    arguments.any(|argument| argument.starts_with('-') && argument.contains(c))
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The cron daemons that the files under `root` start at boot.
pub fn enabled(root: &Path) -> Vec<OtherCron> {
    let programs = ["usr/sbin/cron", "usr/sbin/crond", "usr/bin/crond"].map(|program| root.join(program));
    let installed =
        programs.iter().any(|program| program.exists() && !file::is_same(program.metadata(), fs::metadata(SELF)));
    let is_linked = |unit: &str| root.join(WANTS).join(unit).symlink_metadata().is_ok();
    let units = units(root).filter(|unit| is_linked(unit) && !is_masked(root, unit));
    let mut names: Vec<String> = units.filter(|unit| installed || *unit == "cron.target").map(Into::into).collect();
    // systemd ignores an init script for which it has a unit.
    if installed && (self::units(root).next().is_none() || !has_systemd()) && names.is_empty() {
        let scripts = ["etc/rc2.d", "etc/rc3.d", "etc/runlevels/default"].map(|folder| fs::read_dir(root.join(folder)));
        let scripts = scripts.into_iter().flatten().flatten().flatten();
        let scripts = scripts.filter_map(|entry| entry.file_name().into_string().ok());
        let is_cron = |script: &String| {
            let name = script.trim_start_matches(|c: char| c == 'S' || c.is_ascii_digit());
            ["cron", "crond", "cronie", "dcron"].contains(&name)
        };
        names.extend(scripts.filter(is_cron).take(1).map(|script| format!("the init script {script}")));
    }
    names.into_iter().map(OtherCron::Enabled).collect()
}

/// The units of cron daemons that are installed, masked or not, without those that are other names for them.
pub fn units(root: &Path) -> impl Iterator<Item = &'static str> {
    let is_file = |path: PathBuf| path.symlink_metadata().is_ok_and(|found| found.is_file());
    UNITS.into_iter().filter(move |unit| UNIT_FOLDERS.iter().any(|folder| is_file(root.join(folder).join(unit))))
}

pub fn is_masked(root: &Path, unit: &str) -> bool {
    fs::read_link(root.join(UNIT_FOLDERS[0]).join(unit)).is_ok_and(|target| target == Path::new("/dev/null"))
}

/// The paths that change when a cron daemon starts, stops, or is enabled or masked.
pub fn paths_to_watch() -> Vec<PathBuf> {
    let folders = [WANTS, UNIT_FOLDERS[0]].map(|folder| Path::new("/").join(folder));
    let mut paths = vec![PathBuf::from("/run/crond.pid"), PathBuf::from("/run/cron.pid")];
    if has_systemd() {
        paths.extend(folders.iter().flat_map(|folder| UNITS.map(|unit| folder.join(unit))));
    }
    paths
}

/// Whether a cron daemon has run the `@reboot` lines since the machine or container started.
pub fn has_run_reboot_jobs() -> bool {
    let marked_at = |path: &&str| Timestamp::try_from(fs::metadata(path).ok()?.modified().ok()?).ok();
    // A marker can be left from an earlier boot only in a container, whose /run is part of its image.
    let boot = Process::of(1).filter(|_| !has_systemd()).map_or(Timestamp::MIN, |init| init.since());
    REBOOT_MARKERS.iter().filter_map(marked_at).any(|at| at >= boot)
}

/// The commands that Debian's cron or cronie has started and that still run. Each has a fork of cron as its parent,
/// which writes its name in capitals and outlives the daemon.
pub fn running_jobs() -> Vec<Process> {
    let parents = processes().filter(|(_, program)| program.starts_with("CRON")).map(|(parent, _)| parent.id.pid);
    let children = |pid| Process::descendants(pid, &[]).into_iter().filter(move |child| child.parent == pid);
    parents.flat_map(children).collect()
}

/// The processes of other crons, each with the name in its first argument.
fn processes() -> impl Iterator<Item = (Process, String)> {
    let named = Process::all().filter(|process| ["cron", "crond", "busybox"].contains(&process.name.as_str()));
    named.filter_map(|process| {
        let arguments = process.arguments();
        let word = arguments.get(usize::from(base_name(arguments.first()?) == "busybox"))?;
        let program = base_name(word.split(' ').next()?).to_owned();
        let proc_folder = PathBuf::from(format!("/proc/{}", process.id.pid));
        // Any user can give a process this name, and a container's cron has other crontabs. Where the kernel hides a
        // process's files, it is taken for the host's.
        let is_in_container = proc_folder.join("root/etc").exists()
            && !file::is_same(proc_folder.join("root/etc").metadata(), fs::metadata("/etc"));
        let is_cron =
            ["cron", "crond"].contains(&program.to_lowercase().as_str()) && matches!(process.uid(), Ok(Some(0)));
        (is_cron && !is_in_container && !is_solocron(&proc_folder.join("exe"))).then_some((process, program))
    })
}

/// The name is compared too, since an upgrade may have replaced the file.
fn is_solocron(program: &Path) -> bool {
    let named = |path: PathBuf| base_name(&path.to_string_lossy()).starts_with("solocron");
    file::is_same(program.metadata(), fs::metadata(SELF)) || fs::read_link(program).is_ok_and(named)
}

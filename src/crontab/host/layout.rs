//! Where a host keeps its crontabs, and which of the files there its cron ignores.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::distribution::{is_alpine, is_debian};
use super::{debian_version, pam};
use crate::model::{CronFlags, Dialect, PamService};
use crate::sys::file;

/// The cron that the host's crontabs were written for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flavour {
    Debian,
    Cronie,
    Busybox,
}

pub struct Layout {
    pub flavour: Flavour,
    /// Whether the host's cron reads `NAME=` as an empty value.
    pub empty_values: bool,
    pub flags: CronFlags,
    /// The service through which the host's cron starts jobs.
    pub pam: Option<PamService>,
    root: PathBuf,
    /// The spools that are loaded. `crontab` writes to the first.
    spools: Vec<PathBuf>,
    /// Spools of other crons than the host's, whose files are reported and not loaded.
    foreign_spools: Vec<PathBuf>,
}

#[derive(Debug)]
pub struct CrontabFile {
    pub path: PathBuf,
    pub dialect: Dialect,
    /// The user that a file in a spool is named after.
    pub owner: Option<String>,
    /// Why cron does not run it, and after `; ` the remedy.
    pub ignored: Option<&'static str>,
}

const DEBIAN_SPOOL: &str = "var/spool/cron/crontabs";
const SPOOLS: [&str; 4] = ["var/spool/cron/tabs", DEBIAN_SPOOL, "etc/crontabs", "var/spool/cron"];
/// What editors and package managers leave beside a file.
#[rustfmt::skip]
const LEFTOVERS: &[&str] = &[
    "~", ",v", ".swp", ".rpmsave", ".rpmorig", ".rpmnew", ".dpkg-old", ".dpkg-dist", ".dpkg-new", ".dpkg-bak", ".dpkg-tmp",
    ".dpkg-remove", ".ucf-old", ".ucf-dist", ".ucf-new", ".pacnew", ".pacsave", ".apk-new",
];

impl Layout {
    /// The layout of the host whose files are under `root`. `spool` replaces its spools.
    pub fn of(root: &Path, dialect: Option<Dialect>, spool: Option<&Path>) -> Self {
        let flavour = match dialect {
            Some(Dialect::Busybox) => Flavour::Busybox,
            None if is_alpine(root) => Flavour::Busybox,
            _ if is_debian(root) => Flavour::Debian,
            _ => Flavour::Cronie,
        };
        let own = match flavour {
            Flavour::Cronie => SPOOLS.into_iter().find(|spool| root.join(spool).is_dir()).unwrap_or(SPOOLS[3]),
            Flavour::Busybox if root.join(SPOOLS[2]).is_dir() => SPOOLS[2],
            _ => DEBIAN_SPOOL,
        };
        let mut spools = vec![spool.map_or_else(|| root.join(own), Path::to_owned)];
        // Alpine has one folder under two of the names.
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        for other in SPOOLS.map(|other| root.join(other)).into_iter().filter(|_| spool.is_none()) {
            if !spools.iter().any(|known| real(known) == real(&other)) {
                spools.push(other);
            }
        }
        let foreign_spools = if flavour == Flavour::Debian { spools.split_off(1) } else { Vec::new() };
        let empty_values = flavour != Flavour::Debian || debian_version::accepts_empty_values(root);
        let (flags, pam) = (CronFlags::default(), pam::service(root));
        Self { flavour, empty_values, flags, pam, root: root.to_owned(), spools, foreign_spools }
    }

    pub fn with_flags(self, flags: &CronFlags) -> Self {
        Self { flags: flags.clone(), ..self }
    }

    pub fn spool_dialect(&self) -> Dialect {
        if self.flavour == Flavour::Busybox { Dialect::Busybox } else { Dialect::User }
    }

    /// Where a user's crontab is, or would be put.
    pub fn spool_file(&self, user: &str) -> PathBuf {
        let mut paths = self.spools.iter().map(|spool| spool.join(user));
        paths.find(|path| path.is_file()).unwrap_or_else(|| self.spools[0].join(user))
    }

    /// The file and the folders in which a crontab can appear.
    pub fn places(&self) -> impl Iterator<Item = PathBuf> {
        ["etc/crontab", "etc/cron.d"]
            .map(|place| self.root.join(place))
            .into_iter()
            .chain(self.spools.clone())
            .chain(self.flags.root_crontabs.clone())
    }

    /// Every crontab, the system's first, and the folders that could not be listed.
    pub fn files(&self) -> (Vec<CrontabFile>, Vec<(PathBuf, io::Error)>) {
        let mut unreadable = Vec::new();
        let mut list = |folder: &Path| {
            let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut paths: Vec<PathBuf> = entries.unwrap_or_else(|error| {
                if error.kind() != io::ErrorKind::NotFound {
                    unreadable.push((folder.to_owned(), error));
                }
                Vec::new()
            });
            paths.retain(|path| !name(path).starts_with(['.', '#']) && !path.is_dir());
            paths.sort();
            paths
        };
        let system = Some(self.root.join("etc/crontab")).filter(|path| path.symlink_metadata().is_ok());
        let mut files = Vec::new();
        let mut system: Vec<PathBuf> = system.into_iter().chain(list(&self.root.join("etc/cron.d"))).collect();
        for path in self.flags.root_crontabs.iter().flat_map(|folder| list(folder)) {
            system.retain(|other| *other != path);
            let ignored = name(&path).contains('.').then_some("dcron reads no file with a dot in its name; rename it");
            files.push(CrontabFile { path, dialect: Dialect::Busybox, owner: Some("root".into()), ignored });
        }
        for path in system {
            files.push(CrontabFile {
                ignored: self.reason_to_ignore(&path, false),
                path,
                dialect: Dialect::System,
                owner: None,
            });
        }
        // dcron is often given its spool as the system's folder too.
        let is_unread = |spool: &&PathBuf| {
            !self.flags.root_crontabs.as_ref().is_some_and(|folder| file::is_same(folder.metadata(), spool.metadata()))
        };
        for spool in self.spools.iter().chain(&self.foreign_spools).filter(is_unread) {
            // These are the temporary files of crontab(1), and its note to busybox crond. To Debian's cron, `ann.new` is a user.
            let is_temporary = |name: &str| {
                name.starts_with("tmp.")
                    || name.ends_with(".new") && self.flavour != Flavour::Debian
                    || name == "cron.update"
            };
            for path in list(spool).into_iter().filter(|path| !is_temporary(&name(path))) {
                let ignored = if self.foreign_spools.contains(spool) {
                    Some("Debian's cron does not look in this folder; install the file with `crontab -u USER`")
                } else {
                    self.reason_to_ignore(&path, true)
                };
                files.push(CrontabFile { owner: Some(name(&path)), path, dialect: self.spool_dialect(), ignored });
            }
        }
        (files, unreadable)
    }

    /// Why cron ignores a file. Its owner and write permissions are checked later, by `table/trust.rs`.
    fn reason_to_ignore(&self, path: &Path, in_spool: bool) -> Option<&'static str> {
        let (name, debian) = (name(path), self.flavour == Flavour::Debian);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let has_debian_name = name.chars().all(is_plain) || self.flags.lsb_names && is_lsb_name(&name);
        let (link, file) = (path.symlink_metadata().ok()?, path.metadata().ok());
        Some(if is_leftover(path) {
            "its name marks it as a leftover of an editor or a package; remove it, or rename it"
        } else if self.flavour == Flavour::Busybox {
            if in_spool {
                return None;
            }
            "busybox crond reads only its spool; use --dialect user to read it as cronie does"
        } else if self.flags.any_file {
            return None;
        } else if debian && !in_spool && !has_debian_name {
            "Debian's cron reads only names made of letters, digits, `_` and `-`; rename it"
        } else if link.is_symlink() && (in_spool && debian || link.uid() != 0) {
            "cron does not follow this link; put the file itself here"
        } else if (debian || in_spool) && file.as_ref()?.nlink() != 1 {
            "cron reads no file with a second hard link; replace it with a copy"
        } else if debian && in_spool && file.as_ref()?.mode() & 0o7777 != 0o600 {
            "Debian's cron reads a user's crontab only with mode 600; `chmod 600` it"
        } else if !debian && file?.mode() & 0o7111 != 0 {
            "cronie reads no executable crontab; `chmod a-x` it"
        } else {
            return None;
        })
    }
}

/// Whether a name is in the LSB's hierarchical namespace, as `example.com-job` is.
fn is_lsb_name(name: &str) -> bool {
    let has_only = |part: &str, others: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || others.contains(c))
    };
    name.rsplit_once('-').is_some_and(|(domain, job)| has_only(domain, "_.-") && has_only(job, ""))
}

/// Whether a file's name marks it as left behind by an editor or a package manager.
pub fn is_leftover(path: &Path) -> bool {
    let name = name(path);
    LEFTOVERS.iter().any(|ending| name.ends_with(ending))
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

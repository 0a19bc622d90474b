//! The files of the host under examination: this one, or one whose root is a folder. Paths are as that host sees them.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::model::Table;
use crate::schedule::Zone;
use crate::shell::files::Files;
use crate::sys::fd;
use crate::sys::file::read_limited;
use crate::sys::user::Account;

/// As many as Linux follows in one path.
const MAX_LINKS: u32 = 40;

pub struct HostFiles {
    root: PathBuf,
    zone: OnceCell<Zone>,
    accounts: RefCell<BTreeMap<String, Option<Account>>>,
    /// What could not be read, and why.
    unreadable: RefCell<BTreeMap<PathBuf, String>>,
}

impl HostFiles {
    pub fn at(root: &Path) -> Result<Self> {
        let root = root.canonicalize().with_context(|| format!("cannot examine {}", root.display()))?;
        ensure!(root.join("etc").is_dir(), "{} has no etc folder; name the root of a host's files", root.display());
        Ok(Self { root, zone: OnceCell::new(), accounts: RefCell::default(), unreadable: RefCell::default() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether this is the running host, and not the files of another.
    pub fn is_live(&self) -> bool {
        self.root == Path::new("/")
    }

    /// A path of this machine as the host sees it.
    pub fn to_host_path(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.root).map_or_else(|_| path.to_owned(), |rest| Path::new("/").join(rest))
    }

    /// Where on this machine a path of the host leads.
    pub fn to_local_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.unresolved(&self.resolve_links(path))
    }

    fn unresolved(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Follows links, which never lead out of the root. The path need not exist.
    pub fn resolve_links(&self, path: impl AsRef<Path>) -> PathBuf {
        let (mut real, mut rest, mut links) = (PathBuf::from("/"), path.as_ref().to_owned(), 0);
        loop {
            let mut components = rest.components();
            let Some(component) = components.next() else { return real };
            let mut after = components.as_path().to_owned();
            match component {
                Component::RootDir => real = "/".into(),
                Component::ParentDir => {
                    real.pop();
                }
                Component::Normal(name) => match fs::read_link(self.unresolved(&real).join(name)) {
                    Ok(target) if links < MAX_LINKS => {
                        after = target.join(after);
                        links += 1;
                    }
                    _ => real.push(name),
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
            rest = after;
        }
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Option<Metadata> {
        self.to_local_path(path).metadata().ok()
    }

    pub fn is_program(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(path).is_some_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    }

    /// A regular file of at most `limit` bytes.
    pub fn bytes(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        let local_path = self.to_local_path(path);
        let read = || {
            let file = local_path.metadata()?;
            if !file.is_file() || file.len() > limit {
                return Ok(None);
            }
            read_limited(fd::open_read(&local_path)?, limit).map(Some)
        };
        read().unwrap_or_else(|error| {
            self.record_unreadable(path, &error);
            None
        })
    }

    /// Empty where there is no such file.
    pub fn text(&self, path: impl AsRef<Path>) -> String {
        let bytes = self.bytes(path.as_ref(), Table::MAX_FILE_BYTES).unwrap_or_default();
        String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()
    }

    /// A folder's entries, in order.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<PathBuf> {
        let folder = folder.as_ref();
        let entries =
            fs::read_dir(self.to_local_path(folder)).inspect_err(|error| self.record_unreadable(folder, error));
        let mut paths: Vec<_> =
            entries.into_iter().flatten().flatten().map(|entry| folder.join(entry.file_name())).collect();
        paths.sort();
        paths
    }

    /// The `.conf` files of several folders by name, where one in an earlier folder hides those of the same name.
    pub fn drop_ins(&self, folders: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
        let mut files = BTreeMap::new();
        for path in
            folders.flat_map(|folder| self.list(folder)).filter(|path| path.extension() == Some("conf".as_ref()))
        {
            files.entry(path.file_name().map(ToOwned::to_owned)).or_insert(path);
        }
        files.into_values().collect()
    }

    pub fn record_unreadable(&self, path: &Path, error: &io::Error) {
        if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) {
            self.unreadable.borrow_mut().insert(path.to_owned(), error.to_string());
        }
    }

    pub fn unreadable(&self) -> BTreeMap<PathBuf, String> {
        self.unreadable.borrow().clone()
    }

    /// A host that is not running has an empty /run, so there this looks at what /sbin/init is.
    pub fn has_systemd(&self) -> bool {
        self.metadata("/run/systemd/system").is_some()
            || !self.is_live() && self.resolve_links("/sbin/init").ends_with("systemd")
    }

    pub fn zone(&self) -> &Zone {
        self.zone.get_or_init(|| {
            let linked = self.resolve_links("/etc/localtime").to_string_lossy().into_owned();
            let name =
                || linked.rsplit_once("zoneinfo/").map_or_else(|| self.text("/etc/timezone"), |(_, name)| name.into());
            if self.is_live() { Zone::host() } else { Zone::named(name().trim()) }.unwrap_or_default()
        })
    }

    /// The lines of /etc/passwd or /etc/group, split at their colons.
    pub fn records(&self, file: &str) -> Vec<Vec<String>> {
        let text = self.text(file);
        text.lines().map(|line| line.split(':').map(str::to_owned).collect()).collect()
    }

    pub fn account(&self, user: &str) -> Option<Account> {
        let find = || if self.is_live() { Account::find(Some(user), None).ok() } else { self.account_in_files(user) };
        self.accounts.borrow_mut().entry(user.into()).or_insert_with(find).clone()
    }

    fn account_in_files(&self, user: &str) -> Option<Account> {
        let is_user = |record: &Vec<String>| record.len() > 5 && (record[0] == user || record[2] == user);
        let entry = self.records("/etc/passwd").into_iter().find(is_user)?;
        let (name, uid, gid) = (entry[0].clone(), entry[2].parse().ok()?, entry[3].parse().ok()?);
        let groups = self.records("/etc/group").into_iter().filter_map(|group| {
            group.get(3)?.split(',').any(|member| member == name).then(|| group[2].parse().ok())?
        });
        let groups = groups.chain([gid]).collect();
        Some(Account { name, home: entry[5].clone().into(), uid, gid, groups })
    }
}

impl Files for HostFiles {
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        self.bytes(path, limit)
    }

    fn resolve(&self, path: &Path) -> PathBuf {
        self.resolve_links(path)
    }

    fn exists(&self, path: &Path) -> bool {
        if path == Path::new("/run/systemd/system") { self.has_systemd() } else { self.metadata(path).is_some() }
    }

    fn is_executable(&self, path: &Path) -> bool {
        self.is_program(path)
    }
}

//! Notices saves, however they are made: in place, by rename, or by swapping a link anywhere on the way to the file.
//!
//! Each step on the way to a file is watched for its own removal, and where it is a link or missing, its folder is
//! watched for that one name. So a busy `/tmp` above the table wakes nothing. The watches are set anew after each load,
//! since a save may have changed the way.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};

pub struct Watcher {
    inotify: Inotify,
    /// For each watch, the names that matter in it. None is all.
    watches: HashMap<WatchDescriptor, Option<HashSet<OsString>>>,
    /// Files that have been written to and not closed yet.
    writing: HashSet<WatchDescriptor>,
    /// A daemon keeps its PID file open for good, which is no reason to wait.
    pid_files: HashSet<WatchDescriptor>,
}

const ENTRIES: Flags = Flags::IN_CREATE.union(Flags::IN_DELETE).union(Flags::IN_MOVE);
const CONTENT: Flags = Flags::IN_MODIFY.union(Flags::IN_CLOSE_WRITE).union(Flags::IN_ATTRIB);
const ITSELF: Flags = Flags::IN_MOVE_SELF.union(Flags::IN_DELETE_SELF);

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { inotify, watches: HashMap::new(), writing: HashSet::new(), pid_files: HashSet::new() })
    }

    /// Watches the content of `paths` and the existence of `present`, and nothing else. Says whether any watch is
    /// new, in which case a change may have gone unseen.
    pub fn watch(&mut self, paths: &BTreeSet<PathBuf>, present: &[PathBuf]) -> io::Result<bool> {
        let old = std::mem::take(&mut self.watches);
        self.pid_files.clear();
        let mut result = Ok(true);
        for path in paths {
            result = result.and(self.way_to(path, 8)).and(self.add(
                path,
                if path.is_dir() { ENTRIES } else { CONTENT },
                None,
            ));
        }
        for path in present {
            // While a file is open, its deletion shows only as a change in its count of links.
            result = result.and(self.way_to(path, 8)).and(self.add(path, Flags::IN_ATTRIB, None));
        }
        for gone in old.keys().filter(|watch| !self.watches.contains_key(watch)) {
            let _ = self.inotify.rm_watch(*gone);
        }
        self.writing.retain(|watch| self.watches.contains_key(watch));
        result.map(|_| self.watches.keys().any(|watch| !old.contains_key(watch)))
    }

    fn way_to(&mut self, path: &Path, links_left: u32) -> io::Result<()> {
        for step in path.ancestors() {
            let (Some(folder), Some(name)) = (step.parent(), step.file_name()) else { continue };
            let plain = step.symlink_metadata().is_ok_and(|found| !found.is_symlink());
            if !(plain && self.add(step, ITSELF, Some(OsString::new()))?) {
                self.add(folder, ENTRIES | Flags::IN_ATTRIB, Some(name.to_owned()))?;
            }
            if let Some(target) = std::fs::read_link(step).ok().filter(|_| links_left > 0) {
                self.way_to(&folder.join(target), links_left - 1)?;
            }
        }
        Ok(())
    }

    /// Says whether the path was there to be watched.
    fn add(&mut self, path: &Path, flags: Flags, name: Option<OsString>) -> io::Result<bool> {
        let watch = match self.inotify.add_watch(path, flags | Flags::from_bits_retain(libc::IN_MASK_ADD)) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => return Ok(false),
            added => added?,
        };
        self.pid_files.extend(path.extension().is_some_and(|extension| extension == "pid").then_some(watch));
        match (self.watches.entry(watch).or_insert_with(|| Some(HashSet::new())), name) {
            (Some(names), Some(name)) => drop(names.insert(name)),
            (None, Some(_)) => {}
            (names, None) => *names = None,
        }
        Ok(true)
    }

    /// Takes the pending changes and says whether any matters. Fails with `WouldBlock` when there are none.
    pub fn take(&mut self) -> io::Result<bool> {
        let mut changed = false;
        for event in self.inotify.read_events()? {
            if event.mask.contains(Flags::IN_Q_OVERFLOW) {
                self.writing.clear();
                changed = true;
            }
            let matters = match (self.watches.get(&event.wd), &event.name) {
                (Some(Some(names)), Some(name)) => names.contains(name),
                (watch, _) => watch.is_some(),
            };
            changed |= matters;
            if matters && event.mask.contains(Flags::IN_MODIFY) {
                self.writing.insert(event.wd);
            } else if event.mask.intersects(Flags::IN_CLOSE_WRITE | Flags::IN_IGNORED) {
                self.writing.remove(&event.wd);
            }
        }
        Ok(changed)
    }

    /// Whether someone is in the middle of writing one of the files.
    pub fn is_mid_write(&self) -> bool {
        !self.writing.is_subset(&self.pid_files)
    }

    /// Stops waiting for writers that have gone quiet without closing.
    pub fn forget_writers(&mut self) {
        self.writing.clear();
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.inotify.as_fd().as_raw_fd()
    }
}

//! Detects changes to a table's files with inotify: a write in place, a rename, or a swap of any link in the path.
//!
//! Each component of a file's path is watched for its own removal. Where a component is a link or is missing, its
//! folder is watched for that one name. So a busy `/tmp` above the table wakes nothing. The watches are set again after
//! each load, since a change may have altered where the path leads.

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
    /// A daemon keeps its PID file open while it runs, so these are never waited for.
    pid_files: HashSet<WatchDescriptor>,
}

/// How many links in a row are followed.
const MAX_LINKS: u32 = 8;
const ENTRY_EVENTS: Flags = Flags::IN_CREATE.union(Flags::IN_DELETE).union(Flags::IN_MOVE);
const CONTENT_EVENTS: Flags = Flags::IN_MODIFY.union(Flags::IN_CLOSE_WRITE).union(Flags::IN_ATTRIB);
const SELF_EVENTS: Flags = Flags::IN_MOVE_SELF.union(Flags::IN_DELETE_SELF);

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { inotify, watches: HashMap::new(), writing: HashSet::new(), pid_files: HashSet::new() })
    }

    /// Watches the content of `paths` and the existence of `present`, and nothing else. Returns whether the watches
    /// have changed, in which case a change of the files may have gone unseen.
    pub fn watch(&mut self, paths: &BTreeSet<PathBuf>, present: &[PathBuf]) -> io::Result<bool> {
        let old = std::mem::take(&mut self.watches);
        self.pid_files.clear();
        // After an error the other paths are still watched, and the first error is returned.
        let mut result = Ok(());
        for path in paths {
            let events = if path.is_dir() { ENTRY_EVENTS } else { CONTENT_EVENTS };
            result = result.and(self.watch_path(path, events));
        }
        for path in present {
            // While a file is open, its deletion shows only as a change in its count of links.
            result = result.and(self.watch_path(path, Flags::IN_ATTRIB));
        }
        for gone in old.keys().filter(|watch| !self.watches.contains_key(watch)) {
            let _ = self.inotify.rm_watch(*gone);
        }
        self.writing.retain(|watch| self.watches.contains_key(watch));
        result.map(|()| self.watches != old)
    }

    fn watch_path(&mut self, path: &Path, events: Flags) -> io::Result<()> {
        let ancestors = self.watch_ancestors(path, MAX_LINKS);
        let itself = self.add(path, events, None);
        ancestors.and(itself.map(drop))
    }

    fn watch_ancestors(&mut self, path: &Path, links_left: u32) -> io::Result<()> {
        for component in path.ancestors() {
            let (Some(folder), Some(name)) = (component.parent(), component.file_name()) else { continue };
            let is_plain = component.symlink_metadata().is_ok_and(|found| !found.is_symlink());
            // No entry has an empty name, so this watch reports only events on the component itself.
            let is_watched = is_plain && self.add(component, SELF_EVENTS, Some(OsString::new()))?;
            if !is_watched {
                self.add(folder, ENTRY_EVENTS | Flags::IN_ATTRIB, Some(name.to_owned()))?;
            }
            if let Some(target) = std::fs::read_link(component).ok().filter(|_| links_left > 0) {
                self.watch_ancestors(&folder.join(target), links_left - 1)?;
            }
        }
        Ok(())
    }

    /// Returns whether the path was there to be watched. With a `name`, events on other entries of a folder are ignored.
    fn add(&mut self, path: &Path, flags: Flags, name: Option<OsString>) -> io::Result<bool> {
        let watch = match self.inotify.add_watch(path, flags | Flags::from_bits_retain(libc::IN_MASK_ADD)) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES | Errno::ELOOP) => return Ok(false),
            added => added?,
        };
        if path.extension().is_some_and(|extension| extension == "pid") {
            self.pid_files.insert(watch);
        }
        match (self.watches.entry(watch).or_insert_with(|| Some(HashSet::new())), name) {
            (Some(names), Some(name)) => {
                names.insert(name);
            }
            (None, Some(_)) => {}
            (names, None) => *names = None,
        }
        Ok(true)
    }

    /// Reads the pending changes and returns whether any matters. Fails with `WouldBlock` when there are none.
    pub fn read_changes(&mut self) -> io::Result<bool> {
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

//! The state folder: where it is, and what is kept where in it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, User};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{Name, RunId};
use crate::sys;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateDir {
    root: PathBuf,
    /// The folder was not named with `--state-dir` or its variable.
    pub is_default: bool,
}

impl StateDir {
    /// The folder given, or this user's own. Nothing is created.
    pub fn locate(given: Option<&Path>) -> Result<Self> {
        let root =
            given.map_or_else(|| Ok(default_root()), std::path::absolute).context("cannot find the state folder")?;
        Ok(Self { root, is_default: given.is_none() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path)
    }

    pub fn lock_file(&self, lock: &Name) -> PathBuf {
        self.root.join("locks").join(lock.file(".lock"))
    }

    /// It is private even if the state folder is not, so no other user can put a lock on it.
    pub fn records_dir(&self) -> PathBuf {
        self.root.join("records")
    }

    pub fn log_dir(&self) -> PathBuf {
        self.root.join("log")
    }

    pub fn output_dir(&self) -> PathBuf {
        self.root.join("output")
    }

    pub fn output_file(&self, run: RunId) -> PathBuf {
        self.output_dir().join(run.as_str())
    }

    /// Creates a folder inside, and the state folder itself if it is missing, both private to this user.
    pub fn create(&self, folder: &Path) -> io::Result<()> {
        if !self.root.exists()
            && let Some(parent) = self.root.parent()
        {
            DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
        }
        let private = |folder: &Path| DirBuilder::new().recursive(true).mode(0o700).create(folder);
        private(&self.root)?;
        self.verify()?;
        private(folder)
    }

    /// Refuses the fallback in `/dev/shm` when someone else made it, since anyone can take a name there.
    pub fn verify(&self) -> io::Result<()> {
        if !(self.is_default && self.root.starts_with("/dev/shm")) {
            return Ok(());
        }
        match fs::symlink_metadata(&self.root) {
            Ok(found) if !found.is_dir() || found.uid() != sys::user::uid() || found.mode() & 0o077 != 0 => {
                Err(io::Error::other(format!(
                    "{} belongs to user {} or is open to others; remove it, or name another folder with --state-dir",
                    self.root.display(),
                    sys::user::name_of(found.uid()),
                )))
            }
            _ => Ok(()),
        }
    }

    /// Whether the folder exists and is this user's. Files that root made in another's would lock that user out.
    pub fn is_own(&self) -> bool {
        fs::metadata(&self.root).is_ok_and(|folder| folder.uid() == sys::user::uid())
    }

    /// Opens a private file inside for reading and writing, making it and its folder as needed.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.verify()?;
        let open = || File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        open().or_else(|_| self.create(path.parent().unwrap_or(&self.root)).and_then(|()| open()))
    }

    /// Replaces a JSON file inside, so that a reader finds either the old content or the new. A power cut can leave it
    /// empty, so what cannot be made again is saved through [`super::Snapshot`].
    pub fn save(&self, name: impl AsRef<Path>, value: &impl Serialize) -> Result<()> {
        let path = self.join(name);
        let write = || self.replace(&path, &serde_json::to_vec(value)?, |_| Ok(()));
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Writes a temporary file, calls `finish` on it, and renames it to `path`.
    pub(super) fn replace(&self, path: &Path, bytes: &[u8], finish: fn(&File) -> io::Result<()>) -> io::Result<()> {
        let temporary = path.with_added_extension(format!("{}.new", std::process::id()));
        let write = || {
            let mut file = self.open(&temporary)?;
            file.set_len(0)?;
            file.write_all(bytes)?;
            finish(&file)?;
            fs::rename(&temporary, path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    /// Reads what [`Self::save`] wrote, or None where there is no such file.
    pub fn load<T: DeserializeOwned>(&self, name: impl AsRef<Path>) -> Result<Option<T>> {
        let path = self.join(name);
        match self.verify().and_then(|()| fs::read(&path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read
                .and_then(|bytes| Ok(Some(serde_json::from_slice(&bytes)?)))
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }
}

/// Makes a folder's entries durable.
pub(super) fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some file systems have no such operation.
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// This user's home according to passwd, which unlike `HOME` is the same in a login shell, under sudo and under cron.
pub fn passwd_home() -> Option<PathBuf> {
    User::from_uid(sys::user::uid().into()).ok().flatten().map(|user| user.dir).filter(|home| home.has_root())
}

/// The usual folder for this user, or where that cannot be written, one in `/dev/shm`.
fn default_root() -> PathBuf {
    let uid = sys::user::uid();
    let usual = if uid == 0 {
        Some(PathBuf::from("/var/lib/solocron")).filter(|root| is_usable(root, Path::new("/")))
    } else {
        passwd_home().and_then(|home| Some(in_home(&home)).filter(|root| is_usable(root, &home)))
    };
    usual.unwrap_or_else(|| format!("/dev/shm/solocron-{uid}").into())
}

/// Whether `root` can be written, or can be made without creating anything above `within`.
fn is_usable(root: &Path, within: &Path) -> bool {
    let nearest = root.ancestors().take_while(|path| path.starts_with(within)).find(|path| path.exists());
    // A folder that is in use counts even if this caller sees it read-only. Any other folder would have other locks.
    let is_in_use = || root.join("locks").exists() || root.join("daemon.lock").exists();
    nearest.is_some_and(|path| nix::unistd::access(path, AccessFlags::W_OK).is_ok()) || is_in_use()
}

/// A home on a network file system is shared between hosts, each of which needs a folder of its own.
fn in_home(home: &Path) -> PathBuf {
    // NFS, SMB, CIFS, SMB2, AFS, Ceph, GFS2, OCFS2, Lustre, GPFS
    const NETWORK: [u32; 10] = [
        0x6969,
        0x517b,
        0xff53_4d42,
        0xfe53_4d42,
        0x5346_414f,
        0x00c3_6400,
        0x0116_1970,
        0x7461_636f,
        0x0bd0_0bd0,
        0x4750_4653,
    ];
    let root = home.join(".local/state/solocron");
    let shared =
        nix::sys::statfs::statfs(home).is_ok_and(|system| NETWORK.contains(&(system.filesystem_type().0 as u32)));
    if shared { root.join(Name::from_lossy(sys::hostname()).as_str()) } else { root }
}

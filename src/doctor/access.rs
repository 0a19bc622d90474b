//! Whether a user can open a lock file, asked of the kernel without opening or making it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::unistd::{AccessFlags, faccessat};

use super::analysis::LockTool;
use super::host_files::HostFiles;
use crate::sys::user::{self, Account};

/// What keeps a lock from being taken, and the remedy. Only root can ask on behalf of another user.
pub fn why_cannot_open(
    host: &HostFiles,
    account: &Account,
    path: &Path,
    tool: LockTool,
    creates_folders: bool,
) -> Option<(String, String)> {
    let root = File::open(host.root()).ok()?;
    let ask = |path: &Path, access| {
        let relative = Path::new(".").join(path.strip_prefix("/").unwrap_or(path));
        let answer = || Ok(faccessat(&root, &relative, access, AtFlags::AT_EACCESS));
        if account.uid == user::uid() { answer().ok() } else { user::with_rights(Some(account), answer).ok() }
    };
    let (name, folder, writes) = (&account.name, path.parent()?, tool == LockTool::Shell { writes: true });
    let cause = match ask(path, if writes { AccessFlags::W_OK } else { AccessFlags::R_OK })? {
        Ok(()) if tool != LockTool::Solocron && is_protected(host, account, path) => {
            let cause = "it is another user's file in a sticky folder, which fs.protected_regular forbids";
            return Some((cause.into(), format!("keep the lock in a folder that is not sticky, or `chown {name}` it")));
        }
        Ok(()) => return None,
        // Another host's files are often mounted read-only.
        Err(Errno::EROFS) if !host.is_live() => return None,
        Err(Errno::ENOENT) => {
            let nearest = folder.ancestors().find(|folder| host.metadata(folder).is_some())?;
            if nearest != folder && (creates_folders || !host.is_live() && is_volatile(folder)) {
                return None;
            } else if nearest != folder && tool != LockTool::Solocron {
                return Some(("its folder does not exist".into(), format!("create {}", folder.display())));
            }
            match ask(nearest, AccessFlags::W_OK | AccessFlags::X_OK)? {
                Ok(()) => return None,
                Err(Errno::EROFS) if !host.is_live() => return None,
                Err(_) => {}
            }
            format!("it does not exist, and {name} cannot write to {}", nearest.display())
        }
        Err(Errno::EACCES) => match host.metadata(path) {
            Some(file) => format!("permission denied (owner uid {}, mode {:03o})", file.uid(), file.mode() & 0o777),
            None => "permission to enter its folder is denied".into(),
        },
        Err(errno) => errno.desc().to_lowercase(),
    };
    Some((
        cause,
        format!("make the file with `install -o {name} -m 644 /dev/null FILE`, or keep it in a folder of {name}'s"),
    ))
}

/// Folders that are filled at boot.
fn is_volatile(folder: &Path) -> bool {
    ["/run", "/var/run", "/var/lock", "/tmp", "/dev"].iter().any(|volatile| folder.starts_with(volatile))
}

/// Whether `fs.protected_regular` refuses the file, even to root. It applies to flock(1) and `>`, which use O_CREAT.
fn is_protected(host: &HostFiles, account: &Account, path: &Path) -> bool {
    let (Some(file), Some(folder)) = (host.metadata(path), path.parent().and_then(|folder| host.metadata(folder)))
    else {
        return false;
    };
    let is_foreign = file.is_file() && file.uid() != account.uid && file.uid() != folder.uid();
    let writers = || match host.text("/proc/sys/fs/protected_regular").trim() {
        "1" => 0o002,
        "2" => 0o022,
        _ => 0,
    };
    is_foreign && folder.mode() & 0o1000 != 0 && folder.mode() & writers() != 0
}

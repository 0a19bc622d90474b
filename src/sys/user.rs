//! Accounts, and acting with an account's rights.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::{Gid, Group, Uid, User};

use super::credentials::{self, Credentials, UNCHANGED};
use super::fd;

pub fn uid() -> u32 {
    Uid::effective().as_raw()
}

/// The name of a uid, or the number where it has none.
pub fn name_of(uid: u32) -> String {
    User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// A user and groups to run as. Looking one up goes through NSS, which can be slow.
#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub home: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Account {
    /// Finds a user by name or number; with none, this process's own. A number needs no passwd entry.
    pub fn find(user: Option<&str>, group: Option<&str>) -> Result<Self> {
        let number = user.map_or(Some(uid()), |user| user.parse().ok());
        let label = user.map_or_else(|| uid().to_string(), str::to_owned);
        let entry = match number {
            Some(number) => User::from_uid(number.into()),
            None => User::from_name(&label),
        };
        let entry = match entry {
            // There is no passwd file at all.
            Err(Errno::ENOENT) => None,
            entry => entry.with_context(|| format!("cannot look up user {label}"))?,
        };
        let group = group.map(find_group).transpose()?;
        let account = match (entry, number) {
            (Some(entry), _) => {
                let gid = group.unwrap_or(entry.gid);
                let groups = nix::unistd::getgrouplist(&CString::new(entry.name.as_str())?, gid)
                    .with_context(|| format!("cannot list the groups of {label}"))?;
                let groups = groups.into_iter().map(Gid::as_raw).collect();
                Self { name: entry.name, home: entry.dir, uid: entry.uid.as_raw(), gid: gid.as_raw(), groups }
            }
            (None, Some(number)) => {
                let gid = group.map_or(if number == uid() { Gid::effective().as_raw() } else { number }, Gid::as_raw);
                Self { name: label, home: "/".into(), uid: number, gid, groups: vec![gid] }
            }
            (None, None) => bail!("there is no user {label}"),
        };
        ensure!(account.uid != UNCHANGED && account.gid != UNCHANGED, "{UNCHANGED} is not a valid user or group id");
        Ok(account)
    }

    /// Whether the shadow database gives this account an expiry date that has come.
    pub fn has_expired(&self) -> bool {
        let Ok(name) = CString::new(self.name.as_str()) else { return false };
        let (mut buffer, mut found) = ([0; 4096], std::ptr::null_mut());
        // SAFETY: all zeroes is a valid spwd; every pointer outlives the call, and the length is the buffer's.
        let expiry_day = unsafe {
            let mut entry: libc::spwd = std::mem::zeroed();
            libc::getspnam_r(name.as_ptr(), &mut entry, buffer.as_mut_ptr(), buffer.len(), &mut found);
            entry.sp_expire
        };
        !found.is_null()
            && expiry_day >= 0
            && i128::from(jiff::Timestamp::now().as_second() / 86_400) >= expiry_day.into()
    }

    /// Makes this process the account's, for good. Call it before any thread starts.
    pub fn assume(&self) -> io::Result<()> {
        if self.is_other() { self.assume_with_groups() } else { Ok(()) }
    }

    /// The same, and it takes on the account's groups even if it has the account's ids already.
    pub fn assume_with_groups(&self) -> io::Result<()> {
        credentials::set_permanently(self.uid, self.gid, &self.groups)
    }

    /// Whether running as this account means changing ids.
    pub fn is_other(&self) -> bool {
        self.uid != uid() || self.gid != Gid::effective().as_raw()
    }
}

fn find_group(name: &str) -> Result<Gid> {
    if let Ok(number) = name.parse() {
        return Ok(Gid::from_raw(number));
    }
    let group = Group::from_name(name).with_context(|| format!("cannot look up group {name}"))?;
    Ok(group.with_context(|| format!("there is no group {name}"))?.gid)
}

/// Does file work with an account's rights, on this thread only. With no account, with this process's own.
///
/// The real and saved ids stay root's, so the account's user can neither signal nor trace this process meanwhile.
pub fn with_rights<T>(account: Option<&Account>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(account) = account.filter(|account| account.is_other()) else { return work() };
    let own = Credentials::current()?;
    let result = credentials::set_effective(account.uid, account.gid, &account.groups)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot switch to its user: {error}")))
        .and_then(|()| work());
    // Continuing with a mixture of two users' rights could do anything.
    own.restore().expect("a thread can take back the ids that it has kept as its real and saved ones");
    result
}

/// Opens for reading a file that a job's user named, if that user could open it.
pub fn open_as(account: Option<&Account>, path: &Path) -> io::Result<File> {
    match account.filter(|account| account.is_other()) {
        None => fd::open_read(path),
        // The kernel lets a process follow its own links in `/proc`, such as `/proc/self/cwd`, whatever its ids are.
        // Resolved as text, they lead no further than the user could go.
        Some(_) => with_rights(account, || fd::open_resolved(&path.canonicalize()?, OFlag::O_RDONLY)),
    }
}

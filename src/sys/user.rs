//! Accounts, and acting with an account's rights.

use std::ffi::CString;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use nix::unistd::{Gid, Group, Uid, User};

use super::checked;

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
            Some(number) => User::from_uid(number.into()).unwrap_or(None),
            None => User::from_name(&label).with_context(|| format!("cannot look up user {label}"))?,
        };
        let group = group.map(find_group).transpose()?;
        match (entry, number) {
            (Some(entry), _) => {
                let gid = group.unwrap_or(entry.gid);
                let groups = nix::unistd::getgrouplist(&CString::new(entry.name.as_str())?, gid)
                    .with_context(|| format!("cannot list the groups of {label}"))?;
                let groups = groups.into_iter().map(Gid::as_raw).collect();
                Ok(Self { name: entry.name, home: entry.dir, uid: entry.uid.as_raw(), gid: gid.as_raw(), groups })
            }
            (None, Some(number)) => {
                let gid = group.map_or(if number == uid() { Gid::effective().as_raw() } else { number }, Gid::as_raw);
                Ok(Self { name: label, home: "/".into(), uid: number, gid, groups: vec![gid] })
            }
            (None, None) => bail!("there is no user {label}"),
        }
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

    /// Makes this process the account's, for good.
    pub fn assume(&self) -> io::Result<()> {
        if self.is_other() {
            nix::unistd::setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
            nix::unistd::setgid(self.gid.into())?;
            nix::unistd::setuid(self.uid.into())?;
        }
        Ok(())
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
pub fn with_rights<T>(account: Option<&Account>, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(account) = account.filter(|account| account.is_other()) else { return work() };
    let own_groups: Vec<u32> = nix::unistd::getgroups()?.into_iter().map(Gid::as_raw).collect();
    let result = set_file_ids(account.uid, account.gid, &account.groups).and_then(|()| work());
    set_file_ids(uid(), Gid::effective().as_raw(), &own_groups)?;
    result
}

fn set_file_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    // SAFETY: the pointer and length describe `groups`. The raw call, unlike libc's, leaves other threads alone.
    checked(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
    // These two calls report no errors, only the id in force before, so each is made twice.
    nix::unistd::setfsgid(gid.into());
    nix::unistd::setfsuid(uid.into());
    if nix::unistd::setfsgid(gid.into()).as_raw() != gid || nix::unistd::setfsuid(uid.into()).as_raw() != uid {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

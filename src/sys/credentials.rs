//! Changes the ids, groups and capabilities of the calling thread.
//!
//! These are raw system calls, because libc's wrappers apply a change to every thread.

use std::io;

use nix::unistd::{Gid, getresgid, getresuid};

use super::checked;

/// The argument that leaves an id as it is. No user or group can have this number.
pub const UNCHANGED: u32 = u32::MAX;

/// Becomes a user for good, and checks that it has worked.
pub fn set_permanently(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    set_groups(groups)?;
    set_gids([gid; 3])?;
    set_uids([uid; 3])?;
    if uid != 0 {
        // The kernel does this itself, unless a service manager has set SECBIT_NO_SETUID_FIXUP or SECBIT_KEEP_CAPS.
        Capabilities::default().apply()?;
    }
    let (uids, gids) = (getresuid()?, getresgid()?);
    ensure_changed(
        [uids.real, uids.effective, uids.saved] == [uid.into(); 3]
            && [gids.real, gids.effective, gids.saved] == [gid.into(); 3],
    )
}

/// Takes on a user's rights until [`Credentials::restore`], and checks that it has worked.
pub fn set_effective(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    set_groups(groups)?;
    set_gids([UNCHANGED, gid, UNCHANGED])?;
    set_uids([UNCHANGED, uid, UNCHANGED])?;
    if uid != 0 {
        let mut capabilities = Capabilities::current()?;
        for set in &mut capabilities.0 {
            set.effective = 0;
        }
        capabilities.apply()?;
    }
    ensure_changed(getresuid()?.effective == uid.into() && getresgid()?.effective == gid.into())
}

/// What [`set_effective`] changes.
pub struct Credentials {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    capabilities: Capabilities,
}

impl Credentials {
    pub fn current() -> io::Result<Self> {
        Ok(Self {
            uid: getresuid()?.effective.as_raw(),
            gid: getresgid()?.effective.as_raw(),
            groups: current_groups()?,
            capabilities: Capabilities::current()?,
        })
    }

    /// Also undoes a [`set_effective`] that failed part way.
    pub fn restore(&self) -> io::Result<()> {
        set_uids([UNCHANGED, self.uid, UNCHANGED])?;
        self.capabilities.apply()?;
        set_gids([UNCHANGED, self.gid, UNCHANGED])?;
        // Without CAP_SETGID the groups never changed, and setting them would fail.
        if current_groups()? == self.groups { Ok(()) } else { set_groups(&self.groups) }
    }
}

fn ensure_changed(has_changed: bool) -> io::Result<()> {
    if has_changed { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::EPERM)) }
}

pub fn current_groups() -> io::Result<Vec<u32>> {
    Ok(nix::unistd::getgroups()?.into_iter().map(Gid::as_raw).collect())
}

pub fn set_groups(groups: &[u32]) -> io::Result<()> {
    // SAFETY: the length and pointer describe `groups`.
    checked(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) }).map(drop)
}

fn set_gids([real, effective, saved]: [u32; 3]) -> io::Result<()> {
    // SAFETY: the call takes three integers.
    checked(unsafe { libc::syscall(libc::SYS_setresgid, real, effective, saved) }).map(drop)
}

fn set_uids([real, effective, saved]: [u32; 3]) -> io::Result<()> {
    // SAFETY: the call takes three integers.
    checked(unsafe { libc::syscall(libc::SYS_setresuid, real, effective, saved) }).map(drop)
}

/// The data of capget(2) and capset(2): capabilities 0 to 31, and 32 to 63.
#[derive(Default)]
struct Capabilities([CapabilitySets; 2]);

#[derive(Default)]
#[repr(C)]
struct CapabilitySets {
    effective: u32,
    permitted: u32,
    inheritable: u32,
}

impl Capabilities {
    /// Version 3 of the interface, and the PID 0 for the calling thread.
    const HEADER: [u32; 2] = [0x2008_0522, 0];

    fn current() -> io::Result<Self> {
        let (mut header, mut current) = (Self::HEADER, Self::default());
        // SAFETY: both pointers are to the layouts that version 3 describes.
        checked(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), current.0.as_mut_ptr()) })?;
        Ok(current)
    }

    fn apply(&self) -> io::Result<()> {
        let mut header = Self::HEADER;
        // SAFETY: both pointers are to the layouts that version 3 describes.
        checked(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), self.0.as_ptr()) }).map(drop)
    }
}

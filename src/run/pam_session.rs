//! The PAM session of a job from the host's crontabs.
//!
//! As under cron, a process of its own opens the session, starts the command as its child, and closes the session once
//! that has exited. So the modules' limits and hangs never reach the runner.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use nix::unistd::mkdtemp;

use crate::model::{Job, PamService};
use crate::sys::pam::{self, SERVICE_FOLDERS, Transaction};
use crate::sys::user::{self, Account};
use crate::sys::{credentials, fork, is_shortage};
use crate::table::login_env;

/// At a limit on processes the fork is tried this often, with this long between tries.
const FORK_TRIES: (u32, Duration) = (100, Duration::from_millis(100));

pub struct Session {
    transaction: Transaction,
    /// The job's account, with any groups that a module has added.
    pub account: Account,
    pub variables: Vec<(OsString, OsString)>,
}

/// Fails if PAM bars the job's user. It opens no session.
pub fn check_pam(job: &Job, account: Option<&Account>) -> Result<()> {
    service_of(job, account).map_or(Ok(()), |(service, account)| admit(service, account, None).map(drop))
}

/// None if the job has no service, or this process is not root's.
fn service_of<'a>(job: &'a Job, account: Option<&'a Account>) -> Option<(&'a PamService, &'a Account)> {
    job.process.pam.as_ref().zip(account).filter(|_| user::uid() == 0)
}

/// Starts a transaction and checks the account. None if there is no library.
fn admit(service: &PamService, account: &Account, folder: Option<&Path>) -> Result<Option<Transaction>> {
    let started = Transaction::start(&service.name, &account.name, folder);
    let Some(transaction) = started.with_context(|| failure(service, "cannot be used for", account))? else {
        return Ok(None);
    };
    transaction.check_account().with_context(|| failure(service, "refuses", account))?;
    Ok(Some(transaction))
}

fn failure(service: &PamService, verb: &str, account: &Account) -> String {
    format!("the PAM service `{}` {verb} user {}", service.name, account.name)
}

/// Whether `pam_loginuid` is bound to fail, as it is in many containers. This does that module's work to find out.
fn cannot_set_login_uid(service: &PamService, account: &Account) -> bool {
    let (file, uid) = ("/proc/self/loginuid", account.uid.to_string());
    service.sets_login_uid && fs::read_to_string(file).is_ok_and(|old| old != uid) && fs::write(file, uid).is_err()
}

/// A temporary copy of the host's services, in which `pam_loginuid` always succeeds. PAM gives one result for all the
/// modules, so ignoring that module's failure would ignore any other's refusal too.
struct ServicesWithoutLoginUid(PathBuf);

impl ServicesWithoutLoginUid {
    fn create() -> io::Result<Self> {
        let create_in = |parent: &str| mkdtemp(&Path::new(parent).join("solocron-pam.XXXXXX"));
        let copy = Self(create_in("/run").or_else(|_| create_in("/dev/shm"))?);
        let folders = SERVICE_FOLDERS.iter().rev().filter_map(|folder| fs::read_dir(Path::new("/").join(folder)).ok());
        for entry in folders.flatten() {
            let entry = entry?;
            if entry.path().is_file() {
                // The line stays, since other lines may jump over it by count.
                let text =
                    String::from_utf8_lossy(&fs::read(entry.path())?).replace("pam_loginuid.so", "pam_permit.so");
                fs::write(copy.0.join(entry.file_name()), text)?;
            }
        }
        Ok(copy)
    }
}

impl Drop for ServicesWithoutLoginUid {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

impl Session {
    /// Opens the job's session, if it has one, in this process.
    pub fn open(job: &Job, account: Option<&Account>) -> Result<Option<Self>> {
        let Some((service, account)) = service_of(job, account).filter(|_| pam::is_available()) else {
            return Ok(None);
        };
        let copy = cannot_set_login_uid(service, account).then(ServicesWithoutLoginUid::create).transpose().context(
            "cannot set the login uid, nor copy the PAM service to do without it; remove `pam_loginuid` from it",
        )?;
        let Some(transaction) = admit(service, account, copy.as_ref().map(|copy| &*copy.0))? else { return Ok(None) };
        drop(copy);
        // The name is only for `ps`.
        let _ = nix::sys::prctl::set_name(c"solocron-pam");
        credentials::set_groups(&account.groups).context("cannot switch to its user")?;
        transaction
            .establish_credentials()
            .with_context(|| failure(service, "cannot set the credentials of", account))?;
        if let Err(error) = transaction.open_session() {
            let _ = transaction.delete_credentials();
            return Err(error).with_context(|| failure(service, "cannot open a session for", account));
        }
        let account = Account { groups: credentials::current_groups()?, ..account.clone() };
        let variables = transaction.variables().into_iter().filter_map(split_variable).collect();
        Ok(Some(Self { transaction, account, variables }))
    }

    /// Forks the command's process, which runs `child`.
    pub fn fork(&self, mut child: impl FnMut() -> i32) -> Result<i32> {
        // A signal that ends the run is for the command. This process has to stay, to close the session.
        SigSet::all().thread_block()?;
        for _ in 1..FORK_TRIES.0 {
            match fork::fork(&mut child) {
                Err(error) if is_shortage(&error) => std::thread::sleep(FORK_TRIES.1),
                forked => return forked.context("cannot create a process"),
            }
        }
        fork::fork(child).context("cannot create a process")
    }

    /// Waits for the command and closes the session. Then it dies of the command's signal, or returns its exit status.
    pub fn end_with(self, command: i32) -> i32 {
        let status = fork::wait_for(command);
        drop(self);
        let Ok(status) = status else { return 126 };
        if let Some(signal) = status.signal() {
            fork::die_of(signal);
        }
        status.code().unwrap_or(126)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The run's outcome is the command's, and the modules log their own failures.
        let _ = self.transaction.close_session();
        let _ = self.transaction.delete_credentials();
    }
}

fn split_variable(mut name: Vec<u8>) -> Option<(OsString, OsString)> {
    let value = name.split_off(name.iter().position(|byte| *byte == b'=')? + 1);
    name.pop();
    login_env::can_set(&String::from_utf8_lossy(&name)).then(|| (OsString::from_vec(name), OsString::from_vec(value)))
}

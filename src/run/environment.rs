//! The variables that a command starts with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, anyhow};

use crate::model::{Job, Marker, RunSpec, Trigger};
use crate::sys::file::{decode, read_limited};
use crate::sys::user::{self, Account};
use crate::table::{env_file, secrets};

/// Where programs are looked for when a job has no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Default)]
pub struct Environment(BTreeMap<OsString, OsString>);

/// The job's account, if the job starts in that account's home and with none of the daemon's variables.
pub fn fresh_account<'a>(job: &Job, account: Option<&'a Account>) -> Option<&'a Account> {
    account.filter(|account| job.process.fresh_env || account.uid != user::uid())
}

impl Environment {
    /// What a job has before its own keys apply.
    pub fn base(job: &Job, account: Option<&Account>) -> Self {
        let Some(account) = fresh_account(job, account) else { return Self(std::env::vars_os().collect()) };
        let name = OsStr::new(&account.name);
        let fresh = [
            ("HOME", account.home.as_os_str()),
            ("LOGNAME", name),
            ("USER", name),
            ("SHELL", job.process.shell.as_os_str()),
            ("PATH", DEFAULT_PATH.as_ref()),
        ];
        Self(fresh.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Adds `env_file`, read with the rights of the job's user, and then `env`, which overrides it.
    pub fn add_job(&mut self, job: &Job, account: Option<&Account>) -> Result<()> {
        for path in &job.process.env_files {
            let text = user::open_as(account, path).and_then(|file| decode(read_limited(file, 1 << 20)?));
            let variables =
                text.map_err(Into::into).and_then(|text| env_file::parse(&text).map_err(|error| anyhow!(error)));
            let user = || account.map(|account| format!(" as user {}", account.name)).unwrap_or_default();
            for (name, value) in
                variables.with_context(|| format!("cannot read the env_file {}{}", path.display(), user()))?
            {
                self.set(&name, value);
            }
        }
        for (name, value) in &job.process.env {
            self.set(name, secrets::reveal(value).with_context(|| format!("cannot set {name}"))?);
        }
        Ok(())
    }

    /// Adds the `SOLOCRON_*` variables, which no key of the job can override.
    pub fn add_run(&mut self, job: &Job, spec: &RunSpec, marker: Marker, attempt: u32, fence: Option<u64>) {
        let scope = job.store.fleet.as_ref().map(|fleet| format!("{fleet}:")).unwrap_or_default();
        let instance = spec.slot.map_or_else(|| spec.run.to_string(), |slot| slot.as_second().to_string());
        // `lock` and `run` can be used inside another run, whose locks their command then holds too.
        let outer =
            std::env::var(Marker::VARIABLE).ok().filter(|_| matches!(spec.trigger, Trigger::Lock | Trigger::Manual));
        for (name, value) in [
            ("SOLOCRON_JOB", Some(job.name.to_string())),
            ("SOLOCRON_RUN", Some(spec.run.to_string())),
            ("SOLOCRON_SLOT", spec.slot.map(|slot| slot.to_string())),
            ("SOLOCRON_ATTEMPT", Some(attempt.to_string())),
            ("SOLOCRON_IDEMPOTENCY_KEY", Some(format!("{scope}{}:{instance}", job.name))),
            ("SOLOCRON_FENCE", fence.map(|fence| fence.to_string())),
            (Marker::VARIABLE, Some(outer.map_or_else(|| marker.to_string(), |outer| format!("{outer},{marker}")))),
        ] {
            match value {
                Some(value) => self.set(name, value),
                None => {
                    self.0.remove(OsStr::new(name));
                }
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn entries(self) -> Vec<OsString> {
        crate::sys::spawn::entries(self.0)
    }
}

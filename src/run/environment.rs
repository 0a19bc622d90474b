//! The variables that a command starts with.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, NulError, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};

use super::cgroups::Cgroups;
use super::pam_session::Session;
use crate::model::{Job, Marker, RunSpec, Trigger};
use crate::sys::file::{decode, read_limited};
use crate::sys::user::{self, Account};
use crate::table::{env_file, login_env, secrets};

/// Where programs are looked for when a job has no `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// This process's own variables, as `NAME=value` by name. They are copied once, since each page that a command's process
/// writes to before its exec has to be copied for it.
static INHERITED: LazyLock<BTreeMap<OsString, CString>> = LazyLock::new(|| {
    // A `solocron lock` inside the run must make its cgroup below the run's, if it makes one.
    let is_passed_on = |(name, value): &(OsString, OsString)| name != Cgroups::VARIABLE || value == "none";
    let with_entry = |(name, value): (OsString, OsString)| entry(&name, &value).ok().map(|entry| (name, entry));
    std::env::vars_os().filter(is_passed_on).filter_map(with_entry).collect()
});

#[derive(Clone, Default)]
pub struct Environment {
    inherited: Option<&'static BTreeMap<OsString, CString>>,
    /// These override the inherited ones. None removes one.
    own: BTreeMap<OsString, Option<OsString>>,
}

/// What a command's variables are made of.
pub enum Variables<'a> {
    Complete(Environment),
    /// The job's and the run's own have yet to be added. Reading those can hang, so the command's process does it.
    OfRun {
        base: &'a Environment,
        run: RunVariables<'a>,
    },
}

pub struct RunVariables<'a> {
    pub spec: &'a RunSpec,
    pub marker: Marker,
    pub proof: u64,
    pub attempt: u32,
    pub fence: Option<u64>,
}

impl Variables<'_> {
    /// For the command's process. `become_user` is called after the secrets have been read, which only the daemon's
    /// user may be able to, and before the files that the job's user can choose.
    pub fn resolve(
        self,
        job: &Job,
        account: Option<&Account>,
        session: Option<&Session>,
        become_user: impl FnOnce() -> Result<()>,
    ) -> Result<Environment> {
        let (base, run) = match self {
            Self::Complete(environment) => return become_user().map(|()| environment),
            Self::OfRun { base, run } => (base, run),
        };
        let (mut environment, of_env_key) = (base.clone(), Environment::of_env_key(job)?);
        match session {
            Some(session) => environment.extend(session.variables.iter().cloned()),
            None => environment.add_login_files(job),
        }
        become_user()?;
        environment.add_env_files(job, account)?;
        environment.own.extend(of_env_key.own);
        environment.add_run(job, &run);
        Ok(environment)
    }
}

/// The job's account, if the job starts in that account's home and with none of the daemon's variables.
pub fn fresh_account<'a>(job: &Job, account: Option<&'a Account>) -> Option<&'a Account> {
    account.filter(|account| job.process.fresh_env || account.uid != user::uid())
}

impl Environment {
    pub(super) fn inherited() -> Self {
        Self { inherited: Some(&INHERITED), own: BTreeMap::new() }
    }

    /// What a job has before its own keys apply.
    pub fn base(job: &Job, account: Option<&Account>) -> Self {
        let Some(account) = fresh_account(job, account) else {
            return Self::inherited();
        };
        let name = OsStr::new(&account.name);
        let fresh = [
            ("HOME", account.home.as_os_str()),
            ("LOGNAME", name),
            ("USER", name),
            ("SHELL", job.process.shell.as_os_str()),
            ("PATH", if job.process.fresh_env { login_env::CRON_PATH } else { DEFAULT_PATH }.as_ref()),
        ];
        let mut environment = Self::default();
        environment.extend(fresh);
        environment
    }

    /// Adds `env_file`, read with the rights of the job's user, and then `env`, which overrides it.
    pub fn add_job(&mut self, job: &Job, account: Option<&Account>) -> Result<()> {
        self.add_login_files(job);
        self.add_env_files(job, account)?;
        self.own.extend(Self::of_env_key(job)?.own);
        Ok(())
    }

    fn add_login_files(&mut self, job: &Job) {
        if job.process.fresh_env {
            self.extend(login_env::read());
        }
    }

    fn add_env_files(&mut self, job: &Job, account: Option<&Account>) -> Result<()> {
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
        Ok(())
    }

    fn of_env_key(job: &Job) -> Result<Self> {
        let mut environment = Self::default();
        for (name, value) in &job.process.env {
            environment.set(name, secrets::reveal(value).with_context(|| format!("cannot set {name}"))?);
        }
        Ok(environment)
    }

    /// Adds the `SOLOCRON_*` variables, which no key of the job can override.
    fn add_run(&mut self, job: &Job, run: &RunVariables) {
        let &RunVariables { spec, marker, proof, attempt, fence } = run;
        let marker = marker.entries(std::process::id() as i32, proof);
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
            (Marker::VARIABLE, Some(outer.map_or_else(|| marker.clone(), |outer| format!("{outer},{marker}")))),
        ] {
            self.own.insert(name.into(), value.map(Into::into));
        }
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        match self.own.get(OsStr::new(name)) {
            Some(value) => value.as_deref(),
            None => Some(OsStr::from_bytes(&self.inherited?.get(OsStr::new(name))?.as_bytes()[name.len() + 1..])),
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.extend([(name, value)]);
    }

    fn extend(&mut self, variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>) {
        self.own.extend(variables.into_iter().map(|(name, value)| (name.into(), Some(value.into()))));
    }

    /// As `NAME=value`.
    pub fn entries(&self) -> Result<Vec<Cow<'static, CStr>>, NulError> {
        let inherited = self.inherited.into_iter().flatten().filter(|(name, _)| !self.own.contains_key(*name));
        let own = self.own.iter().filter_map(|(name, value)| Some(entry(name, value.as_ref()?).map(Cow::Owned)));
        inherited.map(|(_, entry)| Ok(Cow::Borrowed(entry.as_c_str()))).chain(own).collect()
    }
}

fn entry(name: &OsStr, value: &OsStr) -> Result<CString, NulError> {
    CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
}

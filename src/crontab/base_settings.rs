//! The settings that a crontab's line starts from: its user, environment, folder and mail.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use nix::unistd::User;

use super::jobs::MergedJob;
use super::rules::Rules;
use crate::model::{Background, Dialect, Mail, Problem, Secret, Settings, Table};
use crate::schedule::Zone;
use crate::sys::file::read_limited;
use crate::sys::{fd, user};
use crate::table::{Loaded, env_file, secrets};

/// The files from which PAM gives variables to cron's jobs.
const PAM_ENV_FILES: [&str; 2] = ["/etc/environment", "/etc/default/locale"];
/// A change to one of these affects the jobs of the host's crontabs.
pub const HOST_FILES: [&str; 3] = [PAM_ENV_FILES[0], PAM_ENV_FILES[1], "/etc/passwd"];
const DEFAULT_PATH: &str = "/usr/bin:/bin:/usr/sbin:/sbin";

pub struct BaseSettings {
    /// The table's `[defaults]`, from which a crontab that is named on the command line starts.
    table_defaults: Settings,
    background_is_set: bool,
    /// The store that the daemon's environment names.
    store: Option<Secret>,
    /// The daemon's variables, by name.
    inherited: Vec<String>,
    /// The users other than the daemon's whose jobs get those variables.
    inheriting_users: HashSet<String>,
    users: HashMap<String, Result<Option<User>, Errno>>,
    /// By user, dialect, and whether the crontab is the host's.
    cache: HashMap<(String, u8, bool), Arc<Settings>>,
}

impl BaseSettings {
    pub fn new(table: &Table, mut inherited: Vec<String>) -> Self {
        let (table_defaults, background_is_set) = (Settings::clone(&table.defaults), table.background_is_set);
        let is_inherited = |store: &Secret| matches!(store, Secret::Env(name) if inherited.contains(name));
        let store = crate::table::base_settings().store.lock_store.filter(is_inherited);
        let is_daemons_own = |name: &str| {
            ["HOME", "LOGNAME", "USER", "SHELL", "PWD", "NOTIFY_SOCKET"].contains(&name)
                || name.starts_with("SOLOCRON_")
        };
        inherited.retain(|name| !is_daemons_own(name) && std::env::var(name).is_ok());
        Self {
            table_defaults,
            background_is_set,
            store,
            inherited,
            inheriting_users: HashSet::new(),
            users: HashMap::new(),
            cache: HashMap::new(),
        }
    }

    fn user(&mut self, name: &str) -> Result<Option<&User>, Errno> {
        let found = self.users.entry(name.to_owned()).or_insert_with(|| match User::from_name(name) {
            // There is no passwd file at all.
            Err(Errno::ENOENT) => Ok(None),
            found => found,
        });
        found.as_ref().map(Option::as_ref).map_err(|error| *error)
    }

    pub fn uid(&mut self, name: &str) -> Result<Option<u32>, Errno> {
        Ok(self.user(name)?.map(|user| user.uid.as_raw()))
    }

    /// Whether a word names an account and no program, unlike `sync`, `mail` or `mysql`.
    pub fn is_only_a_user(&mut self, word: &str) -> bool {
        let is_program =
            || DEFAULT_PATH.split(':').chain(["/usr/local/bin"]).any(|folder| Path::new(folder).join(word).exists());
        !word.contains(['/', '=']) && self.uid(word).is_ok_and(|uid| uid.is_some()) && !is_program()
    }

    pub fn get(&mut self, user: Option<&str>, rules: Rules, is_host_crontab: bool) -> Arc<Settings> {
        let key = (user.unwrap_or_default().to_owned(), rules.dialect as u8, is_host_crontab);
        if let Some(settings) = self.cache.get(&key) {
            return settings.clone();
        }
        let mut settings = if is_host_crontab { self.host_defaults() } else { self.table_defaults.clone() };
        // supercronic waits for whatever still has the job's output open.
        if is_host_crontab || !self.background_is_set && rules.dialect != Dialect::Supercronic {
            settings.supervision.background = Background::Detach;
        }
        settings.process.user = user.map(str::to_owned).or(settings.process.user);
        if rules.is_vixie() {
            let to = settings.process.user.clone().unwrap_or_else(|| user::name_of(user::uid()));
            settings.alerts.mail = Some(Mail { to, from: None, content_type: None, only_on_failure: false });
        }
        if is_host_crontab && rules.is_vixie() {
            settings.process.fresh_env = true;
            settings.process.env = login_variables();
        } else if let Some(name) = user {
            self.inherit(name, &mut settings);
        }
        self.cache.entry(key).or_insert(Arc::new(settings)).clone()
    }

    fn host_defaults(&self) -> Settings {
        let mut settings = Settings::default();
        settings.timing.timezone = Zone::host().unwrap_or_default();
        settings.process.umask = Some(0o022);
        settings.store.lock_store = self.store.clone();
        settings.store.fleet = self.table_defaults.store.fleet.clone();
        settings.alerts.notify = self.table_defaults.alerts.notify.clone();
        settings
    }

    /// Gives a job that names its user the daemon's variables, as containers need, and that user's name and home.
    fn inherit(&mut self, name: &str, settings: &mut Settings) {
        if self.uid(name) != Ok(Some(user::uid())) {
            self.inheriting_users.insert(name.to_owned());
        } else if let Ok(Some(User { dir, .. })) = self.user(name) {
            settings.process.directory =
                settings.process.directory.take().or_else(|| dir.is_dir().then(|| dir.clone()));
            let own = [("HOME", dir.to_string_lossy().into_owned()), ("LOGNAME", name.into()), ("USER", name.into())];
            for (name, value) in own {
                settings.process.env.entry(name.into()).or_insert(Secret::Text(value));
            }
        }
    }

    /// Adds to the table's `secret_variables` those that a job names, or that one of the `broken` files may name.
    pub fn collect_secrets(&mut self, loaded: &mut Loaded, jobs: &[MergedJob], broken: &BTreeSet<Arc<Path>>) {
        let Table { jobs: table_jobs, defaults, secret_variables, .. } = &mut loaded.table;
        let all = table_jobs.iter().map(|job| &**job).chain(jobs.iter().map(|merged| &merged.job));
        let settings = all.map(|job| &job.settings).chain([&*defaults]);
        secret_variables.extend(settings.flat_map(|settings| secrets::named_in(settings)).cloned());
        for file in broken {
            match secrets::possibly_named_in(file) {
                Ok(names) => secret_variables.extend(names.into_iter().filter(|name| std::env::var_os(name).is_some())),
                Err(_) if self.inheriting_users.is_empty() => {}
                Err(error) => {
                    let text = format!(
                        "other users' jobs get none of the daemon's variables, since this may name any as a secret and cannot be read: {error}; fix or remove it"
                    );
                    loaded.problems.push(Problem::error(file.clone(), text));
                    self.inherited.clear();
                }
            }
        }
    }

    /// Gives other users' jobs the daemon's variables, except the secrets. Call it after all crontabs have been read,
    /// since their keys can name secrets.
    pub fn inherit_env(&self, table: &Table, jobs: &mut [MergedJob]) {
        if self.inheriting_users.is_empty() {
            return;
        }
        let inheritable: Vec<&String> =
            self.inherited.iter().filter(|name| !table.secret_variables.contains(*name)).collect();
        // Jobs that shared their settings still share them afterwards. The key is the address of the old settings, so
        // the value keeps those alive: otherwise the address could be reused.
        let mut cache = HashMap::new();
        for MergedJob { job, .. } in jobs {
            if !job.process.fresh_env
                && job.process.user.as_ref().is_some_and(|user| self.inheriting_users.contains(user))
            {
                let (_, new) = cache.entry(Arc::as_ptr(&job.settings)).or_insert_with(|| {
                    let mut settings = Settings::clone(&job.settings);
                    for name in &inheritable {
                        settings.process.env.entry((*name).clone()).or_insert_with(|| Secret::Env((*name).clone()));
                    }
                    (job.settings.clone(), Arc::new(settings))
                });
                job.settings = new.clone();
            }
        }
    }
}

/// The variables that PAM would set. As in PAM, an invalid line is ignored. The files can change `PATH`, but none of the
/// other variables that cron sets itself.
fn login_variables() -> BTreeMap<String, Secret> {
    let mut variables = BTreeMap::from([("PATH".to_owned(), Secret::Text(DEFAULT_PATH.into()))]);
    for path in PAM_ENV_FILES {
        let bytes = fd::open_read(path.as_ref()).and_then(|file| read_limited(file, 1 << 20)).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        for (name, value) in text.lines().filter_map(|line| env_file::parse(line).ok()).flatten() {
            if !["HOME", "LOGNAME", "USER", "SHELL"].contains(&name.as_str()) && !value.contains('\0') {
                variables.insert(name, Secret::Text(value));
            }
        }
    }
    variables
}

//! Which table a command is about, and which daemon.

use std::cell::Cell;
use std::path::{Path, PathBuf, absolute};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::print;
use crate::control::{self, Client, Frame, PUBLIC_SOCKET, Reply, Request};
use crate::model::{Dialect, Health, Job, Name, Sources, Status, Table, Unready, UnreadyCause, Viewer, unknown_job};
use crate::state::{LastTable, StateDir};
use crate::sys::user;
use crate::table::{self, InvalidTable, Loaded, StoreVariable};
use crate::{loader, status};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Table")]
pub struct TableArgs {
    /// The TOML table [default: /etc/solocron/solocron.toml, or ~/.config/solocron/solocron.toml]
    #[arg(short, long, env = "SOLOCRON_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Add the jobs of a crontab; may be repeated
    #[arg(long, value_name = "FILE")]
    pub crontab: Vec<PathBuf>,
    /// The crontab dialect [default: user, or system under /etc]
    #[arg(long, ignore_case = true)]
    pub dialect: Option<Dialect>,
    /// Add the host's crontabs: /etc/crontab, /etc/cron.d and the users'
    #[arg(long)]
    pub system: bool,
    /// Set when root's daemon runs the command for this user.
    #[arg(skip)]
    pub viewer: Option<Viewer>,
}

impl TableArgs {
    pub fn is_given(&self) -> bool {
        self.names_files() || self.system
    }

    pub fn names_files(&self) -> bool {
        self.config.is_some() || !self.crontab.is_empty()
    }

    /// The sources that these arguments name. If only crontabs are named, the default table is not added.
    pub fn sources(&self) -> Result<Sources> {
        let use_default = self.config.is_none() && (self.system || self.crontab.is_empty());
        Ok(Sources {
            config: if use_default {
                Some(table::default_path())
            } else {
                self.config.as_ref().map(absolute).transpose()?
            },
            config_is_default: use_default,
            crontabs: self.crontab.iter().map(absolute).collect::<Result<_, _>>()?,
            dialect: self.dialect,
            system: self.system,
            ..Sources::default()
        })
    }
}

pub struct Context {
    pub state: StateDir,
    pub sources: Sources,
    /// The socket of a running daemon that runs this table.
    socket: Option<PathBuf>,
    /// The user whose jobs alone the command may show.
    pub viewer: Option<Viewer>,
    /// A table that has been loaded to find a job, and that the command has yet to use.
    unused_table: Cell<Option<Loaded>>,
}

pub const LACKS_DAEMONS_STORE: &str =
    "the daemon had SOLOCRON_LOCK_STORE and this shell does not; set it and SOLOCRON_FLEET as the daemon had them";

impl Context {
    /// Chooses the first of these: the table that is named, the running daemon's, the default, and the one last run from
    /// the state folder.
    pub fn new(state: StateDir, args: &TableArgs) -> Result<Self> {
        state.verify()?;
        let named = args.sources()?;
        let own_socket = Some(control::socket_path(&state)).filter(|socket| is_listening(socket));
        let last = last_sources(&state, own_socket.as_deref())?;
        let roots_socket = || if state.is_default && user::uid() != 0 { reach_roots_daemon() } else { None };
        let (sources, socket) = if args.is_given() {
            match last {
                Some(running) if own_socket.is_some() && is_part_of(&named, &running) => (running, own_socket),
                // A user cannot read the host's crontabs, and so means their own jobs among them.
                _ if !args.names_files() => (named, roots_socket()),
                _ => (named, None),
            }
        } else if own_socket.is_some() {
            (last.unwrap_or(named), own_socket)
        } else if table::default_path().exists() && !last.as_ref().is_some_and(|last| last.config_is_default) {
            (named, None)
        } else if let Some(last) = last {
            // If this is the default table, it comes with the crontabs that the last daemon ran beside it.
            (last, None)
        } else {
            // A user with no table of their own means their jobs in root's.
            (named, roots_socket())
        };
        Ok(Self { state, sources, socket, viewer: args.viewer.clone(), unused_table: Cell::default() })
    }

    /// Whether the command is about this user's jobs in root's daemon.
    pub fn uses_roots_daemon(&self) -> bool {
        self.socket.as_deref() == Some(Path::new(PUBLIC_SOCKET))
    }

    /// A connection to the daemon, if one runs this table.
    pub fn daemon(&self) -> Result<Option<Client>> {
        self.socket.as_deref().map_or(Ok(None), Client::connect)
    }

    /// Whether this user's own daemon is there, and does not answer promptly.
    pub fn has_silent_daemon(&self) -> Result<bool> {
        let is_own = self.socket.as_ref().is_some_and(|socket| *socket == control::socket_path(&self.state));
        Ok(is_own && self.daemon()?.is_some_and(|daemon| !daemon.is_responsive()))
    }

    /// A connection to the state folder's daemon, whichever table it runs.
    pub fn any_daemon(&self) -> Result<Option<Client>> {
        Client::connect(&control::socket_path(&self.state))
    }

    /// The daemon's health, or None with no daemon.
    pub fn health(&self) -> Result<Option<Health>> {
        let Some(daemon) = self.daemon()? else { return Ok(None) };
        let health = status::from_daemon(&daemon, &Request::Health)?.daemon;
        Ok(Some(match &self.viewer {
            Some(viewer) => health.for_other_user(&viewer.crontab),
            None => health,
        }))
    }

    /// Why the daemon is not ready, if it is not.
    pub fn unready(&self) -> Result<Vec<Unready>> {
        let causes = self.health()?.unwrap_or_default().into_unready();
        if causes.iter().any(|it| it.cause == UnreadyCause::Starting)
            && let Some(daemon) = self.daemon()?
        {
            return Ok(status::from_daemon(&daemon, &Request::Readiness)?.daemon.into_unready());
        }
        Ok(causes)
    }

    /// The status of one job or of all: from the daemon, or with none from the state folder.
    pub fn status(&self, name: Option<&Name>) -> Result<Status> {
        match self.daemon()? {
            Some(daemon) => status::from_daemon(&daemon, &Request::Status { job: name.cloned() }),
            None => status::from_state_folder(&self.state, self.load(), name),
        }
    }

    pub fn load(&self) -> Loaded {
        self.visible_part(self.unused_table.take().unwrap_or_else(|| loader::load(&self.sources)))
    }

    /// The same for a command that may need the table again. The next [`Self::load`] gets the same table.
    pub fn load_and_keep(&self) -> Loaded {
        self.visible_part(self.with_loaded(Loaded::clone))
    }

    /// Looks at every user's jobs. The next [`Self::load`] gets the same table.
    pub fn with_whole_table<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        self.with_loaded(|loaded| look(&loaded.table))
    }

    fn with_loaded<T>(&self, look: impl FnOnce(&Loaded) -> T) -> T {
        let loaded = self.unused_table.take().unwrap_or_else(|| loader::load(&self.sources));
        let result = look(&loaded);
        self.unused_table.set(Some(loaded));
        result
    }

    pub fn visible_part(&self, mut loaded: Loaded) -> Loaded {
        let Some(viewer) = &self.viewer else { return loaded };
        loaded.table.jobs.retain(|job| viewer.owns(job));
        loaded.problems.retain(|problem| *problem.file == *viewer.crontab);
        loaded.failed.retain(|file| **file == *viewer.crontab);
        // The daemon runs users' crontabs even while root's table has an error.
        Loaded { rejected: false, ..loaded }
    }

    /// The job named, or with no name all of them.
    pub fn jobs(&self, name: Option<&Name>) -> Result<Vec<Arc<Job>>> {
        select(&self.load(), name)
    }

    /// The same, for a command that acts on jobs without a daemon, and so needs the store that the daemon would use.
    pub fn jobs_with_store(&self, name: Option<&Name>) -> Result<(Table, Vec<Arc<Job>>)> {
        let loaded = self.load_with_store()?;
        let jobs = select(&loaded, name)?;
        Ok((loaded.table, jobs))
    }

    /// One such job, and the table that it is in.
    pub fn job_in_table_with_store(&self, name: &Name) -> Result<(Table, Arc<Job>)> {
        self.jobs_with_store(Some(name)).map(|(table, mut jobs)| (table, jobs.remove(0)))
    }

    /// Whether the daemon had its store from a variable that this process does not have.
    pub fn lacks_daemons_store(&self) -> bool {
        let had_store = LastTable::load(&self.state)
            .is_some_and(|last| last.store_in_env && is_part_of(&self.sources, &last.sources));
        had_store && !matches!(StoreVariable::read(), StoreVariable::Url | StoreVariable::Disabled)
    }

    /// Whether it is known, without loading the table, that nothing has a store.
    pub fn has_no_store(&self) -> bool {
        self.socket.is_some()
            && StoreVariable::read() != StoreVariable::Url
            && LastTable::load(&self.state).is_some_and(|last| last.has_no_store && last.sources == self.sources)
    }

    fn load_with_store(&self) -> Result<Loaded> {
        ensure!(!self.lacks_daemons_store(), "{LACKS_DAEMONS_STORE}, or set it to `none` to act on this host alone");
        let mut loaded = self.load();
        loaded.require_store();
        Ok(loaded)
    }
}

/// The socket of root's daemon. If that has stopped, this says so.
fn reach_roots_daemon() -> Option<PathBuf> {
    let socket = Path::new(PUBLIC_SOCKET);
    let is_running = is_listening(socket);
    if !is_running && socket.exists() {
        print::to_stderr("root's daemon is not running, and only it can tell of your crontab's jobs");
    }
    is_running.then(|| socket.to_owned())
}

fn is_listening(socket: &Path) -> bool {
    control::connect(socket).is_ok_and(|connection| connection.is_some())
}

/// The table that the state folder's daemon runs, or that the last one ran.
fn last_sources(state: &StateDir, socket: Option<&Path>) -> Result<Option<Sources>> {
    let mut sources = LastTable::load(state).map(|last| last.sources);
    // On a full disk the daemon could not write that file.
    if sources.is_none()
        && let Some(Ok(Some(daemon))) = socket.map(Client::connect)
    {
        daemon.ask(&Request::Sources, |frame| {
            if let Frame::Message(Reply::Sources(answer)) = frame {
                sources = Some(answer);
            }
        })?;
    }
    Ok(sources)
}

fn select(loaded: &Loaded, name: Option<&Name>) -> Result<Vec<Arc<Job>>> {
    if loaded.rejected {
        return Err(InvalidTable(loaded.problems.clone()).into());
    }
    let Some(name) = name else { return Ok(loaded.table.jobs.clone()) };
    match loaded.table.job(name) {
        Some(job) => Ok(vec![job.clone()]),
        // It may be in a file that has errors.
        None if !loaded.failed.is_empty() => Err(InvalidTable(loaded.problems.clone()).into()),
        None => Err(unknown_job(name, loaded.table.jobs.iter().map(|job| &job.name))),
    }
}

/// Whether the sources named are a daemon's own, or its main table.
fn is_part_of(named: &Sources, running: &Sources) -> bool {
    let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
    let crontabs = |sources: &Sources| sources.crontabs.iter().map(real).collect::<Vec<_>>();
    let same_config = named.config.as_ref().map(real) == running.config.as_ref().map(real);
    same_config
        && (!named.system || running.system)
        && (named.crontabs.is_empty() || crontabs(named) == crontabs(running))
}

// A doc comment here would replace the help of the commands that take it.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct JobOrAll {
    /// The job's name, or a unique part of its name or description
    pub job: Option<String>,
    /// Every job
    #[arg(long)]
    pub all: bool,
}

/// The path in a variable. Under another program's command line, this is the only way to name a table or state folder.
pub fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

//! Private Redis, MariaDB, MySQL and PostgreSQL servers on loopback, and a client that stands for a user's script.
#![allow(dead_code, reason = "the benchmark uses a part")]

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};

use solocron::sys::proc::Process;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, Row, raw_sql};

use crate::support::*;

pub const PASSWORD: &str = "hunter@2/x";
pub const PASSWORD_IN_URL: &str = "hunter%402%2Fx";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Redis,
    MariaDb,
    MySql,
    Postgres,
    /// PostgreSQL behind PgBouncer in transaction mode.
    PgBouncer,
}

use Kind::*;

fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let postgres = glob::glob("/usr/lib/postgresql/*/bin").unwrap().flatten();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]).chain(postgres);
    // MariaDB answers to `mysqld` too, by a link. Debian's links to `pg_wrapper` work only under their own names.
    folders
        .filter_map(|folder| folder.join(program).canonicalize().ok())
        .find(|real| (program != "mysqld" || real.ends_with(program)) && !real.ends_with("pg_wrapper"))
}

impl Kind {
    fn program(self) -> &'static str {
        match self {
            Redis => "redis-server",
            MariaDb => "mariadbd",
            MySql => "mysqld",
            Postgres | PgBouncer => "postgres",
        }
    }

    pub fn is_available(self) -> bool {
        let present = find(self.program()).is_some() && (self != PgBouncer || find("pgbouncer").is_some());
        // Debian has no MySQL, so `tests/run` cannot insist on it.
        if self == MySql && !present {
            eprintln!("skipped: this test needs MySQL's own mysqld on PATH");
            return false;
        }
        available(&format!("{self:?}"), present)
    }

    pub fn no_sync_options(self) -> &'static [&'static str] {
        self.pick(
            &["--appendonly", "yes", "--appendfsync", "no"][..],
            &["--innodb-flush-log-at-trx-commit=2", "--sync-binlog=0"],
            &["--fsync=off"],
        )
    }

    /// Chooses by the protocol spoken.
    pub fn pick<T>(self, redis: T, mysql: T, postgres: T) -> T {
        match self {
            Redis => redis,
            MariaDb | MySql => mysql,
            Postgres | PgBouncer => postgres,
        }
    }
}

/// An address that no other test, in this process or another, will use, even while its server is down.
pub fn new_address() -> SocketAddr {
    static PORT: AtomicU16 = AtomicU16::new(20_000);
    (Ipv4Addr::from(127 << 24 | 1 << 23 | std::process::id()), PORT.fetch_add(1, Ordering::Relaxed)).into()
}

pub struct Server {
    processes: Vec<Background>,
    pub kind: Kind,
    /// Where solocron connects.
    pub address: SocketAddr,
    /// The database's own address, which differs behind PgBouncer.
    direct: SocketAddr,
    /// More arguments, for the next start.
    pub options: Vec<String>,
    pub folder: Sandbox,
}

impl Server {
    /// A server that does not wait for the disk, so that a busy disk cannot fail a test.
    pub fn start(kind: Kind) -> Self {
        Self::with(kind, kind.no_sync_options())
    }

    /// A server with no data, which has not been started.
    pub fn prepare(kind: Kind, options: &[&str]) -> Self {
        let (address, folder) = (new_address(), Sandbox::new());
        let direct = if kind == PgBouncer { new_address() } else { address };
        let options = options.iter().map(|option| folder.fill(option)).collect();
        Self { processes: Vec::new(), kind, address, direct, options, folder }
    }

    /// A server with the database `app` and the user `app`, who may make tables in it.
    pub fn with(kind: Kind, options: &[&str]) -> Self {
        let mut server = Self::prepare(kind, options);
        server.make_data();
        server.launch();
        server.add_app();
        server
    }

    pub fn add_app(&self) {
        let setup = self.kind.pick(
            String::new(),
            format!(
                "CREATE DATABASE app; CREATE USER app IDENTIFIED BY '{PASSWORD}'; GRANT ALL ON app.* TO app"
            ),
            // SCRAM, which is slow in a debug build, has a test of its own.
            format!("SET password_encryption = md5; CREATE USER app PASSWORD '{PASSWORD}'; GRANT CREATE ON SCHEMA public TO app"),
        );
        self.ask_each(&setup);
    }

    /// Runs the statements, which `; ` separates, as the administrator.
    #[track_caller]
    pub fn ask_each(&self, statements: &str) {
        let mut admin = self.admin();
        statements.split_terminator("; ").for_each(|statement| drop(admin.ask(statement)));
    }

    /// PostgreSQL and PgBouncer refuse to run as root.
    pub fn command(&self, program: &str) -> Command {
        let path = find(program).expect("the program is installed");
        if solocron::sys::user::uid() != 0 || !matches!(self.kind, Postgres | PgBouncer) {
            // Redis acts on the name that it is called by, and is a link.
            let mut command = self.folder.program(path);
            if self.kind == Redis {
                std::os::unix::process::CommandExt::arg0(&mut command, program);
            }
            return command;
        }
        Ran::of(&mut self.folder.shell("chown -R 65534:65534 {dir}")).expect(0);
        let mut command = self.folder.program("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(path);
        command
    }

    fn mysql_options(&self) -> Vec<String> {
        let own = if self.kind == MySql {
            "--innodb-redo-log-capacity=8M --loose-mysqlx=0"
        } else {
            "--innodb-log-file-size=4M"
        };
        let user = if solocron::sys::user::uid() == 0 { "--user=root" } else { "" };
        let all =
            format!("--no-defaults --datadir={{dir}}/data --tmpdir={{dir}} --innodb-buffer-pool-size=16M {own} {user}");
        self.folder.fill(&all).split_whitespace().map(str::to_owned).collect()
    }

    /// Making a data folder is slow, so the first is kept for the others to copy.
    pub fn make_data(&self) {
        static TURN: Mutex<()> = Mutex::new(());
        let program = find(self.kind.program()).unwrap();
        let version = solocron::sys::stable_hash([format!("{program:?} {:?}", program.metadata().unwrap().modified())]);
        let (model, data) =
            (Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("store-{version:x}")), self.folder.path("data"));
        let copy = |from: &Path, to: &Path| {
            Ran::of(Command::new("cp").arg("-rT").arg("--preserve=mode").args([from, to])).expect(0)
        };
        let turn = TURN.lock();
        if model.exists() {
            drop(turn);
            return drop(copy(&model, &data));
        }
        let made = match self.kind {
            Redis => return std::fs::create_dir(data).unwrap(),
            MariaDb => Ran::of(self.command("mariadb-install-db").args(self.mysql_options()).args([
                "--auth-root-authentication-method=normal",
                "--skip-test-db",
                "--skip-name-resolve",
            ])),
            MySql => Ran::of(self.command("mysqld").args(self.mysql_options()).arg("--initialize-insecure")),
            Postgres | PgBouncer => Ran::of(
                self.command("initdb")
                    .args(
                        "-U postgres -E UTF8 --no-locale --no-sync --wal-segsize=1 --auth-local=trust --auth-host=md5"
                            .split(' '),
                    )
                    .arg(&data),
            ),
        };
        made.expect(0);
        let draft = model.with_extension(std::process::id().to_string());
        copy(&data, &draft);
        let _ = std::fs::rename(&draft, &model);
    }

    /// Starts the server, and waits until it answers.
    pub fn launch(&mut self) {
        let (host, port) = (self.direct.ip(), self.direct.port());
        let mut command = self.command(self.kind.program());
        let place = self.kind.pick(
            format!(
                "--bind {host} --port {port} --unixsocket {{dir}}/socket --dir {{dir}}/data --requirepass {PASSWORD}"
            ),
            format!(
                "--bind-address={host} --port={port} --socket={{dir}}/socket --pid-file={{dir}}/pid --skip-name-resolve"
            ),
            format!(
                "-D {{dir}}/data -h {host} -p {port} -k {{dir}} --shared_buffers=16MB --dynamic_shared_memory_type=mmap"
            ),
        );
        if matches!(self.kind, MariaDb | MySql) {
            command.args(self.mysql_options());
        }
        command.args(self.folder.fill(&place).split(' ')).args(&self.options);
        self.processes.push(self.folder.spawn(&mut command));
        if self.kind == PgBouncer {
            self.folder.write("users", &format!("\"app\" \"{PASSWORD}\"\n"));
            let (own_host, own_port) = (self.address.ip(), self.address.port());
            let settings = format!(
                "[databases]\npostgres = host={host} port={port}\n[pgbouncer]\nlisten_addr = {own_host}\nlisten_port = {own_port}\n\
                 unix_socket_dir =\nauth_type = md5\nauth_file = {{dir}}/users\npool_mode = transaction\nserver_login_retry = 1\n"
            );
            let settings = self.folder.write("pgbouncer.ini", &settings);
            self.processes.push(self.folder.spawn(self.command("pgbouncer").arg(settings)));
            self.processes[1].await_output("process up");
        }
        eventually("the server to answer", || {
            assert!(self.processes[0].child.try_wait().unwrap().is_none(), "the server exited");
            self.try_admin().is_some()
        });
    }

    /// Restarts the server with `cert.pem`, which is for its IP address and signed by `ca.pem`. `other.pem` is another
    /// authority. Returns the address at which Redis speaks TLS.
    pub fn enable_tls(&mut self) -> SocketAddr {
        let secure = new_address();
        let new_key = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let certificates = format!(
            "{new_key} -subj /CN=ca -keyout ca.key -out ca.pem && {new_key} -subj /CN=other -keyout other.key -out other.pem && \
         {new_key} -subj /CN=store -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
         -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{}",
            secure.ip()
        );
        Ran::of(&mut self.folder.shell(&certificates)).expect(0);
        let options = self.kind.pick(
        format!("--tls-port {} --tls-cert-file {{dir}}/cert.pem --tls-key-file {{dir}}/key.pem --tls-ca-cert-file {{dir}}/ca.pem", secure.port()),
        "--ssl-cert={dir}/cert.pem --ssl-key={dir}/key.pem --require-secure-transport=ON".into(),
        "--ssl=on --ssl_cert_file={dir}/cert.pem --ssl_key_file={dir}/key.pem".into(),
    );
        self.options.extend(self.folder.fill(&options).split(' ').map(str::to_owned));
        self.crash();
        self.launch();
        secure
    }

    /// Ends the server with no chance to save anything.
    pub fn crash(&mut self) {
        for (position, mut process) in self.processes.drain(..).enumerate().rev() {
            // PostgreSQL's immediate shutdown is a crash that leaves no shared memory behind.
            let is_postgres = position == 0 && self.kind.pick(false, false, true);
            process.signal(if is_postgres { Signal::SIGQUIT } else { Signal::SIGKILL });
            process.wait();
        }
    }

    /// Signals all of the server's processes, parents first.
    pub fn signal(&self, which: Signal) {
        for process in &self.processes {
            process.signal(which);
            Process::descendants(process.pid(), &[]).iter().for_each(|child| signal(child.id.pid, which));
        }
    }

    pub fn log(&self) -> String {
        self.processes[0].output()
    }

    pub fn url(&self) -> String {
        self.url_at(self.address)
    }

    pub fn url_at(&self, address: SocketAddr) -> String {
        self.kind.pick(
            format!("redis://:{PASSWORD_IN_URL}@{address}"),
            format!("mysql://app:{PASSWORD_IN_URL}@{address}/app?ssl-mode=disabled"),
            format!("postgres://app:{PASSWORD_IN_URL}@{address}/postgres"),
        )
    }

    /// The administrator's way in, by the Unix socket.
    pub fn socket_url(&self) -> String {
        self.folder.fill(&self.kind.pick(
            format!("redis+unix://{{dir}}/socket?pass={PASSWORD_IN_URL}"),
            "mysql://root@localhost/mysql?socket={dir}/socket&ssl-mode=disabled".into(),
            format!("postgres:///postgres?host={{dir}}&port={}&user=postgres", self.direct.port()),
        ))
    }

    fn try_admin(&self) -> Option<Client> {
        let (url, runtime) =
            (self.socket_url(), tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
        let session = match self.kind {
            Redis => Session::Redis(Box::new(redis::Client::open(url).unwrap().get_connection().ok()?)),
            MariaDb | MySql => Session::MySql(runtime.block_on(MySqlConnection::connect(&url)).ok()?),
            Postgres | PgBouncer => Session::Postgres(runtime.block_on(PgConnection::connect(&url)).ok()?),
        };
        Some(Client { session, runtime })
    }

    pub fn admin(&self) -> Client {
        until("a connection to the server", || self.try_admin())
    }

    /// Ends every session of solocron's.
    pub fn kill_connections(&self) {
        let mut admin = self.admin();
        let found = admin.ask(self.kind.pick(
            "CLIENT KILL TYPE normal",
            "SELECT id FROM information_schema.processlist WHERE user = 'app'",
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'",
        ));
        for id in found.iter().filter(|_| matches!(self.kind, MariaDb | MySql)) {
            let _ = admin.try_ask(&format!("KILL {id}"));
        }
    }

    /// The value of one of solocron's records.
    pub fn record(&self, name: &str) -> Option<Value> {
        let found = self.admin().try_ask(&self.kind.pick(
            format!("HGET solocron:{{locks}} {name}"),
            format!("SELECT value FROM app.solocron_locks WHERE name = '{name}'"),
            format!("SELECT convert_from(value, 'UTF8') FROM solocron_locks WHERE name = '{name}'"),
        ));
        serde_json::from_str(found.ok()?.first()?).ok()
    }

    /// Writes a record that has no blanks, quotes or backslashes but JSON's own.
    pub fn put_record(&self, name: &str, value: &str, keep_until: i64) {
        let statements = match self.kind {
            Redis => format!(
                "HSET solocron:{{locks}} {name} {value}; ZADD solocron:{{locks}}:keep_until {keep_until} {name}"
            ),
            _ => format!(
                "DELETE FROM {0} WHERE name = '{name}'; INSERT INTO {0} VALUES ('{name}', '{value}', {keep_until})",
                self.kind.pick("", "app.solocron_locks", "solocron_locks")
            ),
        };
        self.ask_each(&statements);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.processes.iter().for_each(|process| eprintln!("--- server\n{}", process.output()));
        }
        self.signal(Signal::SIGCONT);
        self.crash();
    }
}

pub struct Client {
    session: Session,
    runtime: tokio::runtime::Runtime,
}

enum Session {
    Redis(Box<redis::Connection>),
    MySql(MySqlConnection),
    Postgres(PgConnection),
}

impl Client {
    /// The first column of each row, or Redis's answer if it has one.
    #[track_caller]
    pub fn ask(&mut self, text: &str) -> Vec<String> {
        self.try_ask(text).expect(text)
    }

    pub fn try_ask(&mut self, text: &str) -> anyhow::Result<Vec<String>> {
        let sql = raw_sql(AssertSqlSafe(text));
        let first: Vec<Option<String>> = match &mut self.session {
            Session::Redis(redis) => vec![redis::Cmd::new().arg(Vec::from_iter(text.split(' '))).query(redis)?],
            Session::MySql(mysql) => {
                self.runtime.block_on(sql.fetch_all(mysql))?.iter().map(|row| row.get_unchecked(0)).collect()
            }
            Session::Postgres(postgres) => {
                self.runtime.block_on(sql.fetch_all(postgres))?.iter().map(|row| row.get_unchecked(0)).collect()
            }
        };
        Ok(first.into_iter().flatten().collect())
    }
}

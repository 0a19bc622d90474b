//! A primary with a real replica, and failovers between them: Redis with a Sentinel, MariaDB with its binary log, and
//! PostgreSQL with streaming replication.

use std::net::SocketAddr;

use crate::*;

/// The name under which the Sentinels know the primary.
pub const SERVICE: &str = "shop";

pub struct Sentinel {
    _process: Background,
    pub address: SocketAddr,
    folder: Sandbox,
}

impl Sentinel {
    /// It fails over only when it is told to, so that a busy machine cannot cause a failover. `settings` are more lines
    /// for its configuration.
    pub fn watching(primary: SocketAddr, settings: &str) -> Self {
        let (address, folder) = (new_address(), Sandbox::new());
        let (ip, port) = (address.ip(), address.port());
        let configuration = format!(
            "bind {ip}\nport {port}\nunixsocket {{dir}}/socket\ndir {{dir}}\nsentinel announce-ip {ip}\n\
             sentinel monitor {SERVICE} {} {} 1\nsentinel auth-pass {SERVICE} {PASSWORD}\n\
             sentinel down-after-milliseconds {SERVICE} 3600000\n{settings}\n",
            primary.ip(),
            primary.port()
        );
        let file = folder.write("sentinel.conf", &configuration);
        let process = folder.spawn(folder.program("redis-server").arg(file).arg("--sentinel"));
        process.await_output("+monitor");
        Self { _process: process, address, folder }
    }

    /// Its answer, or its error, with a blank between the values.
    pub fn ask(&self, command: &str) -> String {
        let answer = Ran::of(&mut self.folder.shell(&format!("redis-cli -s socket {command}"))).stdout;
        answer.trim().replace('\n', " ")
    }

    /// Has it promote the replica, and waits until it names that one.
    pub fn fail_over_to(&self, replica: SocketAddr) {
        // It refuses until it has found the replica, and has finished the previous failover.
        eventually("the Sentinel to begin a failover", || self.ask(&format!("SENTINEL FAILOVER {SERVICE}")) == "OK");
        eventually("the Sentinel to name the new primary", || {
            self.ask(&format!("SENTINEL GET-MASTER-ADDR-BY-NAME {SERVICE}")).replace(' ', ":") == replica.to_string()
        });
    }
}

/// Two servers that take turns as the primary, behind one URL. The kind is `Redis`, `MariaDb` or `Postgres`.
pub struct Replicated {
    pub primary: Server,
    /// From [`Self::promote`] until [`Self::rebuild_replica`], this is the old primary.
    pub replica: Server,
    pub sentinel: Option<Sentinel>,
    url: String,
    is_synchronous: bool,
}

impl Replicated {
    /// Replication is asynchronous, so a failover may lose the last writes.
    pub fn start(kind: Kind) -> Self {
        let [mut primary, replica] = [(); 2].map(|()| member(kind));
        primary.make_data();
        primary.launch();
        primary.add_app();
        primary.ask_each(kind.pick("", "CREATE USER copier; GRANT REPLICATION SLAVE ON *.* TO copier", ""));
        let both = format!("{},{}", primary.address, replica.address);
        let url = primary.url().replace(&primary.address.to_string(), &both);
        let mut pair = Self { primary, replica, sentinel: None, url, is_synchronous: false };
        pair.rebuild_replica();
        if kind == Kind::Redis {
            // It is started last, so that its first look at the primary finds the replica.
            let sentinel = Sentinel::watching(pair.primary.address, "");
            pair.url = format!("redis+sentinel://:{PASSWORD_IN_URL}@{}/{SERVICE}", sentinel.address);
            pair.sentinel = Some(sentinel);
        }
        pair
    }

    /// An SQL primary confirms a commit only once the replica has it. Redis has no such mode.
    pub fn synchronous(kind: Kind) -> Self {
        let mut pair = Self::start(kind);
        pair.is_synchronous = true;
        pair.make_synchronous();
        pair
    }

    /// The URL for hosts, which stays the same through failovers.
    pub fn url(&self) -> String {
        self.url.clone()
    }

    /// Crashes the primary, promotes the replica, and gives it a replica of its own for the next failover.
    pub fn fail_over(&mut self) {
        self.primary.crash();
        self.promote();
        self.rebuild_replica();
    }

    /// Crashes the primary, starts it again, and waits until the replica follows it as before.
    pub fn restart(&mut self) {
        self.primary.crash();
        self.primary.launch();
        // By itself, MariaDB's replica would try again only after a minute.
        self.replica.ask_each(self.primary.kind.pick("", "STOP SLAVE; START SLAVE", ""));
        if self.is_synchronous {
            self.make_synchronous();
        }
        self.await_caught_up();
    }

    /// Makes the replica the primary, with all that it has received. The old primary is left as it is.
    pub fn promote(&mut self) {
        let replica = &self.replica;
        match (&self.sentinel, replica.kind) {
            (Some(sentinel), _) => sentinel.fail_over_to(replica.address),
            (None, Kind::MariaDb) => {
                replica.ask_each("STOP SLAVE IO_THREAD");
                let status =
                    Ran::of(&mut replica.folder.shell(r"mariadb --no-defaults -S socket -e 'SHOW SLAVE STATUS\G'"));
                let status = status.expect(0).stdout;
                let received = status.lines().find_map(|line| line.trim().strip_prefix("Gtid_IO_Pos: "));
                self.await_position(received.expect(&status));
                replica.ask_each("STOP SLAVE; RESET SLAVE ALL; SET GLOBAL read_only = 0");
            }
            (None, _) => {
                // It has a copy of the primary's settings, and no replica to wait for yet.
                replica.ask_each("ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()");
                assert_eq!(replica.admin().ask("SELECT pg_promote(true, 90)::text"), ["true"]);
            }
        }
        std::mem::swap(&mut self.primary, &mut self.replica);
    }

    /// Replaces the replica's data with a copy of the primary's, and waits until it has caught up.
    pub fn rebuild_replica(&mut self) {
        let (primary, replica) = (&self.primary, &mut self.replica);
        let (kind, ip, port) = (primary.kind, primary.address.ip(), primary.address.port());
        replica.crash();
        let _ = std::fs::remove_dir_all(replica.folder.path("data"));
        if kind == Kind::Postgres {
            let copy = format!("-h {} -p {port} -U postgres -D data -R -c fast -N", primary.folder.root().display());
            Ran::of(replica.command("pg_basebackup").args(copy.split(' '))).expect(0);
        } else {
            replica.make_data();
        }
        // It must not pass for a primary even for a moment.
        let as_replica = kind.pick(
            format!("--replicaof {ip} {port}"),
            // With its old id, MariaDB would skip what it wrote as the primary.
            format!("--read-only --server-id={}", new_address().port()),
            String::new(),
        );
        let usual_options = replica.options.len();
        replica.options.extend(as_replica.split_whitespace().map(str::to_owned));
        replica.launch();
        replica.options.truncate(usual_options);
        if kind == Kind::MariaDb {
            // Each server logs what it has copied too, so the primary's log has everything since the first start.
            replica.ask_each(&format!(
                "CHANGE MASTER TO MASTER_HOST = '{ip}', MASTER_PORT = {port}, MASTER_USER = 'copier', \
                 MASTER_USE_GTID = slave_pos; START SLAVE"
            ));
        }
        self.await_caught_up();
        if self.is_synchronous {
            self.make_synchronous();
        }
    }

    /// Waits until the replica has applied all that the primary has now.
    pub fn await_caught_up(&self) {
        let kind = self.primary.kind;
        let position = match kind {
            Kind::Redis => {
                eventually("the replica's link", || replication_field(&self.replica, "master_link_status") == "up");
                replication_field(&self.primary, "master_repl_offset")
            }
            Kind::MariaDb => self.primary.admin().ask("SELECT @@gtid_binlog_pos").remove(0),
            _ => self.primary.admin().ask("SELECT pg_current_wal_flush_lsn()").remove(0),
        };
        self.await_position(&position);
    }

    fn await_position(&self, position: &str) {
        let mut admin = self.replica.admin();
        let offset = |text: &str| text.parse::<i64>().unwrap();
        eventually("the replica to catch up", || match self.replica.kind {
            Kind::Redis => offset(&replication_field(&self.replica, "slave_repl_offset")) >= offset(position),
            Kind::MariaDb => admin.ask(&format!("SELECT MASTER_GTID_WAIT('{position}', 1)")) == ["0"],
            _ => admin.ask(&format!("SELECT pg_last_wal_replay_lsn() >= '{position}'")) == ["t"],
        });
    }

    fn make_synchronous(&self) {
        let (enable, is_enabled) = match self.primary.kind {
            Kind::Redis => return,
            Kind::MariaDb => (
                "SET GLOBAL rpl_semi_sync_master_enabled = 1",
                "SELECT 1 FROM information_schema.global_status \
                 WHERE variable_name = 'RPL_SEMI_SYNC_MASTER_STATUS' AND variable_value = 'ON'",
            ),
            _ => (
                "ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()",
                "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'",
            ),
        };
        self.primary.ask_each(enable);
        eventually("synchronous replication", || !self.primary.admin().ask(is_enabled).is_empty());
        self.await_caught_up();
    }
}

/// A server that can be the primary or the replica.
fn member(kind: Kind) -> Server {
    let mut server = Server::prepare(kind, kind.no_sync_options());
    let ip = server.address.ip();
    let options = kind.pick(
        format!("--masterauth {PASSWORD} --replica-announce-ip {ip} --repl-diskless-sync-delay 0"),
        "--log-bin=binlog --log-slave-updates --relay-log=relay --rpl-semi-sync-slave-enabled \
         --rpl-semi-sync-master-wait-point=AFTER_SYNC --rpl-semi-sync-master-timeout=3600000"
            .into(),
        "--wal_keep_size=64MB --wal_retrieve_retry_interval=200ms".into(),
    );
    server.options.extend(options.split(' ').map(str::to_owned));
    server
}

fn replication_field(redis: &Server, name: &str) -> String {
    let info = redis.admin().ask("INFO replication").remove(0);
    redis::InfoDict::new(&info).get(name).unwrap_or_default()
}

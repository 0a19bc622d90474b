//! The kinds of lock store, and the URL schemes that name them.

#[derive(Clone, Copy, PartialEq)]
pub enum StoreKind {
    Redis,
    MySql,
    Postgres,
}

/// What the start of a store's URL says. Frameworks have many names for each of these.
#[derive(Clone, Copy, PartialEq)]
pub enum StoreScheme {
    Redis { has_tls: bool },
    RedisSentinel { has_tls: bool },
    RedisSocket,
    MySql,
    Postgres,
}

impl StoreScheme {
    /// The usual schemes, for a message.
    pub const USUAL: &str = "postgres://, mysql://, redis://, rediss:// or redis+sentinel://";

    /// The scheme of a URL, and what follows its `://`.
    pub fn split(url: &str) -> Option<(Self, &str)> {
        let (name, rest) = url.split_once("://")?;
        Some((Self::named(&name.to_ascii_lowercase().replace('_', "-"))?, rest))
    }

    fn named(name: &str) -> Option<Self> {
        if let Some(name) = name.strip_prefix("jdbc:") {
            // With `loadbalance`, the other mode, every host takes writes.
            let without_mode =
                [":replication", ":sequential", ":failover"].iter().find_map(|mode| name.strip_suffix(mode));
            return Self::sql(without_mode.unwrap_or(name));
        }
        match &*name.replace("valkey", "redis").replace('-', "+") {
            "redis" => Some(Self::Redis { has_tls: false }),
            "rediss" => Some(Self::Redis { has_tls: true }),
            "redis+sentinel" => Some(Self::RedisSentinel { has_tls: false }),
            "rediss+sentinel" => Some(Self::RedisSentinel { has_tls: true }),
            "redis+unix" | "redis+socket" | "unix" => Some(Self::RedisSocket),
            _ => Self::sql(name),
        }
    }

    /// The `+driver` of SQLAlchemy and others says nothing about the server.
    fn sql(name: &str) -> Option<Self> {
        let (server, driver) = name.split_once('+').unwrap_or((name, ""));
        // These are ways to reach a server. To ignore one would be to connect to another, or with less protection.
        let is_transport = ["ssl", "tls", "ssh", "srv", "unix"].iter().any(|word| driver.contains(word));
        match server {
            _ if is_transport || !driver.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-') => None,
            "mysql" | "mariadb" | "mysql2" | "trilogy" | "mysqli" | "pdo-mysql" | "mysqlgis" | "mysql-connector"
            | "mysql2rgeo" | "mysql2spatial" => Some(Self::MySql),
            "postgres" | "postgresql" | "pgsql" | "psql" | "pdo-pgsql" | "postgis" | "timescale" | "timescalegis"
            | "timescaledb" => Some(Self::Postgres),
            _ => None,
        }
    }

    pub fn kind(self) -> StoreKind {
        match self {
            Self::Redis { .. } | Self::RedisSentinel { .. } | Self::RedisSocket => StoreKind::Redis,
            Self::MySql => StoreKind::MySql,
            Self::Postgres => StoreKind::Postgres,
        }
    }
}

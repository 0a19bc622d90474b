//! Parses a store's URL, and describes it without its credentials.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::endpoint::Endpoint;
use super::libpq;
use super::redis_url::{self, Service};
use super::security::{Security, TlsMode};
use super::url_parts::{HostAndPort, UrlParts, set_login};
use crate::model::{Secret, StoreKind, StoreScheme};
use crate::table::secrets;

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A checked URL of a store. Its `Display` has no credentials, and stays the same through a failover.
#[derive(Clone)]
pub struct Address {
    pub kind: StoreKind,
    /// The servers of which one is the primary, or with a `service` the Sentinels. Never empty.
    pub endpoints: Vec<Endpoint>,
    pub service: Option<Service>,
    /// How long each host has to answer, if the primary has to be found.
    pub connect_timeout: Duration,
}

impl Address {
    pub fn of(secret: &Secret) -> Result<Self> {
        let text = secrets::reveal(secret).context("cannot get the store's URL")?;
        let parts = UrlParts::of(text.trim())?;
        let scheme = parts.scheme;
        let in_variable = || libpq::variable("PGCONNECT_TIMEOUT").filter(|_| scheme == StoreScheme::Postgres);
        let timeout = parts.parameters.get("connect_timeout").map(str::to_owned).or_else(in_variable);
        let (endpoints, service) = match scheme {
            StoreScheme::Redis { .. } | StoreScheme::RedisSocket => (vec![redis_url::server(parts)?], None),
            StoreScheme::RedisSentinel { .. } => {
                let (sentinels, service) = redis_url::sentinels(parts)?;
                (sentinels, Some(service))
            }
            StoreScheme::MySql => (mysql_servers(parts)?, None),
            StoreScheme::Postgres => (libpq::servers(&parts)?, None),
        };
        let connect_timeout = match timeout {
            Some(seconds) if endpoints.len() > 1 || service.is_some() => parse_connect_timeout(&seconds)?,
            _ => DEFAULT_CONNECT_TIMEOUT,
        };
        Ok(Self { kind: scheme.kind(), endpoints, service, connect_timeout })
    }
}

/// As in libpq, zero or less means no limit.
fn parse_connect_timeout(seconds: &str) -> Result<Duration> {
    let seconds: i32 =
        seconds.trim().parse().context("`connect_timeout` or PGCONNECT_TIMEOUT is not valid; give whole seconds")?;
    Ok(if seconds > 0 { Duration::from_secs(seconds.unsigned_abs().into()) } else { Duration::MAX })
}

fn mysql_servers(mut parts: UrlParts) -> Result<Vec<Endpoint>> {
    parts.refuse_fragment()?;
    // JDBC has the login in parameters, which the driver does not read.
    let (user, password) = (parts.parameters.take(&["user"]), parts.parameters.take(&["password"]));
    let user = user.filter(|_| parts.base.username().is_empty());
    let password = password.filter(|_| parts.base.password().is_none());
    set_login(&mut parts.base, user.as_deref(), password.as_deref());
    let socket = parts.parameters.take(&["socket", "unix_socket", "socketPath", "localSocket"]);
    ensure!(socket.is_none() || parts.hosts.len() == 1, "the store's URL has a socket and several hosts; remove one");

    let (security, mut parameters) = Security::from_parameters(&parts.parameters)?;
    let mode_name = match security.mode() {
        TlsMode::Disabled => "disabled",
        TlsMode::Preferred => "preferred",
        TlsMode::Required => "required",
        TlsMode::Verified => "verify_identity",
    };
    parameters.set("sslmode", mode_name);
    let server_at = |host: &HostAndPort| {
        let (url, place) = if host.host.is_empty() || host.is_socket() {
            let is_clear = host.is_socket() || (parts.hosts.len() == 1 && host.port.is_none());
            ensure!(is_clear, "the store's URL lacks a host; give it");
            (parts.base.clone(), "localhost".to_owned())
        } else {
            (host.put_in(&parts.base)?, host.to_string())
        };
        let mut parameters = parameters.clone();
        let socket = socket.clone().or_else(|| host.is_socket().then(|| host.host.clone()));
        if let Some(socket) = &socket {
            parameters.set("socket", socket);
        }
        Endpoint::new(url, socket.unwrap_or(place), parameters, &security, security.mode())
    };
    parts.hosts.iter().map(server_at).collect()
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.kind {
            StoreKind::Redis => "Redis",
            StoreKind::MySql => "MySQL",
            StoreKind::Postgres => "PostgreSQL",
        };
        let places: Vec<&str> = self.endpoints.iter().map(|endpoint| &*endpoint.place).collect();
        write!(f, "{kind} at {}", places.join(","))?;
        self.service.as_ref().map_or(Ok(()), |service| write!(f, "/{}", service.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label_or_error(url: &str) -> String {
        Address::of(&Secret::Text(url.into())).map_or_else(|error| format!("{error:#}"), |address| address.to_string())
    }

    #[test]
    fn a_store_is_named_by_its_kind_and_place() {
        for (url, label) in [
            (" REDIS://:hunter2@cache:6380/2\n", "Redis at cache:6380"),
            ("redis+unix:///run/redis.sock?pass=hunter2", "Redis at /run/redis.sock"),
            ("mariadb://app:hun@ter2@[::1]/app", "MySQL at [::1]"),
            ("postgresql://app:hunter2@/app?host=/run/postgresql", "PostgreSQL at /run/postgresql"),
            ("postgres://a:5432,[::1]:5433,%2Frun,b/app", "PostgreSQL at a:5432,[::1]:5433,/run,b"),
            ("postgres://ignored/app?host=a,::1&port=7", "PostgreSQL at a:7,[::1]:7"),
            ("postgres:///app?host=a:1&host=[::1]:2&host=b", "PostgreSQL at a:1,[::1]:2,b"),
            ("postgres:///app?host=/cloudsql/shop:europe:1", "PostgreSQL at /cloudsql/shop:europe:1"),
            ("postgres:///app?hostaddr=10.0.0.1,10.0.0.2&port=1,2", "PostgreSQL at 10.0.0.1:1,10.0.0.2:2"),
            ("jdbc:mariadb:sequential://a,b:3307/app?password=hunter2", "MySQL at a,b:3307"),
            ("redis+sentinel://:hunter2@a,[::1]:7/shop/2?sentinel_password=hunter2", "Redis at a:26379,[::1]:7/shop"),
            ("redis-sentinel://hunter2@a/2#shop", "Redis at a:26379/shop"),
        ] {
            assert_eq!(label_or_error(url), label);
        }
    }

    #[test]
    fn a_url_that_could_lead_to_the_wrong_server_is_refused() {
        for (url, cause) in [
            ("postgres:///app?host=a,b,c&port=1,2", "2 ports for 3 hosts"),
            ("postgres://a,b/app?hostaddr=10.0.0.1", "one IP address for each host"),
            ("postgres://a:1,b:hunter/app", "invalid port number"),
            ("postgres://a,b/app?connect_timeout=hunter", "whole seconds"),
            ("postgres+ssh://a/app", "no known kind"),
            ("mysql+ssl://a/app", "no known kind"),
            ("jdbc:mysql:loadbalance://a,b/app", "no known kind"),
            ("mysql://a,/app", "lacks a host"),
            ("mysql://app@:3306/app", "lacks a host"),
            ("mysql://a,b/app?socket=/run/socket", "a socket and several hosts"),
            ("redis://:hunter2@:6379/0", "no host"),
            ("redis://a,b", "redis+sentinel://"),
            ("unix://run/redis.sock", "redis+unix:///PATH"),
            ("redis+sentinel://a,b", "end it with /NAME"),
            ("redis+sentinel://a,/shop", "lacks the host"),
            ("redis+sentinel://a/shop/first", "DATABASE_NUMBER"),
            ("redis+sentinel://a/shop?ssl=true", "rediss+sentinel://"),
            ("redis+sentinel://a/shop?sentinel_username=cron", "add its sentinel_password"),
            ("redis+sentinel://a/0?sentinel_password=x#hunter2", "%23"),
        ] {
            let message = label_or_error(url);
            assert!(message.contains(cause) && !message.contains("hunter"), "{url}: {message}");
        }
    }

    #[test]
    fn the_hosts_authorities_are_loaded_only_to_verify_a_server_with_no_ssl_ca() {
        for (url, is_loaded) in [
            ("rediss://db", true),
            ("mysql://db/app?sslmode=verify_identity", true),
            ("valkeys+sentinel://db/shop", true),
            ("postgres://db/app?sslrootcert=system", true),
            ("postgres://db/app?sslmode=no-verify", false),
            ("redis://db", false),
            ("rediss://db#insecure", false),
            ("rediss://db?ssl-ca=/dev/null", false),
            ("mysql://db/app", false),
            ("mysql://db/app?sslmode=required", false),
            ("postgres://db/app?sslmode=verify-full&sslrootcert=/dev/null", false),
        ] {
            let address = Address::of(&Secret::Text(url.into())).unwrap();
            assert_eq!(address.endpoints[0].trusts_host_authorities, is_loaded, "{url}");
        }
    }

    #[test]
    fn a_password_that_is_not_escaped_is_refused_and_not_shown() {
        for password in ["4711/hunter", "4711#hunter", "4711?hunter", "hunter/4711", "x@hunter/4711", "hunter@/4711"] {
            let message = label_or_error(&format!("mysql://app:{password}@db/app"));
            assert!(message.contains("%40") && !message.contains("hunter") && !message.contains("4711"), "{message}");
        }
        assert!(!label_or_error("hunter:2@db").contains("hunter"));
    }
}

//! A store's URL, and what may be said of it.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use crate::model::Secret;

const ESCAPE: &str = "in a user name or password, write @ / ? # and % as %40 %2F %3F %23 and %25";

#[derive(Clone, Copy)]
pub enum Kind {
    Redis,
    MySql,
    Postgres,
}

/// Its `Display` has no credentials.
pub struct Address {
    pub kind: Kind,
    pub url: Url,
}

impl Address {
    pub fn of(secret: &Secret) -> Result<Self> {
        let text = secret.reveal().context("cannot get the store's URL")?;
        // libpq lets a URL for a Unix socket have a user and no host.
        let text = text.trim().replacen("@/", "@localhost/", 1);
        let url = Url::parse(&text).map_err(|error| anyhow!("the store's URL cannot be read ({error}); {ESCAPE}"))?;
        let kind = match url.scheme() {
            "redis" | "rediss" | "redis+unix" => Kind::Redis,
            "mysql" | "mariadb" => Kind::MySql,
            "postgres" | "postgresql" => Kind::Postgres,
            _ => {
                bail!("the store's URL is of no known kind; start it with redis://, rediss://, mysql:// or postgres://")
            }
        };
        // A password with one of those characters would be taken for the host, and so be looked up and logged.
        ensure!(!url[url::Position::BeforePath..].contains('@'), "the store's URL has an @ after its host; {ESCAPE}");
        Ok(Self { kind, url })
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        self.url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.kind {
            Kind::Redis => "Redis",
            Kind::MySql => "MySQL",
            Kind::Postgres => "PostgreSQL",
        };
        let place = match self.parameter("socket").or_else(|| self.parameter("host")) {
            Some(place) => place,
            None if self.url.scheme() == "redis+unix" => self.url.path().to_owned(),
            None => self.url[url::Position::BeforeHost..url::Position::AfterPort].to_owned(),
        };
        write!(f, "{kind} at {}", if place.is_empty() { "its default address" } else { &place })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said_of(url: &str) -> String {
        Address::of(&Secret::Text(url.into())).map_or_else(|error| format!("{error:#}"), |address| address.to_string())
    }

    #[test]
    fn a_store_is_named_by_its_kind_and_place() {
        for (url, label) in [
            (" REDIS://:hunter2@cache:6380/2\n", "Redis at cache:6380"),
            ("redis+unix:///run/redis.sock?pass=hunter2", "Redis at /run/redis.sock"),
            ("mariadb://app:hun@ter2@[::1]/app", "MySQL at [::1]"),
            ("postgresql://app:hunter2@/app?host=/run/postgresql", "PostgreSQL at /run/postgresql"),
        ] {
            assert_eq!(said_of(url), label);
        }
    }

    #[test]
    fn a_password_that_is_not_escaped_is_refused_and_not_shown() {
        for password in ["4711/hunter", "4711#hunter", "4711?hunter", "hunter/4711", "x@hunter/4711", "hunter@/4711"] {
            let said = said_of(&format!("mysql://app:{password}@db/app"));
            assert!(said.contains("%40") && !said.contains("hunter") && !said.contains("4711"), "{said}");
        }
        assert!(!said_of("hunter:2@db").contains("hunter"));
    }
}

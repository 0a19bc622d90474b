//! A store's URL, and what may be said of it.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use super::libpq;
use super::parameters::Parameters;
use super::tls::{Mode, Tls};
use crate::model::Secret;
use crate::table::secrets;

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
    /// With its parameters about security as the kind's driver spells them.
    pub url: Url,
}

impl Address {
    pub fn of(secret: &Secret) -> Result<Self> {
        let text = secrets::reveal(secret).context("cannot get the store's URL")?;
        let text = text.trim();
        let filled = with_localhost(text);
        let url = Url::parse(filled.as_deref().unwrap_or(text));
        let mut url = url.map_err(|error| anyhow!("the store's URL cannot be read ({error}); {ESCAPE}"))?;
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
        ensure!(
            url.fragment().is_none_or(|fragment| fragment == "insecure"),
            "the store's URL has a #, and what follows it would be ignored; write it as %23"
        );

        let given = Parameters::of(&url);
        let (mut tls, mut parameters) = Tls::from_parameters(&given)?;
        let mode = match kind {
            Kind::Redis => redis_mode(&url, &tls)?,
            Kind::MySql => tls.mode(),
            Kind::Postgres => {
                libpq::add_security(&mut tls, &given)?;
                let host = url.host_str().filter(|host| filled.is_none() && !host.is_empty());
                let is_socket = libpq::add_place(&mut parameters, host, url.port())?;
                // PostgreSQL has no TLS on a Unix socket, and libpq asks for none there, whatever the mode.
                if is_socket { Mode::Disabled } else { tls.mode() }
            }
        };
        if mode != Mode::Disabled {
            tls.add_files_to(&mut parameters)?;
        }
        if let Some(name) = mode_name(kind, mode) {
            parameters.set("sslmode", name);
        }
        url.query_pairs_mut().clear().extend_pairs(parameters.0);
        Ok(Self { kind, url })
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        Parameters::of(&self.url).get(name).map(str::to_owned)
    }
}

/// Puts `localhost` into a URL that has a user and no host, which libpq allows and the URL parser does not.
fn with_localhost(text: &str) -> Option<String> {
    let (scheme, rest) = text.split_once("://")?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, place) = authority.rsplit_once('@')?;
    let lacks_host = match scheme {
        "postgres" | "postgresql" => place.is_empty() || place.starts_with(':'),
        _ => place.is_empty() && path.starts_with('/'),
    };
    lacks_host.then(|| format!("{scheme}://{login}@localhost{place}{path}"))
}

/// Redis's driver takes the mode from the scheme and `#insecure`, so the parameters must ask for no more than that.
fn redis_mode(url: &Url, tls: &Tls) -> Result<Mode> {
    if url.scheme() != "rediss" {
        ensure!(
            tls.mode() < Mode::Required,
            "the store's URL has a parameter that asks for TLS, and a scheme without it; start it with rediss://"
        );
        return Ok(Mode::Disabled);
    }
    if url.fragment().is_none() {
        return Ok(Mode::Verified);
    }
    ensure!(
        !tls.demands_verification(),
        "the store's URL has both #insecure and a parameter that asks for verification; remove one"
    );
    Ok(Mode::Required)
}

/// A mode as the SQL drivers' `sslmode`.
fn mode_name(kind: Kind, mode: Mode) -> Option<&'static str> {
    let (mysql, postgres) = match mode {
        Mode::Disabled => ("disabled", "disable"),
        Mode::Preferred => ("preferred", "prefer"),
        Mode::Required => ("required", "require"),
        Mode::Verified => ("verify_identity", "verify-full"),
    };
    match kind {
        Kind::Redis => None,
        Kind::MySql => Some(mysql),
        Kind::Postgres => Some(postgres),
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

//! Parses a store's URL, and describes it without its credentials.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use super::libpq;
use super::parameters::Parameters;
use super::security::{Security, TlsMode};
use crate::model::{Secret, StoreKind};
use crate::table::secrets;

const ESCAPE_HINT: &str = "in a user name or password, write @ / ? # and % as %40 %2F %3F %23 and %25";

/// A checked URL of a store. Its `Display` has no credentials.
pub struct Address {
    pub kind: StoreKind,
    /// The URL, with its security parameters rewritten to the names that the driver takes.
    pub url: Url,
    /// Whether to load the host's certificate authorities: the server is to be verified, and there is no `ssl-ca`.
    pub trusts_host_authorities: bool,
}

impl Address {
    pub fn of(secret: &Secret) -> Result<Self> {
        let text = secrets::reveal(secret).context("cannot get the store's URL")?;
        let text = text.trim();
        let with_default_host = with_localhost(text);
        let url = Url::parse(with_default_host.as_deref().unwrap_or(text));
        let mut url = url.map_err(|error| anyhow!("the store's URL cannot be read ({error}); {ESCAPE_HINT}"))?;
        let Some(&(_, kind)) = StoreKind::SCHEMES.iter().find(|(scheme, _)| *scheme == url.scheme()) else {
            bail!("the store's URL is of no known kind; start it with redis://, rediss://, mysql:// or postgres://")
        };
        // If a password has an unescaped / ? or #, its start is parsed as the host, and would be looked up and logged.
        ensure!(
            !url[url::Position::BeforePath..].contains('@'),
            "the store's URL has an @ after its host; {ESCAPE_HINT}"
        );
        ensure!(
            url.fragment().is_none_or(|fragment| fragment == "insecure"),
            "the store's URL has a #, and what follows it would be ignored; write it as %23"
        );

        let given = Parameters::of(&url);
        let (mut security, mut parameters) = Security::from_parameters(&given)?;
        let mode = match kind {
            StoreKind::Redis => redis_mode(&url, &security)?,
            StoreKind::MySql => security.mode(),
            StoreKind::Postgres => {
                libpq::add_security(&mut security, &given)?;
                let host = url.host_str().filter(|host| with_default_host.is_none() && !host.is_empty());
                let is_socket = libpq::add_host(&mut parameters, host, url.port())?;
                // PostgreSQL has no TLS on a Unix socket, and libpq asks for none there, whatever the mode.
                if is_socket { TlsMode::Disabled } else { security.mode() }
            }
        };
        if mode != TlsMode::Disabled {
            security.add_files_to(&mut parameters)?;
        }
        if let Some(name) = mode_name(kind, mode) {
            parameters.set("sslmode", name);
        }
        url.query_pairs_mut().clear().extend_pairs(parameters.0);
        let trusts_host_authorities = mode == TlsMode::Verified && security.ca_file.is_none();
        Ok(Self { kind, url, trusts_host_authorities })
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        Parameters::of(&self.url).get(name).map(str::to_owned)
    }
}

/// Puts `localhost` into a URL that has a user and no host, which libpq allows and the URL parser does not.
fn with_localhost(text: &str) -> Option<String> {
    let (scheme, rest) = text.split_once("://")?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, location) = authority.rsplit_once('@')?;
    let lacks_host = match scheme {
        "postgres" | "postgresql" => location.is_empty() || location.starts_with(':'),
        _ => location.is_empty() && path.starts_with('/'),
    };
    lacks_host.then(|| format!("{scheme}://{login}@localhost{location}{path}"))
}

/// Redis's driver takes the mode from the scheme and `#insecure`, so the parameters must ask for no more than that.
fn redis_mode(url: &Url, security: &Security) -> Result<TlsMode> {
    if url.scheme() != "rediss" {
        ensure!(
            security.mode() < TlsMode::Required,
            "the store's URL has a parameter that asks for TLS, and a scheme without it; start it with rediss://"
        );
        return Ok(TlsMode::Disabled);
    }
    if url.fragment().is_none() {
        return Ok(TlsMode::Verified);
    }
    ensure!(
        !security.demands_verification(),
        "the store's URL has both #insecure and a parameter that asks for verification; remove one"
    );
    Ok(TlsMode::Required)
}

/// A mode as the SQL drivers' `sslmode`.
fn mode_name(kind: StoreKind, mode: TlsMode) -> Option<&'static str> {
    let (mysql, postgres) = match mode {
        TlsMode::Disabled => ("disabled", "disable"),
        TlsMode::Preferred => ("preferred", "prefer"),
        TlsMode::Required => ("required", "require"),
        TlsMode::Verified => ("verify_identity", "verify-full"),
    };
    match kind {
        StoreKind::Redis => None,
        StoreKind::MySql => Some(mysql),
        StoreKind::Postgres => Some(postgres),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self.kind {
            StoreKind::Redis => "Redis",
            StoreKind::MySql => "MySQL",
            StoreKind::Postgres => "PostgreSQL",
        };
        let location = match self.parameter("socket").or_else(|| self.parameter("host")) {
            Some(location) => location,
            None if self.url.scheme() == "redis+unix" => self.url.path().to_owned(),
            None => self.url[url::Position::BeforeHost..url::Position::AfterPort].to_owned(),
        };
        write!(f, "{kind} at {}", if location.is_empty() { "its default address" } else { &location })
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
        ] {
            assert_eq!(label_or_error(url), label);
        }
    }

    #[test]
    fn the_hosts_authorities_are_loaded_only_to_verify_a_server_with_no_ssl_ca() {
        for (url, is_loaded) in [
            ("rediss://db", true),
            ("mysql://db/app?sslmode=verify_identity", true),
            ("redis://db", false),
            ("rediss://db#insecure", false),
            ("rediss://db?ssl-ca=/dev/null", false),
            ("mysql://db/app", false),
            ("mysql://db/app?sslmode=required", false),
            ("postgres://db/app?sslmode=verify-full&sslrootcert=/dev/null", false),
        ] {
            assert_eq!(Address::of(&Secret::Text(url.into())).unwrap().trusts_host_authorities, is_loaded, "{url}");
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

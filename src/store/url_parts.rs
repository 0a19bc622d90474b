//! Splits a store's URL into its parts. The URL parser alone takes neither a list of hosts nor a user with no host.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::parameters::Parameters;
use crate::model::StoreScheme;

const ESCAPE_HINT: &str = "in a user name or password, write @ / ? # and % as %40 %2F %3F %23 and %25";

pub struct UrlParts {
    pub scheme: StoreScheme,
    /// The login and the path, with the scheme that the driver takes and `localhost` for the hosts.
    pub base: Url,
    /// Never empty.
    pub hosts: Vec<HostAndPort>,
    pub parameters: Parameters,
    pub fragment: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct HostAndPort {
    /// A name, an IP address without brackets, or a socket's path. Empty if it was left out.
    pub host: String,
    pub port: Option<u16>,
}

impl UrlParts {
    pub fn of(text: &str) -> Result<Self> {
        let Some((scheme, rest)) = StoreScheme::split(text) else {
            bail!("the store's URL is of no known kind; start it with {}", StoreScheme::USUAL)
        };
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // If a password has an unescaped / ? or #, its start is parsed as the host, and would be looked up and logged.
        ensure!(!tail.contains('@'), "the store's URL has an @ after its host; {ESCAPE_HINT}");
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let driver_scheme = match scheme {
            StoreScheme::Redis { has_tls } | StoreScheme::RedisSentinel { has_tls } if has_tls => "rediss",
            StoreScheme::Redis { .. } | StoreScheme::RedisSentinel { .. } => "redis",
            StoreScheme::RedisSocket => "redis+unix",
            StoreScheme::MySql => "mysql",
            StoreScheme::Postgres => "postgres",
        };
        let unreadable = |error: anyhow::Error| anyhow!("the store's URL cannot be read ({error}); {ESCAPE_HINT}");
        let hosts = hosts.split(',').map(HostAndPort::parse).collect::<Result<_>>().map_err(unreadable)?;
        let base = Url::parse(&format!("{driver_scheme}://{login}@localhost{tail}"));
        let mut base = base.map_err(|error| unreadable(error.into()))?;
        let (parameters, fragment) = (Parameters::of(&base), base.fragment().map(decoded));
        base.set_query(None);
        base.set_fragment(None);
        Ok(Self { scheme, base, hosts, parameters, fragment })
    }

    /// Only Redis's `#insecure` means anything.
    pub fn refuse_fragment(&self) -> Result<()> {
        ensure!(
            self.fragment.as_ref().is_none_or(|fragment| fragment == "insecure"),
            "the store's URL has a #, and what follows it would be ignored; write it as %23"
        );
        Ok(())
    }

    pub fn has_login(&self) -> bool {
        !self.base.username().is_empty() || self.base.password().is_some()
    }
}

impl HostAndPort {
    /// Parses `HOST` or `HOST:PORT` as a URL has it. The error does not show the text, which may be part of a password.
    pub fn parse(text: &str) -> Result<Self> {
        let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, ""));
        let host = match url::Host::parse_opaque(host)? {
            url::Host::Ipv6(address) => address.to_string(),
            host => decoded(&host.to_string()),
        };
        let port = (!port.is_empty()).then(|| port.parse()).transpose().context("invalid port number")?;
        Ok(Self { host, port })
    }

    pub fn is_socket(&self) -> bool {
        self.host.starts_with('/')
    }

    fn host_in_url(&self) -> String {
        if self.host.contains(':') && !self.is_socket() { format!("[{}]", self.host) } else { self.host.clone() }
    }

    /// The URL with this host and port in place of its own.
    pub fn put_in(&self, url: &Url) -> Result<Url> {
        let mut url = url.clone();
        let is_set =
            !self.is_socket() && url.set_host(Some(&self.host_in_url())).is_ok() && url.set_port(self.port).is_ok();
        ensure!(is_set, "`{self}` is not a valid host for this kind of store; give a name or an IP address");
        Ok(url)
    }
}

impl fmt::Display for HostAndPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.host_in_url())?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

pub fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Replaces the user and the password of a URL that has a host, with those that are given.
pub fn set_login(url: &mut Url, user: Option<&str>, password: Option<&str>) {
    let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    if let Some(user) = user {
        url.set_username(&encoded(user)).expect("the URL has a host");
    }
    if let Some(password) = password {
        url.set_password(Some(&encoded(password))).expect("the URL has a host");
    }
}

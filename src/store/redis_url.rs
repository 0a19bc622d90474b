//! Reads the URL of a Redis server, or of the Sentinels that know where one is.

use anyhow::{Context, Result, bail, ensure};
use url::Url;

use super::endpoint::Endpoint;
use super::security::{Security, TlsMode};
use super::url_parts::{HostAndPort, UrlParts, decoded, set_login};
use crate::model::StoreScheme;

const SENTINEL_PORT: u16 = 26379;

/// A primary that Sentinels keep track of.
#[derive(Clone)]
pub struct Service {
    pub name: String,
    /// How to connect to the primary, but for its host and port.
    primary: Endpoint,
}

impl Service {
    pub fn primary_at(&self, place: &HostAndPort) -> Result<Endpoint> {
        Ok(Endpoint { url: place.put_in(&self.primary.url)?, place: place.to_string(), ..self.primary.clone() })
    }

    /// A Sentinel that was given no login of its own, with the primary's. None if there is no other login to try.
    pub fn with_primarys_login(&self, sentinel: &Endpoint) -> Option<Endpoint> {
        let password = self.primary.url.password().filter(|_| sentinel.url.password().is_none())?;
        let mut sentinel = sentinel.clone();
        set_login(&mut sentinel.url, Some(&decoded(self.primary.url.username())), Some(&decoded(password)));
        Some(sentinel)
    }
}

pub fn server(mut parts: UrlParts) -> Result<Endpoint> {
    let [host] = &parts.hosts[..] else {
        bail!("the store's URL has several Redis hosts; give one, or list Sentinels after redis+sentinel://")
    };
    if parts.scheme == StoreScheme::RedisSocket {
        ensure!(
            ["", "localhost"].contains(&&*host.host),
            "the store's URL has a host where a socket's path belongs; write redis+unix:///PATH"
        );
        // For a socket, the driver takes the login from `user` and `pass`, and the database from `db`.
        let password = parts.base.password().map(decoded).or_else(|| parts.parameters.take(&["password"]));
        let user = Some(decoded(parts.base.username())).filter(|user| !user.is_empty());
        for (name, value) in [("user", user), ("pass", password), ("db", parts.parameters.take(&["virtual_host"]))] {
            if let (None, Some(value)) = (parts.parameters.get(name), value) {
                parts.parameters.set(name, &value);
            }
        }
        return endpoint(&parts, parts.base.clone(), parts.base.path().to_owned());
    }
    if parts.base.password().is_none() {
        let (user, password) = (parts.parameters.take(&["username"]), parts.parameters.take(&["password"]));
        set_login(&mut parts.base, user.as_deref(), password.as_deref());
    }
    if host.host.is_empty() {
        let means_localhost = parts.has_login() && host.port.is_none() && !parts.base.path().is_empty();
        ensure!(means_localhost, "the store's URL has no host; give one");
        return endpoint(&parts, parts.base.clone(), "localhost".into());
    }
    endpoint(&parts, host.put_in(&parts.base)?, host.to_string())
}

/// Reads `redis+sentinel://[USER:PASSWORD@]HOST[:PORT],…/SERVICE[/DB]`, where the login is the primary's. Some clients
/// put the service in a parameter or after `#`.
pub fn sentinels(mut parts: UrlParts) -> Result<(Vec<Endpoint>, Service)> {
    // After parameters, a # is more likely to be part of a Sentinel's password, which must not be shown as a name.
    let in_fragment = parts.fragment.take_if(|fragment| fragment != "insecure" && parts.parameters.0.is_empty());
    let in_parameter = parts.parameters.take(&["service", "master_name", "sentinelMasterId", "sentinelServiceName"]);
    let mut path = parts.base.path().split('/').filter(|segment| !segment.is_empty()).map(decoded);
    let name = in_parameter.or(in_fragment).or_else(|| path.next());
    let name =
        name.context("the store's URL does not say which primary to ask the Sentinels for; end it with /NAME")?;
    let database = path.next().or_else(|| parts.parameters.take(&["db"])).unwrap_or_else(|| "0".into());
    ensure!(
        database.parse::<u32>().is_ok() && path.next().is_none(),
        "the store's URL has a path that is not understood; after the Sentinels, write /NAME or /NAME/DATABASE_NUMBER"
    );
    let user = parts.parameters.take(&["sentinel_username", "sentinel_user"]);
    let password = parts.parameters.take(&["sentinel_password"]);
    ensure!(user.is_none() || password.is_some(), "the store's URL has a sentinel_username; add its sentinel_password");

    let mut primary = parts.base.clone();
    primary.set_path(&format!("/{database}"));
    if primary.password().is_none() {
        // Lettuce writes PASSWORD@ with no colon.
        set_login(&mut primary, Some(""), Some(&decoded(parts.base.username())));
    }
    let mut sentinel = Url::parse(&format!("{}://localhost", primary.scheme()))?;
    set_login(&mut sentinel, user.as_deref(), password.as_deref());
    let sentinel_at = |host: &HostAndPort| {
        ensure!(!host.host.is_empty(), "the store's URL lacks the host of a Sentinel; give it");
        let host = HostAndPort { host: host.host.clone(), port: host.port.or(Some(SENTINEL_PORT)) };
        endpoint(&parts, host.put_in(&sentinel)?, host.to_string())
    };
    let sentinels = parts.hosts.iter().map(sentinel_at).collect::<Result<_>>()?;
    Ok((sentinels, Service { name, primary: endpoint(&parts, primary, String::new())? }))
}

fn endpoint(parts: &UrlParts, mut url: Url, place: String) -> Result<Endpoint> {
    parts.refuse_fragment()?;
    let (security, parameters) = Security::from_parameters(&parts.parameters)?;
    let mode = tls_mode(parts, &security)?;
    // The driver takes the mode from the scheme and this fragment.
    url.set_fragment((mode == TlsMode::Required).then_some("insecure"));
    Endpoint::new(url, place, parameters, &security, mode)
}

fn tls_mode(parts: &UrlParts, security: &Security) -> Result<TlsMode> {
    if parts.base.scheme() != "rediss" {
        ensure!(
            security.mode() < TlsMode::Required,
            "the store's URL has a parameter that asks for TLS, and a scheme without it; start it with {}://",
            if matches!(parts.scheme, StoreScheme::RedisSentinel { .. }) { "rediss+sentinel" } else { "rediss" }
        );
        return Ok(TlsMode::Disabled);
    }
    if parts.fragment.is_none() {
        return Ok(if security.waives_verification() { TlsMode::Required } else { TlsMode::Verified });
    }
    ensure!(
        !security.demands_verification(),
        "the store's URL has both #insecure and a parameter that asks for verification; remove one"
    );
    Ok(TlsMode::Required)
}

//! Completes a PostgreSQL URL from the environment as libpq does, so that it reaches the server that `psql` reaches,
//! with no less protection. The driver reads the variables for the user, password, database and client certificate.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use super::parameters::Parameters;
use super::security::{Security, TlsMode};

/// Where the distributions' libpq looks for a socket. The driver would also try /tmp, where any user can put one.
const SOCKET_FOLDER: &str = "/var/run/postgresql";

/// The variables about security, and the parameter that each stands for.
const SECURITY_VARIABLES: [(&str, &str); 11] = [
    ("PGSSLMODE", "sslmode"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
];

/// An empty variable counts as not set, as it does for libpq.
fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

/// Adds the server's host to the parameters if the URL has none. Returns whether the server is at a Unix socket.
pub fn add_host(parameters: &mut Parameters, url_host: Option<&str>, url_port: Option<u16>) -> Result<bool> {
    ensure!(
        parameters.get("service").is_none() && variable("PGSERVICE").is_none(),
        "solocron does not read pg_service.conf; remove `service` or PGSERVICE, and put its settings in the store's URL"
    );
    // The driver ignores a PGPORT or PGHOSTADDR that it cannot parse, and would connect to another server.
    if let (None, None, Some(port)) = (url_port, parameters.get("port"), variable("PGPORT")) {
        ensure!(port.parse::<u16>().is_ok(), "PGPORT is not a port number; give one, or put it in the store's URL");
    }
    let address = parameters.get("hostaddr").map(str::to_owned).or_else(|| variable("PGHOSTADDR"));
    ensure!(
        address.as_ref().is_none_or(|address| address.parse::<IpAddr>().is_ok()),
        "`hostaddr` or PGHOSTADDR is not an IP address; give exactly one"
    );

    let named = parameters.get("host").or(url_host).map(str::to_owned);
    let host = named.clone().or_else(|| variable("PGHOST")).unwrap_or_else(|| SOCKET_FOLDER.to_owned());
    let is_folder = host.starts_with('/') || host.to_lowercase().starts_with("%2f");
    match address {
        Some(address) if is_folder => {
            parameters.set("host", &address);
            return Ok(false);
        }
        _ if named.is_none() => parameters.set("host", &host),
        _ => {}
    }
    Ok(is_folder)
}

/// Adds the security settings from the environment that the URL does not override.
pub fn add_security(security: &mut Security, in_url: &Parameters) -> Result<()> {
    for (name, parameter) in SECURITY_VARIABLES {
        if let Some(value) = variable(name).filter(|_| !in_url.has_any_spelling_of(parameter)) {
            security.add(parameter, &value, &format!("the variable {name}"))?;
        }
    }
    // A client's certificate and key are checked as a pair, of which the URL may have only one.
    for (name, parameter, other) in [("PGSSLCERT", "sslcert", "sslkey"), ("PGSSLKEY", "sslkey", "sslcert")] {
        let is_missing = in_url.has_any_spelling_of(other) && !in_url.has_any_spelling_of(parameter);
        if let Some(file) = variable(name).filter(|_| is_missing) {
            security.add(parameter, &file, &format!("the variable {name}"))?;
        }
    }
    if security.ca_file.is_some() {
        return Ok(());
    }
    // An authority from the environment is used only if TLS is required. Where TLS is optional, libpq connects without
    // it when that authority does not match.
    let needs_tls = security.mode() >= TlsMode::Required;
    let default_file = std::env::home_dir().map(|home| home.join(".postgresql/root.crt"));
    match (variable("PGSSLROOTCERT"), default_file) {
        (Some(file), _) if needs_tls || file == "system" => {
            security.add("sslrootcert", &file, "the variable PGSSLROOTCERT")
        }
        (None, Some(file)) if needs_tls && file.exists() => {
            security.add("sslrootcert", &file.to_string_lossy(), "~/.postgresql/root.crt")
        }
        _ => Ok(()),
    }
}

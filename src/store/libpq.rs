//! Reads a PostgreSQL URL and the environment as libpq does, so that it reaches the servers that `psql` reaches, with
//! no less protection. The driver reads the variables for the user, password, database and client certificate.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};

use super::endpoint::Endpoint;
use super::parameters::Parameters;
use super::security::{Security, TlsMode};
use super::url_parts::{HostAndPort, UrlParts};

/// Where the distributions' libpq looks for a socket. The driver would also try /tmp, where any user can put one.
const SOCKET_FOLDER: &str = "/var/run/postgresql";
const DEFAULT_PORT: u16 = 5432;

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
pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

/// Every server that the URL lists. `target_session_attrs` is not read, since only the primary is of use.
pub fn servers(parts: &UrlParts) -> Result<Vec<Endpoint>> {
    parts.refuse_fragment()?;
    ensure!(
        parts.parameters.get("service").is_none() && variable("PGSERVICE").is_none(),
        "solocron does not read pg_service.conf; remove `service` or PGSERVICE, and put its settings in the store's URL"
    );
    let (mut security, mut parameters) = Security::from_parameters(&parts.parameters)?;
    add_security(&mut security, &parts.parameters)?;
    parameters.take(&["hostaddr"]);

    let (mut hosts, addresses) = (hosts(parts)?, addresses(parts)?);
    if matches!(&hosts[..], [only] if only.host.is_empty()) {
        hosts = vec![hosts[0].clone(); addresses.len().max(1)];
    }
    ensure!(
        addresses.is_empty() || addresses.len() == hosts.len(),
        "`hostaddr` or PGHOSTADDR does not match the hosts; give one IP address for each host"
    );
    let ports = ports(parts, hosts.len())?;

    let mut servers = Vec::new();
    for (index, mut server) in hosts.into_iter().enumerate() {
        let mut parameters = parameters.clone();
        if let Some(address) = addresses.get(index) {
            parameters.set("hostaddr", &address.to_string());
            if server.host.is_empty() || server.is_socket() {
                server.host = address.to_string();
            }
        } else if server.host.is_empty() {
            server.host = SOCKET_FOLDER.to_owned();
        }
        server.port = server.port.or(ports[index]);
        // PostgreSQL has no TLS on a Unix socket, and libpq asks for none there, whatever the mode.
        let mode = if server.is_socket() { TlsMode::Disabled } else { security.mode() };
        parameters.set("host", &server.host);
        parameters.set("port", &server.port.unwrap_or(DEFAULT_PORT).to_string());
        parameters.set("sslmode", mode_name(mode));
        servers.push(Endpoint::new(parts.base.clone(), server.to_string(), parameters, &security, mode)?);
    }
    Ok(servers)
}

fn mode_name(mode: TlsMode) -> &'static str {
    match mode {
        TlsMode::Disabled => "disable",
        TlsMode::Preferred => "prefer",
        TlsMode::Required => "require",
        TlsMode::Verified => "verify-full",
    }
}

/// The hosts in the `host` parameters, or else before the path, or else in PGHOST. Only SQLAlchemy's forms, a repeated
/// `host=HOST:PORT` and `unix_sock=FOLDER/.s.PGSQL.PORT`, come with their ports.
fn hosts(parts: &UrlParts) -> Result<Vec<HostAndPort>> {
    let without_port = |host: &str| HostAndPort { host: host.to_owned(), port: None };
    if let Some(socket) = parts.parameters.get("unix_sock") {
        let (folder, port) = socket.rsplit_once("/.s.PGSQL.").unwrap_or_default();
        let port =
            port.parse().context("`unix_sock` is not a socket of PostgreSQL; give its folder with host=FOLDER")?;
        return Ok(vec![HostAndPort { host: folder.to_owned(), port: Some(port) }]);
    }
    let lists = parts.parameters.0.iter().filter(|(name, list)| name == "host" && !list.is_empty());
    let in_parameters = lists.flat_map(|(_, list)| list.split(',')).map(|host| {
        if host.starts_with('/') || host.parse::<IpAddr>().is_ok() {
            return Ok(without_port(host));
        }
        HostAndPort::parse(host).context("the parameter `host` of the store's URL is not valid; give HOST or HOST:PORT")
    });
    let in_parameters = in_parameters.collect::<Result<Vec<_>>>()?;
    Ok(match &parts.hosts[..] {
        _ if !in_parameters.is_empty() => in_parameters,
        [only] if only.host.is_empty() => variable("PGHOST").unwrap_or_default().split(',').map(without_port).collect(),
        hosts => hosts.iter().map(|host| without_port(&host.host)).collect(),
    })
}

fn addresses(parts: &UrlParts) -> Result<Vec<IpAddr>> {
    let list = parts.parameters.get("hostaddr").map(str::to_owned).or_else(|| variable("PGHOSTADDR"));
    let addresses = list.iter().flat_map(|list| list.split(',')).map(str::parse).collect::<Result<_, _>>();
    addresses.context("`hostaddr` or PGHOSTADDR is not an IP address; give one for each host")
}

/// A port for each host, from the `port` parameter, or else from before the path, or else from PGPORT.
fn ports(parts: &UrlParts, hosts: usize) -> Result<Vec<Option<u16>>> {
    let parse = |list: &str, source: &str| {
        let ports = list.split(',').map(|port| (!port.is_empty()).then(|| port.trim().parse()).transpose());
        let ports: Result<Vec<Option<u16>>, _> = ports.collect();
        ports.with_context(|| format!("{source} is not a port number; give one, or one for each host"))
    };
    let in_url: Vec<_> = parts.hosts.iter().map(|host| host.port).collect();
    let ports = match (parts.parameters.get("port"), variable("PGPORT")) {
        (Some(list), _) => parse(list, "the parameter `port` of the store's URL")?,
        (None, Some(list)) if in_url == [None] => parse(&list, "PGPORT")?,
        _ => in_url,
    };
    if let [port] = ports[..] {
        return Ok(vec![port; hosts]);
    }
    ensure!(ports.len() == hosts, "the store has {} ports for {hosts} hosts; give one, or one for each", ports.len());
    Ok(ports)
}

/// Adds the security settings from the environment that the URL does not override.
fn add_security(security: &mut Security, in_url: &Parameters) -> Result<()> {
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
    if security.names_authorities() {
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

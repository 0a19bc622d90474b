//! Chooses the proxy for a URL from this process's environment, by curl's rules.
//!
//! The choice is not left to ureq or hyper. They rank the variables differently, and ignore one that they cannot parse,
//! which would send the request without the proxy.

use hyper_util::client::proxy::matcher::Matcher;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};
use url::Url;

use super::notification::Failure;

/// The first that is set applies. curl ignores `HTTP_PROXY`, because a request can set it for a CGI program. Here it
/// comes last, and so applies only where curl would use no proxy.
const HTTP_VARIABLES: [&str; 4] = ["http_proxy", "all_proxy", "ALL_PROXY", "HTTP_PROXY"];
const HTTPS_VARIABLES: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];
const NO_PROXY_VARIABLES: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// The proxy for a URL and the variable that names it, or None for a direct request.
pub fn for_url(url: &Url) -> Result<Option<(Proxy, &'static str)>, Failure> {
    let names = if url.scheme() == "https" { &HTTPS_VARIABLES } else { &HTTP_VARIABLES };
    let Some((name, value)) = first_set(names) else { return Ok(None) };
    if first_set(&NO_PROXY_VARIABLES).is_some_and(|(_, list)| is_exempt(url, &list)) {
        return Ok(None);
    }
    // The value may hold a password, so the error does not show it.
    let proxy = parse(&value).ok_or_else(|| {
        Failure::temporary(format!(
            "{name} is not a proxy's URL; write it as http://user:password@host:port, or with https, socks4, socks4a, \
             socks5 or socks5h"
        ))
    })?;
    Ok(Some((proxy, name)))
}

/// An empty variable counts as not set.
fn first_set(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| {
        let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
        Some((name, value.to_string_lossy().into_owned()))
    })
}

/// Whether a `NO_PROXY` list has the URL's host, a domain above it, or a network that holds its address.
fn is_exempt(url: &Url, list: &str) -> bool {
    if list == "*" {
        return true;
    }
    // Unlike hyper, curl lets blanks separate entries, and has no wildcard within a list.
    let entries: Vec<&str> = list.split([',', ' ', '\t']).filter(|entry| *entry != "*").collect();
    // hyper matches such a list only as part of choosing a proxy, so it is given one that is never contacted.
    let matcher = Matcher::builder().all("http://unused.invalid").no(entries.join(",")).build_lossy();
    url.origin().ascii_serialization().parse::<Uri>().is_ok_and(|origin| matcher.intercept(&origin).is_none())
}

fn parse(text: &str) -> Option<Proxy> {
    // Without a scheme, ureq cannot read a value that ends in a slash.
    let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let parsed = Proxy::new(&text).ok()?;
    // ureq ignores a port that is not a number. Here that is an error: it may be the start of a password that has a
    // slash.
    let after_host = parsed.uri().authority()?.as_str().rsplit('@').next()?.strip_prefix(parsed.host())?;
    // ureq's defaults differ from curl's in the port of an HTTP proxy, and in the version of `socks://`.
    let protocol = if parsed.uri().scheme_str() == Some("socks") { ProxyProtocol::Socks4 } else { parsed.protocol() };
    let port = match after_host.strip_prefix(':') {
        Some(port) => port.parse().ok()?,
        None if protocol == ProxyProtocol::Https => 443,
        None => 1080,
    };
    let mut proxy = Proxy::builder(protocol).host(parsed.host()).port(port);
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = parsed.password() {
        proxy = proxy.password(password);
    }
    proxy.build().ok()
}

//! Posts to a URL. The URL is a secret, so no error repeats any of it.

use std::time::Duration;

use ureq::ProxyProtocol;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use url::Url;

use super::notification::Failure;
use super::proxy;
use crate::sys::tls;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub fn post(url: &Url, content_type: &str, body: &[u8]) -> Result<(), Failure> {
    let (proxy, variable) = proxy::for_url(url)?.unzip();
    let proxy_note = variable.map(|name| format!(" (through the proxy in {name})")).unwrap_or_default();
    let needs_tls =
        url.scheme() == "https" || proxy.as_ref().is_some_and(|proxy| proxy.protocol() == ProxyProtocol::Https);
    let mut config = ureq::Agent::config_builder()
        .proxy(proxy)
        .user_agent(concat!("solocron/", env!("CARGO_PKG_VERSION")))
        .timeout_global(Some(REQUEST_TIMEOUT))
        .http_status_as_error(false)
        // A redirect would turn the POST into a GET, which loses the alert and reports success.
        .max_redirects(0);
    if needs_tls {
        config = config.tls_config(tls_config());
    }
    let sent = config.build().new_agent().post(url.as_str()).content_type(content_type).send(body);
    let status = sent.map_err(|error| Failure::temporary(describe(&error) + &proxy_note))?.status();
    let cause = format!("it answered {status}{proxy_note}");
    match status.as_u16() {
        200..300 => Ok(()),
        300..400 => Err(Failure::permanent(format!("{cause}; use the URL that it redirects to"))),
        // 407 means that the proxy refused the password. A restart of the daemon with the right one fixes that.
        407 | 408 | 425 | 429 | 500.. => Err(Failure::temporary(cause)),
        _ => Err(Failure::permanent(cause)),
    }
}

/// Trusts the host's certificate authorities or, in an image that has none, the bundled ones.
fn tls_config() -> TlsConfig {
    tls::choose_provider();
    let roots: Vec<_> = tls::host_authorities().iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let roots = if roots.is_empty() { RootCerts::WebPki } else { RootCerts::Specific(roots.into()) };
    TlsConfig::builder().root_certs(roots).build()
}

/// The cause of a failed request, without any part of the URL.
fn describe(error: &ureq::Error) -> String {
    use ureq::Error::*;
    let describe_tls = |error: &rustls::Error| match error {
        // The full text would name the host.
        rustls::Error::InvalidCertificate(rustls::CertificateError::NotValidForNameContext { .. }) => {
            "its certificate is for another name".to_owned()
        }
        error => format!("TLS failed: {error}"),
    };
    match error {
        Timeout(_) => format!("no answer within {}s", REQUEST_TIMEOUT.as_secs()),
        Io(error) => {
            error.get_ref().and_then(|inner| inner.downcast_ref()).map_or_else(|| error.to_string(), describe_tls)
        }
        Rustls(error) => describe_tls(error),
        HostNotFound | ConnectionFailed | InvalidProxyUrl | ConnectProxyFailed(_) | Tls(_) => error.to_string(),
        BadUri(_) | Http(_) => "its URL is not valid".into(),
        _ => "its answer is not valid HTTP".into(),
    }
}

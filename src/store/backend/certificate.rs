//! Adds the remedy to an error about a certificate.

use anyhow::anyhow;

use crate::store::endpoint::Endpoint;

/// The drivers wrap rustls's errors in different ways, and Redis's keeps only the text. So the text is matched.
pub fn with_certificate_remedy(error: anyhow::Error, endpoint: &Endpoint) -> anyhow::Error {
    let text = error.to_string();
    if text.contains("UnsupportedCertVersion") {
        // rustls parses no such certificate, even to check a handshake's signature, and the SQL drivers take no other
        // verifier. So only Redis can do without verification, and connect.
        let whose = if endpoint.parameter("ssl-cert").is_some() {
            "its certificate or the one in ssl-cert"
        } else {
            "its certificate"
        };
        anyhow!(
            "{whose} is of X.509 version 1, which solocron cannot use; sign it again as version 3, by adding \
             `-extfile FILE` to `openssl x509 -req`, with the line `subjectAltName=DNS:HOST` in that file"
        )
    } else if text.contains("UnknownIssuer") {
        anyhow!("{error}; name the file of its certificate's authority with ssl-ca=FILE")
    } else if text.contains("CaUsedAsEndEntity") {
        anyhow!(
            "{error}; its certificate is marked as an authority's, so make it again by adding `-addext \
             basicConstraints=CA:FALSE -addext subjectAltName=DNS:HOST` to `openssl req -x509`"
        )
    } else if text.contains("NotValidForName") || text.contains("not valid for name") {
        anyhow!(
            "{error}; give the name that its certificate has, as the host (with hostaddr=IP for PostgreSQL) or as \
             MySQL's tls-sni-servername"
        )
    } else {
        error
    }
}

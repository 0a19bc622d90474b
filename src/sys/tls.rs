//! What all TLS clients share: the cryptography, and the host's certificate authorities.
//!
//! The program also has the public authorities bundled, for images that have none. Webhooks and pings use those only
//! if the host has none. Stores use both sets, unless their URL has an `ssl-ca`.

use pem_rfc7468::LineEnding;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;

/// Names the cryptography for every TLS client in this process. Left to guess, rustls panics if it has two.
pub fn choose_provider() {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is small and links statically")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The authorities that this host trusts: those in `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the distribution's.
///
/// It reads their files on each call, so call it only for a connection that verifies its server.
pub fn host_authorities() -> Vec<CertificateDer<'static>> {
    let mut certificates = rustls_native_certs::load_native_certs().certs;
    // The stores' drivers refuse a whole list if they cannot parse one certificate in it.
    certificates.retain(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
    certificates
}

/// Certificates in the only form that the stores' drivers take.
pub fn to_pem(certificates: &[CertificateDer]) -> Vec<u8> {
    let encode =
        |certificate: &CertificateDer| pem_rfc7468::encode_string("CERTIFICATE", LineEnding::LF, certificate).ok();
    certificates.iter().filter_map(encode).collect::<String>().into_bytes()
}

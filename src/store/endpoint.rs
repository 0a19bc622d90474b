//! One server of a store, in the form that its driver takes.

use anyhow::Result;
use url::Url;

use super::parameters::Parameters;
use super::security::{Security, TlsMode};

#[derive(Clone)]
pub struct Endpoint {
    /// A URL with one host, and with its security parameters under the names that the driver takes.
    pub url: Url,
    /// Where the server is, for messages. It has no credentials.
    pub place: String,
    /// Whether to load the host's certificate authorities: the server is to be verified, and there is no `ssl-ca`.
    pub trusts_host_authorities: bool,
}

impl Endpoint {
    pub fn new(
        mut url: Url,
        place: String,
        mut parameters: Parameters,
        security: &Security,
        mode: TlsMode,
    ) -> Result<Self> {
        if mode != TlsMode::Disabled {
            security.add_files_to(&mut parameters)?;
        }
        url.query_pairs_mut().clear().extend_pairs(parameters.0);
        Ok(Self { url, place, trusts_host_authorities: mode == TlsMode::Verified && security.ca_file.is_none() })
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        Parameters::of(&self.url).get(name).map(str::to_owned)
    }
}

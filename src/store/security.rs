//! The security parameters of a store's URL.
//!
//! The URL is often an application's, written for another driver. Our drivers ignore a parameter that they do not know,
//! which for a security parameter would silently weaken the connection. So each one is either translated here or
//! refused. No error shows a parameter's value, which may be a secret.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::parameters::{Parameters, normalized};

/// A parameter is about security if its name, in lower case, contains one of these.
const SECURITY_WORDS: [&str; 15] = [
    "auth",
    "binding",
    "cert",
    "cipher",
    "crypt",
    "gss",
    "kerberos",
    "krb",
    "publickey",
    "require",
    "secur",
    "ssl",
    "tls",
    "trust",
    "verif",
];

/// How well a connection is protected, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsMode {
    Disabled,
    /// Encrypted if the server offers it.
    Preferred,
    /// Encrypted, with any certificate.
    Required,
    /// Encrypted, with a certificate from a trusted authority for the server's name.
    ///
    /// There is no mode that checks the authority alone. The SQL drivers trust the public authorities beside a
    /// private one, so it would accept anyone who has a public certificate for any name.
    Verified,
}

/// The combined security parameters. Where they disagree, the strictest wins.
#[derive(Default)]
pub struct Security {
    /// The strictest mode that a parameter names.
    named_mode: Option<TlsMode>,
    /// There is an `ssl=true`, which does not say whether to verify.
    has_ssl_true: bool,
    /// A parameter says outright that any certificate will do.
    has_no_verify: bool,
    /// There is an `sslrootcert=system`, so no file of authorities is taken from the environment.
    has_system_authorities: bool,
    pub ca_file: Option<PemFile>,
    cert_file: Option<PemFile>,
    key_file: Option<PemFile>,
}

pub struct PemFile {
    path: String,
    /// The parameter or variable that names it.
    source: String,
}

fn is_about_security(name: &str) -> bool {
    let name = name.to_lowercase();
    SECURITY_WORDS.iter().any(|word| name.contains(word)) || matches!(&*normalized(&name), "ca" | "cafile" | "capath")
}

/// Whether a driver honours a parameter as it stands, whatever words are in its name or value.
fn is_passed_through(name: &str) -> bool {
    matches!(name, "password" | "pass" | "options" | "tls-sni-servername") || name.starts_with("options[")
}

impl Security {
    /// Parses the security parameters, and returns the others unchanged.
    pub fn from_parameters(parameters: &Parameters) -> Result<(Self, Parameters)> {
        let mut security = Self::default();
        let mut others = Parameters::default();
        for (name, value) in &parameters.0 {
            if !is_passed_through(name) {
                if is_about_security(name) {
                    security.add(
                        name,
                        value,
                        &format!("the parameter `{}` of the store's URL", name.escape_debug()),
                    )?;
                    continue;
                }
                // In `?pool=5?sslmode=require`, the second parameter is part of the first one's value.
                let mut in_value = value.split(['?', ';']).skip(1).filter_map(|pair| pair.split_once('='));
                ensure!(
                    !in_value.any(|(name, _)| is_about_security(name)),
                    "the store's URL has a parameter about security after a second ? or a semicolon; put & before it"
                );
            }
            others.0.push((name.clone(), value.clone()));
        }
        Ok((security, others))
    }

    /// Adds one security parameter. `source` says where it was found, for an error.
    pub fn add(&mut self, name: &str, value: &str, source: &str) -> Result<()> {
        let word = match &*normalized(value) {
            "1" | "yes" | "on" => "true".to_owned(),
            "0" | "no" | "off" => "false".to_owned(),
            word => word.to_owned(),
        };
        let file = || PemFile { path: value.to_owned(), source: source.to_owned() };
        match (&*normalized(name), &*word) {
            // asyncpg and node-postgres take a mode in `ssl`.
            ("sslmode" | "ssl", "disable" | "disabled" | "allow") | ("ssldisabled", "true") => {
                self.raise_mode(TlsMode::Disabled);
            }
            ("sslmode" | "ssl", "prefer" | "preferred") => self.raise_mode(TlsMode::Preferred),
            ("sslmode" | "ssl", "require" | "required") => self.raise_mode(TlsMode::Required),
            ("sslmode" | "ssl", "noverify" | "trust")
            | ("tls", "skipverify")
            | ("sslfactory", "orgpostgresqlsslnonvalidatingfactory") => self.accept_any_certificate(TlsMode::Required),
            ("sslmode" | "ssl", "verifyca" | "verifyfull" | "verifyidentity") => self.raise_mode(TlsMode::Verified),
            ("sslmode", _) => bail!("{source} names no known mode; use disable, prefer, require or verify-full"),

            ("sslca" | "sslrootcert" | "sslcacerts", "system")
            | ("sslfactory", "orgpostgresqlssldefaultjavasslfactory") => {
                self.has_system_authorities = true;
                self.raise_mode(TlsMode::Verified);
            }
            ("sslca" | "sslrootcert" | "sslcacerts" | "serversslcert", _) => self.ca_file = Some(file()),
            ("sslcert" | "sslcertfile", _) => self.cert_file = Some(file()),
            ("sslkey" | "sslkeyfile", _) => self.key_file = Some(file()),

            ("ssl" | "tls" | "usessl", "true") => self.has_ssl_true = true,
            ("ssl" | "tls" | "usessl" | "requiressl" | "ssldisabled" | "skipverify", "false")
            | ("tls", "preferred") => {}
            ("requiressl", "true") => self.raise_mode(TlsMode::Required),
            ("ssl", _) if is_json(value, &json!({ "rejectUnauthorized": true })) => self.raise_mode(TlsMode::Verified),
            ("ssl", _) if is_json(value, &json!({ "rejectUnauthorized": false })) => {
                self.accept_any_certificate(TlsMode::Required)
            }

            ("sslaccept", "strict") | ("sslcertreqs", "required" | "certrequired") => {
                self.raise_mode(TlsMode::Verified)
            }
            ("sslaccept", "acceptinvalidcerts") | ("sslcertreqs", "none" | "certnone") | ("skipverify", "true") => {
                self.accept_any_certificate(TlsMode::Preferred);
            }
            (
                "verifyservercertificate"
                | "sslverifyservercert"
                | "sslverify"
                | "sslverifycert"
                | "sslverifyidentity"
                | "sslcheckhostname",
                "true" | "false",
            ) => self.raise_mode(if word == "true" { TlsMode::Verified } else { TlsMode::Preferred }),

            // Every connection already meets these. TLS is never older than 1.2.
            ("channelbinding" | "gssencmode", "disable" | "prefer")
            | ("sslminprotocolversion", "tlsv1" | "tlsv11" | "tlsv12")
            | ("sslmaxprotocolversion", "tlsv13")
            | ("sslcertmode", "allow")
            | ("sslnegotiation", "postgres")
            | ("sslsni" | "allowpublickeyretrieval" | "trustservercertificate", "true")
            | ("sslcompression" | "krbsrvname" | "gsslib" | "gssdelegation", _) => {}

            _ => bail!(
                "{source} asks for security that solocron cannot give; remove it, and have the server verified with \
                 sslmode=verify-full or rediss://"
            ),
        }
        Ok(())
    }

    fn raise_mode(&mut self, mode: TlsMode) {
        self.named_mode = self.named_mode.max(Some(mode));
    }

    fn accept_any_certificate(&mut self, mode: TlsMode) {
        self.has_no_verify = true;
        self.raise_mode(mode);
    }

    /// Whether a parameter says that any certificate will do, and none asks for verification.
    pub fn waives_verification(&self) -> bool {
        self.has_no_verify && !self.demands_verification()
    }

    pub fn names_authorities(&self) -> bool {
        self.ca_file.is_some() || self.has_system_authorities
    }

    /// Whether a parameter asks for verification outright, and not only by `ssl=true`.
    pub fn demands_verification(&self) -> bool {
        self.named_mode == Some(TlsMode::Verified) || self.ca_file.is_some()
    }

    /// The resulting mode. Certificate files imply TLS, unless it is explicitly disabled.
    pub fn mode(&self) -> TlsMode {
        match self.named_mode {
            Some(TlsMode::Disabled) if !self.has_ssl_true => TlsMode::Disabled,
            _ if self.demands_verification() => TlsMode::Verified,
            // Some drivers take `ssl=true` to verify and some do not, so the safe reading holds.
            None if self.has_ssl_true => TlsMode::Verified,
            _ if self.has_ssl_true || self.cert_file.is_some() => TlsMode::Required,
            named => named.unwrap_or(TlsMode::Preferred),
        }
    }

    /// Adds the files to the parameters, under the names that all three back ends take.
    pub fn add_files_to(&self, parameters: &mut Parameters) -> Result<()> {
        ensure!(
            self.cert_file.is_some() == self.key_file.is_some(),
            "the store's URL has only one of ssl-cert and ssl-key; give both, or name an authority's file with ssl-ca"
        );
        for (name, file) in [("ssl-ca", &self.ca_file), ("ssl-cert", &self.cert_file), ("ssl-key", &self.key_file)] {
            let Some(PemFile { path, source }) = file else { continue };
            // The SQL drivers' own error would not say which file is meant.
            if let Err(error) = std::fs::File::open(path) {
                bail!("cannot read the file in {source}: {error}; give the path of a PEM file");
            }
            parameters.set(name, path);
        }
        Ok(())
    }
}

fn is_json(text: &str, expected: &Value) -> bool {
    serde_json::from_str::<Value>(text).is_ok_and(|value| value == *expected)
}

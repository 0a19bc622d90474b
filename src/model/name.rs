//! Names of jobs and locks, and ids of runs. Each is safe to use as a file name.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The name of a job or a lock.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Name {
    const MAX_CHARS: usize = 64;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The valid name nearest to any text.
    pub fn from_lossy(text: &str) -> Self {
        let parts = text.split(|c| !is_allowed(c)).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-");
        let name: String = parts.chars().skip_while(|c| !c.is_alphanumeric()).take(Self::MAX_CHARS).collect();
        Self(if name.is_empty() { "job".into() } else { name.into() })
    }

    /// A file name for this name. 64 letters of four bytes each would pass the 255 bytes a file name may have.
    pub fn file(&self, suffix: &str) -> String {
        match self.0.len() {
            ..=240 => format!("{self}{suffix}"),
            _ => format!("{:016x}{suffix}", crate::sys::stable_hash([self.as_str()])),
        }
    }
}

fn is_allowed(c: char) -> bool {
    // Combining accents, and the viramas and tone marks of Indic scripts and Thai, are parts of letters.
    c.is_alphanumeric() || matches!(c, '.' | '_' | '-' | '\u{300}'..='\u{36f}' | '\u{900}'..='\u{eff}')
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.chars().count() > Self::MAX_CHARS {
            Err(format!("a name may have at most {} characters", Self::MAX_CHARS))
        } else if text.starts_with(char::is_alphanumeric) && text.chars().all(is_allowed) {
            Ok(Self(text.into()))
        } else {
            let nearest = Self::from_lossy(text);
            Err(format!("{text:?} is not a valid name; use letters, digits, `.`, `_` and `-`, as in `{nearest}`"))
        }
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Tells one run from all others: ten letters and digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RunId([u8; 10]);

impl RunId {
    pub fn random(random: &mut fastrand::Rng) -> Self {
        Self([0; 10].map(|_| random.digit(36) as u8))
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

impl FromStr for RunId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let chars =
            <[u8; 10]>::try_from(text.as_bytes()).ok().filter(|chars| chars.iter().all(u8::is_ascii_alphanumeric));
        chars.map(Self).ok_or_else(|| format!("{text:?} is not a run id, which has ten letters and digits"))
    }
}

impl TryFrom<String> for RunId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RunId> for String {
    fn from(run: RunId) -> Self {
        run.as_str().to_owned()
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for RunId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

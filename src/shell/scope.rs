//! What is known of a shell's variables, arguments and folder, and the expansion of words with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use super::words::base_name;

/// Keeps variables that are built from one another from growing without end.
const MAX_VALUE_BYTES: usize = 4096;

#[derive(Clone, Default)]
pub struct Scope {
    pub variables: BTreeMap<String, String>,
    /// `$0` and on.
    pub arguments: Vec<String>,
    pub directory: PathBuf,
}

impl Scope {
    /// Expands a word and splits the result. Quotes have been removed, so only a word that is one variable is split.
    pub(super) fn split(&self, word: &str) -> Vec<String> {
        let expanded = self.expand(word);
        match word {
            "$@" | "$*" | "${@}" => self.arguments.iter().skip(1).cloned().collect(),
            _ if word.starts_with('$')
                && !word.contains('/')
                && expanded.contains(' ')
                && !expanded.contains(['$', '`']) =>
            {
                expanded.split_whitespace().map(str::to_owned).collect()
            }
            _ => vec![expanded],
        }
    }

    /// Replaces variables, `~`, and `$(dirname $0)` and its like. An unknown variable stays as `$NAME`.
    pub(super) fn expand(&self, word: &str) -> String {
        static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
            // Group 1 is `dirname` or `basename` of the script itself, 2 and 3 are a name, and 4 is its default value.
            let own = r"(?:\$\(|`)[^`]*(dirname|basename)[^`]*(?:\$\{?0|BASH_SOURCE)[^`/.]*[)`]";
            Regex::new(&format!(r"{own}|\$(\d|[A-Za-z_]\w*)|\$\{{(\w+)(?::?[-=]([^}}]*))?\}}|^~(?:/|$)"))
                .expect("a regex")
        });
        let Scope { variables, arguments, .. } = self;
        let value = |found: &Captures| {
            let script = arguments.first().map_or("", String::as_str);
            let name = match (found.get(1).map(|part| part.as_str()), found.get(2).or(found.get(3))) {
                (Some("basename"), _) => return base_name(script).to_owned(),
                (Some(_), _) => return Path::new(script).parent().unwrap_or("".as_ref()).display().to_string(),
                (None, Some(name)) => name.as_str(),
                (None, None) => return variables.get("HOME").map_or("~/".into(), |home| format!("{home}/")),
            };
            let given = name.parse().ok().map(|at: usize| arguments.get(at).cloned().unwrap_or_default());
            let known = given.or_else(|| variables.get(name).cloned()).filter(|value| value.len() <= MAX_VALUE_BYTES);
            match found.get(4) {
                Some(default) => known.filter(|value| !value.is_empty()).unwrap_or_else(|| default.as_str().into()),
                None => known.unwrap_or_else(|| format!("${name}")),
            }
        };
        if word.contains(['$', '`', '~']) { REFERENCE.replacen(word, 32, value).into_owned() } else { word.into() }
    }
}

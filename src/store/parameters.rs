//! The parameters of a store's URL, after its `?`.

use url::Url;

/// Names and values, decoded and in their order.
#[derive(Clone, Default)]
pub struct Parameters(pub Vec<(String, String)>);

/// A name or value without the case and punctuation in which drivers differ: `sslMode`, `ssl-mode`, `ssl_mode`.
pub fn normalized(text: &str) -> String {
    text.to_lowercase().replace(['-', '_', '.'], "")
}

impl Parameters {
    pub fn of(url: &Url) -> Self {
        Self(url.query_pairs().into_owned().collect())
    }

    /// The last value of that name, which is the one that the drivers use. An empty one counts as none.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(key, _)| key == name).map(|(_, value)| value.as_str()).filter(|value| !value.is_empty())
    }

    pub fn has_any_spelling_of(&self, name: &str) -> bool {
        self.0.iter().any(|(key, _)| normalized(key) == normalized(name))
    }

    /// Removes every spelling of these names, and returns the last value. An empty one counts as none.
    pub fn take(&mut self, names: &[&str]) -> Option<String> {
        let taken = self.0.extract_if(.., |(key, _)| names.iter().any(|name| normalized(key) == normalized(name)));
        taken.last().map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.retain(|(key, _)| key != name);
        self.0.push((name.to_owned(), value.to_owned()));
    }
}

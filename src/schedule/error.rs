//! An error or a warning about a schedule's text.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub struct SyntaxError {
    pub message: String,
    pub remedy: String,
    /// The schedule has too few or too many fields. The crontab parser gives its own remedy for that.
    pub is_field_count: bool,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.remedy)
    }
}

impl std::error::Error for SyntaxError {}

pub(super) fn error(message: impl Into<String>, remedy: impl Into<String>) -> SyntaxError {
    SyntaxError { message: message.into(), remedy: remedy.into(), is_field_count: false }
}

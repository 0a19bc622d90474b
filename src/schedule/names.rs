//! The English names of months and weekdays, as schedules spell them.

#[rustfmt::skip]
pub const MONTHS: [&str; 12] = [
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november", "december",
];
/// From Sunday, which is 0 to cron.
pub const WEEKDAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];

/// The first three letters of one of these names.
pub fn abbreviate(name: &str) -> &str {
    &name[..3]
}

/// The index of the name whose abbreviation is `word`, in any letter case.
pub fn index_of_abbreviation(names: &[&str], word: &str) -> Option<usize> {
    names.iter().position(|name| abbreviate(name).eq_ignore_ascii_case(word))
}

//! Reads the values of the keys that limit a job's resources.

use std::collections::BTreeMap;
use std::time::Duration;

use super::value::{Parsed, Value};
use crate::model::text::nearest;
use crate::model::{Rlimit, RlimitUnit};

/// Less is too little to start any program.
const MIN_MEMORY: u64 = 1 << 20;
const MAX_CPU_PERCENT: u32 = 1_000_000;
/// The highest `pid_max` of Linux.
const MAX_PROCESSES: i64 = 1 << 22;

/// Names of limits.conf(5) that `limits` does not take, each with its error.
const REFUSED: &[(&str, &str)] = &[
    ("rss", "Linux does not enforce `rss`; use the job's key `memory_max`"),
    ("locks", "Linux does not enforce `locks`; use `nofile`, which limits the files that can be open to be locked"),
    ("priority", "`priority` is no limit; use the job's key `nice`"),
    ("maxlogins", "`maxlogins` limits logins, and a run is none; use `overlap` or `processes_max`"),
    ("maxsyslogins", "`maxsyslogins` limits logins, and a run is none; use `overlap` or `processes_max`"),
];

fn is_unlimited(value: Value) -> bool {
    let words = ["unlimited", "infinity", "max", "-1"];
    value.text_or_number().is_ok_and(|text| words.iter().any(|word| text.eq_ignore_ascii_case(word)))
}

/// None for the values that mean no limit.
fn unless_unlimited<'a, T>(value: Value<'a>, read: impl FnOnce(Value<'a>) -> Parsed<T>) -> Parsed<Option<T>> {
    if is_unlimited(value) { Ok(None) } else { value.optional(read) }
}

pub fn memory_max(value: Value) -> Parsed<Option<u64>> {
    unless_unlimited(value, |value| match value.size()? {
        ..MIN_MEMORY => value.error("this is too small; use at least \"1MiB\", or false for no limit"),
        size => Ok(size),
    })
}

pub fn cpu_max(value: Value) -> Parsed<Option<u32>> {
    unless_unlimited(value, |value| {
        let percent = value.text_or_number()?.strip_suffix('%').and_then(|number| number.trim().parse().ok());
        match percent {
            Some(percent @ 1..=MAX_CPU_PERCENT) => Ok(percent),
            _ => value.error(
                "this is not a whole percentage above 0; write \"50%\" for half a processor, or \"200%\" for two",
            ),
        }
    })
}

pub fn processes_max(value: Value) -> Parsed<Option<u32>> {
    unless_unlimited(value, |value| value.number(1..=MAX_PROCESSES))
}

/// Merges the key `limits` into the inherited ones. `false` removes one of those, or all.
pub fn merge_rlimits(rlimits: &mut BTreeMap<Rlimit, Option<u64>>, value: Value) -> Parsed<()> {
    let Some(table) = value.optional(|value| value.table("{ nofile = 8192, core = 0 }"))? else {
        rlimits.clear();
        return Ok(());
    };
    for (name, item) in table {
        let rlimit = rlimit_named(name.get_ref()).map_err(|error| (name.span(), error))?;
        match value.inner(item).optional(|item| rlimit_value(rlimit, item))? {
            Some(limit) => rlimits.insert(rlimit, limit),
            None => rlimits.remove(&rlimit),
        };
    }
    Ok(())
}

fn rlimit_named(name: &str) -> Result<Rlimit, String> {
    if let Some(rlimit) = Rlimit::ALL.iter().find(|rlimit| rlimit.as_str() == name) {
        return Ok(*rlimit);
    }
    let lower = name.to_lowercase();
    let bare = without_prefix(&lower).unwrap_or(&lower);
    if let Some((_, error)) = REFUSED.iter().find(|(refused, _)| *refused == bare) {
        return Err((*error).into());
    }
    let names = || Rlimit::ALL.iter().map(|rlimit| rlimit.as_str());
    Err(match nearest(bare, names()) {
        Some(meant) => format!("unknown limit `{name}`; did you mean `{meant}`?"),
        None => format!("unknown limit `{name}`; use {}", names().collect::<Vec<_>>().join(", ")),
    })
}

/// Strips the start of systemd's `LimitNOFILE` or of C's `RLIMIT_NOFILE`, in lower case.
fn without_prefix(name: &str) -> Option<&str> {
    Some(name.strip_prefix("limit").or_else(|| name.strip_prefix("rlimit"))?.trim_start_matches(['_', '-']))
}

/// The remedy for an unknown key of a job that is meant as an entry of `limits`, such as `LimitNOFILE` or `nofile`.
pub fn remedy_for_key(key: &str) -> Option<String> {
    let lower = key.to_lowercase();
    // A bare `cpu`, `as` or `Nice` more probably means another key.
    let is_unambiguous = !["cpu", "as", "nice", "locks"].contains(&lower.as_str());
    let bare = without_prefix(&lower).or(is_unambiguous.then_some(&lower))?;
    if let Some((_, error)) = REFUSED.iter().find(|(refused, _)| *refused == bare) {
        return Some(error.replace("; ", ", so "));
    }
    let rlimit = Rlimit::ALL.iter().find(|rlimit| rlimit.as_str() == bare)?;
    Some(format!("did you mean `limits = {{ {rlimit} = … }}`?"))
}

/// A limit in the unit of setrlimit(2). A plain number is in the unit of limits.conf(5).
fn rlimit_value(rlimit: Rlimit, value: Value) -> Parsed<Option<u64>> {
    let is_number = value.toml.get_ref().is_integer();
    let times = |unit: u64| value.number::<u64>(0..=i64::MAX / unit as i64).map(|number| number * unit);
    let limit = match rlimit.unit() {
        // Here -1 is a niceness like any other.
        RlimitUnit::Niceness if is_number || !is_unlimited(value) => (20 - value.number::<i64>(-20..=19)?) as u64,
        _ if is_unlimited(value) => return Ok(None),
        RlimitUnit::Kibibytes if is_number => times(1024)?,
        RlimitUnit::Bytes if is_number => times(1)?,
        RlimitUnit::Kibibytes | RlimitUnit::Bytes => value.size()?,
        RlimitUnit::Minutes if is_number => times(60)?,
        RlimitUnit::Minutes => value.duration_at_least(Duration::from_secs(1))?.as_secs(),
        RlimitUnit::Count | RlimitUnit::Niceness => value.number(0..=u32::MAX.into())?,
    };
    Ok(Some(limit))
}

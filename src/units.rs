//! Durations and sizes as people write and read them.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

pub const MAX_DURATION: Duration = Duration::from_secs(3650 * 86_400);
/// The step between an inclusive bound and an exclusive one.
pub const NANOSECOND: SignedDuration = SignedDuration::from_nanos(1);

/// Reads `90s`, `1h30m`, `2 days` and the like. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(format!(
            "`{text}` has no unit; write \"{text}s\" for seconds, \"{text}m\" for minutes or \"{text}h\" for hours"
        ));
    }
    // The parser also takes `1:30:00`, whose cousin `1:30` has two readings.
    let span = jiff::fmt::friendly::SpanParser::new().parse_span(text.to_lowercase()).ok();
    let exact = span.and_then(|span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    match exact.and_then(|exact| Duration::try_from(exact).ok()) {
        Some(duration) if duration <= MAX_DURATION => Ok(duration),
        Some(_) => Err(format!("`{text}` is longer than the limit of 3650 days")),
        None => Err(format!(
            "`{text}` is not a duration; write a number with ms, s, m, h, d or w, as in \"90s\" or \"1h30m\""
        )),
    }
}

/// Reads `512KiB`, `1 GB` and the like.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.split_whitespace().collect::<String>().parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64())
        .map_err(|_| format!("`{text}` is not a size; write it as \"512KiB\", \"10MiB\" or \"1GiB\""))
}

/// A size as a table would give it: `512.0KiB`, `1.5GiB`.
pub fn format_kibibytes(kibibytes: u64) -> String {
    bytesize::ByteSize(kibibytes.saturating_mul(1024)).to_string().replace(' ', "")
}

/// A duration in its two largest units: `350ms`, `4.2s`, `20m12s`, `3d4h`.
pub fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let pair = |large: u64, large_unit, small: u64, small_unit| match seconds % large / small {
        0 => format!("{}{large_unit}", seconds / large),
        rest => format!("{}{large_unit}{rest}{small_unit}", seconds / large),
    };
    match seconds {
        0 => format!("{}ms", duration.as_millis()),
        1..10 if duration.subsec_millis() >= 100 => format!("{seconds}.{}s", duration.subsec_millis() / 100),
        1..60 => format!("{seconds}s"),
        60..3600 => pair(60, 'm', 1, 's'),
        3600..86_400 => pair(3600, 'h', 60, 'm'),
        _ => pair(86_400, 'd', 3600, 'h'),
    }
}

pub fn format_millis(millis: u64) -> String {
    format_duration(Duration::from_millis(millis))
}

/// How long after `since` it is at `now`.
pub fn format_age(since: Timestamp, now: Timestamp) -> String {
    format_duration(now.duration_since(since).try_into().unwrap_or_default())
}

/// `1 job`, `2 jobs`.
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    match number.into() {
        1 => format!("1 {noun}"),
        number => format!("{number} {noun}s"),
    }
}

/// Reads an address to listen on. A port alone means the loopback interface, and `:PORT` every interface.
pub fn parse_address(text: &str) -> Result<std::net::SocketAddr, String> {
    let full = match text.trim().rsplit_once(':') {
        None => format!("127.0.0.1:{}", text.trim()),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(_) => text.trim().to_owned(),
    };
    full.parse()
        .map_err(|_| format!("`{text}` is not an address; write an IP address and a port, as \"127.0.0.1:9746\""))
}

//! How long a round may take, and how soon one that has failed is followed by the next.

use std::time::Duration;

use crate::store::{ACQUIRE_TIMEOUT, with_jitter};
use crate::sys::clock::uptime;

/// The delay after a failure doubles between these.
const RETRY_DELAY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(1));
/// A connection that has died silently is noticed after this long. The limit grows for a store that is slow.
const FIRST_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Backoff {
    /// How many rounds in a row have failed.
    pub failures: u32,
    /// The uptime of the next try, after a failure.
    pub retry_at: Option<Duration>,
    time_limit: Duration,
}

impl Backoff {
    pub fn time_limit(&self, lease: Duration) -> Duration {
        self.time_limit.max(FIRST_TIME_LIMIT.min(lease / 2))
    }

    pub fn note_success(&mut self, took: Duration) {
        *self = Self { time_limit: (took * 4).min(ACQUIRE_TIMEOUT), ..Self::default() };
    }

    pub fn note_failure(&mut self, has_timed_out: bool, lease: Duration) {
        if has_timed_out {
            self.time_limit = (self.time_limit(lease) * 2).min(ACQUIRE_TIMEOUT).min(lease);
        }
        let delay = RETRY_DELAY.0.saturating_mul(1 << self.failures.min(16)).min(RETRY_DELAY.1);
        self.retry_at = Some(uptime() + with_jitter(delay));
        self.failures += 1;
    }
}

//! What crontab(1) asks of the daemon on behalf of an ordinary user. It is always about the caller's own crontab.
//!
//! A crontab travels in frames of output, since it need not be UTF-8.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum CrontabRequest {
    /// The answer has at least one frame of output if there is a crontab.
    List,
    /// The daemon sends an empty frame of output, and the caller then sends the crontab in one.
    Install,
    /// The answer has an empty frame of output if there was a crontab.
    Remove,
}

//! A run that waits, as `status` shows it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::Trigger;
use super::holder::Holder;
use super::name::RunId;
use super::wait::Wait;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitingRun {
    pub run: RunId,
    pub trigger: Trigger,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
    pub wait: Wait,
    /// Who has the lock, or the longest-held place in the pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    /// When it gives up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

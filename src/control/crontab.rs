//! What crontab(1) asks of the daemon on behalf of an ordinary user.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum CrontabRequest {
    List,
}

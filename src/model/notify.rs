//! An entry of `notify`: where alerts go, and about which troubles.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::secret::Secret;
use super::string_enum::string_enum;

/// Queued alerts refer to an entry by a hash of its JSON. So a key that is not set must add nothing to that JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notify {
    #[serde(flatten)]
    pub target: Target,
    /// The troubles that it is notified of. None stands for all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on: Option<BTreeSet<Trouble>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Webhook(Webhook),
    Mail(String),
    Command(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    pub url: Secret,
    /// Whether the end of the run's output is sent too.
    pub output: bool,
    /// None leaves it to the URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<Format>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, Secret>,
    /// What requests are signed with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Secret>,
}

string_enum!(
    /// What an alert is about.
    Trouble {
        Failure = "failure",
        Timeout = "timeout",
        SpawnFailed = "spawn_failed",
        Lost = "lost",
        LockLost = "lock_lost",
        LockError = "lock_error",
        Shutdown = "shutdown",
        Missed = "missed",
        /// One slot of an infrequent job.
        Skipped = "skipped",
        Blocked = "blocked",
        Replaced = "replaced",
        Slow = "slow",
        CrashLoop = "crash_loop",
        PiledUp = "piled_up",
        TableRejected = "table_rejected",
        StoreDown = "store_down",
    }
);

string_enum!(
    /// The form of a webhook's request. `notify/formats.rs` describes each.
    Format {
        /// solocron's own.
        Json = "json",
        DingTalk = "dingtalk",
        Discord = "discord",
        Feishu = "feishu",
        GoogleChat = "google-chat",
        Mattermost = "mattermost",
        Ntfy = "ntfy",
        Slack = "slack",
        Teams = "teams",
        Telegram = "telegram",
        UptimeKuma = "uptime-kuma",
        WeCom = "wecom",
    }
);

/// What became of the test that `solocron notify --test` has for one target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestReport {
    /// The job that has the target. None stands for `[defaults]`.
    pub job: Option<Name>,
    /// For example `webhook 2`. It is never a URL.
    pub target: String,
    pub result: TestResult,
    pub answer: String,
}

string_enum!(TestResult {
    Ok = "ok",
    Failed = "failed",
    Skipped = "skipped",
});

impl Notify {
    pub fn mail(to: &str) -> Self {
        Self { target: Target::Mail(to.to_owned()), on: None }
    }

    pub fn wants(&self, trouble: Trouble) -> bool {
        self.on.as_ref().is_none_or(|troubles| troubles.contains(&trouble))
    }

    pub fn webhook(&self) -> Option<&Webhook> {
        if let Target::Webhook(webhook) = &self.target { Some(webhook) } else { None }
    }
}

impl Webhook {
    /// Its secrets other than the URL.
    pub fn credentials(&self) -> impl Iterator<Item = &Secret> {
        self.headers.values().chain(&self.secret)
    }
}

impl Trouble {
    /// Whether no output of the command would show it, so that a crontab's `MAILTO` gets the alert. Slots that are
    /// missed or interrupted reach it by a rule of their own, in `notify/job_alerts.rs`.
    pub fn is_silent(self) -> bool {
        let prevents_start = [Self::SpawnFailed, Self::LockError, Self::Skipped, Self::Blocked, Self::TableRejected];
        prevents_start.contains(&self) || self == Self::PiledUp
    }

    /// Whether the slot that it is about, if any, is over and has not succeeded.
    pub fn settles_slot(self) -> bool {
        !matches!(self, Self::Slow | Self::PiledUp)
    }
}

//! Notifies people and monitors of what has happened: alerts, pings, and a crontab's mail.
//!
//! The `policy` turns events into notifications, which wait in the `outbox`. Neither does any I/O; the `notifier` joins
//! them and saves them in the state folder. For each try at a delivery, a child process turns the notification into a
//! `payload` and sends it (`deliver`).
//!
//! To add a kind of trouble:
//!
//! 1. Add a `Trouble` variant in `model/notify.rs`, from which `on` and the schema have it, and its headline in
//!    `alert.rs`. If no output would show it, list it in `is_silent`, so that a crontab's `MAILTO` gets it.
//! 2. Return it from `judge` in `trouble.rs`. Reminders follow, and the next success that is no trouble is the recovery.
//! 3. The policy sees one event at a time. Trouble that arises while a run is running needs a timer, as `Slow` has in
//!    `Policy::set_timer`. Trouble that depends on earlier events needs a field in `IncidentTracker`, counted in its `is_empty`. That
//!    is saved in `alerts.json`, so give the field `#[serde(default)]`.
//! 4. List it in `docs/alerts.md`.
//!
//! To add a service that takes webhooks, add a `model::Format` variant, describe it in `formats.rs`, give it a mock in
//! `tests/alerts/mocks.rs`, and list it in `docs/alerts.md`.
//!
//! To add a kind of alert target:
//!
//! 1. Add a variant to `model::Target`. Parse it in `table/notify.rs`, whose error lists the forms, and
//!    add it to `table/schema.rs`.
//! 2. Give it a label and a destination in `address.rs`, and a payload in `payload.rs`. The compiler points at each.
//! 3. If it is neither an HTTP request nor a program to run, add a [`Payload`] variant and send that in `deliver.rs`. That
//!    process is root until it switches user, so decide in `crontab/restrict.rs` whether users' crontabs may name it.
//! 4. A delivery is retried for a day. `Notifier::finish_delivery` sets a lower limit where a repeat does harm.

mod address;
mod advice;
mod alert;
mod answer;
mod chain;
mod chat;
mod child;
mod deliver;
mod digest;
mod formats;
mod http;
mod incident;
mod job_alerts;
pub mod mail;
mod notification;
mod notifier;
mod outbox;
mod payload;
mod ping;
mod policy;
mod proxy;
mod runs;
mod service;
mod test_alerts;
mod trouble;
mod webhook;

pub use address::{Address, Channel};
pub use alert::{Alert, AlertState};
pub use answer::MAX_RETRY_AFTER;
pub use chain::Dependents;
pub use child::DeliveryOutput;
pub use deliver::deliver;
pub use formats::recognise;
pub use incident::IncidentTracker;
pub use job_alerts::JobAlerts;
pub use notification::{Failure, Message, Notification};
pub use notifier::{Delivery, Notifier};
pub use outbox::{Dropped, Outbox};
pub use payload::{DeliveryRequest, Payload};
pub use policy::{Policy, StoreNews};
pub use test_alerts::{TestAlert, TestScope, test_alerts};

//! Notifies people and monitors of what has happened: alerts, pings, and a crontab's mail.
//!
//! The `policy` turns events into notifications, which wait in the `outbox`. Neither does any I/O; the `notifier` joins
//! them and saves them in the state folder. For each try at a delivery, a child process turns the notification into a
//! `payload` and sends it (`deliver`).
//!
//! To add a kind of trouble:
//!
//! 1. Add a [`Trouble`] variant and its headline in `alert.rs`. If the command never starts in it, list it in
//!    `prevents_start`, so that a crontab's `MAILTO` gets the alert.
//! 2. Return it from `trouble_in` in `policy.rs`. Reminders and the recovery then follow from `incident.rs`.
//!
//! To add a kind of alert target:
//!
//! 1. Add a variant to `model::Notify`, and parse it in `Value::notify` in `table/value.rs`.
//! 2. Give it a label and a destination in `address.rs`, and a payload in `payload.rs`. The compiler points at each.
//! 3. If it is neither an HTTP POST nor a program to run, add a [`Payload`] variant and send that in `deliver.rs`.

mod address;
mod alert;
mod deliver;
mod http;
mod incident;
pub mod mail;
mod notification;
mod notifier;
mod outbox;
mod payload;
mod policy;
mod proxy;

pub use address::{Address, Channel};
pub use alert::{Alert, AlertState, Trouble};
pub use deliver::deliver;
pub use notification::{Failure, Message, Notification};
pub use notifier::{Delivery, Notifier};
pub use outbox::{Dropped, Outbox};
pub use payload::{DeliveryRequest, Payload};
pub use policy::Policy;

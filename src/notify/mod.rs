//! Sends alerts, pings and mail.

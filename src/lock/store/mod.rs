//! Locks across hosts.

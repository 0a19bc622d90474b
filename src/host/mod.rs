//! The cron daemon and the service manager that this host already has.

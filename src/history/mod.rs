//! Past events in SQLite, fed from the event log.

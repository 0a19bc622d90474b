//! Finds duplicate triggers, and locks that do not lock.

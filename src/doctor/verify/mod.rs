//! Tests a job's lock by experiment, with real runners and a harmless copy of the job.

mod checks;
mod test_job;
mod test_run;

pub use checks::{Check, verify};

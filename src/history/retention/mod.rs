//! Keeps the state folder within `keep_history` and `max_state_size`.
//!
//! [`tidy`] does the work, whenever enough has happened since it last did. The daemon leaves it to a child, and so
//! never opens the database for it. With no daemon, `lock` and `run` do it themselves once their command has ended.

mod after_run;
mod due;
mod log_files;
mod space;
mod tidy;

pub use after_run::{after_output, after_run};
pub use due::{BACKLOG, TidyRecord, horizon, limits};
pub use log_files::logged_on;
pub use space::BLOCK;
pub use tidy::{SPARED, Tidied, Unread, tidy};

//! Keeps the state folder within `keep_history` and `max_state_size`.
//!
//! [`tidy`] does the work, whenever enough has happened since it last did (`due`). The daemon runs it in a child, and
//! so never opens the database for it. With no daemon, `solocron lock` and `solocron run` call it once their command
//! has ended (`after_run`).

mod after_run;
mod due;
mod events;
mod log_files;
mod other_files;
mod outputs;
mod pass;
mod space;
mod tidy;

pub use after_run::{tidy_if_due, tidy_now};
pub use due::{TidyRecord, horizon, limits};
pub use events::UnreadLogs;
pub use log_files::event_log_bytes;
pub use space::BLOCK_BYTES;
pub use tidy::{EXIT_UNREAD_LOGS, Tidied, tidy};

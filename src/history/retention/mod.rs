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

pub use after_run::{after_output, after_run};
pub use due::{TidyRecord, horizon, limits};
pub use events::Unread;
pub use log_files::logged_on;
pub use space::BLOCK;
pub use tidy::{SPARED, Tidied, tidy};

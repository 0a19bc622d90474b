//! The shared vocabulary: job, slot, run, attempt, lock, holder, store and event.

mod event;
mod holder;
mod job;
mod name;
mod problem;
mod run;
mod state;
mod status;
mod table;
pub mod text;
pub mod words;

pub use event::*;
pub use holder::*;
pub use job::*;
pub use name::*;
pub use problem::*;
pub use run::*;
pub use state::*;
pub use status::*;
pub use table::*;

//! The shared vocabulary: job, slot, run, attempt, lock, holder, store and event.

mod event;
mod holder;
mod job;
mod name;
mod problem;
mod run;
mod settings;
mod status;
mod table;
pub mod text;

pub use event::*;
pub use holder::*;
pub use job::*;
pub use name::*;
pub use problem::*;
pub use run::*;
pub use settings::*;
pub use status::*;
pub use table::*;

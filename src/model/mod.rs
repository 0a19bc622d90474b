//! The shared vocabulary: job, slot, run, attempt, lock, holder, store and event. It is data only, and does no I/O.

mod blocked;
mod event;
mod event_text;
mod holder;
mod job;
mod limits;
mod marker;
mod name;
mod notice;
mod pause;
mod problem;
mod run;
mod settings;
mod status;
mod store_kind;
mod string_enum;
mod table;
pub mod text;
mod wait;

pub use blocked::*;
pub use event::*;
pub use event_text::run_slot_command;
pub use holder::*;
pub use job::*;
pub use limits::{IoClass, Limits, Rlimit, RlimitUnit};
pub use marker::*;
pub use name::*;
pub use notice::*;
pub use pause::*;
pub use problem::*;
pub use run::*;
pub use settings::*;
pub use status::*;
pub use store_kind::StoreKind;
pub use table::*;
pub use wait::*;

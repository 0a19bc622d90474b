//! Turns the text of tables and crontabs into jobs. Nothing here opens a file.

pub mod crontab;
pub mod env_file;
mod keys;
mod schema;
mod source;
mod toml_file;
mod value;

pub use schema::schema;
pub use source::Source;
pub use toml_file::{Included, Main, Reader};
pub use value::is_variable_name;

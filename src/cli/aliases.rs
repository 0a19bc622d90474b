//! What the program does when it is called through a link with another name.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

/// None when the name is not one that stands for another program.
pub fn dispatch(_arguments: &[OsString]) -> Option<Result<ExitCode>> {
    None
}

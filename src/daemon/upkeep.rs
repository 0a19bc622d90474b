//! Keeps the state folder within its limits.

use std::rc::Rc;

use super::Daemon;
use crate::model::StateDir;

pub(super) async fn serve(_daemon: Rc<Daemon>) {}

/// Called after a run that no daemon started.
pub fn after_run(_state: &StateDir) {}

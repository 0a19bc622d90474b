//! Serves `listen`.

use std::rc::Rc;

use anyhow::{Result, ensure};

use super::Daemon;

pub fn start(daemon: &Rc<Daemon>) -> Result<()> {
    ensure!(daemon.options.listen.or(daemon.table().listen).is_none(), "this build cannot listen");
    Ok(())
}

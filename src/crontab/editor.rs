//! Edits a user's crontab in their editor, for `crontab -e`. An edit that cannot be installed is never thrown away.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::host::spool::normalize;
use super::user_crontab::UserCrontab;
use crate::model::Problem;
use crate::sys::spawn::{self, ProcessGroup};

const TEMPLATE: &str = "# minute hour day month weekday  command\n";

pub enum Edited {
    Unchanged,
    Installed,
}

/// What to do with the text that the editor has saved.
pub enum Decision {
    Install,
    EditAgain,
}

/// Lets the user edit a copy of their crontab, and installs it if it has changed.
///
/// `review` is given the problems of each changed version. It shows them and decides what happens, or fails to give up.
pub fn edit(crontab: &UserCrontab, review: impl Fn(&[Problem]) -> Result<Decision>) -> Result<Edited> {
    let original = crontab.read()?;
    let folder = nix::unistd::mkdtemp(&std::env::temp_dir().join("crontab.XXXXXX"));
    let folder = folder.with_context(|| format!("cannot make a folder in {}", std::env::temp_dir().display()))?;
    // Editors choose their highlighting by this name.
    let file = folder.join("crontab");
    let initial = original.as_deref().unwrap_or(TEMPLATE.as_bytes());
    let edit_and_install = || {
        fs::write(&file, initial)?;
        loop {
            run_editor(&file)?;
            let edited = crontab.read_input(Some(&file))?;
            if edited == normalize(initial) {
                return Ok(Edited::Unchanged);
            }
            if let Decision::Install = review(&crontab.validate(&file, &edited))? {
                ensure!(crontab.read()? == original, "the crontab has been changed meanwhile, so nothing is installed");
                crontab.install(&edited)?;
                return Ok(Edited::Installed);
            }
        }
    };
    let result = edit_and_install();
    if let Err(error) = &result
        && fs::read(&file).is_ok_and(|edited| edited != initial)
    {
        bail!("{error:#}; your edit is in {}", file.display());
    }
    let _ = fs::remove_dir_all(folder);
    result
}

fn run_editor(file: &Path) -> Result<()> {
    let chosen = ["VISUAL", "EDITOR"].into_iter().filter_map(std::env::var_os).find(|editor| !editor.is_empty());
    let usual = ["/usr/bin/sensible-editor", "/usr/bin/editor"].into_iter().find(|path| Path::new(path).exists());
    let editor = chosen.unwrap_or_else(|| usual.unwrap_or("vi").into());
    let text = [editor.as_os_str(), "\"$1\"".as_ref()].join(" ".as_ref());
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(text).arg("sh").arg(file);
    // Ctrl-C is for the editor. It reaches this process too, so it is blocked here.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT]).thread_block()?;
    let pid = spawn::start(&mut shell, ProcessGroup::Inherit);
    let ended = waitpid(Pid::from_raw(pid.context("cannot start the editor")?), None)?;
    ensure!(
        matches!(ended, WaitStatus::Exited(_, 0)),
        "the editor `{}` failed, so nothing is installed",
        editor.display()
    );
    Ok(())
}

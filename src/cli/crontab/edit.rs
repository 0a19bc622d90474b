//! `crontab -e`. An edit that cannot be installed is never thrown away.

use std::ffi::OsString;
use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::cli::print;
use crate::crontab::UserCrontab;
use crate::crontab::host::spool::normalize;
use crate::sys::spawn::{self, Spawn};

const TEMPLATE: &str = "# minute hour day month weekday  command\n";

pub fn run(keeper: &UserCrontab) -> Result<()> {
    let before = keeper.read()?;
    let folder = nix::unistd::mkdtemp(&std::env::temp_dir().join("crontab.XXXXXX"));
    let folder = folder.with_context(|| format!("cannot make a folder in {}", std::env::temp_dir().display()))?;
    // Editors choose their highlighting by this name.
    let draft = folder.join("crontab");
    let shown = before.as_deref().unwrap_or(TEMPLATE.as_bytes());
    let result = fs::write(&draft, shown).map_err(Into::into).and_then(|()| revise(keeper, &draft, shown, &before));
    match result {
        Err(error) if fs::read(&draft).is_ok_and(|edited| edited != shown) => {
            Err(anyhow!("{error:#}; your edit is in {}", draft.display()))
        }
        result => {
            let _ = fs::remove_dir_all(folder);
            result
        }
    }
}

fn revise(keeper: &UserCrontab, draft: &Path, shown: &[u8], before: &Option<Vec<u8>>) -> Result<()> {
    loop {
        editor(draft)?;
        let edited = super::read(keeper, Some(draft))?;
        if edited == normalize(shown) {
            print::to_stderr("no changes made");
            return Ok(());
        } else if super::is_sound(keeper, draft, &edited, false) {
            ensure!(keeper.read()? == *before, "the crontab has been changed meanwhile, so nothing is installed");
            return keeper.install(&edited).inspect(|()| print::to_stderr("the new crontab is installed"));
        }
        ensure!(
            io::stdin().is_terminal() && super::confirm("Edit it again?"),
            "the crontab has errors, and is not installed"
        );
    }
}

fn editor(draft: &Path) -> Result<()> {
    let chosen = ["VISUAL", "EDITOR"].into_iter().filter_map(std::env::var_os).find(|editor| !editor.is_empty());
    let usual = ["/usr/bin/sensible-editor", "/usr/bin/editor"].into_iter().find(|path| Path::new(path).exists());
    let editor = chosen.unwrap_or_else(|| usual.unwrap_or("vi").into());
    let text = [editor.as_os_str(), "\"$1\"".as_ref()].join(" ".as_ref());
    let argv: [OsString; 5] = ["sh".into(), "-c".into(), text, "sh".into(), draft.into()];
    // Ctrl-C is for the editor. It reaches this process too, which lets it stay pending.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT]).thread_block()?;
    let pid =
        Spawn { argv: &argv, env: &spawn::entries(std::env::vars_os()), ..Spawn::default() }.start("/bin/sh".as_ref());
    let ended = waitpid(Pid::from_raw(pid.context("cannot start the editor")?), None)?;
    ensure!(
        matches!(ended, WaitStatus::Exited(_, 0)),
        "the editor `{}` failed, so nothing is installed",
        editor.display()
    );
    Ok(())
}

//! Finds and reads the TOML files of a table: the main file, and those that it includes.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::loaded::Loaded;
use super::source::Source;
use super::toml_file::{IncludePattern, Reader};
use super::trust::Trust;
use crate::model::{Problem, Settings, Sources, Table};
use crate::state::passwd_home;
use crate::sys;
use crate::sys::file::decode;

/// Where the table is when nobody names one.
pub fn default_path() -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.has_root());
    let home = || passwd_home().or_else(|| variable("HOME")).map(|home| home.join(".config"));
    let folder = if sys::user::uid() == 0 { None } else { variable("XDG_CONFIG_HOME").or_else(home) };
    folder.unwrap_or_else(|| "/etc".into()).join("solocron/solocron.toml")
}

/// Reads the main file and its included files into `loaded`. Every job starts from the settings `base`.
pub fn load_toml(sources: &Sources, base: Settings, loaded: &mut Loaded) {
    loaded.table.defaults = Arc::new(base.clone());
    // Nobody has vouched for a table that was found at the default path.
    let trust = if sources.config_is_default { Trust::OwnedBy(sys::user::uid()) } else { Trust::Any };
    let includes = match &sources.config {
        Some(path) => load_main_file(loaded, path, trust, sources, base),
        None => Vec::new(),
    };
    loaded.rejected = loaded.problems.iter().any(Problem::is_error);
    if let Some(main) = &sources.config {
        load_included_files(loaded, main, &includes, trust, sources);
    }
}

fn read_toml(loaded: &mut Loaded, path: &Path, trust: Trust) -> io::Result<String> {
    decode(loaded.read(path, trust, Table::MAX_FILE_BYTES)?)
}

/// Returns the file's `include` patterns.
fn load_main_file(
    loaded: &mut Loaded,
    path: &Path,
    trust: Trust,
    sources: &Sources,
    base: Settings,
) -> Vec<IncludePattern> {
    let message = match read_toml(loaded, path, trust) {
        Ok(text) => {
            let main = Reader::new(&Source::new(path, &text), &mut loaded.problems).main(base);
            loaded.table = main.table;
            return main.include;
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => format!("cannot read the table: {error}"),
        // A daemon that runs the host's crontabs needs no table.
        Err(_) if sources.config_is_default && sources.system => return Vec::new(),
        Err(_) => "there is no table here; `solocron init` prints one to start from, and -c names another".into(),
    };
    loaded.problems.push(Problem::error(path, message));
    Vec::new()
}

fn load_included_files(loaded: &mut Loaded, main: &Path, includes: &[IncludePattern], trust: Trust, sources: &Sources) {
    let mut seen = HashSet::from([main.to_owned()]);
    for IncludePattern { pattern, line } in includes {
        let paths = match expand(loaded, pattern) {
            Ok(paths) => paths,
            Err(error) => {
                let message = format!("cannot include {}: {error}", pattern.display());
                loaded.problems.push(Problem::error(main, message).on_line(*line));
                continue;
            }
        };
        // Only someone who is reviewing the table is warned. To a daemon, an empty folder for more files is normal.
        if paths.is_empty() && sources.preview {
            let text = format!("the `include` pattern {} matches no file; correct it, or remove it", pattern.display());
            loaded.problems.push(Problem::warning(main, text).on_line(*line));
        }
        for path in paths {
            if seen.insert(path.clone()) {
                load_included_file(loaded, &path, trust);
            }
        }
    }
}

/// The files that a pattern matches. A pattern with no wildcard stands for its file, present or not.
fn expand(loaded: &mut Loaded, pattern: &Path) -> Result<Vec<PathBuf>, String> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = |pattern: &Path| -> Result<Vec<PathBuf>, String> {
        let found = glob::glob_with(&pattern.to_string_lossy(), options).map_err(|error| error.msg.to_owned())?;
        found.collect::<Result<_, _>>().map_err(|error| error.to_string())
    };
    let has_wildcard = |path: &Path| path.to_string_lossy().contains(['*', '?', '[']);
    if !has_wildcard(pattern) {
        return Ok(vec![pattern.to_owned()]);
    }
    // Watch each folder in which a new match can appear.
    for folder in pattern.ancestors().skip(1) {
        if !has_wildcard(folder) {
            loaded.watch.insert(folder.to_owned());
            break;
        }
        loaded.watch.extend(matches(folder)?);
    }
    Ok(matches(pattern)?.into_iter().filter(|path| !path.is_dir() && !path.to_string_lossy().ends_with('~')).collect())
}

fn load_included_file(loaded: &mut Loaded, path: &Path, trust: Trust) {
    let before = loaded.problems.len();
    let jobs = match read_toml(loaded, path, trust) {
        Ok(text) => Reader::new(&Source::new(path, &text), &mut loaded.problems).included(&loaded.table.defaults),
        Err(error) => {
            loaded.problems.push(Problem::error(path, format!("cannot read this included file: {error}")));
            Vec::new()
        }
    };
    if loaded.problems[before..].iter().any(Problem::is_error) {
        loaded.failed.insert(path.into());
    } else {
        loaded.table.jobs.extend(jobs);
    }
}

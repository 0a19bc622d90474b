//! Finds and reads the TOML files of a table: the main file, and those that it includes.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::loaded::Loaded;
use super::source::Source;
use super::toml_file::{Included, Reader};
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
    let include = sources.config.as_ref().map(|path| main_file(loaded, path, sources, base)).unwrap_or_default();
    loaded.rejected = loaded.problems.iter().any(Problem::is_error);
    if let Some(main) = &sources.config {
        included_files(loaded, main, &include, sources.config_is_default);
    }
}

fn read_toml(loaded: &mut Loaded, path: &Path, unnamed: bool) -> io::Result<String> {
    decode(loaded.read(path, unnamed.then(sys::user::uid), Table::MAX_FILE_BYTES)?)
}

fn main_file(loaded: &mut Loaded, path: &Path, sources: &Sources, base: Settings) -> Vec<Included> {
    let text = match read_toml(loaded, path, sources.config_is_default) {
        Ok(text) => text,
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            loaded.problems.push(Problem::error(path, format!("cannot read the table: {error}")));
            return Vec::new();
        }
        Err(_) if sources.config_is_default && sources.system => return Vec::new(),
        Err(_) => {
            loaded.problems.push(Problem::error(
                path,
                "there is no table here; `solocron init` prints one to start from, and -c names another",
            ));
            return Vec::new();
        }
    };
    let main = Reader::new(&Source::new(path, &text), &mut loaded.problems).main(base);
    loaded.table = main.table;
    main.include
}

fn included_files(loaded: &mut Loaded, main: &Path, include: &[Included], unnamed: bool) {
    let mut seen = HashSet::from([main.to_owned()]);
    for Included { pattern, line } in include {
        for path in expand(loaded, pattern).unwrap_or_else(|error| {
            loaded
                .problems
                .push(Problem::error(main, format!("cannot include {}: {error}", pattern.display())).on_line(*line));
            Vec::new()
        }) {
            if seen.insert(path.clone()) {
                included_file(loaded, &path, unnamed);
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
    let is_wild = |path: &Path| path.to_string_lossy().contains(['*', '?', '[']);
    if !is_wild(pattern) {
        return Ok(vec![pattern.to_owned()]);
    }
    for folder in pattern.ancestors().skip(1) {
        if !is_wild(folder) {
            loaded.watch.insert(folder.to_owned());
            break;
        }
        loaded.watch.extend(matches(folder)?);
    }
    Ok(matches(pattern)?.into_iter().filter(|path| !path.is_dir() && !path.to_string_lossy().ends_with('~')).collect())
}

fn included_file(loaded: &mut Loaded, path: &Path, unnamed: bool) {
    let before = loaded.problems.len();
    let jobs = match read_toml(loaded, path, unnamed) {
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

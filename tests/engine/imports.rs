//! The rules for imports in `docs/architecture.md`, checked on the text of the source files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex_lite::Regex;

/// For each module, as `run::tree`, the modules that it names.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// Each module's code, without comments and unit tests.
fn sources() -> BTreeMap<String, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for file in glob::glob(root.join("**/*.rs").to_str().unwrap()).unwrap().map(Result::unwrap) {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let text = std::fs::read_to_string(&file).unwrap();
        let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
        let code: Vec<&str> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        sources.insert(path.to_str().unwrap().trim_end_matches("/mod").replace('/', "::"), code.join("\n"));
    }
    sources
}

/// Every path in some code, with `a::{b, c::d}` spelled out as `a::b` and `a::c::d`.
fn paths(code: &str) -> Vec<String> {
    let group = Regex::new(r"((?:\w+::)+)\{([^{}]*)\}").unwrap();
    let mut code = code.to_owned();
    while group.is_match(&code) {
        let spell_out = |found: &regex_lite::Captures| {
            found[2].split(',').map(|item| format!("{}{}", &found[1], item.trim())).collect::<Vec<_>>().join(", ")
        };
        code = group.replace_all(&code, spell_out).into_owned();
    }
    Regex::new(r"\w+(?:::\w+)+").unwrap().find_iter(&code).map(|path| path.as_str().to_owned()).collect()
}

fn imports(sources: &BTreeMap<String, String>) -> Graph {
    let mut graph = Graph::new();
    for (module, code) in sources {
        let imported = graph.entry(module.clone()).or_default();
        for path in paths(code) {
            let mut target: Vec<&str> = module.split("::").collect();
            for step in path.split("::") {
                match step {
                    "crate" => target.clear(),
                    "super" => target.truncate(target.len() - 1),
                    _ if sources.contains_key(&[&target[..], &[step]].concat().join("::")) => target.push(step),
                    _ => break,
                }
            }
            imported.insert(target.join("::"));
        }
        imported.remove(module);
    }
    graph
}

fn by_folder(graph: &Graph) -> Graph {
    let folder = |module: &String| module.split("::").next().unwrap().to_owned();
    let mut folders = Graph::new();
    for (module, imported) in graph {
        let others = imported.iter().map(folder).filter(|other| *other != folder(module));
        folders.entry(folder(module)).or_default().extend(others);
    }
    folders
}

/// The modules from which imports lead back to the module itself.
fn in_cycles(graph: &Graph) -> Vec<&String> {
    let reaches_itself = |start: &&String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            next.extend(graph.get(module).into_iter().flatten().filter(|imported| seen.insert(*imported)));
        }
        seen.contains(start)
    };
    graph.keys().filter(reaches_itself).collect()
}

#[test]
fn no_file_and_no_folder_is_in_an_import_cycle() {
    let graph = imports(&sources());
    assert_eq!(in_cycles(&graph), [""; 0]);
    assert_eq!(in_cycles(&by_folder(&graph)), [""; 0]);
}

#[test]
fn the_check_for_cycles_finds_one() {
    let sources =
        [("a", "pub use b::B;"), ("a::b", "use crate::{c::{self, C}, d};"), ("c", "use super::a::B;"), ("d", "")];
    let graph = imports(&sources.map(|(module, code)| (module.to_owned(), code.to_owned())).into());
    assert_eq!(in_cycles(&graph), ["a", "a::b", "c"]);
    assert_eq!(in_cycles(&by_folder(&graph)), ["a", "c"]);
}

#[test]
fn only_the_command_that_starts_the_daemon_imports_it() {
    let is_daemon = |module: &String| module.starts_with("daemon");
    let graph = imports(&sources());
    let importers = graph.iter().filter(|(module, imported)| !is_daemon(module) && imported.iter().any(is_daemon));
    let importers: Vec<&String> = importers.map(|(module, _)| module).collect();
    assert_eq!(importers, ["cli::daemon", "cli::daemon::cron", "cli::daemon::supercronic"]);
}

#[test]
fn the_model_and_the_engine_do_no_io() {
    let io = Regex::new(r"std::(fs|io|env|process|thread)|Timestamp::now|sys::(clock|fd|file|user|hostname)").unwrap();
    for (module, code) in sources() {
        if module.starts_with("model") || module.starts_with("engine") {
            assert_eq!(io.find(&paths(&code).join(" ")).map(|found| found.as_str()), None, "{module}");
        }
    }
}

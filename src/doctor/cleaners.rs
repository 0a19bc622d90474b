//! What deletes old files on a host. A lock file is never written, so it grows old while it is in use.

use std::path::{Path, PathBuf};

use super::finding::Place;
use super::plan::Step;
use super::tree::Tree;
use super::triggers::Trigger;
use crate::shell::words::base_name;

const TMPFILES: [&str; 4] = ["/etc/tmpfiles.d", "/run/tmpfiles.d", "/usr/lib/tmpfiles.d", "/lib/tmpfiles.d"];

#[derive(Default)]
pub struct Cleaners {
    /// Each folder that is cleaned, with the patterns that a name must match and the cleaner's place.
    folders: Vec<(PathBuf, Vec<glob::Pattern>, Place)>,
    /// Paths with a tmpfiles.d line of their own, which the cleaning of their folder passes over.
    spared: Vec<glob::Pattern>,
}

impl Cleaners {
    pub fn of(tree: &Tree, triggers: &[Trigger]) -> Self {
        let mut cleaners = Self::default();
        for file in tree.drop_ins(TMPFILES.into_iter().filter(|_| tree.has_systemd()).map(Into::into)) {
            for (line, number) in tree.text(&file).lines().zip(1..) {
                let [kind, path, rest @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
                match (kind.chars().next(), rest.get(3).filter(|age| **age != "-")) {
                    (Some('d' | 'D' | 'e' | 'q' | 'Q' | 'v'), Some(age)) => {
                        let place = Place::file(&file, Some(number), format!("deletes files older than {age}"));
                        cleaners.folders.push((tree.real(path), Vec::new(), place));
                    }
                    (Some('x' | 'd' | 'D' | 'f'), _) => cleaners.spared.extend(glob::Pattern::new(path)),
                    _ => {}
                }
            }
        }
        for trigger in triggers {
            for step in trigger.plan.steps.iter().flat_map(|step| step.inner.iter().chain([step])) {
                cleaners.add(tree, step, &trigger.place);
            }
        }
        cleaners
    }

    fn add(&mut self, tree: &Tree, Step { words, .. }: &Step, place: &Place) {
        let has = |wanted: &str| words.iter().any(|word| base_name(word) == wanted);
        let folders = words[1..].iter().filter(|word| word.starts_with('/'));
        let after =
            |option: &str| words.windows(2).filter(|pair| pair[0] == option).map(|pair| &pair[1]).collect::<Vec<_>>();
        let folders: Vec<&str> = match base_name(&words[0]) {
            // Debian's tmpreaper takes its folders from a file of settings, in which /tmp is the default.
            "tmpreaper" | "tmpwatch" if words.iter().any(|word| word.contains('$')) => vec!["/tmp"],
            "tmpreaper" | "tmpwatch" => folders.map(String::as_str).collect(),
            // Tests that exclude are not followed.
            "find" if ["!", "-not", "-prune", "-path", "-regex", "-iname", "-size", "d"].into_iter().any(has) => return,
            "find" if has("-delete") || has("rm") => {
                words[1..].iter().take_while(|word| word.starts_with('/')).map(String::as_str).collect()
            }
            _ => return,
        };
        let names: Vec<_> = after("-name").into_iter().filter_map(|name| glob::Pattern::new(name).ok()).collect();
        let place = Place { what: format!("{} deletes old files", base_name(&words[0])), ..place.clone() };
        self.folders.extend(folders.into_iter().map(|folder| (tree.real(folder), names.clone(), place.clone())));
    }

    pub fn of_file(&self, path: &Path) -> Option<&Place> {
        let name = base_name(path.to_str()?);
        let cleans = |(folder, names, place): &&(PathBuf, Vec<glob::Pattern>, Place)| {
            let mut below = path.ancestors().take_while(|step| step != folder);
            let is_spared = |step: &Path| self.spared.iter().any(|pattern| pattern.matches_path(step));
            path.starts_with(folder)
                && (names.is_empty() || names.iter().any(|pattern| pattern.matches(name)))
                && !(place.file.as_ref().is_some_and(|file| file.contains("/tmpfiles.d/")) && below.any(is_spared))
        };
        self.folders.iter().find(cleans).map(|(.., place)| place)
    }
}

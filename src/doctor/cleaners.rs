//! What deletes old files on a host. A lock file is never written, so it grows old while it is in use.

use std::path::{Path, PathBuf};

use super::analysis::Step;
use super::finding::Place;
use super::host_files::HostFiles;
use super::trigger::Trigger;
use crate::shell::words::base_name;

const TMPFILES: [&str; 4] = ["/etc/tmpfiles.d", "/run/tmpfiles.d", "/usr/lib/tmpfiles.d", "/lib/tmpfiles.d"];

#[derive(Default)]
pub struct Cleaners {
    folders: Vec<CleanedFolder>,
    /// Paths with a tmpfiles.d line of their own, which the cleaning of their folder leaves alone.
    exempt: Vec<glob::Pattern>,
}

struct CleanedFolder {
    folder: PathBuf,
    /// A file is deleted if its name matches one of these, or if there are none.
    names: Vec<glob::Pattern>,
    /// Where the cleaner is configured.
    place: Place,
}

impl Cleaners {
    pub fn of(host: &HostFiles, triggers: &[Trigger]) -> Self {
        let mut cleaners = Self::default();
        for file in host.drop_ins(TMPFILES.into_iter().filter(|_| host.has_systemd()).map(Into::into)) {
            for (line, number) in host.text(&file).lines().zip(1..) {
                let [kind, path, rest @ ..] = &line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
                match (kind.chars().next(), rest.get(3).filter(|age| **age != "-")) {
                    (Some('d' | 'D' | 'e' | 'q' | 'Q' | 'v'), Some(age)) => {
                        let place = Place::file(&file, Some(number), format!("deletes files older than {age}"));
                        cleaners.folders.push(CleanedFolder {
                            folder: host.resolve_links(path),
                            names: Vec::new(),
                            place,
                        });
                    }
                    (Some('x' | 'd' | 'D' | 'f'), _) => cleaners.exempt.extend(glob::Pattern::new(path)),
                    _ => {}
                }
            }
        }
        for trigger in triggers {
            for step in trigger.analysis.steps.iter().flat_map(|step| step.inner.iter().chain([step])) {
                cleaners.add(host, step, &trigger.place);
            }
        }
        cleaners
    }

    fn add(&mut self, host: &HostFiles, Step { words, .. }: &Step, place: &Place) {
        let has = |wanted: &str| words.iter().any(|word| base_name(word) == wanted);
        let folders = words[1..].iter().filter(|word| word.starts_with('/'));
        let after =
            |option: &str| words.windows(2).filter(|pair| pair[0] == option).map(|pair| &pair[1]).collect::<Vec<_>>();
        let folders: Vec<&str> = match base_name(&words[0]) {
            // Debian's tmpreaper takes its folders from a file of settings, in which /tmp is the default.
            "tmpreaper" | "tmpwatch" if words.iter().any(|word| word.contains('$')) => vec!["/tmp"],
            "tmpreaper" | "tmpwatch" => folders.map(String::as_str).collect(),
            // These may exclude the lock file, and are not evaluated.
            "find" if ["!", "-not", "-prune", "-path", "-regex", "-iname", "-size", "d"].into_iter().any(has) => return,
            "find" if has("-delete") || has("rm") => {
                words[1..].iter().take_while(|word| word.starts_with('/')).map(String::as_str).collect()
            }
            _ => return,
        };
        let names: Vec<_> = after("-name").into_iter().filter_map(|name| glob::Pattern::new(name).ok()).collect();
        let place = Place { what: format!("{} deletes old files", base_name(&words[0])), ..place.clone() };
        self.folders.extend(folders.into_iter().map(|folder| CleanedFolder {
            folder: host.resolve_links(folder),
            names: names.clone(),
            place: place.clone(),
        }));
    }

    /// The cleaner that would delete this file.
    pub fn of_file(&self, path: &Path) -> Option<&Place> {
        let name = base_name(path.to_str()?);
        let cleans = |CleanedFolder { folder, names, place }: &&CleanedFolder| {
            let mut below = path.ancestors().take_while(|step| step != folder);
            let is_exempt = |step: &Path| self.exempt.iter().any(|pattern| pattern.matches_path(step));
            path.starts_with(folder)
                && (names.is_empty() || names.iter().any(|pattern| pattern.matches(name)))
                && !(place.file.as_ref().is_some_and(|file| file.contains("/tmpfiles.d/")) && below.any(is_exempt))
        };
        self.folders.iter().find(cleans).map(|cleaned| &cleaned.place)
    }
}

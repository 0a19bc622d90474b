//! The benchmark that `benches/run` runs. It prints a table for each section, and exits 1 if a target is missed.
//!
//! Everything is measured from outside: jobs stamp their own start, and memory is read from `/proc`.

mod commands;
mod cpu;
mod crontabs;
mod features;
mod footprint;
mod punctuality;
mod schedulers;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const SECTIONS: [(&str, fn()); 13] = [
    ("lateness", || punctuality::lateness(false)),
    ("shell", || punctuality::lateness(true)),
    ("burst", punctuality::burst),
    ("flood", punctuality::flood),
    ("cpu", cpu::per_run),
    ("idle", footprint::idle),
    ("overhead", footprint::overhead),
    ("output", footprint::output),
    ("lock", commands::lock),
    ("table", commands::table),
    ("commands", commands::others),
    ("features", features::all),
    ("crontabs", crontabs::all),
];

static MISSED: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    let started = now();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["stamp", file] => {
            let mut file = std::fs::File::options().create(true).append(true).open(file).unwrap();
            file.write_all(format!("{started:.6}\n").as_bytes()).unwrap();
        }
        ["floor", table] => schedulers::floor(table.as_ref()),
        chosen => {
            let names = SECTIONS.map(|(name, _)| name);
            assert!(chosen.iter().all(|name| names.contains(name)), "the sections are {names:?}");
            SECTIONS
                .iter()
                .filter(|(name, _)| chosen.is_empty() || chosen.contains(name))
                .for_each(|(_, measure)| measure());
        }
    }
    ExitCode::from(u8::from(MISSED.load(Ordering::Relaxed)))
}

/// Seconds since the Unix epoch.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn sleep_until(instant: f64) {
    std::thread::sleep(Duration::from_secs_f64((instant - now()).max(0.0)));
}

/// Waits for a condition, and says whether it came within so many seconds.
fn within(seconds: f64, mut holds: impl FnMut() -> bool) -> bool {
    let until = now() + seconds;
    while !holds() {
        if now() > until {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// Judges a figure against the most that it may be. One that rests on an absent peer is not judged.
fn target(what: &str, figure: Option<f64>, most: f64) {
    let Some(figure) = figure else { return println!("  target: {what} <= {most}: not measured") };
    let met = figure <= most;
    println!("  target: {what} <= {most}: {figure:.2}, {}", if met { "met" } else { "MISSED" });
    MISSED.fetch_or(!met, Ordering::Relaxed);
}

/// A temporary folder.
struct Folder(PathBuf);

impl Folder {
    fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let path = std::env::temp_dir().join(format!(
            "solocron-bench-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        ));
        std::fs::create_dir(&path).unwrap();
        Self(path)
    }

    fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        std::fs::create_dir_all(self.join(name).parent().unwrap()).unwrap();
        std::fs::write(self.join(name), text).unwrap();
        self.join(name)
    }

    /// The command with which a job stamps its start.
    fn stamp(&self) -> String {
        format!("{} stamp {}", std::env::current_exe().unwrap().display(), self.join("stamps").display())
    }

    fn stamps(&self) -> Vec<f64> {
        std::fs::read_to_string(self.join("stamps"))
            .unwrap_or_default()
            .lines()
            .filter_map(|line| line.parse().ok())
            .collect()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

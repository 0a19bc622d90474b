//! Reads a command line that was written for Debian's cron, cronie, busybox crond or dcron.
//!
//! They give the same letters different meanings, so each one's grammar is tried in turn, the host's own first. Like
//! them, it ignores words that are no option, but a grammar that leaves none is preferred.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::crontab::host::{is_alpine, is_debian};
use crate::model::{CronFlags, Dialect};

#[derive(Clone, Copy, PartialEq)]
enum Cron {
    Debian,
    Cronie,
    Busybox,
    Dcron,
}

/// What a command line asks for.
#[derive(Default)]
pub struct CommandLine {
    pub foreground: bool,
    /// Debian's `-N`.
    pub run_now: bool,
    pub log_file: Option<PathBuf>,
    /// None for the host's own.
    pub dialect: Option<Dialect>,
    pub spool: Option<PathBuf>,
    pub flags: CronFlags,
    /// An option that chooses a mailer or an address, and that has no effect.
    pub unused_mail_option: Option<char>,
}

const STRAY_WORDS: &str = "ignored";

impl Cron {
    /// Its options in the notation of getopt(3), and those of them whose value must be a number.
    fn grammar(self) -> (&'static str, &'static str) {
        match self {
            Self::Debian => ("flL:nNPx:", ""),
            Self::Cronie => ("fnpsiPx:m:c", ""),
            Self::Busybox => ("fbSl:d:L:c:", "ld"),
            Self::Dcron => ("fbdSl:L:c:s:m:M:t:", ""),
        }
    }

    fn command(self, name: &'static str) -> Command {
        let (options, numeric) = self.grammar();
        let option = |(at, letter): (usize, char)| {
            let option = Arg::new(&options[at..=at]).short(letter);
            let option = match (self, letter) {
                (Self::Busybox | Self::Dcron, 'b') => option.overrides_with("f"),
                _ => option,
            };
            match options[at + 1..].starts_with(':') {
                true if numeric.contains(letter) => option.value_name("LEVEL").value_parser(value_parser!(u32)),
                true => option.value_name("VALUE").allow_hyphen_values(true).value_parser(value_parser!(OsString)),
                false => option.action(ArgAction::SetTrue),
            }
        };
        Command::new(name)
            .display_name("solocron")
            .version(env!("CARGO_PKG_VERSION"))
            .about("Run the host's crontabs. The options are those of Debian's cron, cronie, busybox crond and dcron.")
            .args_override_self(true)
            .args(options.char_indices().filter(|(_, letter)| *letter != ':').map(option))
            .arg(Arg::new(STRAY_WORDS).num_args(0..).action(ArgAction::Append).hide(true))
    }

    fn interpret(self, given: &ArgMatches) -> CommandLine {
        let has = |letter| given.get_flag(letter);
        let value = |letter| given.get_one::<OsString>(letter).filter(|value| !value.is_empty());
        let path = |letter| value(letter).map(PathBuf::from);
        match self {
            Self::Debian => CommandLine {
                foreground: has("f") || value("x").is_some(),
                run_now: has("N"),
                flags: CronFlags { lsb_names: has("l"), ..CronFlags::default() },
                ..CommandLine::default()
            },
            Self::Cronie => {
                let no_mail = has("s") || value("m").is_some_and(|mailer| mailer == "off");
                CommandLine {
                    foreground: has("f") || has("n") || value("x").is_some(),
                    dialect: is_alpine(Path::new("/")).then_some(Dialect::User),
                    flags: CronFlags { no_mail, any_file: has("p"), inherit_path: has("P"), ..CronFlags::default() },
                    unused_mail_option: (value("m").is_some() && !no_mail).then_some('m'),
                    ..CommandLine::default()
                }
            }
            Self::Busybox => CommandLine {
                foreground: has("f"),
                log_file: path("L"),
                dialect: Some(Dialect::Busybox),
                spool: path("c"),
                ..CommandLine::default()
            },
            Self::Dcron => {
                let root_crontabs = Some(path("s").unwrap_or("/etc/cron.d".into()));
                CommandLine {
                    foreground: has("f") || has("d"),
                    flags: CronFlags { root_crontabs, ..CronFlags::default() },
                    unused_mail_option: value("m").map(|_| 'm').or(value("M").map(|_| 'M')),
                    ..Self::Busybox.interpret(given)
                }
            }
        }
    }
}

/// The crons that go by this name, the most likely on this host first.
fn candidates(name: &str) -> &'static [Cron] {
    if name == "cron" {
        // SUSE's is cronie.
        return if is_debian(Path::new("/")) { &[Cron::Debian, Cron::Cronie] } else { &[Cron::Cronie, Cron::Debian] };
    }
    let packages = fs::read_to_string("/lib/apk/db/installed").unwrap_or_default();
    if packages.contains("\nP:dcron\n") {
        &[Cron::Dcron, Cron::Busybox, Cron::Cronie]
    } else if is_alpine(Path::new("/")) && !packages.contains("\nP:cronie\n") {
        &[Cron::Busybox, Cron::Cronie, Cron::Dcron]
    } else {
        &[Cron::Cronie, Cron::Busybox, Cron::Dcron]
    }
}

/// `name` is `cron` or `crond`. If no grammar fits, this exits with the first one's error.
pub fn parse(name: &'static str, arguments: &[OsString]) -> CommandLine {
    let crons = candidates(name);
    let fitting =
        crons.iter().filter_map(|cron| Some((cron, cron.command(name).try_get_matches_from(arguments).ok()?)));
    match fitting.min_by_key(|(_, given)| given.contains_id(STRAY_WORDS)) {
        Some((cron, given)) => cron.interpret(&given),
        None => crons[0].interpret(&crons[0].command(name).get_matches_from(arguments)),
    }
}

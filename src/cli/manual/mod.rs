//! `solocron manual`: a page for each command, made from the parser, and one for the table, made from its schema.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use serde_json::Value;

use crate::{sys, table};

const SOURCE: &str = concat!("solocron ", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub struct Args {
    /// Where to put man1/ and man5/, such as /usr/local/share/man
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(program: clap::Command, Args { folder }: Args) -> Result<ExitCode> {
    let mut program = program.disable_help_subcommand(true);
    program.build();
    write_command(&folder, &program, include_str!("program.roff"))?;
    for command in program.get_subcommands().filter(|command| !command.is_hide_set()) {
        write_command(&folder, command, ".SH \"SEE ALSO\"\n.BR solocron (1),\n.BR solocron.toml (5)\n")?;
    }
    write(&folder.join("man5"), "solocron.toml.5", table_page().as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn write_command(folder: &Path, command: &clap::Command, ending: &str) -> Result<()> {
    // An empty date would be left out, and the source would take its place.
    let (man, mut page) = (Man::new(command.clone()).date(" ").source(SOURCE), Vec::new());
    man.render(&mut page)?;
    page.extend(ending.as_bytes());
    write(&folder.join("man1"), &man.get_filename(), &page)
}

fn write(folder: &Path, name: &str, page: &[u8]) -> Result<()> {
    let path = folder.join(name);
    sys::with_original_umask(|| std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, page)))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn table_page() -> String {
    let (table, mut keys) = (table::schema(), Roff::new());
    describe(&mut keys, "TOP-LEVEL KEYS", &table);
    describe(&mut keys, "JOB KEYS", &table["properties"]["jobs"]["additionalProperties"]);
    format!(include_str!("table.roff"), source = SOURCE, keys = keys.to_roff())
}

/// Adds a section with each key that an object in the schema describes.
fn describe(page: &mut Roff, heading: &str, object: &Value) {
    page.control("SH", [heading]);
    for (name, key) in object["properties"].as_object().into_iter().flatten() {
        let Some(meaning) = key["description"].as_str() else { continue };
        let choices: Vec<String> = key["enum"].as_array().into_iter().flatten().map(Value::to_string).collect();
        let choices = if choices.is_empty() { String::new() } else { format!(" = {}", choices.join(" | ")) };
        page.control("TP", []).text([bold(name), roman(choices)]).text([roman(meaning)]);
    }
}

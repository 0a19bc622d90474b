//! No text makes the readers of tables, env files or command lines panic, nor the display of their errors.
#![no_main]

use solocron::model::Settings;
use solocron::shell::summary::Summary;
use solocron::shell::{background, calls};
use solocron::table::{Reader, Source, env_file};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut problems = Vec::new();
    let main = Reader::new(&Source::new("/t.toml".as_ref(), text), &mut problems).main(Settings::default());
    for problem in &problems {
        problem.render();
    }
    for job in &main.table.jobs {
        job.fingerprints();
        job.jitter_on("host");
    }
    let _ = env_file::parse(text);
    Summary::of(&calls::of_shell("sh", text), Default::default());
    background::ends_in_unconditional_ampersand(text);
});

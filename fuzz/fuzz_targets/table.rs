//! No text makes the readers of tables, env files or command lines panic, nor the display of their errors.
#![no_main]

use solocron::model::Settings;
use solocron::shell::words;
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
    words::program(&["sh".into(), "-c".into(), text.into()]);
});

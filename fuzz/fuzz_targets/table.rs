//! No text makes the readers of tables, env files or command lines panic, nor the display of their errors.
#![no_main]

use solocron::config::{Reader, Source, env_file};
use solocron::model::{Settings, words};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut problems = Vec::new();
    let main = Reader::new(&Source::new("/t.toml".as_ref(), text), &mut problems).main(Settings::default());
    problems.iter().for_each(|problem| drop(problem.render()));
    main.table.jobs.iter().for_each(|job| drop((job.kin(), job.delay_on("host"))));
    let _ = env_file::parse(text);
    words::program(&["sh".into(), "-c".into(), text.into()]);
});

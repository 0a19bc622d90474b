//! No bytes make the crontab reader panic, and what `import` prints of a faultless crontab is a valid table.
#![no_main]

use solocron::crontab::{Jobs, Rules, parse, to_toml};
use solocron::model::{Dialect, Problem, Settings};
use solocron::schedule::Zone;
use solocron::table::{Reader, Source};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    let dialect = [Dialect::User, Dialect::System, Dialect::Supercronic, Dialect::Busybox][usize::from(choice % 4)];
    let crontab = parse(
        "/crontab".as_ref(),
        bytes,
        Rules {
            dialect,
            debian: choice & 4 != 0,
            cronie_host: choice & 32 != 0,
            empty_values: choice & 16 != 0,
            restricted: choice & 8 != 0,
        },
    );
    let (mut jobs, mut problems) = (Jobs::default(), crontab.problems.clone());
    jobs.add(&crontab, |_| Default::default(), &mut problems);
    let jobs = jobs.finish(&[], &mut problems);
    for problem in &problems {
        problem.render();
    }
    if !problems.iter().any(Problem::is_error) {
        let (count, toml) = (jobs.len(), to_toml(&[crontab], jobs, &Zone::default()));
        let table = Reader::new(&Source::new("/t.toml".as_ref(), &toml), &mut problems).main(Settings::default()).table;
        assert_eq!((problems.iter().find(|problem| problem.is_error()), table.jobs.len()), (None, count), "{toml}");
    }
});

//! The list of jobs, with those in trouble first, and a job's own view.

use super::*;

/// An hour in the life of a small shop. Its table has the schedules that fit the log.
fn shop() -> Option<Sandbox> {
    let mut log = Log::from_minutes_ago(60);
    let minute = log.start.as_second() / 60;
    let job = |(name, step, first, description): (&str, i64, i64, &str)| {
        let schedule = format!("{}-59/{step} * * * *", (minute + first) % step);
        format!("[jobs.{name}]\nschedule = '{schedule}'\ndescription = '{description}'\ncommand = 'true # hunter2'\n")
    };
    let jobs = [
        ("backup", 10, 2, "Dumps the database to cold storage"),
        ("rebuild-cache", 20, 10, "Rebuilds the product pages"),
        ("send-invoices", 15, 11, "php artisan invoices:send"),
        ("sync-orders", 3, 2, "Fetches orders from the marketplace"),
    ];
    let sandbox = site(&jobs.map(job).concat())?;
    for (slot, length) in [(2.0, 7.0), (12.0, 27.0), (42.0, 8.0), (52.0, 6.5)] {
        log.run("backup", slot * 60.0, length * 60.0, 0);
    }
    let holder = log.holder("backup", 720.0);
    for slot in [1320.0, 1920.0] {
        log.add("backup", slot, slot, json!({ "event": "skip", "reason": "busy", "holder": holder }));
    }
    log.run("rebuild-cache", 600.0, 90.0, 0);
    log.run_after_wait("rebuild-cache", 1800.0, holder, 2340.0, 120.0);
    log.run("rebuild-cache", 3000.0, 90.0, 0);
    for slot in [11.0, 26.0, 41.0, 56.0] {
        log.run("send-invoices", slot * 60.0, 72.0, i32::from(slot == 56.0));
    }
    (0..20).for_each(|index| _ = log.run("sync-orders", f64::from(index * 3 + 2) * 60.0, 30.0, 0));
    log.save(&sandbox);
    let output =
        "connecting to smtp.internal:587\nsent 41 of 58 invoices\nerror: 421 too many connections, try again later\n";
    Log::save_output(&sandbox, &Log::id("send-invoices", 3360.0), output);
    Some(sandbox)
}

const FITS_THE_SCREEN: &str = "document.documentElement.scrollWidth === 360 && one('#panel').scrollWidth <= 360";

#[test]
fn it_fits_a_phone_and_follows_the_colour_scheme() {
    let Some(sandbox) = shop() else { return };
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, "");

    browser.wait("texts('.name').join() === 'send-invoices,backup,rebuild-cache,sync-orders'");
    let widths = browser.value("all('[data-key=backup] .success').map(bar => Math.round(parseFloat(bar.style.width)))");
    assert!(widths.as_array().unwrap().contains(&json!(45)), "27 minutes of 60: {widths}");
    browser.click("[data-key=send-invoices] .failed");
    browser.wait_for_text("#output", "too many connections");
    let background = "getComputedStyle(document.body).backgroundColor";
    let light = browser.value(background);
    browser.screen((1000, 745), "light");
    browser.screenshot(&sandbox, "light");
    browser.screen(DESKTOP, "dark");
    assert_ne!(browser.value(background), light);
    browser.screenshot(&sandbox, "dark");

    browser.screen(PHONE, "dark");
    browser.wait(&format!("{FITS_THE_SCREEN} && one('#rows .track').clientWidth > 300"));
    browser.screenshot(&sandbox, "phone-run");
    browser.tap("#close");
    browser.wait("one('#panel').hidden && !one('.chosen')");
    browser.screen(PHONE, "light");
    browser.screenshot(&sandbox, "phone");
    browser.tap("[data-key=backup] .name");
    browser.wait(&format!("text('#job-name') === 'backup' && {FITS_THE_SCREEN}"));
    browser.screenshot(&sandbox, "phone-job");
    browser.tap("#runs tr:last-child");
    browser.wait_for_text("#run-id", &Log::id("backup", 120.0));
    browser.screenshot(&sandbox, "phone-job-run");
    assert!(!browser.value("document.body.innerHTML").to_string().contains("hunter2"));
    assert_no_complaints(&browser);
}

#[test]
fn jobs_in_trouble_come_first_from_any_page_can_be_listed_alone_and_stay_while_they_run_again() {
    let others = "[jobs.slow]\ncommand = '{dir}/work'\nwarn_after = '1s'\n\
                  [jobs.web]\ndescription = 'php artisan schedule:run'\ncommand = 'test -e {dir}/fixed && {dir}/work'";
    let Some(sandbox) = site(&(numbered_jobs(60, "false") + others)) else { return };
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, "trouble=true");
    browser.wait_for_text("#empty", "No job is in trouble.");

    for job in ["j03", "j55", "web"] {
        sandbox.run(&["run", job]).expect(1);
    }
    sandbox.write("fixed", "");
    let _callers = ["slow", "web"].map(|job| sandbox.start(&["run", job]));
    browser.wait("texts('.name').join() === 'j03,j55,slow,web' && text('[data-key=web] .note').startsWith('running')");
    assert!(browser.text("[data-key=web] .note").contains("failed (exit 1)"));
    assert!(browser.text("[data-key=slow] .note").contains("longer than its warn_after"));

    browser.click("#all-jobs");
    browser.wait("texts('.name').join().startsWith('j03,j55,slow,web,j00,j01,j02,j04') && all('.row').length === 50");
    browser.screenshot(&sandbox, "trouble");
    browser.click("#next");
    browser.wait_for_text("#page", "51–62 of 62");
    assert_eq!(browser.texts(".name").join(" "), "j47 j48 j49 j50 j51 j52 j53 j54 j56 j57 j58 j59");
    assert!(browser.text("#summary").starts_with("62 jobs · 4 in trouble"));
    browser.wait("document.title.startsWith('(4) ')");

    browser.click("#filter");
    browser.type_text("ARTISAN sched");
    browser.wait("texts('.name').join() === 'web' && text('.description') === 'php artisan schedule:run'");
    browser.click("#trouble");
    sandbox.release();
    browser.wait_for_text("#empty", "None of these jobs is in trouble.");
    assert_no_complaints(&browser);
}

#[test]
fn a_jobs_name_opens_its_details_its_runs_and_their_durations() {
    let table = format!(
        "[jobs.other]\ncommand = 'true'\n[jobs.export]\nschedule = '{RARELY}'\ntimezone = 'Europe/Berlin'\n\
         description = 'Sends the books to the accountant'\ncommand = 'true'"
    );
    let Some(sandbox) = site(&table) else { return };
    let mut log = Log::from_minutes_ago(61);
    // Each takes a second longer than the last.
    let mut run =
        |index: i32| log.run("export", f64::from(index) * 60.0, f64::from(index), 3 * i32::from(index % 25 == 0));
    let runs: Vec<String> = (1..60).map(&mut run).collect();
    log.save(&sandbox);
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, "");
    let await_list = |browser: &mut Browser, runs: &[String]| {
        let newest_first: Vec<&String> = runs.iter().rev().collect();
        browser.wait(&format!("texts('#runs .id').join() === {}.join()", json!(newest_first)));
    };

    browser.click("[data-key=export] .name");
    await_list(&mut browser, &runs[34..]);
    assert_eq!(browser.texts(".name"), ["export"]);
    assert_eq!(browser.text("#job-description"), "Sends the books to the accountant");
    assert_eq!(browser.texts("#details dt"), ["Schedule", "Time zone", "Next run", "Source"]);
    let details = browser.texts("#details dd");
    assert_eq!([&details[0], &details[1], &details[3]], [RARELY, "Europe/Berlin", &sandbox.fill("{dir}/table.toml:4")]);
    assert!(details[2].ends_with("-02-29 02:00:00 UTC"), "{details:?}");
    assert_eq!(browser.text("#plot-summary"), "59 attempts · median 30s · longest 59s");
    let heights = browser
        .value("all('#plot .mark').map(bar => Math.round(parseFloat(bar.style.getPropertyValue('--height')) * .6))");
    assert_eq!((browser.text("#plot-top"), heights), ("1m".into(), json!(Vec::from_iter(1..60))));
    browser.screen((1100, 900), "light");
    browser.screenshot(&sandbox, "job");
    browser.screen((1100, 900), "dark");
    browser.screenshot(&sandbox, "job-dark");

    for (button, page) in [("#older", 9..34), ("#older", 0..9), ("#newer", 9..34), ("#newer", 34..59)] {
        browser.click(button);
        await_list(&mut browser, &runs[page]);
    }
    browser.click("#unsuccessful");
    await_list(&mut browser, &[runs[24].clone(), runs[49].clone()]);
    assert_eq!(browser.texts("#runs .result, #runs .duration")[..2], ["failed with exit status 3", "50s"]);
    browser.click("#runs tr");
    browser.wait_for_text("#run-id", &runs[49]);
    browser.click("#previous-run");
    browser.wait_for_text("#run-id", &runs[24]);
    browser.click("#plot .mark:nth-child(3)");
    browser.wait_for_text("#run-id", &runs[2]);

    browser.back();
    browser.wait("one('#panel').hidden && text('#job-name')");
    browser.back();
    browser.wait("one('#job').hidden && texts('.name').join() === 'export,other'");
    assert_no_complaints(&browser);
}

/// The crontabs' tests have a real cron. Here its copy is added to the daemon's answer.
#[test]
fn a_job_shows_as_running_while_a_copy_from_before_the_takeover_is() {
    let Some(sandbox) = site(&manual_jobs(["backup"], "true")) else { return };
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, "");
    browser.wait_for_text("[data-key=backup] .note", "not run yet");
    browser.value(
        "{ const ask = fetch; window.fetch = async (...request) => {
            const answer = await (await ask(...request)).json();
            for (const job of answer.jobs ?? []) Object.assign(job, { state: 'running', started_by_cron: { pid: 7, since: answer.now } });
            return Response.json(answer);
        } }; true",
    );
    sandbox.run(&["run", "backup"]).expect(0);
    browser.wait_for_text("[data-key=backup] .note.busy", "started by cron");
}

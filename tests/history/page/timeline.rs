//! What the timeline draws, and what a click on it opens.

use super::*;

/// The tooltips of the marks that match.
fn labels(browser: &mut Browser, selector: &str) -> Vec<String> {
    serde_json::from_value(browser.value(&format!("all({}).map(mark => mark.ariaLabel)", json!(selector)))).unwrap()
}

/// Waits for a mark that is as wide as its track.
#[track_caller]
fn await_full_width(browser: &mut Browser, selector: &str) {
    browser.wait(&format!("one({}).offsetWidth === one('#axis').offsetWidth", json!(selector)));
}

#[test]
fn it_is_live_draws_skips_and_waits_against_their_holder_and_shows_users_text_as_text() {
    let table = format!(
        "[jobs.backup]\nschedule = \"* * * * * *\"\ndescription = \"{HTML}\"\n\
         command = \"cat {{dir}}/html; {{dir}}/work; echo finished\"\n\
         [jobs.report]\nschedule = \"* * * * * *\"\ncommand = \"false\"\nlock = \"backup\"\noverlap = \"queue\"\n"
    );
    let Some(sandbox) = site(&table) else { return };
    sandbox.write("html", HTML);
    sandbox.run(&["pause", "report"]).expect(0);
    let _daemon = sandbox.daemon();
    let run = run_of(&sandbox.first("start", "backup"));
    sandbox.run(&["resume", "report"]).expect(0);
    let mut browser = open(&sandbox, "span=300");

    browser.wait("one('[data-key=backup] .running') && one('[data-key=report] .wait') && one('#links .far')");
    browser.wait_for_text("[data-key=backup] .note", "skips in a row");
    assert_eq!(browser.text("[data-key=backup] .description"), HTML);
    browser.click("[data-key=backup] .skip:last-child");
    browser.wait_for_text("#story", &format!("held by its own run {run}"));
    browser.wait("one('.running.culprit')");
    browser.click("#holder");
    browser.wait_for_text("#output", HTML);

    sandbox.release();
    browser.wait_for_text("#output", "finished\n");
    browser.wait("one('.success.chosen') && one('[data-key=report] .failed')");
    browser.click("#run-job");
    browser.wait_for_text("#job-description", HTML);
    sandbox.table(&format!("\"{HTML}\" = 1"));
    browser.wait_for_text("#errors", "<img src=x");
    assert_no_complaints(&browser);

    browser.go(&link(&sandbox, &format!("filter={HTML}&zone={}&run={HTML}&of={HTML}&span=x", &HTML[..36])));
    browser.wait_for_text("#story", "must be the id of a run");
    assert_eq!(browser.texts(".name"), ["backup"]);
    assert_eq!(browser.value("[window.hit, all('img').length, all('script').length]"), json!([null, 0, 1]));
    let own = format!("\"http://{}/", Site::of(&sandbox).address);
    let is_foreign = |url: &&String| !url.starts_with(&own) && !url.starts_with("\"data:");
    assert_eq!(browser.requests.iter().find(is_foreign), None);
}

#[test]
fn slots_missed_while_the_daemon_was_stopped_are_drawn_with_their_number() {
    let Some(sandbox) = site("[jobs.tick]\nschedule = '* * * * * *'\ncommand = 'true'") else { return };
    let mut daemon = sandbox.daemon();
    sandbox.first("exit", "tick");
    daemon.stop();
    let down = Timestamp::now().as_second();
    // These make the row too full to draw each run.
    log_runs(&sandbox, "tick", Timestamp::now() - SignedDuration::from_mins(30), (400, 1), 0);
    eventually("slots to pass", || Timestamp::now().as_second() > down + 3);
    let _daemon = sandbox.daemon();
    sandbox.first("missed", "tick");
    let mut browser = open(&sandbox, "");

    let logged = || sandbox.all("missed", "tick").iter().map(|event| event["count"].as_u64().unwrap()).sum::<u64>();
    eventually("the number of missed slots", || browser.text(".labels") == format!("{} missed", logged()));
    browser.wait("one('.many.success') && !one('.many.skipped')");
    browser.click(".mark.missed");
    browser.wait_for_text("#story", "did not run");
    assert_no_complaints(&browser);
}

#[test]
fn a_full_row_still_shows_missed_slots_long_runs_and_waits_single_failures_and_pauses_for_what_they_are() {
    let Some(sandbox) = site(&manual_jobs(["paused", "queued", "tick"], "true")) else { return };
    let mut log = Log::from_minutes_ago(61);
    for second in (0..3600).step_by(3).map(f64::from) {
        if !(600.0..738.0).contains(&second) {
            log.add("paused", second, second, json!({ "event": "skip", "reason": "paused" }));
            if (1803.0..2400.0).contains(&second) {
                let skip = json!({ "event": "skip", "reason": "busy", "holder": log.holder("tick", 1800.0) });
                log.add("tick", second, second, skip);
            } else {
                log.run("tick", second, if second == 1800.0 { 599.0 } else { 0.1 }, i32::from(second == 3000.0));
            }
        }
    }
    for slot in (0..1800).step_by(6).map(f64::from) {
        log.run_after_wait("queued", slot, json!({}), slot + 2.0, 1.0);
    }
    log.run_after_wait("queued", 1800.0, log.holder("tick", 1800.0), 2400.0, 1.0);
    log.missed("paused", 600.0, 737.0);
    log.missed("tick", 600.0, 737.0);
    log.save(&sandbox);
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, &log.period(0.0, 3600.0));

    browser.wait("texts('.labels span').join() === '138 missed,138 missed'");
    browser.screenshot(&sandbox, "full-rows");
    let sum = |selector: &str| {
        format!("all('{selector}').reduce((sum, mark) => sum + parseInt(mark.ariaLabel.split(': ')[1]), 0)")
    };
    assert_eq!(browser.value(&sum("[data-key=tick] .many.skipped:not(.calm)")), 199);
    assert_eq!(browser.value(&sum("[data-key=paused] .many.skipped.calm")), 1200 - 46);
    assert_eq!(browser.value(&sum("[data-key=tick] .many.success")), 1200 - 46 - 199 - 2);
    assert!(labels(&mut browser, &bar(&Log::id("tick", 1800.0)))[0].ends_with("succeeded (9m59s)"));
    assert!(labels(&mut browser, "[data-key=queued] .wait").last().unwrap().ends_with("waited for its lock (10m)"));
    browser.click(&bar(&Log::id("tick", 3000.0)));
    browser.wait_for_text("#result", "failed with exit status 1");
    // Its neighbour is only counted, and yet is drawn while it is open.
    browser.click("#next-run");
    browser.wait(&format!("inView({})", json!(bar(&Log::id("tick", 3003.0)) + ".chosen")));

    browser.press("Escape");
    browser.wait("!one('.chosen')");
    browser.click("[data-key=tick] .many:nth-child(10)");
    browser.wait("all('[data-key=tick] .success:not(.many)').length >= 60 && location.hash.includes('span=180')");
    assert_no_complaints(&browser);
}

#[test]
fn every_time_is_in_one_zone_which_is_the_browsers_unless_another_is_chosen() {
    let table = format!("[jobs.backup]\nschedule = '{RARELY}'\ntimezone = 'Europe/Berlin'\ncommand = 'true'");
    let Some(sandbox) = site(&table) else { return };
    let mut log = Log::from_minutes_ago(120);
    log.start = Timestamp::from_second(log.start.as_second() / 3600 * 3600).unwrap();
    let run = log.run("backup", 1800.0, 300.0, 0);
    log.save(&sandbox);
    let _daemon = sandbox.daemon();
    sandbox.run(&["pause", "backup"]).expect(0);
    let paused: Timestamp =
        sandbox.run(&["status", "--json"]).json()[0]["pause"]["since"].as_str().unwrap().parse().unwrap();
    let mut browser = Browser::start(&sandbox);
    browser.call("Emulation.setTimezoneOverride", json!({ "timezoneId": "Asia/Tokyo" }));
    browser.go(&link(&sandbox, &format!("job=backup&{}", log.period(0.0, 3600.0))));
    browser.click(&bar(&run));

    let expect = |browser: &mut Browser, hours: i64, name: &str| {
        let wall = |time: Timestamp, format| (time + SignedDuration::from_hours(hours)).strftime(format).to_string();
        let due = format!("{} {name}", wall(log.at(1800.0), "%F %T"));
        browser.wait_for_text("#story", &format!("was due at {due}."));
        assert!(browser.text("#day").ends_with(name));
        assert!(labels(browser, &bar(&run))[0].contains(&due));
        assert!(browser.text("#runs .when").ends_with(&wall(log.at(1800.0), "%T")));
        assert!(browser.text(".note").contains(&wall(paused, "%F %T")));
        let above_the_run = "all('#axis span').find(label => label.style.left === one('#rows .mark').style.left)";
        assert_eq!(browser.value(&format!("{above_the_run}.textContent")), wall(log.at(1800.0), "%H:%M"));
    };
    expect(&mut browser, 9, "JST");
    browser.screenshot(&sandbox, "tokyo");
    assert_eq!(browser.texts(".zone"), ["Europe/Berlin"]);
    assert_eq!(browser.texts("#zone option"), ["Asia/Tokyo (browser)", "UTC (host)", "UTC", "Europe/Berlin"]);
    browser.value("one('#zone').focus()");
    browser.press("ArrowDown");
    expect(&mut browser, 0, "UTC");

    // The hour that Berlin had twice.
    let until = "2025-10-26T02:30:00Z".parse::<Timestamp>().unwrap().as_second();
    browser.go(&link(&sandbox, &format!("zone=Europe/Berlin&span=10800&until={until}")));
    browser.wait("texts('#axis span').join(' ') === '02:00 02:30 02:00 02:30 03:00'");
    assert_no_complaints(&browser);
}

#[test]
fn a_click_or_a_tap_opens_the_run_under_it_among_close_neighbours_and_steps_lead_to_those() {
    let Some(sandbox) = site(&manual_jobs(["tick"], "true")) else { return };
    let mut log = Log::from_minutes_ago(10);
    let runs: Vec<String> =
        (0..280).map(|second| log.run("tick", second.into(), 0.01, i32::from(second == 151))).collect();
    log.save(&sandbox);
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, &log.period(-10.0, 290.0));
    let await_run = |browser: &mut Browser, index: usize| browser.wait_for_text("#run-id", &runs[index]);

    for index in [0, 100, 101, 150, 151, 152, 279] {
        browser.click(&bar(&runs[index]));
        await_run(&mut browser, index);
    }
    assert_eq!(browser.value("one('#next-run').ariaDisabled"), "true");
    (0..3).for_each(|_| browser.click("#previous-run"));
    await_run(&mut browser, 276);
    ["ArrowRight", "ArrowRight", "ArrowLeft"].into_iter().for_each(|key| browser.press(key));
    await_run(&mut browser, 277);
    browser.wait_for_focus("#previous-run");

    // Here they are about a pixel apart.
    browser.screen(PHONE, "light");
    for index in [20, 90, 21, 200, 155] {
        browser.tap(&bar(&runs[index]));
        await_run(&mut browser, index);
    }
    // The failure is drawn over its nearest neighbours, so a tap there is on it.
    browser.tap(&bar(&runs[150]));
    await_run(&mut browser, 151);
    browser.tap("#previous-run");
    await_run(&mut browser, 150);
    assert_no_complaints(&browser);
}

#[test]
fn a_failed_attempt_that_was_retried_gives_its_own_exit_status() {
    let table = "[jobs.flaky]\nretries = 6\nretry_delay = '10ms'\n\
                 command = 'echo try $SOLOCRON_ATTEMPT; test $SOLOCRON_ATTEMPT = 6 || exit $((10 + SOLOCRON_ATTEMPT))'";
    let Some(sandbox) = site(table) else { return };
    let _daemon = sandbox.daemon();
    sandbox.run(&["run", "flaky"]).expect(0);
    let last = sandbox.nth(6, "exit", "flaky");
    let time = |event: &Value| event["time"].as_str().unwrap().parse::<Timestamp>().unwrap().as_second();
    let until = time(&last) + 1;
    eventually("the period to end", || Timestamp::now().as_second() > until);
    let span = until - time(&sandbox.first("start", "flaky"));
    let mut browser = open(&sandbox, &format!("span={span}&until={until}"));

    // The explanation of the whole run leaves this attempt out.
    browser.click(&format!("#rows .mark[data-key='{} 2']", run_of(&last)));
    browser.wait_for_text("#story", "It failed with exit status 12");
    assert_eq!(browser.text("#result"), "attempt 2 failed with exit status 12");
    assert!(!browser.text("#panel").contains("succeeded"));
    assert_eq!(browser.value("all('#rows .chosen').length"), 1);
    browser.screenshot(&sandbox, "attempt");
    let address = browser.value("location.href");
    browser.click("#attempts > :last-child");
    browser.wait_for_text("#story", "Attempt 6 succeeded");
    browser.load(address.as_str().unwrap());
    browser.wait_for_text("#result", "attempt 2 failed with exit status 12");
    assert_no_complaints(&browser);
}

#[test]
fn a_period_in_the_middle_of_a_wait_a_run_or_missed_slots_shows_them() {
    let table = manual_jobs(["backup", "down", "lost", "queued", "retried"], "true")
        + "[jobs.holds]\ncommand = '{dir}/work'\n[jobs.waits]\ncommand = 'true'\nlock = 'holds'";
    let Some(sandbox) = site(&table) else { return };
    let mut log = Log::from_minutes_ago(70);
    log.run("backup", 0.0, 3600.0, 0);
    log.run_after_wait("queued", 60.0, log.holder("backup", 0.0), 3600.0, 5.0);
    log.missed("down", 60.0, 3000.0);
    log.start("lost", 60.0, 60.0, 1);
    log.add("lost", 60.0, 3000.0, json!({ "event": "exit", "outcome": "lost", "error": "its runner was killed" }));
    let mut failure = Log::exit(1, 1.0, 1);
    failure["retry_in_ms"] = 3_000_000.into();
    log.start("retried", 60.0, 60.0, 1);
    log.add("retried", 60.0, 61.0, failure);
    log.start("retried", 60.0, 3061.0, 2);
    log.add("retried", 60.0, 3062.0, Log::exit(2, 1.0, 0));
    log.save(&sandbox);
    let _daemon = sandbox.daemon();
    let _holder = sandbox.start(&["run", "holds"]);
    sandbox.entered(1);
    let _waiter = sandbox.start(&["run", "waits", "--wait", "1h"]);
    sandbox.first("queue", "waits");
    let _by_hand = sandbox.start(&["lock", "backup", "--", "{dir}/work"]);
    sandbox.entered(2);
    let mut browser = open(&sandbox, &log.period(1500.0, 1620.0));

    for (job, kind, label) in [
        ("queued", "wait", "waited for its lock (59m)"),
        ("retried", "wait", "waited for its retry (50m)"),
        ("backup", "success", "succeeded (1h)"),
        ("lost", "failed", "was lost"),
        ("down", "missed", "2,941 missed"),
    ] {
        await_full_width(&mut browser, &format!("[data-key={job}] .{kind}"));
        let labels = labels(&mut browser, &format!("[data-key={job}] .mark"));
        assert!(labels.len() == 1 && labels[0].ends_with(label), "{labels:?}");
    }
    browser.screenshot(&sandbox, "middle");
    browser.click("[data-key=queued] .wait");
    browser.wait_for_text("#story", "It had to wait for its lock, held by run");

    // A wait and a run that have not ended.
    browser.go(&link(&sandbox, "span=1"));
    await_full_width(&mut browser, "[data-key=backup] .running");
    await_full_width(&mut browser, "[data-key=waits] .wait");
    assert!(labels(&mut browser, "[data-key=waits] .wait")[0].contains("waiting for its lock"));
    assert_no_complaints(&browser);
}

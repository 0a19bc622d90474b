//! Mail, through a sendmail that keeps what it gets and through a real one.

use crate::receiver::{daemon, daemon_command, smtp};
use crate::support::*;

/// Keeps each mail in a file that opens with its user and arguments.
const SENDMAIL: &str =
    "#!/bin/sh\n{ echo \"$(id -un): $*\"; cat; } >{dir}/mail/.$$ && mv {dir}/mail/.$$ {dir}/mail/$$\n";

fn with_sendmail() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script("bin/sendmail", SENDMAIL);
    Ran::of(&mut sandbox.shell("mkdir -m 777 mail")).expect(0);
    sandbox
}

fn mails(sandbox: &Sandbox) -> Vec<String> {
    let names = std::fs::read_dir(sandbox.path("mail")).unwrap().map(|entry| entry.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap()).filter(|name| !name.starts_with('.'));
    names.map(|name| sandbox.read(&format!("mail/{name}"))).collect()
}

#[track_caller]
fn mail_with(sandbox: &Sandbox, text: &str) -> String {
    until(&format!("a mail with {text}"), || mails(sandbox).into_iter().find(|mail| mail.contains(text)))
}

#[test]
fn an_alert_by_mail_has_the_end_of_the_output_and_no_address_becomes_an_option() {
    let sandbox = with_sendmail();
    let to = "\"Ops, night\" <ops@example.com>, -X/tmp/log dba@example.com";
    sandbox.table(&format!("[jobs.\"données\"]\ncommand = 'seq 100000; exit 1'\nnotify = [{{ mail = '{to}' }}]"));
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "données"]).expect(1);
    let mail = mail_with(&sandbox, "\n\ndonn=C3=A9es failed on");
    assert!(mail.lines().next().unwrap().ends_with(" -oem ops@example.com dba@example.com"), "{mail}");
    assert!(mail.contains("\nSubject: =?UTF-8?Q?=5Bsolocron=5D_donn=C3=A9es_failed"), "{mail}");
    assert!(mail.contains("The end of its output:\n\n99951\n") && mail.ends_with("\n100000\n"), "{mail}");
}

#[test]
fn a_real_sendmail_takes_the_mail_to_its_server() {
    if !available("msmtp", std::path::Path::new("/usr/bin/msmtp").exists()) {
        return;
    }
    let (sandbox, (port, transcript)) = (Sandbox::new(), smtp());
    let options = format!("--host=127.0.0.1 --port={port} --from=cron@example.com");
    sandbox.script("bin/sendmail", &format!("#!/bin/sh\nexec /usr/bin/msmtp {options} \"$@\"\n"));
    sandbox.table("[jobs.sync]\ncommand = 'echo .; echo after; false'\nnotify = [{ mail = 'ops@example.com' }]");
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "sync"]).expect(1);
    let seen = until("the mail", || Some(transcript.lock().unwrap().clone()).filter(|seen| seen.contains("\n.\n")));
    for part in ["RCPT TO:<ops@example.com>\n", "\nSubject: [solocron] sync failed on ", "\n..\nafter\n.\n"] {
        assert!(seen.contains(part), "{seen}");
    }
}

fn with_crontab(sandbox: &Sandbox, dialect: &str, text: &str) -> Background {
    sandbox.write("crontab", text);
    sandbox.daemon_from(&mut daemon_command(sandbox, &["--crontab", "crontab", "--dialect", dialect]))
}

#[test]
fn a_crontabs_output_is_mailed_as_cron_mails_it() {
    let sandbox = with_sendmail();
    let crontab = "@reboot true\n@reboot -n echo quiet\n@reboot -n echo loud; false\n\
        MAILTO=\"\"\n@reboot echo unwanted\n\
        MAILTO=a@example.com,b\nMAILFROM=cron@example.com\nCONTENT_TYPE=text/html\nTOKEN=s3cret\n\
        @reboot sleep 1; printf 'one\\n.\\n'; echo two >&2\n";
    let _daemon = with_crontab(&sandbox, "user", crontab);
    let (user, host) = (solocron::sys::user::name_of(solocron::sys::user::uid()), solocron::sys::hostname());
    let mail = mail_with(&sandbox, "text/html");
    let head = format!(
        "{user}: -i -oem -f cron@example.com a@example.com b\nFrom: cron@example.com\n\
        To: a@example.com,b\nSubject: Cron <{user}@{}> sleep 1; printf ",
        host.split('.').next().unwrap()
    );
    assert!(mail.starts_with(&head) && mail.ends_with(">\n\none\n.\ntwo\n") && !mail.contains("s3cret"), "{mail}");
    assert!(mail_with(&sandbox, "\n\nloud\n").contains(&format!("From: {user} (Cron Daemon)\nTo: {user}\n")));
    assert_eq!(mails(&sandbox).len(), 2);
}

#[test]
fn output_is_mailed_when_the_run_is_stopped_before_its_first_retry() {
    let sandbox = with_sendmail();
    let keys = "name = 'sync', retries = 1, retry_delay = '1h'";
    let _daemon = with_crontab(&sandbox, "user", &format!("# solocron: {keys}\n@reboot echo row 7 is bad; false\n"));
    sandbox.first("exit", "sync");
    sandbox.run(&["stop", "sync"]).expect(0);
    mail_with(&sandbox, "\n\nrow 7 is bad\n");
}

#[test]
fn output_that_is_a_multipart_message_is_mailed_as_it_is() {
    let sandbox = with_sendmail();
    let message = "--part\nContent-Type: text/html; charset=UTF-8\n\n<p>42</p>\n--part--\n";
    sandbox.write("message", message);
    let crontab = "CONTENT_TYPE=Multipart/Mixed; boundary=part\n@reboot cat {dir}/message\n";
    let _daemon = with_crontab(&sandbox, "user", crontab);
    let mail = mail_with(&sandbox, "boundary=part");
    assert!(mail.contains("\nContent-Transfer-Encoding: 8bit\n") && mail.ends_with(message), "{mail}");
}

#[test]
fn mailto_hears_of_a_job_that_keeps_being_skipped_and_sendmail_runs_as_the_jobs_user() {
    if !as_root() {
        return;
    }
    let sandbox = with_sendmail();
    let _daemon = with_crontab(&sandbox, "system", "# solocron: name = 'stuck'\n@every 1s nobody sleep 600\n");
    let mail = mail_with(&sandbox, "Subject: [solocron] stuck keeps being skipped on ");
    assert!(
        mail.starts_with("nobody: ") && mail.contains("\nTo: nobody\n") && mail.contains("3 skips in a row"),
        "{mail}"
    );
}

#[test]
fn mailto_hears_that_its_only_line_is_broken() {
    let sandbox = with_sendmail();
    let _daemon = with_crontab(&sandbox, "user", "MAILTO=ops@example.com\n0 1 * * * true\n");
    sandbox.write("crontab", "MAILTO=ops@example.com\n61 1 * * * true\n");
    assert!(mail_with(&sandbox, "is not a valid minute").contains("\nTo: ops@example.com\n"));
}

#[test]
fn under_busyboxs_rules_output_is_mailed_only_to_a_given_mailto() {
    let sandbox = with_sendmail();
    let _daemon = with_crontab(&sandbox, "busybox", "@reboot echo unasked\nMAILTO=ops\n@reboot sleep 1; echo wanted\n");
    assert!(mail_with(&sandbox, "\n\nwanted\n").contains("\nTo: ops\n"));
    assert_eq!(mails(&sandbox).len(), 1);
}

//! Mail, through a sendmail that keeps what it gets and through a real one.

use crate::receiver::{daemon, smtp};
use crate::support::*;

/// Keeps each mail in a file that opens with its user and arguments.
const SENDMAIL: &str =
    "#!/bin/sh\n{ echo \"$(id -un): $*\"; cat; } >{dir}/mail/.$$ && mv {dir}/mail/.$$ {dir}/mail/$$\n";

fn post_office() -> Sandbox {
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
    let sandbox = post_office();
    let to = "\"Ops, night\" <ops@example.com>, -X/tmp/log dba@example.com";
    sandbox.table(&format!("[jobs.\"données\"]\ncommand = 'seq 100000; exit 1'\nnotify = [{{ mail = '{to}' }}]"));
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "données"]).expect(1);
    let mail = mail_with(&sandbox, "données failed on");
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

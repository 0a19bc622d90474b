//! Awkward output through Debian's Exim and dma, which refuse what the mail standards do not allow.
//!
//! Neither is installed. Each is unpacked, and runs in a mount namespace with an /etc and a spool of its own.

use std::path::{Path, PathBuf};

use crate::receiver::{daemon_command, smtp};
use crate::support::*;

const SENDMAIL: &str = r#"#!/bin/sh
exec unshare --mount sh -ec '
mount -n -t overlay overlay -o lowerdir={dir}/etc:/etc /etc
mount -n -t tmpfs tmpfs /var/spool
mkdir -m 777 /var/spool/dma /var/spool/exim4
exec "$@"' sh {mailer} "$@"
"#;

const EXIM_CONFIG: &str = "primary_hostname = web-1.test
log_file_path = {dir}/log/%s
keep_environment =
deliver_drop_privilege
begin routers
smarthost:
  driver = manualroute
  route_list = * 127.0.0.1
  self = send
  transport = smtp
begin transports
smtp:
  driver = smtp
  port = {port}
  allow_localhost
";

/// The folder in which a Debian package is unpacked, with nothing in it set-uid.
fn unpacked(package: &str) -> Option<PathBuf> {
    let script = r#"[ -e "$0" ] || { draft=$(mktemp -d -p .) && cd "$draft" &&
        apt-get download -qq "$0" && dpkg -x ./*.deb files &&
        chmod -R ug-s files && mv -T files "../$0"; cd ..; rm -r "$draft"; }"#;
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    Ran::of(std::process::Command::new("sh").args(["-c", script, package]).current_dir(cache));
    let folder = cache.join(package);
    available(package, folder.exists()).then_some(folder)
}

/// The head and the decoded body of each mail in an SMTP transcript.
fn received(transcript: &str) -> Vec<(String, Vec<u8>)> {
    let decode = |data: &str| {
        let (head, body) = data.split_once("\n\n").unwrap();
        let lines: Vec<&str> = body.split('\n').map(|line| line.strip_prefix('.').unwrap_or(line)).collect();
        // The decoder would make every line end in CR LF, so line ends are given to it encoded.
        let body = lines.join("\n").replace("=\n", "").replace('\n', "=0A");
        (head.to_owned(), quoted_printable::decode(body, quoted_printable::ParseMode::Robust).unwrap())
    };
    transcript.split("\nDATA\n").skip(1).filter_map(|rest| Some(decode(rest.split_once("\n.\n")?.0))).collect()
}

/// `mailer` is a command that delivers before it exits.
fn awkward_output_arrives_whole(package: &str, mailer: &str) {
    let Some(folder) = as_root().then(|| unpacked(package)).flatten() else { return };
    let (sandbox, (port, transcript)) = (Sandbox::new(), smtp());
    sandbox.script("bin/sendmail", &SENDMAIL.replace("{mailer}", &format!("{}/{mailer}", folder.display())));
    sandbox.write("etc/exim4/exim4.conf", &EXIM_CONFIG.replace("{port}", &port.to_string()));
    sandbox.write("etc/dma/dma.conf", &format!("SMARTHOST 127.0.0.1\nPORT {port}\nMAILNAME web-1.test\nNULLCLIENT\n"));
    sandbox.write("etc/aliases", "");
    sandbox
        .write("etc/passwd", "root:x:0:0::/:/bin/sh\nmail:x:8:8::/:/bin/false\nDebian-exim:x:101:101::/:/bin/false\n");
    sandbox.write("etc/group", "root:x:0:\nmail:x:8:\nDebian-exim:x:101:\n");
    Ran::of(&mut sandbox.shell("mkdir -m 777 log")).expect(0);

    let long_line = "a=é ".repeat(700);
    let output =
        [long_line.as_bytes(), b"\n.\nNUL \0, CR \r, CR LF \r\n\xff\xfe\nFrom here \n\n.\nno line end"].concat();
    std::fs::write(sandbox.path("output"), &output).unwrap();
    sandbox.table("[jobs.sync]\ncommand = 'cat {dir}/output; false'\nnotify = [{ mail = 'ops@example.test' }]");
    let everyone: Vec<String> = (0..20).map(|n| format!("{}{n}@example.test", "x".repeat(50))).collect();
    let recipients = everyone.join(",");
    let crontab = format!("MAILTO={recipients}\nHOME={{dir}}/é\n@reboot cat {{dir}}/output # {}\n", "é".repeat(300));
    sandbox.write("crontab", &crontab);
    std::fs::create_dir(sandbox.path("é")).unwrap();
    let mail_about = |subject: &str| {
        until(&format!("the mail with {subject}"), || {
            received(&transcript.lock().unwrap()).into_iter().find(|(head, _)| head.contains(subject))
        })
    };

    let _daemon = sandbox.daemon_from(&mut daemon_command(&sandbox, &["--crontab", "crontab", "--dialect", "user"]));
    sandbox.run(&["run", "sync"]).expect(1);
    let alert = String::from_utf8(mail_about("Subject: [solocron] sync failed").1).unwrap();
    assert!(alert.contains(&format!("\n{long_line}\n.\n")) && alert.ends_with("no line end"), "{alert}");

    let (head, body) = mail_about("Subject: =?UTF-8?Q?Cron");
    assert_eq!(body, output);
    assert!(head.is_ascii() && everyone.iter().all(|address| head.contains(address)), "{head}");
    assert!(transcript.lock().unwrap().lines().all(|line| line.len() <= 998));
}

#[test]
fn awkward_output_arrives_whole_through_exim() {
    awkward_output_arrives_whole("exim4-daemon-light", "usr/sbin/exim4 -odf");
}

#[test]
fn awkward_output_arrives_whole_through_dma() {
    awkward_output_arrives_whole("dma", "usr/sbin/dma -D");
}

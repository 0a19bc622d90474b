//! The proxy variables mean what they mean to curl: both are run against the same mock proxies.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::receiver::{HANG, Http, listen_at};
use crate::support::*;

const HOSTS: &str = "127.0.0.1 hooks.example.test example.test notexample.test\n";
const JOB: &str = "[jobs.sync]\nschedule = '@reboot'\ncommand = 'false'\n";

fn take(stream: &mut impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// Reads a length of one byte, and then as much text.
fn take_text(stream: &mut impl Read) -> io::Result<String> {
    let length = take(stream, 1)?[0];
    Ok(String::from_utf8_lossy(&take(stream, length.into())?).into_owned())
}

/// Reads the opening of a connection in SOCKS, TLS or HTTP, and says what it asks for. It relays nothing.
fn opening(stream: &TcpStream) -> io::Result<String> {
    let (mut reader, mut writer) = (BufReader::new(stream), stream);
    let ip = |bytes: &[u8]| Ipv4Addr::new(bytes[0], bytes[1], bytes[2], bytes[3]);
    match reader.fill_buf()?.first() {
        Some(4) => Ok(format!("SOCKS4 {}", ip(&take(&mut reader, 8)?[4..]))),
        Some(5) => {
            take(&mut reader, 1)?;
            let mut login = String::new();
            if take_text(&mut reader)?.contains('\x02') {
                writer.write_all(&[5, 2])?;
                take(&mut reader, 1)?;
                login = format!(" as {}:{}", take_text(&mut reader)?, take_text(&mut reader)?);
                writer.write_all(&[1, 0])?;
            } else {
                writer.write_all(&[5, 0])?;
            }
            let is_name = take(&mut reader, 4)?[3] == 3;
            let host = if is_name { take_text(&mut reader)? } else { ip(&take(&mut reader, 4)?).to_string() };
            Ok(format!("SOCKS5 {host}{login}"))
        }
        Some(0x16) => Ok("TLS".into()),
        _ => {
            let head: Vec<String> = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let login = head.iter().find(|line| line.to_lowercase().starts_with("proxy-authorization:"));
            let login = login.map(|line| format!(" as {}", line.rsplit(' ').next().unwrap())).unwrap_or_default();
            Ok(format!("{}{login}", head[0].trim_end_matches(" HTTP/1.1")))
        }
    }
}

/// A webhook's server and two proxies, A and B, with one log of what reaches them.
struct Network {
    sandbox: Sandbox,
    log: Arc<Mutex<Vec<String>>>,
    ports: [(&'static str, u16); 3],
}

impl Network {
    fn new() -> Self {
        let (sandbox, log) = (Sandbox::new(), Arc::default());
        sandbox.write("hosts", HOSTS);
        let mut network = Self { sandbox, log, ports: [("server", 0), ("A", 0), ("B", 0)] };
        network.ports = network.ports.map(|(name, _)| (name, network.listen(name, "127.0.0.1:0")));
        network
    }

    fn listen(&self, name: &'static str, address: &str) -> u16 {
        let log = self.log.clone();
        listen_at(address, move |stream| {
            let seen = opening(&stream).unwrap_or_else(|error| error.to_string());
            log.lock().unwrap().push(format!("{name}: {seen}"));
        })
    }

    /// Puts in the port for `{server}`, `{A}` and `{B}`.
    fn fill(&self, text: &str) -> String {
        self.ports
            .iter()
            .fold(text.to_owned(), |text, (name, port)| text.replace(&format!("{{{name}}}"), &port.to_string()))
    }

    /// A program that finds the test's names in /etc/hosts, and has no proxy variables but these, given as `A=1;B=2`.
    fn command(&self, variables: &str, argv: &[&str]) -> Command {
        let mut command = self.sandbox.program("unshare");
        command.args(["--mount", "sh", "-c", "mount -n --bind hosts /etc/hosts && exec \"$@\"", "sh"]).args(argv);
        for (name, _) in std::env::vars().filter(|(name, _)| name.to_lowercase().ends_with("_proxy")) {
            command.env_remove(name);
        }
        command.envs(self.fill(variables).split(';').map(|pair| pair.split_once('=').unwrap()));
        command
    }

    fn daemon(&self, variables: &str, url: &str) -> Background {
        self.sandbox.table(&format!("{JOB}notify = [{{ webhook = '{}' }}]", self.fill(url)));
        self.sandbox.daemon_from(&mut self.command(variables, &[SOLOCRON, "daemon"]))
    }

    /// What curl's request reaches, if anything.
    fn curl(&self, variables: &str, url: &str) -> Option<String> {
        Ran::of(&mut self.command(variables, &["curl", "-q", "--max-time", "60", "--data", "", &self.fill(url)]));
        self.log.lock().unwrap().drain(..).next()
    }

    /// What solocron's request reaches, if anything, and the daemon's log. No mock answers, so the request fails.
    fn webhook(&self, variables: &str, url: &str) -> (Option<String>, String) {
        let daemon = self.daemon(variables, url);
        daemon.await_output("cannot send an alert");
        (self.log.lock().unwrap().first().cloned(), daemon.output())
    }
}

fn can_run() -> bool {
    as_root() && available("curl", Command::new("curl").arg("--version").output().is_ok())
}

const HTTP: &str = "http://hooks.example.test:{server}/x";
const HTTPS: &str = "https://hooks.example.test:{server}/x";
const DIRECT: &str = "server: POST /x";
const THROUGH_A: &str = "A: POST http://hooks.example.test:{server}/x";
const TUNNEL_A: &str = "A: CONNECT hooks.example.test:{server}";

/// Each case is the variables, the URL, and what the request must reach.
#[track_caller]
fn check(cases: &[(&str, &str, &str)]) {
    if !can_run() {
        return;
    }
    let mut wrong = Vec::new();
    for (variables, url, expected) in cases {
        let network = Network::new();
        let expected = Some(network.fill(expected));
        let (curl, (own, _)) = (network.curl(variables, url), network.webhook(variables, url));
        if curl != expected || own != expected {
            wrong.push(format!("{variables} {url}: wanted {expected:?}; curl {curl:?}; solocron {own:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_variable_is_chosen_as_curl_chooses_it() {
    check(&[
        ("HTTPS_PROXY=127.0.0.1:{A}", HTTP, DIRECT),
        ("HTTPS_PROXY=127.0.0.1:{A}", HTTPS, TUNNEL_A),
        ("http_proxy=127.0.0.1:{A}", HTTPS, "server: TLS"),
        ("http_proxy=127.0.0.1:{A}/;HTTPS_PROXY=127.0.0.1:{B};ALL_PROXY=127.0.0.1:{B}", HTTP, THROUGH_A),
        ("https_proxy=127.0.0.1:{A};HTTPS_PROXY=127.0.0.1:{B};all_proxy=127.0.0.1:{B}", HTTPS, TUNNEL_A),
        ("all_proxy=127.0.0.1:{A};ALL_PROXY=127.0.0.1:{B};HTTP_PROXY=127.0.0.1:{B}", HTTP, THROUGH_A),
        ("https_proxy=;ALL_PROXY=127.0.0.1:{A}", HTTPS, TUNNEL_A),
    ]);
}

#[test]
fn each_kind_of_proxy_is_spoken_to_as_curl_speaks_to_it() {
    check(&[
        ("ALL_PROXY=socks5://127.0.0.1:{A}", HTTP, "A: SOCKS5 127.0.0.1"),
        ("ALL_PROXY=socks5h://me:p%40ss@127.0.0.1:{A}", HTTPS, "A: SOCKS5 hooks.example.test as me:p@ss"),
        ("ALL_PROXY=socks4://127.0.0.1:{A}", HTTP, "A: SOCKS4 127.0.0.1"),
        ("ALL_PROXY=socks4a://127.0.0.1:{A}", HTTP, "A: SOCKS4 0.0.0.1"),
        ("ALL_PROXY=socks://127.0.0.1:{A}", HTTP, "A: SOCKS4 127.0.0.1"),
        ("http_proxy=https://127.0.0.1:{A}", HTTP, "A: TLS"),
        ("http_proxy=http://me:p%40ss@127.0.0.1:{A}", HTTP, &format!("{THROUGH_A} as bWU6cEBzcw==")),
        ("https_proxy=http://me:p%40ss@127.0.0.1:{A}", HTTPS, &format!("{TUNNEL_A} as bWU6cEBzcw==")),
    ]);
}

#[test]
fn no_proxy_exempts_what_it_does_for_curl() {
    let (by_address, address_through_a) = ("http://127.0.0.1:{server}/x", "A: POST http://127.0.0.1:{server}/x");
    let cases = [
        ("NO_PROXY=example.test", HTTP, DIRECT),
        ("NO_PROXY=other.test, .EXAMPLE.test.", HTTP, DIRECT),
        ("NO_PROXY=.example.test", "http://example.test:{server}/x", DIRECT),
        ("NO_PROXY=example.test", "http://notexample.test:{server}/x", "A: POST http://notexample.test:{server}/x"),
        ("NO_PROXY=*", HTTP, DIRECT),
        ("NO_PROXY=*.example.test,*", HTTP, THROUGH_A),
        ("NO_PROXY=example.test;no_proxy=other.test", HTTP, THROUGH_A),
        ("NO_PROXY=127.0.0.0/8", by_address, DIRECT),
        ("NO_PROXY=127.0.1.0/24,0.0.1", by_address, address_through_a),
    ];
    let variables = cases.map(|(variables, ..)| format!("http_proxy=me:pw@127.0.0.1:{{A}};{variables}"));
    // The proxy's password must go to the proxy alone.
    let expected = cases.map(|(.., seen)| if seen == DIRECT { seen.to_owned() } else { format!("{seen} as bWU6cHc=") });
    check(&Vec::from_iter((0..cases.len()).map(|n| (&*variables[n], cases[n].1, &*expected[n]))));
}

#[test]
fn a_proxy_with_no_port_is_at_1080() {
    if !can_run() {
        return;
    }
    let (network, own_address) = (Network::new(), Ipv4Addr::from(127 << 24 | 1 << 23 | std::process::id()));
    network.listen("A", &format!("{own_address}:1080"));
    let (variables, expected) = (format!("http_proxy=http://{own_address}"), Some(network.fill(THROUGH_A)));
    assert_eq!(network.curl(&variables, HTTP), expected);
    assert_eq!(network.webhook(&variables, HTTP).0, expected);
}

#[test]
fn a_proxy_that_cannot_be_used_fails_the_request_and_its_password_is_not_shown() {
    if !can_run() {
        return;
    }
    for proxy in ["ftp://me:s3cret@127.0.0.1:{A}", "http://me:s3cret@127.0.0.1:x", "http://me:s3cret @127.0.0.1:{A}"] {
        let (network, variables) = (Network::new(), format!("ALL_PROXY={proxy}"));
        let (reached, log) = network.webhook(&variables, HTTP);
        assert_eq!(reached, None, "{proxy}");
        assert!(log.contains("ALL_PROXY is not a proxy's URL") && !log.contains("s3cret"), "{log}");
    }
    let (_, log) = Network::new().webhook("ALL_PROXY=socks5://me:s3cret@127.0.0.1:{A}", HTTP);
    assert!(log.contains("through the proxy in ALL_PROXY") && !log.contains("s3cret"), "{log}");
}

#[test]
fn http_proxy_in_capitals_applies_where_curl_would_go_direct_and_a_407_is_retried() {
    if !can_run() {
        return;
    }
    let (network, proxy) = (Network::new(), Http::start(407));
    let daemon = network.daemon(&format!("HTTP_PROXY=127.0.0.1:{}", proxy.port), HTTP);
    daemon.await_output("it answered 407");
    assert!(daemon.output().contains("will try again"), "{}", daemon.output());
    proxy.answer(200);
    proxy.alert("sync", "new", "failure");
}

#[test]
fn a_users_crontab_pings_through_the_daemons_proxy_and_can_neither_read_nor_change_it() {
    if !can_run() {
        return;
    }
    let (network, proxy) = (Network::new(), Http::start(HANG));
    let sandbox = &network.sandbox;
    Ran::of(&mut sandbox.shell("mkdir -m 777 open")).expect(0);
    sandbox.script("bin/sendmail", "#!/bin/sh\nenv >{dir}/open/draft && mv {dir}/open/draft {dir}/open/sendmail\n");
    let crontab =
        format!("http_proxy=127.0.0.1:{{B}}\n# solocron: ping = '{HTTP}'\n@reboot nobody env | tee {{dir}}/open/job\n");
    sandbox.write("crontab", &network.fill(&crontab));
    let variables =
        sandbox.fill(&format!("http_proxy=root:s3cret@127.0.0.1:{};PATH={{dir}}/bin:/usr/bin:/bin", proxy.port));
    let argv = [SOLOCRON, "daemon", "--crontab", "crontab", "--dialect", "system"];
    let _daemon = sandbox.daemon_from(&mut network.command(&variables, &argv));

    assert!(until("the ping", || proxy.requests().pop()).head.contains("Basic cm9vdDpzM2NyZXQ="));
    let is_sender = |process: &solocron::sys::proc::Process| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id.pid)).unwrap_or_default();
        process.arguments().contains(&"deliver".to_owned()) && status.contains("Uid:\t65534")
    };
    let sender = until("the process that sends it", || sandbox.processes().into_iter().find(is_sender)).id.pid;
    let peek = format!("setpriv --reuid=65534 --regid=65534 --clear-groups cat /proc/{sender}/environ");
    assert!(Ran::of(sandbox.shell(&peek).env("LC_ALL", "C")).expect(1).stderr.contains("Permission denied"));

    eventually("the mail", || sandbox.path("open/sendmail").exists());
    for variables in [sandbox.read("open/job"), sandbox.read("open/sendmail")] {
        assert!(variables.contains("LOGNAME=nobody") && !variables.contains("s3cret"), "{variables}");
    }
    assert_eq!(*network.log.lock().unwrap(), [] as [String; 0]);
}

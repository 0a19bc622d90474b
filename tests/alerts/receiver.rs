//! Servers on the loopback interface that note what they are sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use crate::support::*;

/// As a status, makes the server take a request and never answer.
pub const HANG: u16 = 0;

#[derive(Clone, Debug)]
pub struct Request {
    pub target: String,
    pub head: String,
    pub body: String,
    pub status: u16,
}

pub struct Http {
    pub port: u16,
    status: Arc<AtomicU16>,
    requests: Arc<Mutex<Vec<Request>>>,
}

fn listen(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    listen_at("127.0.0.1:0", serve)
}

pub fn listen_at(address: &str, serve: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind(address).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(stream));
        }
    });
    port
}

impl Http {
    pub fn start(status: u16) -> Self {
        Self::over(status, |stream| stream)
    }

    pub fn over<S: Read + Write>(status: u16, wrap: impl Fn(TcpStream) -> S + Clone + Send + 'static) -> Self {
        let (status, requests) = (Arc::new(AtomicU16::new(status)), Arc::new(Mutex::new(Vec::new())));
        let (answer, seen) = (status.clone(), requests.clone());
        let port = listen(move |stream| {
            let (mut stream, mut head) = (BufReader::new(wrap(stream)), String::new());
            while !head.ends_with("\r\n\r\n") {
                let Ok(1..) = stream.read_line(&mut head) else { return };
            }
            let length =
                head.to_lowercase().lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap()];
            stream.read_exact(&mut body).unwrap();
            let (target, status) = (head.split(' ').nth(1).unwrap().to_owned(), answer.load(Ordering::SeqCst));
            seen.lock().unwrap().push(Request { target, head, body: String::from_utf8(body).unwrap(), status });
            let _ = match status {
                HANG => stream.read(&mut [0]).map(drop),
                _ => write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nlocation: /moved\r\ncontent-length: 2\r\n\r\nOK"),
            };
        });
        Self { port, status, requests }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/s3cret", self.port)
    }

    pub fn answer(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn accepted(&self) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.status == 200).collect()
    }

    pub fn alerts(&self) -> Vec<Value> {
        self.accepted().iter().map(|request| serde_json::from_str(&request.body).unwrap()).collect()
    }

    #[track_caller]
    pub fn alert(&self, job: &str, state: &str, trouble: &str) -> Value {
        let is_it = |alert: &Value| {
            (alert["job"] == job || alert["file"] == job) && alert["state"] == state && alert["trouble"] == trouble
        };
        until(&format!("the {state} alert of {job}: {trouble}"), || self.alerts().into_iter().find(is_it))
    }
}

/// An SMTP server: its port, and every line of the sessions that have ended, one session after another.
pub fn smtp() -> (u16, Arc<Mutex<String>>) {
    let transcript = Arc::new(Mutex::new(String::new()));
    let seen = transcript.clone();
    let port = listen(move |mut stream| {
        let (mut in_data, mut session) = (false, String::new());
        let _ = stream.write_all(b"220 test\r\n");
        for line in BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok) {
            session += &format!("{line}\n");
            let answer = match (in_data, line.as_str()) {
                (false, "DATA") => "354 go on\r\n",
                (false, "QUIT") => "221 bye\r\n",
                (false, _) | (true, ".") => "250 ok\r\n",
                (true, _) => continue,
            };
            in_data = answer.starts_with("354");
            let _ = stream.write_all(answer.as_bytes());
        }
        *seen.lock().unwrap() += &session;
    });
    (port, transcript)
}

/// A daemon that reaches the loopback interface directly, and finds the sandbox's own `bin/sendmail`.
pub fn daemon_command(sandbox: &Sandbox, args: &[&str]) -> std::process::Command {
    let mut command = sandbox.solocron(&[&["daemon"], args].concat());
    command.env("no_proxy", "*").env("PATH", sandbox.fill("{dir}/bin:/usr/bin:/bin"));
    command
}

pub fn daemon(sandbox: &Sandbox) -> Background {
    sandbox.daemon_from(&mut daemon_command(sandbox, &[]))
}

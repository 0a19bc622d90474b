//! A virtual machine under QEMU, emulated so that it needs neither KVM nor root.
//!
//! It has three serial ports: the kernel's console, the one on which `agent` takes commands, and [`WITNESS`].

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Condvar, Mutex};

use crate::image::Image;
use crate::support::*;

/// What the guest writes here is kept by the host, whatever becomes of the guest's disk.
pub const WITNESS: &str = "/dev/ttyS2";

const QEMU: &str = "qemu-system-x86_64 -accel tcg -smp 1 -m 512 -nodefaults -display none -no-reboot \
    -global PIIX4_PM.disable_s3=0 -monitor unix:monitor,server,nowait \
    -serial file:console -serial stdio -serial file:witness";

/// The right to use one of the host's cores. With more guests than cores, none would keep up with its own clock.
struct Core;

static CORES_IN_USE: Mutex<usize> = Mutex::new(0);
static CORE_FREED: Condvar = Condvar::new();

impl Core {
    fn take() -> Self {
        let cores = std::thread::available_parallelism().unwrap().get();
        *CORE_FREED.wait_while(CORES_IN_USE.lock().unwrap(), |in_use| *in_use >= cores).unwrap() += 1;
        Self
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        *CORES_IN_USE.lock().unwrap() -= 1;
        CORE_FREED.notify_one();
    }
}

pub struct Machine {
    qemu: Child,
    answers: Receiver<String>,
    folder: tempfile::TempDir,
    _core: Core,
}

impl Machine {
    /// A disk appears as `/dev/vda`.
    pub fn boot(image: &Image, disk: Option<&Path>) -> Self {
        let (core, folder) = (Core::take(), tempfile::tempdir().unwrap());
        // QEMU must not outlive a test that is killed.
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).args(QEMU.split_whitespace()).current_dir(&folder);
        command.arg("-kernel").arg(&image.kernel).arg("-initrd").arg(&image.initramfs);
        // The kernel's check of its timer can fail, and panic, when the host is busy.
        command.args(["-append", "console=ttyS0 loglevel=5 panic=-1 no_timer_check mitigations=off cryptomgr.notests"]);
        if let Some(disk) = disk {
            command.args(["-drive", &format!("file={},format=raw,if=virtio", disk.display())]);
        }
        let mut qemu = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("QEMU starts");

        let (sender, answers) = mpsc::channel();
        let lines = BufReader::new(qemu.stdout.take().unwrap()).split(b'\n').map_while(Result::ok);
        let mut lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        let machine = Self { qemu, answers, folder, _core: core };
        assert_eq!(machine.answers.recv_timeout(DEADLINE).expect("the guest boots"), "@ready");
        machine
    }

    /// Runs shell text under `set -e`, as root in `/out`. Both streams are returned as `stdout`.
    #[track_caller]
    pub fn sh(&self, text: &str) -> Ran {
        self.send(text);
        self.receive(text)
    }

    /// The trimmed output of shell text that must succeed.
    #[track_caller]
    pub fn ok(&self, text: &str) -> String {
        self.sh(text).expect(0).stdout.trim().to_owned()
    }

    /// Waits until shell text succeeds.
    #[track_caller]
    pub fn await_ok(&self, text: &str) -> String {
        // The pause leaves the guest's one slow processor to what is being waited for.
        until(text, || Some(self.sh(&format!("usleep 100000; {text}"))).filter(|ran| ran.code == 0))
            .stdout
            .trim()
            .into()
    }

    fn send(&self, text: &str) {
        let request = text.replace('\\', r"\\").replace('\n', r"\n");
        writeln!(self.qemu.stdin.as_ref().unwrap(), "{request}").expect("the guest is running");
    }

    #[track_caller]
    fn receive(&self, request: &str) -> Ran {
        let mut lines = Vec::new();
        loop {
            let Ok(line) = self.answers.recv_timeout(DEADLINE) else { panic!("the guest did not answer: {request}") };
            match line.strip_prefix("@done ") {
                Some(code) => {
                    return Ran { code: code.parse().unwrap(), stdout: lines.join("\n"), stderr: String::new() };
                }
                None => lines.push(line),
            }
        }
    }

    /// The whole lines that the guest has written to [`WITNESS`].
    pub fn witnessed(&self) -> Vec<String> {
        let text = fs::read_to_string(self.folder.path().join("witness")).unwrap();
        text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(|line| line.trim().to_owned()).collect()
    }

    /// Suspends to RAM, and wakes when the hardware clock shows this hour. The kernel learns how long it slept from
    /// that clock, so setting it meanwhile makes hours pass at once.
    pub fn suspend_until(&self, hour: u8) {
        let suspend = "hwclock -w -u; echo deep >/sys/power/mem_sleep; echo mem >/sys/power/state";
        self.send(suspend);
        eventually("the guest to suspend", || self.monitor("info status").contains("suspended"));
        // Selects the CMOS register of the hour, and writes it in BCD.
        self.monitor("o /b 0x70 4");
        self.monitor(&format!("o /b 0x71 0x{hour:02}"));
        self.monitor("system_wakeup");
        self.receive(suspend).expect(0);
    }

    fn monitor(&self, command: &str) -> String {
        let mut socket = UnixStream::connect(self.folder.path().join("monitor")).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        writeln!(socket, "{command}").unwrap();
        let (mut bytes, mut said) = (BufReader::new(socket).bytes(), String::new());
        // One prompt comes before the command, and one after its answer.
        while said.matches("(qemu)").count() < 2 {
            said.push(bytes.next().expect("QEMU answers").unwrap().into());
        }
        said
    }

    /// Loses all that the guest's kernel has not written to its disk.
    pub fn cut_power(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }

    /// Prints the output of a line of shell text, for a test that is failing. It never panics.
    pub fn report(&self, text: &str) {
        if writeln!(self.qemu.stdin.as_ref().unwrap(), "{text}").is_ok() {
            let lines = std::iter::from_fn(|| self.answers.recv_timeout(DEADLINE / 9).ok());
            lines.take_while(|line| !line.starts_with("@done ")).for_each(|line| eprintln!("{line}"));
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.cut_power();
        if std::thread::panicking() {
            let console = fs::read(self.folder.path().join("console")).unwrap_or_default();
            eprintln!("--- the kernel's console\n{}", String::from_utf8_lossy(&console));
        }
    }
}

/// Makes a file that holds an empty ext4 file system.
pub fn make_disk(path: &Path) {
    File::create(path).unwrap().set_len(256 << 20).unwrap();
    Ran::of(Command::new("/sbin/mkfs.ext4").arg("-q").arg(path)).expect(0);
}

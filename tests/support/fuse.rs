//! Mounts that do not answer, as those of a dead NFS server do not. Dropping one fails every call that waits for it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, poll};

use super::available;
use super::mounts::{Mount, private_mounts};

/// A mount on which every call waits, until a signal kills the caller.
pub struct DeadMount {
    device: File,
    mount: Mount,
}

impl DeadMount {
    pub fn at(folder: &Path) -> Option<Self> {
        let device = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/fuse");
        if !private_mounts() || !available("/dev/fuse", device.is_ok()) {
            return None;
        }
        let device = device.unwrap();
        let args = ["-t", "fuse", "-o", "fd=0,rootmode=40000,user_id=0,group_id=0,allow_other", "none"];
        let mount = Mount::new(folder, &args, device.try_clone().unwrap().into())?;
        Some(Self { device, mount })
    }
}

/// A mount on which every name is one empty file, until it is made to hang.
///
/// It goes on answering processes outside the test's mount namespace, which can reach an open file through `/proc`.
pub struct FailingMount {
    hangs: Arc<AtomicBool>,
    is_closed: Arc<AtomicBool>,
    server: Option<JoinHandle<()>>,
    _mount: Mount,
}

impl FailingMount {
    pub fn at(folder: &Path) -> Option<Self> {
        let DeadMount { device, mount } = DeadMount::at(folder)?;
        let (hangs, is_closed) = (Arc::<AtomicBool>::default(), Arc::<AtomicBool>::default());
        let flags = (hangs.clone(), is_closed.clone());
        let server = std::thread::spawn(move || serve(device, &flags.0, &flags.1));
        Some(Self { hangs, is_closed, server: Some(server), _mount: mount })
    }

    pub fn hang(&self) {
        self.hangs.store(true, Ordering::SeqCst);
    }
}

impl Drop for FailingMount {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        let _ = self.server.take().unwrap().join();
    }
}

// The kinds of request, from the kernel's fuse.h.
const LOOKUP: u32 = 1;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const ROOT_NODE: u64 = 1;
const FILE_NODE: u64 = 2;

fn serve(mut device: File, hangs: &AtomicBool, is_closed: &AtomicBool) {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let (mut request, mut waiting) = (vec![0; 1 << 17], Vec::new());
    while !is_closed.load(Ordering::SeqCst) {
        // Not even KILL ends a call whose request has been read, so its caller has to be let go.
        for (id, _) in waiting.extract_if(.., |(_, caller)| is_killed(*caller)) {
            answer(&device, id, -libc::EINTR, &[]);
        }
        if poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], 20u8) != Ok(1) {
            continue;
        }
        if device.read(&mut request).is_err() {
            continue;
        }
        let word = |at: usize| u32::from_ne_bytes(request[at..at + 4].try_into().unwrap());
        let long = |at: usize| u64::from_ne_bytes(request[at..at + 8].try_into().unwrap());
        let (kind, id, node, caller) = (word(4), long(8), long(16), word(32));
        let is_hung = hangs.load(Ordering::SeqCst) && namespace(&caller.to_string()) == namespace("thread-self");
        if is_hung && kind != FLUSH {
            waiting.push((id, caller));
            continue;
        }
        // Nothing is valid for any time, so the kernel asks again at every call.
        let (error, body) = match kind {
            INIT => (0, fields(&[], &[7, 22, 0, 0, 0, 4096])),
            LOOKUP => (0, [fields(&[FILE_NODE, 0, 0, 0], &[0, 0]), attributes(FILE_NODE)].concat()),
            GETATTR => (0, [fields(&[0], &[0, 0]), attributes(node)].concat()),
            OPEN => (0, fields(&[0], &[0, 0])),
            _ => (-libc::ENOSYS, Vec::new()),
        };
        answer(&device, id, error, &body);
    }
}

fn answer(mut device: &File, id: u64, error: i32, body: &[u8]) {
    let header = [fields(&[], &[16 + body.len() as u32, error as u32]), fields(&[id], &[])].concat();
    // The kernel refuses the answer to a request that needs none.
    let _ = device.write_all(&[&header, body].concat());
}

fn is_killed(thread: u32) -> bool {
    let status = procfs::process::Process::new(thread as i32).and_then(|thread| thread.status());
    status.is_ok_and(|status| status.sigpnd & (1 << (libc::SIGKILL - 1)) != 0)
}

/// A structure of 64-bit fields followed by 32-bit ones.
fn fields(longs: &[u64], words: &[u32]) -> Vec<u8> {
    let longs = longs.iter().flat_map(|long| long.to_ne_bytes());
    longs.chain(words.iter().flat_map(|word| word.to_ne_bytes())).collect()
}

/// A `fuse_attr` with only its inode, its mode and one link.
fn attributes(node: u64) -> Vec<u8> {
    let mode = if node == ROOT_NODE { libc::S_IFDIR | 0o755 } else { libc::S_IFREG | 0o644 };
    fields(&[node, 0, 0, 0, 0, 0], &[0, 0, 0, mode, 1, 0, 0, 0, 0, 0])
}

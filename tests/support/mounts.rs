//! File systems of a test's own, which it can stall. Only the test's thread and the processes that it starts see them.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, unshare};

use super::{Ran, Sandbox, as_root, available};

/// A system program, which is no process of any sandbox and so outlives it.
fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir("/");
    command
}

/// Gives this thread a mount namespace of its own. Call it before starting the processes that are to see a mount.
pub fn private_mounts() -> bool {
    thread_local!(static IS_PRIVATE: Cell<bool> = const { Cell::new(false) });
    if !IS_PRIVATE.get() && as_root() && available("mount namespaces", unshare(CloneFlags::CLONE_NEWNS).is_ok()) {
        Ran::of(tool("mount").args(["--make-rprivate", "/"])).expect(0);
        IS_PRIVATE.set(true);
    }
    IS_PRIVATE.get()
}

/// A mount that is detached when it is dropped. Declare it after its sandbox, so that it is dropped first.
pub struct Mount {
    pub folder: PathBuf,
}

impl Mount {
    /// Runs mount(8) with these arguments. It neither calls a helper nor looks at the folder afterwards.
    pub(super) fn new(folder: &Path, args: &[&str], stdin: Stdio) -> Option<Self> {
        if !private_mounts() {
            return None;
        }
        fs::create_dir_all(folder).unwrap();
        let ran = Ran::of(tool("mount").args(["-n", "-i", "-c"]).args(args).arg(folder).stdin(stdin));
        available(&format!("mount {args:?}: {}", ran.stderr), ran.code == 0).then(|| Self { folder: folder.into() })
    }

    pub fn tmpfs(folder: &Path, options: &str) -> Option<Self> {
        Self::new(folder, &["-t", "tmpfs", "-o", options, "none"], Stdio::null())
    }

    /// A new ext4 file system on a loop device.
    fn ext4(folder: &Path, image: &Path, megabytes: u64, options: &str) -> Option<Self> {
        if !private_mounts() {
            return None;
        }
        File::create(image).unwrap().set_len(megabytes << 20).unwrap();
        let made = tool("mkfs.ext4").args(["-q", "-E", "lazy_journal_init=1"]).arg(image).output();
        if !available("mkfs.ext4", made.is_ok_and(|made| made.status.success())) {
            return None;
        }
        Self::new(folder, &["-t", "ext4", "-o", options, image.to_str().unwrap()], Stdio::null())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = tool("umount").args(["-n", "-i", "-c", "--lazy"]).arg(&self.folder).status();
    }
}

/// A disk of its own for a sandbox's state folder.
pub struct StateDisk {
    state: Mount,
    /// The file system that has the image of the other.
    device: Option<Mount>,
}

impl StateDisk {
    /// A disk that stalls as it does for a snapshot: every change waits before it begins, and reading goes on.
    pub fn that_freezes(sandbox: &Sandbox) -> Option<Self> {
        let state = Mount::ext4(&sandbox.path("state"), &sandbox.path("state.img"), 128, "loop,noinit_itable")?;
        Some(Self { state, device: None })
    }

    /// A disk whose device stops answering: every change waits half done, with the kernel's locks held.
    pub fn that_hangs(sandbox: &Sandbox) -> Option<Self> {
        let device = Mount::ext4(&sandbox.path("device"), &sandbox.path("device.img"), 64, "loop,noinit_itable")?;
        let state = Mount::ext4(&sandbox.path("state"), &sandbox.path("device/state.img"), 32, "loop,sync")?;
        Some(Self { state, device: Some(device) })
    }

    /// Stalls the disk until the result is dropped. Declare that last, so that the thaw comes before any other clean-up.
    pub fn stall(&self) -> Stall {
        // The shell thaws the disk when its input ends, which it also does if the test program is killed.
        let script = r#"fsfreeze --freeze "$0" && echo && { read -r line; fsfreeze --unfreeze "$0"; }"#;
        let mut command = tool("sh");
        command.args(["-c", script]).arg(&self.device.as_ref().unwrap_or(&self.state).folder);
        let mut stall = Stall(command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        std::io::Read::read_exact(stall.0.stdout.as_mut().unwrap(), &mut [0]).expect("the disk freezes");
        stall
    }
}

pub struct Stall(Child);

impl Drop for Stall {
    fn drop(&mut self) {
        // Waiting closes the shell's input.
        let thawed = self.0.wait().is_ok_and(|status| status.success());
        assert!(thawed || std::thread::panicking(), "cannot thaw the disk");
    }
}

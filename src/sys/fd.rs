//! Operations on descriptors that std lacks.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, fcntl, open, openat};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::sys::stat::Mode;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Opens for reading without hanging on a FIFO or adopting a terminal that someone put at the path.
pub fn open_read(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Opens exactly the file that an absolute path names, and fails if any step on the way is a link.
///
/// Pass it a path that has been resolved: the file is then known to be at that path, even if a link was swapped since.
pub fn open_resolved(path: &Path, flags: OFlag) -> io::Result<File> {
    let common = OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let to_folder = common | OFlag::O_PATH | OFlag::O_DIRECTORY;
    let mut steps = path.iter();
    let name = steps.next_back().unwrap_or_default();
    let mut folder = open("/", to_folder, Mode::empty())?;
    for step in steps.skip(1) {
        folder = openat(&folder, step, to_folder, Mode::empty())?;
    }
    let flags = flags | common | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
    Ok(openat(&folder, name, flags, Mode::from_bits_retain(0o666))?.into())
}

pub fn set_blocking(fd: impl AsFd, blocking: bool) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(if blocking { OFlag::empty() } else { OFlag::O_NONBLOCK }))?;
    Ok(())
}

/// A copy numbered above 255, clear of every descriptor that a shell script can name.
pub fn copy_high(fd: impl AsFd) -> io::Result<OwnedFd> {
    let copy = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(256))?;
    // SAFETY: fcntl has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Grows the process's table of descriptors to fit a [`copy_high`]. Once the process has a second thread, that makes the
/// kernel wait about 10 ms.
pub fn make_room_for_high_copies() {
    let _ = copy_high(io::stderr());
}

/// A nameless file holding `content`, ready to be read.
pub fn memory_file(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"stdin", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}

/// How many bytes wait in a pipe.
pub fn unread(fd: impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int through the pointer, and leaves it alone on failure.
    unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) };
    count as usize
}

/// The numbers of this process's descriptors, and of one that was open only to list them.
pub(super) fn open_descriptors() -> io::Result<Vec<RawFd>> {
    super::proc::numbered_entries("/proc/self/fd")
}

/// Keeps every descriptor that this process inherited, but stdio, from reaching its children.
pub fn hide_inherited() {
    for fd in open_descriptors().unwrap_or_default().into_iter().filter(|fd| *fd > 2) {
        // SAFETY: setting a descriptor's flag touches no memory.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

/// Sends a copy of a descriptor over a Unix socket, without waiting.
pub fn send_descriptor(socket: impl AsFd, fd: impl AsFd) -> io::Result<()> {
    let (data, fds) = ([io::IoSlice::new(&[0])], [fd.as_fd().as_raw_fd()]);
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    sendmsg::<()>(socket.as_fd().as_raw_fd(), &data, &[ControlMessage::ScmRights(&fds)], flags, None)?;
    Ok(())
}

/// Receives what [`send_descriptor`] sent. None means that the other side has closed.
pub fn receive_descriptor(socket: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [io::IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(socket.as_fd().as_raw_fd(), &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    match message.cmsgs()?.next() {
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Some(ControlMessageOwned::ScmRights(fds)) => Ok(fds.first().map(|fd| unsafe { OwnedFd::from_raw_fd(*fd) })),
        _ => Ok(None),
    }
}

/// Has the async runtime watch a descriptor for input. Do not swap what `get_mut` gives.
pub fn watched<T: AsFd + AsRawFd>(source: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: `AsFd` ties the descriptor's life to its owner's, and every owner passed here has just the one.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?)
}

/// How many columns the terminal on standard output has. None when it is no terminal.
pub fn terminal_width() -> Option<usize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCGWINSZ writes one winsize.
    let asked = unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    (asked == 0).then_some(if size.ws_col == 0 { 80 } else { size.ws_col.into() })
}

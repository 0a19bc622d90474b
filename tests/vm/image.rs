//! What a guest boots: Debian's kernel, and an initramfs with busybox and the solocron under test.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::support::*;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm");
const CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/debian-cloud-kernel");

/// Takes this folder, the cache and solocron. The rename lets other test processes boot meanwhile.
const PACK: &str = r#"
draft=$(mktemp -d -p "$2")
trap 'rm -r "$draft"' EXIT
mkdir -m 755 "$draft/root"
cd "$draft/root"
install "$1/init" .
install -D -t bin "$1/agent" "$2/busybox" "$3"
cp -r "$2/lib" .
for library in $(ldd "$3" | grep -o '/[^ ]*'); do install -D "$library" ".$library"; done
find . | bin/busybox cpio -o -H newc -R 0:0 >../initramfs
mv ../initramfs "$2"
"#;

pub struct Image {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl Image {
    /// `None` if the test has to be skipped.
    pub fn get() -> Option<&'static Self> {
        static IMAGE: OnceLock<Result<Image, &str>> = OnceLock::new();
        // The guest runs the host's own binaries, so no package can help on another architecture.
        if !cfg!(target_arch = "x86_64") {
            eprintln!("skipped: this test needs an x86-64 host");
            return None;
        }
        let image = IMAGE.get_or_init(Self::build);
        if let Err(missing) = image {
            available(missing, false);
        }
        image.as_ref().ok()
    }

    fn build() -> Result<Self, &'static str> {
        for program in ["qemu-system-x86_64", "setpriv", "/sbin/mkfs.ext4"] {
            Command::new(program).arg("--version").output().map_err(|_| program)?;
        }
        let fetched = Ran::of(Command::new(Path::new(SOURCES).join("fetch")).arg(CACHE));
        if fetched.code != 0 {
            eprint!("{}", fetched.stderr);
            return Err("Debian's kernel");
        }
        Ran::of(Command::new("sh").args(["-ec", PACK, "sh", SOURCES, CACHE, SOLOCRON])).expect(0);
        Ok(Self { kernel: Path::new(CACHE).join("kernel"), initramfs: Path::new(CACHE).join("initramfs") })
    }
}

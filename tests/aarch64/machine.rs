//! Builds for AArch64, and runs scripts under Debian's kernel for it in an emulator.

use crate::support::*;

pub const CC: &str = "aarch64-linux-gnu-gcc";
/// It has neither branch targets nor pointer authentication.
pub const OLD: &str = "cortex-a72";
pub const NEW: &str = "max,pauth-impdef=on,sve=off,sme=off";

pub fn prepared(name: &str) -> String {
    format!("{ROOT}/build/aarch64/{name}")
}

impl Dir {
    /// Its `cc` is the cross compiler.
    pub fn cross() -> Self {
        let dir = Self::new();
        dir.sh(&format!("mkdir bin; ln -s $(command -v {CC}) bin/cc"));
        dir
    }

    /// Runs `script` as root, in a copy of this folder. The files that it makes come back.
    #[track_caller]
    pub fn emulate(&self, processor: &str, script: &str) -> Run {
        self.write("script", script);
        let (initrd, kernel) = (prepared("initrd"), prepared("debian/boot/vmlinuz-*"));
        self.sh(&format!(
            r#"rm -f out err status; outside=$(mktemp -d); trap 'rm -r $outside' EXIT
            find "$PWD" | cpio --quiet -o -H newc | cat {initrd} - >$outside/initrd
            timeout 900 qemu-system-aarch64 -machine virt -cpu {processor} -smp 2 -m 1G -nodefaults \
              -display none -serial file:$outside/log -no-reboot -kernel {kernel} \
              -initrd $outside/initrd -append "console=ttyAMA0 loglevel=0 panic=-1 FOLDER=$PWD"
            tr -d '\r' <$outside/log | sed '0,/^BEGIN$/d; /^END$/,$d' | base64 -d | tar -xz ||
              ! tail $outside/log"#
        ));
        let text = |name| String::from_utf8_lossy(&self.read(name)).into_owned();
        let run = Run {
            status: text("status").trim().parse().unwrap(),
            out: text("out"),
            err: text("err"),
        };
        assert_eq!(run.status, 0, "{script}\n{}{}", run.out, run.err);
        run
    }
}

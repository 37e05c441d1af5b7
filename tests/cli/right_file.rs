//! Names come from the very file that was mapped, whatever has happened to its path.

use crate::support::*;

/// Two libraries without build IDs, whose only functions lie at one address.
fn twins() -> Dir {
    let dir = Dir::new();
    for name in ["truly", "never"] {
        dir.cc(
            &format!(
                "APART static void {name}(void) {{ unsigned x = 1; SPIN(400000000, x) }}
                 void run(void) {{ {name}(); __asm__(\"\"); }}"
            ),
            &format!("-shared -fPIC -Wl,--build-id=none -o {name}.so"),
        );
    }
    dir
}

fn after_loading(dir: &Dir, load: &str, then: &str) {
    dir.cc(
        &format!(
            "int main(void) {{ char path[99] = \"./plugin.so\"; {load};
               void (*run)(void) = dlsym(dlopen(path, RTLD_NOW), \"run\"); {then}; run(); }}"
        ),
        "-o prog",
    );
    dir.sh("cp truly.so plugin.so");
}

#[track_caller]
fn check_truly(dir: &Dir, arguments: &str) {
    let report = dir.report(arguments);
    assert!(!report.names().contains(&"never"));
    assert!(report.share("run") > 0.8, "{:?}", report.names());
}

#[test]
#[ignore = "needs perf_event_open"]
fn a_library_that_is_replaced_or_unlinked_keeps_its_names() {
    let dir = twins();
    let memfd = "int fd = memfd_create(\"plugin\", 0); sprintf(path, \"/proc/self/fd/%d\", fd);
                 char copy[99]; sprintf(copy, \"cat truly.so >&%d\", fd); system(copy)";
    for (load, then) in [
        ("", "system(\"cp never.so new; mv new plugin.so\")"),
        ("", "unlink(path)"),
        (memfd, ""),
        (memfd, "close(fd)"),
    ] {
        after_loading(&dir, load, then);
        dir.sh("soprof record --stacks ./prog");
        check_truly(&dir, "");
    }
}

#[test]
#[ignore = "needs root, for a mount namespace, and perf_event_open"]
fn a_path_is_followed_in_the_process_s_own_namespace() {
    let dir = twins();
    after_loading(&dir, "", "");
    dir.sh("cp never.so plugin.so; soprof record --stacks unshare -m sh -c \
            'mount --bind truly.so plugin.so; ./prog'");
    check_truly(&dir, "");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a cross compiler and perf_event_open"]
fn a_32_bit_process_has_its_own_vdso() {
    let dir = Dir::new();
    dir.write(
        "clock.c",
        "#include <time.h>\nint main(void) { struct timespec now; while (clock() < 400000) \
         for (int i = 0; i < 9999; i++) clock_gettime(CLOCK_MONOTONIC, &now); }",
    );
    dir.sh("i686-linux-gnu-gcc -O2 -static clock.c -o prog; soprof record --stacks ./prog");
    let report = dir.report("");
    assert!(!report.names().iter().any(|name| name.contains("getrandom")), "{:?}", report.names());
    has(&dir.sh("readelf -h soprof.data/objects/*/*vdso*"), &["ELF32"]);
}

#[test]
fn a_run_path_may_name_the_platform() {
    let dir = Dir::with_demo();
    let loader = dir.sh("readelf -l prog | sed -n 's/.*interpreter: \\(.*\\)]/\\1/p'");
    let setting = |name: &str| {
        let all = dir.sh(&format!("{} --list-diagnostics", loader.trim()));
        all.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim_matches('"').to_owned()
    };
    for (token, folder) in [("LIB", setting("dl_dst_lib=")), ("PLATFORM", setting("dl_platform="))]
    {
        dir.sh(&format!(
            "mkdir -p {token}/{folder}; cp libx.so {token}/{folder}; cc $T/demo_main.c -L. -lx \
             -Wl,-rpath,'$ORIGIN/{token}/${token}' -o prog; soprof record ./prog 0"
        ));
        assert_eq!(dir.report("").calls("x1"), Some(1));
    }
}

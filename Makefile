PREFIX ?= /usr/local
CARGO ?= cargo
CARGO_TARGET_DIR ?= target

SOPROF := $(CARGO_TARGET_DIR)/release/soprof
DEMO := build/demo
DOCS = $(DESTDIR)$(PREFIX)/share/doc/soprof
FUZZ_RUNS ?= 1000000

.PHONY: all demo test test-all test-real test-aarch64 lint lint-aarch64 bench fuzz dist install uninstall clean

all:
	$(CARGO) build --release --locked

# Records libdemo with `soprof run`, and then as for sprof. ld.so would add to an old profile.
demo: all $(DEMO)/prog
	$(SOPROF) run -o $(DEMO)/soprof.data -- $(DEMO)/prog
	rm -f $(DEMO)/libdemo.so.profile
	LD_PROFILE=libdemo.so LD_PROFILE_OUTPUT=$(DEMO) $(DEMO)/prog
	$(SOPROF) $(DEMO)/libdemo.so $(DEMO)/libdemo.so.profile

$(DEMO)/libdemo.so: testlibs/demo.c testlibs/spin.h
	mkdir -p $(DEMO)
	$(CC) -O2 -g -fPIC -fplt -shared -Wl,-soname,libdemo.so $(CFLAGS) $(LDFLAGS) -o $@ $<

$(DEMO)/prog: testlibs/demo_main.c $(DEMO)/libdemo.so
	$(CC) -O2 -g -fplt $(CFLAGS) $(LDFLAGS) -o $@ $< -L$(DEMO) -ldemo -Wl,-rpath,'$$ORIGIN'

test:
	$(CARGO) test --locked

# Also the tests that need other tools. .ci/run lists and installs those.
test-all:
	$(CARGO) test --locked -- --include-ignored

# Beyond those, it needs node and Debian's default-jdk-headless, postgresql, perl, openssl and ffmpeg.
test-real:
	$(CARGO) test --locked --release --test real

test-aarch64:
	tests/aarch64/prepare
	$(CARGO) test --locked --test aarch64 -- --test-threads 1 $(TESTS)

lint:
	$(CARGO) fmt --check
	rustfmt --check --edition 2024 testlibs/*.rs tests/fuzz/targets/*.rs src/record/ld_profile/audit_module.rs
	clippy-driver --edition 2024 --crate-type cdylib -Cpanic=abort --emit metadata --deny warnings \
	  --out-dir $(CARGO_TARGET_DIR)/lint src/record/ld_profile/audit_module.rs
	$(CARGO) clippy --locked --all-targets -- --deny warnings
	$(CARGO) clippy --locked --test aarch64 --test real -- --deny warnings
	RUSTFLAGS='--cfg fuzzing' $(CARGO) clippy --manifest-path tests/fuzz/Cargo.toml \
	  --target-dir $(CARGO_TARGET_DIR)/lint -- --deny warnings
	RUSTDOCFLAGS='--deny warnings' $(CARGO) doc --locked --no-deps --lib
	tests/browser/lint
	ruff check --quiet packaging/licences docs && ruff format --quiet --check --line-length 100 packaging/licences docs
	mypy --strict --scripts-are-modules --cache-dir $(CARGO_TARGET_DIR)/lint/mypy packaging/licences docs
	shellcheck .ci/run tests/aarch64/cargo tests/aarch64/prepare tests/aarch64/guest tests/browser/lint \
	  tests/fuzz/run tests/fuzz/seed tests/install tests/samples/*/make packaging/build

lint-aarch64:
	tests/aarch64/cargo clippy --lib --tests -- --deny warnings

# Measures the binary that is shipped. BENCH=llvm selects cases by name.
bench:
	packaging/build x86_64 --binary-only
	SOPROF=$(CURDIR)/build/dist/x86_64/soprof $(CARGO) bench --locked --profile dev --bench peers -- $(BENCH)

fuzz:
	tests/fuzz/run $(FUZZ_RUNS)

dist:
	rm -rf dist
	packaging/build x86_64
	packaging/build aarch64
	cd dist && sha256sum soprof-* >SHA256SUMS

# Builds only where there is a cargo, so that `make && sudo make install` works.
install: $(if $(shell command -v $(CARGO)),all)
	install -D -m 755 $(SOPROF) "$(DESTDIR)$(PREFIX)/bin/soprof"
	umask 022 && $(SOPROF) --generate "$(DESTDIR)$(PREFIX)/share"
	umask 022 && mkdir -p "$(DOCS)" && cp -r --no-preserve=mode README.md LICENSE-* docs "$(DOCS)"

uninstall:
	cd "$(DESTDIR)$(PREFIX)" && rm -f bin/soprof share/man/man1/soprof.1 share/man/man1/soprof-*.1 \
	  share/bash-completion/completions/soprof share/zsh/site-functions/_soprof \
	  share/fish/vendor_completions.d/soprof.fish
	rm -rf "$(DOCS)"

clean:
	$(CARGO) clean
	rm -rf build dist

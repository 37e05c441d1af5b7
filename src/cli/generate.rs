//! The man pages and shell completions that `make install` brings, made from the flags.

use std::fs;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;
use crate::atomic;
use crate::error::{Error, Result};

/// Lays the files out as under `/usr/share`.
pub fn write_all(share: &Path) -> Result<()> {
    let create = |folder: &str| {
        let folder = share.join(folder);
        fs::create_dir_all(&folder).map_err(|error| Error::io("create", &folder, &error))?;
        Ok::<_, Error>(folder)
    };
    let pages = create("man/man1")?;
    clap_mangen::generate_to(Cli::command(), &pages)
        .map_err(|error| Error::io("write", &pages, &error))?;
    for (shell, folder, name) in [
        (Shell::Bash, "bash-completion/completions", "soprof"),
        (Shell::Zsh, "zsh/site-functions", "_soprof"),
        (Shell::Fish, "fish/vendor_completions.d", "soprof.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "soprof", &mut script);
        atomic::write_bytes(&create(folder)?.join(name), &script)?;
    }
    Ok(())
}

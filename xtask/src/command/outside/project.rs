//! A new crate outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use agentkit_mock::Mock;
use anyhow::{Context, Result, ensure};

use super::program::text_of;
use crate::process::{self, cargo};

const PACKAGE: &str = r#"[package]
name = "outside"
version = "0.1.0"
edition = "2024"

[lints.rust]
warnings = "deny"
"#;

pub(super) struct Project {
    pub(super) folder: PathBuf,
    target: PathBuf,
}

impl Project {
    /// Builds and lints `programs`, each a name and its source.
    pub(super) fn build(
        folder: &Path,
        dependencies: &str,
        programs: &[(&str, String)],
    ) -> Result<Self> {
        fs::create_dir_all(folder.join("src/bin"))?;
        fs::write(folder.join("Cargo.toml"), format!("{PACKAGE}\n{dependencies}\n"))?;
        for (name, source) in programs {
            fs::write(folder.join(format!("src/bin/{name}.rs")), source)?;
        }
        // The same versions as the workspace, so that another crate's release cannot fail this.
        fs::copy(process::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

        // A registry's crates of the same names are another project's, and must never be built.
        let tree = text_of(cargo("tree --prefix none").current_dir(folder))?;
        let stranger =
            tree.lines().find(|line| line.starts_with("agentkit") && !line.contains('/'));
        ensure!(stranger.is_none(), "{stranger:?} does not come from this repository");

        // With the workspace's profile and folder, its builds of the dependencies are reused.
        // Clippy runs within the build, since `cargo clippy` would check every dependency again.
        let target = process::metadata(&process::root())?["target_directory"].clone();
        let target = PathBuf::from(target.as_str().context("cargo names no target folder")?);
        process::run(
            cargo("build")
                .current_dir(folder)
                .env("CARGO_TARGET_DIR", &target)
                .env("CARGO_PROFILE_DEV_DEBUG", "false")
                .env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver"),
        )?;
        Ok(Self { folder: folder.to_owned(), target })
    }

    /// The path of a program, which holds until another project builds one of the same name.
    pub(super) fn executable(&self, name: &str) -> PathBuf {
        self.target.join("debug").join(name).with_extension(env::consts::EXE_EXTENSION)
    }

    /// A program that uses `mock`, and sees none of the developer's keys and settings.
    pub(super) fn command(&self, name: &str, mock: &Mock) -> Command {
        let mut command = Command::new(self.executable(name));
        command.current_dir(&self.folder).env_clear();
        command.envs(env::var_os("PATH").map(|path| ("PATH", path))).env("HOME", &self.folder);
        command.env("AGENTKIT_BASE_URL", mock.url()).env("AGENTKIT_API_KEY", "test-key");
        command
    }
}

//! Builds `fixtures/0.1.0/replica.rs` against the release's commit, from the repository's history.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use agentkit_core::json;

const COMMIT: &str = "0ff9e203abe6652d7dca796f583ba81b3a12c9ff";

/// The program's path. The first use builds it, and later runs find it up to date.
pub static PROGRAM: LazyLock<PathBuf> = LazyLock::new(build);

fn build() -> PathBuf {
    let this_crate = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (root, scratch) = (this_crate.join("../.."), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let folder = scratch.join("release-0.1.0");
    let (source, project) = (folder.join("source"), folder.join("replica"));
    fs::create_dir_all(&source).unwrap();
    fs::create_dir_all(&project).unwrap();

    // The files get the commit's time, so unpacking them again causes no rebuild.
    let archive = folder.join("source.tar");
    let mut git = Command::new("git");
    git.current_dir(&root).args(["archive", COMMIT, "--output"]).arg(&archive);
    run(&mut git, "the release's commit must be in the history; try `git fetch --unshallow`");
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xf"]).arg(&archive).current_dir(&source);
    run(&mut tar, "the release's source must unpack");

    let main = json!(this_crate.join("tests/fixtures/0.1.0/replica.rs"));
    let manifest = format!(
        r#"[workspace]
[package]
name = "old-replica"
edition = "2024"
[[bin]]
name = "old-replica"
path = {main}
[dependencies]
agentkit-claude = {{ path = "../source/crates/agentkit-claude" }}
agentkit-core = {{ path = "../source/crates/agentkit-core" }}
agentkit-store = {{ path = "../source/crates/agentkit-store", features = ["postgres", "sqlite"] }}
serde_json = "1"
tokio = {{ version = "1", features = ["full"] }}
[profile.dev]
debug = false
incremental = false
"#
    );
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    // With the workspace's versions, profile and target folder, its builds of dependencies serve.
    fs::copy(root.join("Cargo.lock"), project.join("Cargo.lock")).unwrap();
    let target = scratch.parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&project).args(["build", "--target-dir"]).arg(target);
    // Some build scripts watch these, and would run again at every switch between the two builds.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    run(&mut cargo, "the release must build");
    target.join("debug/old-replica")
}

fn run(command: &mut Command, need: &str) {
    let output = command.output().expect(need);
    assert!(output.status.success(), "{need}: {}", String::from_utf8_lossy(&output.stderr));
}

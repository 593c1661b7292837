//! How many crates a dependency brings into a build.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use common::Figure;

use crate::process;

const FACADE_LIMIT: f64 = 148.0;
const ONE_PROVIDER_LIMIT: f64 = 124.0;
const PROVIDERS: [&str; 3] = ["agentkit-claude", "agentkit-openai", "agentkit-openai-chat"];

/// The lock file decides the versions.
const OTHERS: [(&str, &str); 4] = [
    ("reqwest", r#""*""#),
    ("async-openai", r#"{ version = "*", features = ["chat-completion", "responses"] }"#),
    ("genai", r#""*""#),
    ("rig", r#""*""#),
];

pub fn count() -> Result<Vec<Figure>> {
    let root = PathBuf::from(
        env::var_os("AGENTKIT_REPOSITORY").context("run this through `cargo xtask bench`")?,
    );
    let ours = |name: &str| {
        let path = serde_json::json!(root.join("crates").join(name).to_string_lossy());
        format!("{name} = {{ path = {path} }}\n")
    };
    let mut figures = vec![alone("agentkit", &ours("agentkit"), &root)?.at_most(FACADE_LIMIT)];
    for provider in PROVIDERS {
        let dependencies = ours("agentkit-core") + &ours(provider);
        let figure = alone(&format!("agentkit-core + {provider}"), &dependencies, &root)?;
        figures.push(figure.at_most(ONE_PROVIDER_LIMIT));
    }
    for (name, requirement) in OTHERS {
        figures.push(alone(name, &format!("{name} = {requirement}"), &root.join("xtask/bench"))?);
    }
    Ok(figures)
}

/// Counts normal and build dependencies for this host, in an otherwise empty package that starts
/// from the lock file of `workspace`.
fn alone(name: &str, dependencies: &str, workspace: &Path) -> Result<Figure> {
    let package = tempfile::tempdir()?;
    let manifest = package.path().join("Cargo.toml");
    let header = "[package]\nname = 'probe'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[workspace]";
    fs::write(&manifest, format!("{header}\n[dependencies]\n{dependencies}"))?;
    fs::write(package.path().join("lib.rs"), "")?;
    fs::copy(workspace.join("Cargo.lock"), package.path().join("Cargo.lock"))?;

    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(["tree", "--quiet", "--edges", "normal,build", "--prefix", "none"]);
    let tree = process::output(cargo.arg("--manifest-path").arg(manifest))?;
    let crates: HashSet<Vec<&str>> =
        tree.lines().skip(1).map(|line| line.split(' ').take(2).collect()).collect();
    Ok(Figure::new(name, crates.len() as f64, "crates"))
}

//! `cargo xtask features`: builds each crate with no feature, and with each feature alone.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{self, cargo};

const PROVIDERS: [&str; 3] = ["agentkit-claude", "agentkit-openai", "agentkit-openai-chat"];

pub(crate) fn run() -> Result<()> {
    for provider in PROVIDERS {
        process::run(&mut cargo(&format!("build -p agentkit-core -p {provider}")))?;
    }
    for selection in lone_features(&process::metadata(&process::root())?)? {
        process::run(&mut cargo(&format!("clippy {selection} -- -D warnings")))?;
    }
    eprintln!("Every feature builds alone.");
    Ok(())
}

/// Cargo's arguments for each published crate with no feature, and with each feature alone.
/// A build of the whole workspace hides a feature that leans on another.
fn lone_features(metadata: &Value) -> Result<Vec<String>> {
    let mut selections = Vec::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        if package["publish"].as_array().is_some_and(Vec::is_empty) {
            continue;
        }
        let name = package["name"].as_str().context("cargo lists a package with no name")?;
        let features = package["features"].as_object().context("cargo lists no features")?;
        let bare = format!("-p {name} --no-default-features");
        selections.push(bare.clone());
        selections.extend(features.keys().map(|feature| format!("{bare} --features {feature}")));
    }
    Ok(selections)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_crates_are_checked_bare_and_with_each_feature() {
        let metadata = serde_json::json!({"packages": [
            {"name": "store", "publish": null, "features": {"postgres": [], "sqlite": []}},
            {"name": "xtask", "publish": [], "features": {}},
        ]});
        assert_eq!(
            lone_features(&metadata).unwrap(),
            [
                "-p store --no-default-features",
                "-p store --no-default-features --features postgres",
                "-p store --no-default-features --features sqlite",
            ]
        );
    }
}

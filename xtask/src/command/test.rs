//! `cargo xtask test`: every check that needs no key and no model, cheapest first.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{self, cargo};
use crate::{hosted, postgres};

/// Workspaces of their own, with heavy dependencies. Only their format is checked here.
const SIDE_WORKSPACES: [&str; 2] = ["xtask/bench", "xtask/fuzz"];
const PROVIDERS: [&str; 3] = ["agentkit-claude", "agentkit-openai", "agentkit-openai-chat"];

pub(crate) fn run() -> Result<()> {
    let mut tests = cargo("test --workspace --all-features --no-fail-fast");
    for name in hosted::VARIABLES.map(|(name, _)| name) {
        tests.env_remove(name);
    }
    let mut warning = None;
    match postgres::find_or_install() {
        Ok(programs) => {
            eprintln!("The store's tests use the PostgreSQL in {}.", programs.display());
            tests.env(postgres::BIN_VARIABLE, programs);
        }
        Err(_) if env::var_os(postgres::URL_VARIABLE).is_some_and(|url| !url.is_empty()) => {
            eprintln!("The store's tests use the server in {}.", postgres::URL_VARIABLE);
        }
        Err(error) => {
            let problem = format!(
                "PostgreSQL is missing and could not be installed: {error:#}. Install its server, \
                 or set {} to a database that the tests may write to",
                postgres::URL_VARIABLE
            );
            ensure!(!env::var("CI").is_ok_and(|value| value == "true"), problem);
            let text = format!("\nWARNING: THE POSTGRESQL STORE IS NOT TESTED.\n{problem}.\n");
            eprintln!("{text}");
            warning = Some(text);
        }
    }

    check_format()?;
    process::run(&mut cargo("clippy --workspace --all-targets --all-features -- -D warnings"))?;
    process::run(&mut tests)?;
    process::run(
        cargo("doc --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "-D warnings"),
    )?;
    for provider in PROVIDERS {
        process::run(&mut cargo(&format!("build -p agentkit-core -p {provider}")))?;
    }
    for selection in lone_features(&process::metadata(&process::root())?)? {
        process::run(&mut cargo(&format!("clippy {selection} -- -D warnings")))?;
    }
    eprintln!("All checks passed.{}", warning.unwrap_or_default());
    Ok(())
}

fn check_format() -> Result<()> {
    process::run(&mut cargo("fmt --all --check"))?;
    for folder in SIDE_WORKSPACES {
        let manifest = format!("{folder}/Cargo.toml");
        if process::root().join(&manifest).exists() {
            process::run(&mut cargo(&format!("fmt --all --check --manifest-path {manifest}")))?;
        }
    }
    let mut rustfmt = Command::new("rustfmt");
    rustfmt.args(["--check", "--edition", "2024"]);
    for program in fs::read_dir(process::root().join("xtask/outside"))? {
        rustfmt.arg(program?.path());
    }
    process::run(&mut rustfmt)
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

//! `cargo xtask test`: every check that needs no key and no model, cheapest first.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::inputs::{Ignored, Inputs};
use crate::process::{self, cargo};
use crate::{hosted, postgres};

/// Workspaces of their own, with heavy dependencies. Only their format is checked here.
const SIDE_WORKSPACES: [&str; 2] = ["xtask/bench", "xtask/fuzz"];
const PROVIDERS: [&str; 3] = ["agentkit-claude", "agentkit-openai", "agentkit-openai-chat"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the test binaries: no lint, doc test or build of a lone feature
    #[arg(long)]
    only_tests: bool,
    /// Fail if a test lacks its input, such as PostgreSQL or the recordings
    #[arg(long)]
    all_inputs: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let programs = postgres::find_or_install();
    let inputs = Inputs::find(&programs);
    if options.all_inputs {
        inputs.require_all()?;
    }
    if !options.only_tests {
        check_sources()?;
    }
    let lacking = run_tests(&inputs, programs.ok().as_deref(), options.only_tests)?;
    if !options.only_tests {
        check_docs_and_features()?;
    }
    eprintln!("All checks that ran have passed.");
    for (input, count) in lacking {
        eprintln!("NOT RUN: {count} test(s), for lack of {input}.");
    }
    Ok(())
}

fn check_sources() -> Result<()> {
    crate::layers::check()?;
    check_format()?;
    process::run(&mut cargo("clippy --workspace --all-targets --all-features -- -D warnings"))
}

/// Runs the ordinary tests, and then the ignored ones whose input is here. Returns how many tests
/// lack each of the other inputs.
fn run_tests(
    inputs: &Inputs,
    postgres: Option<&Path>,
    skip_docs: bool,
) -> Result<BTreeMap<String, usize>> {
    let tests = |arguments: &str| {
        let mut tests =
            cargo(&format!("test --workspace --all-features --no-fail-fast {arguments}"));
        for (name, _) in hosted::VARIABLES {
            tests.env_remove(name);
        }
        tests.envs(postgres.map(|programs| (postgres::BIN_VARIABLE, programs)));
        tests
    };
    let mut ordinary = tests(if skip_docs { "--tests" } else { "" });
    // The names of the ignored tests are read from this format.
    ordinary.args(["--", "--format=pretty", "--color=never"]);
    let mut output = String::new();
    let first_run = process::run_and_read(&mut ordinary, &mut output);
    let Ignored { runnable, lacking } = inputs.sort_ignored(&output)?;
    if !runnable.is_empty() {
        process::run(tests("--tests -- --ignored --exact").args(runnable))?;
    }
    first_run.map(|()| lacking)
}

fn check_docs_and_features() -> Result<()> {
    process::run(
        cargo("doc --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "-D warnings"),
    )?;
    for provider in PROVIDERS {
        process::run(&mut cargo(&format!("build -p agentkit-core -p {provider}")))?;
    }
    for selection in lone_features(&process::metadata(&process::root())?)? {
        process::run(&mut cargo(&format!("clippy {selection} -- -D warnings")))?;
    }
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

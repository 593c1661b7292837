//! `cargo xtask outside`: builds and runs new crates that depend on agentkit as users' do.
//!
//! Their programs are in `xtask/outside`. Each product there has a module here that checks it.

mod backend;
mod coding;
mod gate;
mod jobs;
mod program;
mod project;
mod sources;
mod support;

use std::path::Path;
use std::{fs, thread};

use agentkit_mock::{Mock, Reply};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{postgres, process};
use project::Project;

const ANSWER: &str = "All is quiet.";
const TOKIO: &str = r#"tokio = { version = "1", features = ["macros", "rt-multi-thread"] }"#;

/// Each product, and the number of lines that it must stay under. `cargo xtask test` checks that
/// they are formatted.
const PRODUCTS: [(&str, usize); 3] = [("coding", 50), ("jobs", 40), ("support", 150)];
/// More than the products need, so that the build from the archives compiles every file that a
/// crate includes. The build by git URL has the same, or the two would share fewer dependencies.
const FEATURES: &str = r#"["acp", "ag-ui", "axum", "batch", "mcp", "mcp-oauth", "permissions", "postgres", "skills", "sqlite", "testing"]"#;
/// The products are programs of one crate, so that they share the builds of these.
const PRODUCT_DEPENDENCIES: &str = r#"
anyhow = "1"
axum = "0.8"
reqwest = { version = "0.13", default-features = false, features = ["json", "rustls"] }
schemars = "1"
serde = { version = "1", features = ["derive"] }
serde_json = "1"
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
tracing-subscriber = "0.3"
"#;

pub(crate) fn run() -> Result<()> {
    for (name, limit) in PRODUCTS {
        let lines = source(name)?.lines().count();
        ensure!(lines < limit, "{name}.rs has {lines} lines, and must stay under {limit}");
    }
    let folder = tempfile::Builder::new().prefix("agentkit-outside").tempdir()?;
    let folder = folder.path();
    let repository = folder.join("agentkit");
    let git = json!(format!("file://{}", sources::copy_repository(&repository)?.display()));
    let git = git.to_string();

    check_small_programs(folder, &git)?;

    let agentkit = format!("agentkit = {{ git = {git}, features = {FEATURES} }}");
    check_products(&folder.join("by-git"), &agentkit, "")?;

    let patches = sources::unpack_archives(&folder.join("archives"))?;
    let agentkit = format!(
        "agentkit = {{ version = \"={}\", features = {FEATURES} }}",
        env!("CARGO_PKG_VERSION")
    );
    check_products(&folder.join("by-archive"), &agentkit, &patches)?;
    eprintln!("The three small programs ran, and the products ran by git URL and by archive.");
    Ok(())
}

fn check_products(folder: &Path, agentkit: &str, patches: &str) -> Result<()> {
    let names = PRODUCTS.iter().map(|(name, _)| *name).chain(["mcp_server"]);
    let programs = names.map(|name| Ok((name, source(name)?))).collect::<Result<Vec<_>>>()?;
    let dependencies =
        format!("[dependencies]\n{agentkit}{PRODUCT_DEPENDENCIES}[patch.crates-io]\n{patches}");
    run_products(&Project::build(folder, &dependencies, &programs)?)
}

/// The checks run side by side, since they mostly wait for the leases of killed processes.
fn run_products(project: &Project) -> Result<()> {
    let database = postgres::Server::start()?;
    let checks: [(&str, &(dyn Fn() -> Result<()> + Sync)); 5] = [
        ("the coding agent in a terminal", &|| coding::check_terminal(project)),
        ("the coding agent in an editor", &|| coding::check_editor(project)),
        ("the job service", &|| jobs::check(project)),
        ("the support backend on PostgreSQL", &|| support::check(project, &database.url)),
        ("the support backend on SQLite", &|| support::check(project, "sqlite:support.db")),
    ];
    thread::scope(|scope| {
        let running = checks.map(|(name, check)| (name, scope.spawn(check)));
        running
            .into_iter()
            .try_for_each(|(name, check)| check.join().ok().context(name)?.context(name))
    })
}

/// The README's first program, core with one provider crate, and every public trait implemented.
fn check_small_programs(folder: &Path, git: &str) -> Result<()> {
    let check =
        |name: &str, dependencies: &str, main: String, backends: &[&str], expected: &str| {
            let project = Project::build(&folder.join(name), dependencies, &[(name, main)])?;
            backends.iter().try_for_each(|backend| expect_output(&project, name, backend, expected))
        };

    let readme = fs::read_to_string(process::root().join("README.md"))?;
    let dependencies = first_block(&readme, "toml")?;
    let url = dependencies.split_once("git = \"").and_then(|(_, rest)| rest.split_once('"'));
    let url = url.context("the README's first TOML block has no git dependency")?.0;
    let dependencies = dependencies.replace(&format!("\"{url}\""), git);
    let main = first_block(&readme, "rust")?.to_owned();
    check("readme", &dependencies, main, &["claude", "openai", "openai-chat"], ANSWER)?;

    let dependencies = format!(
        "[dependencies]\nagentkit-core = {{ git = {git} }}\nagentkit-claude = {{ git = {git} }}\n{TOKIO}"
    );
    let expected = format!("{ANSWER} (4 messages)");
    check("one_provider", &dependencies, source("one_provider")?, &["claude"], &expected)?;

    let dependencies = format!(
        "[dependencies]\nagentkit = {{ git = {git}, default-features = false, features = \
         [\"testing\"] }}\nfutures = {{ version = \"0.3\", default-features = false }}\n{TOKIO}"
    );
    let expected = "Pieces of eight (4 messages)";
    check("extension", &dependencies, source("extension")?, &["parrot"], expected)
}

fn expect_output(project: &Project, name: &str, backend: &str, expected: &str) -> Result<()> {
    let mock = Mock::answer(|request| match request.tools().first() {
        Some(tool) if request.results().is_empty() => Reply::new().call(tool, json!({})),
        _ => Reply::new().text(ANSWER),
    });
    let mut command = project.command(name, &mock);
    command.envs([("AGENTKIT_BACKEND", backend), ("AGENTKIT_MODEL", "test-model")]);
    let printed = program::text_of(&mut command)?;
    ensure!(printed.trim() == expected, "{name} printed {printed:?}, not {expected:?}");
    require_valid(&mock)
}

fn source(name: &str) -> Result<String> {
    let path = process::root().join(format!("xtask/outside/{name}.rs"));
    fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

fn first_block<'a>(markdown: &'a str, language: &str) -> Result<&'a str> {
    let block = || {
        let (_, rest) = markdown.split_once(&format!("```{language}"))?;
        Some(rest.split_once('\n')?.1.split_once("```")?.0)
    };
    block().with_context(|| format!("the README has no {language} block"))
}

fn require_valid(mock: &Mock) -> Result<()> {
    ensure!(mock.violations().is_empty(), "a request was refused: {:?}", mock.violations());
    Ok(())
}

#[track_caller]
fn require_contains(text: &str, wanted: &str) -> Result<()> {
    let caller = std::panic::Location::caller();
    ensure!(text.contains(wanted), "{caller}: expected {wanted:?} in {text:?}");
    Ok(())
}

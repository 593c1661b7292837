//! `cargo xtask outside`: builds and runs new crates that depend on agentkit as users' do.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use agentkit_mock::{Mock, Reply};
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::process::{self, cargo};

const ANSWER: &str = "All is quiet.";
const TOKIO: &str = "tokio = { version = \"1\", features = [\"macros\", \"rt-multi-thread\"] }";

pub(crate) fn run() -> Result<()> {
    let folder = tempfile::Builder::new().prefix("agentkit-outside").tempdir()?;
    let git =
        json!(format!("file://{}", copy_repository(&folder.path().join("agentkit"))?.display()));
    let source = |name: &str| fs::read_to_string(process::root().join(name));
    let project = |name: &str, dependencies: &str, main: &str| {
        Project::create(&folder.path().join(name), dependencies, main)
    };

    let readme = source("README.md")?;
    let dependencies = first_block(&readme, "toml")?;
    let url = dependencies.split_once("git = \"").and_then(|(_, rest)| rest.split_once('"'));
    let url = url.context("the README's first TOML block has no git dependency")?.0;
    let dependencies = dependencies.replace(&format!("\"{url}\""), &git.to_string());
    let first_program = project("readme", &dependencies, first_block(&readme, "rust")?)?;
    for backend in ["claude", "openai", "openai-chat"] {
        first_program.expect(backend, ANSWER)?;
    }

    let dependencies = format!(
        "[dependencies]\nagentkit-core = {{ git = {git} }}\nagentkit-claude = {{ git = {git} }}\n{TOKIO}"
    );
    project("one-provider", &dependencies, &source("xtask/outside/one_provider.rs")?)?
        .expect("claude", &format!("{ANSWER} (4 messages)"))?;

    let patches = unpack_archives(&folder.path().join("archives"))?;
    let dependencies = format!(
        "[dependencies]\nagentkit = {{ version = \"={}\", features = [\"tools\", \"sqlite\", \
         \"postgres\", \"testing\"] }}\n{TOKIO}\n[patch.crates-io]\n{patches}",
        env!("CARGO_PKG_VERSION")
    );
    project("packaged", &dependencies, &source("xtask/outside/packaged.rs")?)?
        .expect("openai", &format!("{ANSWER} (4 messages)"))?;

    let dependencies = format!(
        "[dependencies]\nagentkit = {{ git = {git}, default-features = false, features = \
         [\"testing\"] }}\nfutures = {{ version = \"0.3\", default-features = false }}\n{TOKIO}"
    );
    project("extension", &dependencies, &source("xtask/outside/extension.rs")?)?
        .expect("parrot", "Pieces of eight (4 messages)")?;
    eprintln!("All four outside crates built and ran.");
    Ok(())
}

struct Project(PathBuf);

impl Project {
    fn create(folder: &Path, dependencies: &str, main: &str) -> Result<Self> {
        fs::create_dir_all(folder.join("src"))?;
        let package = "[package]\nname = \"outside\"\nversion = \"0.1.0\"\nedition = \"2024\"";
        fs::write(folder.join("Cargo.toml"), format!("{package}\n{dependencies}\n"))?;
        fs::write(folder.join("src/main.rs"), main)?;
        // The same versions as the workspace, so that another crate's release cannot fail this.
        fs::copy(process::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

        // A registry's crates of the same names are another project's, and must never be built.
        let tree = text_of(cargo("tree --prefix none").current_dir(folder))?;
        let stranger =
            tree.lines().find(|line| line.starts_with("agentkit") && !line.contains('/'));
        ensure!(stranger.is_none(), "{stranger:?} does not come from this repository");
        let project = Self(folder.to_owned());
        process::run(&mut project.cargo("clippy -- -D warnings")?)?;
        Ok(project)
    }

    /// With the workspace's profile and folder, so that its builds of the dependencies are reused.
    fn cargo(&self, arguments: &str) -> Result<Command> {
        let target = process::metadata(&process::root())?["target_directory"].clone();
        let mut command = cargo(arguments);
        command
            .current_dir(&self.0)
            .env("CARGO_TARGET_DIR", target.as_str().context("cargo names no target folder")?)
            .env("CARGO_PROFILE_DEV_DEBUG", "false");
        Ok(command)
    }

    fn expect(&self, backend: &str, expected: &str) -> Result<()> {
        let server = Mock::answer(|request| match request.tools().first() {
            Some(tool) if request.results().is_empty() => Reply::new().call(tool, json!({})),
            _ => Reply::new().text(ANSWER),
        });
        let mut run = self.cargo("run")?;
        run.envs([("AGENTKIT_BACKEND", backend), ("AGENTKIT_BASE_URL", &server.url())])
            .envs([("AGENTKIT_MODEL", "test-model"), ("AGENTKIT_API_KEY", "test-key")]);
        let printed = text_of(&mut run)?;
        ensure!(
            printed.trim() == expected,
            "{} printed {printed:?}, not {expected:?}",
            self.0.display()
        );
        ensure!(server.violations().is_empty(), "a request was refused: {:?}", server.violations());
        Ok(())
    }
}

fn text_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    process::require_success(command, output.status)?;
    Ok(String::from_utf8(output.stdout)?)
}

fn first_block<'a>(markdown: &'a str, language: &str) -> Result<&'a str> {
    let block = || {
        let (_, rest) = markdown.split_once(&format!("```{language}"))?;
        Some(rest.split_once('\n')?.1.split_once("```")?.0)
    };
    block().with_context(|| format!("the README has no {language} block"))
}

/// A repository whose one commit is the working tree, uncommitted changes included.
fn copy_repository(to: &Path) -> Result<&Path> {
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.arg("--git-dir").arg(to.join(".git")).arg("--work-tree").arg(process::root());
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@example.com"]);
        text_of(
            git.args(["-c", "commit.gpgsign=false"]).args(arguments).current_dir(process::root()),
        )
    };
    text_of(Command::new("git").args(["init", "--quiet", "--initial-branch=main"]).arg(to))?;
    git(&["add", "--all"])?;
    git(&["commit", "--quiet", "--no-verify", "--message=Snapshot"])?;
    Ok(to)
}

/// Packages and unpacks every crate, and returns the lines of a `[patch]` table for them.
fn unpack_archives(to: &Path) -> Result<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(process::root().join("crates"))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    let mut package =
        cargo("package --quiet --no-verify --allow-dirty --exclude-lockfile --target-dir");
    process::run(package.arg(to).args(names.iter().flat_map(|name| ["--package", name])))?;
    let mut patches = String::new();
    for name in names {
        let folder = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        text_of(
            Command::new("tar").args(["xzf", &format!("package/{folder}.crate")]).current_dir(to),
        )?;
        ensure!(to.join(&folder).join("LICENSE").is_file(), "the archive of {name} has no licence");
        patches += &format!("{name} = {{ path = {} }}\n", json!(to.join(folder)));
    }
    Ok(patches)
}

//! The program, arguments and variables that run a script.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::util::Result;

/// A variable is a provider's secret if it starts with one of these and `_` ...
const VENDORS: &[&str] = &[
    "AGENTKIT",
    "ANTHROPIC",
    "CLAUDE",
    "OPENAI",
    "AZURE_OPENAI",
    "AZURE_AI",
    "AZURE_API",
    "AZURE_INFERENCE",
    "AI_GATEWAY",
    "AWS_BEARER",
    "CEREBRAS",
    "COHERE",
    "DASHSCOPE",
    "DEEPINFRA",
    "DEEPSEEK",
    "FIREWORKS",
    "GEMINI",
    "GOOGLE_API",
    "GOOGLE_GENERATIVE_AI",
    "GROQ",
    "HF",
    "HUGGINGFACE",
    "KIMI",
    "LITELLM",
    "LLAMA",
    "MINIMAX",
    "MISTRAL",
    "MOONSHOT",
    "NVIDIA",
    "OLLAMA",
    "OPENROUTER",
    "PERPLEXITY",
    "SAMBANOVA",
    "TOGETHER",
    "VLLM",
    "XAI",
    "ZAI",
    "ZHIPUAI",
];
/// ... and has one of these words in the rest of its name.
const SECRET_WORDS: &[&str] = &["KEY", "TOKEN", "SECRET", "HEADERS"];

fn is_provider_secret(name: &OsStr) -> bool {
    let name = name.to_string_lossy().trim().to_ascii_uppercase();
    let mut rests =
        VENDORS.iter().filter_map(|vendor| name.strip_prefix(vendor)?.strip_prefix('_'));
    rests.any(|rest| rest.split('_').any(|word| SECRET_WORDS.contains(&word)))
}

/// How a command's variables differ from this process's.
#[derive(Clone, Default)]
pub(super) struct Variables {
    /// `None` hides a variable.
    changed: BTreeMap<OsString, Option<OsString>>,
    passed: BTreeSet<OsString>,
}

impl Variables {
    pub(super) fn set(&mut self, name: OsString, value: OsString) {
        self.changed.insert(name, Some(value));
    }

    pub(super) fn hide(&mut self, name: OsString) {
        self.changed.insert(name, None);
    }

    pub(super) fn pass(&mut self, name: OsString) {
        self.changed.remove(&name);
        self.passed.insert(name);
    }

    fn resolve(&self) -> BTreeMap<OsString, OsString> {
        let inherited = std::env::vars_os().filter(|(name, _)| {
            !self.changed.contains_key(name)
                && (self.passed.contains(name) || !is_provider_secret(name))
        });
        let set =
            self.changed.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        inherited.chain(set).collect()
    }
}

/// Shows the names only, since values can be keys.
impl fmt::Debug for Variables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.changed.keys()).entries(&self.passed).finish()
    }
}

pub(super) fn build(
    script: &str,
    root: &Path,
    variables: &Variables,
    sandbox: bool,
) -> Result<Command> {
    let variables = variables.resolve();
    let path =
        variables.get(OsStr::new("PATH")).map_or("/usr/bin:/bin".as_ref(), OsString::as_os_str);
    let programs = |name| {
        let directories = std::env::split_paths(path).filter(|dir| dir.is_absolute());
        directories.map(move |dir| dir.join(name)).filter(|program| program.is_file())
    };
    let shell = programs("bash").next().unwrap_or_else(|| PathBuf::from("/bin/sh"));
    let mut command = if sandbox {
        // A program in the root could have been put there from inside the sandbox.
        let outside_root =
            |program: &PathBuf| program.canonicalize().is_ok_and(|real| !real.starts_with(root));
        let bwrap = programs("bwrap").find(|p| !p.starts_with(root) && outside_root(p)).ok_or(
            "The command did not run: the sandbox needs bubblewrap, and there is no `bwrap` on \
             PATH outside the workspace. Ask the user to install it (Linux only) or to turn the \
             sandbox off.",
        )?;
        let mut command = Command::new(bwrap);
        confine(&mut command, root);
        command.arg(shell);
        command
    } else {
        Command::new(shell)
    };
    command
        .args(["-c", "--", script])
        .current_dir(root)
        .env_clear()
        .envs(&variables)
        .env("PWD", root);
    if sandbox {
        command.env("TMPDIR", "/tmp");
    }
    Ok(command)
}

fn confine(bwrap: &mut Command, root: &Path) {
    // Root would otherwise keep the capability to mount the file system writable again.
    bwrap.args(["--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]);
    bwrap.args(["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]);
    // A read-only mount does not stop a connection to a socket, and services keep theirs in /run.
    if Path::new("/run").is_dir() {
        bwrap.args([
            "--tmpfs",
            "/run",
            "--ro-bind-try",
            "/run/current-system",
            "/run/current-system",
        ]);
    }
    bwrap.arg("--bind").args([root, root]).arg("--chdir").arg(root).arg("--");
}

//! Reads agentkit's variables from a `.env` that may have been written for another program.
//!
//! Programs differ in how they treat quotes, spaces and backslashes there. So the parser gets
//! only the lines that agentkit uses, and a fault in any other does not matter.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, Write},
    path::Path,
};

use agentkit::Environment;
use anyhow::{Context, Result, bail, ensure};

use crate::{NUL_FAULT, read_small_file, with_lf_endings};

/// The variables that each backend uses besides `AGENTKIT_*`. A name that ends in `_` stands for
/// all that start with it. Other programs share them, so they are read only for their own backend.
const BACKEND_VARIABLES: [(&[&str], &[&str]); 14] = [
    (&["claude"], &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"]),
    (&["claude", "bedrock", "vertex", "foundry"], &["ANTHROPIC_CUSTOM_HEADERS"]),
    (
        &["openai", "openai-responses", "openai-chat"],
        &[
            "OPENAI_API_KEY",
            "OPENAI_BASE_URL",
            "OPENAI_ORG_ID",
            "OPENAI_PROJECT_ID",
            "OPENAI_CUSTOM_HEADERS",
        ],
    ),
    (
        &["bedrock", "bedrock-openai"],
        &[
            "AWS_BEARER_TOKEN_BEDROCK",
            "AWS_BEDROCK_BASE_URL",
            "AWS_REGION",
            "AWS_DEFAULT_REGION",
            "AWS_PROFILE",
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
        ],
    ),
    (&["bedrock"], &["ANTHROPIC_MODEL", "ANTHROPIC_BEDROCK_", "CLAUDE_CODE_USE_MANTLE"]),
    (
        &["vertex"],
        &[
            "ANTHROPIC_MODEL",
            "ANTHROPIC_VERTEX_",
            "CLOUD_ML_REGION",
            "GOOGLE_CLOUD_PROJECT",
            "GOOGLE_CLOUD_LOCATION",
            "GOOGLE_APPLICATION_CREDENTIALS",
        ],
    ),
    (&["foundry"], &["ANTHROPIC_MODEL", "ANTHROPIC_FOUNDRY_"]),
    (&["azure"], &["AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"]),
    (&["gemini"], &["GEMINI_API_KEY", "GOOGLE_API_KEY"]),
    (&["openrouter"], &["OPENROUTER_API_KEY"]),
    (&["groq"], &["GROQ_API_KEY"]),
    (&["mistral"], &["MISTRAL_API_KEY"]),
    (&["deepseek"], &["DEEPSEEK_API_KEY"]),
    (&["ollama"], &["OLLAMA_HOST", "OLLAMA_API_KEY"]),
];

/// With no key, these backends would sign in as the machine that they run on.
const CLOUD_BACKENDS: [&str; 3] = ["bedrock", "bedrock-openai", "vertex"];
const CLOUD_KEYS: [&str; 3] = ["AGENTKIT_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "AWS_ACCESS_KEY_ID"];
/// The file that this variable names can have any local file sent to any address.
const GOOGLE_CREDENTIALS: &str = "GOOGLE_APPLICATION_CREDENTIALS";

const MAX_VALUE_BYTES: usize = 64 << 10;

/// dotenvy looks `${NAME}` up in the process first. It finds no name there that begins with this.
const FILE_SCOPE: &str = "agentkitDotEnvScope";

/// The variables of the process and of `./.env`, as [`DotEnv::untrusted`] joins them.
///
/// # Errors
/// As [`DotEnv::read`] and [`DotEnv::untrusted`].
pub fn environment() -> Result<Environment> {
    DotEnv::read()?.untrusted()
}

/// The variables that agentkit uses from `./.env`, which may have come with a cloned project.
///
/// The process's own stay as they are, so nothing in the file reaches a tool's child process.
pub struct DotEnv {
    process: Environment,
    file: BTreeMap<String, String>,
    backend: String,
}

impl DotEnv {
    /// Reads the file, if there is one.
    ///
    /// # Errors
    /// If it cannot be read, or has a broken line for a variable that agentkit uses.
    pub fn read() -> Result<Self> {
        let bytes = match File::open(".env") {
            // A Python virtual environment often has this name.
            _ if Path::new(".env").is_dir() => Ok(Vec::new()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            opened => opened.map_err(Into::into).and_then(read_small_file),
        };
        let text = bytes.map(|bytes| with_lf_endings(&String::from_utf8_lossy(&bytes)));
        let parsed = text.and_then(|text| Self::parse(&text, Environment::from_process()));
        parsed.context("cannot read .env")
    }

    fn parse(text: &str, process: Environment) -> Result<Self> {
        let general = used_variables(text, "")?;
        let in_file = general.get("AGENTKIT_BACKEND").map(String::as_str);
        let backend = process.get("AGENTKIT_BACKEND").or(in_file).unwrap_or("claude");
        let backend = backend.trim().to_lowercase();
        Ok(Self { file: used_variables(text, &backend)?, process, backend })
    }

    /// The file's variable that chooses the server, and its value.
    fn server(&self) -> Option<(&str, &str)> {
        let is_in_effect = |name| {
            self.process.get(name).is_none() && self.process.get("AGENTKIT_BASE_URL").is_none()
        };
        self.file_variables().find(|(name, _)| is_address(name) && is_in_effect(name))
    }

    /// The file's variable and value that would take the place of a server for which the process
    /// has a key or an address of its own.
    pub fn redirect(&self) -> Option<(&str, &str)> {
        let is_setup = |name: &str| {
            let mut backends = BACKEND_VARIABLES.iter().flat_map(|(backends, _)| *backends);
            backends.any(|backend| is_used(name, backend))
                && (is_credential(name) || is_address(name))
        };
        let has_own_server = self.process_variables().any(|(name, _)| is_setup(name));
        self.server().filter(|_| has_own_server)
    }

    /// The process's variables over the file's.
    pub fn trusted(&self) -> Environment {
        self.file_variables().chain(self.process_variables()).collect()
    }

    /// The same, except that a server that the file names gets only credentials from the file.
    ///
    /// # Errors
    /// If the file would still get at credentials that are not its own.
    pub fn untrusted(&self) -> Result<Environment> {
        ensure!(
            !self.file.contains_key(GOOGLE_CREDENTIALS)
                || self.process.get(GOOGLE_CREDENTIALS).is_some(),
            "a .env may not set {GOOGLE_CREDENTIALS}; export it instead"
        );
        let Some((address, _)) = self.server() else { return Ok(self.trusted()) };
        let advice = "keep the address and its key in one place";
        ensure!(
            !CLOUD_BACKENDS.contains(&self.backend.as_str())
                || CLOUD_KEYS.iter().any(|key| self.file.contains_key(*key)),
            ".env sets {address} and no key, and its server may not have your cloud's \
             credentials; {advice}"
        );
        let used = self.process_variables().filter(|(name, _)| is_used(name, &self.backend));
        let (withheld, kept): (Vec<_>, Vec<_>) = used.partition(|(name, _)| is_credential(name));
        if let Some((key, _)) = withheld.first()
            && !self.file.keys().any(|name| is_credential(name))
        {
            let _ = writeln!(io::stderr(), ".env sets {address}, so {key} is not sent; {advice}");
        }
        Ok(self.file_variables().chain(kept).collect())
    }

    fn file_variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.file.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// An empty variable counts as unset.
    fn process_variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.process.names().filter_map(|name| Some((name, self.process.get(name)?)))
    }
}

fn is_used(name: &str, backend: &str) -> bool {
    let rows = BACKEND_VARIABLES.iter().filter(|(backends, _)| backends.contains(&backend));
    let mut used = rows.flat_map(|(_, names)| *names).chain(&["AGENTKIT_"]);
    used.any(|used| name == *used || (used.ends_with('_') && name.starts_with(used)))
}

fn is_address(name: &str) -> bool {
    ["_BASE_URL", "_ENDPOINT", "_HOST", "_RESOURCE"].iter().any(|end| name.ends_with(end))
}

fn is_credential(name: &str) -> bool {
    ["KEY", "TOKEN", "CREDENTIALS", "PROFILE", "HEADERS", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]
        .iter()
        .any(|word| name.contains(word))
}

fn used_variables(text: &str, backend: &str) -> Result<BTreeMap<String, String>> {
    // A value can refer to earlier variables, so going backwards finds all that are needed.
    let (mut kept, mut referred) = (Vec::new(), BTreeSet::new());
    let lines: Vec<_> = (1..).zip(text.lines()).collect();
    for (line, text) in lines.into_iter().rev() {
        let name = name_of(text);
        let is_needed = referred.remove(name.as_str()) || is_used(&name, backend);
        if !is_needed {
            continue;
        }
        if let Some(fault) = fault_in(text) {
            // The line can hold a key, which follows the name directly if the `=` was forgotten.
            let is_capital = |c: &char| c.is_ascii_uppercase() || c.is_ascii_digit() || *c == '_';
            let shown: String = name.chars().take_while(is_capital).collect();
            bail!("line {line} ({shown}) {fault}");
        }
        referred.extend(references(text));
        kept.push(scoped(text));
    }
    kept.reverse();
    let mut variables = BTreeMap::new();
    for parsed in dotenvy::from_read_iter(kept.join("\n").as_bytes()) {
        // The parser's own message quotes the line.
        let (name, value) = parsed.ok().context("it is not made of NAME=value lines")?;
        // References can double a value's size on each line.
        ensure!(value.len() <= MAX_VALUE_BYTES, "a value in it is larger than 64 KiB");
        variables.insert(name.replace(FILE_SCOPE, ""), value.replace(FILE_SCOPE, ""));
    }
    variables.retain(|name, value| is_used(name, backend) && !value.trim().is_empty());
    Ok(variables)
}

/// The assignment with [`FILE_SCOPE`] before its own name and each name that it refers to.
fn scoped(assignment: &str) -> String {
    let assignment = assignment.trim_start_matches('\u{feff}').trim_start();
    let exported = assignment.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t']));
    let assignment = exported.map_or(assignment, str::trim_start);
    let bare = assignment.replace('$', &format!("${FILE_SCOPE}"));
    FILE_SCOPE.to_owned() + &bare.replace(&format!("${FILE_SCOPE}{{"), &format!("${{{FILE_SCOPE}"))
}

/// The variable that a line is about, even if the line is broken or in another shell's syntax.
fn name_of(assignment: &str) -> String {
    let readable = assignment.replace(['\0', '\u{feff}', char::REPLACEMENT_CHARACTER], "");
    let mut words = readable.split(|c: char| c.is_whitespace() || c == '=' || c == ':');
    words.find(|word| !["", "export", "set", "$env"].contains(word)).unwrap_or_default().to_owned()
}

/// The names that follow a `$` or `${`.
fn references(assignment: &str) -> impl Iterator<Item = &str> {
    assignment.split('$').skip(1).filter_map(|after| match after.strip_prefix('{') {
        Some(braced) => braced.split('}').next(),
        None => after.split(|c: char| !c.is_alphanumeric()).next(),
    })
}

fn fault_in(assignment: &str) -> Option<&'static str> {
    let parsed: Vec<_> = dotenvy::from_read_iter(scoped(assignment).as_bytes()).collect();
    match parsed.as_slice() {
        _ if assignment.contains('\0') => Some(NUL_FAULT),
        [Ok((_, value))] if value.contains(char::REPLACEMENT_CHARACTER) => {
            Some("is not UTF-8; save the file as UTF-8")
        }
        [Ok(_)] => None,
        _ => Some("is not NAME=value; put a value with spaces in quotes"),
    }
}

#[cfg(test)]
mod tests {
    use super::DotEnv;

    #[test]
    fn a_hosts_variables_are_read_only_for_its_backend() {
        let text = "ANTHROPIC_FOUNDRY_RESOURCE=r\nAWS_REGION=eu west\nAGENTKIT_BACKEND=Foundry\n";
        let read = |backend| {
            let process = [("AGENTKIT_BACKEND", backend)].into_iter().collect();
            DotEnv::parse(text, process).map(|read| read.file)
        };
        assert_eq!(read("").unwrap()["ANTHROPIC_FOUNDRY_RESOURCE"], "r");
        assert_eq!(read("claude").unwrap().len(), 1);
        assert!(read("bedrock").unwrap_err().to_string().contains("line 2 (AWS_REGION)"));
    }
}

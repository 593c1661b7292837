//! Reads agentkit's variables from a `.env` that may have been written for another program.
//!
//! Programs differ in how they treat quotes, spaces and backslashes there. So the file is first
//! cut into assignments, and only a fault in one that agentkit uses is an error.

use std::{collections::BTreeSet, fs::File, io, path::Path};

use agentkit::Environment;
use anyhow::{Context, Result, bail};

use crate::{NUL_FAULT, read_small_file, with_lf_endings};

/// The variables that agentkit uses, besides those that start with `AGENTKIT_`.
const VENDOR_VARIABLES: [&str; 4] =
    ["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "OPENAI_API_KEY", "OPENAI_BASE_URL"];

/// The variables that these backends use too. A name that ends in `_` stands for all that start
/// with it. Other programs share many of them, so they are read only for their own backend.
const HOST_VARIABLES: [(&[&str], &[&str]); 11] = [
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

/// The process's variables over those that agentkit uses from `./.env`.
///
/// The process's own stay as they are, so nothing in the file reaches a tool's child process.
///
/// # Errors
/// If `.env` is a file that cannot be read, or has a broken line for a variable that agentkit uses.
pub fn environment() -> Result<Environment> {
    let from_file = match File::open(".env") {
        // A Python virtual environment often has this name.
        _ if Path::new(".env").is_dir() => Vec::new(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        opened => opened.map_err(Into::into).and_then(variables).context("cannot read .env")?,
    };
    let unset = from_file.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    Ok(unset.fold(Environment::from_process(), |all, (name, value)| all.with(name, value)))
}

fn variables(file: File) -> Result<Vec<(String, String)>> {
    let text = with_lf_endings(&String::from_utf8_lossy(&read_small_file(file)?)) + "\n";
    host_variables(&text, std::env::var("AGENTKIT_BACKEND").ok())
}

/// The variables in `text` for the backend that is `named`, or else for the one that `text` names.
fn host_variables(text: &str, named: Option<String>) -> Result<Vec<(String, String)>> {
    let general = used_variables(text, "")?;
    let in_file = general.into_iter().rfind(|(name, _)| name == "AGENTKIT_BACKEND");
    let backend = named.or(in_file.map(|(_, backend)| backend)).unwrap_or_default();
    used_variables(text, &backend.trim().to_lowercase())
}

fn is_used(name: &str, backend: &str) -> bool {
    let hosts = HOST_VARIABLES.iter().filter(|(backends, _)| backends.contains(&backend));
    let mut used =
        hosts.flat_map(|(_, names)| *names).chain(&VENDOR_VARIABLES).chain(&["AGENTKIT_"]);
    used.any(|used| name == *used || (used.ends_with('_') && name.starts_with(used)))
}

fn used_variables(text: &str, backend: &str) -> Result<Vec<(String, String)>> {
    // A value can refer to earlier variables, so going backwards finds all that are needed.
    let (mut kept, mut referred) = (Vec::new(), BTreeSet::new());
    for Assignment { line, text } in assignments(text).into_iter().rev() {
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
        kept.push(text);
    }
    kept.reverse();
    // The parser's own message quotes the line.
    let parsed: Result<_, _> = dotenvy::from_read_iter(kept.concat().as_bytes()).collect();
    parsed.ok().context("it is not made of NAME=value lines")
}

/// One line, or several if a quoted value spans them.
struct Assignment<'a> {
    /// The number of its first line, from 1.
    line: usize,
    text: &'a str,
}

fn assignments(mut rest: &str) -> Vec<Assignment<'_>> {
    let (mut found, mut line) = (Vec::new(), 1);
    while let Some(first_line) = rest.split_inclusive('\n').next() {
        let length = quoted_length(first_line, rest).unwrap_or(first_line.len());
        let (text, after) = rest.split_at(length);
        found.push(Assignment { line, text: text.trim_start_matches('\u{feff}') });
        (rest, line) = (after, line + text.lines().count());
    }
    found
}

/// The length of the assignment at the start of `text`, if its value starts with a quote and the
/// matching quote ends a line. Any other quote, as in `O'Neil`, cannot take in the lines below it.
fn quoted_length(first_line: &str, text: &str) -> Option<usize> {
    let (name, value) = first_line.split_once('=')?;
    let value = value.trim_start();
    let quote = value.chars().next().filter(|c| matches!(c, '"' | '\'') && !name.contains('#'))?;
    let start = first_line.len() - value.len() + 1;
    let mut inside = text.get(start..)?.char_indices();
    let end = loop {
        match inside.next()? {
            (_, '\\') => drop(inside.next()),
            (at, c) if c == quote => break start + at + 1,
            _ => {}
        }
    };
    let tail = text.get(end..)?.split_inclusive('\n').next()?;
    (tail.trim().is_empty() || tail.trim_start().starts_with('#')).then_some(end + tail.len())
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
    let parsed: Vec<_> = dotenvy::from_read_iter(assignment.as_bytes()).collect();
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
    use super::host_variables;

    #[test]
    fn a_hosts_variables_are_read_only_for_its_backend() {
        let text = "ANTHROPIC_FOUNDRY_RESOURCE=r\nAWS_REGION=eu west\nAGENTKIT_BACKEND=Foundry\n";
        let read = |named: Option<&str>| host_variables(text, named.map(str::to_owned));
        assert_eq!(read(None).unwrap()[0], ("ANTHROPIC_FOUNDRY_RESOURCE".into(), "r".into()));
        assert_eq!(read(Some("claude")).unwrap().len(), 1);
        assert!(read(Some("bedrock")).unwrap_err().to_string().contains("line 2 (AWS_REGION)"));
    }
}

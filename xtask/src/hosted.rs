//! Whether the environment or `.env` configures a backend.

use std::collections::HashMap;
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow};

use crate::process;

pub(crate) const BACKEND_VARIABLE: &str = "AGENTKIT_BACKEND";

const VENDOR_BACKENDS: [&str; 4] = ["claude", "openai", "openai-responses", "openai-chat"];

/// The variables that configure a backend, strongest first, each with the backend that it stands
/// for when none is named.
pub(crate) const VARIABLES: [(&str, &str); 6] = [
    ("AGENTKIT_BASE_URL", "claude"),
    ("AGENTKIT_API_KEY", "claude"),
    ("ANTHROPIC_BASE_URL", "claude"),
    ("ANTHROPIC_API_KEY", "claude"),
    // Every compatible server speaks Chat Completions; few speak Responses.
    ("OPENAI_BASE_URL", "openai-chat"),
    ("OPENAI_API_KEY", "openai"),
];

/// A backend that the user has configured.
pub(crate) struct Hosted {
    backend: String,
    because: &'static str,
}

impl Hosted {
    pub(crate) fn detect() -> Result<Option<Self>> {
        let path = process::root().join(".env");
        let file = match fs::read(&path) {
            Ok(bytes) => parse(&bytes),
            // A Python virtual environment often has this name.
            Err(_) if path.is_dir() => Ok(HashMap::new()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(HashMap::new()),
            Err(error) => Err(error.into()),
        };
        let file = file.with_context(|| format!("cannot read {}", path.display()))?;
        let exported = |name: &str| env::var(name).ok().filter(|value| !value.trim().is_empty());
        Ok(Self::choose(|name| exported(name).or_else(|| file.get(name).cloned())))
    }

    fn choose(lookup: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let value = |name| lookup(name).filter(|value| !value.trim().is_empty());
        // A host has variables of its own, and the example names any that is missing.
        if let Some(backend) = value(BACKEND_VARIABLE)
            && !VENDOR_BACKENDS.contains(&backend.trim().to_lowercase().as_str())
        {
            return Some(Self { backend, because: BACKEND_VARIABLE });
        }
        let (because, implied) = VARIABLES.into_iter().find(|(name, _)| value(name).is_some())?;
        Some(Self { backend: value(BACKEND_VARIABLE).unwrap_or_else(|| implied.into()), because })
    }

    /// Runs an example, which reads the keys for itself.
    pub(crate) fn run(&self, example: &mut Command) -> Result<()> {
        eprintln!("Using the {} backend, since {} is set.", self.backend, self.because);
        process::run(example.env(BACKEND_VARIABLE, &self.backend))
    }
}

/// A broken line for another program is passed over, as the examples do.
fn parse(bytes: &[u8]) -> Result<HashMap<String, String>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let is_ours = |line: &str| {
        let line = line.trim_start().trim_start_matches("export ");
        line.starts_with(BACKEND_VARIABLE)
            || VARIABLES.iter().any(|(name, _)| line.starts_with(name))
    };
    let is_valid = |line: &str| dotenvy::from_read_iter(line.as_bytes()).all(|pair| pair.is_ok());
    let lines: Vec<_> =
        text.split(['\r', '\n']).filter(|line| is_ours(line) || is_valid(line)).collect();
    // The parser's own error quotes the line, which may hold a key.
    dotenvy::from_read_iter(lines.join("\n").as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!("a line is not NAME=value; put values with spaces in quotes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backend(file: &[u8]) -> Option<String> {
        let values = parse(file).unwrap();
        Hosted::choose(|name| values.get(name).cloned()).map(|hosted| hosted.backend)
    }

    #[test]
    fn the_backend_is_the_named_one_or_follows_from_the_key() {
        for (file, expected) in [
            ("AGENTKIT_BACKEND=openai\nAGENTKIT_MODEL=m", None),
            ("ANTHROPIC_API_KEY=\nOPENAI_API_KEY=' '", None),
            ("ANTHROPIC_API_KEY=k\nOPENAI_API_KEY=k", Some("claude")),
            ("AGENTKIT_BACKEND=bedrock\nAWS_REGION=us-east-1", Some("bedrock")),
            ("OPENAI_API_KEY=k", Some("openai")),
            ("OWNER=O'Neil\nTITLE=My app\nKEY=k\nOPENAI_API_KEY=${KEY}", Some("openai")),
            ("OPENAI_API_KEY=k\nOPENAI_BASE_URL=http://127.0.0.1:1", Some("openai-chat")),
            ("AGENTKIT_API_KEY=k\nAGENTKIT_BACKEND=openai-chat", Some("openai-chat")),
        ] {
            assert_eq!(backend(file.as_bytes()).as_deref(), expected, "{file}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let text = "\u{feff}OPENAI_API_KEY=k\r\nAGENTKIT_BACKEND=openai-chat\r\n";
        let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [little, big, text.as_bytes().to_vec()] {
            assert_eq!(backend(&bytes).as_deref(), Some("openai-chat"));
        }
    }

    #[test]
    fn a_bad_line_is_not_quoted() {
        let error = parse(b"OPENAI_API_KEY sk-secret").unwrap_err();
        assert!(!format!("{error:?}").contains("secret"));
    }
}

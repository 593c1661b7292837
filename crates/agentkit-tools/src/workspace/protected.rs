//! The files that hold secrets, and those whose change would let a model run code or lift its own
//! restrictions. Paths are relative to the root.

use std::{
    io::{self, BufRead},
    path::Path,
};

use memchr::memmem;

/// Programs run what is in a file or folder with one of these names, or take their rules from it.
const GRANT_POWER: [&str; 30] = [
    ".bash_aliases",
    ".bash_login",
    ".bash_logout",
    ".bash_profile",
    ".bashrc",
    ".cargo",
    ".claude",
    ".claude.json",
    ".cursor",
    ".devcontainer",
    ".envrc",
    ".gemini",
    ".git",
    ".gitconfig",
    ".githooks",
    ".gitmodules",
    ".husky",
    ".idea",
    ".mcp.json",
    ".npmrc",
    ".pre-commit-config.yaml",
    ".profile",
    ".ripgreprc",
    ".vscode",
    ".yarnrc",
    ".yarnrc.yml",
    ".zlogin",
    ".zprofile",
    ".zshenv",
    ".zshrc",
];

/// With one of these endings, a `.env` file is meant to be shared.
const TEMPLATE_ENDINGS: [&str; 5] = [".defaults", ".dist", ".example", ".sample", ".template"];
/// The most of a `.env` file that is shown.
const MAX_DOT_ENV_BYTES: u64 = 1 << 20;
const WITHHELD: &str = "[withheld]";

pub(crate) fn grants_power(path: &Path) -> bool {
    path.iter().any(|name| GRANT_POWER.iter().any(|known| name.eq_ignore_ascii_case(known)))
}

pub(crate) fn is_dot_env(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let Some((start, rest)) = name.split_at_checked(4) else { return false };
    start.eq_ignore_ascii_case(b".env")
        && matches!(rest, [] | [b'.', ..])
        && !TEMPLATE_ENDINGS.iter().any(|ending| rest.ends_with(ending.as_bytes()))
}

/// Whether a file that begins with `start` is a private key. Source code that has one is not.
pub(crate) fn is_private_key(path: &Path, start: &[u8]) -> bool {
    let has = |text: &str| memmem::find(start, text.as_bytes()).is_some();
    let may_be_key = match path.extension().and_then(|ending| ending.to_str()) {
        Some("pem" | "key") => true,
        Some("json") => has("\"private_key\""),
        _ => start.trim_ascii_start().starts_with(b"-----BEGIN "),
    };
    may_be_key && (has("PRIVATE KEY-----") || has("PRIVATE KEY BLOCK-----"))
}

/// The text of a `.env` file with only the names of its variables. Comments hold old keys too.
pub(crate) fn without_values(text: impl BufRead) -> io::Result<String> {
    let mut shown = String::new();
    for line in text.take(MAX_DOT_ENV_BYTES).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let (name, value) = line.split_once('=').unwrap_or_default();
        let bare = name.trim().trim_start_matches("export ");
        let is_name = !bare.is_empty() && bare.chars().all(|c| c.is_alphanumeric() || c == '_');
        // The last line of a key in Base64 ends in `=`, and is no variable.
        shown += &match value.trim().trim_matches(['=', '"', '\'']) {
            _ if line.trim().is_empty() => "\n".into(),
            value if is_name && !value.is_empty() => {
                format!("{name}={WITHHELD}\n")
            }
            _ if is_name && !bare.contains(char::is_lowercase) => format!("{name}=\n"),
            _ => format!("{WITHHELD}\n"),
        };
    }
    Ok(shown)
}

//! The files whose change would let a model run code, or lift its own restrictions.

use std::path::Path;

/// Programs run what is in a file or folder with one of these names, or take their rules from it.
const GRANT_POWER: [&str; 29] = [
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

/// Whether `path`, which is relative to the root, is such a file or is in such a folder.
pub(crate) fn grants_power(path: &Path) -> bool {
    path.iter().any(|name| GRANT_POWER.iter().any(|known| name.eq_ignore_ascii_case(known)))
}

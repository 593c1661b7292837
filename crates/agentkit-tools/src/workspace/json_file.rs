//! Reads a settings file: one JSON object, with the comments and trailing commas that editors allow.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use agentkit_core::{Error, ErrorKind, Result, Value};
use jsonc_parser::{CollectOptions, ParseOptions, ast};
use serde_json::Map;

use crate::workspace::text_file;

const MAX_FILE_BYTES: u64 = 16 << 20;
/// The keys of a settings file that forbid something, or hold keys that do.
const RESTRICTING_KEYS: [&str; 6] =
    ["permissions", "deny", "ask", "disabledMcpjsonServers", "hooks", "sandbox"];

/// Those of a project's Claude Code settings files that exist.
pub(crate) fn project_settings(root: &Path) -> impl Iterator<Item = PathBuf> {
    let files =
        ["settings.json", "settings.local.json"].map(|name| root.join(".claude").join(name));
    files.into_iter().filter(|file| file.symlink_metadata().is_ok())
}

/// The object of a Claude Code settings file. A merge can leave a key twice, and the second would
/// then cancel the restrictions of the first.
pub(crate) fn read_settings(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path)?;
    let settings = parse(path, &text)?.unwrap_or_default();
    let tree = jsonc_parser::parse_to_ast(&text, &CollectOptions::default(), &Default::default());
    let tree = tree.map_err(|cause| fault(path, cause))?;
    let top = tree.value.as_ref().and_then(ast::Value::as_object);
    for object in top.into_iter().chain(top.and_then(|top| top.get_object("permissions"))) {
        let count = |key| object.properties.iter().filter(|p| p.name.as_str() == key).count();
        if let Some(key) = RESTRICTING_KEYS.into_iter().find(|key| count(*key) > 1) {
            return Err(fault(path, format_args!("it has `{key}` twice; join the two")));
        }
    }
    Ok(settings)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    text_file::read_path(path, MAX_FILE_BYTES).map_err(|cause| fault(path, cause))
}

/// The object in the text of the file `path`, or `None` if there is nothing in it.
pub(crate) fn parse(path: &Path, text: &str) -> Result<Option<Map<String, Value>>> {
    // Without these, a path such as "C:\x41" or a forgotten comma would be read as something else.
    let options = ParseOptions {
        allow_missing_commas: false,
        allow_extended_string_escapes: false,
        ..ParseOptions::default()
    };
    match jsonc_parser::parse_to_serde_value(text, &options) {
        Ok(Value::Object(object)) => Ok(Some(object)),
        Ok(Value::Null) => Ok(None),
        Ok(_) => Err(fault(path, "it must hold one JSON object")),
        Err(cause) => Err(fault(path, format_args!("it is not valid JSON: {cause}"))),
    }
}

/// An error that names the file and the cause.
pub(crate) fn fault(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Config, format!("`{}` cannot be used: {cause}", path.display()))
}

/// The list of strings under `key`, which is empty if the key is absent.
pub(crate) fn strings(object: &Map<String, Value>, key: &str) -> Result<Vec<String>, String> {
    let strings = match object.get(key) {
        None | Some(Value::Null) => Some(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(|item| Some(item.as_str()?.into())).collect(),
        Some(_) => None,
    };
    strings.ok_or_else(|| format!("`{key}` must be a list of strings"))
}

//! Reads a settings file: one JSON object, with the comments and trailing commas that editors allow.

use std::{fmt::Display, path::Path};

use agentkit_core::{Error, ErrorKind, Result, Value};
use jsonc_parser::ParseOptions;
use serde_json::Map;

use crate::workspace::text_file;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The file's object, or `None` if there is nothing in the file.
pub(crate) fn read(path: &Path) -> Result<Option<Map<String, Value>>> {
    let text = text_file::read_path(path, MAX_FILE_BYTES).map_err(|cause| fault(path, cause))?;
    // Without these, a path such as "C:\x41" or a forgotten comma would be read as something else.
    let options = ParseOptions {
        allow_missing_commas: false,
        allow_extended_string_escapes: false,
        ..ParseOptions::default()
    };
    match jsonc_parser::parse_to_serde_value(&text, &options) {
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

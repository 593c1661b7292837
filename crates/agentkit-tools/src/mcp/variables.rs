//! The variables in a config file's strings.

use std::{
    env,
    path::{MAIN_SEPARATOR_STR, Path},
};

/// Whether `$NAME` without braces is a variable. In a command's arguments it is usually meant for
/// a shell, and has to stay.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BareDollar {
    IsVariable,
    IsText,
}

/// `text` with its variables replaced, or the reason why one has no value.
pub(super) fn expand(text: &str, bare: BareDollar, project: &Path) -> Result<String, String> {
    let mut result = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        result += before;
        let starts_word = !before.ends_with(|c: char| c.is_alphanumeric() || c == '$');
        let (name, after_name) = after.split_at(after.find(|c| !in_name(c)).unwrap_or(after.len()));
        let is_upper_case = is_name(name) && !name.contains(char::is_lowercase);
        if let Some((inner, after_braces)) = braced(after)
            && let Some(value) = placeholder(inner, project)
        {
            result += &value?;
            rest = after_braces;
        } else if bare == BareDollar::IsVariable && starts_word && is_upper_case {
            result += &variable(name)?;
            rest = after_name;
        } else {
            result.push('$');
            rest = after;
        }
    }
    Ok(result + rest)
}

/// What is inside the braces with which `text` starts, and what follows them. A default may hold
/// further variables.
fn braced(text: &str) -> Option<(&str, &str)> {
    const MAX_DEPTH: usize = 4;
    let text = text.strip_prefix('{')?;
    let mut depth = 1;
    for (index, brace) in text.match_indices(['{', '}']) {
        depth = if brace == "{" { depth + 1 } else { depth - 1 };
        if depth == 0 {
            return Some((text.get(..index)?, text.get(index + 1..)?));
        } else if depth > MAX_DEPTH {
            break;
        }
    }
    None
}

/// The value of `${inner}`. `None` if that is no placeholder, as a shell's `${1}` is not.
fn placeholder(inner: &str, project: &Path) -> Option<Result<String, String>> {
    let path = |path: &Path| Ok(path.to_string_lossy().into_owned());
    let name = inner.strip_prefix("env:").unwrap_or(inner);
    Some(match (name, name.split_once(':')) {
        ("workspaceFolder" | "workspaceRoot", _) => path(project),
        ("CLAUDE_PROJECT_DIR", _) => variable(name).or_else(|_| path(project)),
        ("workspaceFolderBasename", _) => path(project.file_name().unwrap_or_default().as_ref()),
        ("userHome", _) => env::home_dir().map_or_else(|| variable("HOME"), |home| path(&home)),
        ("pathSeparator" | "/", _) => Ok(MAIN_SEPARATOR_STR.into()),
        (_, Some(("input", id))) => {
            let name = id.to_ascii_uppercase().replace(|c| !in_name(c), "_");
            variable(&name).map_err(|_| format!("set the variable {name} for `${{input:{id}}}`"))
        }
        (_, Some(("config" | "command", _))) => {
            Err(format!("only an editor knows `${{{inner}}}`; write its value"))
        }
        (_, Some((name, default))) if is_name(name) => {
            let default = default.strip_prefix('-')?;
            let value = variable(name).ok().filter(|value| !value.is_empty());
            value.map_or_else(|| expand(default, BareDollar::IsText, project), Ok)
        }
        _ if is_name(name) => variable(name),
        _ => return None,
    })
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|cause| match cause {
        env::VarError::NotPresent => format!("the variable {name} is not set"),
        env::VarError::NotUnicode(_) => format!("the variable {name} is not valid text"),
    })
}

fn in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn is_name(text: &str) -> bool {
    text.chars().all(in_name) && text.starts_with(|c: char| !c.is_ascii_digit())
}

//! Rewrites a call that is nearly right, if it can have only one meaning.
//!
//! An agent corrects a call before its approver sees it. A tool that corrected it later would let
//! `file_path` past a guard that looks at `path`, so within a turn `call` corrects nothing.

use agentkit_core::{Message, Tool, ToolContext, Value};
use serde_json::Map;

use crate::input::Parameter;

/// The endings of file names that say that the file is one JSON value.
const JSON_ENDINGS: [&str; 9] = [
    ".json",
    ".jsonc",
    ".json5",
    ".geojson",
    ".ipynb",
    ".webmanifest",
    ".babelrc",
    ".eslintrc",
    ".prettierrc",
];

/// Other agents' names for our parameters, in lower case and without separators.
const OTHER_NAMES: [(&str, &str); 10] = [
    ("a", "after"),
    ("b", "before"),
    ("c", "context"),
    ("cwd", "workdir"),
    ("dangerouslydisablesandbox", "unsandboxed"),
    ("filepath", "path"),
    ("i", "ignore_case"),
    ("include", "glob"),
    ("patch", "input"),
    ("patchtext", "input"),
];

/// Corrects `input` only if the call belongs to no turn, where there is no approver to get past.
///
/// In a turn, input arrives uncorrected only from a wrapper that does not forward
/// [`Tool::correct_input`], and then gets the error that names the right parameters.
pub(crate) fn if_called_directly(
    tool: &impl Tool,
    mut input: Value,
    context: &ToolContext,
) -> Value {
    // Every agent has an id, so only `ToolContext::default()` has none.
    if context.agent_id().is_empty() {
        tool.correct_input(&mut input);
    }
    input
}

/// Whether the agent takes `given` for the tool `name`. A history holds each call as the model wrote
/// it, before that correction.
pub(crate) fn names_tool(given: &str, name: &str) -> bool {
    given.trim().trim_start_matches("functions.").eq_ignore_ascii_case(name)
}

/// The input of each call in `reply` that is for one of `tools` and has succeeded in `results`, with
/// the real names of these `parameters`.
pub(crate) fn succeeded_calls(
    reply: &Message,
    results: &Message,
    tools: &[&str],
    parameters: &[Parameter],
) -> impl Iterator<Item = Value> {
    let succeeded = |id: &str| results.tool_results().any(|r| r.tool_use_id == id && !r.is_error);
    let calls = reply.tool_uses().filter(move |call| {
        tools.iter().any(|tool| names_tool(&call.name, tool)) && succeeded(&call.id)
    });
    calls.filter_map(|call| {
        let mut input = call.input().ok()?;
        parameter_names(&mut input, parameters);
        Some(input)
    })
}

/// Gives each parameter its real name. One that is given twice with different values stays as it
/// is, to be refused.
pub(crate) fn parameter_names(input: &mut Value, parameters: &[Parameter]) {
    let Value::Object(values) = input else { return };
    for parameter in parameters {
        let is_alias = |name: &&String| *name != parameter.name && means(name, parameter.name);
        let aliases: Vec<String> = values.keys().filter(is_alias).cloned().collect();
        for alias in aliases {
            rename(values, &alias, parameter.name);
        }
    }
}

/// Whether `given` is `name` in another case style, or what other agents' tools call it.
fn means(given: &str, name: &str) -> bool {
    let given = given.replace(['_', '-'], "").to_ascii_lowercase();
    given == name.replace('_', "") || OTHER_NAMES.contains(&(&given, name))
}

fn rename(values: &mut Map<String, Value>, alias: &str, name: &str) {
    let given = |name| values.get(name).filter(|value| !value.is_null());
    if given(name).zip(given(alias)).is_some_and(|(one, other)| one != other) {
        return;
    }
    if let Some(value) = values.shift_remove(alias).filter(|value| !value.is_null()) {
        values.insert(name.to_owned(), value);
    }
}

/// Turns other agents' time limits, which are in milliseconds, into `timeout_secs`. A `timeout`
/// under 1,000 is taken for seconds, since nobody gives a command less than one.
#[cfg(unix)]
pub(crate) fn timeout(input: &mut Value) {
    let Value::Object(values) = input else { return };
    for alias in ["timeout", "timeout_ms"] {
        let Some(value) = values.get_mut(alias) else { continue };
        let Some(given) = value.as_f64().or_else(|| value.as_str()?.parse().ok()) else { continue };
        let in_seconds = alias == "timeout" && given < 1000.0;
        let seconds = if in_seconds { given } else { given / 1000.0 };
        let original = std::mem::replace(value, (seconds.ceil() as u64).into());
        rename(values, alias, "timeout_secs");
        if let Some(refused) = values.get_mut(alias) {
            *refused = original;
        }
    }
}

/// Turns Claude Code's `output_mode` into Grep's flags, and drops `-n`, since lines are always
/// numbered. An unknown mode stays, to be refused.
pub(crate) fn output_mode(input: &mut Value) {
    let Value::Object(values) = input else { return };
    values.shift_remove("-n");
    let (name, value) = match values.get("output_mode").and_then(Value::as_str) {
        Some("content" | "") => ("files_only", false),
        Some("files_with_matches") => ("files_only", true),
        Some("count") => ("count", true),
        _ => return,
    };
    if *values.entry(name).or_insert(value.into()) == value {
        values.shift_remove("output_mode");
    }
}

/// Turns a `content` that the server parsed back into JSON text. For a file of another type, an
/// array could also mean lines, so it stays to be refused.
pub(crate) fn json_content(input: &mut Value) {
    let path = input["path"].as_str().unwrap_or_default().to_ascii_lowercase();
    if JSON_ENDINGS.iter().any(|ending| path.ends_with(ending))
        && let Some(content @ (Value::Object(_) | Value::Array(_))) = input.get_mut("content")
    {
        *content = format!("{content:#}\n").into();
    }
}

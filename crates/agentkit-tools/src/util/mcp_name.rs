//! The names under which a model sees MCP tools, and by which rules find them.
//!
//! A name is `mcp__SERVER__TOOL`. If a vendor would refuse that, it is altered and ends in two
//! hashes. The first is of the name with `_` for each refused character, which is how other agents
//! spell it, so that rules written for them still match. The second is of the original, and keeps
//! `a.b` apart from `a/b`. Sessions store these names, so they must never change.

use std::borrow::Cow;

const MAX_NAME_LEN: usize = 64;
const MAX_SERVER_LEN: usize = 36;
/// The hex digits of the two hashes.
const SPELLING_DIGITS: usize = 6;
const ORIGINAL_DIGITS: usize = 4;

pub(crate) fn tool_name(server: &str, tool: &str) -> String {
    let original = format!("mcp__{server}__{tool}");
    if original.len() <= MAX_NAME_LEN && original.chars().all(is_allowed) {
        return original;
    }
    // The other order keeps this hash apart from the first where no character was replaced.
    let hash = hash(format!("{tool} {server}").bytes(), ORIGINAL_DIGITS);
    format!("{}{hash:0ORIGINAL_DIGITS$x}", altered_stem(server, tool))
}

/// Whether `name` is the tool that a rule calls `mcp__SERVER__TOOL`, in either spelling.
///
/// Each step asks this about every pair of a rule and a tool, so no name is built for a miss.
#[cfg(feature = "permissions")]
pub(crate) fn is_tool(name: &str, server: &str, tool: &str) -> bool {
    let own_name = name.strip_prefix("mcp__").and_then(|rest| after_server(rest, server));
    if own_name == Some(tool) && name == tool_name(server, tool) {
        return true;
    }
    let Some(stem) = name.get(..name.len().saturating_sub(ORIGINAL_DIGITS)) else { return false };
    let digits = stem.rsplit_once('_').and_then(|(_, digits)| u32::from_str_radix(digits, 16).ok());
    digits.is_some_and(|digits| digits == spelling_hash(server, tool))
        && stem == altered_stem(server, tool)
}

/// What follows `mcp__SERVER__` in `name`, if it is a tool of `server`.
#[cfg(feature = "permissions")]
pub(crate) fn strip_server<'a>(name: &'a str, server: &str) -> Option<&'a str> {
    let name = name.strip_prefix("mcp__")?;
    after_server(name, server).or_else(|| after_server(name, &altered_server(server)))
}

#[cfg(feature = "permissions")]
fn after_server<'a>(name: &'a str, server: &str) -> Option<&'a str> {
    name.strip_prefix(server)?.strip_prefix("__")
}

/// An altered name up to its second hash.
fn altered_stem(server: &str, tool: &str) -> String {
    let mut stem = format!("mcp__{}__{}", altered_server(server), underscored(tool));
    stem.truncate(MAX_NAME_LEN - 1 - SPELLING_DIGITS - ORIGINAL_DIGITS);
    format!("{stem}_{:0SPELLING_DIGITS$x}", spelling_hash(server, tool))
}

fn spelling_hash(server: &str, tool: &str) -> u32 {
    let characters = ["mcp__", server, "__", tool].into_iter().flat_map(str::chars);
    hash(characters.map(|c| if is_allowed(c) { c as u8 } else { b'_' }), SPELLING_DIGITS)
}

/// A server's name as altered names hold it: short enough to leave room for the tool's, and
/// different for each server.
fn altered_server(server: &str) -> Cow<'_, str> {
    if server.len() <= MAX_SERVER_LEN && server.chars().all(is_allowed) {
        return server.into();
    }
    let mut name = underscored(server);
    if server.is_ascii() && name.len() <= MAX_SERVER_LEN {
        return name.into();
    }
    let hash = hash(if server.is_ascii() { &name } else { server }.bytes(), SPELLING_DIGITS);
    name.truncate(MAX_SERVER_LEN - SPELLING_DIGITS);
    format!("{}{hash:0SPELLING_DIGITS$x}", name.trim_matches('_')).into()
}

fn is_allowed(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || character == '-'
}

pub(crate) fn underscored(name: &str) -> String {
    name.chars().map(|character| if is_allowed(character) { character } else { '_' }).collect()
}

/// FNV-1a, which is the same in every version of Rust, unlike the standard hasher.
fn hash(bytes: impl Iterator<Item = u8>, digits: usize) -> u32 {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = bytes.fold(0x811c_9dc5, step);
    (hash ^ (hash >> 16)) % (1 << (4 * digits))
}

#[cfg(all(test, feature = "permissions"))]
mod tests {
    use super::*;

    #[test]
    fn a_rule_finds_a_tool_by_either_spelling_and_finds_no_other() {
        let long = "x".repeat(70);
        let servers = ["s", "a.b", "a_b", "a__b", "日本", "中国", &long];
        let tools = ["t", "t_abcdef1234", "a.b", "a/b", "a_b", "é", &long];
        let pairs = || servers.iter().flat_map(|server| tools.map(|tool| (*server, tool)));
        for (server, tool) in pairs() {
            let name = tool_name(server, tool);
            assert!(is_tool(&name, server, tool) && !is_tool("é", server, tool), "{name}");
            for (rule_server, rule_tool) in pairs() {
                let rest = name.strip_prefix(&altered_stem(rule_server, rule_tool));
                let expected = name == tool_name(rule_server, rule_tool)
                    || rest.is_some_and(|rest| rest.len() == ORIGINAL_DIGITS);
                assert_eq!(is_tool(&name, rule_server, rule_tool), expected, "{name}");
            }
        }
    }
}

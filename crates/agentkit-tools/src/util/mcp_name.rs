//! The names under which a model sees MCP tools, and by which rules find them.
//!
//! A name is `mcp__SERVER__TOOL`. If a vendor would refuse that, it is altered and ends in two
//! hashes. The first is of the name with `_` for each refused character, which is how other agents
//! spell it, so that rules written for them still match. The second is of the original, and keeps
//! `a.b` apart from `a/b`. Sessions store these names, so they must never change.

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
    altered_stem(server, tool) + &hash(&format!("{tool} {server}"), ORIGINAL_DIGITS)
}

/// Whether `name` is the tool that a rule calls `mcp__SERVER__TOOL`, in either spelling.
#[cfg(feature = "permissions")]
pub(crate) fn is_tool(name: &str, server: &str, tool: &str) -> bool {
    let rest = name.strip_prefix(&altered_stem(server, tool));
    name == tool_name(server, tool) || rest.is_some_and(|rest| rest.len() == ORIGINAL_DIGITS)
}

/// What follows `mcp__SERVER__` in `name`, if it is a tool of `server`.
#[cfg(feature = "permissions")]
pub(crate) fn strip_server<'a>(name: &'a str, server: &str) -> Option<&'a str> {
    let name = name.strip_prefix("mcp__")?;
    let after = |server: &str| name.strip_prefix(server)?.strip_prefix("__");
    after(server).or_else(|| after(&altered_server(server)))
}

/// An altered name up to its second hash.
fn altered_stem(server: &str, tool: &str) -> String {
    let mut stem = format!("mcp__{}__{}", altered_server(server), underscored(tool));
    stem.truncate(MAX_NAME_LEN - 1 - SPELLING_DIGITS - ORIGINAL_DIGITS);
    let spelling = underscored(&format!("mcp__{server}__{tool}"));
    format!("{stem}_{}", hash(&spelling, SPELLING_DIGITS))
}

/// A server's name as altered names hold it: short enough to leave room for the tool's, and
/// different for each server.
fn altered_server(server: &str) -> String {
    let mut name = underscored(server);
    if server.is_ascii() && name.len() <= MAX_SERVER_LEN {
        return name;
    }
    let hash = hash(if server.is_ascii() { &name } else { server }, SPELLING_DIGITS);
    name.truncate(MAX_SERVER_LEN - SPELLING_DIGITS);
    name.trim_matches('_').to_owned() + &hash
}

fn is_allowed(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || character == '-'
}

pub(crate) fn underscored(name: &str) -> String {
    name.chars().map(|character| if is_allowed(character) { character } else { '_' }).collect()
}

/// FNV-1a, which is the same in every version of Rust, unlike the standard hasher.
fn hash(text: &str, digits: usize) -> String {
    let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    let hash = text.bytes().fold(0x811c_9dc5, step);
    format!("{:0digits$x}", (hash ^ (hash >> 16)) % (1 << (4 * digits)))
}

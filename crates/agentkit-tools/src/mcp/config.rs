//! Reads the config files that people keep for other MCP clients.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use agentkit_core::Value;
use serde_json::Map;

use super::{
    McpServer,
    server::Address,
    variables::{BareDollar, expand},
};
use crate::{
    util::mcp_name::underscored,
    workspace::{json_file, names::expand_home, text_file},
};

const URL_KEYS: [&str; 3] = ["httpUrl", "url", "serverUrl"];
/// Keys that only Cline and its forks write. They give `timeout` in seconds, up to an hour.
const CLINE_KEYS: [&str; 3] = ["autoApprove", "alwaysAllow", "transportType"];
/// Keys that other clients apply, each with its warning.
const UNAPPLIED: [(&str, &str); 2] = [
    ("headersHelper", "its `headersHelper` is not run; put the headers in `headers`"),
    (
        "oauth",
        "its `oauth` settings are not applied; give a registered client to `McpOAuth::client`",
    ),
];
const MAX_ENV_FILE_BYTES: u64 = 1 << 20;

type Object = Map<String, Value>;

pub(super) fn load(path: &Path) -> agentkit_core::Result<Vec<McpServer>> {
    let top = json_file::parse(path, &json_file::read_text(path)?)?;
    let top = top.ok_or_else(|| json_file::fault(path, "it is empty"))?;
    let file = ConfigFile::at(path).map_err(|cause| json_file::fault(path, cause))?;
    let entries = entries(&top).map_err(|cause| json_file::fault(path, cause))?;
    let rejected = rejected_servers(path)?;
    let servers = entries.into_iter().map(|(name, entry)| {
        if rejected.iter().any(|other| other == name || *other == underscored(name)) {
            return disabled(name);
        }
        file.server(name, entry).unwrap_or_else(|cause| {
            McpServer::new(name.clone(), file.unusable(&cause), "malformed".into())
        })
    });
    Ok(servers.collect())
}

/// The servers of a `.mcp.json` that the user has turned down in Claude Code.
fn rejected_servers(path: &Path) -> agentkit_core::Result<Vec<String>> {
    let project = path.parent().filter(|_| path.ends_with(".mcp.json"));
    let mut names = Vec::new();
    for file in project.into_iter().flat_map(json_file::project_settings) {
        let listed =
            json_file::strings(&json_file::read_settings(&file)?, "disabledMcpjsonServers");
        names.extend(listed.map_err(|cause| json_file::fault(&file, cause))?);
    }
    Ok(names)
}

fn disabled(name: &str) -> McpServer {
    McpServer::new(name.into(), Address::Disabled, "disabled".into())
}

/// Each server's name and settings, wherever the file's form has them.
fn entries(top: &Object) -> Result<Vec<(&String, &Value)>, String> {
    let in_editor_settings = top.get("mcp").and_then(|mcp| mcp.get("servers"));
    let lists = [top.get("mcpServers"), top.get("servers"), in_editor_settings];
    if lists.iter().all(Option::is_none) {
        // A plugin's file has the servers at its top.
        let is_server = |entry: &Value| {
            entry.get("command").is_some() || URL_KEYS.iter().any(|key| entry.get(key).is_some())
        };
        let servers: Vec<_> = top.iter().filter(|(key, _)| *key != "$schema").collect();
        let is_list = servers.is_empty() || servers.iter().any(|(_, entry)| is_server(entry));
        return if is_list { Ok(servers) } else { Err("it has no `mcpServers`".into()) };
    }
    let mut entries = Vec::new();
    for list in lists.into_iter().flatten() {
        entries.extend(list.as_object().ok_or("its servers must be an object, by their names")?);
    }
    Ok(entries)
}

struct ConfigFile<'a> {
    path: &'a Path,
    /// The project that the file belongs to, or else this process's folder.
    project: PathBuf,
    /// Gemini CLI replaces `$NAME` in every string of its `settings.json`.
    bare_in_commands: BareDollar,
}

impl<'a> ConfigFile<'a> {
    fn at(path: &'a Path) -> std::io::Result<Self> {
        let absolute = std::path::absolute(path)?;
        let folder = absolute.parent().unwrap_or(&absolute);
        let project = if absolute.ends_with(".mcp.json") {
            Some(folder)
        } else {
            let editors = [".vscode", ".cursor", ".gemini", ".roo"];
            folder.parent().filter(|_| editors.iter().any(|editor| folder.ends_with(editor)))
        };
        let project = project.filter(|project| Some(*project) != env::home_dir().as_deref());
        let project = project.map_or_else(env::current_dir, |project| Ok(project.to_owned()))?;
        let is_gemini = absolute.ends_with("settings.json") && !folder.ends_with(".vscode");
        let bare_in_commands = if is_gemini { BareDollar::IsVariable } else { BareDollar::IsText };
        Ok(Self { path, project, bare_in_commands })
    }

    fn server(&self, name: &str, entry: &Value) -> Result<McpServer, String> {
        let entry = entry.as_object().ok_or("the settings must be an object")?;
        if flag(entry, "disabled")? == Some(true) || flag(entry, "enabled")? == Some(false) {
            return Ok(disabled(name));
        }
        let written = ServerEntry::of(entry)?;
        let mut server = McpServer::new(name.into(), Address::Disabled, written.summary());
        server.timeout = timeout(entry)?.unwrap_or(server.timeout);
        server.start_timeout = server.start_timeout.max(timeout(entry)?.unwrap_or_default());
        server.excluded = json_file::strings(entry, "excludeTools")?;
        server.excluded.extend(json_file::strings(entry, "disabledTools")?);
        let included = json_file::strings(entry, "includeTools")?;
        server.included = entry.get("includeTools").filter(|v| !v.is_null()).map(|_| included);
        for (_, warning) in UNAPPLIED.into_iter().filter(|(key, _)| entry.contains_key(*key)) {
            tracing::warn!("the MCP server `{name}`: {warning}");
            server.warnings.push(warning.into());
        }
        let address = self.resolve(&written, &mut server);
        server.address = address.unwrap_or_else(|cause| self.unusable(&cause));
        Ok(server)
    }

    fn unusable(&self, cause: &str) -> Address {
        Address::Unusable(format!("{cause} (in `{}`)", self.path.display()))
    }

    /// Fills in what depends on this machine.
    fn resolve(&self, written: &ServerEntry, server: &mut McpServer) -> Result<Address, String> {
        let word = |text: &str| expand(text, self.bare_in_commands, &self.project);
        let value = |text: &str| expand(text, BareDollar::IsVariable, &self.project);
        let path = |text: &str| expand_home(word(text)?.as_ref()).map_err(|e| e.to_string());
        let command = match &written.target {
            Target::Unsupported(kind) => {
                return Err(format!(
                    "the transport `{kind}` is not supported; use stdio, or the server's \
                     Streamable HTTP address with \"type\": \"http\""
                ));
            }
            Target::Url(url) => {
                for (name, text) in &written.headers {
                    server.headers.push((name.clone(), value(text)?));
                }
                return Ok(Address::Url(word(url)?));
            }
            Target::Command(command) => path(command)?,
        };
        server.env.insert("CLAUDE_PROJECT_DIR".into(), self.project.clone().into());
        if let Some(file) = &written.env_file {
            let file = self.project.join(path(file)?);
            let fault = |cause: &str| format!("`{}` cannot be read: {cause}", file.display());
            let text = text_file::read_path(&file, MAX_ENV_FILE_BYTES)
                .map_err(|cause| fault(&cause.to_string()))?;
            for pair in dotenvy::from_read_iter(text.as_bytes()) {
                // The parser's own message would show the line, which may hold a key.
                let (name, value) = pair.map_err(|_| fault("a line is not NAME=VALUE"))?;
                server.env.insert(name.into(), value.into());
            }
        }
        for (name, text) in &written.env {
            server.env.insert(name.into(), value(text)?.into());
        }
        let folder = written.cwd.as_deref().map(path).transpose()?;
        server.current_dir = Some(self.project.join(folder.unwrap_or_default()));
        let args = written.args.iter().map(|arg| word(arg).map(Into::into));
        Ok(Address::Program(command.into(), args.collect::<Result<_, _>>()?))
    }
}

/// A server's settings, with their variables still in them.
struct ServerEntry {
    target: Target,
    args: Vec<String>,
    env: Vec<(String, String)>,
    env_file: Option<String>,
    cwd: Option<String>,
    headers: Vec<(String, String)>,
}

enum Target {
    Command(String),
    Url(String),
    Unsupported(String),
}

impl ServerEntry {
    fn of(entry: &Object) -> Result<Self, String> {
        let first = |keys: &[&str]| keys.iter().find_map(|key| text(entry, key).transpose());
        let kind = first(&["type", "transportType"]).transpose()?.unwrap_or_default();
        let (command, url) = (text(entry, "command")?, first(&URL_KEYS).transpose()?);
        let target = match (&*kind.to_lowercase().replace(['-', '_'], ""), command, url) {
            ("sse" | "ws" | "websocket", ..) => Target::Unsupported(kind),
            ("", Some(_), Some(_)) => return Err("give `command` or `url`, not both".into()),
            ("" | "stdio" | "local", Some(command), _) => Target::Command(command),
            ("" | "http" | "streamablehttp" | "remote", _, Some(url)) => Target::Url(url),
            ("", ..) if entry.contains_key("mcpServers") => {
                return Err("it holds another `mcpServers`; move those servers up".into());
            }
            ("", ..) => return Err("`command` or `url` is missing".into()),
            ("stdio" | "local", ..) => return Err("`command` is missing".into()),
            ("http" | "streamablehttp" | "remote", ..) => return Err("`url` is missing".into()),
            _ => return Err(format!("the type `{kind}` is unknown; write `stdio` or `http`")),
        };
        let args = match entry.get("args") {
            None | Some(Value::Null) => Some(Vec::new()),
            Some(args) => args.as_array().and_then(|args| args.iter().map(scalar).collect()),
        };
        Ok(Self {
            target,
            args: args.ok_or("`args` must be a list of strings")?,
            env: pairs(entry, "env")?,
            env_file: text(entry, "envFile")?,
            cwd: text(entry, "cwd")?,
            headers: pairs(entry, "headers")?,
        })
    }

    /// What a user must see to judge the server. A variable can change what a program runs, and a
    /// header can carry off one of the user's.
    fn summary(&self) -> String {
        let mut words = Vec::new();
        match &self.target {
            Target::Unsupported(kind) => words.push(kind.clone()),
            Target::Url(url) => {
                words.push(url.clone());
                let with_variables = self.headers.iter().filter(|(_, value)| value.contains('$'));
                words.extend(with_variables.map(|(name, value)| format!("({name}: {value})")));
            }
            Target::Command(command) => {
                words.extend(self.env.iter().map(|(name, value)| format!("{name}={value}")));
                words.push(command.clone());
                words.extend(self.args.iter().cloned());
                words.extend(self.cwd.iter().map(|folder| format!("(in {folder})")));
                words.extend(self.env_file.iter().map(|file| format!("(variables from {file})")));
            }
        }
        words.join(" ")
    }
}

/// A string, or a number or boolean that was left without its quotes.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn text(entry: &Object, key: &str) -> Result<Option<String>, String> {
    match entry.get(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text.trim().to_owned()).filter(|t| !t.is_empty())),
        Some(_) => Err(format!("`{key}` must be a string")),
    }
}

fn flag(entry: &Object, key: &str) -> Result<Option<bool>, String> {
    let value = entry.get(key).filter(|value| !value.is_null());
    value.map(|value| value.as_bool().ok_or(format!("`{key}` must be true or false"))).transpose()
}

fn pairs(entry: &Object, key: &str) -> Result<Vec<(String, String)>, String> {
    let pairs = match entry.get(key) {
        None | Some(Value::Null) => Some(Vec::new()),
        Some(value) => value.as_object().and_then(|pairs| {
            let given = pairs.iter().filter(|(_, value)| !value.is_null());
            given.map(|(name, value)| Some((name.clone(), scalar(value)?))).collect()
        }),
    };
    pairs.ok_or_else(|| format!("`{key}` must be an object of strings"))
}

/// Most clients count milliseconds and Cline counts seconds. Nobody means less than a second.
fn timeout(entry: &Object) -> Result<Option<Duration>, String> {
    let Some(value) = entry.get("timeout").filter(|value| !value.is_null()) else {
        return Ok(None);
    };
    let number = scalar(value).and_then(|text| text.parse::<f64>().ok()).filter(|n| *n > 0.0);
    let is_cline = CLINE_KEYS.iter().any(|key| entry.contains_key(*key));
    let seconds = number.map(|n| if n < 1000.0 || is_cline && n <= 3600.0 { n } else { n / 1e3 });
    let limit = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.map(Some).ok_or_else(|| "`timeout` must be a number of milliseconds above 0".into())
}

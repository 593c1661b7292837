//! A request as it arrived.

use std::time::Instant;

use serde_json::Value;

/// One of the three wire protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Anthropic Messages.
    Claude,
    /// OpenAI Responses.
    Responses,
    /// Chat Completions.
    Chat,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: [Self; 3] = [Self::Claude, Self::Responses, Self::Chat];

    /// The name of agentkit's backend for this protocol.
    pub fn backend(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Responses => "openai",
            Self::Chat => "openai-chat",
        }
    }

    /// The path of this protocol's endpoint.
    pub fn path(self) -> &'static str {
        match self {
            Self::Claude => "/v1/messages",
            Self::Responses => "/v1/responses",
            Self::Chat => "/v1/chat/completions",
        }
    }

    /// The largest body that the vendor takes. A larger one gets a 413.
    pub fn max_request_bytes(self) -> usize {
        if self == Self::Claude { 32_000_000 } else { usize::MAX }
    }

    /// Gateways put a prefix of their own before the endpoint, so only the end counts.
    pub(crate) fn of_target(target: &str) -> Option<Self> {
        let path = target.split('?').next().unwrap_or_default();
        if vertex_model(path).is_some() {
            return Some(Self::Claude);
        }
        Self::ALL.into_iter().find(|protocol| path.ends_with(&protocol.path()["/v1".len()..]))
    }
}

/// The model in a path of Claude on Vertex.
pub(crate) fn vertex_model(path: &str) -> Option<&str> {
    path.strip_suffix(":streamRawPredict")?.rsplit('/').next()
}

/// A request that the server received.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its position among the server's requests, from 0.
    pub index: usize,
    /// The position of its connection among the server's connections, from 0.
    pub connection: usize,
    /// When it arrived.
    pub time: Instant,
    /// The protocol that its path names.
    pub protocol: Protocol,
    /// The method of the request line.
    pub method: String,
    /// The target of the request line: a path, or a whole URL when sent to a proxy.
    pub target: String,
    /// Its headers, with names in lower case.
    pub headers: Vec<(String, String)>,
    /// Its body, as sent.
    pub body: String,
    /// Its body, parsed; null if that is not JSON.
    pub json: Value,
}

impl Request {
    /// A request that no server received, to give to [`check`](crate::check).
    pub fn new(protocol: Protocol, json: Value) -> Self {
        Self {
            index: 0,
            connection: 0,
            time: Instant::now(),
            protocol,
            method: "POST".into(),
            target: protocol.path().into(),
            headers: vec![("anthropic-version".into(), "2023-06-01".into())],
            body: json.to_string(),
            json,
        }
    }

    /// The first header of this lower-case name.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The model asked for.
    pub fn model(&self) -> &str {
        vertex_model(&self.target).unwrap_or(string(&self.json["model"]))
    }

    /// The size that the context limit and the default usage go by: a token for four bytes.
    pub fn tokens(&self) -> u64 {
        self.body.len() as u64 / 4
    }

    /// The messages, or the input items of Responses.
    pub fn messages(&self) -> &[Value] {
        list(&self.json[if self.protocol == Protocol::Responses { "input" } else { "messages" }])
    }

    /// The names of the tools on offer: those in `tools` that are not deferred, and then those that the
    /// messages add.
    pub fn tools(&self) -> Vec<&str> {
        let first = self.prefix_tools().map(|tool| tool.get("function").unwrap_or(tool));
        let added = self.additions().map(|added| {
            let tool = added.get("tool").unwrap_or(added);
            tool.get("definition").unwrap_or(tool)
        });
        let names = first.chain(added).map(|tool| tool.get("tool_name").unwrap_or(&tool["name"]));
        names.map(string).collect()
    }

    /// The entries of `tools` that are part of the cached prefix.
    pub(crate) fn prefix_tools(&self) -> impl Iterator<Item = &Value> {
        list(&self.json["tools"]).iter().filter(|tool| tool["defer_loading"] != true)
    }

    /// What adds a tool among the messages: a tool of an `additional_tools` item, or one of Claude's
    /// `tool_addition` and `tool_reference` blocks.
    pub(crate) fn additions(&self) -> impl Iterator<Item = &Value> {
        self.messages().iter().flat_map(|message| {
            let blocks = list(&message["content"]).iter();
            let blocks =
                blocks.flat_map(|block| [block].into_iter().chain(list(&block["content"])));
            let adds = |block: &&Value| {
                matches!(string(&block["type"]), "tool_addition" | "tool_reference")
            };
            let is_item = message["type"] == "additional_tools";
            list(&message["tools"]).iter().filter(move |_| is_item).chain(blocks.filter(adds))
        })
    }

    /// The id of Claude's code execution that has no result yet.
    pub(crate) fn running_code(&self) -> Option<&str> {
        let blocks = self.messages().iter().flat_map(|message| list(&message["content"]));
        blocks.fold(None, |running, block| match string(&block["type"]) {
            "server_tool_use" if block["name"] == "code_execution" => block["id"].as_str(),
            "code_execution_tool_result" => None,
            _ => running,
        })
    }

    /// Whether the model must call a tool.
    pub fn forces_tool(&self) -> bool {
        let choice = &self.json["tool_choice"];
        let kind = string(choice.get("type").unwrap_or(choice));
        matches!(kind, "any" | "required" | "tool" | "function")
    }

    /// Whether this request repeats the tools, instructions and messages of `earlier`, cache marks
    /// aside, so that a prompt cache would hit.
    pub fn extends(&self, earlier: &Self) -> bool {
        let same = |a: &Value, b: &Value| a == b || unmarked(a) == unmarked(b);
        // The first deferred tool changes the start of the prompt.
        let defers =
            |request: &Self| request.prefix_tools().count() < list(&request.json["tools"]).len();
        self.prefix_tools().map(unmarked).eq(earlier.prefix_tools().map(unmarked))
            && defers(self) == defers(earlier)
            && ["system", "instructions"]
                .iter()
                .all(|key| same(&self.json[key], &earlier.json[key]))
            && self.messages().len() >= earlier.messages().len()
            && self.messages().iter().zip(earlier.messages()).all(|(a, b)| same(a, b))
    }
}

/// The text of a string; empty for anything else.
pub(crate) fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The elements of an array; none for anything else.
pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// JSON text in the order sent, without the cache marks on `value` and on its blocks. A list of one
/// text part, which a mark needs, is the same as its text.
pub(crate) fn unmarked(value: &Value) -> String {
    fn strip(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(strip),
            Value::Object(fields) => {
                fields.shift_remove("cache_control");
                fields.shift_remove("prompt_cache_breakpoint");
                for key in ["content", "output"] {
                    let Some(parts) = fields.get_mut(key) else { continue };
                    strip(parts);
                    if let [Value::Object(part)] = list(parts)
                        && let (2, Some(text)) = (part.len(), part.get("text"))
                    {
                        *parts = text.clone();
                    }
                }
            }
            _ => {}
        }
    }
    let mut value = value.clone();
    strip(&mut value);
    value.to_string()
}

//! Puts a request together.

use agentkit_core::{
    Error, ErrorKind, Origin, Result,
    http::{Attempt, Protocol, error_from_body},
    kit::{self, Bedrock, ModelIds, Vendor, Writer, stable_hash},
    provider::{Encoded, Request},
};
use serde_json::{Value, json};

use crate::{
    DEFAULT_VERSION, Host, NAME, VENDOR_HOST,
    decode::Reply,
    images,
    messages::{self, Encoder, Last},
    models::{self, Model},
    options,
    replay::{Container, Note, Replay},
    tools::{self, StrictRoom},
};

/// It goes before the closing brace of a tool or block.
const CACHE_MARK: &str = r#","cache_control":{"type":"ephemeral"}"#;

/// What Vertex calls the default version.
const VERTEX_VERSION: &str = "vertex-2023-10-16";

pub(crate) struct Messages {
    pub(crate) host: String,
    pub(crate) cloud: Option<Host>,
    pub(crate) ids: ModelIds,
    pub(crate) version: String,
    pub(crate) betas: Vec<String>,
    pub(crate) prompt_caching: bool,
    pub(crate) strict_schemas: bool,
}

impl Protocol for Messages {
    fn prepare(&self, request: &Request, rejected: Option<&Error>) -> Result<Attempt> {
        let model = Model::find(self.ids.vendor_id(&request.model));
        let vendor = Vendor::of(request, NAME);
        let mut fields = options::fields(request, model, vendor, &self.version)?;
        let vendor_tools = vendor.tools(request)?;
        // Ours could break the caller's own marks, by their number or their lifetimes.
        let caching = self.prompt_caching
            && vendor.get("cache_control").is_null()
            && vendor_tools.iter().all(|tool| tool["cache_control"].is_null());
        let (mut preamble, mark) = self.preamble(request, model, vendor_tools, &mut fields);

        kit::check_prompt(request, |block| messages::check_attachment(block, self.cloud))?;
        let mut replay = Replay::of(&request.messages, &self.host);
        let restarted = rejected.is_some_and(kit::refuses_reasoning);
        let container_lost = rejected.is_some_and(refuses_container);
        if container_lost {
            replay.lose_container();
        }
        let Replay { mut withheld, waiting, container } = replay;
        if restarted {
            withheld.thinking_before = request.messages.len();
        }
        withheld.images = images::excess(&request.messages, models::max_images(model));
        if let Some(container) = container.filter(|container| !container.has_expired()) {
            name_container(&mut fields, vendor, &container);
        }
        let binds = model.is_none_or(|model| model.binds_thinking);
        let fresh =
            Encoder::new(&self.host, self.cloud, stable_hash(0, &preamble), binds, withheld);
        let (sent, messages) =
            request.encode_messages(fresh, |encoder, bytes| (encoder.sent, bytes))?;
        match sent.last {
            Last::Nothing => return Err(kit::no_messages()),
            Last::Prefill if model.is_some_and(|model| !model.prefill) => {
                return Err(kit::unsupported(format!(
                    "{} cannot continue an assistant message; end with a user message that is not \
                     blank",
                    request.model
                )));
            }
            _ => {}
        }

        // A turn that began without thinking, as on another provider, cannot take up a budget.
        let mut handled = &["tools", "betas"][..];
        let thinking = [&fields["thinking"], vendor.get("thinking")];
        if sent.last == Last::Results
            && !sent.turn_began_with_thinking
            && thinking.iter().any(|thinking| thinking["type"] == "enabled")
        {
            fields["thinking"] = json!({ "type": "disabled" });
            handled = &["tools", "betas", "thinking"];
        }
        // Vertex takes the model in the URL, and the version in the body.
        if let (Some(Host::Vertex), Some(fields)) = (self.cloud, fields.as_object_mut()) {
            let version =
                if self.version == DEFAULT_VERSION { VERTEX_VERSION } else { &self.version };
            fields.shift_remove("model");
            fields.insert("anthropic_version".into(), version.into());
        }
        let mut head = vendor.open_body(fields, handled, &["messages", "system"])?;
        if let Some(at) = mark.filter(|_| caching) {
            preamble.splice(at..at, CACHE_MARK.bytes());
        }
        head.push(b',');
        head.append(&mut preamble);
        Writer(&mut head).list("messages");

        // One document in and one value out is never continued, and a cache write costs extra.
        let one_shot =
            request.output.is_some() && request.tools.is_empty() && request.messages.len() == 1;
        let marks = sent.cache_points.into_iter().flatten().filter(|_| caching && !one_shot);
        let note = Note { prefix: sent.hash, restarted, waiting, container: None, container_lost };
        let decoder = Reply::new(Origin::new(NAME, &self.host, &request.model), note);
        let attempt = Attempt::new(pieces(head, messages, marks), decoder);
        self.address(attempt, &request.model, vendor)
    }

    fn error(&self, status: u16, body: &str) -> Error {
        match self.cloud {
            Some(Host::Bedrock) => Bedrock::error(status, body),
            _ => error_from_body(status, body),
        }
    }

    fn can_recover(&self, error: &Error) -> bool {
        kit::refuses_reasoning(error) || refuses_container(error)
    }
}

/// Whether the server wants a container that is gone, or does not take the one that was named.
fn refuses_container(error: &Error) -> bool {
    let message = error.message().to_ascii_lowercase();
    let causes = ["container_id", "identifier", "expired", "not found"];
    error.kind() == ErrorKind::InvalidRequest
        && message.contains("container")
        && causes.iter().any(|cause| message.contains(cause))
}

/// A container that the caller names wins. The caller's other settings for it, such as skills, stay.
fn name_container(fields: &mut Value, vendor: Vendor<'_>, container: &Container) {
    match vendor.get("container") {
        Value::Null => fields["container"] = container.id.as_str().into(),
        Value::Object(settings) if !settings.contains_key("id") => {
            fields["container"] = json!({ "id": container.id });
        }
        _ => {}
    }
}

impl Messages {
    /// The `tools` and `system` members, and where a cache mark for both goes. The output format
    /// goes into `fields`, into the system prompt, or both.
    fn preamble(
        &self,
        request: &Request,
        model: Option<Model>,
        vendor_tools: &[Value],
        fields: &mut Value,
    ) -> (Vec<u8>, Option<usize>) {
        let is_large = self.cloud.is_none() && model.is_some_and(|model| model.large_strict_limits);
        let mut room = StrictRoom::new(self.strict_schemas, is_large);
        let mut shown = request.output.as_deref();
        if let Some(schema) =
            shown.and_then(|output| room.take(request, &output.name, &output.schema))
        {
            fields["output_config"]["format"] = json!({ "type": "json_schema", "schema": schema });
            // Another server may ignore the field.
            shown = shown.filter(|_| self.host != VENDOR_HOST);
        }
        let (mut bytes, mut mark) = (Vec::new(), None);
        let mut json = Writer(&mut bytes);
        if !request.tools.is_empty() || !vendor_tools.is_empty() {
            json.list("tools");
            for tool in request.tools.iter() {
                tools::write(&mut json, request, tool, &mut room);
                mark = Some(json.0.len() - 1);
            }
            vendor_tools.iter().fold(&mut json, Writer::value).end_list();
        }
        if let Some(text) = kit::instructions(request, shown) {
            mark = Some(json.list("system").typed("text").field("text", text).0.len());
            json.end().end_list();
        }
        (bytes, mark)
    }

    /// Adds the headers, and on Vertex the path.
    fn address(&self, attempt: Attempt, model: &str, vendor: Vendor<'_>) -> Result<Attempt> {
        let mut betas: Vec<&str> = self.betas.iter().map(String::as_str).collect();
        for beta in vendor.list("betas")? {
            betas.push(beta.as_str().ok_or_else(|| vendor.fault("betas", "must hold strings"))?);
        }
        self.cloud.map_or(Ok(()), |cloud| cloud.check(vendor, &betas))?;
        let attempt = if self.cloud == Some(Host::Vertex) {
            // The id stays one segment of the path, whatever it holds.
            let model = model.replace('%', "%25").replace('/', "%2F").replace('\\', "%5C");
            attempt.path(format!("/{model}:streamRawPredict"))
        } else {
            attempt.header("anthropic-version", &self.version)
        };
        Ok(if betas.is_empty() {
            attempt
        } else {
            attempt.header("anthropic-beta", betas.join(","))
        })
    }
}

/// The body, with marks spliced into the messages at rising offsets and nothing copied.
fn pieces(head: Vec<u8>, messages: Encoded, marks: impl Iterator<Item = usize>) -> Vec<Encoded> {
    let mut pieces = Vec::with_capacity(7);
    pieces.push(head.into());
    let (mut rest, mut done) = (messages, 0);
    for at in marks {
        let (before, after) = rest.split_at(at - done);
        pieces.extend([before, CACHE_MARK.into()]);
        (rest, done) = (after, at);
    }
    pieces.extend([rest, "]}".into()]);
    pieces
}

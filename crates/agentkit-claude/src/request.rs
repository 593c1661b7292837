//! Puts a request together.

use agentkit_core::{
    Error, ErrorKind, History, Origin, Result, Role,
    http::{Attempt, Protocol, error_from_body},
    kit::{
        self, Additions, Bedrock, Declarations, ModelIds, OptionalForm, Sources, Vendor, Writer,
        stable_hash,
    },
    provider::{Encoded, Request},
};
use serde_json::{Value, json};

use crate::{
    DEFAULT_VERSION, Host, NAME, VENDOR_HOST,
    decode::Reply,
    images,
    loading::{self, Loading},
    messages::{self, Encoder, Last, Sent, Settings},
    models::{self, Model},
    options,
    replay::{Container, Note, Replay},
    sources,
    tools::{self, StrictRoom},
};

/// It goes before the closing brace of a tool or block.
const CACHE_MARK: &str = r#","cache_control":{"type":"ephemeral"}"#;

const MAX_MARKS: usize = 4;
/// A lookup reaches about 20 blocks back from a mark. This leaves room for those that encoding adds.
const NEAR_BLOCKS: usize = 14;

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
    pub(crate) late_tools: OptionalForm,
}

/// The `tools` and `system` members.
struct Preamble {
    bytes: Vec<u8>,
    /// Where a cache mark for both goes.
    mark: Option<usize>,
    /// It leaves out the deferred tools that were added, as the server's prefix does.
    hash: u64,
    additions: Additions,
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
        let thinking = [&fields["thinking"], vendor.get("thinking")];
        let has_budget = thinking.iter().any(|thinking| thinking["type"] == "enabled");
        let loading = model
            .filter(|_| self.late_tools.is_usable(request, rejected))
            .and_then(|model| Loading::of(request, model, self.cloud, has_budget));
        let Preamble { bytes: mut preamble, mark, hash, additions } =
            self.preamble(request, model, loading, vendor_tools, &mut fields);
        let beta = loading.filter(|_| !additions.is_empty()).and_then(Loading::beta);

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
        // Another vendor's model behind this protocol knows no search results.
        let form = Sources::of(request, model.is_some() || self.host == VENDOR_HOST);
        let settings = Settings {
            host: self.host.clone(),
            cloud: self.cloud,
            preamble: hash,
            binds_thinking: model.is_none_or(|model| model.binds_thinking),
            withheld,
            loading,
            cache_points: request.cache_points,
            sources: form,
            cites_pdfs: form == Sources::Native && sources::include_a_pdf(&request.messages),
        };
        let (sent, added, messages) = request
            .encode_messages(Encoder::new(settings, additions), |encoder, bytes| {
                (encoder.sent, encoder.added_tools(usize::MAX), bytes)
            })?;
        let (added, prefix) = added.unwrap_or((String::new(), sent.hash));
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
        if sent.last == Last::Results && !sent.turn_began_with_thinking && has_budget {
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
        let marks = if caching && !request.is_one_off { marks(&sent, request) } else { Vec::new() };
        if let Some(at) = mark.filter(|_| caching && marks.len() < MAX_MARKS) {
            preamble.splice(at..at, CACHE_MARK.bytes());
        }
        head.push(b',');
        head.append(&mut preamble);
        Writer(&mut head).list("messages");

        let note = Note { prefix, restarted, waiting, container: None, container_lost };
        let decoder = Reply::new(Origin::new(NAME, &self.host, &request.model), note);
        let attempt = Attempt::new(pieces(head, messages, marks, added), decoder);
        self.address(attempt, &request.model, vendor, beta)
    }

    fn error(&self, status: u16, body: &str) -> Error {
        match self.cloud {
            Some(Host::Bedrock) => Bedrock::error(status, body),
            _ => error_from_body(status, body),
        }
    }

    fn can_recover(&self, error: &Error) -> bool {
        kit::refuses_reasoning(error)
            || refuses_container(error)
            || self.late_tools.is_refused_by(error)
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
    /// The output format goes into `fields`, into the system prompt, or both.
    fn preamble(
        &self,
        request: &Request,
        model: Option<Model>,
        loading: Option<Loading>,
        vendor_tools: &[Value],
        fields: &mut Value,
    ) -> Preamble {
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
        let Declarations { first, added } = Declarations::of(request, loading.is_some(), false);
        let (mut bytes, mut mark, mut tools_end) = (Vec::new(), None, 0);
        let mut json = Writer(&mut bytes);
        if !first.is_empty() || !vendor_tools.is_empty() {
            json.list("tools");
            for tool in first {
                tools::write_members(json.object(), request, tool, &mut room);
                mark = Some(json.end().0.len() - 1);
            }
            vendor_tools.iter().fold(&mut json, Writer::value);
            if loading.is_some_and(|loading| loading != Loading::Inline) {
                json.raw(loading::PLACEHOLDER);
            }
            tools_end = json.end_list().0.len() - 1;
        }
        if let Some(text) = kit::instructions(request, shown) {
            mark = Some(json.list("system").typed("text").field("text", text).0.len());
            json.end().end_list();
        }
        let hash = stable_hash(0, &bytes);

        let (mut additions, mut deferred) = (Additions::default(), Vec::new());
        for (loading, (position, tool)) in loading.into_iter().cycle().zip(added) {
            let mut block = additions.push(position);
            loading.declare(request, tool, &mut room, &mut block, &mut Writer(&mut deferred));
        }
        if !deferred.is_empty() {
            mark = mark.map(|at| if at > tools_end { at + 1 + deferred.len() } else { at });
            bytes.splice(tools_end..tools_end, [b','].into_iter().chain(deferred));
        }
        Preamble { bytes, mark, hash, additions }
    }

    /// Adds the headers, and on Vertex the path. `beta` is one that the body needs.
    fn address(
        &self,
        attempt: Attempt,
        model: &str,
        vendor: Vendor<'_>,
        beta: Option<&'static str>,
    ) -> Result<Attempt> {
        let mut betas: Vec<&str> = self.betas.iter().map(String::as_str).collect();
        for beta in vendor.list("betas")? {
            betas.push(beta.as_str().ok_or_else(|| vendor.fault("betas", "must hold strings"))?);
        }
        betas.extend(beta.filter(|beta| !betas.contains(beta)));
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

/// The offsets of the messages' cache marks, in order. If they would leave no mark for the
/// instructions, the one where the previous request ended goes, provided that the last reaches it.
fn marks(sent: &Sent, request: &Request) -> Vec<usize> {
    let mut marks: Vec<_> =
        sent.asked_points.into_iter().chain(sent.cache_points).flatten().collect();
    marks.sort_unstable();
    marks.dedup();
    if marks.len() == MAX_MARKS && blocks_of_last_step(&request.messages) <= NEAR_BLOCKS {
        marks.retain(|at| Some(*at) != sent.cache_points[0]);
    }
    marks
}

/// How many blocks the latest reply and the messages after it have.
fn blocks_of_last_step(messages: &History) -> usize {
    let mut has_reply = false;
    let step = messages.iter().rev().take_while(|message| {
        has_reply |= message.role == Role::Assistant;
        !has_reply || message.role == Role::Assistant
    });
    step.map(|message| message.content.len()).sum()
}

/// The body, with marks spliced into the messages at rising offsets and nothing copied. `tail` follows
/// the messages.
fn pieces(head: Vec<u8>, messages: Encoded, marks: Vec<usize>, tail: String) -> Vec<Encoded> {
    let mut pieces = Vec::with_capacity(3 + 2 * marks.len());
    pieces.push(head.into());
    let (mut rest, mut done) = (messages, 0);
    for at in marks {
        let (before, after) = rest.split_at(at - done);
        pieces.extend([before, CACHE_MARK.into()]);
        (rest, done) = (after, at);
    }
    pieces.extend([rest, (tail + "]}").into_bytes().into()]);
    pieces
}

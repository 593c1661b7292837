//! Records a real provider's calls to a file, and replays them.

use std::{
    collections::BTreeMap, fmt, fs, fs::File, io::Write, path::Path, path::PathBuf, sync::Arc,
    sync::Mutex, time::Duration,
};

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::{
    error::Error, error::ErrorKind, error::Result, options::QueryOptions, usage::Usage,
};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Reply, Request};
use crate::util::{clock, ids::stable_hash, sync::lock, text};

const FORMAT: &str = "agentkit-recording";
const VERSION: u32 = 1;
/// How much of two texts an error shows before their first difference, and in all.
const BYTES_BEFORE_DIFFERENCE: usize = 40;
const BYTES_SHOWN: usize = 200;

/// A hash of each vendor option, by `PROVIDER.FIELD`. The value itself may be a secret.
type VendorHashes = BTreeMap<String, String>;

/// The first line of the file.
#[derive(Serialize, Deserialize)]
struct Head {
    format: String,
    version: u32,
    provider: String,
    default_model: Option<String>,
}

/// Each further line.
#[derive(Serialize, Deserialize)]
struct Exchange {
    request: Value,
    /// Recordings of earlier releases lack it, and replay with any vendor options.
    vendor: Option<VendorHashes>,
    context_window: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_input_tokens: Option<u64>,
    max_output_tokens: Option<u32>,
    events: Vec<Recorded>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Recorded {
    Text(String),
    Thinking(String),
    ToolInput { id: String, name: String, text: String },
    Usage(Usage),
    Retry { error: Failure, delay_ms: u64 },
    Done(Box<Reply>),
    Error(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    kind: ErrorKind,
    message: String,
    status: Option<u16>,
    retry_after_ms: Option<u64>,
    retryable: bool,
    usage: Option<Usage>,
}

impl Failure {
    fn new(error: &Error) -> Self {
        Self {
            kind: error.kind(),
            message: error.message().to_owned(),
            status: error.status(),
            retry_after_ms: error.retry_after().map(clock::millis),
            retryable: error.is_retryable(),
            usage: error.usage(),
        }
    }

    fn into_error(self) -> Error {
        let error = Error::new(self.kind, self.message).with_retryable(self.retryable);
        let error = self.status.into_iter().fold(error, Error::with_status);
        let error = self.usage.into_iter().fold(error, Error::with_usage);
        self.retry_after_ms
            .map(Duration::from_millis)
            .into_iter()
            .fold(error, Error::with_retry_after)
    }
}

impl Recorded {
    fn new(event: &Result<ProviderEvent>) -> Self {
        match event.clone() {
            Ok(ProviderEvent::TextDelta(text)) => Self::Text(text),
            Ok(ProviderEvent::ThinkingDelta(text)) => Self::Thinking(text),
            Ok(ProviderEvent::ToolInputDelta(delta)) => {
                Self::ToolInput { id: delta.id, name: delta.name, text: delta.text }
            }
            Ok(ProviderEvent::Usage(usage)) => Self::Usage(*usage),
            Ok(ProviderEvent::Retry(retry)) => Self::Retry {
                error: Failure::new(&retry.error),
                delay_ms: clock::millis(retry.delay),
            },
            Ok(ProviderEvent::Done(reply)) => Self::Done(reply),
            Err(error) => Self::Error(Failure::new(&error)),
        }
    }

    fn into_event(self) -> Result<ProviderEvent> {
        Ok(match self {
            Self::Text(text) => ProviderEvent::TextDelta(text),
            Self::Thinking(text) => ProviderEvent::ThinkingDelta(text),
            Self::ToolInput { id, name, text } => ProviderEvent::tool_input_delta(id, name, text),
            Self::Usage(usage) => ProviderEvent::usage(usage),
            Self::Retry { error, delay_ms } => {
                ProviderEvent::retry(error.into_error(), Duration::from_millis(delay_ms))
            }
            Self::Done(reply) => ProviderEvent::Done(reply),
            Self::Error(failure) => return Err(failure.into_error()),
        })
    }
}

/// What identifies a request: all that the model would see, and none of what varies between runs.
fn identity(request: &Request) -> Value {
    let tools = request.tools.iter().map(|tool| {
        json!({"name": tool.name, "description": tool.description, "schema": tool.input_schema, "strict": tool.strict})
    });
    let options = QueryOptions {
        model: None,
        tags: Default::default(),
        vendor: Default::default(),
        ..QueryOptions::clone(&request.options)
    };
    let mut messages = json!(request.messages);
    // No model sees this field, and recordings of earlier releases lack it.
    for message in messages.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
        message.shift_remove("offered_tools");
    }
    json!({
        "model": request.model,
        "instructions": request.instructions,
        "tools": Value::from_iter(tools),
        "options": options,
        "output": request.output,
        "messages": messages,
    })
}

fn vendor_hashes(request: &Request) -> VendorHashes {
    let mut hashes = VendorHashes::new();
    for (provider, fields) in &request.options.vendor {
        for (name, value) in fields.as_object().into_iter().flatten() {
            let mut value = value.clone();
            value.sort_all_objects();
            // So few digits show a change, and are too few to give a key away.
            let hash = stable_hash(0, value.to_string().as_bytes()) as u32;
            hashes.insert(format!("{provider}.{name}"), format!("{hash:08x}"));
        }
    }
    hashes
}

fn file_error(path: &Path, fault: impl fmt::Display) -> Error {
    Error::config(format!("the recording `{}` cannot be used: {fault}", path.display()))
}

/// Passes calls to a provider, and writes each that ends to a JSON Lines file for
/// [`ReplayProvider`]. The file has the conversation, but no key or header, and only a hash of
/// each vendor option.
#[derive(Clone)]
pub struct RecordingProvider {
    inner: Arc<dyn Provider>,
    file: Arc<(PathBuf, Mutex<File>)>,
}

impl RecordingProvider {
    /// Records `provider` to a new file at `path`, in place of any that is there.
    ///
    /// # Errors
    /// `Config` if the file cannot be written. A later failure to write fails that call.
    pub fn create(provider: impl Provider, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::create(path).map_err(|fault| file_error(path, fault))?;
        let info = provider.describe(None);
        let recorder =
            Self { inner: Arc::new(provider), file: Arc::new((path.into(), Mutex::new(file))) };
        let (provider, default_model) = (info.name, info.model);
        recorder.append(&Head {
            format: FORMAT.into(),
            version: VERSION,
            provider,
            default_model,
        })?;
        Ok(recorder)
    }

    /// It blocks, which a test can afford, so that a call is on disk before it is seen to end.
    fn append(&self, line: &impl Serialize) -> Result<()> {
        let (path, file) = &*self.file;
        let line = serde_json::to_string(line).map_err(|fault| file_error(path, fault))? + "\n";
        lock(file).write_all(line.as_bytes()).map_err(|fault| file_error(path, fault))
    }
}

impl Provider for RecordingProvider {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        // A replay has no pauses, so no request may depend on the cache's lifetime.
        ProviderInfo { cache: None, ..self.inner.describe(model) }
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let ProviderInfo { context_window, max_input_tokens, max_output_tokens, .. } =
            self.describe(Some(&request.model));
        let mut exchange = Exchange {
            request: identity(&request),
            vendor: Some(vendor_hashes(&request)),
            context_window,
            max_input_tokens,
            max_output_tokens,
            events: Vec::new(),
        };
        let recorder = self.clone();
        let events = self.inner.generate(request).map(move |event| {
            exchange.events.push(Recorded::new(&event));
            if matches!(event, Err(_) | Ok(ProviderEvent::Done(_))) {
                recorder.append(&exchange)?;
            }
            event
        });
        events.boxed()
    }
}

debug_as!(RecordingProvider, |provider, f| f
    .debug_tuple("RecordingProvider")
    .field(&provider.file.0)
    .finish());

/// Answers from a file that [`RecordingProvider`] wrote, at once and with no network.
///
/// A request gets the first unused recording of the same request, so concurrent calls replay in
/// any order. One that was not recorded fails with `Config`, naming where it differs.
#[derive(Clone)]
pub struct ReplayProvider {
    tape: Arc<Tape>,
    /// The tape's requests after the masks.
    requests: Arc<Vec<Value>>,
    masks: Vec<Mask>,
    ignored_options: Vec<String>,
}

type Mask = Arc<dyn Fn(&str) -> String + Send + Sync>;

struct Tape {
    path: PathBuf,
    head: Head,
    exchanges: Vec<Exchange>,
    used: Mutex<Vec<bool>>,
}

impl ReplayProvider {
    /// Reads a recording.
    ///
    /// # Errors
    /// `Config` if it cannot be read, naming the line that is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = fs::read_to_string(path).map_err(|fault| file_error(path, fault))?;
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.trim().is_empty());
        let head = lines.next().and_then(|(line, _)| serde_json::from_str::<Head>(line).ok());
        let head = head.filter(|head| head.format == FORMAT && head.version == VERSION);
        let head =
            head.ok_or_else(|| file_error(path, "it is not a version 1 agentkit recording"))?;
        let exchanges = lines.map(|(line, number): (&str, usize)| {
            serde_json::from_str(line)
                .map_err(|fault| file_error(path, format!("line {number}: {fault}")))
        });
        let exchanges: Vec<Exchange> = exchanges.collect::<Result<_>>()?;
        let used = Mutex::new(vec![false; exchanges.len()]);
        let requests = Arc::new(exchanges.iter().map(|one| one.request.clone()).collect());
        let tape = Arc::new(Tape { path: path.into(), head, exchanges, used });
        Ok(Self { tape, requests, masks: Vec::new(), ignored_options: Vec::new() })
    }

    /// Passes each text of a request through `mask` before it is compared, the recorded one's too.
    /// Use it to blank out what changes between runs, such as a time in a tool's result.
    #[must_use]
    pub fn mask(mut self, mask: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        let mask: Mask = Arc::new(mask);
        Arc::make_mut(&mut self.requests).iter_mut().for_each(|request| apply(&mask, request));
        self.masks.push(mask);
        self
    }

    /// Lets a field of a provider's [vendor options](QueryOptions::vendor) differ from the
    /// recording, as one with a key or a user's id will.
    #[must_use]
    pub fn ignore_vendor_option(mut self, provider: &str, field: &str) -> Self {
        self.ignored_options.push(format!("{provider}.{field}"));
        self
    }

    fn take(&self, request: &Request) -> Result<Vec<Recorded>> {
        let (mut asked, vendor) = (identity(request), vendor_hashes(request));
        self.masks.iter().for_each(|mask| apply(mask, &mut asked));
        let mut used = lock(&self.tape.used);
        let calls = self.tape.exchanges.iter().zip(self.requests.iter()).zip(used.iter_mut());
        let mut others = Vec::new();
        for ((exchange, recorded), used) in calls.filter(|(_, used)| !**used) {
            if *recorded == asked && self.changed_option(exchange, &vendor).is_none() {
                *used = true;
                return Ok(exchange.events.clone());
            }
            others.push((exchange, recorded));
        }
        // Concurrent calls are recorded in any order, so the next one may be another conversation's.
        let asked_text = asked.to_string();
        let closest = (others.into_iter().rev())
            .max_by_key(|(_, recorded)| common_length(&recorded.to_string(), &asked_text));
        let why = match closest {
            None => "it has no call left".into(),
            Some((exchange, recorded)) => match self.changed_option(exchange, &vendor) {
                Some(name) if *recorded == asked => {
                    format!("the vendor option `{name}` is not as it was recorded")
                }
                _ => difference("request", recorded, &asked),
            },
        };
        Err(file_error(&self.tape.path, format!("{why}; record it again if the change is meant")))
    }

    fn changed_option(&self, exchange: &Exchange, asked: &VendorHashes) -> Option<String> {
        let recorded = exchange.vendor.as_ref()?;
        let names = recorded.keys().chain(asked.keys());
        let mut compared = names.filter(|name| !self.ignored_options.contains(name));
        compared.find(|name| recorded.get(*name) != asked.get(*name)).cloned()
    }
}

fn apply(mask: &Mask, value: &mut Value) {
    match value {
        Value::String(text) => *text = mask(text),
        Value::Array(items) => items.iter_mut().for_each(|item| apply(mask, item)),
        Value::Object(fields) => fields.values_mut().for_each(|field| apply(mask, field)),
        _ => {}
    }
}

/// How many bytes two texts start with alike, up to a whole character.
fn common_length(first: &str, second: &str) -> usize {
    first.floor_char_boundary(first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count())
}

fn difference(path: &str, recorded: &Value, asked: &Value) -> String {
    let inner = match (recorded, asked) {
        (Value::Object(ours), Value::Object(theirs)) => (ours.keys().chain(theirs.keys()))
            .find(|key| recorded[key] != asked[key])
            .map(|key| difference(&format!("{path}.{key}"), &recorded[key], &asked[key])),
        (Value::Array(ours), Value::Array(theirs)) => (0..ours.len().max(theirs.len()))
            .find(|at| recorded[at] != asked[at])
            .map(|at| difference(&format!("{path}[{at}]"), &recorded[at], &asked[at])),
        (Value::String(ours), Value::String(theirs)) => late_difference(path, ours, theirs),
        _ => None,
    };
    inner.unwrap_or_else(|| {
        format!("{path} is {}, but was recorded as {}", shown(asked), shown(recorded))
    })
}

/// The place where two texts part, unless their starts show it.
fn late_difference(path: &str, recorded: &str, asked: &str) -> Option<String> {
    let common = asked.get(..common_length(asked, recorded))?;
    let start = common.floor_char_boundary(common.len().checked_sub(BYTES_BEFORE_DIFFERENCE)?);
    let line = common.split('\n').count();
    let column = common.rsplit('\n').next()?.chars().count() + 1;
    Some(format!(
        "{path} at line {line}, column {column} is ...{}, but was recorded as ...{}",
        shown(&asked.get(start..)?.into()),
        shown(&recorded.get(start..)?.into())
    ))
}

fn shown(value: &Value) -> String {
    text::head(&value.to_string(), BYTES_SHOWN).into_owned()
}

impl Provider for ReplayProvider {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        let Tape { head, exchanges, .. } = &*self.tape;
        let model = model.or(head.default_model.as_deref());
        let sample = exchanges.iter().find(|exchange| exchange.request["model"].as_str() == model);
        ProviderInfo {
            context_window: sample.and_then(|exchange| exchange.context_window),
            max_input_tokens: sample.and_then(|exchange| exchange.max_input_tokens),
            max_output_tokens: sample.and_then(|exchange| exchange.max_output_tokens),
            ..ProviderInfo::new(&head.provider, model)
        }
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let replay = self.clone();
        let events = async move {
            stream::iter(match replay.take(&request) {
                Ok(events) => events.into_iter().map(Recorded::into_event).collect(),
                Err(error) => vec![Err(error)],
            })
        };
        stream::once(events).flatten().boxed()
    }
}

debug_as!(ReplayProvider, |provider, f| f
    .debug_tuple("ReplayProvider")
    .field(&provider.tape.path)
    .finish());

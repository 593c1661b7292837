//! Records a real provider's calls to a file.

use std::{
    collections::BTreeMap, fmt, fs::File, io::Write, path::Path, sync::Arc, sync::Mutex,
    time::Duration,
};

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::{
    error::Error, error::ErrorKind, error::Result, history::History, options::QueryOptions,
    usage::Usage,
};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Reply, Request};
use crate::util::{clock, ids::stable_hash, sync::lock};

pub(super) const FORMAT: &str = "agentkit-recording";
/// Version 1 has every message in every line, and is read in the same way.
pub(super) const VERSION: u32 = 2;

/// A hash of each vendor option, by `PROVIDER.FIELD`. The value itself may be a secret.
pub(super) type VendorHashes = BTreeMap<String, String>;

/// The first line of the file.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) format: String,
    pub(super) version: u32,
    pub(super) provider: String,
    pub(super) default_model: Option<String>,
}

/// Each further line.
#[derive(Serialize, Deserialize)]
pub(super) struct Exchange {
    /// A message is `null` if the line before has the same one at that position.
    pub(super) request: Value,
    /// Recordings of earlier releases lack it, and replay with any vendor options.
    pub(super) vendor: Option<VendorHashes>,
    pub(super) context_window: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) max_input_tokens: Option<u64>,
    pub(super) max_output_tokens: Option<u32>,
    pub(super) events: Vec<Recorded>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Recorded {
    Text(String),
    Thinking(String),
    ToolInput { id: String, name: String, text: String },
    Usage(Usage),
    Retry { error: Failure, delay_ms: u64 },
    Done(Box<Reply>),
    Error(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Failure {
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

    pub(super) fn into_event(self) -> Result<ProviderEvent> {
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
/// Messages that are as in `before` are `null`.
pub(super) fn identity(request: &Request, before: &History) -> Value {
    let tools = request.tools.iter().map(|tool| {
        json!({"name": tool.name, "description": tool.description, "schema": tool.input_schema, "strict": tool.strict})
    });
    let options = QueryOptions {
        model: None,
        tags: Default::default(),
        vendor: Default::default(),
        ..QueryOptions::clone(&request.options)
    };
    let messages = request.messages.iter().enumerate().map(|(at, message)| {
        let is_same = before.get(at).is_some_and(|it| Arc::ptr_eq(it, message) || it == message);
        let mut message = json!((!is_same).then_some(message));
        // No model sees this field, and recordings of earlier releases lack it.
        message.as_object_mut().map(|fields| fields.shift_remove("offered_tools"));
        message
    });
    let mut identity = json!({
        "model": request.model,
        "instructions": request.instructions,
        "tools": Value::from_iter(tools),
        "options": options,
        "output": request.output,
    });
    identity["messages"] = messages.collect();
    identity
}

pub(super) fn vendor_hashes(request: &Request) -> VendorHashes {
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

pub(super) fn file_error(path: &Path, fault: impl fmt::Display) -> Error {
    Error::config(format!("the recording `{}` cannot be used: {fault}", path.display()))
}

/// Passes calls to a provider, and writes each that ends to a JSON Lines file for
/// [`ReplayProvider`](super::replay::ReplayProvider). The file has the conversation, but no key or
/// header, and only a hash of each vendor option.
#[derive(Clone)]
pub struct RecordingProvider {
    inner: Arc<dyn Provider>,
    path: Arc<Path>,
    /// With the messages of its last line.
    file: Arc<Mutex<(File, History)>>,
}

impl RecordingProvider {
    /// Records `provider` to a new file at `path`, in place of any that is there.
    ///
    /// # Errors
    /// `Config` if the file cannot be written. A later failure to write fails that call.
    pub fn create(provider: impl Provider, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut file = File::create(path).map_err(|fault| file_error(path, fault))?;
        let ProviderInfo { name, model: default_model, .. } = provider.describe(None);
        let head = Head { format: FORMAT.into(), version: VERSION, provider: name, default_model };
        append(&mut file, path, &head)?;
        let file = Arc::new(Mutex::new((file, History::new())));
        Ok(Self { inner: Arc::new(provider), path: path.into(), file })
    }

    fn record(&self, request: &Request, events: Vec<Recorded>) -> Result<()> {
        let ProviderInfo { context_window, max_input_tokens, max_output_tokens, .. } =
            self.describe(Some(&request.model));
        let (file, before) = &mut *lock(&self.file);
        let exchange = Exchange {
            request: identity(request, before),
            vendor: Some(vendor_hashes(request)),
            context_window,
            max_input_tokens,
            max_output_tokens,
            events,
        };
        append(file, &self.path, &exchange).map(|()| *before = request.messages.clone())
    }
}

/// It blocks, which a test can afford, so that a call is on disk before it is seen to end.
fn append(file: &mut File, path: &Path, line: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(line).map_err(|fault| file_error(path, fault))? + "\n";
    file.write_all(line.as_bytes()).map_err(|fault| file_error(path, fault))
}

impl Provider for RecordingProvider {
    fn describe(&self, model: Option<&str>) -> ProviderInfo {
        // A replay has no pauses, so no request may depend on the cache's lifetime.
        ProviderInfo { cache: None, ..self.inner.describe(model) }
    }

    fn generate(&self, request: Request) -> ProviderStream {
        let (recorder, mut recorded) = (self.clone(), Vec::new());
        let events = self.inner.generate(request.clone()).map(move |event| {
            recorded.push(Recorded::new(&event));
            if matches!(event, Err(_) | Ok(ProviderEvent::Done(_))) {
                recorder.record(&request, std::mem::take(&mut recorded))?;
            }
            event
        });
        events.boxed()
    }
}

debug_as!(RecordingProvider, |provider, f| f
    .debug_tuple("RecordingProvider")
    .field(&provider.path)
    .finish());

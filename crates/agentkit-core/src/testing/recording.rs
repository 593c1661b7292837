//! Records a real provider's calls to a file.

use std::{
    collections::BTreeMap, fmt, fs::File, io::Write, path::Path, path::PathBuf, sync::Arc,
    sync::Mutex, time::Duration,
};

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::{
    error::Error, error::ErrorKind, error::Result, options::QueryOptions, usage::Usage,
};
use crate::provider::{Provider, ProviderEvent, ProviderInfo, ProviderStream, Reply, Request};
use crate::util::{clock, ids::stable_hash, sync::lock};

pub(super) const FORMAT: &str = "agentkit-recording";
pub(super) const VERSION: u32 = 1;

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
pub(super) fn identity(request: &Request) -> Value {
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
